"""Reads a checkpoint's tensors one at a time, by their Hugging Face names, whatever files hold them."""

from collections.abc import Collection, Sequence
from pathlib import Path

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.weights.containers import Container, Raw, open_container
from draftwire.runtime.weights.formats import Stored


class Weights:
    """None in a shape stands for any size."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._containers: dict[str, Container] = {}
        self._read: set[str] = set()
        self.add(files)

    def add(self, files: Sequence[Path], only: str | None = None) -> None:
        for container in map(open_container, files):
            self._containers |= {name: container for name in container.names if only in (None, name)}

    def __contains__(self, name: str) -> bool:
        return name in self._containers

    @property
    def names(self) -> Collection[str]:
        return self._containers.keys()

    @property
    def files(self) -> dict[str, Path]:
        return {name: container.path for name, container in self._containers.items()}

    def unread(self) -> list[str]:
        return sorted(self._containers.keys() - self._read)

    def _container(self, name: str) -> Container:
        require(name in self, f"the checkpoint has no tensor {name}", Code.DATA_LOSS)
        return self._containers[name]

    def _load(self, name: str) -> Raw:
        self._read.add(name)
        return self._container(name).load(name)

    def _weight(self, name: str, *shape: int | None) -> Raw:
        raw = self._load(name)
        fits = len(raw.shape) == len(shape) and all(n in (None, m) for n, m in zip(shape, raw.shape, strict=True))
        require(fits, f"{name} has the shape {raw.shape}, but its config implies {shape}", Code.DATA_LOSS)
        known = raw.blocks or raw.data.dtype in (torch.float32, torch.float16, torch.bfloat16)
        require(known, f"{name} is {raw.data.dtype}; only fp32, fp16 and bf16 load", Code.UNIMPLEMENTED)
        return raw

    def metadata(self, name: str) -> dict[str, str]:
        """Of the file that holds this tensor."""
        return self._container(name).metadata()

    def read_any(self, name: str) -> Tensor:
        return self._load(name).values()

    def read(self, name: str, *shape: int | None) -> Tensor:
        """A weight's values: at the dtype that they are stored in, or fp32 if they are quantised."""
        return self._weight(name, *shape).values()

    def matrix(self, name: str, rows: int | None, columns: int | None) -> Stored:
        raw = self._weight(name, rows, columns)
        return _stored(raw, raw.data)

    def experts(self, module: str, projection: str, count: int, rows: int, columns: int) -> list[Stored]:
        """Each expert's gate_proj, up_proj or down_proj, whether they are stored apart or stacked."""
        if f"{module}.{projection}" in self:
            raw, first = self._weight(f"{module}.{projection}", count, rows, columns), 0
        elif f"{module}.gate_up_proj" in self and projection != "down_proj":
            raw = self._weight(f"{module}.gate_up_proj", count, 2 * rows, columns)
            first = rows if projection == "up_proj" else 0
        else:
            return [self.matrix(f"{module}.{expert}.{projection}.weight", rows, columns) for expert in range(count)]
        return [_stored(raw, expert[first : first + rows]) for expert in raw.data]


def _stored(raw: Raw, matrix: Tensor) -> Stored:
    return Stored(raw.blocks, matrix) if raw.blocks else Stored.of(matrix)
