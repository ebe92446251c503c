"""The ops in plain torch: for any device, and for a CPU without the kernels. Near-ties can differ."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.kv_cache import KVCache
from draftwire.runtime.noise import gumbel
from draftwire.runtime.ops import NO_TOKEN, Attention, Matrix, Ops, Pick


class TorchOps(Ops):
    exact = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = f"torch-{device.type}"

    def pack(self, parts: Sequence[Tensor], bias: Tensor | None = None, *, int8: bool = False) -> Matrix:
        weight = torch.cat(list(parts))
        # On a CPU torch's 16-bit products round their sums and cost a full pass for each row.
        dtype = torch.float32 if self.device.type == "cpu" else weight.dtype
        bias = None if bias is None else bias.to(self.device, torch.float32, copy=True)
        return Matrix(weight.to(self.device, dtype), weight.shape[0], weight.shape[1], bias=bias)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        out = functional.linear(x.to(matrix.data.dtype), matrix.data).float()
        for term in (matrix.bias, residual):
            if term is not None:
                out += term
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def gated_silu(self, x: Tensor) -> Tensor:
        gates, values = x.chunk(2, dim=-1)
        return functional.silu(gates) * values

    def attention(self, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor) -> Attention:
        return _TorchAttention(config, rows, rotary.to(self.device))

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=-1)

    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        ids = torch.arange(logits.shape[1], device=logits.device) if ids is None else ids.to(logits.device)
        scores = torch.stack([_scores(row, pick, ids) for row, pick in zip(logits, picks, strict=True)])
        usable = scores.amax(dim=1).isfinite()
        tokens = torch.where(usable, ids[scores.argmax(dim=1)], NO_TOKEN)
        return tokens.tolist(), scores.softmax(dim=1).amax(dim=1).nan_to_num(0).tolist()


def _scores(logits: Tensor, pick: Pick, ids: Tensor) -> Tensor:
    sampling = pick.sampling
    scores = logits.double()
    scores[list(pick.banned)] = -math.inf
    scores -= scores.max()
    if sampling.temperature == 0:
        return scores
    if sampling.top_k or sampling.top_p < 1:
        ranked, order = scores.sort(descending=True, stable=True)
        if sampling.top_k:
            ranked[sampling.top_k :] = -math.inf
        if sampling.top_p < 1:
            shares = (ranked / sampling.temperature).softmax(dim=0)
            ranked = ranked.masked_fill(shares.cumsum(dim=0) - shares >= sampling.top_p, -math.inf)
        scores[order] = ranked
    if sampling.min_p:
        scores = scores.masked_fill(scores < sampling.temperature * math.log(sampling.min_p), -math.inf)
    return scores + sampling.temperature * gumbel(sampling.seed, pick.position, ids)


class _TorchAttention(Attention):
    def __init__(self, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor) -> None:
        self._config, self._rows = config, rows
        self._cos, self._sin = rotary.unbind(dim=1)

    def _rotate(self, x: Tensor, norm: Tensor | None) -> Tensor:
        if norm is not None:
            x = functional.rms_norm(x, norm.shape, norm, self._config.norm_eps)
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self._cos - b * self._sin, b * self._cos + a * self._sin], dim=-1)

    def __call__(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None) -> Tensor:
        config = self._config
        heads = qkv.unflatten(1, (-1, config.head_dim)).transpose(0, 1)  # [all heads, tokens, head_dim]
        sizes = [config.heads, config.kv_heads, config.kv_heads]
        queries, keys, values = heads.split_with_sizes(sizes)
        queries, keys = self._rotate(queries, q_norm), self._rotate(keys, k_norm)
        outputs, first = [], 0
        for cache, count in self._rows:
            new, end = slice(first, first + count), cache.length + count
            cache.write(layer, keys[:, new], values[:, new])
            positions = torch.arange(end, device=qkv.device)
            distance = positions[cache.length :, None] - positions
            visible = (distance >= 0) & (distance < (config.windows[layer] or end))
            past_keys, past_values = cache.read(layer, end)
            outputs.append(
                functional.scaled_dot_product_attention(
                    queries[:, new], past_keys.float(), past_values.float(), visible, enable_gqa=True
                )
            )
            first += count
        return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)
