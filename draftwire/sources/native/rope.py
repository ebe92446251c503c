"""Rotary frequencies, from the settings in any spelling that transformers reads."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftwire.errors import Code, require

_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


class Rope:
    def __init__(self, parameters: Mapping[str, Any], longest: int) -> None:
        self._given = given = {key: value for key, value in parameters.items() if value is not None}
        self._kind = given.get("rope_type", given.get("type", "default"))
        require(self._kind in _KINDS, f"the native decoder lacks the rope type {self._kind!r}", Code.UNIMPLEMENTED)
        self._theta = float(given["rope_theta"])
        self._original = given.get("original_max_position_embeddings", longest)
        self.amplitude = 1.0
        if self._kind == "yarn":
            factor = given.setdefault("factor", longest / self._original)
            both = given.get("mscale") and given.get("mscale_all_dim")
            above, below = (given["mscale"], given["mscale_all_dim"]) if both else (1, 0)
            growth = 0.1 * math.log(max(factor, 1))
            self.amplitude = float(given.get("attention_factor", (1 + above * growth) / (1 + below * growth)))

    @property
    def stretched_context(self) -> int:
        """What YaRN makes of the context that the model was trained on."""
        return int(self._original * self._given["factor"]) if self._kind == "yarn" else 0

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        """Radians per position, in fp32."""
        given, share = self._given, self._given.get("partial_rotary_factor", 1)
        require(0 < share <= 1, "config.json: partial_rotary_factor must be above 0 and at most 1")
        width = head_dim if self._kind == "proportional" else int(head_dim * share)
        exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
        with np.errstate(all="ignore"):
            base = self._stretch(1 / (self._theta ** exponents.astype(np.float64)).astype(np.float32), width)
            base = base / np.float32(given.get("rope_divisors", 1))  # how GGUF stores any scaling
        if self._kind == "proportional":
            base[int(share * head_dim // 2) :] = 0
        require(len(base) and np.isfinite(base).all(), "config.json: the rope's settings give no usable frequencies")
        return tuple(base.astype(np.float32).tolist())

    def _stretch(self, base: NDArray[Any], width: int) -> NDArray[Any]:
        """Slow waves are stretched by the factor. Some kinds keep the fast ones, and blend those between."""
        given = self._given
        if self._kind == "default":
            return base
        factor = given.get("factor", 1) if self._kind == "proportional" else given["factor"]
        kept: Any = 0
        if self._kind == "llama3":
            low, high = given["low_freq_factor"], given["high_freq_factor"]
            kept = np.clip((self._original * base / (2 * math.pi) - low) / (high - low), 0, 1)
        elif self._kind == "yarn":
            # The pairs whose waves turn so many times within the original context.
            turns = given.get("beta_fast") or 32, given.get("beta_slow") or 1
            first, last = (width / 2 * math.log(self._original / (2 * math.pi * n), self._theta) for n in turns)
            if given.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, width - 1)
            kept = 1 - np.clip((np.arange(len(base), dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
        stretched: NDArray[Any] = (1 - kept) * base / factor + kept * base
        return stretched


def rope_of(settings: Mapping[str, Any]) -> Rope:
    """For a family with one rope. `rope_scaling` is the older name of `rope_parameters`, and replaces it."""
    parameters = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    by_type = any(isinstance(value, dict) for value in parameters.values())
    require(not by_type, "the native decoder lacks a rope for each layer type in this family", Code.UNIMPLEMENTED)
    below = {
        "rope_theta": settings.get("rope_theta", 1e4),
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
    }
    above = {key: settings[key] for key in ["original_max_position_embeddings"] if key in settings}
    return Rope(below | parameters | above, settings["max_position_embeddings"])
