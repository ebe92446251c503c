"""Builds a prediction head from its published layout. Of the target it reads only the tensors that it needs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.state import CacheSource
from draftwire.runtime.heads.head import Eagle3Head, Head, MtpHead
from draftwire.runtime.models.model import Extension
from draftwire.runtime.models.reader import Reader
from draftwire.runtime.weights.formats import Format
from draftwire.runtime.weights.reading import DigestedWeights
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import weight_files
from draftwire.sources.heads import FORMAT, VERSION, HeadSource, Layout


def load_head(
    source: HeadSource,
    ops: Ops,
    *,
    kv_dtype: str = "float16",
    quantization: Format | None = None,
    listed: Sequence[int] | None = None,
) -> tuple[Head, str]:
    """The head, and a digest of all the weights that it holds."""
    if source.layout is Layout.EAGLE3:
        require(not listed, "an EAGLE-3 head brings its own draft vocabulary")
        reader = Reader(weights := DigestedWeights(weight_files(source.name)), ops, quantization)
        return _eagle3(source, reader, weights, kv_dtype), weights.digest.hexdigest()
    prefix = f"model.layers.{source.tap_layers[0]}." if source.layout is Layout.EXTRA_LAYER else "mtp."
    embeddings, output = _table_names(source)
    files = weight_files(source.name, lambda name: name.startswith(prefix) or name in (embeddings, output))
    reader = Reader(weights := DigestedWeights(files), ops, quantization)
    return _mtp(source, reader, prefix, (embeddings, output), kv_dtype, listed), weights.digest.hexdigest()


def _table_names(source: HeadSource) -> tuple[str, str]:
    """The target's embeddings and its output matrix, which may be the same tensor."""
    names = sorted(source.target.tensor_names(), key=len)
    embeddings = next((name for name in names if name.endswith("embed_tokens.weight")), "model.embed_tokens.weight")
    output = next((name for name in names if name.endswith("lm_head.weight")), embeddings)
    return embeddings, embeddings if source.target.config.get("tie_word_embeddings") else output


def _mtp(
    source: HeadSource, reader: Reader, prefix: str, names: tuple[str, str], kv_dtype: str, listed: Sequence[int] | None
) -> Head:
    weights, ops, width = reader.weights, reader.ops, source.target.as_target().hidden_size
    if source.layout is Layout.EXTRA_LAYER:
        layer, (join, *norms, final) = prefix, ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    else:
        layer, (join, *norms, final) = "mtp.layers.0.", ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    metadata = weights.metadata(f"{prefix}{join}.weight")
    require(
        metadata.get("draftwire_format") != FORMAT or metadata.get("draftwire_version") == VERSION,
        f"the head of {source.name!r} has the format version {metadata.get('draftwire_version')!r}; "
        f"this Draftwire reads version {VERSION}",
        Code.UNIMPLEMENTED,
    )
    body: CacheSource
    offset = 1.0 if source.layout is Layout.QWEN else 0.0  # norms store their weights less this
    if source.layout is Layout.NATIVE:
        config = DecoderConfig.parse(source.target.config).head_layer()
        body = layers = reader.layers(config, [layer], kv_dtype)
        final_norm, offset = reader.norm(config, prefix + final, width), config.norm_offset

        def block(rows: Sequence[Extension], x: Tensor) -> Tensor:
            return layers.norm(layers.run(rows, x), final_norm)

    else:
        from draftwire.runtime.heads.fallback_layer import TransformersLayer

        others = tuple(prefix + module for module in (join, *norms, "shared_head", "embed_tokens"))
        own = [name for name in weights.files if name.startswith(layer) and not name.startswith(others)]
        tensors = {name.replace(layer, "layers.0."): weights.read_any(name) for name in sorted(own)}
        tensors["norm.weight"] = weights.read(f"{prefix}{final}.weight", width)
        body = block = TransformersLayer.load(source.target, tensors, ops)
    embeddings, output = (weights.matrix(name, None, width)[: source.target.vocab_size] for name in names)
    embedding_norm, hidden_norm = (reader.vector(prefix + name, width) + offset for name in norms)
    return MtpHead(
        ops=ops,
        body=body,
        tables=reader.tables(embeddings, output, listed),
        listed=torch.tensor(listed) if listed else None,
        eps=float(source.config.get("rms_norm_eps", 1e-6)),
        embedding_norm=embedding_norm,
        hidden_norm=hidden_norm,
        join=reader.linear(prefix + join, width, 2 * width),
        block=block,
    )


def _eagle3(source: HeadSource, reader: Reader, weights: DigestedWeights, kv_dtype: str) -> Head:
    settings, config = source.config, DecoderConfig.parse(source.config)
    width, tapped, taps = config.hidden_size, settings["target_hidden_size"], len(source.tap_layers)
    layer = "midlayer." if "midlayer.hidden_norm.weight" in weights else "layers.0."
    embeddings = "embed_tokens.weight"
    if embeddings not in weights:
        embeddings = _table_names(source)[0]
        weights.add(weight_files(source.target.name, lambda name: name == embeddings), only=embeddings)
    output = weights.matrix("lm_head.weight", None, width)
    ids = torch.arange(len(output))
    if "d2t" in weights:
        offsets = weights.read_any("d2t")
        require(offsets.shape == ids.shape, f"d2t of {source.name!r} has not one offset for each logit", Code.DATA_LOSS)
        ids = ids + offsets.long()
    ids, order = ids.sort()
    served = (ids >= 0) & (ids < source.target.vocab_size)  # the rest are padding
    require(served.any(), f"d2t of {source.name!r} leads to no token of its target", Code.DATA_LOSS)
    return Eagle3Head(
        ops=reader.ops,
        body=reader.layers(config, [layer], kv_dtype, 2 * width),  # it attends over the embedding and the state
        tables=reader.tables(weights.matrix(embeddings, None, width), output, order[served].tolist()),
        listed=ids[served],
        eps=config.norm_eps,
        join=reader.linear("fc", width, taps * tapped),
        joint_norm=reader.vector("input_norm", taps * tapped) if settings.get("norm_before_fc") else None,
        tap_norms=[reader.vector(f"fc_norm.{tap}", tapped) for tap in range(taps) if settings.get("fc_norm")],
        hidden_norm=reader.vector(f"{layer}hidden_norm", width),
        final_norm=reader.vector("norm", width),
        norm_before_residual=bool(settings.get("norm_before_residual")),
        norm_output=bool(settings.get("norm_output")),
    )
