"""The formats that weights are stored in. A stored weight is a format, a shape and its bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import gguf
import torch
from torch import Tensor

from draftwire.errors import Code, DraftwireError


@dataclass(frozen=True)
class Format:
    """A row is a run of blocks, each of so many weights in so many bytes."""

    name: str  # GGUF's
    block: int
    block_bytes: int
    dtype: torch.dtype = torch.uint8  # of `Stored.data`

    @property
    def quantised(self) -> bool:
        return self.block > 1


_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
FORMATS = {
    kind.name: Format(kind.name, block, size, _FLOATS.get(kind.name, torch.uint8))
    for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()
    if block > 1 or kind.name in _FLOATS
}


@dataclass(frozen=True)
class Stored:
    """A matrix as its file holds it. `data` is [rows, columns] of floats, or [rows, bytes] of quantised blocks."""

    format: Format
    data: Tensor

    @classmethod
    def of(cls, floats: Tensor) -> "Stored":
        return cls(next(FORMATS[name] for name, dtype in _FLOATS.items() if dtype is floats.dtype), floats)

    def __len__(self) -> int:
        return len(self.data)

    @property
    def columns(self) -> int:
        return self.data.shape[1] * self.data.itemsize // self.format.block_bytes * self.format.block

    def __getitem__(self, rows: slice | Sequence[int] | Tensor) -> "Stored":
        return Stored(self.format, self.data[rows if isinstance(rows, slice | Tensor) else list(rows)])

    def floats(self) -> Tensor:
        """The values: at the dtype that they are stored in, or fp32 if they are quantised."""
        if not self.format.quantised:
            return self.data
        if not len(self):
            return torch.empty(0, self.columns)
        try:
            return torch.from_numpy(gguf.dequantize(self.data.numpy(), gguf.GGMLQuantizationType[self.format.name]))
        except NotImplementedError:
            raise DraftwireError(f"weights of the type {self.format.name} do not load", Code.UNIMPLEMENTED) from None
