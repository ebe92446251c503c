"""What the verifier knows and has measured about one connected drafter."""

from draftwire.draft import Path
from draftwire.link import Session
from draftwire.link.pool import DraftRequest, PoolDrafter
from draftwire_verifier.metrics import DrafterSeries, VerifierMetrics
from draftwire_verifier.speculation.estimates import DrafterEstimate
from draftwire_verifier.speculation.planner import DEFAULT_BRANCHES, adapt_branches
from draftwire_verifier.speculation.settings import DraftSettings, resolve_lookahead

_MAX_COUNTED_TIMEOUTS = 4  # a slower answer counts as this many timeouts, so that one freeze is soon forgotten


class ConnectedDrafter(PoolDrafter):
    def __init__(self, session: Session, settings: DraftSettings, metrics: VerifierMetrics) -> None:
        super().__init__(session)
        self.shares_compute = session.info.compute.competes_with(settings.compute)
        self.plan = resolve_lookahead(settings.plan, settings.lookahead, self.shares_compute)
        self.estimate = DrafterEstimate()
        self.series = DrafterSeries(metrics, session, lambda: self.num_rows)
        self.branches: float = DEFAULT_BRANCHES  # for all its rows together
        self.pass_seconds = self._transit_seconds = 0.0  # of the target's next pass, and of the last answer
        self._metrics = metrics

    def num_read_tokens(self, length: int) -> int:
        """Return the most tokens that it reads of a row of this length."""
        return min(length, self.session.info.max_read_tokens or length)

    def on_answer(self, request: DraftRequest, path: Path, round_trip: float, passes: int) -> None:
        super().on_answer(request, path, round_trip, passes)
        self.series.on_answer(round_trip, path.compute_seconds, late=request.abandoned)
        self._transit_seconds = round_trip - path.queue_seconds - path.compute_seconds
        if request.overlapped:
            self.estimate.observe_cost(0, 0)
        elif round_trip and not request.includes_prefill:
            scale, compute = min(1.0, _MAX_COUNTED_TIMEOUTS * request.timeout / round_trip), path.compute_seconds
            self.estimate.observe_cost(scale * (round_trip - compute), scale * compute / max(passes, 1))

    def on_lookahead(self, seconds: float) -> None:
        self.branches = adapt_branches(self.branches, seconds, self.pass_seconds, self._transit_seconds)

    def on_protocol_error(self, fault: str) -> None:
        self._metrics.invalid[fault].inc()

    def on_disconnect(self) -> None:
        self.series.remove()
