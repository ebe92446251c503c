"""One call of the Verify method."""

import asyncio
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from draftwire.errors import DraftwireError
from draftwire.serving.host import readable
from draftwire.serving.mailbox import Mailbox
from draftwire.v1 import verifier_pb2 as pb
from draftwire.verify import Command, Open, Readback, Reply, Step
from draftwire.wire.common import Malformed
from draftwire.wire.verify import read_command, write_reply
from draftwire_verifier.engine.pending import PendingCommand

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier

_COMMAND_BYTES = 4096


class VerifyCall:
    """Reads commands only while the replies that they will make fit in a bounded buffer."""

    def __init__(self, verifier: "Verifier") -> None:
        self._verifier = verifier
        self._mailbox: Mailbox[tuple[Reply | None, int]] = Mailbox()
        self._stream = verifier.open_stream(lambda reply: self._mailbox.put((reply, 0)))
        self._owed = 0  # bytes
        self._paid = asyncio.Event()

    async def run(self, requests: AsyncIterator[pb.VerifyRequest], context: Any) -> None:
        self._verifier.mailboxes.add(self._mailbox)
        reader = asyncio.create_task(self._read(requests))
        try:
            while self._owed or not reader.done() or len(self._mailbox):
                reply, size = await self._mailbox.get()
                for response in write_reply(reply) if reply else ():
                    await context.write(response)
                self._owed -= size
                self._paid.set()
        finally:
            reader.cancel()
            self._verifier.mailboxes.discard(self._mailbox)
            self._verifier.close_stream(self._stream)

    async def _read(self, requests: AsyncIterator[pb.VerifyRequest]) -> None:
        try:
            async for request in readable(requests):
                orders: list[PendingCommand] = []
                for command in map(read_command, request.commands):
                    while self._owed > self._verifier.limits.max_logits_bytes:
                        self._verifier.submit(self._stream, orders)
                        orders = []
                        self._paid.clear()
                        await self._paid.wait()
                    size = self._size(command)
                    self._owed += size
                    given = command.error if isinstance(command, Malformed) else command
                    orders.append(PendingCommand(command.row, command.tag, given, functools.partial(self._reply, size)))
                self._verifier.submit(self._stream, orders)
        except DraftwireError as error:
            self._mailbox.put(error)
        else:
            self._mailbox.put((None, 0))

    def _reply(self, size: int, reply: Reply) -> None:
        self._mailbox.put((reply, size))

    def _size(self, command: Command | Malformed) -> int:
        tokens = len(command.token_ids) if isinstance(command, Open | Step) else 0
        logits = isinstance(command, Step) and command.readback is Readback.HOST_LOGITS
        return _COMMAND_BYTES + max(tokens, 1) * (4 * self._verifier.target.vocab_size if logits else 32)
