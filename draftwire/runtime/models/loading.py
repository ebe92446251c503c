"""Builds a model from a Hugging Face checkpoint: natively if it can, and otherwise through transformers."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from torch import Tensor

from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.models.decoder import Decoder, Layer, Layers, Tables
from draftwire.runtime.models.model import Model
from draftwire.runtime.models.projections import Projection, projections
from draftwire.runtime.weights.formats import Format, Stored
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.config import DecoderConfig
from draftwire.sources.families import native_config
from draftwire.sources.files import ModelFiles


class Reader:
    """Reads a checkpoint's modules into the form that the ops want."""

    def __init__(self, weights: Weights, ops: Ops, quantization: Format | None = None) -> None:
        self.weights, self.ops, self._quantization = weights, ops, quantization

    def vector(self, module: str, size: int) -> Tensor:
        return self.weights.read(f"{module}.weight", size).to(self.ops.device, torch.float32, copy=True)

    def matrix(self, prefix: str, projection: Projection) -> Matrix:
        parts = {prefix + module: outputs for module, outputs in projection.parts.items()}
        stored = [self.weights.matrix(f"{name}.weight", n, projection.inputs) for name, n in parts.items()]
        bias = None
        if any(f"{name}.bias" in self.weights for name in parts):
            bias = torch.cat([self.weights.read(f"{name}.bias", n) for name, n in parts.items()])
        return self.ops.pack(stored, bias, quantization=self._quantization)

    def layers(
        self,
        config: DecoderConfig,
        prefixes: Iterable[str],
        kv_dtype: str,
        shapes: Callable[[DecoderConfig], Mapping[str, Projection]] = projections,
    ) -> Layers:
        def layer(index: int, prefix: str) -> Layer:
            return Layer(
                index=index,
                matrices={name: self.matrix(prefix, projection) for name, projection in shapes(config).items()},
                attention_norm=self.vector(f"{prefix}input_layernorm", config.hidden_size),
                mlp_norm=self.vector(f"{prefix}post_attention_layernorm", config.hidden_size),
                q_norm=self.vector(f"{prefix}self_attn.q_norm", config.head_dim) if config.qk_norm else None,
                k_norm=self.vector(f"{prefix}self_attn.k_norm", config.head_dim) if config.qk_norm else None,
            )

        layers = [layer(index, prefix) for index, prefix in enumerate(prefixes)]
        return Layers(config, self.ops, self.ops.kv_layout(config, getattr(torch, kv_dtype)), layers)

    def tables(self, embeddings: Stored, head: Stored, listed: Sequence[int] | None = None) -> Tables:
        packed = self.ops.pack([head[list(listed)] if listed else head], quantization=self._quantization)
        return Tables(self.ops.keep_table(embeddings), packed)


def load_model(
    files: ModelFiles,
    ops: Ops,
    *,
    kv_dtype: str = "float16",
    quantization: Format | None = None,
    listed: Sequence[int] | None = None,
    progress: bool = False,
) -> Model:
    """`listed`, which keeps only those tokens' logits, is for drafters."""
    config = native_config(files.config)
    if config is None:
        from draftwire.runtime.models.fallback import load_transformers_model

        return load_transformers_model(files, ops, listed)
    weights = Weights(files.weight_files())
    reader, root = Reader(weights, ops, quantization), "model." if "model.norm.weight" in weights else ""

    def table(name: str) -> Stored:
        return weights.matrix(name, files.config.get("vocab_size"), config.hidden_size)[: files.vocab_size]

    # The tables go first, so that their temporary copies are gone before the layers fill memory.
    embeddings = f"{root}embed_tokens.weight"
    tables = reader.tables(table(embeddings), table(embeddings if config.tied_embeddings else "lm_head.weight"), listed)
    console = Console(stderr=True)
    prefixes = track(
        [f"{root}layers.{index}." for index in range(config.layers)],
        f"Loading {escape(files.name)}",
        console=console,
        transient=True,
        disable=not (progress and console.is_terminal),
    )
    return Decoder(reader.layers(config, prefixes, kv_dtype), tables, reader.vector(f"{root}norm", config.hidden_size))
