"""The rows of Verify streams. Everything here runs on the compute thread."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.tokens import check_token_ids
from draftwire.runtime.backends.ops import SampleRequest
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire.verify import Close, Commit, Open, Readback, Reply, Step
from draftwire_verifier.engine.pending import PendingCommand
from draftwire_verifier.engine.readback import MAX_BANNED, ReadbackRequest, ReadbackResult, checked
from draftwire_verifier.engine.row import Row
from draftwire_verifier.limits import Limits

_COMMAND_SECONDS = 0.02  # of a step, for all streams' commands; the rest wait for the next
_IN_USE_SECONDS = 2.0  # a client that is stepping its rows sends its next command sooner


class TenantChecks(Protocol):
    """Checks a client's adapter name and cache salt. Both methods raise on a bad one."""

    def adapter(self, name: str) -> LoraAdapter | None: ...

    def check_salt(self, salt: str) -> None: ...


class VerifyStream:
    """Each row takes its commands in order; a command waits only for its own row's running step."""

    def __init__(self, caller: str, expired: Callable[[Reply], None]) -> None:
        self.caller, self.expired = caller, expired
        self.rows: dict[int, VerifyRow] = {}
        self.pending: deque[PendingCommand] = deque()


class VerifyRow(Row):
    """A row that a client steps. `tokens` holds the committed tokens and then the pending step's."""

    def __init__(
        self, streams: "VerifyStreams", stream: VerifyStream, command: Open, adapter: LoraAdapter | None
    ) -> None:
        super().__init__(list(command.token_ids), streams.model.new_cache(), stream.caller, command.cache_salt, adapter)
        self._streams, self._sampling = streams, command.sampling
        self.stream, self.client, self.id = stream, stream, command.row
        self.committed = len(self.tokens)
        self.feed_cell: int | None = None
        self.blocked: deque[PendingCommand] = deque()  # commands that came while its step ran
        self._running: tuple[PendingCommand, Step] | None = None
        self._chunks: list[ReadbackResult] = []

    def start(self, pending: PendingCommand, step: Step, tokens: list[int]) -> None:
        self.committed, self.feed_cell = len(self.tokens), None
        self.tokens += tokens
        self.num_logits, self._running = len(tokens), (pending, step)

    def commit(self, count: int) -> None:
        self.committed += count
        self.feed_cell = None
        self._streams.tokens -= len(self.tokens) - self.committed
        del self.tokens[self.committed :]
        self.cache.truncate(self.committed)

    @property
    def min_rollback_length(self) -> int:
        return self.committed

    def readback_request(self, positions: int) -> ReadbackRequest:
        assert self._running
        step, first = self._running[1], len(self.tokens) - self.num_logits + 1
        return ReadbackRequest(
            step.readback, [SampleRequest(self._sampling, first + i, step.banned_token_ids) for i in range(positions)]
        )

    @property
    def command(self) -> PendingCommand | None:
        return self._running[0] if self._running else None

    def next_fed_step(self) -> tuple[PendingCommand, ReadbackRequest] | None:
        """Return the fed step that waits for the running one, if there is one, and how it will be read back."""
        step = self.blocked[0].command if self.blocked else None
        fills_feed_cell = self._running and self._running[1].readback is Readback.ARGMAX_MASKED
        if fills_feed_cell and isinstance(step, Step) and step.fed:
            pick = SampleRequest(self._sampling, len(self.tokens) + 1, step.banned_token_ids)
            return self.blocked[0], ReadbackRequest(step.readback, [pick])
        return None

    def answer(self, result: ReadbackResult) -> None:
        """Take the result of one chunk of the running step, and reply once the last has come."""
        assert self._running
        self._chunks.append([checked(token) for token in result] if isinstance(result, list) else result)
        self.num_logits -= len(result)
        if self.num_logits:
            return
        whole, (pending, step) = np.concatenate(self._chunks), self._running
        if step.readback is Readback.HOST_LOGITS:
            self._end(Reply(self.id, pending.tag, self.committed, logits=whole))
        else:
            self.feed_cell = int(whole[-1]) if step.readback is Readback.ARGMAX_MASKED else None
            self._end(Reply(self.id, pending.tag, self.committed, whole.tolist()))

    def fail(self, error: DraftwireError) -> None:
        assert self._running
        self.commit(0)
        self._end(Reply(self.id, self._running[0].tag, self.committed, error=error))

    def _end(self, reply: Reply) -> None:
        assert self._running
        self._running[0].reply(reply)
        self.num_logits, self._running, self._chunks = 0, None, []
        self._streams.resume(self)


