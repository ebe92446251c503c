"""LoRA adapters in PEFT's format. They are applied beside the weights, so rows can mix them in a pass."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.textfile import read_json_object
from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.weights.formats import StoredMatrix
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.blocks import DeltaNetSpec
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import digest_files
from draftwire.sources.locating import find_folder
from draftwire.sources.tensor_names import MULTIMODAL_TENSORS, TEXT_MODEL_PREFIXES

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE = "base_model.model."
# Options that are honoured, or that only steer training or say which tensors there are. Any other must be off.
_SUPPORTED_OPTIONS = frozenset({
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying", "inference_mode"),
})  # fmt: skip
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others change the base weights too


class _LoraUpdate(NamedTuple):
    down: Matrix
    up: Matrix
    scale: float
    columns: slice  # of the projection's output


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    name: str
    digest: str  # of its files
    updates: dict[tuple[int, str], list[_LoraUpdate]]

    def apply(self, ops: Ops, layer: int, projection: str, x: Tensor, y: Tensor, positions: Tensor) -> None:
        """Add this adapter's update to `y` at the given positions of the pass."""
        for update in self.updates.get((layer, projection), ()):
            y[positions, update.columns] += ops.linear(ops.linear(x[positions], update.down), update.up) * update.scale


def load_adapter(name: str, source: str, config: DecoderConfig, ops: Ops) -> LoraAdapter:
    folder = find_folder(source, (_CONFIG, _WEIGHTS))
    settings = read_json_object(folder / _CONFIG)
    require(settings.get("peft_type") == "LORA", f"adapter {name!r} is not a LoRA adapter", Code.UNIMPLEMENTED)
    unsupported = [option for option, value in settings.items() if value and option not in _SUPPORTED_OPTIONS]
    if (init := settings.get("init_lora_weights", True)) not in _SUPPORTED_INITS:
        unsupported.append(f"init_lora_weights={init!r}")
    require(
        not unsupported,
        f"adapter {name!r} uses {' and '.join(unsupported)}, which is not supported",
        Code.UNIMPLEMENTED,
    )
    weights = WeightFiles([folder / _WEIGHTS])
    prefix = next(
        (at for at in TEXT_MODEL_PREFIXES if any(each.startswith(f"{_BASE}{at}layers.") for each in weights.names)), ""
    )
    updates: dict[tuple[int, str], list[_LoraUpdate]] = {}
    for layer, block in enumerate(config.blocks):
        for role, projection in config.projections(block).items():
            first = 0
            for module_name, outputs, rows in projection.modules:
                module = f"{prefix}layers.{layer}.{module_name}"
                columns = slice(first, first + (len(rows) if rows else outputs))
                first = columns.stop
                if f"{_BASE}{module}.lora_A.weight" in weights:
                    down = weights.matrix(f"{_BASE}{module}.lora_A.weight", None, projection.inputs)
                    up = weights.matrix(f"{_BASE}{module}.lora_B.weight", outputs, len(down))
                    if isinstance(block.mixer, DeltaNetSpec) and block.mixer.tiled:
                        down, up = _tile_value_heads(block.mixer, role, down, up)
                    packed = ops.pack([down]), ops.pack([up[rows] if rows else up])
                    update = _LoraUpdate(*packed, _scale(settings, module, len(down)), columns)
                    updates.setdefault((layer, role), []).append(update)
    unused = [each for each in weights.unread() if not re.search(MULTIMODAL_TENSORS, each)]
    require(
        not unused,
        f"adapter {name!r} holds {min(unused, default='')}; only the layers' projections can be adapted",
        Code.UNIMPLEMENTED,
    )
    require(updates, f"adapter {name!r} is empty: it changes none of the text model's layers", Code.DATA_LOSS)
    return LoraAdapter(name, digest_files([folder / _CONFIG, folder / _WEIGHTS]), updates)


def _tile_value_heads(
    spec: DeltaNetSpec, role: str, down: StoredMatrix, up: StoredMatrix
) -> tuple[StoredMatrix, StoredMatrix]:
    """Put an update's value heads in the order that llama.cpp's converter gave the model's."""

    def order(size: int) -> Tensor:
        head_width = 1 if size == spec.value_heads else spec.value_dim
        first = size - spec.value_heads * head_width  # queries and keys come before the values
        values = torch.arange(first, size).view(spec.key_heads, -1, head_width).transpose(0, 1)
        return torch.cat([torch.arange(first), values.flatten()])

    if role == "out":
        return StoredMatrix.of(down.data[:, order(down.columns)]), up
    return down, up[order(len(up))] if role in ("qkv", "gate") else up


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = float(next(matches, settings.get("lora_alpha", 8)))
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)
