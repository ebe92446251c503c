"""Registers gRPC methods that read their requests as bytes, so that a method decides where and when to parse them."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from draftwire.errors import DraftwireError

RawRequests = AsyncIterator[bytes]
Method = Callable[[RawRequests, Any], Awaitable[None]]
"""It writes its replies to the context. On the wire, a unary request or reply is a stream of one."""


def add_methods(server: grpc.aio.Server, service: str, methods: Mapping[str, Method]) -> None:
    handlers: dict[str, Any] = {
        name: grpc.stream_stream_rpc_method_handler(method, response_serializer=_serialize)
        for name, method in methods.items()
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


async def first_request(requests: RawRequests) -> bytes:
    if (data := await anext(requests, None)) is None:
        raise DraftwireError("the call has no request")
    return data


@contextlib.asynccontextmanager
async def as_status(context: Any) -> AsyncIterator[None]:
    """End a gRPC call with the status of any `DraftwireError`."""
    try:
        yield
    except DraftwireError as error:
        await context.abort(grpc.StatusCode[error.code.name], error.message[:1000])  # metadata is limited to 8 KiB
