"""Loads a checkpoint's modules into the form that a backend's ops take."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from draftwire.runtime.backends.mixers import AttentionWeights, DeltaNetWeights
from draftwire.runtime.backends.ops import Experts, Matrix, Ops
from draftwire.runtime.models.blocks import DecoderBlock
from draftwire.runtime.models.decoder import BlockStack, EmbeddingTables
from draftwire.runtime.weights.experts import read_experts
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.blocks import DeltaNetSpec, ExpertsSpec, ModuleNames, Scales
from draftwire.sources.config import DecoderConfig, LinearModule, Projection


class WeightLoader:
    def __init__(self, weights: WeightFiles, ops: Ops, quantization: WeightFormat | None = None) -> None:
        self.weights = weights
        self.ops = ops
        self._quantization = quantization

    def floats(self, name: str, *shape: int) -> Tensor:
        return self.weights.read(name, *shape).to(self.ops.device, torch.float32, copy=True)

    def vector(self, module: str, size: int) -> Tensor:
        return self.floats(f"{module}.weight", size)

    def norm(self, config: DecoderConfig, module: str, size: int) -> Tensor:
        return self.vector(module, size) + config.norm_offset

    def linear(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.matrix("", Projection(inputs, [LinearModule(module, outputs)]))

    def matrix(self, prefix: str, projection: Projection, quantize: bool = True) -> Matrix:
        """Pack a projection's modules into one matrix."""
        parts, biases = [], []
        has_bias = any(f"{prefix}{module.name}.bias" in self.weights for module in projection.modules)
        for name, outputs, rows in projection.modules:
            whole = self.weights.matrix(f"{prefix}{name}.weight", outputs, projection.inputs)
            parts.append(whole[rows] if rows else whole)
            if has_bias:
                biases.append(self.weights.read(f"{prefix}{name}.bias", outputs)[rows or slice(None)])
        quantization = self._quantization if quantize else None
        return self.ops.pack(parts, torch.cat(biases) if has_bias else None, quantization=quantization)

    def layers(
        self, config: DecoderConfig, prefixes: Iterable[str], kv_dtype: str, mixer_inputs: int | None = None
    ) -> BlockStack:
        """Load one block for each prefix. `mixer_inputs` is for a mixer that reads more than the hidden state."""
        blocks = [self._block(config, index, prefix, mixer_inputs) for index, prefix in enumerate(prefixes)]
        return BlockStack(config, self.ops, blocks, getattr(torch, kv_dtype))

    def _block(self, config: DecoderConfig, index: int, prefix: str, mixer_inputs: int | None) -> DecoderBlock:
        spec, hidden = config.blocks[index], config.hidden_size
        mixer, names = spec.mixer, spec.modules
        projections = config.projections(spec)
        projections["qkv"] = projections["qkv"]._replace(inputs=mixer_inputs or hidden)
        # A quantised router would send tokens to other experts, and it is small.
        matrices = {role: self.matrix(prefix, each, quantize=role != "router") for role, each in projections.items()}
        sizes = {} if isinstance(mixer, DeltaNetSpec) else dict.fromkeys(("queries", "keys"), mixer.head_dim)
        named = {role: prefix + name for role, name in spec.norms._asdict().items() if name}
        norms = {role: self.floats(name, sizes.get(role, hidden)) + config.norm_offset for role, name in named.items()}
        if "router" in norms:
            norms["router"] *= hidden**-0.5
        mixer_weights: AttentionWeights | DeltaNetWeights
        if isinstance(mixer, DeltaNetSpec):
            norms["heads"] = self.vector(f"{prefix}{names.deltanet}.norm", mixer.value_dim)
            mixer_weights = self._deltanet(mixer, f"{prefix}{names.deltanet}.")
        else:
            sinks = self.floats(prefix + names.sinks, mixer.heads) if names.sinks else None
            mixer_weights = AttentionWeights(norms.get("queries"), norms.get("keys"), sinks)
        experts = self._experts(spec.experts, names, prefix, hidden) if spec.experts else None
        scale = float(self.weights.read(prefix + names.output_scale, 1)) if names.output_scale else 1.0
        eps = config.norm_eps / config.scales.residual**2  # see `BlockStack.scale_input`
        return DecoderBlock(index, spec, self.ops, eps, matrices, norms, mixer_weights, experts, scale)

    def _deltanet(self, spec: DeltaNetSpec, prefix: str) -> DeltaNetWeights:
        convolution = self.floats(f"{prefix}conv1d.weight", spec.channels, 1, spec.kernel)[:, 0].T.contiguous()
        log_rate, bias = (self.floats(prefix + name, spec.value_heads) for name in ("A_log", "dt_bias"))
        return DeltaNetWeights(convolution, -log_rate.exp(), bias)

    def _experts(self, spec: ExpertsSpec, names: ModuleNames, prefix: str, hidden: int) -> Experts:
        matrices = read_experts(self.weights, prefix, names, spec, hidden)
        scales = self.floats(prefix + names.expert_scales, spec.num_experts) if names.expert_scales else None
        return self.ops.pack_experts(spec, matrices, scales, quantization=self._quantization)

    def tables(
        self, embeddings: StoredMatrix, lm_head: StoredMatrix, scales: Scales, draft_vocab: Sequence[int] | None = None
    ) -> EmbeddingTables:
        """Load the embeddings and the LM head. If they are one object, the backend may keep one copy."""
        packed = self.ops.pack(
            [lm_head[list(draft_vocab)] if draft_vocab else lm_head], quantization=self._quantization
        )
        is_tied = lm_head is embeddings and not draft_vocab
        return EmbeddingTables(self.ops.load_embeddings(embeddings, packed if is_tied else None), packed, scales)
