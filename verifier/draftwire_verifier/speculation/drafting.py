"""Runs speculation around the target's passes. It gives the planner each round's facts, and carries out its plan."""

from collections.abc import Sequence

import torch

from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.runtime.cache.tap_log import TapLog
from draftwire_verifier.metrics import RoundRecord
from draftwire_verifier.speculation import planner
from draftwire_verifier.speculation.connected_drafter import ConnectedDrafter
from draftwire_verifier.speculation.drafters import Drafters
from draftwire_verifier.speculation.estimates import PassCost
from draftwire_verifier.speculation.history import AnswerHistory
from draftwire_verifier.speculation.planner import DraftCandidate, RoundInputs
from draftwire_verifier.speculation.settings import DraftSettings
from draftwire_verifier.speculation.state import Draftable, DraftState


class Drafting:
    """Each round calls `request`, then `deadline` until it has passed, then `take`, then `finish_round`."""

    def __init__(self, settings: DraftSettings, drafters: Drafters, cost: PassCost) -> None:
        self._settings, self.cost, self.drafters = settings, cost, drafters
        self._history = AnswerHistory(settings.history_bytes) if settings.history_bytes else None
        self._states: dict[object, DraftState] = {}
        self._records: dict[Draftable, RoundRecord] = {}
        self._draft_timeout_seconds = planner.MIN_DRAFT_TIMEOUT_SECONDS

    def add(self, row: Draftable, max_draft_tokens: int | None, now: float) -> None:
        """Start speculating for a new row. From its first token on, the target records the states that drafters tap."""
        settings = self._settings
        cap = min(
            settings.max_tokens_from_any_source, MAX_DRAFT_TOKENS if max_draft_tokens is None else max_draft_tokens
        )
        uses_lookup = not (settings.fixed_depth and settings.max_drafter_tokens)
        self._states[row] = DraftState(row, cap, min(cap, settings.max_drafter_tokens), uses_lookup, self._history, now)
        if cap:
            row.cache.states = TapLog(self.drafters.tap_layers, settings.tap_bytes, torch.bfloat16)

    def release(self, row: object) -> None:
        if state := self._states.pop(row, None):
            self.drafters.release(state)
            state.remember_answer()
            self._records.pop(state.row, None)

    def request(self, decoding: Sequence[Draftable], starting: Sequence[Draftable], prefill: int, now: float) -> None:
        """Ask for this round's drafts. Rows that are `starting`, still in prefill, are opened if they will draft."""
        states = [self._states[row] for row in (*decoding, *starting)]
        if any(state.needs_plan for state in states):
            self._plan(states, len(decoding), prefill if decoding else 0, now)
        self.drafters.send_states(states)
        self.drafters.flush()

    def _plan(self, states: Sequence[DraftState], num_decoding: int, prefill: int, now: float) -> None:
        unplanned = [state for state in states if state.needs_plan]
        drafters = [self._route(state, now) for state in states]
        for state in unplanned:
            state.planned_length = len(state.row.tokens)
        if not any(drafters):
            return
        rows = [_candidate(state, drafter) for state, drafter in zip(states, drafters, strict=True)]
        wanted = {drafter for drafter, row in zip(drafters, rows, strict=True) if drafter and not row.is_model_free}
        if not wanted:
            return
        handoff = max(drafter.estimate.handoff_seconds for drafter in wanted)
        token = max(drafter.estimate.token_seconds for drafter in wanted)
        plan = planner.plan_round(RoundInputs(rows, self.cost, prefill, handoff, token, 0, self._settings.fixed_depth))
        self._draft_timeout_seconds = plan.draft_timeout_seconds
        for drafter in wanted:
            drafter.pass_seconds = plan.pass_seconds
            if not plan.requests:
                drafter.estimate.decay()
        for index, (depth, min_confidence) in plan.requests.items():
            if (state := states[index]) not in unplanned:
                continue
            if not state.binding.drafter and (chosen := self._route(state, now)):  # again, since the load has changed
                self.drafters.bind(state, chosen)
            if index < num_decoding:
                self._request_draft(state, depth, min_confidence, len(plan.requests), now)

    def _route(self, state: DraftState, now: float) -> ConnectedDrafter | None:
        """Return the row's drafter, and note why the round would be plain."""
        if state.max_drafter_tokens and state.max_depth > 0:
            found = self.drafters.choose(state, now)
        else:
            found = "last_token" if state.max_drafter_tokens else "disabled"
        if state.needs_plan:
            state.plain_reason = found if isinstance(found, str) else "not_worth_it"
        return None if isinstance(found, str) else found

    def _request_draft(self, state: DraftState, depth: int, min_confidence: float, num_rows: int, now: float) -> None:
        row, drafter, settings = state.row, state.binding.drafter, self._settings
        assert drafter and drafter.plan.mode != "disabled"
        has_next_round = depth < row.max_length - len(row.tokens) - 2
        if lookahead := drafter.plan.lookahead and has_next_round and state.lookahead.next_round():
            state.pending_lookaheads.append(len(row.tokens))
        self.drafters.advance(
            state.binding,
            row.tokens[state.binding.num_sent_tokens :],
            depth,
            now,
            self._draft_timeout_seconds if settings.timeout_seconds is None else settings.timeout_seconds,
            min_confidence=min_confidence,
            lookahead=lookahead,
            branches=planner.plan_branches(drafter.branches, num_rows, drafter.shares_compute, settings.fixed_depth),
            forced_token_ids=state.forced,
        )
        state.plain_reason = "empty_draft"

    def deadline(self, row: Draftable, *, holding_others: bool = False) -> float:
        """Return until when this row waits for its draft. It holds other rows up only for the planner's timeout."""
        state = self._states[row]
        request, drafter = state.binding.request, state.binding.drafter
        is_waiting = request and not request.abandoned and state.max_depth > 0
        if not (request and drafter and is_waiting) or state.binding.longest_match(row.tokens)[0]:
            return 0.0
        timeout = min(request.timeout, self._draft_timeout_seconds) if holding_others else request.timeout
        return state.last_pass_ended + timeout if drafter.worth_waiting_for(state.last_pass_ended) else 0.0

    def take(self, rows: Sequence[Draftable], prefill: int, now: float) -> dict[object, list[int]]:
        """Return the drafts for the pass that starts now, cut to the depths that are worth verifying."""
        states = [self._states[row] for row in rows]
        late = {state.binding.drafter: now - state.last_pass_ended for state in states if self.deadline(state.row)}
        for drafter, waited in late.items():  # one miss for a drafter, however many of its rows were waiting
            assert drafter
            drafter.on_missed_deadline(now, waited)
        drafts = [state.best_draft() if state.max_depth > 0 else [] for state in states]
        depths = [len(draft) for draft in drafts]
        if any(depths) and not self._settings.fixed_depth:
            # The drafting time is spent by now, but it is still part of the round's time.
            spent = max(0.0, min(now - max(state.last_pass_ended for state in states), self._draft_timeout_seconds))
            candidates = [
                DraftCandidate([each.probability for each in draft], len(row.tokens))
                for row, draft in zip(rows, drafts, strict=True)
            ]
            depths, _ = planner.plan_depths(RoundInputs(candidates, self.cost, prefill, spent_seconds=spent))
        for state, draft, depth in zip(states, drafts, depths, strict=True):
            state.verifying = draft[:depth]
            self._records[state.row] = _start_record(state, bool(draft), now)
        return {state.row: [each.token for each in state.verifying] for state in states}

    def finish_round(self, row: Draftable, matched: int, accepted: int, now: float) -> RoundRecord | None:
        """End a round whose tokens are committed, and return its record. The first token's round has none."""
        self._states[row].finish_round(matched, now)
        if record := self._records.pop(row, None):
            record.accepted = accepted
            record.add_to(row.speculation, row.timings)
        return record


