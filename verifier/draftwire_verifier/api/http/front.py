"""The HTTP front, over the same engine as gRPC. It runs requests, and each API's dialect parses and formats them."""

import asyncio
import contextlib
import fnmatch
import functools
import glob
import hashlib
import json
import time
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response, StreamingResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftwire.errors import Code, DraftwireError, FieldError, require
from draftwire.generation import Completion
from draftwire.sampling import new_seed
from draftwire.serving.host import Host
from draftwire_verifier.api.http import anthropic, openai, page, responses
from draftwire_verifier.api.http.body import limit_body, read_body
from draftwire_verifier.api.http.dialect import Dialect, HttpError, ResponseInfo, status_of
from draftwire_verifier.api.request_log import ID_HEADER, RequestLog, log_request
from draftwire_verifier.limits import Limits

if TYPE_CHECKING:
    from draftwire_verifier.api.answers import AnswerStream
    from draftwire_verifier.api.verifier import Verifier

DIALECTS: list[type[Dialect]] = [openai.Chat, openai.Completions, responses.Responses, anthropic.Messages]
_KEEP_ALIVE_SECONDS = 5.0


def json_response(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")  # ASCII, so any string encodes


def _matches(pattern: str, name: str) -> bool:
    """Whether a name matches a pattern in which only `*` is special."""
    return fnmatch.fnmatchcase(name, "*".join(map(glob.escape, pattern.split("*"))))


class HttpFront:
    def __init__(self, host: "Host[Verifier]") -> None:
        self._host, self._started = host, int(time.time())

    @functools.cached_property
    def _fingerprint(self) -> str:
        """OpenAI's `system_fingerprint`: equal where the same request and seed give the same answer."""
        verifier = self._host.service()
        info, chat = verifier.info(), verifier.intake.chat
        facts = (info.version, info.target, info.backend, info.kv_dtype, chat.template, chat.template_kwargs)
        return "fp_" + hashlib.sha256(repr((*facts, verifier.intake.defaults.http_sampling)).encode()).hexdigest()[:12]

    def _model_names(self) -> list[str]:
        verifier = self._host.service()
        served = [name for name in verifier.intake.chat.served_names if "*" not in name]
        return [*(served or [verifier.target.model]), *verifier.intake.adapters]

    def _resolve_model(self, asked: object) -> str:
        verifier, names = self._host.service(), self._model_names()
        is_served = any(_matches(pattern, str(asked)) for pattern in verifier.intake.chat.served_names)
        if asked and not is_served and asked not in (*names, verifier.target.model):
            raise FieldError("model", f"this server has no model {str(asked)[:200]!r}; see /v1/models", Code.NOT_FOUND)
        return str(asked or names[0])

    def model_card(self, name: str) -> dict[str, Any]:
        model_card = {
            "id": self._resolve_model(name),
            "object": "model",
            "created": self._started,
            "owned_by": "draftwire",
        }
        return model_card | {"max_model_len": self._host.service().intake.max_context}

    async def models(self, request: HttpRequest) -> Response:
        if name := request.path_params.get("name"):
            return json_response(self.model_card(name))
        return json_response({"object": "list", "data": [*map(self.model_card, self._model_names())]})

    async def body(self, request: HttpRequest) -> dict[str, Any]:
        body = await read_body(request, self._host.service().limits)
        self._resolve_model(body.get("model"))
        return body

    async def count_tokens_route(self, request: HttpRequest) -> Response:
        read = await asyncio.to_thread(anthropic.read_request, await self.body(request))
        return json_response({"input_tokens": len(await self._host.service().intake.tokenize(read))})

    async def tokenize_route(self, request: HttpRequest) -> Response:
        read = await asyncio.to_thread(openai.read_tokenize, await self.body(request))
        tokens = [] if read.text == "" else await self._host.service().intake.tokenize(read)
        limit = self._host.service().intake.max_context
        return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": limit})

    async def detokenize_route(self, request: HttpRequest) -> Response:
        body = await asyncio.to_thread(openai.Detokenize.read, await self.body(request))
        text = await asyncio.to_thread(self._host.service().intake.detokenize, body.tokens, body.skip_special_tokens)
        return json_response({"prompt": text})

    async def complete(self, kind: type[Dialect], request: HttpRequest) -> Response:
        body, record = await self.body(request), request.scope["record"]
        verifier, model = self._host.service(), self._resolve_model(body.get("model"))
        info = ResponseInfo(record.id, int(time.time()), model, self._fingerprint, verifier.intake.max_context)
        dialect = await asyncio.to_thread(kind, body, info)
        if dialect.n * len(dialect.requests) > verifier.limits.max_choices:
            raise FieldError("n", f"a request makes at most {verifier.limits.max_choices} choices")
        adapter, seed = model if model in verifier.intake.adapters else "", new_seed()
        for index, each in enumerate(dialect.requests):
            update = {"adapter": adapter, "seed": seed if each.seed is None else each.seed}
            dialect.requests[index] = verifier.intake.defaults.for_http(each).model_copy(update=update)
        return _GenerationResponse(verifier, dialect, record)

    def log_requests(self, app: ASGIApp) -> ASGIApp:
        """Wrap an app so that each request gets an id and a line in the log, and refusals are counted."""

        async def run(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http" or scope["path"] == "/health":
                return await app(scope, receive, send)

            async def send_with_id(message: Message) -> None:
                if message["type"] == "http.response.start":
                    record.fields["status"] = status = message["status"]
                    message["headers"] = [*message["headers"], (ID_HEADER.encode(), record.id.encode())]
                    self._count(status, scope, record)
                await send(message)

            with log_request() as record:
                routes = (route.path for route in scope["app"].routes if route.matches(scope)[0] is not Match.NONE)
                scope["record"], record.fields["route"] = record, next(routes, "unknown")
                return await app(scope, receive, send_with_id)

        return run

    def _count(self, status: int, scope: Scope, record: RequestLog) -> None:
        with contextlib.suppress(DraftwireError):  # while it loads there are no counters
            if status in (metrics := self._host.service().metrics).http_refusals:
                metrics.http_refusals[status].inc()
                if "outcome" not in record.fields and any(scope["path"] == kind.PATH for kind in DIALECTS):
                    metrics.requests["refused"].inc()


class _GenerationResponse(Response):
    """Runs a request for as long as its client stays connected."""

    def __init__(self, verifier: "Verifier", dialect: Dialect, record: RequestLog) -> None:
        super().__init__()
        self._verifier, self._dialect, self._record = verifier, dialect, record

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left is the disconnect.
        work, disconnect = asyncio.create_task(self._respond(scope, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            work.cancel()
        await asyncio.wait([work])
        if not work.cancelled():
            work.result()

    async def _respond(self, scope: Scope, send: Send) -> None:
        dialect, generations = self._dialect, self._verifier.generations
        async with generations.generate(dialect.requests, self._record, dialect.n, aligned=True) as answers:
            if dialect.stream:
                await self._stream(answers, send)
                return
            pieces = await self._gather(answers)
        response = await asyncio.to_thread(lambda: json_response(dialect.whole([*map(Completion.join, pieces)])))
        await response(scope, asyncio.Future, send)

    async def _stream(self, answers: "AnswerStream", send: Send) -> None:
        async def write(message: Message) -> None:
            async with answers.writing():
                await send(message)

        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        with contextlib.suppress(DraftwireError):  # it has stopped reading, so it cannot be told
            await StreamingResponse(self._events(answers), 200, headers, "text/event-stream").stream_response(write)

    async def _gather(self, answers: "AnswerStream") -> Sequence[Sequence[Completion]]:
        pieces: list[list[Completion]] = [[] for _ in answers.choices]
        num_logprobs, limit = 0, self._verifier.limits.max_whole_logprobs
        async for index, piece in answers:
            if piece.prompt_progress:
                continue
            pieces[index].append(piece)
            num_logprobs += sum(1 + len(entry.top) for entry in (*piece.logprobs, *piece.prompt_logprobs))
            require(num_logprobs <= limit, f"the response would hold over {limit} logprobs; stream it")
        return pieces

    async def _events(self, answers: "AnswerStream") -> AsyncIterator[str]:
        dialect = self._dialect
        last_pieces: dict[int, Completion] = {}
        yield "".join(dialect.opening())
        last_sent = time.monotonic()
        try:
            while not answers.is_finished:
                events = ""
                if found := await answers.next_piece(timeout=last_sent + _KEEP_ALIVE_SECONDS - time.monotonic()):
                    index, piece = found
                    if piece.prompt_progress:
                        events = dialect.progress(index, {"prompt_progress": vars(piece.prompt_progress)})
                    else:
                        last_pieces[index] = piece
                        events = "".join(dialect.events(index, piece))
                if events or time.monotonic() >= last_sent + _KEEP_ALIVE_SECONDS:
                    yield events or dialect.keep_alive()
                    last_sent = time.monotonic()
        except DraftwireError as error:
            yield "".join(dialect.failure(error))
        else:
            yield "".join(dialect.closing([last_pieces[index] for index in sorted(last_pieces)]))


def create_app(host: "Host[Verifier]") -> Starlette:
    app, front = Starlette(), HttpFront(host)
    app.add_route("/health", host.health_route)
    app.add_route("/v1/models", front.models)
    app.add_route("/v1/models/{name:path}", front.models)
    app.add_route("/tokenize", front.tokenize_route, ["POST"])
    app.add_route("/detokenize", front.detokenize_route, ["POST"])
    app.add_route("/v1/messages/count_tokens", front.count_tokens_route, ["POST"])
    app.add_route("/", page.serve)
    app.add_route("/static/{name}", page.serve)
    for kind in DIALECTS:
        app.add_route(kind.PATH, functools.partial(front.complete, kind), ["POST"])

    async def refuse(request: HttpRequest, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            routes = ", ".join(
                f"{min(each.methods or ())} {each.path}" for each in app.routes if isinstance(each, Route)
            )
            advice = f"The limit is {Limits.max_http_body_bytes} bytes" if error.status_code == 413 else None
            error = HttpError(error.status_code, f"{error.detail}. {advice or f'The routes are: {routes}'}")
        elif not isinstance(error, DraftwireError):
            error = DraftwireError("internal error", Code.INTERNAL)
        kind = next((kind for kind in DIALECTS if request.scope["path"].startswith(kind.PATH)), Dialect)
        return json_response(kind.error(error, status_of(error)), status_of(error))

    for failure in (DraftwireError, HTTPException, Exception):
        app.add_exception_handler(failure, refuse)
    app.add_middleware(limit_body)
    app.add_middleware(front.log_requests)
    return app
