"""One block of the native decoder, in nothing but ops."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.backends.mixers import DeltaNetWeights, MixerPass
from draftwire.runtime.backends.ops import Experts, Matrix, Ops
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.sources.blocks import Activation, BlockSpec

Adapted = dict[LoraAdapter, Tensor]
"""The positions of a pass that run under each adapter."""


class Slot(NamedTuple):
    """Where a mixer's state is."""

    group: int  # of pages, for attention
    layer: int


@dataclass(frozen=True, slots=True)
class Block:
    index: int
    spec: BlockSpec
    ops: Ops
    eps: float
    matrices: dict[str, Matrix]  # by the names of `DecoderConfig.projections`
    norms: dict[str, Tensor]  # by the fields of `Norms`, and "heads" for a DeltaNet's outputs
    deltanet: DeltaNetWeights | None
    experts: Experts | None
    scale: float

    @property
    def mixer_norm(self) -> Tensor:
        return self.norms["mixer"]

    def norm(self, name: str, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.norms[name], self.eps)

    def mix(self, normed: Tensor, mixers: MixerPass, slot: Slot, adapted: Adapted) -> Tensor:
        """The half that fills the cache, and so must see every position."""
        qkv = self._project("qkv", normed, adapted)
        if self.deltanet:
            mixed, gate = self.norm("heads", mixers.delta_net(slot.layer, qkv, self.deltanet)), Activation.SILU
        else:
            norms = self.norms.get("queries"), self.norms.get("keys")
            mixed, gate = mixers.attend(*slot, qkv, *norms, self.spec.keys_from is None), Activation.SIGMOID
        return self.ops.gated(self._project("gate", normed, adapted), gate, mixed) if "gate" in self.matrices else mixed

    def finish(self, x: Tensor, mixed: Tensor, adapted: Adapted, layer_input: Tensor | None = None) -> Tensor:
        """The half that works on each position alone."""
        x = self._add(x, "out", mixed, adapted, "after_mixer")
        if "after_feed_forward" not in self.norms:
            return self._feed_forward(x, x, adapted)
        fed, scale = self._feed_forward(x, None, adapted), self.scale if layer_input is None else 1.0
        x = self.ops.norm(fed, self.norms["after_feed_forward"], self.eps, x, scale)
        if layer_input is None:
            return x
        gated = self.ops.gated(self._project("input_gate", x, adapted), self.spec.activation, layer_input)
        return self._add(x, "input_out", gated, adapted, "after_layer_input", self.scale)

    def _feed_forward(self, x: Tensor, total: Tensor | None, adapted: Adapted) -> Tensor:
        """Adds the dense part and the experts to `total`."""
        ops, normed = self.ops, self.norm("feed_forward", x)
        if self.spec.inner:
            inner = ops.gated(self._project("up", normed, adapted), self.spec.activation)
            if "dense_gate" in self.matrices:
                inner = ops.gated(self._project("dense_gate", normed, adapted), Activation.SIGMOID, inner)
            total = self._add(total, "down", inner, adapted, "after_dense")
        if self.experts:
            routed, inputs = (self.norm(name, x) if name in self.norms else normed for name in ("router", "experts"))
            scores = self._project("router", routed, adapted)
            if "after_experts" in self.norms:
                return ops.norm(ops.experts(inputs, scores, self.experts), self.norms["after_experts"], self.eps, total)
            total = ops.experts(inputs, scores, self.experts, total)
        assert total is not None
        return total

    def _add(
        self, total: Tensor | None, name: str, x: Tensor, adapted: Adapted, norm: str, scale: float = 1.0
    ) -> Tensor:
        """`total` plus a projection of x, which goes through that norm if the block has it."""
        if norm in self.norms:
            return self.ops.norm(self._project(name, x, adapted), self.norms[norm], self.eps, total, scale)
        return self._project(name, x, adapted, total)

    def _project(self, name: str, x: Tensor, adapted: Adapted, residual: Tensor | None = None) -> Tensor:
        y = self.ops.linear(x, self.matrices[name], residual)
        for adapter, positions in adapted.items():
            adapter.apply(self.ops, self.index, name, x, y, positions)
        return y
