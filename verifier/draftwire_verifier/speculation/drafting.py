"""Speculation around the target's passes: which rows draft, how deep, and how long a draft is waited for."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from draftwire.compute import Compute
from draftwire.draft import Advance
from draftwire.plan import Disabled, Plan
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.models.model import Model
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.row import Row
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.cost import PassCost
from draftwire_verifier.speculation.draft_row import Ask, DraftRow, Offer
from draftwire_verifier.speculation.drafter_state import FIXED_BRANCHES, DrafterState
from draftwire_verifier.speculation.drafters import Drafters
from draftwire_verifier.speculation.policy import choose_depths

_SHORTEST_WAIT = 0.02  # below this, the scheduling of threads would decide what is late
_HORIZON = 256  # tokens that an answer is expected to have left, at most
_EXTRA_DEPTH = 2  # beyond what pays for an average draft; the drafter uses it when it is confident


@dataclass(frozen=True)
class DraftSettings:
    plan: Plan
    fixed_depth: bool = False
    timeout: float | None = None  # None waits for as long as waiting pays
    compute: Compute = field(default_factory=Compute.here)
    tap_bytes: int = 64 << 20  # of hidden states that a row keeps, to rebuild a tapped drafter's state from
    lookahead_if_free: bool = False  # the plan's lookahead holds only for drafters that do not compete
    max_draft_tokens: int | None = None  # the operator's cap on a draft from any source

    @property
    def depth(self) -> int:
        return 0 if isinstance(self.plan, Disabled) else self.plan.max_draft_tokens

    def looks_ahead(self, drafter: DrafterState) -> bool:
        planned = not isinstance(self.plan, Disabled) and self.plan.lookahead
        return planned and not (self.lookahead_if_free and drafter.competes)


def _repaid(opening: Mapping[DraftRow, DrafterState], states: Sequence[DraftRow], saving: float) -> bool:
    """Whether new rows win back the time that reading their prompts takes from the target.

    `saving` is the seconds that drafts save while every row gains one token.
    """
    cost = sum(
        (len(state.row.tokens) - (state.row.restored or 0)) * drafter.read_seconds
        for state, drafter in opening.items()
        if drafter.competes
    )
    tokens = sum(min(state.row.max_length - len(state.row.tokens), _HORIZON) for state in opening)
    return not cost or saving * tokens / len(states) > cost


class Drafting:
    """Each round calls `request`, then `deadline` until it has passed, then `take`, then `settle`."""

    def __init__(self, settings: DraftSettings, model: Model, cost: PassCost, metrics: VerifierMetrics) -> None:
        self._settings, self._cost, self._metrics, self._observable = settings, cost, metrics, model.observable
        self.drafters = Drafters(model.vocab_size, settings.compute, metrics)
        self._states: dict[Row, DraftRow] = {}
        self.patience = _SHORTEST_WAIT
        """How long a draft is worth at the present load: the plain rounds that it would save."""

    def _state(self, row: Generation) -> DraftRow:
        if row not in self._states:
            cap, asked = self._settings.depth, row.request.max_draft_tokens
            self._states[row] = DraftRow(row, cap if asked is None else min(cap, asked), time.perf_counter())
        return self._states[row]

    def prepare(self, row: Generation) -> None:
        """Has the target capture, from a new row's first token on, what the drafters want to see."""
        if self._observable and row.request.max_draft_tokens != 0:
            row.cache.states = TapLog(self.drafters.tap_layers, self._settings.tap_bytes, torch.bfloat16)

    def release(self, row: Row) -> None:
        if state := self._states.pop(row, None):
            self.drafters.unbind(state)

    def _drafter(self, state: DraftRow) -> DrafterState | None:
        found = "disabled" if not state.cap else "last_token" if state.room < 1 else self.drafters.choose(state)
        if isinstance(found, DrafterState):
            return found
        state.reason = found
        if found == "drafter_context":
            self.drafters.unbind(state)
        return None

    def _round_seconds(self, rows: int, prefill: int, drafters: Sequence[DrafterState]) -> Callable[[int, int], float]:
        """The time that a round takes from decoding. Prefill in the same pass pays for its own arithmetic."""
        handoff = max((drafter.handoff_seconds for drafter in drafters), default=0.0)
        token = max((drafter.token_seconds for drafter in drafters), default=0.0)
        cost, paid = self._cost, prefill * self._cost.per_position
        return lambda drafts, deepest: (
            cost.seconds(rows + prefill + drafts) - paid + (deepest and handoff + deepest * token)
        )

    def request(self, decoding: Sequence[Generation], starting: Sequence[Generation], prefill: int) -> None:
        """Asks for this round's drafts, and opens the rows of prompts being read if they will draft."""
        states = [self._state(row) for row in (*decoding, *starting)]
        due = [s for s in states if s.planned_at != len(s.row.tokens) and not (s.binding and s.binding.ask)]
        if due:
            for state in due:
                state.planned_at = len(state.row.tokens)
            self._plan(states, due, set(decoding), prefill if decoding else 0)
        self.drafters.flush()

    def _plan(
        self, states: Sequence[DraftRow], due: Sequence[DraftRow], decoding: set[Generation], prefill: int
    ) -> None:
        drafters = {state: drafter for state in states if (drafter := self._drafter(state))}
        if not drafters:
            return
        chances = [[s.acceptance.estimate(drafters[s].chance)] * s.room if s in drafters else [] for s in states]
        seconds = self._round_seconds(len(states), prefill, list(drafters.values()))
        depths, rate = choose_depths(chances, seconds)
        opening = {state: drafters[state] for state, n in zip(states, depths, strict=True) if n and not state.binding}
        if not (self._settings.fixed_depth or _repaid(opening, states, seconds(0, 0) - len(states) / rate)):
            chances = [each if state.binding else [] for state, each in zip(states, chances, strict=True)]
            depths, rate = choose_depths(chances, seconds)
        if self._settings.fixed_depth:
            depths = [len(each) for each in chances]
        elif not any(depths):
            for unused in set(drafters.values()):
                unused.relax()
        saved = max(sum(each[0] ** n for n in range(1, depth + 1)) for each, depth in zip(chances, depths, strict=True))
        self.patience = max(_SHORTEST_WAIT, max(1.0, saved) * self._cost.seconds(len(states)))
        self.drafters.pass_seconds = self._cost.seconds(len(states) + sum(depths) + prefill)
        # One more token is worth drafting while its chance to count exceeds the tokens that its time is worth.
        total, deepest, drafting = sum(depths), max(1, *depths), max(1, sum(map(bool, depths)))
        verify = seconds(total + 1, deepest) - seconds(total, deepest)
        price = rate * (verify + (seconds(total, deepest + 1) - seconds(total, deepest)) / drafting)
        for state, depth, each in zip(states, depths, chances, strict=True):
            if state not in due or state not in drafters:
                continue
            if not depth:
                state.reason = "not_worth_it"
            elif drafter := self._drafter(state):  # again, since the rows before it have changed the load
                self.drafters.bind(state, drafter)
                if state.row in decoding:
                    self._ask(state, depth, min(1.0, price / each[0]), drafting)

    def _ask(self, state: DraftRow, depth: int, min_confidence: float, rows: int) -> None:
        binding, row = state.binding, state.row
        assert binding
        forced = row.processors.grammar.forced()[: state.room] if row.processors.grammar else []
        depth = min(
            max(depth, len(forced)) + _EXTRA_DEPTH, state.room, binding.drafter.session.info.max_depth or state.room
        )
        ahead = self._settings.looks_ahead(binding.drafter) and depth < row.max_length - len(row.tokens) - 2
        branches = FIXED_BRANCHES if self._settings.fixed_depth else int(binding.drafter.branches / rows)
        command = Advance(
            binding.id,
            binding.told,
            row.tokens[binding.told :],
            depth,
            0.0 if self._settings.fixed_depth else min_confidence,
            lookahead=ahead and state.lookahead.next_round(),
            branches=0 if binding.drafter.competes else branches,
            forced_token_ids=forced,
        )
        binding.drafter.outbox.append(command)
        binding.told = len(row.tokens)
        timeout = self.patience if self._settings.timeout is None else self._settings.timeout
        binding.ask = Ask(command, binding.told, time.perf_counter(), timeout, not binding.ready)
        if command.lookahead:
            binding.ahead_of.append(binding.told)

    def free_at(self, row: Generation) -> float:
        return self._state(row).free_at

    def deadline(self, row: Generation) -> float | None:
        """Until when this row waits for its draft, if it does."""
        state = self._state(row)
        binding = state.binding
        if not binding or not binding.ask or binding.ask.given_up or state.room < 1 or state.offer():
            return None
        return state.free_at + binding.ask.timeout if binding.drafter.worth_waiting_for(state.free_at) else None

    def take(self, rows: Sequence[Generation], prefill: int, now: float) -> dict[Row, Sequence[int]]:
        """The drafts for the pass that starts now."""
        states = [self._state(row) for row in rows]
        # One miss for a drafter, however many of its rows were waiting.
        missed = {s.binding.drafter: now - s.free_at for s in states if s.binding and self.deadline(s.row)}
        for drafter, waited in missed.items():
            drafter.missed(now, waited)
        offers = [state.offer() if state.room > 0 else None for state in states]
        chances = [self._chances(state, offer) for state, offer in zip(states, offers, strict=True)]
        depths = [len(each) for each in chances]
        if any(depths) and not self._settings.fixed_depth:
            # The drafting is paid for by now, but it still sets what a round's time is worth.
            spent = max(0.0, min(now - max(state.free_at for state in states), self.patience))
            seconds = self._round_seconds(len(states), prefill, [])
            depths, _ = choose_depths(chances, lambda drafts, _: spent + seconds(drafts, 0))
        for state, offer, depth in zip(states, offers, depths, strict=True):
            self._start(state, offer, depth, now)
        return {state.row: state.verifying.tokens for state in states if state.verifying}

    def _chances(self, state: DraftRow, offer: Offer | None) -> list[float]:
        if not offer or not state.binding:
            return []
        drafter = state.binding.drafter
        stated = [drafter.calibrated(confidence) for confidence in offer.confidences]
        return (stated or [state.acceptance.estimate(drafter.chance)] * len(offer.tokens))[: state.room]

    def _start(self, state: DraftRow, offer: Offer | None, depth: int, now: float) -> None:
        binding, reason = state.binding, "not_worth_it" if offer else state.reason
        if binding:
            self._count_lookahead(state)
            if ask := binding.ask:
                ask.hidden |= bool(offer) and not ask.given_up
                ask.given_up |= not offer and state.room > 0
                if not offer:
                    reason = "last_token" if state.room < 1 else "drafter_late" if binding.ready else "drafter_prefill"
        if not offer or not depth:
            self._metrics.plain[reason].inc()
            return
        state.verifying = Offer(offer.tokens[:depth], offer.confidences[:depth], offer.first)
        path, arrived, transit = offer.first
        stages = {"verifier_queue": max(0.0, now - max(arrived, state.free_at))}
        if transit is not None and arrived > state.free_at:  # otherwise it came while the row's last pass ran
            stages |= {"drafter_queue": path.queue_seconds, "transit": transit}
            state.row.timings.draft_seconds += path.compute_seconds
        for stage, seconds in stages.items():
            self._metrics.stages[stage].observe(seconds)
        self._metrics.handoff.observe(sum(stages.values()))
        state.row.timings.handoff_seconds += sum(stages.values())

    def _count_lookahead(self, state: DraftRow) -> None:
        """A block drafted ahead in an earlier round was reused if a path of it still stands."""
        binding, counts, plan = state.binding, state.row.speculation, self._settings.plan
        assert binding and not isinstance(plan, Disabled)
        while binding.ahead_of and binding.ahead_of[0] < len(state.row.tokens):
            position = binding.ahead_of.pop(0)
            reused = any(each.path.ahead and each.path.position == position for each in binding.paths)
            counts.lookahead_drafted += 1
            counts.lookahead_reused += reused
            counts.lookahead_discarded += not reused
            self._metrics.lookahead["drafted"].inc()
            self._metrics.lookahead["reused" if reused else "discarded"].inc()
            if plan.adaptive_lookahead:
                state.lookahead.observe(reused)

    def settle(self, row: Generation, accepted: int, now: float) -> None:
        """Counts a round whose tokens are committed."""
        state, metrics = self._state(row), self._metrics
        offer, state.verifying, state.free_at = state.verifying, None, now
        if not offer or not state.binding:
            state.acceptance.fade(0.98)
            return
        row.speculation.rounds += 1
        row.speculation.drafted += len(offer.tokens)
        row.speculation.accepted += accepted
        state.binding.drafter.series.count(len(offer.tokens), accepted)
        metrics.drafts.inc()
        metrics.drafted.inc(len(offer.tokens))
        metrics.accepted.inc(accepted)
        for position in range(len(offer.tokens)):
            metrics.drafted_at[position].inc()
            if position < accepted:
                metrics.accepted_at[position].inc()
            if position <= accepted:  # the tokens after a wrong one say nothing
                state.acceptance.observe(position < accepted)
                confidence = offer.confidences[position] if offer.confidences else None
                state.binding.drafter.observe_token(confidence, position < accepted)
