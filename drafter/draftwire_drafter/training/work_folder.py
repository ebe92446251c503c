"""Stores an unfinished training's progress, so that the same command can resume it."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.textfile import read_json

_NAME = "unfinished-training"


class WorkFolder:
    def __init__(self, output: Path, settings: Mapping[str, object]) -> None:
        self._folder = output / _NAME
        record = self._folder / "settings.json"
        self.resumed = record.is_file()
        if self.resumed:
            before = read_json(record)
            changed = ", ".join(name for name, value in settings.items() if before.get(name) != value)
            message = f"{output} holds an unfinished training that differs in {changed}; repeat it or use a new folder"
            require(not changed, message, Code.FAILED_PRECONDITION)
            return
        empty = not output.exists() or (output.is_dir() and not set(os.listdir(output)) - {_NAME})
        require(empty, f"{output} exists and is not an empty folder", Code.ALREADY_EXISTS)
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "partial").write_text(json.dumps(settings))
        (self._folder / "partial").replace(record)

    def load(self, name: str) -> dict[str, Tensor] | None:
        """Return saved tensors, or None if the file is missing or damaged, in which case the work is done again."""
        try:
            return load_file(self._folder / f"{name}.safetensors")
        except (OSError, SafetensorError):
            return None

    def save(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        save_file(
            {key: tensor.detach().contiguous().cpu() for key, tensor in tensors.items()}, self._folder / "partial"
        )
        (self._folder / "partial").replace(self._folder / f"{name}.safetensors")

    def remove(self) -> None:
        shutil.rmtree(self._folder)
