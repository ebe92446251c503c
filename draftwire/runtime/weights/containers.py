"""The kinds of file that hold tensors. Each gives them by their Hugging Face names, with Hugging Face's values.

A tensor is a view of a mapping of its own, which goes when it does. One lasting map of the file would count the
checkpoint against the process a second time.
"""

import mmap
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.weights.formats import FORMATS, Format, Stored
from draftwire.sources.gguf.checkpoint import Change, open_gguf
from draftwire.sources.gguf.header import Extent, is_gguf


class Raw(NamedTuple):
    data: Tensor
    blocks: Format | None = None  # if it is quantised; the last dimension of `data` is then bytes

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self._rows().columns) if self.blocks else tuple(self.data.shape)

    def _rows(self) -> Stored:
        assert self.blocks
        return Stored(self.blocks, self.data.view(-1, self.data.shape[-1]))

    def values(self) -> Tensor:
        return self._rows().floats().view(self.shape) if self.blocks else self.data


class Container(ABC):
    path: Path
    names: Collection[str]

    @abstractmethod
    def load(self, name: str) -> Raw: ...

    def metadata(self) -> dict[str, str]:
        return {}


class Safetensors(Container):
    def __init__(self, path: Path) -> None:
        try:
            with safe_open(path, "pt") as stored:
                self.path, self.names, self._metadata = path, list(stored.keys()), stored.metadata()
        except (SafetensorError, OSError) as error:
            raise DraftwireError(f"cannot read {path}: {first_line(error)}", Code.DATA_LOSS) from None

    def load(self, name: str) -> Raw:
        with safe_open(self.path, "pt") as stored:
            return Raw(stored.get_tensor(name))

    def metadata(self) -> dict[str, str]:
        return self._metadata or {}


class Pickled(Container):
    """What torch.save wrote. `weights_only` runs none of the code that a pickle can hold."""

    def __init__(self, path: Path) -> None:
        try:
            stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except Exception:  # torch raises whatever its unpickler does, and advises turning the check off
            stored = None
        plain = isinstance(stored, dict) and all(type(name) is str and torch.is_tensor(stored[name]) for name in stored)
        require(plain, f"{path} is damaged or holds more than named tensors", Code.DATA_LOSS)
        self.path, self.names, self._tensors = path, stored.keys(), stored

    def load(self, name: str) -> Raw:
        return Raw(self._tensors[name].detach().contiguous())


class Gguf(Container):
    """All the parts of the model that the file belongs to."""

    def __init__(self, path: Path) -> None:
        self.path, self._tensors = path, open_gguf(path).tensors
        self.names = self._tensors.keys()

    def load(self, name: str) -> Raw:
        tensor = self._tensors[name]
        raw = _mapped(name, tensor.extent)
        match tensor.change:
            case Change.PAIRED_ROTARY:
                order = torch.arange(len(raw.data)).view(-1, tensor.head_dim // 2, 2).transpose(1, 2).flatten()
                return raw._replace(data=raw.data.index_select(0, order))
            case Change.PLUS_ONE:  # adding 1 again in fp32 gives the stored value, bit for bit
                return Raw(raw.values().float() - 1)
            case Change.NEGATED_EXP:
                return Raw(raw.values().double().neg().log().float())
        return raw


def _mapped(name: str, extent: Extent) -> Raw:
    if (format := FORMATS.get(extent.format.name)) is None:
        raise DraftwireError(f"{name} is {extent.format.name}, which is no type for weights", Code.UNIMPLEMENTED)
    lead = extent.offset % mmap.ALLOCATIONGRANULARITY
    try:
        with extent.path.open("rb") as file:  # copy on write, since torch has no read-only tensors
            mapping = mmap.mmap(
                file.fileno(), lead + extent.nbytes, access=mmap.ACCESS_COPY, offset=extent.offset - lead
            )
    except (OSError, ValueError) as error:
        raise DraftwireError(f"cannot read {extent.path}: {first_line(error)}", Code.DATA_LOSS) from None
    data = torch.frombuffer(mapping, dtype=format.dtype, offset=lead).view(*extent.shape[:-1], -1)
    return Raw(data, format if format.quantised else None)


def open_container(path: Path) -> Container:
    return Gguf(path) if is_gguf(path) else Pickled(path) if path.suffix == ".bin" else Safetensors(path)
