"""The verifier's engine. Each step schedules rows, sees to their drafts, and runs one round."""

import math
import time
from collections.abc import Sequence

from draftwire.link import Link
from draftwire.runtime.compute_queue import ComputeQueue
from draftwire.runtime.models.model import Extension, Model
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.round import run_round
from draftwire_verifier.engine.row import Row
from draftwire_verifier.engine.scheduler import Scheduler
from draftwire_verifier.engine.verify_stream import VerifyStream
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.cost import PassCost
from draftwire_verifier.speculation.drafting import Drafting, DraftSettings

# A slice of prefill is sized by time: short while it holds up other streams, longer when it is alone.
_SHARED_SLICE_SECONDS = 0.25
_LONE_SLICE_SECONDS = 1.5
_SLICE_TOKENS = (8, 512)
_EXPIRY_SECONDS = 0.5


def warm_up(model: Model) -> PassCost:
    """Touches every weight, and takes a first measure of what a pass costs."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        model.extend([Extension(model.new_cache(), [0] * count, count)])
        model.ops.wait()
        return time.perf_counter() - started

    floor, block = min(timed(1) for _ in range(3)), min(16, model.max_context)
    return PassCost(floor, max(min(timed(block), timed(block)) - floor / 2, floor / 10) / block)


class Engine:
    """Other threads reach it only through `queue.post`."""

    def __init__(
        self,
        model: Model,
        scheduler: Scheduler,
        settings: DraftSettings,
        link: Link | None,
        metrics: VerifierMetrics,
    ) -> None:
        self._model, self._link, self._metrics = model, link, metrics
        self._cost = warm_up(model)
        self.scheduler = scheduler
        self.drafting = Drafting(settings, model, self._cost, metrics)
        self.streams: set[VerifyStream] = set()
        self.queue = ComputeQueue("verifier", self._step)
        self._expired_at = 0.0

    def start(self, row: Generation) -> None:
        self.drafting.prepare(row)
        self.scheduler.add(row)

    def _step(self) -> float | None:
        if (now := time.monotonic()) > self._expired_at + _EXPIRY_SECONDS:
            self._expired_at = now
            for stream in self.streams:
                stream.expire(now)
        self.scheduler.retire(self.drafting.release)

        running = self.scheduler.running()
        prefill = self._slice(running)
        generations = [row for row in running if isinstance(row, Generation)]
        decoding = [row for row in generations if row.decoding and not row.unread]
        starting = [row for row in generations if not row.decoding and (row.cache.length or row.unread <= prefill)]
        self.drafting.request(decoding, starting, min(prefill, sum(row.unread for row in running)))
        if not running:
            return self._idle(_EXPIRY_SECONDS if self.streams else None)

        # Rows run in step, since a pass costs little more for several than for one. But a row with a
        # long timeout holds the others up only while a draft is worth it; then it sits passes out.
        now = time.perf_counter()
        deadlines = {row: until for row in decoding if (until := self.drafting.deadline(row) or now) > now}
        ready = [row for row in running if row not in deadlines]
        if ready:
            deadlines = {
                row: min(until, self.drafting.free_at(row) + self.drafting.patience) for row, until in deadlines.items()
            }
        wait = (max if ready else min)(deadlines.values(), default=now) - now
        if wait > 0:
            return self._idle(min(wait, _EXPIRY_SECONDS))

        if decoding and self._link:
            self._link.lend_queue()  # its guaranteed share, without which a long prompt would never be read
        batch = self.scheduler.divide(ready, prefill)
        self._cost.observe(*run_round(self._model, batch, self.drafting, self._metrics))
        for row, count, logits in batch:
            if logits and count > logits and not row.done:
                self.scheduler.remember(row)  # a prompt is there for others as soon as it has been read
        return 0

    def _idle(self, wait: float | None) -> float | None:
        """Time in which the target has nothing to do belongs to a drafter that shares its queue."""
        return 0 if self._link and self._link.lend_queue() else wait

    def _slice(self, running: Sequence[Row]) -> int:
        shared = any(not row.unread for row in running)
        tokens = (_SHARED_SLICE_SECONDS if shared else _LONE_SLICE_SECONDS) / self._cost.per_position
        return max(_SLICE_TOKENS[0], min(math.floor(tokens), _SLICE_TOKENS[1]))
