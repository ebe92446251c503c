"""The estimates that the planner uses, learned from the rounds themselves. Nothing here reads a clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

_LEARNING_RATE = 0.1  # so that a time follows a machine's drift within a few dozen rounds
_MAX_LOG_ERROR = 0.5  # so that one outlier changes little
_SHARPNESS = 4  # of the transition between a memory-bound and a compute-bound pass

_PRIOR_WEIGHT = 4  # observations that a prior counts for
_PRIOR_ACCEPTANCE = 0.65  # a little under a small sibling model's, so a new drafter is tried but not trusted
_DRAFTER_WINDOW_TOKENS = 200  # which span several requests
_CONFIDENCE_BINS = 10
_PREFILL_SPEEDUP = 4  # a model prefills about this many tokens in the time that it drafts one
# The decay in each round in which a drafter is not worth asking. Measuring its speed again costs one round, and
# measuring its prefill costs a whole prompt, so that estimate decays slowest.
_ACCEPTANCE_DECAY, _SECONDS_DECAY, _PREFILL_DECAY = 0.997, 0.99, 0.999


def _smooth_max(a: float, b: float) -> float:
    return math.pow(a**_SHARPNESS + b**_SHARPNESS, 1 / _SHARPNESS)


@dataclass
class PassCost:
    """A roofline model of a pass: for the weights and for attention, the longer of reading and the arithmetic."""

    weight_read_seconds: float  # for the weights that one position needs
    per_position: float
    per_pair: float = 0.0
    extra_expert_weights: Callable[[int], float] = lambda positions: 0.0  # in units of the weights of one position
    per_expert_unit: float = 0.0
    cache_read: float = 3.0  # reading a row's keys and values takes as long as attending to them from so many positions

    def pairs(self, context: float, positions: float) -> float:
        """Return the attention work of one row in a pass, in pairs of a position and a cached token."""
        return (context + positions / 2) * _smooth_max(positions, self.cache_read)

    def _terms(self, positions: int) -> tuple[float, float, float]:
        """Return the seconds to read the extra experts, to read all weights, and for the pass without attention."""
        reading = self.weight_read_seconds + self.per_expert_unit * self.extra_expert_weights(positions)
        roofline = _smooth_max(reading, self.per_position * positions)
        return reading - self.weight_read_seconds, reading, roofline

    def seconds(self, positions: int, pairs: float = 0.0) -> float:
        return self._terms(positions)[2] + self.per_pair * pairs

    def observe(self, positions: int, pairs: float, seconds: float) -> None:
        """Update the terms from a measured pass, each by its share of the expected time."""
        experts, reading, roofline = self._terms(positions)
        expected = roofline + self.per_pair * pairs
        error = _LEARNING_RATE * max(-_MAX_LOG_ERROR, min(math.log(seconds / expected), _MAX_LOG_ERROR)) / expected
        memory_bound = roofline * (reading / roofline) ** _SHARPNESS
        self.weight_read_seconds *= math.exp(error * memory_bound * (1 - experts / reading))
        self.per_expert_unit *= math.exp(error * memory_bound * experts / reading)
        self.per_position *= math.exp(error * (roofline - memory_bound))
        self.per_pair *= math.exp(error * (expected - roofline))


@dataclass
class AcceptanceRate:
    """A moving average of successes, which is pulled toward a prior while it has few observations."""

    window: float
    hits: float = 0.0
    tries: float = 0.0

    def estimate(self, prior: float) -> float:
        return (self.hits + prior * _PRIOR_WEIGHT) / (self.tries + _PRIOR_WEIGHT)

    def decay(self, factor: float) -> None:
        self.hits *= factor
        self.tries *= factor

    def observe(self, hit: bool) -> None:
        self.decay(1 - 1 / self.window)
        self.hits += hit
        self.tries += 1


@dataclass
class DrafterEstimate:
    """How often a drafter's tokens are accepted, and what waiting for it costs."""

    handoff_seconds: float = 0.0  # for each round
    token_seconds: float = 0.0  # for each token that it drafts
    prefill_token_seconds: float = 0.0  # for each token of a prompt
    states_confidence: bool = True  # its drafts have confidences, so it can stop where it is in doubt
    _acceptance: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(_DRAFTER_WINDOW_TOKENS))
    _bins: list[AcceptanceRate] = field(
        default_factory=lambda: [AcceptanceRate(_DRAFTER_WINDOW_TOKENS) for _ in range(_CONFIDENCE_BINS)]
    )
    _num_timings: int = 0

    @property
    def acceptance_rate(self) -> float:
        """The probability that a draft token is accepted, whatever its confidence."""
        return self._acceptance.estimate(_PRIOR_ACCEPTANCE)

    def _bin(self, confidence: float) -> AcceptanceRate:
        return self._bins[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]

    def calibrate(self, confidence: float) -> float:
        """Return how often tokens of about this stated confidence have been accepted."""
        return self._bin(confidence).estimate(confidence)

    def observe_token(self, confidence: float | None, accepted: bool) -> None:
        self._acceptance.observe(accepted)
        self.states_confidence = confidence is not None
        if confidence is not None:
            self._bin(confidence).observe(accepted)

    def observe_cost(self, handoff_seconds: float, token_seconds: float) -> None:
        self._num_timings += 1
        weight = max(_LEARNING_RATE, 1 / (self._num_timings + 1))
        self.handoff_seconds += weight * (handoff_seconds - self.handoff_seconds)
        self.token_seconds += weight * (token_seconds - self.token_seconds)
        self.prefill_token_seconds += weight * (token_seconds / _PREFILL_SPEEDUP - self.prefill_token_seconds)

    def decay(self) -> None:
        """Forget a little, after a round in which it was not worth asking, so that in time it is tried again."""
        for rate in (self._acceptance, *self._bins):
            rate.decay(_ACCEPTANCE_DECAY)
        self.handoff_seconds *= _SECONDS_DECAY
        self.token_seconds *= _SECONDS_DECAY
        self.prefill_token_seconds *= _PREFILL_DECAY
