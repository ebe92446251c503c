"""Refuses a model that cannot fit in memory before it is downloaded, and suggests one that would."""

import os

from draftwire.errors import Code, DraftwireError
from draftwire.sources.locating import smaller_quantizations, weight_bytes
from draftwire_cli.services.memory import DeviceMemory

_Q8_OF_16_BITS, _Q4_OF_16_BITS = 0.53, 0.3


def _is_gguf(model: str) -> bool:
    return ":" in model or os.path.isfile(os.path.expanduser(model))


def loaded_weight_bytes(model: str, quantization: str) -> int:
    """Return about how much memory a model's weights take, or 0 if that is unknown."""
    is_quantized_at_load = quantization != "none" and not _is_gguf(model)
    return int((weight_bytes(model) or 0) * (_Q8_OF_16_BITS if is_quantized_at_load else 1))


def check_fit(model: str, memory: DeviceMemory, with_drafter: bool, quantization: str = "none", ranks: int = 1) -> None:
    """Refuse weights that leave no room for the process, a small KV cache, the drafter and other programs."""
    stored, is_gguf = weight_bytes(model) or 0, _is_gguf(model)
    loaded = loaded_weight_bytes(model, quantization) / ranks
    weight_budget = memory.for_weights(with_drafter)
    if loaded <= weight_budget:
        return
    if fitting := smaller_quantizations(model, weight_budget):
        advice = fitting[0]
    elif not is_gguf and stored * _Q8_OF_16_BITS <= weight_budget:
        advice = "--quantization q8_0"
    elif not is_gguf and stored * _Q4_OF_16_BITS <= weight_budget:
        advice = f"a GGUF copy of it, as ORG/REPO:Q4_K_M, which is about {stored * _Q4_OF_16_BITS / 1e9:.1f} GB"
    else:
        advice = (
            f"a model of at most {weight_budget / (2e9 * _Q4_OF_16_BITS):.2g} billion parameters, as ORG/REPO:Q4_K_M"
        )
    if loaded <= memory.for_weights(with_drafter=False):
        advice += ", or --draft-model none"
    problem = f"the weights of {model!r} are {stored / 1e9:.1f} GB, and there are {memory.total / 1e9:.1f} GB of memory"
    room = f"of which the caches and other programs leave {weight_budget / 1e9:.1f} GB"
    raise DraftwireError(f"{problem}, {room}; try {advice}", Code.RESOURCE_EXHAUSTED)
