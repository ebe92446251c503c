"""Reads tensors from safetensors files, one at a time."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require


class Weights:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as stored:
                    self.files |= dict.fromkeys(stored.keys(), file)
            except (SafetensorError, OSError) as error:
                raise DraftwireError(f"cannot read {file}: {first_line(error)}", Code.DATA_LOSS) from None

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def read(self, name: str, *shape: int | None) -> Tensor:
        """A tensor as stored. None in `shape` stands for any size.

        The file is mapped anew for each tensor: one lasting map would count the whole checkpoint
        against the process a second time.
        """
        require(name in self.files, f"the checkpoint has no tensor {name}", Code.DATA_LOSS)
        with safe_open(self.files[name], "pt") as stored:
            tensor: Tensor = stored.get_tensor(name)
        fits = tensor.dim() == len(shape) and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
        require(fits, f"{name} has the shape {tuple(tensor.shape)}, but its config implies {shape}", Code.DATA_LOSS)
        floating = tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)
        require(floating, f"{name} is {tensor.dtype}; only fp32, fp16 and bf16 load", Code.UNIMPLEMENTED)
        return tensor


def digest_files(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()
