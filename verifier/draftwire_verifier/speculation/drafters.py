"""The verifier's pool of drafters: it routes each row to one, and sends them the hidden states that they tap."""

import logging
from collections.abc import Iterable

from draftwire.draft import Taps
from draftwire.link import Session
from draftwire.link.pool import DrafterPool
from draftwire.provider import TargetView
from draftwire.runtime.prefix.radix import RadixTree
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.connected_drafter import ConnectedDrafter
from draftwire_verifier.speculation.settings import DraftSettings
from draftwire_verifier.speculation.state import Draftable, DraftState

log = logging.getLogger(__name__)

_MAX_UNSENT_STATE_BYTES = 16 << 20  # for one drafter; more would delay its other rows, and then end its stream
_AFFINITY_TOKENS, _AFFINITY_PROMPTS = 1 << 21, 1 << 12


class Drafters(DrafterPool[ConnectedDrafter]):
    def __init__(self, target: TargetView, has_taps: bool, settings: DraftSettings, metrics: VerifierMetrics) -> None:
        super().__init__(target.vocab_size, self._admit_session)
        self._tappable = range(target.num_layers + 1 if has_taps else 0)
        self._settings, self._metrics = settings, metrics
        self.tap_layers: tuple[int, ...] = ()  # kept through an outage, so that rows which start in it can join later
        self._affinity: RadixTree[str] = RadixTree()  # which drafter has seen which prompt

    def _admit_session(self, session: Session) -> ConnectedDrafter | None:
        taps = session.info.target_tap_layers
        if len(taps) > len({layer for layer in self._tappable if layer in taps}):
            problem = "it taps a layer twice, or one that is not there" if self._tappable else "the target has no taps"
            log.error("no drafts from %s, which asks for %d tapped layers: %s", session.name, len(taps), problem)
            return None
        others = (tap for each in self.connected for tap in each.info.target_tap_layers)
        self.tap_layers = tuple(sorted({*taps, *others}))
        return ConnectedDrafter(session, self._settings, self._metrics)

    def choose(self, state: DraftState, now: float) -> ConnectedDrafter | str:
        """Return the drafter for a row, or the reason why there is none."""
        row, binding = state.row, state.binding
        found = [binding.drafter] if binding.drafter else list(self.connected.values())
        if not found:
            return "no_drafter"
        if not (found := [d for d in found if not row.adapter or d.session.info.supports_target_adapters]):
            return "adapter"
        if not (found := [d for d in found if not 0 < d.session.info.max_context <= len(row.tokens)]):
            self.release(state)
            return "drafter_context"
        found = [d for d in found if {*row.cache.states.layers} >= {*d.session.info.target_tap_layers}]
        if not (found := [d for d in found if d not in binding.drafters_lacking_states]):
            return "missing_states"
        if len(row.tokens) < binding.reopen_length:
            return "drafter_error"
        if len(found) == 1:
            return found[0]
        # A conversation goes back to the drafter that has its checkpoint; anything else to the least loaded.
        _, entry = self._affinity.longest(row.tenant, row.tokens)
        previous = entry and entry.value
        found.sort(key=lambda d: (not d.worth_waiting_for(now), d.session.name != previous, d.num_rows, d.newest_row))
        return found[0]

    def bind(self, state: DraftState, drafter: ConnectedDrafter) -> None:
        row = state.row
        state.num_sent_states, state.pending_lookaheads = 0, []
        salt, adapter = row.tenant
        self.open(
            state.binding, drafter, row.tokens, row.sampling, salt, adapter.name if adapter else "", row.request_id
        )
        if len(self.connected) > 1:
            self._remember(row, drafter)

    def _remember(self, row: Draftable, drafter: ConnectedDrafter) -> None:
        tree = self._affinity
        tree.add(row.tenant, row.tokens, len(row.tokens), drafter.session.name)
        while (tree.num_tokens > _AFFINITY_TOKENS or len(tree) > _AFFINITY_PROMPTS) and (oldest := tree.least_recent()):
            tree.truncate(oldest, 0)

    def release(self, state: DraftState) -> None:
        """Close the drafter's row, after sending it all that its checkpoint should hold."""
        binding = state.binding
        if binding.drafter:
            if new_tokens := state.row.tokens[
                binding.num_sent_tokens : binding.drafter.session.info.max_context or None
            ]:
                self.advance(binding, new_tokens)
            self.send_states([state])
            self.close(binding)

    def send_states(self, states: Iterable[DraftState]) -> None:
        """Send drafters the hidden states of committed positions that they lack, within a bound on unsent bytes."""
        for state in states if self.tap_layers else ():
            drafter, log = state.binding.drafter, state.row.cache.states
            start, end = max(state.num_sent_states, log.start), min(state.binding.num_sent_tokens - 1, log.end)
            if not drafter or not (layers := drafter.session.info.target_tap_layers) or start >= end:
                continue
            queued = sum(command.states.nbytes for command in drafter.outbox if isinstance(command, Taps))
            if (free_bytes := _MAX_UNSENT_STATE_BYTES - queued - drafter.session.unsent_bytes()) > 0:
                state.num_sent_states = min(end, start + 1 + free_bytes // log.position_bytes)
                block = log.read(start, state.num_sent_states)
                if layers != log.layers:
                    block = block[:, [log.layers.index(layer) for layer in layers]]
                sent = block if drafter.session.local else block.cpu().float().numpy()
                drafter.outbox.append(Taps(state.binding.id, start, sent))
