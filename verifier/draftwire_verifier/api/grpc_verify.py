"""Serves one call of the Verify method."""

import asyncio
import functools
from typing import TYPE_CHECKING, Any

from draftwire.errors import Code, DraftwireError, require
from draftwire.serving.mailbox import Mailbox
from draftwire.serving.methods import RawRequests
from draftwire.serving.request_log import RequestLog
from draftwire.v1 import verifier_pb2 as pb
from draftwire.verify import Command, Open, Readback, Reply, Step
from draftwire.wire.common import Malformed, parse_message
from draftwire.wire.verify import read_command, write_reply
from draftwire_verifier.engine.pending import PendingCommand

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier

_COMMAND_BYTES = 1024
_TOKEN_BYTES = 40  # a Python integer in a list
_UNANSWERED_RANGE = (16, 1024)  # commands of one stream; the most is four for each of its rows
_SHARED_UNANSWERED = 4096  # of all streams. Each is several objects, and a garbage collection stops every thread.
_SHARED_BLOCKS = 4  # all streams together may have this many of the largest replies unwritten
_COMMANDS_A_TURN = 32  # of the event loop, for all streams together: it also carries every other client's tokens


class VerifyCall:
    """Reads commands only while the replies that they will make fit in a bounded buffer."""

    def __init__(self, verifier: "Verifier", record: RequestLog) -> None:
        self._verifier, self._engine, self._record = verifier, verifier.engine, record
        record.fields["verified_tokens"] = 0
        self._mailbox: Mailbox[tuple[Reply | None, int]] = Mailbox()
        self._stream = verifier.engine.streams.open(record.caller, lambda reply: self._mailbox.put((reply, 0)))
        self._reply_bytes = self._unanswered = 0  # bytes, and commands
        self._reply_written = asyncio.Event()

    async def run(self, requests: RawRequests, context: Any) -> None:
        verifier, reading = self._verifier, True
        verifier.mailboxes.add(self._mailbox)
        verifier.verify_calls += 1
        reader = asyncio.create_task(self._read(requests))
        try:
            while reading or self._unanswered:
                reply, size = await self._mailbox.get()
                if reply is None:
                    reading = False
                    continue
                for response in write_reply(reply):
                    await context.write(response)
                if size:
                    verifier.metrics.verify_commands["refused" if reply.error else "ok"].inc()
                    num_tokens = len(reply.token_ids if reply.logits is None else reply.logits)
                    verifier.metrics.verify_tokens.inc(num_tokens)
                    self._record.fields["verified_tokens"] += num_tokens
                    self._reserve(-size, -1)
                    self._reply_written.set()
        finally:
            reader.cancel()
            self._reserve(-self._reply_bytes, 0)
            verifier.verify_calls -= 1
            verifier.mailboxes.discard(self._mailbox)
            self._engine.queue.post(lambda: self._engine.streams.close(self._stream))

    @property
    def _max_unanswered(self) -> int:
        least, most = _UNANSWERED_RANGE
        return max(least, min(_SHARED_UNANSWERED // self._verifier.verify_calls, most))

    def _reserve(self, size: int, commands: int) -> None:
        self._reply_bytes += size
        self._verifier.verify_bytes += size
        self._unanswered += commands

    async def _read(self, requests: RawRequests) -> None:
        limit = self._verifier.limits.max_logits_bytes
        try:
            async for data in requests:
                most = self._verifier.limits.max_verify_message_bytes
                require(len(data) <= most, f"a Verify message has at most {most} bytes", Code.RESOURCE_EXHAUSTED)
                request = parse_message(pb.VerifyRequest, data)
                batch: list[PendingCommand] = []
                for count, command in enumerate(map(read_command, request.commands), start=1):
                    while self._reply_bytes > limit or self._unanswered >= self._max_unanswered:
                        batch = self._submit(batch)
                        self._reply_written.clear()
                        await self._reply_written.wait()
                    batch.append(self._admit(command))
                    if not count % _COMMANDS_A_TURN:
                        async with self._verifier.verify_turn:
                            await asyncio.sleep(0)
                self._submit(batch)
        except DraftwireError as error:
            self._mailbox.put(error)
        else:
            self._mailbox.put((None, 0))

    def _submit(self, batch: list[PendingCommand]) -> list[PendingCommand]:
        self._engine.queue.post(lambda: self._engine.streams.submit(self._stream, batch))
        return []

    def _admit(self, command: Command | Malformed) -> PendingCommand:
        verifier = self._verifier
        tokens = len(command.token_ids) if isinstance(command, Open | Step) else 0
        logits = isinstance(command, Step) and command.readback is Readback.HOST_LOGITS
        size = _COMMAND_BYTES + max(tokens, 1) * (4 * verifier.target.vocab_size if logits else _TOKEN_BYTES)
        given = command.error if isinstance(command, Malformed) else command
        shared = _SHARED_BLOCKS * verifier.limits.max_logits_bytes
        if verifier.verify_bytes > shared and self._reply_bytes + size > shared / verifier.verify_calls:
            message = "too many Verify replies are unread, and this stream is over its share; try again later"
            given, size = DraftwireError(message, Code.RESOURCE_EXHAUSTED), _COMMAND_BYTES
        self._reserve(size, 1)
        return PendingCommand(command.row, command.tag, given, functools.partial(self._reply, size))

    def _reply(self, size: int, reply: Reply) -> None:
        self._mailbox.put((reply, size))
