"""LoRA adapters in PEFT's format. They are applied beside the weights, so rows can mix them in a pass."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.textfile import read_json
from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.models.projections import projections
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import find_folder

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Options that change what the adapter computes. Extra tensors give away the rest.
_UNSUPPORTED = ("use_dora", "lora_bias", "layer_replication", "alora_invocation_tokens", "target_parameters")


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
    for option in _UNSUPPORTED:
        require(not settings.get(option), f"adapter {name!r} uses {option}, which is not supported", Code.UNIMPLEMENTED)
    weights = Weights([folder / _WEIGHTS])
    unused = set(weights.files)
    updates: dict[tuple[int, str], list[_Update]] = {}
    for layer in range(config.layers):
        for joined, projection in projections(config).items():
            first = 0
            for part, outputs in projection.parts.items():
                module = f"model.layers.{layer}.{part}"
                names = [f"base_model.model.{module}.lora_{half}.weight" for half in "AB"]
                if names[0] in weights:
                    down = weights.matrix(names[0], None, projection.inputs)
                    up = weights.matrix(names[1], outputs, len(down))
                    scale = _scale(settings, module, len(down))
                    update = _Update(ops.pack([down]), ops.pack([up]), scale, slice(first, first + outputs))
                    updates.setdefault((layer, joined), []).append(update)
                    unused -= set(names)
                first += outputs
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
