"""The real controller against a simulated target and drafter, on a simulated clock."""

import itertools
import math
import random
from collections import deque
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import Sampling
from draftwire.compute import Compute
from draftwire.draft import Advance, DrafterInfo, Open, Path, Ready
from draftwire.generation import Speculation, Timings, Usage
from draftwire.link import Connected, Replied, Session
from draftwire.lookup import Prediction
from draftwire.plan import DEFAULT_DRAFT_TOKENS, Embedded
from draftwire.provider import TargetView
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.drafters import Drafters
from draftwire_verifier.speculation.drafting import Drafting
from draftwire_verifier.speculation.estimates import PassCost
from draftwire_verifier.speculation.planner import DraftCandidate, RoundInputs, choose_depths, plan_round
from draftwire_verifier.speculation.settings import DraftSettings

SECONDS, ANSWER, HANDOFF = 120, 200, 0.003
TARGET = PassCost(weight_read_seconds=0.1, per_position=0.006)


class Phase(NamedTuple):
    acceptance: float
    token_seconds: float


GOOD, USELESS, SLOW = Phase(0.8, 0.006), Phase(0.02, 0.006), Phase(0.8, 0.15)
DRAFTERS = {
    "good": [GOOD],
    "useless": [USELESS],
    "slow": [SLOW],
    "recovering its aim": [USELESS, GOOD, GOOD],
    "recovering its speed": [SLOW, GOOD, GOOD],
}


class Answer:
    """Its token at position n is n, so there is nothing to copy."""

    adapter, tenant, num_cached_tokens, sampling, prediction = None, ("", None), 0, Sampling(), Prediction.of([], 0)
    request_id = ""

    def __init__(self, length):
        self.tokens, self.prompt_length, self.max_length = [0, 1], 2, 2 + length
        self.speculation, self.timings, self.usage = Speculation(), Timings(), Usage()
        self.cache = type("Cache", (), {})()

    def forced(self, draft=()):
        return len(draft), []


