"""The POST routes. Each receives its body, has a worker read it, and answers for as long as its client stays."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, NamedTuple

from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from draftwire.errors import DraftwireError
from draftwire.serving.host import Host
from draftwire.serving.request_log import RequestLog
from draftwire_verifier.api import jobs
from draftwire_verifier.api.dialects.dialect import Dialect, ResponseInfo
from draftwire_verifier.api.dialects.parsing import Body, ModelNames
from draftwire_verifier.api.http.answering import AnswerWriter
from draftwire_verifier.api.http.body import read_body
from draftwire_verifier.api.models import ModelRegistry

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier


class Post(NamedTuple):
    verifier: "Verifier"
    names: ModelNames
    body: Body
    record: RequestLog
    writer: AnswerWriter


Handler = Callable[[Post], Awaitable[None]]


class PostRoute:
    """An ASGI app that runs a handler, and cancels it if the client disconnects."""

    def __init__(self, host: Host[ModelRegistry], handle: Handler) -> None:
        self._host, self._handle = host, handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        registry, writer = self._host.service(), None
        try:
            async with registry.held.hold() as hold:
                writer = AnswerWriter(send, hold, registry.limits)
                body = await read_body(Request(scope, receive), hold, registry.limits, registry.upload_turn)
                await _until_disconnect(self._answer(registry, body, scope["record"], writer), receive)
        except DraftwireError as error:
            if not (writer and writer.has_started):
                raise
            scope["record"].note_error(error)  # it has stopped reading, so it cannot be told

    async def _answer(self, registry: ModelRegistry, body: Body, record: RequestLog, writer: AnswerWriter) -> None:
        name = await registry.name_in(body, record.caller)
        async with registry.use(name, record) as verifier:
            await self._handle(Post(verifier, registry.find(name).loader.names, body, record, writer))


async def _until_disconnect(handling: Awaitable[None], receive: Receive) -> None:
    # The body has been read, so the only message left is the disconnect.
    work, disconnect = asyncio.ensure_future(handling), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
    finally:
        disconnect.cancel()
        work.cancel()
        await asyncio.wait([work])
    if not work.cancelled():
        work.result()


async def complete(kind: type[Dialect], post: Post) -> None:
    verifier, names, body, record, writer = post
    info = ResponseInfo(record.unique_id, int(time.time()), "", verifier.fingerprint, verifier.intake.max_context)
    dialect, prepared = await verifier.intake.in_worker(
        len(body.data), record.caller, jobs.prepare_http, body, names, kind, info
    )
    async with verifier.generations.generate(prepared, record, writer.hold, dialect.n, aligned=True) as answers:
        if dialect.stream:
            await writer.write_events(dialect, answers)
            return
        whole = await writer.gather(answers)
    await writer.write_json(await asyncio.to_thread(writer.encode_whole, dialect, whole))


async def _tokens(post: Post, is_anthropic: bool) -> list[int]:
    verifier, names, body, record, _ = post
    return await verifier.intake.in_worker(len(body.data), record.caller, jobs.tokenize_http, body, names, is_anthropic)


async def count_tokens(post: Post) -> None:
    reply = {"input_tokens": len(await _tokens(post, is_anthropic=True))}
    await post.writer.write_json(json.dumps(reply).encode())


async def tokenize(post: Post) -> None:
    tokens = await _tokens(post, is_anthropic=False)
    data = json.dumps({"tokens": tokens, "count": len(tokens), "max_model_len": post.verifier.intake.max_context})
    tokens.clear()  # they take far more memory than their text, and the client may be slow to read
    await post.writer.write_json(data.encode())


async def detokenize(post: Post) -> None:
    verifier, names, body, record, writer = post
    text = await verifier.intake.in_worker(len(body.data), record.caller, jobs.detokenize_http, body, names)
    await writer.write_json(json.dumps({"prompt": text}).encode())
