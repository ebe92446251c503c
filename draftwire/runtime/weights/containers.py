"""Readers of safetensors, torch and GGUF files. Each gives tensors with Hugging Face's names and values.

Each tensor has a memory map of its own, which is closed with it. One lasting map of the file would count the checkpoint
against the process a second time.
"""

import mmap
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.weights.formats import FORMATS, StoredMatrix, WeightFormat
from draftwire.sources.gguf.header import TensorInfo, is_gguf
from draftwire.sources.gguf_model import Conversion, open_gguf


class StoredTensor(NamedTuple):
    data: Tensor
    quant_format: WeightFormat | None = None  # if it is quantised; the last dimension of `data` is then bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self._as_matrix().columns) if self.quant_format else tuple(self.data.shape)

    def _as_matrix(self) -> StoredMatrix:
        assert self.quant_format
        return StoredMatrix(self.quant_format, self.data.view(-1, self.data.shape[-1]))

    def values(self) -> Tensor:
        return self._as_matrix().floats().view(self.shape) if self.quant_format else self.data


class TensorFile(ABC):
    path: Path
    names: Collection[str]

    @abstractmethod
    def load(self, name: str) -> StoredTensor: ...

    def metadata(self) -> dict[str, str]:
        return {}


class SafetensorsFile(TensorFile):
    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as stored:
                self.path, self.names, self._metadata = path, list(stored.keys()), stored.metadata()
        except (SafetensorError, OSError) as error:
            raise DraftwireError(f"cannot read {path}: {first_line(error)}", Code.DATA_LOSS) from None

    def load(self, name: str) -> StoredTensor:
        with safe_open(self.path, "pt") as stored:
            return StoredTensor(stored.get_tensor(name))

    def metadata(self) -> dict[str, str]:
        return self._metadata or {}


class TorchFile(TensorFile):
    """A file that torch.save wrote. `weights_only` runs none of the code that a pickle can hold."""

    def __init__(self, path: Path) -> None:
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception:  # torch raises whatever its unpickler does, and advises turning the check off
            stored = None
        only_tensors = isinstance(stored, dict) and all(
            type(name) is str and torch.is_tensor(stored[name]) for name in stored
        )
        require(only_tensors, f"{path} is damaged or holds more than named tensors", Code.DATA_LOSS)
        self.path, self.names, self._tensors = path, stored.keys(), stored

    def load(self, name: str) -> StoredTensor:
        return StoredTensor(self._tensors[name].detach().contiguous())


class GgufFile(TensorFile):
    """A GGUF file and the other parts of its model. Loading a tensor undoes the converter's changes to it."""

    def __init__(self, path: Path) -> None:
        self.path, self._tensors = path, open_gguf(path).tensors
        self.names = self._tensors.keys()

    def load(self, name: str) -> StoredTensor:
        tensor = self._tensors[name]
        if tensor.conversion is Conversion.PLUS_INDEX:
            info = tensor.info
            require(info.format.name == "I64", f"{name} is {info.format.name}, not I64", Code.DATA_LOSS)
            ids = torch.from_numpy(np.fromfile(info.path, np.int64, info.nbytes // 8, offset=info.offset))
            return StoredTensor(ids - torch.arange(len(ids)))
        stored = _map_tensor(name, tensor.info)
        match tensor.conversion:
            case Conversion.INTERLEAVED_ROPE:
                order = torch.arange(len(stored.data)).view(-1, tensor.head_dim // 2, 2).transpose(1, 2).flatten()
                return stored._replace(data=stored.data.index_select(0, order))
            case Conversion.PLUS_ONE:  # adding 1 again in fp32 gives the stored value, bit for bit
                return StoredTensor(stored.values().float() - 1)
            case Conversion.NEGATED_EXP:
                return StoredTensor(stored.values().double().neg().log().clamp(min=-1e3).float())  # log(0) is -inf
        return stored


def _map_tensor(name: str, info: TensorInfo) -> StoredTensor:
    if (format := FORMATS.get(info.format.name)) is None:
        raise DraftwireError(f"{name} is {info.format.name}, which is no type for weights", Code.UNIMPLEMENTED)
    padding = info.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with info.path.open("rb") as file:  # copy on write, since torch has no read-only tensors
            mapping = mmap.mmap(
                file.fileno(), padding + info.nbytes, access=mmap.ACCESS_COPY, offset=info.offset - padding
            )
    except (OSError, ValueError) as error:
        raise DraftwireError(f"cannot read {info.path}: {first_line(error)}", Code.DATA_LOSS) from None
    data = torch.frombuffer(mapping, dtype=format.dtype, offset=padding).view(*info.shape[:-1], -1)
    return StoredTensor(data, format if format.quantised else None)


def open_tensor_file(path: Path) -> TensorFile:
    if is_gguf(path):
        return GgufFile(path)
    return TorchFile(path) if path.suffix == ".bin" else SafetensorsFile(path)
