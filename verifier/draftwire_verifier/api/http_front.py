"""The OpenAI-compatible HTTP front, over the same engine as gRPC."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftwire.errors import Code, DraftwireError
from draftwire.generation import Completion
from draftwire.inputs.textfile import parse_json
from draftwire.sampling import new_seed
from draftwire.serving.host import Host
from draftwire_verifier.api import openai_api
from draftwire_verifier.api.openai_api import Body, ChatBody, CompletionBody, FieldError

if TYPE_CHECKING:
    from draftwire_verifier.api.answers import Answers
    from draftwire_verifier.api.verifier import Verifier

_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.UNIMPLEMENTED: 400,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNAVAILABLE: 503,
}


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # ASCII, so any string encodes


def _error(error: Exception) -> tuple[dict[str, Any], int]:
    code: str | None
    if isinstance(error, DraftwireError):
        status, message, code = _STATUSES.get(error.code, 500), error.message, error.code.name.lower()
    else:
        status, message, code = (
            (error.status_code, error.detail, None)
            if isinstance(error, HTTPException)
            else (500, "internal error", None)
        )
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    param = error.field if isinstance(error, FieldError) else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}, status


async def _read_body(request: Request, kind: type[Body], most: int) -> Body:
    too_large = HTTPException(413, f"the body is over {most} bytes")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise too_large
        text = data.decode("utf-8-sig")
    except (UnicodeDecodeError, ClientDisconnect):
        raise DraftwireError("the body is not whole UTF-8 text") from None
    return await asyncio.to_thread(lambda: kind.read(parse_json(text, "body")))


class _Completing(Response):
    """Runs a request for as long as its client stays connected."""

    def __init__(self, verifier: "Verifier", body: Body) -> None:
        super().__init__()
        model = body.model or verifier.target.model
        adapter = model if model in verifier.intake.adapters else ""
        if not adapter and model != verifier.target.model:
            raise FieldError("model", f"this server has no model {model[:200]!r}; see /v1/models", Code.NOT_FOUND)
        if body.n * len(body.inputs()) > verifier.limits.max_choices:
            raise FieldError("n", f"a request makes at most {verifier.limits.max_choices} choices")
        seed = new_seed() if body.seed is None else body.seed
        self._verifier, self._body, self._requests = verifier, body, body.requests(adapter, seed)
        self._head = {
            "id": f"{body.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": body.CHUNK if body.stream else body.OBJECT,
            "created": int(time.time()),
            "model": model,
            "seed": seed,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left is the disconnect.
        work, gone = asyncio.create_task(self._respond(scope, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
        if work.done():
            work.result()

    async def _respond(self, scope: Scope, send: Send) -> None:
        try:
            async with self._verifier.generations.generate(self._requests) as answers:
                if self._body.stream:
                    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
                    await StreamingResponse(self._events(answers), 200, headers, "text/event-stream").stream_response(
                        send
                    )
                    return
                response = _json(await self._whole(answers))
        except DraftwireError as error:
            response = _json(*_error(error))
        await response(scope, asyncio.Future, send)

    async def _whole(self, answers: "Answers") -> dict[str, Any]:
        pieces: list[list[Completion]] = [[] for _ in self._requests]
        async for index, piece in answers:
            pieces[index].append(piece)
        whole = [Completion.join(each) for each in pieces]
        return self._head | {
            "choices": [self._body.choice(index, each, 0) for index, each in enumerate(whole)],
            "usage": openai_api.usage(whole, self._body.n),
            "speculation": openai_api.speculation(whole),
        }

    async def _events(self, answers: "Answers") -> AsyncIterator[str]:
        def event(content: dict[str, Any]) -> str:
            return f"data: {json.dumps(content)}\n\n"

        latest, offsets = [Completion() for _ in self._requests], [0] * len(self._requests)
        with_usage = self._body.stream_options.include_usage
        try:
            async for index, piece in answers:
                chunk = self._head | {"choices": [self._body.choice(index, piece, offsets[index])]}
                latest[index] = piece
                offsets[index] += len(piece.text)
                if not answers.unfinished and not with_usage:
                    chunk["speculation"] = openai_api.speculation(latest)
                yield event(chunk)
        except DraftwireError as error:
            yield event(_error(error)[0])  # and no [DONE]: this must not look like a clean stop
            return
        if with_usage:
            totals = {"usage": openai_api.usage(latest, self._body.n), "speculation": openai_api.speculation(latest)}
            yield event(self._head | {"choices": []} | totals)
        yield "data: [DONE]\n\n"


def create_app(host: "Host[Verifier]") -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_route("/health", host.health_route)
    started = int(time.time())
    for kind in (DraftwireError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda request, error: _json(*_error(error)))

    def cards() -> list[dict[str, Any]]:
        verifier = host.service()
        card = {
            "object": "model",
            "created": started,
            "owned_by": "draftwire",
            "max_model_len": verifier.intake.max_context,
        }
        return [{"id": name, **card} for name in (verifier.target.model, *verifier.intake.adapters)]

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        for card in cards():
            if card["id"] == name:
                return _json(card)
        raise FieldError("model", f"this server has no model {name[:200]!r}", Code.NOT_FOUND)

    async def complete(request: Request, kind: type[Body]) -> Response:
        body = await _read_body(request, kind, host.service().limits.max_http_body_bytes)
        return _Completing(host.service(), body)

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await complete(request, ChatBody)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await complete(request, CompletionBody)

    return app
