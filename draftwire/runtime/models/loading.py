"""Builds a model from a checkpoint: natively if it can, and otherwise through transformers."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.models.decoder import Decoder, LayerInputs, Tables
from draftwire.runtime.models.model import Model
from draftwire.runtime.models.reader import Reader
from draftwire.runtime.models.self_check import same_bits
from draftwire.runtime.weights.formats import Format, Stored
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.config import ROOTS, TOWERS, DecoderConfig
from draftwire.sources.families import implementation
from draftwire.sources.files import ModelFiles

log = logging.getLogger(__name__)

_HEADS = ("lm_head.weight", "language_model.lm_head.weight")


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
    config = implementation(files.config)
    if isinstance(config, str):
        from draftwire.runtime.models.fallback import load_transformers_model

        model = load_transformers_model(files, ops, listed)
        held = str(model.footprint.dtype).removeprefix("torch.")
        unmet = [f"the KV dtype {kv_dtype}"] if kv_dtype != held else []
        unmet += [f"the quantization {quantization.name.lower()}"] if quantization else []
        dropped = f"; it computes in {held}, without {' or '.join(unmet)}" if unmet else ""
        log.warning("transformers runs %r, slowly and not exactly, since %s%s", files.name, config, dropped)
        return model
    weights = Weights(files.weight_files())
    reader, hidden = Reader(weights, ops, quantization), config.hidden_size
    root = next((root for root in ROOTS if f"{root}norm.weight" in weights), ROOTS[0])
    # The tables go first, so that their temporary copies are gone before the layers fill memory.
    tables, layer_inputs = _tables(reader, files, config, root, listed), None
    if width := config.blocks[0].layer_input:
        every, table = config.layers * width, f"{root}embed_tokens_per_layer.weight"
        layer_inputs = LayerInputs(
            ops.load_embeddings(_table(weights, files, table, every, "vocab_size_per_layer_input")),
            reader.linear(f"{root}per_layer_model_projection", every, hidden),
            reader.norm(config, f"{root}per_layer_projection_norm", width),
        )
    console = Console(stderr=True)
    prefixes = track(
        [f"{root}layers.{index}." for index in range(config.layers)],
        f"Loading {escape(files.name)}",
        console=console,
        transient=True,
        disable=not (progress and console.is_terminal),
    )
    body, final_norm = reader.layers(config, prefixes, kv_dtype), reader.norm(config, f"{root}norm", hidden)
    if unused := _unused(weights, config, root):
        more = f" and {len(unused) - 1} more" * (len(unused) > 1)
        log.warning("%r holds the tensor %s%s, which its config has no use for", files.name, unused[0], more)
    decoder = Decoder(body, tables, final_norm, files.vocab_size, layer_inputs)
    if ops.needs_invariance_check:
        decoder.exact = same_bits(decoder)
        if not decoder.exact:
            log.warning("on this GPU the logits of %r depend on the batch, so near-ties can differ", files.name)
    return decoder


def _table(weights: Weights, files: ModelFiles, name: str, width: int, rows: str = "vocab_size") -> Stored:
    """Without its padding."""
    table = weights.matrix(name, files.text_config.get(rows), width)
    require(
        len(table) >= files.vocab_size, f"{name} has {len(table)} rows for {files.vocab_size} tokens", Code.DATA_LOSS
    )
    return table[: files.vocab_size]


def _tables(
    reader: Reader, files: ModelFiles, config: DecoderConfig, root: str, listed: Sequence[int] | None
) -> Tables:
    """As in transformers, a tied table stands in for the other only if that one is not stored."""
    weights = reader.weights
    names = [f"{root}embed_tokens.weight", next((name for name in _HEADS if name in weights), _HEADS[0])]
    if config.tied_embeddings:
        names = [name for name in names if name in weights] or names
    first, *others = (_table(weights, files, name, config.hidden_size) for name in names)
    head = next(
        (each for each in others if each.format != first.format or not torch.equal(each.data, first.data)), first
    )
    return replace(reader.tables(first, head, listed), scale=config.embedding_scale, cap=config.logit_cap)


def _unused(weights: Weights, config: DecoderConfig, root: str) -> list[str]:
    """Leaves out the tensors that are known to have no part in a text model's logits."""
    borrowing = "|".join(str(index) for index, block in enumerate(config.blocks) if block.keys_from is not None)
    idle = rf"{TOWERS}|^mtp\.|rotary_emb\.inv_freq$|^{re.escape(root)}layers\.({borrowing})\.self_attn\.[kv]_"
    return [name for name in weights.unread() if not re.search(idle, name)]
