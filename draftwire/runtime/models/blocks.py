"""Runs one block of the native decoder through a backend's ops."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from draftwire.runtime.backends.mixers import AttentionWeights, DeltaNetWeights, MixerPass
from draftwire.runtime.backends.ops import Experts, Matrix, Ops
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.sources.blocks import Activation, BlockSpec

LoraPositions = dict[LoraAdapter, Tensor]
"""The positions of a pass that run under each adapter."""


class CacheSlot(NamedTuple):
    """Where a mixer's state is in a row's cache."""

    group: int  # the page group, for attention
    layer: int  # within that group, or among the recurrent layers


@dataclass(frozen=True, slots=True)
class DecoderBlock:
    index: int
    spec: BlockSpec
    ops: Ops
    eps: float
    matrices: dict[str, Matrix]  # by the roles of `DecoderConfig.projections`
    norms: dict[str, Tensor]  # by the fields of `NormNames`, and "heads" for a DeltaNet's outputs
    mixer_weights: AttentionWeights | DeltaNetWeights
    experts: Experts | None
    output_scale: float

    def norm(self, role: str, x: Tensor) -> Tensor:
        return self.ops.norm(x, self.norms[role], self.eps)

    def mix(self, normed: Tensor, mixers: MixerPass, slot: CacheSlot, lora: LoraPositions) -> Tensor:
        """Run attention or DeltaNet, up to its output projection. This fills the cache, so it needs every position."""
        qkv = self._project("qkv", normed, lora)
        if isinstance(self.mixer_weights, DeltaNetWeights):
            mixed = self.norm("heads", mixers.delta_net(slot.layer, qkv, self.mixer_weights))
            activation = Activation.SILU
        else:
            mixed = mixers.attend(*slot, qkv, self.mixer_weights, self.spec.kv_source_layer is None)
            activation = Activation.SIGMOID
        if "gate" not in self.matrices:
            return mixed
        return self.ops.gated(self._project("gate", normed, lora), activation, mixed)

    def finish(self, x: Tensor, mixed: Tensor, lora: LoraPositions, per_layer_input: Tensor | None = None) -> Tensor:
        """Run the mixer's output projection and the feed-forward, which work on each position alone."""
        x = self._add_projection(x, "out", mixed, lora, "after_mixer")
        if "after_feed_forward" not in self.norms:
            return self._feed_forward(x, x, lora)
        scale = self.output_scale if per_layer_input is None else 1.0
        x = self.ops.norm(self._feed_forward(x, None, lora), self.norms["after_feed_forward"], self.eps, x, scale)
        if per_layer_input is None:
            return x
        gated = self.ops.gated(self._project("per_layer_gate", x, lora), self.spec.activation, per_layer_input)
        return self._add_projection(x, "per_layer_out", gated, lora, "after_per_layer_input", self.output_scale)

    def _feed_forward(self, x: Tensor, total: Tensor | None, lora: LoraPositions) -> Tensor:
        """Add the outputs of the MLP and of the experts to `total`."""
        ops = self.ops
        normed = self.norm("feed_forward", x)
        if self.spec.intermediate_size:
            inner = ops.gated(self._project("gate_up", normed, lora), self.spec.activation)
            if "mlp_gate" in self.matrices:
                inner = ops.gated(self._project("mlp_gate", normed, lora), Activation.SIGMOID, inner)
            total = self._add_projection(total, "down", inner, lora, "after_mlp")
        if self.experts:
            routed, inputs = (self.norm(role, x) if role in self.norms else normed for role in ("router", "experts"))
            scores = self._project("router", routed, lora)
            if "after_experts" in self.norms:
                return ops.norm(ops.experts(inputs, scores, self.experts), self.norms["after_experts"], self.eps, total)
            total = ops.experts(inputs, scores, self.experts, total)
        assert total is not None
        return total

    def _add_projection(
        self, total: Tensor | None, role: str, x: Tensor, lora: LoraPositions, norm: str, scale: float = 1.0
    ) -> Tensor:
        """Return `total` plus a projection of x, which goes through the named norm if the block has it."""
        if norm in self.norms:
            return self.ops.norm(self._project(role, x, lora), self.norms[norm], self.eps, total, scale)
        return self._project(role, x, lora, total)

    def _project(self, role: str, x: Tensor, lora: LoraPositions, residual: Tensor | None = None) -> Tensor:
        y = self.ops.linear(x, self.matrices[role], residual)
        for adapter, positions in lora.items():
            adapter.apply(self.ops, self.index, role, x, y, positions)
        return y
