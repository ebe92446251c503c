"""Stands before an HTTP app. It checks a request's origin, answers a CORS preflight, checks the key, and logs."""

from collections.abc import Callable

from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwire.errors import Code, DraftwireError
from draftwire.serving.request_log import ID_HEADER, RequestLog
from draftwire.serving.security import Security, require_model_access

_RETRY_AFTER_SECONDS = "1"


class HttpGuard:
    def __init__(
        self, app: Starlette, security: Security, finished: Callable[[RequestLog], None], is_metrics: bool
    ) -> None:
        """Wrap an app, which finds each request's record in `scope["record"]`."""
        self._app, self._security, self._finished, self._is_metrics = app, security, finished, is_metrics
        self._with_cors: ASGIApp = self._with_key
        if origins := security.origins.allowed:
            exposed = [ID_HEADER, "retry-after"]
            self._with_cors = CORSMiddleware(self._with_key, origins, ["*"], ["*"], expose_headers=exposed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        record = scope["record"] = RequestLog(self._route(scope), headers.get(ID_HEADER, ""))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.fields["status"] = message["status"]
                MutableHeaders(scope=message)[ID_HEADER] = record.id
                if message["status"] in (429, 503):
                    MutableHeaders(scope=message)["retry-after"] = _RETRY_AFTER_SECONDS
            await send(message)

        next_app = self._with_cors
        try:
            if not _is_page(scope):  # a browser sends an Origin for a script, and a proxy may have changed Host
                self._security.origins.check(headers)
        except DraftwireError as error:
            next_app = _refusal(error, record)
        try:
            await next_app(scope, receive, send_with_headers)
        finally:
            is_probe = self._is_metrics or scope["path"] == "/health"
            if not is_probe or record.fields.get("status") in (401, 403):
                self._finished(record)

    def _route(self, scope: Scope) -> str:
        routes = (route for route in self._app.routes if isinstance(route, Route))
        return next((route.path for route in routes if route.matches(scope)[0] is not Match.NONE), "unknown")

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, record = Headers(scope=scope), scope["record"]
        next_app: ASGIApp = self._app
        try:
            if not _is_page(scope) and record.route != "/health":
                caller = self._security.authenticate(headers.get("authorization", ""), headers.get("x-api-key", ""))
                record.caller = caller.name
                if not self._is_metrics:
                    require_model_access(caller)
        except DraftwireError as error:
            next_app = _refusal(error, record)
        await next_app(scope, receive, send)


def _is_page(scope: Scope) -> bool:
    """Whether a request is for a file of the chat page, which anyone may read."""
    return scope["record"].route in ("/", "/static/{name:path}") and scope["method"] in ("GET", "HEAD")


def _refusal(error: DraftwireError, record: RequestLog) -> JSONResponse:
    record.note_error(error)
    body = {"message": error.message, "param": None, "code": error.code.name.lower()}
    if error.code is Code.UNAUTHENTICATED:
        return JSONResponse({"error": body | {"type": "authentication_error"}}, 401, {"WWW-Authenticate": "Bearer"})
    return JSONResponse({"error": body | {"type": "permission_error"}}, 403)
