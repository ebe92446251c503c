"""The messages of the Verify stream as plain values. protos/draftwire/v1/verifier.proto has each field's meaning."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from draftwire.errors import DraftwireError
from draftwire.sampling import Sampling

__all__ = ["Close", "Command", "Commit", "Open", "Readback", "Reply", "Step"]


class Readback(Enum):
    """The values are those of the protobuf enum."""

    ARGMAX = 1
    ARGMAX_MASKED = 2
    HOST_LOGITS = 3


@dataclass(frozen=True)
class _Command:
    row: int
    tag: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Open(_Command):
    token_ids: Sequence[int] = ()
    sampling: Sampling = Sampling()  # noqa: RUF009 (it is frozen)
    cache_salt: str = ""
    adapter: str = ""


@dataclass(frozen=True)
class Step(_Command):
    token_ids: Sequence[int] = ()
    readback: Readback = Readback.ARGMAX
    banned_token_ids: Sequence[int] = ()
    fed: bool = False


@dataclass(frozen=True)
class Commit(_Command):
    count: int


@dataclass(frozen=True)
class Close(_Command):
    pass


Command = Open | Step | Commit | Close


@dataclass(frozen=True)
class Reply:
    row: int
    tag: int
    position: int = 0
    token_ids: Sequence[int] = ()
    logits: NDArray[np.float32] | None = None
    error: DraftwireError | None = None
