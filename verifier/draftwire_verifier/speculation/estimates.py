"""What the planner goes by, learned from the rounds themselves. No clocks."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

_LEARNING_RATE = 0.1  # of a time: it follows a machine's drift within a few dozen rounds
_LARGEST_ERROR = 0.5  # as a logarithm, so that one outlier moves little
_SHARPNESS = 4  # of the knee between a pass that memory limits and one that arithmetic limits
_CACHE_READ = 3  # fetching a row's keys and values costs about as much as attending to them from this many positions

_PRIOR_WEIGHT = 4  # observations that a prior counts for
_PRIOR_ACCEPTANCE = 0.65  # a little under a small sibling model's, so a new drafter is tried but not trusted
_DRAFTER_MEMORY = 200  # tokens, which span several requests
_CONFIDENCE_BINS = 10
_READ_ADVANTAGE = 4  # a model reads about this many tokens of a prompt in the time that it drafts one
# What is left after a round in which a drafter was not worth asking. A trial of its speed costs one round, and one
# of its prefill a whole prompt, so that doubt grows slowest.
_KEPT_EVIDENCE, _KEPT_SECONDS, _KEPT_READ_SECONDS = 0.997, 0.99, 0.999


def attended(context: float, positions: int) -> float:
    """The attention of one row in a pass, in pairs of a position and a cached token."""
    return (context + positions / 2) * (positions + _CACHE_READ)


@dataclass
class PassCost:
    """A pass takes as long as reading the weights or as its arithmetic, whichever is longer, and then attends."""

    floor: float  # the seconds to read the weights that one position needs
    per_position: float
    per_pair: float = 0.0
    further_experts: Callable[[int], float] = lambda positions: 0.0  # in units of the weights of one position
    per_expert_unit: float = 0.0

    def _terms(self, positions: int) -> tuple[float, float, float]:
        """The seconds of further experts, of all the reading, and of the knee."""
        reading = self.floor + self.per_expert_unit * self.further_experts(positions)
        knee = math.pow(reading**_SHARPNESS + (self.per_position * positions) ** _SHARPNESS, 1 / _SHARPNESS)
        return reading - self.floor, reading, knee

    def seconds(self, positions: int, pairs: float = 0.0) -> float:
        return self._terms(positions)[2] + self.per_pair * pairs

    def observe(self, positions: int, pairs: float, seconds: float) -> None:
        """Each term takes the part of the error that it is responsible for."""
        experts, reading, knee = self._terms(positions)
        expected = knee + self.per_pair * pairs
        error = _LEARNING_RATE * max(-_LARGEST_ERROR, min(math.log(seconds / expected), _LARGEST_ERROR)) / expected
        memory = knee * (reading / knee) ** _SHARPNESS
        self.floor *= math.exp(error * memory * (1 - experts / reading))
        self.per_expert_unit *= math.exp(error * memory * experts / reading)
        self.per_position *= math.exp(error * (knee - memory))
        self.per_pair *= math.exp(error * (expected - knee))


@dataclass
class Rate:
    """A success rate that leans on a prior while it has little evidence, and forgets old evidence."""

    memory: float
    hits: float = 0.0
    tries: float = 0.0

    def estimate(self, prior: float) -> float:
        return (self.hits + prior * _PRIOR_WEIGHT) / (self.tries + _PRIOR_WEIGHT)

    def fade(self, factor: float) -> None:
        self.hits *= factor
        self.tries *= factor

    def observe(self, hit: bool) -> None:
        self.fade(1 - 1 / self.memory)
        self.hits += hit
        self.tries += 1


@dataclass
class DrafterEstimate:
    """How often a drafter is right, and what waiting for it costs."""

    handoff_seconds: float = 0.0  # for each round
    token_seconds: float = 0.0  # for each token that it drafts
    read_seconds: float = 0.0  # for each token of a prompt
    confident: bool = True  # its drafts state confidences, so it can stop where it is in doubt
    _acceptance: Rate = field(default_factory=lambda: Rate(_DRAFTER_MEMORY))
    _bins: list[Rate] = field(default_factory=lambda: [Rate(_DRAFTER_MEMORY) for _ in range(_CONFIDENCE_BINS)])
    _timed: int = 0

    @property
    def chance(self) -> float:
        """That a draft token is right, knowing nothing else."""
        return self._acceptance.estimate(_PRIOR_ACCEPTANCE)

    def _bin(self, confidence: float) -> Rate:
        return self._bins[min(int(confidence * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1)]

    def calibrated(self, confidence: float) -> float:
        """How often tokens of about this stated confidence have been right."""
        return self._bin(confidence).estimate(confidence)

    def observe_token(self, confidence: float | None, accepted: bool) -> None:
        self._acceptance.observe(accepted)
        self.confident = confidence is not None
        if confidence is not None:
            self._bin(confidence).observe(accepted)

    def observe_cost(self, handoff_seconds: float, token_seconds: float) -> None:
        self._timed += 1
        weight = max(_LEARNING_RATE, 1 / (self._timed + 1))
        self.handoff_seconds += weight * (handoff_seconds - self.handoff_seconds)
        self.token_seconds += weight * (token_seconds - self.token_seconds)
        self.read_seconds += weight * (token_seconds / _READ_ADVANTAGE - self.read_seconds)

    def relax(self) -> None:
        """For each round in which it was not worth asking: doubt grows until it is tried again."""
        for rate in (self._acceptance, *self._bins):
            rate.fade(_KEPT_EVIDENCE)
        self.handoff_seconds *= _KEPT_SECONDS
        self.token_seconds *= _KEPT_SECONDS
        self.read_seconds *= _KEPT_READ_SECONDS