class VerifyStreams:
    """All the streams. They take turns, and share the limits on rows and tokens."""

    def __init__(
        self, model: Model, tenants: TenantChecks, max_context: int, limits: Limits, schedule: Callable[[Row], None]
    ) -> None:
        self.model, self._tenants, self._max_context, self._limits = model, tenants, max_context, limits
        self._schedule = schedule
        self.rows: dict[VerifyRow, float] = {}  # when each was last used, in that order
        self.tokens = 0
        self.pending_streams: dict[VerifyStream, None] = {}  # those with commands to take, in turn

    def open(self, caller: str, expired: Callable[[Reply], None]) -> VerifyStream:
        return VerifyStream(caller, expired)

    def is_in_use(self) -> bool:
        """Whether a row is running a step, or has just had a command. Any thread may call this."""
        since = time.monotonic() - _IN_USE_SECONDS
        return any(row.num_logits or used > since for row, used in self.rows.copy().items())

    def submit(self, stream: VerifyStream, commands: Sequence[PendingCommand]) -> None:
        stream.pending += commands
        if stream.pending:
            self.pending_streams[stream] = None

    def resume(self, row: VerifyRow) -> None:
        """Put the commands that waited for a row's step first in line."""
        self._touch(row)
        row.stream.pending.extendleft(reversed(row.blocked))
        row.blocked.clear()
        self.submit(row.stream, ())

    def close(self, stream: VerifyStream) -> None:
        self.pending_streams.pop(stream, None)
        stream.pending.clear()
        for row in list(stream.rows.values()):
            self._close(row)

    def work(self) -> None:
        """Apply commands for a bounded time, and close the rows that have been idle for too long."""
        now, seconds = time.monotonic(), self._limits.idle_row_seconds
        while self.pending_streams and time.monotonic() < now + _COMMAND_SECONDS:
            del self.pending_streams[stream := next(iter(self.pending_streams))]
            self._take(stream, stream.pending.popleft())
            self.submit(stream, ())
        while self.rows and now - self.rows[row := next(iter(self.rows))] > seconds:
            if row.num_logits:
                self._touch(row)
                continue
            self._close(row)
            error = DraftwireError(f"row {row.id} was idle for {seconds} s and is closed", Code.DEADLINE_EXCEEDED)
            row.stream.expired(Reply(row.id, 0, row.committed, error=error))

    def _touch(self, row: VerifyRow) -> None:
        self.rows.pop(row, None)
        self.rows[row] = time.monotonic()

    def _take(self, stream: VerifyStream, pending: PendingCommand) -> None:
        row, error = stream.rows.get(pending.row), None
        if row and row.num_logits:
            row.blocked.append(pending)
            return
        try:
            self._apply(stream, row, pending)
        except DraftwireError as refusal:
            error = refusal.with_traceback(None)  # its frames would form a cycle, which only a collection frees
        if row := stream.rows.get(pending.row):
            self._touch(row)
        if error or not isinstance(pending.command, Step):
            pending.reply(Reply(pending.row, pending.tag, row.committed if row else 0, error=error))

    def _apply(self, stream: VerifyStream, row: VerifyRow | None, pending: PendingCommand) -> None:
        match command := pending.command:
            case DraftwireError():
                raise command
            case Open():
                require(row is None, f"row {pending.row} is already open", Code.ALREADY_EXISTS)
                self._open(stream, command)
            case _ if row is None:
                raise DraftwireError(f"row {pending.row} is not open", Code.NOT_FOUND)
            case Step():
                row.start(pending, command, self._step_tokens(row, command))
                self._schedule(row)
            case Commit():
                count = len(row.tokens) - row.committed
                require(count, "there is no step to commit", Code.FAILED_PRECONDITION)
                require(command.count <= count, f"the last step has only {count} tokens", Code.OUT_OF_RANGE)
                row.commit(command.count)
            case Close():
                self._close(row)

    def _reserve_tokens(self, length: int, more: int) -> None:
        """Count new tokens against the limits. This must be a command's last check, since it changes the count."""
        context, most = self._max_context, self._limits.max_verify_tokens
        require(length + more <= context, f"a row holds at most {context} tokens", Code.OUT_OF_RANGE)
        require(self.tokens + more <= most, f"all Verify rows hold at most {most} tokens", Code.RESOURCE_EXHAUSTED)
        self.tokens += more

    def _open(self, stream: VerifyStream, command: Open) -> None:
        per_stream, total = self._limits.max_rows_per_stream, self._limits.max_verify_rows
        require(len(stream.rows) < per_stream, f"a stream holds at most {per_stream} rows", Code.RESOURCE_EXHAUSTED)
        require(len(self.rows) < total, f"all Verify streams hold at most {total} rows", Code.RESOURCE_EXHAUSTED)
        check_token_ids("token_ids", command.token_ids[: self._max_context], self.model.vocab_size)
        command.sampling.check()
        self._tenants.check_salt(command.cache_salt)
        adapter = self._tenants.adapter(command.adapter)
        self._reserve_tokens(0, len(command.token_ids))
        stream.rows[command.row] = VerifyRow(self, stream, command, adapter)

    def _step_tokens(self, row: VerifyRow, step: Step) -> list[int]:
        most, vocab_size = self._limits.max_step_tokens, self.model.vocab_size
        require(step.fed != bool(step.token_ids), "a step takes either token_ids or the feed cell")
        allowed = MAX_BANNED if step.readback is Readback.ARGMAX_MASKED else 0
        require(len(step.banned_token_ids) <= allowed, f"only ARGMAX_MASKED bans ids, and at most {MAX_BANNED}")
        if step.readback is Readback.HOST_LOGITS:
            most = min(most, self._limits.max_logits_bytes // (4 * vocab_size))
        require(len(step.token_ids) <= most, f"such a step takes at most {most} tokens", Code.RESOURCE_EXHAUSTED)
        check_token_ids("token_ids", step.token_ids, vocab_size)
        check_token_ids("banned_token_ids", step.banned_token_ids, vocab_size)
        if not step.fed:
            require(row.committed == len(row.tokens), "commit the last step first", Code.FAILED_PRECONDITION)
            tokens = list(step.token_ids)
        elif row.feed_cell is None:
            raise DraftwireError("a fed step follows an uncommitted ARGMAX_MASKED step", Code.FAILED_PRECONDITION)
        else:
            tokens = [row.feed_cell]
        self._reserve_tokens(len(row.tokens), len(tokens))
        return tokens

    def _close(self, row: VerifyRow) -> None:
        del row.stream.rows[row.id], self.rows[row]
        self.tokens -= len(row.tokens)
        row.done = True
        self._schedule(row)
