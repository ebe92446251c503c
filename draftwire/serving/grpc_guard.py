"""Stands before the gRPC methods. It checks each call's key, and logs the calls that it refuses."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from draftwire.errors import DraftwireError
from draftwire.serving.keys import Caller
from draftwire.serving.methods import RawRequests, rpc_handler
from draftwire.serving.request_log import ID_HEADER, RequestLog
from draftwire.serving.security import Security, require_model_access

Metadata = Iterable[tuple[str, Any]] | None


def new_record(route: str, metadata: Metadata) -> RequestLog:
    return RequestLog(route, dict(metadata or ()).get(ID_HEADER, ""))


def _caller(security: Security, metadata: Metadata) -> Caller:
    return security.authenticate(dict(metadata or ()).get("authorization", ""), is_grpc=True)


def admit(security: Security, metadata: Metadata, record: RequestLog) -> None:
    """Note in the record who is calling, and raise unless they may."""
    caller = _caller(security, metadata)
    record.caller = caller.name
    require_model_access(caller)


async def while_admitted(requests: RawRequests, security: Security, metadata: Metadata) -> RawRequests:
    """Yield a stream's messages, and raise at the first one after its key was removed."""
    async for data in requests:
        require_model_access(_caller(security, metadata))
        yield data


def note_status(record: RequestLog, error: DraftwireError) -> None:
    record.fields["status"] = error.code.name
    record.note_error(error)


class GrpcGuard(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security, finished: Callable[[RequestLog], None]) -> None:
        self._security, self._finished = security, finished

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        handler = await continuation(handler_call_details)
        record = new_record(method.rpartition("/")[2] if handler else "unknown", metadata)
        try:
            if not method.startswith("/grpc.health.v1.Health/"):
                admit(self._security, metadata, record)
            return handler
        except DraftwireError as error:
            refusal = error
        note_status(record, refusal)
        self._finished(record)

        async def refuse(requests: Any, context: Any) -> None:
            await context.send_initial_metadata([(ID_HEADER, record.id)])
            raise refusal

        return rpc_handler(refuse)  # fits a call of any kind, and reads none of it
