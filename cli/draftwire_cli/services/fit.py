"""Refuses a model that cannot fit in memory before it is downloaded, and suggests one that would."""

import contextlib
import os
from pathlib import Path

from draftwire.errors import Code, DraftwireError
from draftwire.sources.locating import smaller_quantizations, weight_bytes

# The least memory that weights take, as a share of their file. Only what is sure to fail is refused.
_MIN_LOADED_FRACTION = {"none": 0.75, "q8_0": 0.5}
_Q4_OF_16_BITS = 0.3
_WEIGHTS_FRACTION = 0.8  # of the memory, in a choice that is offered: the rest is for the KV cache and the system


def host_memory(limit_file: Path = Path("/sys/fs/cgroup/memory.max")) -> int:
    """Return the machine's memory, or the container's limit if that is lower."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        memory = min(memory, int(limit_file.read_text()))
    return memory


def memory_of(device: str) -> int | None:
    if device.partition(":")[0] != "cuda":
        return host_memory() if device == "cpu" else None
    import torch

    from draftwire.runtime.backends.devices import find_device

    return int(torch.cuda.get_device_properties(find_device(device)).total_memory)


def check_fit(model: str, memory: int, quantization: str = "none", ranks: int = 1) -> None:
    stored = weight_bytes(model) or 0
    is_gguf = ":" in model or Path(model).expanduser().is_file()
    if stored * (1 if is_gguf else _MIN_LOADED_FRACTION[quantization]) / ranks <= memory:
        return
    weight_budget = int(memory * _WEIGHTS_FRACTION)
    if fitting := smaller_quantizations(model, weight_budget):
        advice = fitting[0]
    elif not is_gguf and stored * _MIN_LOADED_FRACTION["q8_0"] <= weight_budget:
        advice = "--quantization q8_0"
    elif not is_gguf and stored * _Q4_OF_16_BITS <= weight_budget:
        advice = f"a GGUF copy of it, as ORG/REPO:Q4_K_M, which is about {stored * _Q4_OF_16_BITS / 1e9:.1f} GB"
    else:
        advice = (
            f"a model of at most {weight_budget / (2e9 * _Q4_OF_16_BITS):.2g} billion parameters, as ORG/REPO:Q4_K_M"
        )
    problem = f"the weights of {model!r} are {stored / 1e9:.1f} GB, and there are {memory / 1e9:.1f} GB of memory"
    raise DraftwireError(f"{problem}; try {advice}", Code.RESOURCE_EXHAUSTED)
