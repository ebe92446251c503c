"""The HTTP front, over the same engine as gRPC. It runs requests, and each API's dialect parses and formats them."""

import functools
import json
import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from draftwire.errors import Code, DraftwireError
from draftwire.serving.host import Host
from draftwire_verifier.api.dialects.dialect import Dialect, HttpError, status_of
from draftwire_verifier.api.dialects.registry import DIALECTS
from draftwire_verifier.api.http import page, posts
from draftwire_verifier.api.models import ModelRegistry


def json_response(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # ASCII, so any string encodes


class HttpFront:
    def __init__(self, host: Host[ModelRegistry]) -> None:
        self._host, self._started = host, int(time.time())

    def model_card(self, name: str) -> dict[str, Any]:
        model = self._host.service().find(name)
        card = {"id": model.loader.names.resolve(name), "object": "model", "created": self._started}
        context = {"max_model_len": model.verifier.intake.max_context} if model.verifier else {}
        return card | {"owned_by": "draftwire", "loaded": model.verifier is not None} | context

    async def models(self, request: HttpRequest) -> Response:
        if name := request.path_params.get("name"):
            return json_response(self.model_card(name))
        return json_response({"object": "list", "data": [*map(self.model_card, self._host.service().listed_names)]})


def create_app(host: Host[ModelRegistry]) -> Starlette:
    app, front = Starlette(), HttpFront(host)
    app.add_route("/health", host.health_route)
    app.add_route("/v1/models", front.models)
    app.add_route("/v1/models/{name:path}", front.models)
    app.add_route("/", page.serve)
    app.add_route("/static/{name:path}", page.serve)
    handlers: dict[str, posts.Handler] = {kind.PATH: functools.partial(posts.complete, kind) for kind in DIALECTS}
    handlers["/tokenize"] = posts.tokenize
    handlers["/detokenize"] = posts.detokenize
    handlers["/v1/messages/count_tokens"] = posts.count_tokens
    app.routes.extend(Route(path, posts.PostRoute(host, each), methods=["POST"]) for path, each in handlers.items())

    async def refuse(request: HttpRequest, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = ", ".join(
                f"{min(each.methods or ())} {each.path}" for each in app.routes if isinstance(each, Route)
            )
            error = HttpError(error.status_code, f"{error.detail}. The routes are: {routes}")
        elif not isinstance(error, DraftwireError):
            error = DraftwireError("internal error", Code.INTERNAL)
        request.scope["record"].note_error(error)
        kind = next((kind for kind in DIALECTS if request.scope["path"].startswith(kind.PATH)), Dialect)
        return json_response(kind.error(error, status_of(error)), status_of(error))

    for failure in (DraftwireError, HTTPException, Exception):
        app.add_exception_handler(failure, refuse)
    return app
