"""The verifier's engine. Each step schedules rows, sees to their drafts, and runs one round."""

import functools
import logging
import time
from collections.abc import Sequence

from draftwire.errors import first_line
from draftwire.link import Link
from draftwire.plan import MAX_DRAFT_TOKENS
from draftwire.runtime.compute_queue import ComputeQueue, out_of_memory
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.model import Model, RowInput
from draftwire_verifier.engine.feeding import Feeder
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.round import Committed, commit, out_of_memory_error, publish, verify
from draftwire_verifier.engine.row import Row
from draftwire_verifier.engine.scheduler import SLICE_TOKENS, Scheduler, Work
from draftwire_verifier.engine.verify_stream import VerifyStreams
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.drafting import Drafting
from draftwire_verifier.speculation.estimates import PassCost, attended

log = logging.getLogger(__name__)

# A slice of prefill is sized by time: short while it holds up other streams, longer when it is alone.
_SHARED_SLICE_SECONDS = 0.25
_LONE_SLICE_SECONDS = 1.5
_SLICE_LOGITS_BYTES = 64 << 20  # so that memory does not grow as a prompt times the vocabulary
_MANY_WEIGHTS = 1e9  # a pass over so many hides what only a first pass does, unless that compiles kernels
_LONGEST_SLEEP = 0.5  # idle Verify rows expire to within this
_PAIRS_IN_A_POSITION = 4  # times the hidden size: a first guess at how much attention costs as much as the weights


def warm_up(model: Model, hidden_size: int) -> PassCost:
    """A first measure of what a pass costs. Real rounds correct it."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        model.extend([RowInput(model.new_cache(), [at % model.vocab_size for at in range(count)], count)])
        model.ops.wait()
        return time.perf_counter() - started

    def least(count: int, tries: int) -> float:
        return min(timed(count) for _ in range(1 if large and model.ops.device.type == "cpu" else tries))

    large = isinstance(model, Decoder) and model.config.active_weights(1) > _MANY_WEIGHTS
    floor, block = least(1, 3), min(16, model.max_context)
    cost = PassCost(floor, 0.0)
    if isinstance(model, Decoder):
        weights = model.config.active_weights
        cost.further_experts = functools.cache(lambda positions: weights(positions) / weights(1) - 1)
        cost.per_expert_unit = floor
    cost.per_position = max(least(block, 2) - cost.seconds(block) / 2, floor / 10) / block
    cost.per_pair = cost.per_position / (_PAIRS_IN_A_POSITION * max(1, hidden_size))
    return cost


class Engine:
    """Other threads reach it only through `queue.post`."""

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
        self._feeder = Feeder(model)
        self._unpublished: list[Committed] = []

    def start(self, row: Generation) -> None:
        self.drafting.add(row, row.request.max_draft_tokens, time.perf_counter())
        self.scheduler.add(row)

    def _step(self) -> float | None:
        self.streams.work()
        self.scheduler.retire(self.drafting.release)
        running = self.scheduler.running()
        prefill = self._slice(running)
        generations = [row for row in running if isinstance(row, Generation)]
        decoding = [row for row in generations if row.decoding and not row.unread]
        starting = [row for row in generations if not row.decoding and (row.cache.length or row.unread <= prefill)]
        self.drafting.request(
            decoding, starting, min(prefill, sum(row.backlog for row in running)), time.perf_counter()
        )
        # The last round is published only now, so that the drafters work meanwhile.
        publish(self._unpublished, self._metrics)
        self._unpublished = []
        if not running:
            self._feeder.drop()
            return self._idle(_LONGEST_SLEEP if self.streams.rows else None)

        # Rows run in step, since a pass costs little more for several than for one. But a row with a
        # long timeout holds the others up only while a draft is worth it; then it sits passes out.
        now = time.perf_counter()
        deadlines: dict[Row, float] = {row: until for row in decoding if (until := self.drafting.deadline(row)) > now}
        ready = [row for row in running if row not in deadlines]
        if deadlines:
            held = (self.drafting.deadline(row, holding_others=True) for row in decoding)
            if (wait := (max(held) if ready else min(deadlines.values())) - now) > 0:
                return self._idle(min(wait, _LONGEST_SLEEP))

        if decoding and self._link:
            self._link.lend_queue()  # its guaranteed share, without which a long prompt would never be read
        logits = max(1, _SLICE_LOGITS_BYTES // (4 * self._model.vocab_size))
        self._run(self.scheduler.divide(ready, prefill, logits), [row for row in decoding if row not in deadlines])
        return 0

    def _run(self, batch: Sequence[Work], decoding: Sequence[Generation]) -> None:
        model, metrics = self._model, self._metrics
        drafts = self.drafting.take(decoding, sum(work.tokens for work in batch) - len(decoding), time.perf_counter())
        spans = [(work.row.cache.length, work.tokens + len(drafts.get(work.row, ()))) for work in batch]
        try:
            done = verify(model, batch, drafts, self._feeder, metrics)
        except Exception as error:
            if not out_of_memory(error):
                raise
            log.warning("memory ran out in a pass of %d rows: %s", len(batch), first_line(error))
            self._recover(batch, [start for start, _ in spans])
            return
        metrics.verify_seconds.observe(done.ended - done.started)
        metrics.pass_rows.observe(len(batch))
        rounds = commit(batch, drafts, done, self.drafting)
        self._unpublished = [each for each in rounds if each.row.decoding and not each.row.finish_reason]
        publish([each for each in rounds if not each.row.decoding or each.row.finish_reason], metrics)

        positions, pairs = sum(count for _, count in spans), sum(attended(*span) for span in spans)
        self.drafting.cost.observe(positions, pairs, done.ended - done.started)
        for row, count, logits, _ in batch:
            if count > logits and not row.unread and not row.done:
                self.scheduler.prefixes.remember(row)  # a prompt is there for others as soon as it has been read

    def _recover(self, batch: Sequence[Work], lengths: Sequence[int]) -> None:
        """Undoes a pass that stopped halfway. Only pages are sure to be untouched before the new positions."""
        self._metrics.out_of_memory.inc()
        for (row, *_), length in zip(batch, lengths, strict=True):
            row.cache.truncate(length if self._model.exact and row.cache.croppable else 0)
        if not self.scheduler.relieve(batch):
            batch[0].row.cache.truncate(0)
            batch[0].row.fail(out_of_memory_error())

    def _idle(self, wait: float | None) -> float | None:
        """Time in which the target has nothing to do belongs to a drafter that shares its queue."""
        return 0 if (self._link and self._link.lend_queue()) or self.streams.behind else wait

    def _slice(self, running: Sequence[Row]) -> int:
        cost, shared = self.drafting.cost, any(not row.unread and row.backlog <= MAX_DRAFT_TOKENS for row in running)
        context = max(
            (len(row.tokens) - self.scheduler.prefixes.backlog(row) for row in running if row.backlog), default=0
        )
        seconds = _SHARED_SLICE_SECONDS if shared else _LONE_SLICE_SECONDS
        return max(SLICE_TOKENS[0], min(int(seconds / (cost.per_position + cost.per_pair * context)), SLICE_TOKENS[1]))
