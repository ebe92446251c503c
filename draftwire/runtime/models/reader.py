"""Reads a checkpoint's modules into the form that the ops want."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftwire.runtime.backends.mixers import DeltaNetWeights
from draftwire.runtime.backends.ops import Experts, Matrix, Ops
from draftwire.runtime.models.blocks import Block
from draftwire.runtime.models.decoder import Layers, Tables
from draftwire.runtime.weights.formats import Format, Stored
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.blocks import BlockSpec, DeltaNetSpec, ExpertsSpec
from draftwire.sources.config import DecoderConfig, Part, Projection


class Reader:
    def __init__(self, weights: Weights, ops: Ops, quantization: Format | None = None) -> None:
        self.weights, self.ops, self._quantization = weights, ops, quantization

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.ops.device, torch.float32, copy=True)

    def vector(self, module: str, size: int) -> Tensor:
        return self.floats(f"{module}.weight", size)

    def norm(self, config: DecoderConfig, module: str, size: int) -> Tensor:
        return self.vector(module, size) + config.norm_offset

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.matrix("", Projection(inputs, [Part(module, outputs)]))

    def matrix(self, prefix: str, projection: Projection, as_stored: bool = False) -> Matrix:
        stored, biases = [], []
        biased = any(f"{prefix}{part.module}.bias" in self.weights for part in projection.parts)
        for module, outputs, rows in projection.parts:
            whole = self.weights.matrix(f"{prefix}{module}.weight", outputs, projection.inputs)
            stored.append(whole[rows] if rows else whole)
            biases += [self.weights.read(f"{prefix}{module}.bias", outputs)[rows or slice(None)]] if biased else []
        quantization = None if as_stored else self._quantization
        return self.ops.pack(stored, torch.cat(biases) if biased else None, quantization=quantization)

    def layers(
        self, config: DecoderConfig, prefixes: Iterable[str], kv_dtype: str, mixer_inputs: int | None = None
    ) -> Layers:
        """`mixer_inputs` is for a mixer that reads more than the hidden state."""
        blocks = [self._block(config, index, prefix, mixer_inputs) for index, prefix in enumerate(prefixes)]
        return Layers(config, self.ops, blocks, getattr(torch, kv_dtype))

    def _block(self, config: DecoderConfig, index: int, prefix: str, mixer_inputs: int | None) -> Block:
        spec, hidden = config.blocks[index], config.hidden_size
        mixer, projections = spec.mixer, config.projections(spec)
        projections["qkv"] = projections["qkv"]._replace(inputs=mixer_inputs or hidden)
        # Rounding a router would send tokens to other experts, and it is small.
        matrices = {name: self.matrix(prefix, each, name == "router") for name, each in projections.items()}
        sizes = {} if isinstance(mixer, DeltaNetSpec) else dict.fromkeys(("queries", "keys"), mixer.head_dim)
        named = {role: prefix + name for role, name in spec.norms._asdict().items() if name}
        norms = {role: self.floats(name, sizes.get(role, hidden)) + config.norm_offset for role, name in named.items()}
        if "router" in norms:
            norms["router"] *= hidden**-0.5
        deltanet = None
        if isinstance(mixer, DeltaNetSpec):
            norms["heads"] = self.vector(f"{prefix}linear_attn.norm", mixer.value_dim)
            deltanet = self._deltanet(mixer, f"{prefix}linear_attn.")
        experts = self._experts(spec, spec.experts, prefix, hidden) if spec.experts else None
        scale = float(self.weights.read(prefix + spec.modules.scale, 1)) if spec.modules.scale else 1.0
        return Block(index, spec, self.ops, config.norm_eps, matrices, norms, deltanet, experts, scale)

    def _deltanet(self, spec: DeltaNetSpec, prefix: str) -> DeltaNetWeights:
        convolution = self.floats(f"{prefix}conv1d.weight", spec.channels, 1, spec.kernel)[:, 0].T.contiguous()
        rate, bias = (self.floats(prefix + name, spec.value_heads) for name in ("A_log", "dt_bias"))
        return DeltaNetWeights(convolution, -rate.exp(), bias)

    def _experts(self, block: BlockSpec, spec: ExpertsSpec, prefix: str, hidden: int) -> Experts:
        names, inner = block.modules, spec.inner
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        gate, up, down = (self.weights.experts(prefix + names.experts, k, spec.count, *v) for k, v in shapes.items())
        scales = self.floats(prefix + names.expert_scales, spec.count) if names.expert_scales else None
        return self.ops.pack_experts(
            spec, list(zip(gate, up, down, strict=True)), scales, quantization=self._quantization
        )

    def tables(self, embeddings: Stored, head: Stored, listed: Sequence[int] | None = None) -> Tables:
        """If the two are one object, the ops may keep one copy."""
        packed = self.ops.pack([head[list(listed)] if listed else head], quantization=self._quantization)
        return Tables(
            self.ops.load_embeddings(embeddings, packed if head is embeddings and not listed else None), packed
        )
