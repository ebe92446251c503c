"""The formats that weights are stored in: floats and GGUF's quantised types."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError


@dataclass(frozen=True)
class WeightFormat:
    """A storage type. A matrix row is a run of blocks, each of `block` weights in `block_bytes` bytes."""

    name: str  # as in GGUF
    block: int
    block_bytes: int
    dtype: torch.dtype = torch.uint8  # of `StoredMatrix.data`

    @property
    def quantised(self) -> bool:
        return self.block > 1


_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FORMATS = {
    kind.name: WeightFormat(kind.name, block, size, _FLOATS.get(kind.name, torch.uint8))
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()
    if block > 1 or kind.name in _FLOATS
}
_FP16_STEPS = {  # where the fp16 steps and minimums lie in a block, in bytes
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix as its file holds it. `data` is [rows, columns] of floats, or [rows, bytes] of quantised blocks."""

    format: WeightFormat
    data: Tensor

    @classmethod
    def of(cls, floats: Tensor) -> "StoredMatrix":
        return cls(next(FORMATS[name] for name, dtype in _FLOATS.items() if dtype is floats.dtype), floats)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return self.data.shape[1] * self.data.itemsize // self.format.block_bytes * self.format.block

    def __getitem__(self, rows: slice | Sequence[int] | Tensor) -> "StoredMatrix":
        return StoredMatrix(self.format, self.data[rows if isinstance(rows, slice | Tensor) else list(rows)])

    def is_finite(self) -> bool:
        """Whether no weight is infinite or NaN. Of the common quantised types it reads only the steps."""
        if not len(self):
            return True
        if self.format.name == "MXFP4":
            return bool(self.data.numpy().reshape(-1, 17)[:, 0].max() < 255)
        if self.format.name in _FP16_STEPS:
            words = self.data.numpy().reshape(-1, self.format.block_bytes).view("<u2")
            return all((words[:, at // 2] & 0x7C00).max() < 0x7C00 for at in _FP16_STEPS[self.format.name])
        if self.format.quantised:
            return True  # their steps lie in many places, and the packer refuses values that it cannot keep
        return all(bound.isfinite() for bound in self.data.aminmax())

    def floats(self) -> Tensor:
        """Return the values: at the dtype that they are stored in, or fp32 if they are quantised."""
        if not self.format.quantised:
            return self.data
        if not len(self):
            return torch.empty(0, self.columns)
        try:
            return torch.from_numpy(gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.format.name]))
        except NotImplementedError:
            raise DraftwireError(f"weights of the type {self.format.name} do not load", Code.UNIMPLEMENTED) from None


class StoredExperts(NamedTuple):
    """A layer's experts, each as the parts of its two matrices."""

    gate_up: Sequence[Sequence[StoredMatrix]]
    down: Sequence[Sequence[StoredMatrix]]
    gate_up_bias: Tensor | None = None  # [experts, outputs], as is the next
    down_bias: Tensor | None = None