class Simulation:
    def __init__(self, phases):
        self.phases, self.now, self.free_at, self.rng = phases, 1.0, 0.0, random.Random(0)
        self.in_flight = deque()
        self.session = Session("simulated", DrafterInfo("simulated"), self.receive)
        target = TargetView("target", "", "", 1000, 1, 1)
        settings = DraftSettings(plan=Embedded(), compute=Compute(), tap_bytes=0)
        self.drafters = Drafters(target, False, settings, VerifierMetrics("target"))
        self.drafters.handle(Connected(self.session))
        self.drafting = Drafting(settings, self.drafters, PassCost(0.15, 0.004))  # a poor first guess

    def receive(self, commands):
        phase = self.phases[min(int(self.now / SECONDS * len(self.phases)), len(self.phases) - 1)]
        requests = [each for each in commands if isinstance(each, Advance) and each.depth]
        seconds = phase.token_seconds * max((each.depth for each in requests), default=0)
        replies = [Ready(each.row, 0) for each in commands if isinstance(each, Open)]
        queued = max(0, self.free_at - self.now)
        for each in requests:
            start = each.position + len(each.token_ids)
            tokens = [at * (self.rng.random() < phase.acceptance) for at in range(start, start + each.depth)]
            replies.append(Path(each.row, start, tokens, queue_seconds=queued, compute_seconds=seconds))
        self.free_at = self.now + queued + seconds
        self.in_flight.append(Replied(self.session, replies, self.free_at + HANDOFF))

    def wait(self, rows):
        while True:
            while self.in_flight and self.in_flight[0].arrived <= self.now:
                self.drafters.handle(self.in_flight.popleft())
            self.drafting.request(rows, [], 0, self.now)
            if (deadline := max(map(self.drafting.deadline, rows))) <= self.now:
                return
            self.now = min(deadline, self.in_flight[0].arrived)

    def tokens_a_second(self, count):
        rows, committed, drafting = [], 0, self.drafting
        while self.now < SECONDS + 1:
            while len(rows) < count:
                rows.append(Answer(self.rng.randint(ANSWER // 2, ANSWER)))
                drafting.add(rows[-1], None, self.now)
            self.wait(rows)
            drafts = drafting.take(rows, 0, self.now)
            positions = count + sum(map(len, drafts.values()))
            self.now += (seconds := TARGET.seconds(positions))
            drafting.cost.observe(positions, 0, seconds)
            for row in list(rows):
                accepted = len(list(itertools.takewhile(bool, drafts[row])))
                row.tokens += range(len(row.tokens), len(row.tokens) + accepted + 1)
                drafting.finish_round(row, accepted, accepted, self.now)
                committed += accepted + 1
                if len(row.tokens) == row.max_length:
                    drafting.release(row)
                    rows.remove(row)
        return committed / SECONDS


def at_fixed_depth(phase, rows, depth):
    seconds = TARGET.seconds(rows * (1 + depth)) + (depth and HANDOFF + depth * phase.token_seconds)
    return rows * sum(phase.acceptance**n for n in range(depth + 1)) / seconds


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_the_planner_is_within_a_tenth_of_the_best_fixed_depth(drafter, rows):
    phases = DRAFTERS[drafter]
    best = max(
        sum(at_fixed_depth(phase, rows, depth) for phase in phases) / len(phases)
        for depth in range(DEFAULT_DRAFT_TOKENS + 1)
    )
    assert Simulation(phases).tokens_a_second(rows) > 0.9 * best


@given(chances=st.lists(st.lists(st.floats(0, 1), max_size=3), min_size=1, max_size=3), free=st.integers(1, 6))
def test_the_chosen_depths_are_the_best_of_all(chances, free):
    def seconds(drafts, deepest):
        return max(free, len(chances) + drafts)

    def rate(depths):
        tokens = sum(math.prod(row[:n]) for row, depth in zip(chances, depths, strict=True) for n in range(depth + 1))
        return tokens / seconds(sum(depths), 0)

    depths, best = choose_depths(chances, seconds)
    assert rate(depths) == pytest.approx(best)
    assert best == pytest.approx(max(map(rate, itertools.product(*(range(len(row) + 1) for row in chances)))))


def depth(cost, context=0, **more):
    plan = plan_round(RoundInputs([DraftCandidate([0.75] * 16, context, **more)], cost, token_seconds=0.002))
    return plan.requests[0][0] if plan.requests else 0


def extra_expert_weights(positions):
    return 16 * (1 - (15 / 16) ** positions) - 1


def test_a_long_context_and_routed_experts_make_drafts_shallower():
    dense, routed = PassCost(0.1, 0.002, 1e-6), PassCost(0.1, 0.002, 1e-6, extra_expert_weights, 0.06)
    assert depth(dense, 100) > depth(dense, 100_000) > 0
    assert depth(dense, 100) > 2 * depth(routed, 100) > 0


def test_a_drafter_prefills_a_prompt_only_if_its_drafts_would_save_more_time():
    assert (
        depth(TARGET, drafter_prefill_seconds=2.0, tokens_left=200)
        > 0
        == depth(TARGET, drafter_prefill_seconds=2.0, tokens_left=10)
    )


def test_the_cost_of_context_and_of_experts_is_learned():
    truth, cost = (
        PassCost(0.05, 0.004, 2e-6, extra_expert_weights, 0.03),
        PassCost(0.05, 0.008, 5e-7, extra_expert_weights, 0.01),
    )
    rng = random.Random(0)
    passes = [(rng.choice([1, 2, 4, 8, 128]), rng.choice([100, 1000, 8000])) for _ in range(1000)]
    for positions, context in passes:
        pairs = cost.pairs(context, positions)
        cost.observe(positions, pairs, truth.seconds(positions, pairs) * rng.uniform(0.9, 1.1))
    for positions, context in set(passes):
        pairs = cost.pairs(context, positions)
        assert cost.seconds(positions, pairs) == pytest.approx(truth.seconds(positions, pairs), rel=0.1)
