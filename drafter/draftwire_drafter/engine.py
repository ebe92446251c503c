"""The drafter's engine: applies verifiers' commands to rows, and drafts for all of them together."""

import functools
import logging
import time
from collections.abc import Callable, Sequence

import torch

from draftwire.compute import Compute
from draftwire.draft import Advance, Close, Command, DrafterInfo, Failure, Open, Path, Ready, Reply, Taps
from draftwire.errors import Code, DraftwireError, require
from draftwire.fairness import round_robin, scoped_salt
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS, check_token_ids, common_prefix
from draftwire.link.admission import mismatches
from draftwire.provider import Checkpoint, Draft, DraftLimit, Provider, TargetView
from draftwire.runtime.compute_queue import ComputeQueue
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.prefix.disk_read import DiskRead, StateSource
from draftwire.runtime.prefix.settings import CacheSettings
from draftwire.runtime.prefix.store import PrefixStore, key_of
from draftwire.serving.request_log import as_request_id
from draftwire_drafter.groups import DrafterRow, RowGroups, VerifierStream
from draftwire_drafter.metrics import DrafterMetrics
from draftwire_drafter.providers.draft_model import DraftModelProvider
from draftwire_drafter.providers.head import HeadProvider
from draftwire_drafter.window import Window

log = logging.getLogger(__name__)

MAX_ROWS_PER_STREAM = 1024
MAX_GROUP_ROWS = 64
_MAX_ROW_TOKENS = 2**32 - 1  # positions have 32 bits on the wire
_MAX_BRANCHES = 64  # in one group; they lie outside the KV budget


def _log_row(request_id: str, **fields: object) -> None:
    if request_id:
        log.info("row", extra={"fields": {"id": request_id, **fields}})


