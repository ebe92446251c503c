"""Finds a prediction head and identifies its layout, without reading its weights or importing torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from draftwire.errors import Code, DraftwireError, require
from draftwire.provider import TargetView
from draftwire.sources.blocks import AttentionSpec
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles
from draftwire.sources.head_kinds import TAPS_KEY
from draftwire.sources.implementation import max_context, native_config

FORMAT, VERSION = "draftwire-head", "1"
"""The format and its version, as `train-head` writes them in the metadata of a head's shard."""

_QWEN_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
_EXTRA_LAYER_TYPES = ("deepseek_v3", "glm4_moe")


class HeadLayout(Enum):
    NATIVE = "the mtp.* tensors of a model that runs natively"
    QWEN = "the mtp.* tensors of a Qwen3.5 that transformers runs"
    EXTRA_LAYER = "one more layer after the last, as in DeepSeek-V3 and GLM-4-MoE"
    EAGLE3 = "an EAGLE-3 checkpoint of its own"


@dataclass(frozen=True)
class HeadSource:
    name: str  # of the checkpoint that holds the head
    target: ModelFiles
    layout: HeadLayout
    config: dict[str, Any]
    tap_layers: tuple[int, ...]
    layer: DecoderConfig | None  # if it runs natively

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.target.tokenizer_fingerprint

    def mismatches(self, served: TargetView) -> Iterator[str]:
        ours = self.target.as_target()
        if (served.num_layers, served.hidden_size) != (ours.num_layers, ours.hidden_size):
            yield (
                f"the head of {self.name!r} is for {ours.num_layers} layers of width {ours.hidden_size}, "
                f"but {served.model!r} has {served.num_layers} of width {served.hidden_size}"
            )


def find_mtp(files: ModelFiles) -> HeadSource:
    """Find the multi-token-prediction head in a target's own checkpoint."""
    names = files.tensor_names()
    family = files.config.get("model_type")
    depth = files.as_target().num_layers
    native = native_config(files.config)
    if "mtp.fc.weight" in names and (native or family in _QWEN_TYPES):
        layout = HeadLayout.NATIVE if native else HeadLayout.QWEN
    elif f"model.layers.{depth}.eh_proj.weight" in names and family in _EXTRA_LAYER_TYPES:
        layout = HeadLayout.EXTRA_LAYER
    else:
        train = "train one with `draftwire train-head` and serve the folder that it writes, or " * bool(native)
        raise DraftwireError(
            f"{files.name!r} holds no prediction head in a known layout; {train}draft with an external plan",
            Code.FAILED_PRECONDITION,
        )
    return HeadSource(files.name, files, layout, files.text_config, (depth,), native.head_layer() if native else None)


def find_eagle3(name: str, config: dict[str, Any], served: str | ModelFiles | None) -> HeadSource:
    """Describe an EAGLE-3 head from either published config: the flat one (EAGLE, SpecForge) or `speculators`'."""
    named = ((config.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")
    require(served or named, f"the EAGLE-3 head {name!r} does not name its target; give it with --target")
    target = served if isinstance(served, ModelFiles) else ModelFiles.open(str(served or named))
    nested = dict(config.get("eagle_config") or {})
    if isinstance(outputs := nested.get(TAPS_KEY), list):  # SpecForge counts layer outputs, not inputs
        nested[TAPS_KEY] = [layer + 1 if type(layer) is int else layer for layer in outputs]
    flat = {**nested, **config, **(config.get("transformer_layer_config") or {})}
    layer, view = DecoderConfig.parse(flat), target.as_target()
    require(layer.num_layers == 1, f"the EAGLE-3 head {name!r} has more than one layer", Code.UNIMPLEMENTED)
    depth, width = view.num_layers, flat.get("target_hidden_size") or layer.hidden_size
    taps = tuple(flat.get(TAPS_KEY) or (2, depth // 2, depth - 3))
    require(
        width == view.hidden_size and all(type(tap) is int and 0 <= tap <= depth for tap in taps),
        f"{name!r} reads the layers {list(taps)} at a width of {width}, "
        f"but {target.name!r} has {depth} layers of width {view.hidden_size}",
        Code.FAILED_PRECONDITION,
    )
    # Its own max_position_embeddings is only the length that it was trained at.
    context = max_context(target.config)
    layer = replace(layer.head_layer(_window(name, flat, layer)), max_context=context)
    return HeadSource(name, target, HeadLayout.EAGLE3, flat | {"target_hidden_size": width}, taps, layer)


def _window(name: str, config: dict[str, Any], layer: DecoderConfig) -> int:
    """Return the head's sliding window, or 0. Trainers set one even for a family that has none."""
    mixer, kinds = layer.blocks[0].mixer, config.get("layer_types")
    used = kinds == ["sliding_attention"] if kinds else config.get("use_sliding_window", True)
    window = (used and config.get("sliding_window")) or (mixer.window if isinstance(mixer, AttentionSpec) else 0)
    require(type(window) is int and window >= 0, f"the sliding_window of {name!r} is not a number of tokens")
    return int(window)
