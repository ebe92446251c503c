"""Tells prediction heads that are published by themselves from models, and describes EAGLE-3's GGUF files."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from draftwire.errors import Code, DraftwireError
from draftwire.sources.families import BY_MODEL_TYPE, llama
from draftwire.sources.family import GgufArchitecture
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys

MTP, EAGLE3 = "mtp", "eagle3"
FILE_PREFIXES = (f"{MTP}-", f"{EAGLE3}-", "dflash-", "dspark-")
MTP_ONLY = "mtp_only"
"""Our own key, in the config of a GGUF file that holds an MTP head without its model."""
TAPS_KEY = "eagle_aux_hidden_state_layer_ids"

_UNSUPPORTED = {"dflash": "DFlash", "dspark": "DSpark", "assistant": "Gemma 4 assistant", "eagle": "EAGLE"}


def is_eagle3(config: Mapping[str, Any]) -> bool:
    kind = config.get("speculators_model_type")
    return bool(kind == EAGLE3 if kind else "draft_vocab_size" in config)


def is_head(config: Mapping[str, Any]) -> bool:
    """Whether a config is that of a head without its model."""
    return is_eagle3(config) or bool(config.get(MTP_ONLY))


def refuse_unsupported_head(name: str, *labels: object) -> None:
    """Raise if any label, such as an architecture or a model type, names a kind of head that does not load."""
    text = " ".join(map(str, labels)).lower().replace(EAGLE3, "")
    if kind := next((kind for word, kind in _UNSUPPORTED.items() if word in text), None):
        problem = f"{name!r} is a prediction head of the kind {kind}; only MTP and EAGLE-3 heads load"
        raise DraftwireError(problem, Code.UNIMPLEMENTED)


def _read_eagle3_gguf(keys: GgufKeys) -> ConfigDict:
    return llama.read_gguf(keys) | {
        "speculators_model_type": EAGLE3,
        TAPS_KEY: keys.get("target_layers", np.ndarray).tolist(),
        "target_hidden_size": keys.size("target_hidden_size"),
        "norm_before_residual": keys.get("norm_before_residual", bool, False),
        "norm_before_fc": keys.get("norm_before_fc", bool, False),
    }


_EAGLE3_GGUF = GgufArchitecture(
    EAGLE3,
    _read_eagle3_gguf,
    llama.GGUF_TENSORS | {"attn_norm_2": "hidden_norm"},
    {"fc": "fc", "d2t": "d2t", "enc.output_norm": "input_norm"},
    interleaved_rope=True,
)
EAGLE3_FAMILY = replace(BY_MODEL_TYPE["llama"], gguf=_EAGLE3_GGUF)
