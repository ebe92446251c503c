"""Reads tensors from safetensors files, one at a time."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.weights.formats import Stored


class Weights:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files: dict[str, Path] = {}
        self.add(files)

    def add(self, files: Sequence[Path], only: str | None = None) -> None:
        for file in files:
            try:
                with safe_open(file, "pt") as stored:
                    self.files |= {name: file for name in list(stored.keys()) if only in (None, name)}
            except (SafetensorError, OSError) as error:
                raise DraftwireError(f"cannot read {file}: {first_line(error)}", Code.DATA_LOSS) from None

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def _open(self, name: str) -> Any:
        """The file is mapped anew each time: one lasting map would count the checkpoint against the process twice."""
        require(name in self.files, f"the checkpoint has no tensor {name}", Code.DATA_LOSS)
        return safe_open(self.files[name], "pt")

    def metadata(self, name: str) -> dict[str, str]:
        """Of the file that holds this tensor."""
        with self._open(name) as stored:
            return stored.metadata() or {}

    def read_any(self, name: str) -> Tensor:
        with self._open(name) as stored:
            tensor: Tensor = stored.get_tensor(name)
        return tensor

    def read(self, name: str, *shape: int | None) -> Tensor:
        """A weight as stored. None in `shape` stands for any size."""
        tensor = self.read_any(name)
        fits = tensor.dim() == len(shape) and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        require(fits, f"{name} has the shape {tuple(tensor.shape)}, but its config implies {shape}", Code.DATA_LOSS)
        floating = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        require(floating, f"{name} is {tensor.dtype}; only fp32, fp16 and bf16 load", Code.UNIMPLEMENTED)
        return tensor

    def matrix(self, name: str, rows: int | None, columns: int | None) -> Stored:
        return Stored.of(self.read(name, rows, columns))


class DigestedWeights(Weights):
    """Keeps a digest of the tensors that have been read, for a model that is a small part of its files."""

    def __init__(self, files: Sequence[Path]) -> None:
        super().__init__(files)
        self.digest = hashlib.sha256()

    def read_any(self, name: str) -> Tensor:
        tensor = super().read_any(name)
        self.digest.update(name.encode())
        self.digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
        return tensor


def digest_files(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
