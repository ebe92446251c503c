"""Access control: TLS and a bearer token, the same for gRPC and HTTP, and the origins of web pages."""

import hmac
import re
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from draftwire.channels import TLS, check_token
from draftwire.errors import require

_REFUSAL = "a valid bearer token is required"
_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#@\s]+")
_LOCAL_HOST = re.compile(r"(?:(?:[\w-]+\.)*localhost|[\d.]+|\[[\da-f:.]+\])(?::\d+)?", re.IGNORECASE)


def _normalise_origin(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    require(_ORIGIN.fullmatch(origin), f"{text!r} is not an origin; write it as https://example.com:8443, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


@dataclass(frozen=True)
class Security:
    """A service's access settings. With a CA in `tls`, clients must present a certificate that it signed."""

    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None
    cors_origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        origins = [_normalise_origin(each) for entry in self.cors_origins for each in entry.split(",")]
        object.__setattr__(self, "cors_origins", origins)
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

    def _admits_origin(self, origin: str, host: str, local_address: str) -> bool:
        """Whether a page of this origin may call. The chat page's origin is the host that it calls."""
        if "*" in self.cors_origins or origin in self.cors_origins:
            return True
        scheme, _, place = origin.partition("://")
        if place.lower() != host.lower():
            return False
        # Anyone can point a name of their own at 127.0.0.1, but that gets them neither a token nor a certificate.
        exposed = local_address.startswith(("127.", "::1")) and scheme == "http" and self.token is None
        return not exposed or bool(_LOCAL_HOST.fullmatch(place))

    def guard(self, app: ASGIApp, refused: Callable[[int], None], has_page: bool) -> ASGIApp:
        """Wrap an app so that it checks the origin, then answers a CORS preflight, and then checks the token."""

        def refusal(status: int, kind: str, code: str, message: str) -> JSONResponse:
            refused(status)
            error = {"message": message, "type": kind, "param": None, "code": code}
            return JSONResponse({"error": error}, status, {"WWW-Authenticate": "Bearer"} if status == 401 else None)

        async def with_token(scope: Scope, receive: Receive, send: Send) -> None:
            headers, path = Headers(scope=scope), scope["path"]
            page = has_page and scope["method"] in ("GET", "HEAD") and (path == "/" or path.startswith("/static/"))
            offered = (headers.get("authorization"), f"Bearer {headers.get('x-api-key', '')}")
            admitted = path == "/health" or page or any(map(self.admits, offered))
            next_app = app if admitted else refusal(401, "authentication_error", "unauthenticated", _REFUSAL)
            await next_app(scope, receive, send)

        with_cors: ASGIApp = with_token
        if self.cors_origins:
            with_cors = CORSMiddleware(with_token, self.cors_origins, ["*"], ["*"], expose_headers=["x-request-id"])

        async def with_origin(scope: Scope, receive: Receive, send: Send) -> None:
            headers, next_app = Headers(scope=scope), with_cors
            origin = headers.get("origin")
            if origin is not None and not self._admits_origin(origin, headers.get("host", ""), scope["server"][0]):
                message = f"pages from {origin[:200]!r} may not call this server; --cors-origin allows an origin"
                next_app = refusal(403, "permission_error", "permission_denied", message)
            await next_app(scope, receive, send)

        return with_origin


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
