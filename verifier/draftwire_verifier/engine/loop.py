"""The verifier's engine. Each step schedules rows, requests their drafts, and runs one round."""

import logging
import time
from collections.abc import Iterable, Sequence

from draftwire.errors import first_line
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.link import Link
from draftwire.runtime.compute_queue import ComputeQueue, out_of_memory
from draftwire.runtime.models.model import Model
from draftwire_verifier.engine.feeding import FedStepRunner
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.grammar import GrammarBudget
from draftwire_verifier.engine.round import CommittedRound, commit, out_of_memory_error, publish, verify
from draftwire_verifier.engine.row import Row
from draftwire_verifier.engine.scheduler import CHUNK_TOKENS, ScheduledRow, Scheduler
from draftwire_verifier.engine.verify_stream import VerifyStreams
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.drafting import Drafting

log = logging.getLogger(__name__)

# A prefill chunk is sized by time: short while it delays other streams, and longer when it runs alone.
_SHARED_CHUNK_SECONDS = 0.25
_LONE_CHUNK_SECONDS = 1.5
_CHUNK_LOGITS_BYTES = 64 << 20  # so that memory does not grow as a prompt times the vocabulary
_MAX_SLEEP_SECONDS = 0.5  # idle Verify rows expire to within this


class Engine:
    """Runs on the compute thread. Other threads reach it only through `queue.post`."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        drafting: Drafting,
        streams: VerifyStreams,
        link: Link | None,
        metrics: VerifierMetrics,
    ) -> None:
        self._model, self._link, self._metrics = model, link, metrics
        self.scheduler, self.drafting, self.streams = scheduler, drafting, streams
        self.queue = ComputeQueue("verifier", self._step)
        self.queue.post(model.ops.activate)  # so that checkpoints are copied on its stream
        scheduler.prefixes.post = self.queue.post
        self._fed_steps = FedStepRunner(model)
        self._unpublished: list[CommittedRound] = []
        self._grammar_budget = GrammarBudget()

    def start(self, row: Generation) -> None:
        if row.processors.grammar:
            row.processors.grammar.budget = self._grammar_budget
        self.drafting.add(row, row.request.max_draft_tokens, time.perf_counter())
        self.scheduler.add(row)

    def _step(self) -> float | None:
        self._grammar_budget.refill()
        self.streams.work()
        self.scheduler.retire(self.drafting.release)
        running = self.scheduler.running()
        prefill = self._prefill_chunk_tokens(running)
        generations = [row for row in running if isinstance(row, Generation)]
        decoding = [row for row in generations if row.decoding and not row.num_prefill_tokens_left]
        starting = [
            row
            for row in generations
            if not row.decoding and (row.cache.length or row.disk_read or row.num_prefill_tokens_left <= prefill)
        ]
        uncomputed = sum(row.num_uncomputed_tokens for row in running)
        self.drafting.request(decoding, starting, min(prefill, uncomputed), time.perf_counter())
        # The last round is published only now, so that the drafters work meanwhile.
        publish(self._unpublished, self._metrics)
        self._unpublished = []
        if not running:
            self._fed_steps.drop()
            return self._idle(_MAX_SLEEP_SECONDS if self.streams.rows else None)

        # Rows run in step, since a pass costs little more for several than for one. But a row with a
        # long timeout delays the others only for the planner's timeout, and then it skips passes.
        now = time.perf_counter()
        deadlines: dict[Row, float] = {row: until for row in decoding if (until := self.drafting.deadline(row)) > now}
        ready = [row for row in running if row not in deadlines]
        if deadlines:
            held = (self.drafting.deadline(row, holding_others=True) for row in decoding)
            if (wait := (max(held) if ready else min(deadlines.values())) - now) > 0:
                return self._idle(min(wait, _MAX_SLEEP_SECONDS))

        if decoding and self._link:
            self._link.run_drafter_step()  # its guaranteed share, without which it would never finish a long prefill
        logits = max(1, _CHUNK_LOGITS_BYTES // (4 * self._model.vocab_size))
        if not (batch := self.scheduler.schedule(ready, prefill, logits)):  # their state is being read from disk
            return self._idle(max(0, min([now + _MAX_SLEEP_SECONDS, *deadlines.values()]) - now))
        self._report_prefill(work.row for work in batch)
        self._run(batch, [row for row in decoding if row not in deadlines])
        return 0

    def _report_prefill(self, rows: Iterable[Row]) -> None:
        """Note the queue time of rows that start now, and send the progress of those that asked for it."""
        cost = self.drafting.cost
        for row in rows:
            if not isinstance(row, Generation) or row.decoding:
                continue
            if not row.timings.queue_seconds:
                row.timings.queue_seconds = time.perf_counter() - row.arrived
                self._metrics.queue_seconds.observe(row.timings.queue_seconds)
            if row.request.return_progress:
                count = len(row.tokens) - row.cache.length
                row.report_progress(cost.seconds(count, cost.pairs(row.cache.length, count)))

    def _run(self, batch: Sequence[ScheduledRow], decoding: Sequence[Generation]) -> None:
        model, metrics = self._model, self._metrics
        drafts = self.drafting.take(decoding, sum(work.tokens for work in batch) - len(decoding), time.perf_counter())
        spans = [(work.row.cache.length, work.tokens + len(drafts.get(work.row, ()))) for work in batch]
        try:
            result = verify(model, batch, drafts, self._fed_steps, metrics)
        except Exception as error:
            if not out_of_memory(error):
                raise
            log.warning("memory ran out in a pass of %d rows: %s", len(batch), first_line(error))
            self._recover(batch, [start for start, _ in spans])
            return
        metrics.verify_seconds.observe(result.ended - result.started)
        metrics.pass_rows.observe(len(batch))
        prefilling = [work for work in batch if work.row not in drafts]
        self._grammar_budget.refill()
        rounds = commit(batch, drafts, result, self.drafting)
        self._unpublished = [each for each in rounds if each.row.decoding and not each.row.finish_reason]
        publish([each for each in rounds if not each.row.decoding or each.row.finish_reason], metrics)

        cost = self.drafting.cost
        positions, pairs = sum(count for _, count in spans), sum(cost.pairs(*span) for span in spans)
        cost.observe(positions, pairs, result.ended - result.started)
        for row, count, logits, _ in prefilling:
            if not row.done and (count > logits or isinstance(row, Generation)):
                self.scheduler.prefixes.after_pass(row, count, ended_prefill=logits > 0)

    def _recover(self, batch: Sequence[ScheduledRow], lengths: Sequence[int]) -> None:
        """Undo a pass that ran out of memory. Only KV pages are sure to be intact before the new positions."""
        self._metrics.out_of_memory.inc()
        for (row, *_), length in zip(batch, lengths, strict=True):
            row.cache.truncate(length if self._model.exact and self._model.footprint.croppable else 0)
        if not self.scheduler.handle_out_of_memory(batch):
            batch[0].row.cache.truncate(0)
            batch[0].row.fail(out_of_memory_error())

    def _idle(self, wait: float | None) -> float | None:
        """Give the target's idle time to a drafter that shares its queue, and return how long to sleep."""
        return 0 if (self._link and self._link.run_drafter_step()) or self.streams.pending_streams else wait

    def _prefill_chunk_tokens(self, running: Sequence[Row]) -> int:
        cost, shared = (
            self.drafting.cost,
            any(not row.num_prefill_tokens_left and row.num_uncomputed_tokens <= MAX_DRAFT_TOKENS for row in running),
        )
        uncomputed = self.scheduler.prefixes.num_uncomputed_tokens
        context = max((len(row.tokens) - uncomputed(row) for row in running if row.num_uncomputed_tokens), default=0)
        seconds = _SHARED_CHUNK_SECONDS if shared else _LONE_CHUNK_SECONDS
        return max(CHUNK_TOKENS[0], min(int(seconds / (cost.per_position + cost.per_pair * context)), CHUNK_TOKENS[1]))
