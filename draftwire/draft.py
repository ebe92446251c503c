"""The messages of the Draft stream as plain values. protos/draftwire/v1/drafter.proto has each field's meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from draftwire.compute import Compute
from draftwire.errors import DraftwireError
from draftwire.sampling import Sampling

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["Advance", "Close", "Command", "DrafterInfo", "Failure", "Open", "Path", "Ready", "Reply", "Taps"]


@dataclass(frozen=True)
class DrafterInfo:
    model: str
    checkpoint_namespace: str = ""
    tokenizer_fingerprint: str = ""
    max_context: int = 0
    max_depth: int = 0
    supports_external_tokens: bool = False
    supports_target_adapters: bool = False
    target_tap_layers: tuple[int, ...] = ()
    draft_vocabulary_size: int = 0
    compute: Compute = Compute()  # noqa: RUF009 (it is frozen)
    max_read_tokens: int = 0


@dataclass(frozen=True)
class Open:
    row: int
    token_ids: Sequence[int]
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    cache_salt: str = ""
    adapter: str = ""
    request_id: str = ""


@dataclass(frozen=True)
class Advance:
    row: int
    position: int
    token_ids: Sequence[int] = ()
    depth: int = 0
    min_confidence: float = 0.0
    lookahead: bool = False
    forced_token_ids: Sequence[int] = ()
    branches: int = 0


@dataclass(frozen=True, eq=False)
class Taps:
    row: int
    position: int
    states: "NDArray[np.float32] | Tensor"  # a tensor only within the target's process


@dataclass(frozen=True)
class Close:
    row: int


@dataclass(frozen=True)
class Ready:
    row: int
    cached_tokens: int


@dataclass(frozen=True)
class Path:
    row: int
    position: int
    token_ids: Sequence[int] = ()
    confidences: Sequence[float] = ()
    ahead: bool = False
    queue_seconds: float = 0.0
    compute_seconds: float = 0.0

    def remainder(self, committed: "Sequence[int] | NDArray[Any]") -> Sequence[int]:
        """Return the path's tokens beyond the committed ones, or nothing if those contradict it."""
        num_committed = len(committed) - self.position
        matches = num_committed >= 0 and list(self.token_ids[:num_committed]) == list(committed[self.position :])
        return self.token_ids[num_committed:] if matches else ()


@dataclass(frozen=True)
class Failure:
    row: int
    error: DraftwireError


Command = Open | Advance | Taps | Close
Reply = Ready | Path | Failure
