"""The drafter's engine: applies verifiers' commands to rows, and drafts for all of them together."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence

import torch

from draftwire.compute import Compute
from draftwire.draft import Advance, Close, Command, DrafterInfo, Failure, Open, Path, Ready, Reply, Taps
from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.tokens import check_token_ids, common_prefix
from draftwire.link.admission import mismatches
from draftwire.plan import MAX_DRAFT_TOKENS
from draftwire.provider import Checkpoint, Draft, DraftLimit, Provider, TargetView
from draftwire.runtime.compute_queue import ComputeQueue
from draftwire_drafter.checkpoints.store import Checkpoints, key_of
from draftwire_drafter.fairness import next_group, victim
from draftwire_drafter.groups import DrafterRow, Groups, Peer
from draftwire_drafter.metrics import DrafterMetrics
from draftwire_drafter.providers.draft_model import DraftModelProvider
from draftwire_drafter.providers.rows import RowProvider

log = logging.getLogger(__name__)

MAX_ROWS_PER_STREAM = 1024
_MAX_BRANCHES = 64  # in one group; they lie outside the KV budget


class DraftEngine:
    """The public methods are for any thread. The rest runs on the compute queue."""

    def __init__(
        self, name: str, provider: Provider, checkpoints: Checkpoints, kv_bytes: int, compute: Compute
    ) -> None:
        self._compute = compute
        self._name, self._provider, self._checkpoints, self._kv_bytes = name, provider, checkpoints, kv_bytes
        self.tokenizers = provider.target_tokenizers if isinstance(provider, DraftModelProvider) else None
        self._groups = Groups(provider)
        self._peers: set[Peer] = set()
        self._finishing: set[Peer] = set()
        self._restoring: set[DrafterRow] = set()  # in neither group, while their checkpoints are read from disk
        self._rows = self._tokens = 0
        self.describe = functools.lru_cache(64)(self._describe)
        self.queue = ComputeQueue("drafter", self._step)
        if isinstance(provider, RowProvider):
            provider.reserve(kv_bytes + checkpoints.memory_bytes)
            self.queue.post(provider.ops.activate)  # so that an event for the checkpoint writer is on its stream
        self.metrics = metrics = DrafterMetrics()
        metrics.watch("rows_active", "Open rows.", lambda: self._rows)
        metrics.watch("kv_bytes", "The state of open rows.", lambda: self._bytes(self._rows, self._tokens))
        metrics.watch("kv_budget_bytes", "The most state that open rows may hold.", lambda: kv_bytes)
        metrics.watch("prefix_store_bytes", "Checkpoints in memory.", lambda: checkpoints.memory.nbytes)
        metrics.watch("engine_step_age_seconds", "How long the present step has lasted.", self.queue.busy_seconds)

    def _describe(self, target: TargetView | None) -> DrafterInfo:
        """A drafter that translates for a target answers with that target's fingerprint."""
        provider, fingerprint = self._provider, self._provider.tokenizer_fingerprint
        if target and self.tokenizers:
            unknown = (
                f"the tokenizers of {self._name!r} and {target.model!r} give different ids to some tokens; "
                "name the target to the drafter with --target"
            )
            require(
                self.tokenizers.find(fingerprint := target.tokenizer_fingerprint), unknown, Code.FAILED_PRECONDITION
            )
        info = DrafterInfo(
            model=self._name,
            checkpoint_namespace=provider.checkpoint_namespace(),
            tokenizer_fingerprint=fingerprint,
            max_context=provider.max_context,
            max_depth=MAX_DRAFT_TOKENS,
            supports_external_tokens=provider.supports_external_tokens,
            supports_target_adapters=provider.supports_target_adapters,
            target_tap_layers=tuple(provider.target_tap_layers(target)) if target else (),
            draft_vocabulary_size=len(provider.draft_vocabulary(target) or ()) if target else 0,
            compute=self._compute,
        )
        if target:
            require(target.vocab_size > 0, "the target has no vocab_size")
            problems = "; ".join(mismatches(info, target))
            require(not problems, problems, Code.FAILED_PRECONDITION)
        return info

    def connect(self, target: TargetView, deliver: Callable[[Sequence[Reply]], None]) -> Peer:
        """Raises unless it can draft for this target."""
        return Peer(target, deliver, len(self.describe(target).target_tap_layers))

    def submit(self, peer: Peer, commands: Sequence[Command | Failure]) -> None:
        """A `Failure` stands for a command that could not be read."""
        arrived = time.perf_counter()
        peer.submitted += 1

        def apply() -> None:
            self._peers.add(peer)
            for command in commands:
                self._guarded(self._apply, peer, command, arrived)
            peer.applied += 1

        self.queue.post(apply)

    def finish(self, peer: Peer) -> None:
        """The verifier will send no more. Once all that it sent is answered, it gets an empty delivery."""
        self.queue.post(lambda: self._finishing.add(peer))

    def disconnect(self, peer: Peer) -> None:
        def forget() -> None:
            while peer.rows:
                self._guarded(self._close, next(iter(peer.rows.values())))
            self._peers.discard(peer)
            self._finishing.discard(peer)

        self.queue.post(forget)

    def close(self) -> None:
        self.queue.stop()
        self._checkpoints.close()

    def _guarded(self, action: Callable[..., None], *arguments: object) -> None:
        """A provider that raises may have left its groups in any state, so all rows start again."""
        try:
            action(*arguments)
        except Exception:
            log.exception("the provider failed")
            for peer in self._peers:
                peer.outbox += [Failure(row, DraftwireError("the provider failed", Code.INTERNAL)) for row in peer.rows]
                self.metrics.refusals.inc(len(peer.rows))
                peer.rows.clear()
                peer.deferred = 0
            self._restoring.clear()
            self._groups = Groups(self._provider)
            self._rows = self._tokens = 0

    def _apply(self, peer: Peer, command: Command | Failure, arrived: float) -> None:
        row = peer.rows.get(command.row)
        try:
            match command:
                case Failure():
                    raise command.error
                case Open():
                    require(row is None, f"row {command.row} is already open", Code.ALREADY_EXISTS)
                    self._open(peer, command)
                case _ if row is None:
                    raise DraftwireError(f"row {command.row} is not open", Code.NOT_FOUND)
                case Advance():
                    self._advance(row, command, arrived)
                case Taps():
                    self._observe(row, command)
                case Close():
                    self._close(row)
        except DraftwireError as error:
            self._refuse(peer, command.row, error)

    def _refuse(self, peer: Peer, row: int, error: DraftwireError) -> None:
        self.metrics.refusals.inc()
        peer.outbox.append(Failure(row, error))
        if row in peer.rows and error.code is not Code.ALREADY_EXISTS:
            self._close(peer.rows[row])

    def _bytes(self, rows: int, tokens: int) -> int:
        return rows * self._provider.bytes_per_row + tokens * self._provider.bytes_per_token

    def _make_room(self, peer: Peer, length: int, tokens: Sequence[int]) -> None:
        check_token_ids("token_ids", tokens, peer.target.vocab_size)
        context = self._provider.max_context or math.inf
        require(length + len(tokens) <= context, f"a row holds at most {context} tokens", Code.OUT_OF_RANGE)
        while self._bytes(self._rows + (not length), self._tokens + len(tokens)) > self._kv_bytes:
            spent = DraftwireError("the drafter's KV budget is spent", Code.RESOURCE_EXHAUSTED)
            if not (other := victim(self._peers, peer, len(tokens))):
                raise spent
            self._refuse(other.peer, other.id, spent)
        self._tokens += len(tokens)

    def _open(self, peer: Peer, command: Open) -> None:
        require(command.token_ids, "a row opens with at least one token")
        command.sampling.check()
        adaptable = self._provider.supports_target_adapters or not command.adapter
        require(adaptable, "this drafter cannot draft for an adapted target", Code.FAILED_PRECONDITION)
        room = len(peer.rows) < MAX_ROWS_PER_STREAM
        require(room, f"a stream holds at most {MAX_ROWS_PER_STREAM} rows", Code.RESOURCE_EXHAUSTED)
        self._make_room(peer, 0, command.token_ids)
        target = peer.target
        translated = self._provider.tokenizer_fingerprint not in ("", target.tokenizer_fingerprint)
        bound = (target.identity, command.adapter) if peer.taps else (target.tokenizer_fingerprint,) * translated
        key = key_of(command.cache_salt, *bound)
        row = peer.rows[command.row] = DrafterRow(peer, command.row, list(command.token_ids), command.sampling, key)
        self._rows += 1
        # A tapped row always reads its last token: a cropped checkpoint lacks the output that drafts start from.
        found, reading = self._checkpoints.find(key, row.tokens[:-1] if peer.taps else row.tokens)
        if reading is None:
            self._start(row, found)
            return
        self._restoring.add(row)
        reading.add_done_callback(
            lambda done: self.queue.post(lambda: self._guarded(self._restored, row, done.result(), found))
        )

    def _restored(self, row: DrafterRow, load: Callable[[], Checkpoint | None], found: Checkpoint | None) -> None:
        if row in self._restoring:
            self._restoring.remove(row)
            self._start(row, load() or found)
            while row.deferred:
                row.peer.deferred -= 1
                self._apply(row.peer, row.deferred.pop(0), 0.0)

    def _start(self, row: DrafterRow, checkpoint: Checkpoint | None) -> None:
        self._groups.add(row, checkpoint)
        row.cached = row.given
        self.metrics.restores["hit" if row.given else "miss"].inc()
        self.metrics.restored_tokens.inc(row.given)

    def _advance(self, row: DrafterRow, command: Advance, arrived: float) -> None:
        length = len(row.tokens)
        in_order = command.position == length
        require(in_order, f"row {row.id} has {length} tokens, not {command.position}", Code.FAILED_PRECONDITION)
        require(command.depth <= MAX_DRAFT_TOKENS, f"depth must be at most {MAX_DRAFT_TOKENS}")
        require(0 <= command.min_confidence <= 1, "min_confidence must be between 0 and 1")
        check_token_ids("forced_token_ids", command.forced_token_ids, row.peer.target.vocab_size)
        self._make_room(row.peer, length, command.token_ids)
        if row.request:
            row.peer.outbox.append(Path(row.id, length))  # overtaken, but every request gets its answer
        row.tokens += command.token_ids
        right = common_prefix(row.unconfirmed, command.token_ids)
        row.unconfirmed = row.unconfirmed[right:] if right == len(command.token_ids) else ()
        self.metrics.confirmed.inc(right)
        row.request, row.requested_at = command if command.depth else None, arrived
        self._catch_up(row)

    def _observe(self, row: DrafterRow, command: Taps) -> None:
        count, *shape = command.states.shape
        require(row.peer.taps, "this drafter taps no layers", Code.FAILED_PRECONDITION)
        expected = [row.peer.taps, row.peer.target.hidden_size]
        require(shape == expected, f"each position's states must have the shape {expected}, not {shape}")
        committed = command.position + count <= len(row.tokens)
        require(committed, f"row {row.id} has only {len(row.tokens)} positions", Code.OUT_OF_RANGE)
        if row in self._restoring:
            row.deferred.append(command)
            row.peer.deferred += 1
            return
        gap = f"row {row.id} needs states from position {row.observed}, not from {command.position}"
        require(command.position <= row.observed, gap, Code.DATA_LOSS)
        if len(new := command.states[row.observed - command.position :]):
            row.states.append(new if isinstance(new, torch.Tensor) else torch.tensor(new))
            row.observed += len(new)
            self._catch_up(row)

    def _catch_up(self, row: DrafterRow) -> None:
        whole = row.readable == len(row.tokens)
        if row.request and whole and row in self._groups.drafting and not self._groups.commit(row):
            self._groups.add(row, self._groups.remove(row))

    def _close(self, row: DrafterRow) -> None:
        del row.peer.rows[row.id]
        self._rows -= 1
        self._tokens -= len(row.tokens)
        row.peer.deferred -= len(row.deferred)
        row.deferred.clear()
        if row in self._restoring:
            self._restoring.remove(row)
            return
        if row in self._groups.drafting:
            self._groups.commit(row)
        self._checkpoints.keep(row.key, self._groups.remove(row))

    def _step(self) -> float | None:
        """Drafts go first, and then prefill gets one slice, so neither can starve the other."""
        for work in (self._promote, self._draft, self._prefill):
            self._guarded(work)
            self._flush()
        busy = self._groups.reading() | {row.peer for row in self._waiting()}
        for peer in self._finishing - busy - {row.peer for row in self._restoring}:
            peer.deliver([])
        return 0 if busy else None

    def _waiting(self) -> list[DrafterRow]:
        return [row for row in self._groups.drafting if row.request and row.given == len(row.tokens)]

    def _flush(self) -> None:
        for peer in self._peers:
            if peer.outbox:
                replies, peer.outbox = peer.outbox, []
                peer.deliver(replies)

    def _prefill(self) -> None:
        if self._groups.reading():
            self.metrics.prefill_tokens.inc(self._groups.prefill())

    def _promote(self) -> None:
        for row, checkpoint in self._groups.promote():
            if row.cached is not None:
                self._checkpoints.keep(row.key, checkpoint)
                row.peer.outbox.append(Ready(row.id, row.cached))
                row.cached = None

    def _room(self, row: DrafterRow) -> int:
        return self._provider.max_context - len(row.tokens) if self._provider.max_context else 2 * MAX_DRAFT_TOKENS + 1

    def _draft(self) -> None:
        requests = {row: row.request for row in next_group(self._waiting()) if row.request}
        if not requests:
            return
        started, limits, ahead = time.perf_counter(), {}, {}
        for row, request in requests.items():
            row.request, row.constraints.forced = None, request.forced_token_ids
            limits[row] = DraftLimit(min(request.depth, self._room(row)), request.min_confidence)
            if request.lookahead and self._room(row) > 2 * request.depth:
                ahead[row] = max(request.branches, 1)
        drafts = self._groups.draft(limits)
        seconds = time.perf_counter() - started
        for row, draft in drafts.items():
            waited = started - row.requested_at
            row.peer.outbox.append(
                Path(row.id, len(row.tokens), draft.tokens, draft.confidences, False, waited, seconds)
            )
            row.unconfirmed = draft.tokens
        self._flush()
        self.metrics.compute_seconds.observe(seconds)
        self.metrics.group_size.observe(len(drafts))
        for row, draft in drafts.items():
            self.metrics.proposed.inc(len(draft.tokens))
            self.metrics.queue_seconds.observe(started - row.requested_at)
        if ahead:
            share = max(1, _MAX_BRANCHES // len(ahead))
            self._draft_ahead({row: (drafts[row], limits[row], min(count, share)) for row, count in ahead.items()})

    def _draft_ahead(self, rows: dict[DrafterRow, tuple[Draft, DraftLimit, int]]) -> None:
        """While the verifier checks these drafts, guesses how that will end and drafts on from there."""
        started = time.perf_counter()
        branches = self._groups.branch(rows)
        seconds = time.perf_counter() - started
        for row, paths in branches.items():
            row.peer.outbox += [
                Path(row.id, len(row.tokens), path.tokens, path.confidences, True, 0.0, seconds) for path in paths
            ]
