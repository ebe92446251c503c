"""Registers gRPC methods that read their requests as bytes, so that a method decides where and when to parse them."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import grpc
from google.protobuf.message import Message

from draftwire.errors import DraftwireError

RawRequests = AsyncIterator[bytes]
Method = Callable[[RawRequests, Any], Awaitable[None]]
"""It writes its replies to the context. On the wire, a unary request or reply is a stream of one."""


def add_methods(server: grpc.aio.Server, service: str, methods: Mapping[str, Method]) -> None:
    handlers = {name: rpc_handler(method) for name, method in methods.items()}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])


def rpc_handler(method: Method) -> Any:
    """Return a handler that ends a call with the status of any `DraftwireError`.

    It does not use `context.abort`: gRPC keeps that exception until the next call, and with it the method's variables.
    """

    async def run(requests: RawRequests, context: Any) -> None:
        try:
            await method(requests, context)
        except DraftwireError as error:
            context.set_code(grpc.StatusCode[error.code.name])
            context.set_details(error.message[:1000])  # metadata is limited to 8 KiB

    return grpc.stream_stream_rpc_method_handler(run, response_serializer=_serialize)


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


async def first_request(requests: RawRequests) -> bytes:
    if (data := await anext(requests, None)) is None:
        raise DraftwireError("the call has no request")
    return data
