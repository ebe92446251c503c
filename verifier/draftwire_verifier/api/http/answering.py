"""Writes an answer to an HTTP client, whole or as events, no faster than the client reads."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence

from starlette.types import Message, Send

from draftwire.errors import DraftwireError, require
from draftwire.generation import Completion
from draftwire_verifier.api.answers import AnswerStream, write_deadline
from draftwire_verifier.api.dialects.dialect import Dialect
from draftwire_verifier.api.held_bytes import Hold
from draftwire_verifier.limits import Limits

_KEEP_ALIVE_SECONDS = 5.0
_SLICE_BYTES = 64 << 10  # the server copies what it is given, and that copy has no deadline
_PIECES_PER_JOIN = 64  # a piece takes far more memory than its token
_TOKEN_BYTES, _LOGPROB_BYTES = 64, 400
_MAX_FAST_LOGPROBS = 1 << 14
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class AnswerWriter:
    def __init__(self, send: Send, hold: Hold, limits: Limits) -> None:
        self._send, self.hold, self._limits = send, hold, limits
        self.has_started = False
        self._num_logprobs = 0

    async def _write(self, message: Message) -> None:
        async with write_deadline(self._limits):
            await self._send(message)

    async def _start(self, headers: dict[str, str]) -> None:
        self.has_started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._write({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _write_bytes(self, data: bytes) -> None:
        for start in range(0, len(data), _SLICE_BYTES):
            body = data[start : start + _SLICE_BYTES]
            await self._write({"type": "http.response.body", "body": body, "more_body": True})

    async def write_json(self, data: bytes) -> None:
        self.hold.grow(len(data))
        await asyncio.sleep(0)  # where it ends, if there is no room for those bytes
        await self._start({"content-type": "application/json", "content-length": str(len(data))})
        await self._write_bytes(data)
        await self._write({"type": "http.response.body"})

    async def write_events(self, dialect: Dialect, answers: AnswerStream) -> None:
        await self._start(_STREAM_HEADERS)
        async for events in _events(dialect, answers):
            await self._write_bytes(events.encode())
        await self._write({"type": "http.response.body"})

    async def gather(self, answers: AnswerStream) -> list[Completion]:
        """Wait for the whole answer of each choice."""
        joined: list[list[Completion]] = [[] for _ in answers.choices]
        recent: list[list[Completion]] = [[] for _ in answers.choices]
        limit = self._limits.max_whole_logprobs
        async for index, piece in answers:
            if piece.prompt_progress:
                continue
            recent[index].append(piece)
            if len(recent[index]) == _PIECES_PER_JOIN or piece.finish_reason:
                joined[index].append(Completion.join(recent[index]))
                recent[index].clear()
            num_logprobs = sum(1 + len(entry.top) for entry in (*piece.logprobs, *piece.prompt_logprobs))
            self._num_logprobs += num_logprobs
            require(self._num_logprobs <= limit, f"the response would hold over {limit} logprobs; stream it")
            self.hold.grow(_TOKEN_BYTES * len(piece.token_ids) + _LOGPROB_BYTES * num_logprobs)
        return [*map(Completion.join, joined)]

    def encode_whole(self, dialect: Dialect, whole: Sequence[Completion]) -> bytes:
        """Return a whole response. The fast encoder keeps the interpreter's lock, so it takes only a small one."""
        response = dialect.whole(whole)
        if self._num_logprobs <= _MAX_FAST_LOGPROBS:
            return json.dumps(response).encode()
        data = bytearray()
        for text in json.JSONEncoder().iterencode(response):
            data += text.encode()
        return bytes(data)


async def _events(dialect: Dialect, answers: AnswerStream) -> AsyncIterator[str]:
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
