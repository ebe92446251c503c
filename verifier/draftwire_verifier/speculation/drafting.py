"""Speculation around the target's passes: it shows the planner each round, and carries out what that decides."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from draftwire.compute import Compute
from draftwire.plan import MAX_DRAFT_TOKENS, Disabled, Plan
from draftwire.runtime.cache.tap_log import TapLog
from draftwire_verifier.metrics import RoundRecord
from draftwire_verifier.speculation.drafters import FIXED_BRANCHES, Drafters, KnownDrafter
from draftwire_verifier.speculation.estimates import PassCost
from draftwire_verifier.speculation.planner import (
    SHORTEST_WAIT,
    Prospect,
    Snapshot,
    decide,
    depths_for,
    expected_tokens,
)
from draftwire_verifier.speculation.state import Draftable, DraftState, worth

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
        """The most tokens that a drafter guesses."""
        return 0 if isinstance(self.plan, Disabled) else self.plan.max_draft_tokens

    @property
    def deepest(self) -> int:
        """The longest draft from any source. A default holds only drafters back; a stated cap holds everything."""
        if self.depth and (self.fixed_depth or "max_draft_tokens" in self.plan.model_fields_set):
            return self.depth
        return MAX_DRAFT_TOKENS if self.max_draft_tokens is None else self.max_draft_tokens

    def looks_ahead(self, drafter: KnownDrafter) -> bool:
        planned = not isinstance(self.plan, Disabled) and self.plan.lookahead
        return planned and not (self.lookahead_if_free and drafter.competes)


class Drafting:
    """Each round calls `request`, then `deadline` until it has passed, then `take`, then `settle`."""

    def __init__(self, settings: DraftSettings, drafters: Drafters, cost: PassCost) -> None:
        self._settings, self.cost, self.drafters = settings, cost, drafters
        self._states: dict[object, DraftState] = {}
        self._records: dict[Draftable, RoundRecord] = {}
        self._patience = SHORTEST_WAIT

    def add(self, row: Draftable, max_draft_tokens: int | None, now: float) -> None:
        """Has the target capture, from a new row's first token on, what the drafters want to see."""
        settings = self._settings
        cap = settings.deepest if max_draft_tokens is None else min(settings.deepest, max_draft_tokens)
        copies_prompt = bool(settings.depth) and not settings.fixed_depth
        self._states[row] = DraftState(row, cap, min(cap, settings.depth), copies_prompt, now)
        if cap:
            row.cache.states = TapLog(self.drafters.tap_layers, settings.tap_bytes, torch.bfloat16)

    def release(self, row: object) -> None:
        if state := self._states.pop(row, None):
            self.drafters.release(state)
            self._records.pop(state.row, None)

    def request(self, decoding: Sequence[Draftable], starting: Sequence[Draftable], prefill: int, now: float) -> None:
        """Asks for this round's drafts, and opens the rows of prompts being read if they will draft."""
        states = [self._states[row] for row in (*decoding, *starting)]
        if any(map(_due, states)):
            self._plan(states, len(decoding), prefill if decoding else 0, now)
        self.drafters.send_states(states)
        self.drafters.flush()

    def _plan(self, states: Sequence[DraftState], decoding: int, prefill: int, now: float) -> None:
        due, fixed = [_due(state) for state in states], self._settings.fixed_depth
        drafters = [self._drafter(state, now) for state in states]
        for state, is_due in zip(states, due, strict=True):
            state.planned_at = len(state.row.tokens) if is_due else state.planned_at
        if not any(drafters):
            return
        rows = [self._prospect(state, drafter) for state, drafter in zip(states, drafters, strict=True)]
        wanted = {drafter for drafter, row in zip(drafters, rows, strict=True) if drafter and not row.at_hand}
        if not wanted:
            return
        handoff = max(drafter.estimate.handoff_seconds for drafter in wanted)
        token = max(drafter.estimate.token_seconds for drafter in wanted)
        decision = decide(Snapshot(rows, self.cost, prefill, handoff, token, fixed=fixed))
        self._patience = decision.patience
        asking = [index for index, depth in enumerate(decision.depths) if depth and not rows[index].at_hand]
        for drafter in wanted:
            drafter.pass_seconds = decision.pass_seconds
            if not asking:
                drafter.estimate.relax()
        for index in (index for index in asking if due[index]):
            state = states[index]
            if not state.binding.drafter and (chosen := self._drafter(state, now)):  # again: the load has changed
                self.drafters.bind(state, chosen)
            if index < decoding:
                least = 0.0 if fixed else min(1.0, decision.price / rows[index].chances[-1])
                self._request_draft(state, decision.depths[index], least, len(asking), now)

    def _drafter(self, state: DraftState, now: float) -> KnownDrafter | None:
        found = (
            "disabled"
            if not state.drafter_cap
            else "last_token"
            if state.room < 1
            else self.drafters.choose(state, now)
        )
        if _due(state):
            state.reason = found if isinstance(found, str) else "not_worth_it"
        return None if isinstance(found, str) else found

    def _prospect(self, state: DraftState, drafter: KnownDrafter | None) -> Prospect:
        """A drafter is asked only if it promises more than the draft at hand does in as many tokens."""
        row, binding, own = state.row, state.binding, state.at_hand()
        if drafter:
            chances = [guess.chance for guess in own[: len(state.forced)]]
            chances += [state.acceptance.estimate(drafter.estimate.chance)] * (state.drafter_room - len(chances))
            if expected_tokens(chances) > worth(own[: len(chances)]):
                unread = len(row.tokens) - (binding.told if binding.drafter else row.restored or 0)
                behind = drafter.competes and (not binding.drafter or unread > MAX_DRAFT_TOKENS)
                seconds = unread * drafter.estimate.read_seconds if behind else 0.0
                return Prospect(chances, len(row.tokens), False, seconds, row.max_length - len(row.tokens))
        return Prospect([guess.chance for guess in own], len(row.tokens), at_hand=True)

    def _request_draft(self, state: DraftState, depth: int, min_confidence: float, rows: int, now: float) -> None:
        row, binding, settings = state.row, state.binding, self._settings
        assert binding.drafter
        extra = _EXTRA_DEPTH if binding.drafter.estimate.confident else 0
        depth = min(max(depth, len(state.forced)) + extra, state.drafter_room)
        ahead = settings.looks_ahead(binding.drafter) and depth < row.max_length - len(row.tokens) - 2
        if lookahead := ahead and state.lookahead.next_round():
            state.ahead_of.append(len(row.tokens))
        branches = FIXED_BRANCHES if settings.fixed_depth else int(binding.drafter.branches / rows)
        self.drafters.advance(
            binding,
            row.tokens[binding.told :],
            depth,
            now,
            self._patience if settings.timeout is None else settings.timeout,
            min_confidence=min_confidence,
            lookahead=lookahead,
            branches=0 if binding.drafter.competes else branches,
            forced_token_ids=state.forced,
        )
        state.reason = "empty_draft"

    def deadline(self, row: Draftable, *, holding_others: bool = False) -> float:
        """Until when this row waits for its draft. It holds other rows up only while the draft is worth that."""
        state = self._states[row]
        request, drafter = state.binding.request, state.binding.drafter
        if not (request and drafter) or request.abandoned or state.room < 1 or state.binding.longest(row.tokens)[0]:
            return 0.0
        timeout = min(request.timeout, self._patience) if holding_others else request.timeout
        return state.free_at + timeout if drafter.worth_waiting_for(state.free_at) else 0.0

    def take(self, rows: Sequence[Draftable], prefill: int, now: float) -> dict[object, list[int]]:
        """The drafts for the pass that starts now."""
        states = [self._states[row] for row in rows]
        # One miss for a drafter, however many of its rows were waiting.
        missed = {s.binding.drafter: now - s.free_at for s in states if s.binding.drafter and self.deadline(s.row)}
        for drafter, waited in missed.items():
            drafter.missed(now, waited)
        drafts = [state.best_draft() if state.room > 0 else [] for state in states]
        depths = [len(draft) for draft in drafts]
        if any(depths) and not self._settings.fixed_depth:
            # The drafting is paid for by now, but it still sets what a round's time is worth.
            spent = max(0.0, min(now - max(state.free_at for state in states), self._patience))
            prospects = [
                Prospect([guess.chance for guess in draft], len(row.tokens))
                for row, draft in zip(rows, drafts, strict=True)
            ]
            depths, _ = depths_for(Snapshot(prospects, self.cost, prefill, spent_seconds=spent))
        for state, draft, depth in zip(states, drafts, depths, strict=True):
            state.verifying = draft[:depth]
            self._records[state.row] = self._begin(state, bool(draft), now)
        return {state.row: [guess.token for guess in state.verifying] for state in states}

    def _begin(self, state: DraftState, had_draft: bool, now: float) -> RoundRecord:
        binding, plan = state.binding, self._settings.plan
        record = RoundRecord(state.reason, [guess.source for guess in state.verifying])
        if request := binding.request:
            request.hidden |= bool(binding.arrivals) and not request.abandoned
            request.abandoned |= not binding.arrivals and state.room > 0
            record.reason = "last_token" if state.room < 1 else "drafter_late" if binding.ready else "drafter_prefill"
        elif state.reason == "empty_draft" and not binding.drafter:
            record.reason = "drafter_error" if len(state.row.tokens) < binding.reopen_at else "no_drafter"
        elif state.reason == "empty_draft" and binding.faulty:
            record.reason = "invalid_draft"
        if had_draft:
            record.reason = "not_worth_it"
        # A block drafted ahead in an earlier round was reused if a path of it still stands.
        while binding.drafter and state.ahead_of and state.ahead_of[0] < len(state.row.tokens):
            position = state.ahead_of.pop(0)
            record.lookaheads.append(
                any(each.path.ahead and each.path.position == position for each in binding.arrivals)
            )
            if not isinstance(plan, Disabled) and plan.adaptive_lookahead:
                state.lookahead.observe(record.lookaheads[-1])
        if state.verifying and binding.drafter and binding.arrivals:
            path, arrived, transit = binding.arrivals[0]  # the earliest that matches is the one that was waited for
            record.drafter, record.stages = (
                binding.drafter.series,
                {"verifier_queue": max(0.0, now - max(arrived, state.free_at))},
            )
            if transit is not None and arrived > state.free_at:  # otherwise it came while the row's last pass ran
                record.stages |= {"drafter_queue": path.queue_seconds, "transit": transit}
                record.draft_seconds = path.compute_seconds
        return record

    def settle(self, row: Draftable, accepted: int, now: float) -> RoundRecord | None:
        """Ends a round whose tokens are committed. That of a first token has no record."""
        self._states[row].settle(accepted, now)
        if record := self._records.pop(row, None):
            record.accepted = accepted
            record.add_to(row.speculation, row.timings)
        return record


def _due(state: DraftState) -> bool:
    return state.planned_at != len(state.row.tokens) and not state.binding.request
