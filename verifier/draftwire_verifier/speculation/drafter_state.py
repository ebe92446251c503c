"""What the verifier has learned about one connected drafter."""

import math
from dataclasses import dataclass, field

from draftwire.draft import Command
from draftwire.link import Session
from draftwire_verifier.metrics import DrafterSeries
from draftwire_verifier.speculation.policy import Rate

_PRIOR_ACCEPTANCE = 0.65
_BINS = 10
_READ_ADVANTAGE = 4  # a model reads about this many tokens of a prompt in the time that it drafts one
FIXED_BRANCHES = 12
_BRANCHES = (4, 24)
_MISSES_ALLOWED = 2
_PROBE_SPACING = 50  # a drafter that keeps missing is waited for during at most 1/50 of the time


@dataclass(eq=False)
class DrafterState:
    session: Session
    competes: bool  # for the target's own cores or GPU
    series: DrafterSeries
    outbox: list[Command] = field(default_factory=list)
    state_bytes: int = 0  # of tapped states in the outbox
    acceptance: Rate = field(default_factory=lambda: Rate(memory=200))
    handoff_seconds: float = 0.0  # what waiting for a draft costs: this much, and so much for each token
    token_seconds: float = 0.0
    read_seconds: float = 0.0  # for each token of a prompt
    last_id: int = 0  # of the newest row that was opened on it
    transit_seconds: float = 0.0
    branches: float = FIXED_BRANCHES  # for all its rows together
    _by_confidence: list[Rate] = field(default_factory=lambda: [Rate(memory=200) for _ in range(_BINS)])
    _timed: int = 0
    _misses: int = 0
    _probe_at: float = -math.inf

    @property
    def chance(self) -> float:
        """That a draft token is right, knowing nothing else."""
        return self.acceptance.estimate(_PRIOR_ACCEPTANCE)

    def _bin(self, confidence: float) -> Rate:
        return self._by_confidence[min(int(confidence * _BINS), _BINS - 1)]

    def calibrated(self, confidence: float) -> float:
        """How often tokens of about this stated confidence have been right."""
        return self._bin(confidence).estimate(confidence)

    def observe_token(self, confidence: float | None, accepted: bool) -> None:
        self.acceptance.observe(accepted)
        if confidence is not None:
            self._bin(confidence).observe(accepted)

    def observe_cost(self, handoff_seconds: float, token_seconds: float) -> None:
        self._timed += 1
        weight = max(0.1, 1 / (self._timed + 1))
        self.handoff_seconds += weight * (handoff_seconds - self.handoff_seconds)
        self.token_seconds += weight * (token_seconds - self.token_seconds)
        self.read_seconds += weight * (token_seconds / _READ_ADVANTAGE - self.read_seconds)

    def observe_branches(self, seconds: float, pass_seconds: float) -> None:
        """Branches should be back when the pass that they prepare for ends. Half a pass is always allowed."""
        allowed = max(pass_seconds - self.transit_seconds, pass_seconds / 2)
        if seconds > 0:
            self.branches = max(
                _BRANCHES[0], min(self.branches * (1.1 if seconds < 0.9 * allowed else 0.9), _BRANCHES[1])
            )

    def relax(self) -> None:
        """For each round in which it was not worth asking: doubt grows until it is tried again."""
        for rate in (self.acceptance, *self._by_confidence):
            rate.fade(0.997)
        self.handoff_seconds *= 0.99
        self.token_seconds *= 0.99
        self.read_seconds *= 0.999

    def worth_waiting_for(self, since: float) -> bool:
        return self._misses < _MISSES_ALLOWED or since >= self._probe_at

    def missed(self, now: float, waited: float) -> None:
        self._misses += 1
        self._probe_at = now + _PROBE_SPACING * waited

    def was_prompt(self) -> None:
        self._misses = 0
