"""Reads a checkpoint's tensors one at a time, by their Hugging Face names, whatever files hold them."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.weights.containers import StoredTensor, TensorFile, open_tensor_file
from draftwire.runtime.weights.formats import StoredMatrix


class WeightFiles:
    """The tensors of some files, by name. It records which were read. In an expected shape, None is any size."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._file_of: dict[str, TensorFile] = {}
        self._read: set[str] = set()
        self.add(files)

    def add(self, files: Sequence[Path], only: str | None = None) -> None:
        for file in map(open_tensor_file, files):
            self._file_of |= {name: file for name in file.names if only in (None, name)}

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    @property
    def names(self) -> Collection[str]:
        return self._file_of.keys()

    @property
    def files(self) -> dict[str, Path]:
        return {name: file.path for name, file in self._file_of.items()}

    def unread(self) -> list[str]:
        return sorted(self._file_of.keys() - self._read)

    def _file(self, name: str) -> TensorFile:
        require(name in self, f"the checkpoint has no tensor {name}", Code.DATA_LOSS)
        return self._file_of[name]

    def _load(self, name: str) -> StoredTensor:
        self._read.add(name)
        return self._file(name).load(name)

    def _load_checked(self, name: str, *shape: int | None) -> StoredTensor:
        tensor = self._load(name)
        fits = len(tensor.shape) == len(shape) and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        require(fits, f"{name} has the shape {tensor.shape}, but its config implies {shape}", Code.DATA_LOSS)
        is_supported = tensor.quant_format or tensor.data.dtype in (torch.float32, torch.float16, torch.bfloat16)
        require(is_supported, f"{name} is {tensor.data.dtype}; only fp32, fp16 and bf16 load", Code.UNIMPLEMENTED)
        require_finite(name, _as_matrix(tensor, tensor.data.view(-1, tensor.data.shape[-1])))
        return tensor

    def metadata(self, name: str) -> dict[str, str]:
        """Return the metadata of the file that holds this tensor."""
        return self._file(name).metadata()

    def read_unchecked(self, name: str) -> Tensor:
        return self._load(name).values()

    def read(self, name: str, *shape: int | None) -> Tensor:
        """Return a weight's values: at the dtype that they are stored in, or fp32 if they are quantised."""
        return self._load_checked(name, *shape).values()

    def matrix(self, name: str, rows: int | None, columns: int | None) -> StoredMatrix:
        tensor = self._load_checked(name, rows, columns)
        return _as_matrix(tensor, tensor.data)

    def stack(self, name: str, count: int, rows: int, columns: int, transposed: bool = False) -> list[StoredMatrix]:
        """Return the matrices of one tensor. As in transformers, its shape can show that they are `transposed`."""
        stored = self._load(name)
        transposed |= rows != columns and stored.shape == (count, columns, rows) and not stored.quant_format
        tensor = self._load_checked(name, count, *((columns, rows) if transposed else (rows, columns)))
        return [_as_matrix(tensor, matrix.T if transposed else matrix) for matrix in tensor.data]


def require_finite(name: str, matrix: StoredMatrix) -> None:
    require(matrix.is_finite(), f"the tensor {name} holds a weight that is infinite or not a number", Code.DATA_LOSS)


def _as_matrix(tensor: StoredTensor, data: Tensor) -> StoredMatrix:
    return StoredMatrix(tensor.quant_format, data) if tensor.quant_format else StoredMatrix.of(data)
