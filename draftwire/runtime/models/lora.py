"""LoRA adapters in PEFT's format. They are applied beside the weights, so rows can mix them in a pass."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.textfile import read_json
from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.config import ROOTS, TOWERS, DecoderConfig
from draftwire.sources.files import find_folder

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_BASE = "base_model.model."
# Options that are honoured, or that only steer training or say which tensors there are. Any other must be off.
_PLAIN = frozenset({
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "lora_dropout", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying", "inference_mode"),
})  # fmt: skip
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "nora")  # the others change the base weights too


class _Update(NamedTuple):
    down: Matrix
    up: Matrix
    scale: float
    columns: slice  # of the joined projection


@dataclass(frozen=True, eq=False)
class LoraAdapter:
    name: str
    updates: dict[tuple[int, str], list[_Update]]

    def apply(self, ops: Ops, layer: int, projection: str, x: Tensor, y: Tensor, positions: Tensor) -> None:
        """Adds this adapter's part to `y` at the given positions of the pass."""
        for update in self.updates.get((layer, projection), ()):
            y[positions, update.columns] += ops.linear(ops.linear(x[positions], update.down), update.up) * update.scale


def load_adapter(name: str, source: str, config: DecoderConfig, ops: Ops) -> LoraAdapter:
    folder = find_folder(source, (_CONFIG, _WEIGHTS))
    settings = read_json(folder / _CONFIG)
    require(settings.get("peft_type") == "LORA", f"adapter {name!r} is not a LoRA adapter", Code.UNIMPLEMENTED)
    strange = [option for option, value in settings.items() if value and option not in _PLAIN]
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        strange.append(f"init_lora_weights={start!r}")
    require(not strange, f"adapter {name!r} uses {' and '.join(strange)}, which is not supported", Code.UNIMPLEMENTED)
    weights = Weights([folder / _WEIGHTS])
    root = next((at for at in ROOTS if any(each.startswith(f"{_BASE}{at}layers.") for each in weights.names)), "")
    updates: dict[tuple[int, str], list[_Update]] = {}
    for layer, block in enumerate(config.blocks):
        for joined, projection in config.projections(block).items():
            first = 0
            for part, outputs, rows in projection.parts:
                module, columns = (
                    f"{root}layers.{layer}.{part}",
                    slice(first, first := first + len(rows or range(outputs))),
                )
                if f"{_BASE}{module}.lora_A.weight" in weights:
                    down = weights.matrix(f"{_BASE}{module}.lora_A.weight", None, projection.inputs)
                    up = weights.matrix(f"{_BASE}{module}.lora_B.weight", outputs, len(down))
                    packed = ops.pack([down]), ops.pack([up[rows] if rows else up])
                    update = _Update(*packed, _scale(settings, module, len(down)), columns)
                    updates.setdefault((layer, joined), []).append(update)
    unused = [each for each in weights.unread() if not re.search(TOWERS, each)]
    require(
        not unused,
        f"adapter {name!r} holds {min(unused, default='')}; only the layers' projections can be adapted",
        Code.UNIMPLEMENTED,
    )
    return LoraAdapter(name, updates)


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    patterns = (settings.get("alpha_pattern") or {}).items()
    matches = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(matches, settings.get("lora_alpha", 8))) / (
        math.sqrt(rank) if settings.get("use_rslora") else rank
    )
