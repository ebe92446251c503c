"""Writes a copy of a checkpoint with a head in one more shard. README.md describes the format."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.files import METADATA_FILES, ModelFiles
from draftwire.sources.heads import FORMAT, VERSION
from draftwire.sources.locating import INDEX_FILE

SHARD = "model-mtp.safetensors"


def export(files: ModelFiles, head: Mapping[str, Tensor], output: Path) -> None:
    """Write the checkpoint. config.json comes last, so that a half-written folder is not taken for a model."""
    folder, shards = files.pretrained_folder(), files.weight_files()
    metadata_files = {path for pattern in METADATA_FILES for path in folder.glob(pattern) if path.name != "config.json"}
    for path in (*shards, *metadata_files):
        shutil.copyfile(path, output / path.name)
    tensors = {name: tensor.to("cpu", torch.bfloat16).contiguous() for name, tensor in head.items()}
    save_file(tensors, output / SHARD, {"format": "pt", "draftwire_format": FORMAT, "draftwire_version": VERSION})
    shutil.copymode(output / shards[0].name, output / SHARD)
    written = [output / path.name for path in shards] + [output / SHARD]
    index = {
        "metadata": {"total_size": sum(path.stat().st_size for path in written)},
        "weight_map": {name: path.name for name, path in WeightFiles(written).files.items()},
    }
    (output / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n")
    shutil.copyfile(folder / "config.json", output / "config.json")
