"""What a pass of the target costs, learned from the passes themselves."""

import math
from dataclasses import dataclass

_LEARNING_RATE = 0.1
_SHARPNESS = 4


@dataclass
class PassCost:
    """A pass takes as long as reading the weights or as its arithmetic, with a rounded knee between."""

    floor: float
    per_position: float

    def seconds(self, positions: int) -> float:
        return math.pow(self.floor**_SHARPNESS + (self.per_position * positions) ** _SHARPNESS, 1 / _SHARPNESS)

    def observe(self, positions: int, seconds: float) -> None:
        """Each term takes the part of the error that it is responsible for. One outlier moves little."""
        expected = self.seconds(positions)
        error = _LEARNING_RATE * max(-0.5, min(0.5, math.log(seconds / expected)))
        share = (self.floor / expected) ** _SHARPNESS
        self.floor *= math.exp(error * share)
        self.per_position *= math.exp(error * (1 - share))
