"""The rows of one Verify stream. Everything here runs on the compute thread."""

import time
from collections import deque
from collections.abc import Callable, Sequence

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.tokens import check_token_ids
from draftwire.runtime.backends.ops import Pick
from draftwire.verify import Close, Commit, Open, Readback, Reply, Step
from draftwire_verifier.api.intake import Intake
from draftwire_verifier.engine.pending import PendingCommand
from draftwire_verifier.engine.readback import MAX_BANNED, ReadbackRequest, Result, checked
from draftwire_verifier.engine.row import Row


class VerifyRow(Row):
    """`tokens` holds the committed tokens and then the pending step's."""

    def __init__(self, stream: "VerifyStream", command: Open, intake: Intake) -> None:
        adapter = intake.adapter(command.adapter)
        super().__init__(list(command.token_ids), intake.model.new_cache(), command.cache_salt, adapter)
        self._stream, self._sampling = stream, command.sampling
        self.committed = len(self.tokens)
        self.feed_cell: int | None = None
        self.used_at = time.monotonic()
        self._running: tuple[PendingCommand, Step] | None = None

    def start(self, order: PendingCommand, step: Step, tokens: list[int]) -> None:
        self.committed, self.feed_cell = len(self.tokens), None
        self.tokens += tokens
        self.wanted, self._running = len(tokens), (order, step)

    def keep(self, count: int) -> None:
        self.committed += count
        self.feed_cell = None
        del self.tokens[self.committed :]
        self.cache.truncate(self.committed)

    def reading(self, positions: int) -> ReadbackRequest:
        assert self._running
        step, first = self._running[1], self.committed + 1
        return ReadbackRequest(
            step.readback, [Pick(self._sampling, first + i, step.banned_token_ids) for i in range(positions)]
        )

    def answer(self, result: Result) -> None:
        assert self._running
        order, step = self._running
        if not isinstance(result, list):
            self._end(Reply(order.row, order.tag, self.committed, logits=result))
            return
        ids = [checked(token) for token in result]
        self.feed_cell = ids[-1] if step.readback is Readback.ARGMAX_MASKED else None
        self._end(Reply(order.row, order.tag, self.committed, ids))

    def fail(self, error: DraftwireError) -> None:
        assert self._running
        self.keep(0)
        self._end(Reply(self._running[0].row, self._running[0].tag, self.committed, error=error))

    def _end(self, reply: Reply) -> None:
        assert self._running
        order = self._running[0]
        self.wanted, self._running, self.used_at = 0, None, time.monotonic()
        order.reply(reply)
        self._stream.advance(order.row)


class VerifyStream:
    """Each row takes its commands in order; a command waits only for its own row's running step."""

    def __init__(self, intake: Intake, schedule: Callable[[Row], None], expired: Callable[[Reply], None]) -> None:
        self._intake, self._schedule, self._expired = intake, schedule, expired
        self._rows: dict[int, VerifyRow] = {}
        self._orders: dict[int, deque[PendingCommand]] = {}

    def submit(self, orders: Sequence[PendingCommand]) -> None:
        for order in orders:
            self._orders.setdefault(order.row, deque()).append(order)
            self.advance(order.row)

    def advance(self, row_id: int) -> None:
        orders = self._orders.get(row_id)
        while orders and not (row_id in self._rows and self._rows[row_id].wanted):
            order, error = orders.popleft(), None
            try:
                self._apply(order)
            except DraftwireError as refusal:
                error = refusal
            if error or not isinstance(order.command, Step):
                row = self._rows.get(row_id)
                order.reply(Reply(row_id, order.tag, row.committed if row else 0, error=error))
        if not orders:
            self._orders.pop(row_id, None)

    def _apply(self, order: PendingCommand) -> None:
        command, row = order.command, self._rows.get(order.row)
        if row:
            row.used_at = time.monotonic()
        match command:
            case DraftwireError():
                raise command
            case Open():
                require(row is None, f"row {order.row} is already open", Code.ALREADY_EXISTS)
                self._open(command)
            case _ if row is None:
                raise DraftwireError(f"row {order.row} is not open", Code.NOT_FOUND)
            case Step():
                row.start(order, command, self._step_tokens(row, command))
            case Commit():
                pending = len(row.tokens) - row.committed
                require(pending, "there is no step to commit", Code.FAILED_PRECONDITION)
                require(command.count <= pending, f"the last step has only {pending} tokens", Code.OUT_OF_RANGE)
                row.keep(command.count)
            case Close():
                self._close(order.row)

    def _check_length(self, length: int) -> None:
        context = self._intake.max_context
        require(length <= context, f"a row holds at most {context} tokens", Code.OUT_OF_RANGE)

    def _open(self, command: Open) -> None:
        most = self._intake.limits.max_rows_per_stream
        require(len(self._rows) < most, f"a stream holds at most {most} rows", Code.RESOURCE_EXHAUSTED)
        self._check_length(len(command.token_ids))
        check_token_ids("token_ids", command.token_ids, self._intake.tokenizer.vocab_size)
        command.sampling.check()
        self._intake.check_salt(command.cache_salt)
        self._rows[command.row] = VerifyRow(self, command, self._intake)
        self._schedule(self._rows[command.row])

    def _step_tokens(self, row: VerifyRow, step: Step) -> list[int]:
        limits, vocab_size = self._intake.limits, self._intake.tokenizer.vocab_size
        require(step.fed != bool(step.token_ids), "a step takes either token_ids or the feed cell")
        check_token_ids("token_ids", step.token_ids, vocab_size)
        check_token_ids("banned_token_ids", step.banned_token_ids, vocab_size)
        allowed = MAX_BANNED if step.readback is Readback.ARGMAX_MASKED else 0
        require(len(step.banned_token_ids) <= allowed, f"only ARGMAX_MASKED bans ids, and at most {MAX_BANNED}")
        most = limits.max_step_tokens
        if step.readback is Readback.HOST_LOGITS:
            most = min(most, limits.max_logits_bytes // (4 * vocab_size))
        require(len(step.token_ids) <= most, f"such a step takes at most {most} tokens", Code.RESOURCE_EXHAUSTED)
        if not step.fed:
            require(row.committed == len(row.tokens), "commit the last step first", Code.FAILED_PRECONDITION)
            tokens = list(step.token_ids)
        elif row.feed_cell is None:
            raise DraftwireError("a fed step follows an uncommitted ARGMAX_MASKED step", Code.FAILED_PRECONDITION)
        else:
            tokens = [row.feed_cell]
        self._check_length(len(row.tokens) + len(tokens))
        return tokens

    def _close(self, row_id: int) -> None:
        self._rows.pop(row_id).done = True

    def expire(self, now: float) -> None:
        seconds = self._intake.limits.idle_row_seconds
        for row_id, row in list(self._rows.items()):
            if not row.wanted and now - row.used_at > seconds:
                self._close(row_id)
                error = DraftwireError(f"row {row_id} was idle for {seconds} s and is closed", Code.DEADLINE_EXCEEDED)
                self._expired(Reply(row_id, 0, row.committed, error=error))

    def close(self) -> None:
        self._orders.clear()
        for row_id in list(self._rows):
            self._close(row_id)