def _candidate(state: DraftState, drafter: ConnectedDrafter | None) -> DraftCandidate:
    """Describe the row's model-free draft and its drafter's, and return the one that the planner chooses."""
    row, binding, num_forced = state.row, state.binding, len(state.forced)
    length = len(row.tokens)
    known = [each.probability for each in state.model_free_drafts()[1]]
    model_free = DraftCandidate(known, length, is_model_free=True)
    if not drafter:
        return model_free
    estimate, probabilities = drafter.estimate, known[:num_forced]
    probabilities += [state.acceptance.estimate(estimate.acceptance_rate)] * (
        state.max_drafter_depth - len(probabilities)
    )
    unsent = length - (binding.num_sent_tokens if binding.drafter else row.num_cached_tokens or 0)
    delays_target = drafter.shares_compute and (not binding.drafter or unsent > MAX_DRAFT_TOKENS)
    seconds = drafter.num_read_tokens(unsent) * estimate.prefill_token_seconds if delays_target else 0.0
    left = row.max_length - length
    drafted = DraftCandidate(probabilities, length, False, seconds, left, num_forced, estimate.states_confidence)
    return planner.choose_source(model_free, drafted)


def _start_record(state: DraftState, had_draft: bool, now: float) -> RoundRecord:
    """Record how a row enters its pass: why it is plain, what became of its lookaheads, and its handoff times."""
    binding, drafter, length = state.binding, state.binding.drafter, len(state.row.tokens)
    record = RoundRecord(state.plain_reason, [each.source for each in state.verifying])
    if request := binding.request:
        request.overlapped |= bool(binding.arrivals) and not request.abandoned
        request.abandoned |= not binding.arrivals and state.max_depth > 0
        record.reason = "drafter_late" if binding.ready else "drafter_prefill"
        record.reason = record.reason if state.max_depth > 0 else "last_token"
    elif state.plain_reason == "empty_draft" and not drafter:
        record.reason = "drafter_error" if length < binding.reopen_length else "no_drafter"
    elif state.plain_reason == "empty_draft" and binding.last_reply_invalid:
        record.reason = "invalid_draft"
    if had_draft:
        record.reason = "not_worth_it"
    # A block that was drafted ahead in an earlier round is reused if one of its paths still matches.
    while drafter and state.pending_lookaheads and state.pending_lookaheads[0] < length:
        position = state.pending_lookaheads.pop(0)
        record.lookaheads.append(any(each.path.ahead and each.path.position == position for each in binding.arrivals))
        if drafter.plan.mode != "disabled" and drafter.plan.adaptive_lookahead:
            state.lookahead.observe(record.lookaheads[-1])
    if state.verifying and drafter and binding.arrivals:
        path, arrived, transit = binding.arrivals[0]  # the earliest that matches is the one that was waited for
        record.drafter = drafter.series
        record.stages = {"verifier_queue": max(0.0, now - max(arrived, state.last_pass_ended))}
        if transit is not None and arrived > state.last_pass_ended:  # otherwise it came during the row's last pass
            record.stages |= {"drafter_queue": path.queue_seconds, "transit": transit}
            record.draft_seconds = path.compute_seconds
    return record
