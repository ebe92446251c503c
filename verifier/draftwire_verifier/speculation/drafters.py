"""The connected drafters and the rows that are open on them. Nothing that they say is trusted."""

import logging
import time

from draftwire.compute import Compute
from draftwire.draft import Advance, Close, DrafterInfo, Failure, Open, Path, Ready, Reply
from draftwire.errors import Code
from draftwire.link import Connected, Disconnected, Event, Replied, Session
from draftwire.runtime.cache.prefix_store import PrefixIndex
from draftwire_verifier.metrics import DrafterSeries, VerifierMetrics
from draftwire_verifier.speculation.draft_row import Ask, Binding, DraftRow, believable, fault_of
from draftwire_verifier.speculation.drafter_state import DrafterState

log = logging.getLogger(__name__)

_RETRY_TOKENS = 32  # a row that a drafter refused goes plain for this long
_STATE_BYTES = 16 << 20  # on their way to one drafter; more would hold up its other rows, and then end its stream


class Drafters:
    def __init__(self, vocab_size: int, compute: Compute, metrics: VerifierMetrics) -> None:
        self._vocab_size, self._compute, self._metrics = vocab_size, compute, metrics
        self.pass_seconds = 0.0  # of the rounds now being planned
        self.connected: dict[Session, DrafterState] = {}
        self.tap_layers: tuple[int, ...] = ()  # kept through an outage, so that rows which start in it can join later
        self._rows: dict[int, DraftRow] = {}
        self._next_id = 1  # ids are never reused, so a reply for a closed row cannot reach another
        self._homes: PrefixIndex[str] = PrefixIndex(16 << 20)  # which drafter has seen which prompt

    def infos(self) -> list[DrafterInfo]:
        return [session.info for session in list(self.connected)]

    def choose(self, state: DraftRow) -> DrafterState | str:
        """The drafter for a row, or why there is none."""
        row = state.row
        drafters = [state.binding.drafter] if state.binding else list(self.connected.values())
        if not drafters:
            return "no_drafter"
        if not (drafters := [d for d in drafters if not row.adapter or d.session.info.supports_target_adapters]):
            return "adapter"
        if not (drafters := [d for d in drafters if not 0 < d.session.info.max_context <= len(row.tokens)]):
            return "drafter_context"
        if not (drafters := [*filter(state.can_feed, drafters)]):
            return "missing_states"
        if len(row.tokens) < state.reopen_at:
            return "drafter_error"
        if len(drafters) == 1:
            return drafters[0]
        # A conversation goes back to the drafter that has its checkpoint; anything else to the least loaded.
        _, home = self._homes.find(row.tenant, row.tokens)
        now = time.perf_counter()
        loads = [each.binding.drafter for each in self._rows.values() if each.binding]
        return min(
            drafters,
            key=lambda d: (
                not d.worth_waiting_for(now),
                not home or home.value != d.session.name,
                loads.count(d),
                d.last_id,
            ),
        )

    def bind(self, state: DraftRow, drafter: DrafterState) -> Binding:
        if not state.binding:
            row, adapter = state.row, state.row.adapter.name if state.row.adapter else ""
            state.binding = Binding(drafter, self._next_id, len(row.tokens))
            drafter.outbox.append(Open(self._next_id, tuple(row.tokens), row.sampling, row.request.cache_salt, adapter))
            self._rows[self._next_id], drafter.last_id = state, self._next_id
            self._next_id += 1
            drafter.series.rows.inc()
            if len(self.connected) > 1:
                self._homes.add(row.tenant, row.tokens, 8 * len(row.tokens), False, drafter.session.name)
        return state.binding

    def unbind(self, state: DraftRow, *, tell: bool = True) -> None:
        if binding := state.binding:
            context = binding.drafter.session.info.max_context or None
            if tell and (news := state.row.tokens[binding.told : context]):
                binding.drafter.outbox.append(Advance(binding.id, binding.told, news))  # for its checkpoint
                binding.told += len(news)
            if tell:
                self._send_states(state, binding.drafter)
                binding.drafter.outbox.append(Close(binding.id))
            del self._rows[binding.id]
            binding.drafter.series.rows.dec()
            state.binding, state.planned_at = None, -1

    def _send_states(self, state: DraftRow, drafter: DrafterState) -> None:
        if taps := state.next_states(_STATE_BYTES - drafter.state_bytes - drafter.session.unsent_bytes()):
            drafter.outbox.append(taps)
            drafter.state_bytes += taps.states.nbytes

    def flush(self) -> None:
        """One message for each drafter, so that its rows are drafted as one group."""
        for state in self._rows.values() if self.tap_layers else ():
            if state.binding:
                self._send_states(state, state.binding.drafter)
        for session, drafter in self.connected.items():
            if drafter.outbox:
                commands, drafter.outbox, drafter.state_bytes = drafter.outbox, [], 0
                session.send(commands)

    def handle(self, event: Event) -> None:
        match event:
            case Connected(session):
                competes = session.info.compute.competes_with(self._compute)
                self.connected[session] = DrafterState(session, competes, DrafterSeries(self._metrics, session))
                self.tap_layers = tuple(sorted({tap for each in self.connected for tap in each.info.target_tap_layers}))
            case Disconnected(session):
                drafter = self.connected.pop(session)
                drafter.series.remove()
                for state in list(self._rows.values()):
                    if state.binding and state.binding.drafter is drafter:
                        self.unbind(state, tell=False)
            case Replied(session, replies, arrived):
                # The rows of one message were drafted together, for as many passes as the longest has tokens.
                paths = [reply for reply in replies if isinstance(reply, Path)]
                passes = max((len(path.token_ids) for path in paths if not path.ahead), default=0)
                ahead = max((path.compute_seconds for path in paths if path.ahead), default=0.0)
                self.connected[session].observe_branches(ahead, self.pass_seconds)
                for reply in replies:
                    self._receive(self.connected[session], reply, arrived, passes)

    def _receive(self, drafter: DrafterState, reply: Reply, arrived: float, passes: int) -> None:
        state = self._rows.get(reply.row)
        if not (state and state.binding and state.binding.drafter is drafter):
            if state or not 0 < reply.row < self._next_id:  # otherwise it crossed with our closing the row
                self._metrics.invalid["unknown_row"].inc()
            return
        match reply:
            case Ready():
                state.binding.ready = True
            case Failure():
                log.debug("%s refused a row with %s", drafter.session.name, reply.error.code.name)
                self.unbind(state, tell=False)
                if reply.error.code is Code.DATA_LOSS:
                    state.gaps.append(drafter)
                else:
                    state.reopen_at = len(state.row.tokens) + _RETRY_TOKENS
            case Path():
                self._receive_path(state, state.binding, reply, arrived, passes)

    def _receive_path(self, state: DraftRow, binding: Binding, path: Path, arrived: float, passes: int) -> None:
        ask, transit = binding.ask, None
        fault = fault_of(path, ask, binding.told, self._vocab_size, state.cap)
        path = believable(path, max(0.0, arrived - ask.sent) if ask and not path.ahead else 0.0)
        if ask and not path.ahead:
            binding.ask, binding.ready = None, True
            state.reason = "invalid_draft" if fault else "empty_draft"
            transit = max(0.0, arrived - ask.sent - path.queue_seconds - path.compute_seconds)
            binding.drafter.transit_seconds = transit
            self._learn(binding.drafter, ask, path, arrived - ask.sent, passes)
        if fault:
            self._metrics.invalid[fault].inc()
        else:
            binding.keep(path, arrived, transit)

    def _learn(self, drafter: DrafterState, ask: Ask, path: Path, round_trip: float, passes: int) -> None:
        self._metrics.draft_seconds.observe(path.compute_seconds)
        drafter.series.time(round_trip)
        self._metrics.late.inc(ask.given_up)
        if round_trip <= ask.timeout:
            drafter.was_prompt()
        if ask.hidden:
            drafter.observe_cost(0, 0)
        elif not ask.before_ready:
            believed = min(1.0, 4 * ask.timeout / max(round_trip, 1e-9))  # one freeze must not silence it for long
            drafter.observe_cost(
                believed * (round_trip - path.compute_seconds), believed * path.compute_seconds / max(passes, 1)
            )
