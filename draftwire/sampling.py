"""Sampling parameters. docs/protocol.md defines the noise."""

import math
import secrets
from dataclasses import dataclass

from draftwire.errors import require


@dataclass(frozen=True, slots=True)
class Sampling:
    """The token at position n is the argmax of the truncated logits plus noise keyed by (seed, n, id)."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0

    def check(self) -> None:
        require(math.isfinite(self.temperature), "temperature must be a finite number", field="temperature")
        require(0 <= self.temperature <= 1e6, "temperature must be between 0 and 1000000", field="temperature")
        require(0 <= self.top_k < 2**32, "top_k must be between 0 and 2^32 - 1", field="top_k")
        require(0 < self.top_p <= 1, "top_p must be above 0 and at most 1", field="top_p")
        require(0 <= self.min_p <= 1, "min_p must be between 0 and 1", field="min_p")
        require(0 <= self.seed < 2**64, "seed must be between 0 and 2^64 - 1", field="seed")


def new_seed() -> int:
    return secrets.randbits(48)  # small enough to survive JSON readers that use doubles
