"""Carries answers from the engine to a front, within a bounded buffer."""

from collections.abc import AsyncIterator

from draftwire.errors import Code, DraftwireError
from draftwire.generation import Completion
from draftwire.serving.mailbox import Mailbox
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.metrics import VerifierMetrics


class Answers:
    """The pieces of one or more answers, each with the index of its request, in the order that they were made."""

    def __init__(self, count: int, max_unread_bytes: int, metrics: VerifierMetrics) -> None:
        self.mailbox: Mailbox[tuple[int, Completion]] = Mailbox()
        self.unfinished, self.failed = count, False
        self._max_unread_bytes, self._metrics = max_unread_bytes, metrics
        self._written = self._read = 0  # bytes; each has one writer

    def put(self, index: int, row: Generation, item: Completion | DraftwireError) -> None:
        """On the compute thread, which a slow reader must never hold up."""
        if isinstance(item, Completion):
            self._written += _size(item)
            if self._written - self._read <= self._max_unread_bytes:
                self.mailbox.put((index, item))
                return
            row.done = True
            item = DraftwireError("the client is not reading its answer", Code.RESOURCE_EXHAUSTED)
        self.mailbox.put(item)

    async def __aiter__(self) -> AsyncIterator[tuple[int, Completion]]:
        while self.unfinished:
            try:
                index, piece = await self.mailbox.get()
            except DraftwireError:
                self.failed = True
                raise
            self._read += _size(piece)
            if piece.finish_reason:
                self.unfinished -= 1
                self._count(piece, piece.finish_reason)
            yield index, piece

    def _count(self, last: Completion, reason: str) -> None:
        self._metrics.requests[reason].inc()
        if last.usage.completion_tokens > 1:
            self._metrics.per_token.observe(last.timings.decode_seconds / (last.usage.completion_tokens - 1))


def _size(piece: Completion) -> int:
    """Roughly the piece's bytes on the wire."""
    return 64 + len(piece.text) + sum(16 * (1 + len(entry.top)) for entry in piece.logprobs)
