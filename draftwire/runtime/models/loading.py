"""Builds a model from a checkpoint: natively if it can, and otherwise through transformers."""

import contextlib
import logging
from collections.abc import Generator, Sequence

import torch

from draftwire import progress
from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.models.decoder import Decoder, EmbeddingTables, PerLayerInputs
from draftwire.runtime.models.model import Model
from draftwire.runtime.models.self_check import check_batch_invariance
from draftwire.runtime.models.weight_loader import WeightLoader
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles
from draftwire.sources.implementation import implementation
from draftwire.sources.tensor_names import TEXT_MODEL_PREFIXES, check_biases, refuse_unused

log = logging.getLogger(__name__)

_LM_HEAD_NAMES = ("lm_head.weight", "language_model.lm_head.weight")


def load_model(
    files: ModelFiles,
    ops: Ops,
    *,
    kv_dtype: str = "auto",
    quantization: WeightFormat | None = None,
    draft_vocab: Sequence[int] | None = None,
) -> Model:
    """Load a model onto a backend. With `draft_vocab`, which is for drafters, it has logits for only those tokens."""
    config = implementation(files.config)
    if isinstance(config, str):
        from draftwire.runtime.models.fallback import load_transformers_model

        model = load_transformers_model(files, ops, draft_vocab)
        used_dtype = str(model.footprint.dtype).removeprefix("torch.")
        ignored = [f"the KV dtype {kv_dtype}"] if kv_dtype not in ("auto", used_dtype) else []
        ignored += [f"the quantization {quantization.name.lower()}"] if quantization else []
        note = f"; it computes in {used_dtype}, without {' or '.join(ignored)}" if ignored else ""
        log.warning("transformers runs %r, slowly and not exactly, since %s%s", files.name, config, note)
        return model
    weights = WeightFiles(files.weight_files())
    loader = WeightLoader(weights, ops, quantization)
    hidden = config.hidden_size
    prefix = next(
        (prefix for prefix in TEXT_MODEL_PREFIXES if f"{prefix}norm.weight" in weights), TEXT_MODEL_PREFIXES[0]
    )
    check_biases(files.name, weights.names, config, prefix, is_gguf=bool(files.config.get("gguf")))
    # The tables go first, so that their temporary copies are gone before the layers fill memory.
    tables = _load_tables(loader, files, config, prefix, draft_vocab)
    per_layer_inputs = None
    if spec := config.blocks[0].per_layer_input:
        width = config.num_layers * spec.size
        table = _read_table(weights, files, f"{prefix}{spec.embeddings}.weight", width, "vocab_size_per_layer_input")
        per_layer_inputs = PerLayerInputs(
            ops.load_embeddings(table),
            loader.linear(prefix + spec.input_projection, width, hidden),
            loader.norm(config, prefix + spec.input_norm, spec.size),
        )
    prefixes = _with_progress(files.name, [f"{prefix}layers.{index}." for index in range(config.num_layers)])
    with contextlib.closing(prefixes):
        body = loader.layers(config, prefixes, ops.best_kv_dtype if kv_dtype == "auto" else kv_dtype)
    final_norm = loader.norm(config, f"{prefix}norm", hidden)
    refuse_unused(files.name, _unread_tensors(weights, config, prefix))
    decoder = Decoder(body, tables, final_norm, files.vocab_size, per_layer_inputs)
    if ops.needs_invariance_check:
        decoder.exact = check_batch_invariance(decoder)
        if not decoder.exact:
            log.warning("on this GPU the logits of %r depend on the batch, so near-ties can differ", files.name)
    return decoder


def _with_progress(model: str, prefixes: Sequence[str]) -> Generator[str, None, None]:
    with progress.task(f"Loading {model}", len(prefixes)) as advance:
        for prefix in prefixes:
            yield prefix
            advance(1)


def _read_table(
    weights: WeightFiles, files: ModelFiles, name: str, width: int, rows: str = "vocab_size"
) -> StoredMatrix:
    """Read an embedding table or an LM head, without its padding rows."""
    table = weights.matrix(name, files.text_config.get(rows), width)
    require(
        len(table) >= files.vocab_size, f"{name} has {len(table)} rows for {files.vocab_size} tokens", Code.DATA_LOSS
    )
    return table[: files.vocab_size]


def _load_tables(
    loader: WeightLoader, files: ModelFiles, config: DecoderConfig, prefix: str, draft_vocab: Sequence[int] | None
) -> EmbeddingTables:
    """Load the embeddings and the LM head. As in transformers, a tied one is shared only if one is not stored."""
    weights = loader.weights
    names = [
        f"{prefix}embed_tokens.weight",
        next((name for name in _LM_HEAD_NAMES if name in weights), _LM_HEAD_NAMES[0]),
    ]
    if config.tied_embeddings:
        names = [name for name in names if name in weights] or names
    first, *others = (_read_table(weights, files, name, config.hidden_size) for name in names)
    distinct = [each for each in others if each.format != first.format or not torch.equal(each.data, first.data)]
    head = distinct[0] if distinct else first
    return loader.tables(first, head, config.scales, draft_vocab)


def _unread_tensors(weights: WeightFiles, config: DecoderConfig, prefix: str) -> list[str]:
    """Return the tensors that were not read, apart from the keys and values of layers that share another's."""
    sharing = [index for index, block in enumerate(config.blocks) if block.kv_source_layer is not None]
    spare = tuple(f"{prefix}layers.{index}.self_attn.{half}_" for index in sharing for half in "kv")
    return [name for name in weights.unread() if not name.startswith(spare)]
