"""The verifier's drafters: what it has learned of each, which one a row goes to, and the states that they tap."""

import logging
from collections.abc import Iterable

from draftwire.compute import Compute
from draftwire.draft import Path, Taps
from draftwire.link import Session
from draftwire.link.pool import Drafter, DraftRequest, Pool
from draftwire.provider import TargetView
from draftwire.runtime.cache.prefix_store import PrefixIndex
from draftwire_verifier.metrics import DrafterSeries, VerifierMetrics
from draftwire_verifier.speculation.estimates import DrafterEstimate
from draftwire_verifier.speculation.state import DraftState

log = logging.getLogger(__name__)

FIXED_BRANCHES = 12  # where counts must replay, and to start from
_BRANCHES = (4, 24)  # fewer seldom hit, and more add outcomes that hardly ever happen
_BRANCH_STEP = 0.1
_LONGEST_BELIEVED = 4  # timeouts; one freeze must not silence a drafter for long
_STATE_BYTES = 16 << 20  # on their way to one drafter; more would hold up its other rows, and then end its stream
_HOME_BYTES = 16 << 20  # two million tokens of prompts


class KnownDrafter(Drafter):
    def __init__(self, session: Session, competes: bool, metrics: VerifierMetrics) -> None:
        super().__init__(session)
        self.competes = competes  # for the target's own cores or GPU
        self.estimate, self.series = DrafterEstimate(), DrafterSeries(metrics, session, lambda: self.rows)
        self.branches: float = FIXED_BRANCHES  # for all its rows together
        self.pass_seconds = self._transit_seconds = 0.0  # of the target's next pass, and of the last answer
        self._metrics = metrics

    def answered(self, request: DraftRequest, path: Path, round_trip: float, passes: int) -> None:
        super().answered(request, path, round_trip, passes)
        self.series.answered(round_trip, path.compute_seconds, late=request.abandoned)
        self._transit_seconds = round_trip - path.queue_seconds - path.compute_seconds
        if request.hidden:
            self.estimate.observe_cost(0, 0)
        elif round_trip and not request.behind:
            believed, compute = min(1.0, _LONGEST_BELIEVED * request.timeout / round_trip), path.compute_seconds
            self.estimate.observe_cost(believed * (round_trip - compute), believed * compute / max(passes, 1))

    def drafted_ahead(self, seconds: float) -> None:
        """Branches should be back when the pass that they prepare for ends. Half a pass is always allowed."""
        allowed = max(self.pass_seconds - self._transit_seconds, self.pass_seconds / 2)
        step = _BRANCH_STEP if seconds < (1 - _BRANCH_STEP) * allowed else -_BRANCH_STEP
        self.branches = max(_BRANCHES[0], min(self.branches * (1 + step), _BRANCHES[1]))

    def broke_protocol(self, fault: str) -> None:
        self._metrics.invalid[fault].inc()

    def left(self) -> None:
        self.series.remove()


class Drafters(Pool[KnownDrafter]):
    def __init__(self, target: TargetView, supports_taps: bool, compute: Compute, metrics: VerifierMetrics) -> None:
        super().__init__(target.vocab_size, self._welcome)
        self._tappable = range(target.num_layers + 1 if supports_taps else 0)
        self._compute, self._metrics = compute, metrics
        self.tap_layers: tuple[int, ...] = ()  # kept through an outage, so that rows which start in it can join later
        self._homes: PrefixIndex[str] = PrefixIndex(_HOME_BYTES)  # which drafter has seen which prompt

    def _welcome(self, session: Session) -> KnownDrafter | None:
        taps = session.info.target_tap_layers
        if len(taps) > len({layer for layer in self._tappable if layer in taps}):
            problem = "it taps a layer twice, or one that is not there" if self._tappable else "the target has no taps"
            log.error("no drafts from %s, which asks for %d tapped layers: %s", session.name, len(taps), problem)
            return None
        self.tap_layers = tuple(
            sorted({*taps, *(tap for each in self.connected for tap in each.info.target_tap_layers)})
        )
        return KnownDrafter(session, session.info.compute.competes_with(self._compute), self._metrics)

    def choose(self, state: DraftState, now: float) -> KnownDrafter | str:
        """The drafter for a row, or why there is none."""
        row, binding = state.row, state.binding
        found = [binding.drafter] if binding.drafter else list(self.connected.values())
        if not found:
            return "no_drafter"
        if not (found := [d for d in found if not row.adapter or d.session.info.supports_target_adapters]):
            return "adapter"
        if not (found := [d for d in found if not 0 < d.session.info.max_context <= len(row.tokens)]):
            self.release(state)
            return "drafter_context"
        tapped = set(row.cache.states.layers)
        if not (found := [d for d in found if tapped >= {*d.session.info.target_tap_layers} and d not in binding.gaps]):
            return "missing_states"
        if len(row.tokens) < binding.reopen_at:
            return "drafter_error"
        if len(found) == 1:
            return found[0]
        # A conversation goes back to the drafter that has its checkpoint; anything else to the least loaded.
        _, entry = self._homes.find(row.tenant, row.tokens)
        home = entry and entry.value
        return min(found, key=lambda d: (not d.worth_waiting_for(now), d.session.name != home, d.rows, d.newest_row))

    def bind(self, state: DraftState, drafter: KnownDrafter) -> None:
        row, state.states_sent, state.ahead_of = state.row, 0, []
        salt, adapter = row.tenant
        self.open(state.binding, drafter, row.tokens, row.sampling, salt, adapter.name if adapter else "")
        if len(self.connected) > 1:
            self._homes.add(row.tenant, row.tokens, 8 * len(row.tokens), False, drafter.session.name)

    def release(self, state: DraftState) -> None:
        """Closes the drafter's row, after telling it all that its checkpoint should hold."""
        binding = state.binding
        if binding.drafter:
            if news := state.row.tokens[binding.told : binding.drafter.session.info.max_context or None]:
                self.advance(binding, news)
            self.send_states([state])
            self.close(binding)

    def send_states(self, states: Iterable[DraftState]) -> None:
        """The tapped states of committed positions that drafters have not been sent, as far as there is room."""
        for state in states if self.tap_layers else ():
            drafter, log = state.binding.drafter, state.row.cache.states
            start, end = max(state.states_sent, log.start), min(state.binding.told - 1, log.end)
            if not drafter or not (layers := drafter.session.info.target_tap_layers) or start >= end:
                continue
            queued = sum(command.states.nbytes for command in drafter.outbox if isinstance(command, Taps))
            if (room := _STATE_BYTES - queued - drafter.session.unsent_bytes()) > 0:
                state.states_sent = min(end, start + 1 + room // log.position_bytes)
                block = log.read(start, state.states_sent)
                if layers != log.layers:
                    block = block[:, [log.layers.index(layer) for layer in layers]]
                sent = block if drafter.session.local else block.cpu().float().numpy()
                drafter.outbox.append(Taps(state.binding.id, start, sent))
