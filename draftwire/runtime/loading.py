"""Builds a decoder from a Hugging Face checkpoint."""

from collections.abc import Sequence

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track
from torch import Tensor

from draftwire.model_files import ModelFiles
from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.decoder import Decoder, Layer
from draftwire.runtime.kv_cache import KVLayout
from draftwire.runtime.ops import Matrix, Ops
from draftwire.runtime.projections import Projection, projections
from draftwire.runtime.weights import Weights


def load_decoder(
    files: ModelFiles,
    ops: Ops,
    *,
    kv_dtype: str = "float16",
    int8: bool = False,
    listed: Sequence[int] | None = None,
    progress: bool = False,
) -> Decoder:
    """`int8` and `listed`, which keeps only those tokens' logits, are for drafters."""
    config = DecoderConfig.parse(files.config)
    weights = Weights(files.weight_files())
    root = "model." if "model.norm.weight" in weights else ""

    def vector(name: str, size: int) -> Tensor:
        return weights.read(f"{root}{name}.weight", size).to(ops.device, torch.float32, copy=True)

    def matrix(prefix: str, projection: Projection) -> Matrix:
        parts = {f"{root}{prefix}.{module}": outputs for module, outputs in projection.parts.items()}
        stored = [weights.read(f"{name}.weight", n, projection.inputs) for name, n in parts.items()]
        bias = None
        if any(f"{name}.bias" in weights for name in parts):
            bias = torch.cat([weights.read(f"{name}.bias", n) for name, n in parts.items()])
        return ops.pack(stored, bias, int8=int8)

    def layer(index: int) -> Layer:
        prefix = f"layers.{index}"
        return Layer(
            index=index,
            matrices={name: matrix(prefix, projection) for name, projection in projections(config).items()},
            attention_norm=vector(f"{prefix}.input_layernorm", config.hidden_size),
            mlp_norm=vector(f"{prefix}.post_attention_layernorm", config.hidden_size),
            q_norm=vector(f"{prefix}.self_attn.q_norm", config.head_dim) if config.qk_norm else None,
            k_norm=vector(f"{prefix}.self_attn.k_norm", config.head_dim) if config.qk_norm else None,
        )

    def table(name: str) -> Tensor:
        return weights.read(name, files.config.get("vocab_size"), config.hidden_size)[: files.vocab_size]

    # The tables go first, so that their temporary copies are gone before the layers fill memory.
    embedding_name = f"{root}embed_tokens.weight"
    embeddings = table(embedding_name).to(ops.device, copy=True)
    unpacked = embeddings if config.tied_embeddings else table("lm_head.weight")
    head = ops.pack([unpacked[list(listed)] if listed else unpacked], int8=int8)
    del unpacked
    console = Console(stderr=True)
    indices = track(
        range(config.layers),
        f"Loading {escape(files.name)}",
        console=console,
        transient=True,
        disable=not (progress and console.is_terminal),
    )
    layout = KVLayout(config.layers, config.kv_heads, config.head_dim, getattr(torch, kv_dtype), ops.device)
    return Decoder(config, ops, layout, embeddings, [*map(layer, indices)], vector("norm", config.hidden_size), head)
