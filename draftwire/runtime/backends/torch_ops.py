"""The ops in plain torch, for any device and for a CPU without the kernels. They are not batch-invariant."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from draftwire.runtime.backends import noise
from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import NO_TOKEN, Experts, Matrix, Ops, SampleRequest, Samples
from draftwire.runtime.backends.torch_mixers import TorchPass
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.sources.blocks import Activation

log = logging.getLogger(__name__)

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.SIGMOID: torch.sigmoid,
}


class TorchOps(Ops):
    exact = False

    def __init__(self, device: torch.device, threads: int = 1) -> None:
        self.device, self.threads, self.name = device, threads, f"torch-{device.type}"
        self._warned = False

    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> Matrix:
        if not self._warned and (quantization or any(part.format.quantised for part in parts)):
            self._warned = True
            log.warning("%s has no quantised kernels: it rounds no weights, and holds them all as floats", self.name)
        weight = torch.cat([part.floats() for part in parts])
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

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        out = functional.rms_norm(x.unflatten(1, (-1, len(weight))), weight.shape, weight, eps).flatten(1)
        return (out if residual is None else out + residual) * scale

    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        if values is None:
            x, values = x.chunk(2, dim=-1)
        if activation is Activation.CLAMPED_SWIGLU:
            x = x.clamp(max=7)
            return x * torch.sigmoid(1.702 * x) * (values.clamp(-7, 7) + 1)
        return _ACTIVATIONS[activation](x) * values

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * (x / cap).tanh()

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        spec = experts.spec
        chosen = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.top_k]
        if spec.renormalize:
            weights = scores.gather(1, chosen).softmax(dim=1)
        else:
            weights = scores.softmax(dim=1).gather(1, chosen)
        if experts.scales is not None:
            weights = weights * experts.scales[chosen]
        out = torch.zeros_like(x) if residual is None else residual.clone()
        for expert in sorted(set(chosen.flatten().tolist())):
            tokens, places = torch.where(chosen == expert)
            inner = self.gated(self.linear(x[tokens], experts.up[expert]), spec.activation)
            out[tokens] += self.linear(inner, experts.down[expert]) * weights[tokens, places, None]
        return out

    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        return TorchPass(paged, recurrent, self.upload)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return logits.logsumexp(dim=-1)

    def sample(self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None) -> Samples:
        def to_logits_device(values: Tensor) -> Tensor:
            """Move values to the logits' device, which is the host for logits that were read back."""
            return values if logits.device.type == "cpu" else self.upload(values)

        columns = torch.arange(logits.shape[1], device=logits.device)
        ids = columns if ids is None else to_logits_device(ids)
        scores = logits.double()
        if any(pick.banned for pick in picks):
            banned = to_logits_device(torch.tensor([(*pick.banned, -1, -1)[:2] for pick in picks]))
            scores = scores.masked_fill((columns == banned[:, :1]) | (columns == banned[:, 1:]), -math.inf)
        scores = scores - scores.amax(dim=1, keepdim=True)
        if any(pick.sampling.temperature for pick in picks):
            scores = _truncate_and_add_noise(scores, picks, ids, to_logits_device)
        tokens = torch.where(scores.amax(dim=1).isfinite(), ids[scores.argmax(dim=1)], NO_TOKEN)
        both = torch.stack([tokens.double(), scores.softmax(dim=1).amax(dim=1).nan_to_num(0)])
        picked, confidences = (both if both.device.type == "cpu" else self.fetch(both)()).tolist()
        return [int(token) for token in picked], confidences


def _truncate_and_add_noise(
    scores: Tensor, picks: Sequence[SampleRequest], ids: Tensor, to_logits_device: Callable[[Tensor], Tensor]
) -> Tensor:
    """Apply top-k, top-p and min-p, and add Gumbel noise. A greedy row gets settings that change nothing."""
    width, each = scores.shape[1], [pick.sampling for pick in picks]
    settings = [
        (s.temperature, s.top_k or width, s.top_p if s.top_p < 1 else 2, math.log(s.min_p) if s.min_p else -math.inf)
        if s.temperature
        else (0, width, 2, -math.inf)
        for s in each
    ]
    temperature, top_k, top_p, floor = to_logits_device(torch.tensor(settings, dtype=torch.float64))[:, :, None].unbind(
        dim=1
    )
    divisor = torch.where(temperature > 0, temperature, 1)
    if any(s.temperature and (s.top_k or s.top_p < 1) for s in each):
        ranked, order = scores.sort(dim=1, descending=True, stable=True)
        ranked = ranked.masked_fill(torch.arange(width, device=scores.device) >= top_k, -math.inf)
        weights = (ranked / divisor).softmax(dim=1)
        scores = scores.scatter(1, order, ranked.masked_fill(weights.cumsum(dim=1) - weights >= top_p, -math.inf))
    keys = to_logits_device(noise.keys([(pick.sampling.seed, pick.position) for pick in picks]))
    return scores.masked_fill(scores < divisor * floor, -math.inf) + temperature * noise.gumbel(keys, ids)
