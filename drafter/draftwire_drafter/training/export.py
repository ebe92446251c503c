"""Writes a copy of a checkpoint with a head in one more shard. docs/heads.md describes the format."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from draftwire.runtime.weights.reading import Weights
from draftwire.sources.files import DESCRIPTIONS, INDEX, ModelFiles
from draftwire.sources.heads import FORMAT, VERSION

SHARD = "model-mtp.safetensors"


def export(files: ModelFiles, head: Mapping[str, Tensor], output: Path) -> None:
    """config.json comes last, so that nothing takes a half-written folder for a model."""
    folder, shards = files.pretrained_folder(), files.weight_files()
    described = {path for pattern in DESCRIPTIONS for path in folder.glob(pattern) if path.name != "config.json"}
    for path in (*shards, *described):
        shutil.copyfile(path, output / path.name)
    tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in head.items()}
    save_file(tensors, output / SHARD, {"format": "pt", "draftwire_format": FORMAT, "draftwire_version": VERSION})
    shutil.copymode(output / shards[0].name, output / SHARD)
    written = [output / path.name for path in shards] + [output / SHARD]
    index = {
        "metadata": {"total_size": sum(path.stat().st_size for path in written)},
        "weight_map": {name: path.name for name, path in Weights(written).files.items()},
    }
    (output / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    shutil.copyfile(folder / "config.json", output / "config.json")
