"""Reads a layer's routed experts, in each of the ways that checkpoints store them."""

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.weights.formats import FORMATS, StoredExperts, StoredMatrix
from draftwire.runtime.weights.reading import WeightFiles, require_finite
from draftwire.sources.blocks import ExpertsSpec, ModuleNames


def read_experts(
    weights: WeightFiles, prefix: str, names: ModuleNames, spec: ExpertsSpec, hidden: int
) -> StoredExperts:
    module, count, inner = prefix + names.experts, spec.num_experts, spec.intermediate_size

    def matrices(name: str, rows: int, columns: int) -> list[StoredMatrix]:
        if f"{module}.{name}_blocks" in weights:
            return _read_mxfp4(weights, f"{module}.{name}", count, rows, columns)
        if f"{module}.{name}" not in weights:
            return [weights.matrix(f"{module}.{index}.{name}.weight", rows, columns) for index in range(count)]
        return weights.stack(f"{module}.{name}", count, rows, columns, transposed=names.experts_interleaved)

    def bias(name: str, rows: int) -> Tensor:
        return weights.read(f"{module}.{name}_bias", count, rows).to(torch.float32, copy=True)

    is_fused = names.experts_interleaved or f"{module}.{names.experts_gate_up}" in weights
    if names.experts_interleaved:
        halves = slice(0, None, 2), slice(1, None, 2)
    else:
        halves = slice(None, inner), slice(inner, None)
    apart = names.experts_gate, names.experts_up
    if is_fused:
        gate_up = [[fused[half] for half in halves] for fused in matrices(names.experts_gate_up, 2 * inner, hidden)]
    else:
        gate_up = [[*parts] for parts in zip(*(matrices(name, inner, hidden) for name in apart), strict=True)]
    down = [[matrix] for matrix in matrices(names.experts_down, hidden, inner)]
    if not spec.has_biases:
        return StoredExperts(gate_up, down)
    if is_fused:
        biases = [bias(names.experts_gate_up, 2 * inner)[:, half] for half in halves]
    else:
        biases = [bias(name, inner) for name in apart]
    return StoredExperts(gate_up, down, torch.cat(biases, dim=1), bias(names.experts_down, hidden))


def _read_mxfp4(weights: WeightFiles, name: str, count: int, rows: int, columns: int) -> list[StoredMatrix]:
    """Join gpt-oss's codes and scales into GGUF's blocks.

    In a safetensors file byte i of a block holds weights 2i and 2i + 1. In GGUF it holds weights i and i + 16.
    """
    codes, scales = (weights.read_unchecked(f"{name}_{part}") for part in ("blocks", "scales"))
    shape = (count, rows, columns // 32)
    fits = (codes.shape, scales.shape) == ((*shape, 16), shape) and codes.dtype is scales.dtype is torch.uint8
    require(fits and columns % 32 == 0, f"{name}_blocks and its scales are not MXFP4 of this shape", Code.DATA_LOSS)
    experts = []
    for own_codes, own_scales in zip(codes, scales, strict=True):
        first, second = own_codes[..., :8], own_codes[..., 8:]
        blocks = torch.empty(*shape[1:], 17, dtype=torch.uint8)
        blocks[..., 0] = own_scales
        blocks[..., 1::2] = first & 15 | second << 4
        blocks[..., 2::2] = first >> 4 | second & 240
        experts.append(StoredMatrix(FORMATS["MXFP4"], blocks.flatten(1)))
        require_finite(f"{name}_scales", experts[-1])
    return experts
