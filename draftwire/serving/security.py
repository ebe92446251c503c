"""Who may talk to a service: TLS and a bearer token, the same for gRPC and HTTP."""

import hmac
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from draftwire.channels import TLS, check_token
from draftwire.errors import require

_REFUSAL = "a valid bearer token is required"


@dataclass(frozen=True)
class Security:
    """With a CA in `tls`, clients must show a certificate that it signed."""

    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None

    def __post_init__(self) -> None:
        if self.token is not None:
            check_token(self.token)
        if self.tls:
            require(self.tls.cert, "a service that checks client certificates needs a certificate of its own")
            self.tls.read()

    def admits(self, authorization: str | bytes | None) -> bool:
        if self.token is None:
            return True
        scheme, _, offered = str(authorization or "").partition(" ")
        return scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), self.token.encode())

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if self.tls is None:
            return None
        ca, key, cert = self.tls.read()
        return grpc.ssl_server_credentials([(key or b"", cert or b"")], ca, require_client_auth=ca is not None)

    def uvicorn_options(self) -> dict[str, Any]:
        if self.tls is None:
            return {}
        options: dict[str, Any] = {"ssl_certfile": self.tls.cert, "ssl_keyfile": self.tls.key}
        return options | ({"ssl_ca_certs": self.tls.ca, "ssl_cert_reqs": ssl.CERT_REQUIRED} if self.tls.ca else {})

    def guard(self, app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] == "/health" or self.admits(Headers(scope=scope).get("authorization")):
                await app(scope, receive, send)
            else:
                error = {"message": _REFUSAL, "type": "authentication_error", "param": None, "code": "unauthenticated"}
                await JSONResponse({"error": error}, 401, {"WWW-Authenticate": "Bearer"})(scope, receive, send)

        return guarded


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, security: Security) -> None:
        self._security = security

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        offered = dict(handler_call_details.invocation_metadata or ()).get("authorization")
        if handler_call_details.method.startswith("/grpc.health.v1.Health/") or self._security.admits(offered):
            return await continuation(handler_call_details)

        async def refuse(requests: Any, context: Any) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)

        return grpc.stream_stream_rpc_method_handler(refuse)  # fits a call of any kind, and reads none of it
