"""Attention and the DeltaNet recurrence in plain torch, row by row. Kernels are checked against these."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.runtime.backends.mixers import (
    AttentionBatch,
    AttentionWeights,
    DeltaNetBatch,
    DeltaNetWeights,
    MixerPass,
)
from draftwire.runtime.cache.paged import PagedRow
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.sources.blocks import AttentionSpec, DeltaNetSpec

_L2_EPS = 1e-6


class TorchPass(MixerPass):
    def __init__(
        self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None, upload: Callable[[Tensor], Tensor]
    ) -> None:
        self._paged = [group._replace(rotary=upload(group.rotary)) for group in paged]
        self._recurrent = recurrent

    def attend(self, group: int, layer: int, qkv: Tensor, weights: AttentionWeights, stores_kv: bool = True) -> Tensor:
        spec, layout, rows, rotary = self._paged[group]
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        queries = _rotate(heads[:, : spec.heads], weights.q_norm, spec.eps, rotary[:, -2:])
        if stores_kv:
            keys, values = heads[:, spec.heads :].chunk(2, dim=1)
            keys = _rotate(keys, weights.k_norm, spec.eps, rotary[:, :2])
            values = functional.rms_norm(values, [spec.head_dim], None, spec.eps) if spec.value_norm else values
        outputs, first = [], 0
        for row in rows:
            row_tokens = slice(first, first := first + row.count)
            pages = [page[layer] for page in row.pages]
            if stores_kv:
                new = layout.encode(keys[row_tokens].transpose(0, 1), values[row_tokens].transpose(0, 1))
                layout.write(pages, row.length - row.start, new)
            seen = row.length + row.count - row.start
            past_keys, past_values = (half[:, :seen] for half in layout.decode(layout.read(pages)))
            outputs.append(_attend(spec, row, queries[row_tokens], past_keys, past_values, weights.sinks))
        return torch.cat(outputs)

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        assert self._recurrent
        spec, rows = self._recurrent
        parts = zip(rows, x.split_with_sizes([row.count for row in rows]), strict=True)
        return torch.cat([_delta_net_row(spec, row, layer, new, weights) for row, new in parts])


def _rotate(x: Tensor, norm: Tensor | None, eps: float, rotary: Tensor) -> Tensor:
    if norm is not None:
        x = functional.rms_norm(x, norm.shape, norm, eps)
    half, (cos, sin) = rotary.shape[2], rotary[:, :, None].unbind(dim=1)
    a, b, rest = x.tensor_split([half, 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def _attend(
    spec: AttentionSpec, row: PagedRow, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
) -> Tensor:
    positions = torch.arange(keys.shape[1], device=keys.device)
    distance = positions[-row.count :, None] - positions
    visible = (distance >= 0) & (distance < (spec.window or len(positions)))
    # The heads that share keys attend as one longer run of queries: [kv heads, sharing * tokens, head_dim].
    runs = queries.transpose(0, 1).reshape(spec.kv_heads, -1, spec.head_dim)
    visible = visible.repeat(spec.heads // spec.kv_heads, 1)
    if spec.soft_cap or sinks is not None:
        scores = runs @ keys.mT * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
        scores = scores.masked_fill(~visible, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.repeat_interleave(row.count).view(spec.kv_heads, -1, 1)], dim=-1)
        mixed = scores.softmax(dim=-1)[..., : len(positions)] @ values
    else:
        mixed = functional.scaled_dot_product_attention(runs[None], keys[None], values[None], visible, scale=spec.scale)
    return mixed.reshape(spec.heads, row.count, -1).transpose(0, 1).flatten(1)


def _delta_net_row(spec: DeltaNetSpec, row: RecurrentRow, layer: int, new: Tensor, weights: DeltaNetWeights) -> Tensor:
    inputs = torch.cat([row.past[:, layer], new])
    row.kept[:, layer] = inputs[row.settle :]
    steps = len(inputs) - spec.kernel + 1
    spans = torch.stack([inputs[tap : tap + steps, : spec.channels] for tap in range(spec.kernel)], dim=1)
    convolved = functional.silu((spans * weights.convolution).sum(dim=1))
    queries_and_keys, values = convolved.tensor_split([2 * spec.key_heads * spec.key_dim], dim=1)
    queries_and_keys, group_size = (
        queries_and_keys.unflatten(1, (2, spec.key_heads, -1)),
        spec.value_heads // spec.key_heads,
    )
    queries_and_keys = (
        queries_and_keys.repeat(1, 1, group_size, 1)
        if spec.tiled
        else queries_and_keys.repeat_interleave(group_size, dim=2)
    )
    queries, keys = (queries_and_keys * (queries_and_keys.square().sum(dim=-1, keepdim=True) + _L2_EPS).rsqrt()).unbind(
        dim=1
    )
    betas, time_steps = inputs[-steps:, spec.channels :].chunk(2, dim=1)
    decays = (weights.rate * functional.softplus(time_steps + weights.bias)).exp()
    each = queries * spec.key_dim**-0.5, keys, values.unflatten(1, (spec.value_heads, -1)), betas.sigmoid(), decays
    state, outputs = row.state[layer], []
    for step, (query, key, value, beta, decay) in enumerate(zip(*each, strict=True), start=1):
        state = state * decay[:, None, None]
        change = (value[:, None] - key[:, None] @ state) * beta[:, None, None]
        state = state + key[:, :, None] * change
        outputs.append((query[:, None] @ state).flatten())
        if step == row.settle:
            row.settled[layer] = state
    return torch.stack(outputs[-row.count :])
