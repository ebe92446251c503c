"""Carries the rows' outputs to a front through a bounded buffer, and turns them into pieces as they are read."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from draftwire.errors import Code, DraftwireError
from draftwire.generation import Completion, PromptProgress
from draftwire.serving.mailbox import Mailbox
from draftwire_verifier.api.held_bytes import Hold
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.answer import RowOutput

if TYPE_CHECKING:
    from draftwire_verifier.api.intake import Choice

_HOLD_STEP_BYTES = 256 << 10


@contextlib.asynccontextmanager
async def write_deadline(limits: Limits) -> AsyncIterator[None]:
    """Put a deadline on a write to the client, which must not keep its slot and its buffer for ever."""
    try:
        async with asyncio.timeout(limits.max_unread_seconds):
            yield
    except TimeoutError:
        raise _not_reading_error() from None


def _not_reading_error() -> DraftwireError:
    return DraftwireError("the client is not reading its answer", Code.RESOURCE_EXHAUSTED)


def _nbytes(item: RowOutput | PromptProgress) -> int:
    return (item if isinstance(item, RowOutput) else RowOutput()).nbytes


class AnswerStream:
    """The pieces of one or more answers, each with the index of its choice, in the order that they were made."""

    def __init__(self, limits: Limits, hold: Hold) -> None:
        self.mailbox: Mailbox[tuple[int, RowOutput | PromptProgress]] = Mailbox()
        self.choices: Sequence[Choice] = ()
        self.finished: list[Completion] = []  # the last piece of each that has ended
        self.error: DraftwireError | None = None
        self._limits, self._hold = limits, hold
        self._loop = asyncio.get_running_loop()
        self._held_bytes = 0  # the most that has been unread, in whole steps
        self._begun: set[int] = set()
        self._written = self._read = 0  # bytes; each has one writer

    def put(self, index: int, item: RowOutput | PromptProgress | DraftwireError) -> None:
        """Queue a row's output. This runs on the compute thread, so it cancels a slow reader and never waits."""
        if self.error:
            return
        if not isinstance(item, DraftwireError):
            self._written += _nbytes(item)
            while self._written - self._read > self._held_bytes + _HOLD_STEP_BYTES:
                self._held_bytes += _HOLD_STEP_BYTES
                self._loop.call_soon_threadsafe(self._hold.grow, _HOLD_STEP_BYTES)
            if self._written - self._read <= self._limits.max_unread_bytes:
                self.mailbox.put((index, item))
                return
            item = _not_reading_error()
        self.error = item
        self.cancel()
        self.mailbox.put(item)

    def cancel(self) -> None:
        """End all the rows. This runs on the compute thread."""
        for choice in self.choices:
            choice.row.done = True

    @property
    def is_finished(self) -> bool:
        return len(self.finished) == len(self.choices)

    async def next_piece(self, timeout: float | None = None) -> tuple[int, Completion] | None:
        """Return the next piece, or None if it does not come in so many seconds."""
        await asyncio.sleep(0)  # a backlog must not keep the loop from other clients
        try:
            async with asyncio.timeout(timeout):
                index, output = await self.mailbox.get()
        except TimeoutError:
            return None
        except DraftwireError as error:
            self.error = error
            raise
        self._read += _nbytes(output)
        row, answer = self.choices[index]
        if isinstance(output, PromptProgress):
            return index, Completion(seed=row.sampling.seed, prompt_progress=output)
        piece = answer.read(output)
        # The row's own totals: running figures until the last piece, which is when the row stops writing them.
        piece.usage, piece.speculation, piece.timings = row.usage, row.speculation, row.timings
        if index not in self._begun:
            self._begun.add(index)
            piece.seed = row.sampling.seed
        if piece.finish_reason:
            piece.usage.reasoning_tokens = answer.reasoning_tokens
            self.finished.append(piece)
        return index, piece

    async def __aiter__(self) -> AsyncIterator[tuple[int, Completion]]:
        while not self.is_finished and (found := await self.next_piece()):
            yield found
