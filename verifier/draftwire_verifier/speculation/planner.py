"""Makes every speculation decision, as pure functions: which source drafts, how deep, and how long a round waits."""

import itertools
import math
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from draftwire.inputs.tokens import common_prefix
from draftwire_verifier.speculation.estimates import PassCost

MIN_DRAFT_TIMEOUT_SECONDS = 0.02  # below this, thread scheduling would decide which draft is late
DEFAULT_BRANCHES = 12
_BRANCHES_RANGE = (4, 24)  # fewer seldom hit, and more add outcomes that hardly ever happen
_BRANCHES_STEP = 0.1
_EXPECTED_ANSWER_TOKENS = 256  # the most that an answer is assumed to have left; `max_tokens` is seldom reached
_EXTRA_DEPTH = 2  # beyond the best depth for an average draft; the drafter uses it when it is confident
_MIN_LOOKUP_TOKENS = 0.5  # a match with fewer expected tokens is mostly coincidence
_TYPICAL_BREAK_EVEN = 0.2  # about the acceptance probability at which a draft token is worth verifying
_CONTRADICTED_POWER = 5  # raising a probability to this leaves most of a long match's, and little of a short one's


class DraftToken(NamedTuple):
    token: int
    probability: float  # that it is accepted if those before it are
    source: str
    confidence: float | None = None  # as a drafter stated it


class DraftCandidate(NamedTuple):
    """The draft that one row could get."""

    probabilities: Sequence[float] = ()  # that each token is accepted if those before it are
    context: int = 0
    is_model_free: bool = False  # it comes from lookup or a grammar, and takes no drafter's time
    drafter_prefill_seconds: float = 0.0  # that its drafter would take from the target before the first draft
    tokens_left: int = _EXPECTED_ANSWER_TOKENS
    num_forced: int = 0
    states_confidence: bool = False  # its drafter can stop where it is in doubt


class RoundInputs(NamedTuple):
    rows: Sequence[DraftCandidate]
    cost: PassCost
    num_prefill_tokens: int = 0  # in the same pass
    handoff_seconds: float = 0.0  # asking the drafters costs this, plus `token_seconds` for each token
    token_seconds: float = 0.0
    spent_seconds: float = 0.0  # that the round has cost already
    fixed_depth: bool = False


class RoundPlan(NamedTuple):
    requests: dict[int, tuple[int, float]]  # the depth and the minimum confidence, for each row that asks its drafter
    draft_timeout_seconds: float  # the time of the plain rounds that the drafts would save
    pass_seconds: float


def _cumulative(probabilities: Iterable[float]) -> Iterable[float]:
    return itertools.accumulate(probabilities, operator.mul)


def expected_accepted_tokens(probabilities: Iterable[float]) -> float:
    return math.fsum(_cumulative(probabilities))


def choose_source(model_free: DraftCandidate, drafter: DraftCandidate) -> DraftCandidate:
    """Choose the drafter only if it promises more than the model-free draft does in as many tokens."""
    rival = model_free.probabilities[: len(drafter.probabilities)]
    return drafter if expected_accepted_tokens(drafter.probabilities) > expected_accepted_tokens(rival) else model_free


def choose_depths(
    probabilities: Sequence[Sequence[float]], seconds: Callable[[int, int], float], model_free: Container[int] = ()
) -> tuple[list[int], float]:
    """Return the depth for each row that commits the most tokens a second, and that rate.

    `seconds(drafts, deepest)` is the time of a round with so many draft tokens in all. Rows that are `model_free` do
    not count toward `deepest`. Draft tokens are added in order of their probability of being accepted.
    """
    candidates = sorted(
        (-probability, depth, row)
        for row, each in enumerate(probabilities)
        for depth, probability in enumerate(_cumulative(each), start=1)
    )
    tokens, deepest, best_count = float(len(probabilities)), 0, 0
    best_rate = tokens / seconds(0, 0)
    for count, (negated, depth, row) in enumerate(candidates, start=1):
        tokens -= negated
        deepest = deepest if row in model_free else max(deepest, depth)
        if (rate := tokens / seconds(count, deepest)) > best_rate:
            best_rate, best_count = rate, count
    depths = [0] * len(probabilities)
    for _, depth, row in candidates[:best_count]:
        depths[row] = depth
    return depths, best_rate


def _round_seconds(inputs: RoundInputs) -> Callable[[int, int], float]:
    """Return the `seconds` function of `choose_depths`. It leaves out the arithmetic of prefill in the same pass."""
    rows, cost, prefill, handoff, token, spent, _ = inputs
    context = sum(row.context for row in rows) / len(rows)
    spent -= prefill * cost.per_position

    def seconds(drafts: int, deepest: int) -> float:
        pairs = len(rows) * cost.pairs(context, 1 + drafts / len(rows))
        return spent + cost.seconds(len(rows) + prefill + drafts, pairs) + (deepest and handoff + deepest * token)

    return seconds