class DraftEngine:
    """Serves all verifiers' rows. Any thread may call the public methods; the rest runs on the compute queue."""

    def __init__(
        self, name: str, provider: Provider, caches: CacheSettings, compute: Compute, window: int | None
    ) -> None:
        self._compute = compute
        self._name, self._provider, self._kv_bytes = name, provider, caches.kv_bytes
        self.tokenizers = provider.target_tokenizers if isinstance(provider, DraftModelProvider) else None
        self._window = Window.of(provider, window)
        self._max_context = 0 if self._window.size else provider.max_context
        self._groups = RowGroups(provider)
        self._streams: set[VerifierStream] = set()
        self._finishing: set[VerifierStream] = set()
        self._restoring: dict[DrafterRow, DiskRead] = {}  # in neither group, while their checkpoints are read from disk
        self._rows = self._tokens = 0
        self.describe = functools.lru_cache(64)(self._describe)
        self.queue = ComputeQueue("drafter", self._step)
        if isinstance(provider, DraftModelProvider | HeadProvider):
            provider.reserve(caches.reserved_bytes)
            self.queue.post(provider.ops.activate)  # so that an event for the checkpoint writer is on its stream
        self.metrics = metrics = DrafterMetrics()
        self._namespace = provider.checkpoint_namespace()  # with none, no checkpoint is kept
        model = provider.model if isinstance(provider, DraftModelProvider) else None
        layout = model.layout if isinstance(model, Decoder) else None
        source = StateSource(self._namespace, layout, provider.load_checkpoint) if self._namespace else None
        self._checkpoints = PrefixStore(caches, source, metrics)
        metrics.watch("rows_active", "Open rows.", lambda: self._rows)
        metrics.watch("kv_bytes", "The state of open rows.", lambda: self._bytes(self._rows, self._tokens))
        metrics.watch("engine_step_age_seconds", "How long the present step has lasted.", self.queue.busy_seconds)

    def _describe(self, target: TargetView | None) -> DrafterInfo:
        """Return the handshake's answer. A drafter that translates for a target gives that target's fingerprint."""
        provider, fingerprint = self._provider, self._provider.tokenizer_fingerprint
        if target and self.tokenizers:
            unknown = (
                f"the tokenizers of {self._name!r} and {target.model!r} give different ids to some tokens; "
                "name the target to the drafter with --target"
            )
            fingerprint = target.tokenizer_fingerprint
            require(self.tokenizers.find(fingerprint), unknown, Code.FAILED_PRECONDITION)
        info = DrafterInfo(
            model=self._name,
            checkpoint_namespace=provider.checkpoint_namespace(),
            tokenizer_fingerprint=fingerprint,
            max_context=self._max_context,
            max_depth=MAX_DRAFT_TOKENS,
            supports_external_tokens=provider.supports_external_tokens,
            supports_target_adapters=provider.supports_target_adapters,
            target_tap_layers=tuple(provider.target_tap_layers(target)) if target else (),
            draft_vocabulary_size=len(provider.draft_vocabulary(target) or ()) if target else 0,
            compute=self._compute,
            max_read_tokens=self._window.max_tokens,
        )
        if target:
            require(target.vocab_size > 0, "the target has no vocab_size")
            problems = "; ".join(mismatches(info, target))
            require(not problems, problems, Code.FAILED_PRECONDITION)
        return info

    def connect(
        self, target: TargetView, deliver: Callable[[Sequence[Reply]], None], caller: str = ""
    ) -> VerifierStream:
        """Open a stream, or raise if the provider cannot draft for this target."""
        return VerifierStream(target, deliver, len(self.describe(target).target_tap_layers), caller)

    def submit(self, stream: VerifierStream, commands: Sequence[Command | Failure]) -> None:
        """Queue a message's commands. A `Failure` stands for a command that could not be read."""
        arrived = time.perf_counter()
        stream.submitted += 1

        def apply() -> None:
            self._streams.add(stream)
            for command in commands:
                self._run_or_reset(self._apply, stream, command, arrived)
            stream.applied += 1

        self.queue.post(apply)

    def finish(self, stream: VerifierStream) -> None:
        """Note that the verifier will send no more. Once all that it sent is answered, it gets an empty delivery."""
        self.queue.post(lambda: self._finishing.add(stream))

    def disconnect(self, stream: VerifierStream) -> None:
        def forget() -> None:
            while stream.rows:
                self._run_or_reset(self._close, next(iter(stream.rows.values())))
            self._streams.discard(stream)
            self._finishing.discard(stream)

        self.queue.post(forget)

    def close(self) -> None:
        self.queue.stop()
        self._checkpoints.close()

    def _run_or_reset(self, action: Callable[..., None], *arguments: object) -> None:
        """Run an action, and fail all rows if the provider raises, since its groups may then be in any state."""
        try:
            action(*arguments)
        except Exception:
            ids = [row.request_id for stream in self._streams for row in stream.rows.values() if row.request_id]
            log.exception("the provider failed", extra={"fields": {"ids": ids[:MAX_GROUP_ROWS]}})
            for stream in self._streams:
                stream.outbox += [
                    Failure(row, DraftwireError("the provider failed", Code.INTERNAL)) for row in stream.rows
                ]
                self.metrics.refusals.inc(len(stream.rows))
                stream.rows.clear()
                stream.deferred = 0
            self._restoring.clear()
            self._groups = RowGroups(self._provider)
            self._rows = self._tokens = 0

    def _apply(self, stream: VerifierStream, command: Command | Failure, arrived: float) -> None:
        row = stream.rows.get(command.row)
        try:
            match command:
                case Failure():
                    raise command.error
                case Open():
                    require(row is None, f"row {command.row} is already open", Code.ALREADY_EXISTS)
                    self._open(stream, command)
                case _ if row is None:
                    raise DraftwireError(f"row {command.row} is not open", Code.NOT_FOUND)
                case Advance():
                    self._advance(row, command, arrived)
                case Taps():
                    self._observe(row, command)
                case Close():
                    self._close(row)
        except DraftwireError as error:
            if isinstance(command, Open):
                _log_row(as_request_id(command.request_id), code=error.code.name.lower())
            self._refuse(stream, command.row, error)

    def _refuse(self, stream: VerifierStream, row: int, error: DraftwireError) -> None:
        self.metrics.refusals.inc()
        stream.outbox.append(Failure(row, error))
        if row in stream.rows and error.code is not Code.ALREADY_EXISTS:
            self._close(stream.rows[row], code=error.code.name.lower())

    def _bytes(self, rows: int, tokens: int) -> int:
        return rows * self._provider.bytes_per_row + tokens * self._provider.bytes_per_token

    def _reserve_tokens(self, stream: VerifierStream, length: int, tokens: Sequence[int]) -> None:
        """Check new tokens for a row of this length, and count the change in what the row holds."""
        check_token_ids("token_ids", tokens, stream.target.vocab_size)
        context, end = self._max_context or _MAX_ROW_TOKENS, length + len(tokens)
        require(end <= context, f"a row holds at most {context} tokens", Code.OUT_OF_RANGE)
        count = len(tokens) - self._window.num_skipped(end) + self._window.num_skipped(length)
        while self._bytes(self._rows + (not length), self._tokens + count) > self._kv_bytes:
            error = DraftwireError("the drafter's KV budget is spent", Code.RESOURCE_EXHAUSTED)
            held = {each: sum(len(row.tokens) for row in each.rows.values()) for each in self._streams}
            largest = max(held, key=held.__getitem__)
            if held[stream] + count >= held[largest]:  # or two verifiers would take turns at evicting each other
                raise error
            self._refuse(largest, next(reversed(largest.rows)), error)
        self._tokens += count

    def _open(self, stream: VerifierStream, command: Open) -> None:
        require(command.token_ids, "a row opens with at least one token")
        command.sampling.check()
        adaptable = self._provider.supports_target_adapters or not command.adapter
        require(adaptable, "this drafter cannot draft for an adapted target", Code.FAILED_PRECONDITION)
        room = len(stream.rows) < MAX_ROWS_PER_STREAM
        require(room, f"a stream holds at most {MAX_ROWS_PER_STREAM} rows", Code.RESOURCE_EXHAUSTED)
        self._reserve_tokens(stream, 0, command.token_ids)
        target = stream.target
        translated = self._provider.tokenizer_fingerprint not in ("", target.tokenizer_fingerprint)
        target_key = (target.identity, command.adapter) if stream.taps else (target.tokenizer_fingerprint,) * translated
        key = key_of(scoped_salt(stream.caller, command.cache_salt), *target_key)
        row = stream.rows[command.row] = DrafterRow(stream, command.row, list(command.token_ids), command.sampling, key)
        row.request_id = as_request_id(command.request_id)
        self._rows += 1
        self._window.slide(row)
        # A tapped row always reads its last token: a cropped checkpoint lacks the output that drafts start from.
        found, read = self._checkpoints.find(key, row.tokens[:-1] if stream.taps else row.tokens)
        if read is None:
            self._start(row, found, found)
            return
        self._restoring[row] = read
        read.start(self.queue.post, lambda stored: self._run_or_reset(self._restored, row, stored or found, found))

    def _restored(self, row: DrafterRow, checkpoint: Checkpoint | None, in_memory: Checkpoint | None) -> None:
        if self._restoring.pop(row, None):
            self._start(row, checkpoint, in_memory)
            while row.deferred:
                row.stream.deferred -= 1
                self._apply(row.stream, row.deferred.pop(0), 0.0)

    def _start(self, row: DrafterRow, checkpoint: Checkpoint | None, in_memory: Checkpoint | None) -> None:
        self._groups.add(row, checkpoint)
        row.cached = self._window.position_after(row, row.num_given_tokens)
        self.metrics.restores["hit" if row.num_given_tokens else "miss"].inc()
        self.metrics.restored_tokens.inc(row.num_given_tokens)
        self._checkpoints.count_reuse(len(in_memory.tokens) if in_memory else 0, row.num_given_tokens)

    def _keep(self, row: DrafterRow, checkpoint: Checkpoint) -> None:
        if self._namespace:
            self._checkpoints.put(row.key, checkpoint)

    def _advance(self, row: DrafterRow, command: Advance, arrived: float) -> None:
        length = row.length
        in_order = command.position == length
        require(in_order, f"row {row.id} has {length} tokens, not {command.position}", Code.FAILED_PRECONDITION)
        require(command.depth <= MAX_DRAFT_TOKENS, f"depth must be at most {MAX_DRAFT_TOKENS}")
        require(0 <= command.min_confidence <= 1, "min_confidence must be between 0 and 1")
        check_token_ids("forced_token_ids", command.forced_token_ids, row.stream.target.vocab_size)
        self._reserve_tokens(row.stream, length, command.token_ids)
        if row.request:
            row.stream.outbox.append(Path(row.id, length))  # superseded, but every request gets an answer
        row.tokens += command.token_ids
        num_confirmed = common_prefix(row.unconfirmed, command.token_ids)
        row.unconfirmed = row.unconfirmed[num_confirmed:] if num_confirmed == len(command.token_ids) else ()
        self.metrics.confirmed.inc(num_confirmed)
        row.request, row.requested_at = command if command.depth else None, arrived
        if self._window.slide(row):
            self._restart(row)
        self._catch_up(row)

    def _restart(self, row: DrafterRow) -> None:
        """Read a row again, after its window has moved."""
        found = self._checkpoints.memory.get(row.key, row.tokens)
        if read := self._restoring.pop(row, None):
            read.is_cancelled = True
            self._start(row, found, found)
        else:
            self._groups.remove(row)
            self._groups.add(row, found)

    def _observe(self, row: DrafterRow, command: Taps) -> None:
        count, *shape = command.states.shape
        require(row.stream.taps, "this drafter taps no layers", Code.FAILED_PRECONDITION)
        expected = [row.stream.taps, row.stream.target.hidden_size]
        require(shape == expected, f"each position's states must have the shape {expected}, not {shape}")
        committed = command.position + count <= len(row.tokens)
        require(committed, f"row {row.id} has only {len(row.tokens)} positions", Code.OUT_OF_RANGE)
        if row in self._restoring:
            row.deferred.append(command)
            row.stream.deferred += 1
            return
        gap = f"row {row.id} needs states from position {row.num_observed_states}, not from {command.position}"
        require(command.position <= row.num_observed_states, gap, Code.DATA_LOSS)
        if len(new := command.states[row.num_observed_states - command.position :]):
            row.states.append(new if isinstance(new, torch.Tensor) else torch.tensor(new))
            row.num_observed_states += len(new)
            self._catch_up(row)

    def _catch_up(self, row: DrafterRow) -> None:
        whole = row.num_ready_tokens == len(row.tokens)
        if row.request and whole and row in self._groups.drafting and not self._groups.commit(row):
            self._groups.add(row, self._groups.remove(row))

    def _close(self, row: DrafterRow, **outcome: str) -> None:
        _log_row(row.request_id, tokens=row.length, **outcome)
        del row.stream.rows[row.id]
        self._rows -= 1
        self._tokens -= len(row.tokens)
        row.stream.deferred -= len(row.deferred)
        row.deferred.clear()
        if read := self._restoring.pop(row, None):
            read.is_cancelled = True
            return
        if row in self._groups.drafting:
            self._groups.commit(row)
        self._keep(row, self._groups.remove(row))

    def _step(self) -> float | None:
        """Draft, and then prefill one chunk, so that neither can starve the other."""
        self._checkpoints.make_room(self._bytes(self._rows, self._tokens))
        for work in (self._promote, self._draft, self._prefill):
            self._run_or_reset(work)
            self._flush()
        busy = self._groups.prefilling_streams() | {row.stream for row in self._waiting()}
        for stream in self._finishing - busy - {row.stream for row in self._restoring}:
            stream.deliver([])
        return 0 if busy else None

    def _waiting(self) -> list[DrafterRow]:
        return [row for row in self._groups.drafting if row.request and row.is_complete]

    def _flush(self) -> None:
        for stream in self._streams:
            if stream.outbox:
                replies, stream.outbox = stream.outbox, []
                stream.deliver(replies)

    def _prefill(self) -> None:
        if self._groups.prefilling_streams():
            self.metrics.prefill_tokens.inc(self._groups.prefill())

    def _promote(self) -> None:
        for row, checkpoint in self._groups.promote():
            if row.cached is not None:
                self._keep(row, checkpoint)
                row.stream.outbox.append(Ready(row.id, row.cached))
                row.cached = None

    def _max_draft_length(self, row: DrafterRow) -> int:
        return self._provider.max_context - len(row.tokens) if self._provider.max_context else 2 * MAX_DRAFT_TOKENS + 1

    def _draft(self) -> None:
        """Draft for the waiting rows. Verifiers take turns, so that one delays another by one group at most."""
        waiting = round_robin(sorted(self._waiting(), key=lambda row: row.requested_at), lambda row: row.stream)
        requests = {row: row.request for row in waiting[:MAX_GROUP_ROWS] if row.request}
        if not requests:
            return
        started, limits, ahead = time.perf_counter(), {}, {}
        for row, request in requests.items():
            row.request, row.constraints.forced = None, request.forced_token_ids
            limits[row] = DraftLimit(min(request.depth, self._max_draft_length(row)), request.min_confidence)
            if request.lookahead and self._max_draft_length(row) > 2 * request.depth:
                ahead[row] = max(request.branches, 1)
        drafts = self._groups.draft(limits)
        seconds = time.perf_counter() - started
        for row, draft in drafts.items():
            waited = started - row.requested_at
            path = Path(row.id, row.length, draft.tokens, draft.confidences, False, waited, seconds)
            row.stream.outbox.append(path)
            row.unconfirmed = draft.tokens
            self.metrics.proposed.inc(len(draft.tokens))
            self.metrics.queue_seconds.observe(waited)
        self.metrics.compute_seconds.observe(seconds)
        self.metrics.group_size.observe(len(drafts))
        self._flush()
        if ahead:
            share = max(1, _MAX_BRANCHES // len(ahead))
            self._draft_ahead({row: (drafts[row], limits[row], min(count, share)) for row, count in ahead.items()})

    def _draft_ahead(self, rows: dict[DrafterRow, tuple[Draft, DraftLimit, int]]) -> None:
        """While the verifier checks these drafts, draft on from their likeliest outcomes."""
        started = time.perf_counter()
        branches = self._groups.branch(rows)
        seconds = time.perf_counter() - started
        for row, paths in branches.items():
            row.stream.outbox += [
                Path(row.id, row.length, path.tokens, path.confidences, True, 0.0, seconds) for path in paths
            ]