def plan_depths(inputs: RoundInputs) -> tuple[list[int], float]:
    """Return each row's depth and the expected tokens a second. No row drafts whose drafter's prefill would not pay."""
    rows, seconds = inputs.rows, _round_seconds(inputs)
    model_free = {index for index, row in enumerate(rows) if row.is_model_free}
    depths, rate = choose_depths([row.probabilities for row in rows], seconds, model_free)
    if inputs.fixed_depth:
        return [len(row.probabilities) for row in rows], rate
    cold = [row for row, depth in zip(rows, depths, strict=True) if depth and row.drafter_prefill_seconds]
    rounds_left = sum(min(row.tokens_left, _EXPECTED_ANSWER_TOKENS) for row in cold) / len(rows)
    saved_seconds = (seconds(0, 0) - len(rows) / rate) * rounds_left
    if not cold or saved_seconds > sum(row.drafter_prefill_seconds for row in cold):
        return depths, rate
    return choose_depths(
        [() if row.drafter_prefill_seconds else row.probabilities for row in rows], seconds, model_free
    )


def plan_round(inputs: RoundInputs) -> RoundPlan:
    """Decide which rows ask their drafters, for how much, and how long the round waits for them."""
    rows, seconds = inputs.rows, _round_seconds(inputs)
    depths, rate = plan_depths(inputs)
    asking = {index: depth for index, depth in enumerate(depths) if depth and not rows[index].is_model_free}
    # One more token costs its verification, and its share of one more pass of the drafter.
    total, deepest = sum(depths), max(asking.values(), default=1)
    token_cost = seconds(total + 1, deepest) - seconds(total, deepest) + inputs.token_seconds / max(len(asking), 1)
    min_acceptance_probability = 0.0 if inputs.fixed_depth else rate * token_cost
    requests, saved_rounds = {}, 1.0
    for index, depth in asking.items():
        row = rows[index]
        saved_rounds = max(saved_rounds, expected_accepted_tokens(row.probabilities[:depth]))
        depth = min(max(depth, row.num_forced) + _EXTRA_DEPTH * row.states_confidence, len(row.probabilities))
        requests[index] = depth, min(1.0, min_acceptance_probability / row.probabilities[-1])
    timeout = max(MIN_DRAFT_TIMEOUT_SECONDS, saved_rounds * _round_seconds(RoundInputs(rows, inputs.cost))(0, 0))
    return RoundPlan(requests, timeout, inputs.cost.seconds(len(rows) + total + inputs.num_prefill_tokens))


def adapt_branches(branches: float, seconds: float, pass_seconds: float, transit_seconds: float) -> float:
    """Step a drafter's number of branches toward as many as come back during one pass, or take half a pass."""
    allowed = max(pass_seconds - transit_seconds, pass_seconds / 2)
    step = _BRANCHES_STEP if seconds < (1 - _BRANCHES_STEP) * allowed else -_BRANCHES_STEP
    return max(_BRANCHES_RANGE[0], min(branches * (1 + step), _BRANCHES_RANGE[1]))


def plan_branches(branches: float, num_rows: int, shares_compute: bool, fixed_depth: bool) -> int:
    """Return one row's share of a drafter's branches. At a fixed depth it is constant, so that counts replay."""
    if shares_compute:
        return 0
    return DEFAULT_BRANCHES if fixed_depth else int(branches / num_rows)


def merge_lookups(drafts: Iterable[list[DraftToken]]) -> list[DraftToken]:
    """Merge the lookup drafts that are likely enough to be worth planning with."""
    best: list[DraftToken] = []
    for draft in drafts:
        if expected_accepted_tokens(each.probability for each in draft) >= _MIN_LOOKUP_TOKENS:
            best = merge_drafts(best, draft)
    return best


def merge_with_drafter(drafted: list[DraftToken], lookup: list[DraftToken]) -> list[DraftToken]:
    """Merge two drafts. The drafter has read the prompt too, so a prompt match that it does not share is discounted."""
    at = common_prefix([each.token for each in lookup], [each.token for each in drafted])
    if at < len(lookup) and lookup[at].source == "prompt":
        discounted = lookup[at]._replace(probability=lookup[at].probability ** _CONTRADICTED_POWER)
        lookup = [*lookup[:at], discounted, *lookup[at + 1 :]]
    return merge_drafts(drafted, lookup)


def merge_drafts(first: list[DraftToken], second: list[DraftToken]) -> list[DraftToken]:
    """Keep the common prefix, each token with its higher probability, and then the more valuable of the two rests."""
    shared = []
    for one, other in zip(first, second, strict=False):
        if one.token != other.token:
            break
        shared.append(one._replace(probability=max(one.probability, other.probability)))
    first, second = first[len(shared) :], second[len(shared) :]
    if not (first and second):
        return shared + first + second
    return shared + max(_given_rival(first, second[0]), _given_rival(second, first[0]), key=_net_expected_tokens)


def _given_rival(draft: list[DraftToken], rival: DraftToken) -> list[DraftToken]:
    """Lower the first token's probability, given that it and the rival cannot both be right."""
    own, other = draft[0].probability, rival.probability
    return [draft[0]._replace(probability=own * (1 - other) / max(1 - own * other, 1e-9)), *draft[1:]]


def _net_expected_tokens(draft: Sequence[DraftToken]) -> float:
    """Return the expected tokens less the cost of verifying, so that a long, unlikely draft loses to a sure one."""
    return sum(max(0.0, each - _TYPICAL_BREAK_EVEN) for each in _cumulative(token.probability for token in draft))
