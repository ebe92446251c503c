"""Builds a prediction head from its published layout. Of the target it reads only the tensors that it needs."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.cache.state import CacheSource
from draftwire.runtime.heads.head import Eagle3Head, Head, MtpHead
from draftwire.runtime.models.decoder import Decoder, Tables
from draftwire.runtime.models.model import Extension, Model
from draftwire.runtime.models.reader import Reader
from draftwire.runtime.weights.formats import Format
from draftwire.runtime.weights.reading import Weights
from draftwire.sources.files import ModelFiles, weight_files
from draftwire.sources.heads import FORMAT, VERSION, HeadSource, Layout

_PROJECTIONS = ("self_attn.q self_attn.k self_attn.v", "self_attn.o", "mlp.gate mlp.up", "mlp.down")
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


class _HeadWeights(Weights):
    """The digest is part of a checkpoint namespace, so the order of the tensors in it must never change."""

    def of_layer(self, prefix: str) -> list[str]:
        kinds = ("weight", "bias")
        names = [f"{prefix}{each}_proj.{kind}" for group in _PROJECTIONS for kind in kinds for each in group.split()]
        names += [f"{prefix}{norm}.weight" for norm in _NORMS]
        others = {name for name in self.names if name.startswith(prefix) and "hidden_norm" not in name}
        return names + sorted(others - set(names))

    def digest(self, names: Sequence[str]) -> str:
        digest = hashlib.sha256()
        for name in filter(self.__contains__, names):
            digest.update(name.encode())
            digest.update(self._load(name).data.reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def load_head(
    source: HeadSource,
    ops: Ops,
    *,
    kv_dtype: str = "float16",
    quantization: Format | None = None,
    listed: Sequence[int] | None = None,
    target: Model | None = None,
) -> tuple[Head, str]:
    """The head, and a digest of the weights that it has read. A native `target` on these ops lends its tables."""
    shared = target.tables if isinstance(target, Decoder) and target.ops is ops and not listed else None
    if source.layout is Layout.EAGLE3:
        require(not listed, "an EAGLE-3 head brings its own draft vocabulary")
        loader: _Mtp | _Eagle3 = _Eagle3(source, shared)
    else:
        loader = _Mtp(source, shared, listed)
    with ThreadPoolExecutor(1, "digest") as beside:
        digest = beside.submit(loader.weights.digest, loader.names)
        return loader.build(Reader(loader.weights, ops, quantization), kv_dtype), digest.result()


def table_names(target: ModelFiles) -> tuple[str, str]:
    """The target's embeddings and its output matrix, which may be the same tensor."""
    names = sorted(target.tensor_names(), key=len)
    embeddings = next((name for name in names if name.endswith("embed_tokens.weight")), "model.embed_tokens.weight")
    output = next((name for name in names if name.endswith("lm_head.weight")), embeddings)
    return embeddings, embeddings if target.text_config.get("tie_word_embeddings") else output


class _Mtp:
    def __init__(self, source: HeadSource, shared: Tables | None, listed: Sequence[int] | None) -> None:
        self._source, self._shared, self._listed = source, shared, listed
        if source.layout is Layout.EXTRA_LAYER:
            prefix = self._layer = f"model.layers.{source.tap_layers[0]}."
            modules = "shared_head.norm", "enorm", "hnorm", "eh_proj"
        else:
            prefix, self._layer = "mtp.", "mtp.layers.0."
            modules = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"
        self._modules = [prefix + module for module in modules]
        tables = self._tables = () if shared else table_names(source.target)
        self.weights = _HeadWeights(weight_files(source.name, lambda name: name.startswith(prefix) or name in tables))
        final, *others = (f"{module}.weight" for module in self._modules)
        self.names = [*self.weights.of_layer(self._layer), final, *tables, *others]

    def build(self, reader: Reader, kv_dtype: str) -> Head:
        source, weights, (final, *norms, join) = self._source, self.weights, self._modules
        width, config = source.target.as_target().hidden_size, source.layer
        metadata = weights.metadata(f"{join}.weight")
        require(
            metadata.get("draftwire_format") != FORMAT or metadata.get("draftwire_version") == VERSION,
            f"the head of {source.name!r} has the format version {metadata.get('draftwire_version')!r}; "
            f"this Draftwire reads version {VERSION}",
            Code.UNIMPLEMENTED,
        )
        body: CacheSource
        if config:
            body = layers = reader.layers(config, [self._layer], kv_dtype)
            final_norm, offset = reader.norm(config, final, width), config.norm_offset

            def block(rows: Sequence[Extension], x: Tensor) -> Tensor:
                return layers.norm(layers.run(rows, x), final_norm)

        else:
            from draftwire.runtime.heads.fallback_layer import TransformersLayer

            others = (join, *norms, f"{self._layer}shared_head", f"{self._layer}embed_tokens")
            own = [name for name in weights.names if name.startswith(self._layer) and not name.startswith(others)]
            tensors = {name.replace(self._layer, "layers.0."): weights.read_any(name) for name in sorted(own)}
            tensors["norm.weight"] = weights.read(f"{final}.weight", width)
            body = block = TransformersLayer.load(source.target, tensors, reader.ops)
            offset = 1 if source.layout is Layout.QWEN else 0  # its norms store their weights less one
        embedding_norm, hidden_norm = (reader.vector(name, width) + offset for name in norms)
        return MtpHead(
            ops=reader.ops,
            body=body,
            tables=self._shared or self._read_tables(reader, width),
            vocab_size=source.target.vocab_size,
            listed=torch.tensor(self._listed) if self._listed else None,
            eps=float(source.config.get("rms_norm_eps", 1e-6)),
            embedding_norm=embedding_norm,
            hidden_norm=hidden_norm,
            join=reader.linear(join, width, 2 * width),
            block=block,
        )

    def _read_tables(self, reader: Reader, width: int) -> Tables:
        config, size = self._source.layer, self._source.target.vocab_size
        stored = {name: self.weights.matrix(name, None, width)[:size] for name in self._tables}
        embeddings, output = (stored[name] for name in self._tables)
        tables = reader.tables(embeddings, output, self._listed)
        return replace(tables, scale=config.embedding_scale, cap=config.logit_cap) if config else tables


class _Eagle3:
    def __init__(self, source: HeadSource, shared: Tables | None) -> None:
        self._source, self._embeddings = source, "embed_tokens.weight"
        self.weights = weights = _HeadWeights(weight_files(source.name, pickled=True))
        self._layer = "midlayer." if "midlayer.hidden_norm.weight" in weights else "layers.0."
        fits = source.config["hidden_size"] == source.config["target_hidden_size"]
        self._shared = shared if fits and self._embeddings not in weights else None
        if self._embeddings not in weights and not self._shared:
            self._embeddings = table = table_names(source.target)[0]
            weights.add(weight_files(source.target.name, lambda name: name == table), only=table)
        norms = "input_norm", *(f"fc_norm.{tap}" for tap in range(len(source.tap_layers))), f"{self._layer}hidden_norm"
        self.names = ["lm_head.weight", "d2t", *weights.of_layer(self._layer), self._embeddings, "fc.weight", "fc.bias"]
        self.names += [f"{module}.weight" for module in (*norms, "norm")]

    def build(self, reader: Reader, kv_dtype: str) -> Head:
        source, weights, settings, config = self._source, self.weights, self._source.config, self._source.layer
        assert config
        width, tapped, taps = config.hidden_size, settings["target_hidden_size"], len(source.tap_layers)
        output = weights.matrix("lm_head.weight", None, width)
        ids = torch.arange(len(output))
        if "d2t" in weights:
            offsets = weights.read_any("d2t")
            problem = f"d2t of {source.name!r} has not one offset for each logit"
            require(offsets.shape == ids.shape, problem, Code.DATA_LOSS)
            ids = ids + offsets.long()
        ids, order = ids.sort()
        served = (ids >= 0) & (ids < source.target.vocab_size)  # the rest are padding
        require(served.any(), f"d2t of {source.name!r} leads to no token of its target", Code.DATA_LOSS)
        embeddings = output[:1] if self._shared else weights.matrix(self._embeddings, None, width)
        tables = reader.tables(embeddings, output, order[served].tolist())
        return Eagle3Head(
            ops=reader.ops,
            body=reader.layers(config, [self._layer], kv_dtype, 2 * width),  # over the embedding and the state
            tables=replace(tables, embeddings=self._shared.embeddings) if self._shared else tables,
            vocab_size=source.target.vocab_size if self._shared else len(embeddings),
            listed=ids[served],
            eps=config.norm_eps,
            join=reader.linear("fc", width, taps * tapped),
            joint_norm=reader.vector("input_norm", taps * tapped) if settings.get("norm_before_fc") else None,
            tap_norms=[reader.vector(f"fc_norm.{tap}", tapped) for tap in range(taps) if settings.get("fc_norm")],
            hidden_norm=reader.vector(f"{self._layer}hidden_norm", width),
            final_norm=reader.vector("norm", width),
            norm_before_residual=bool(settings.get("norm_before_residual")),
            norm_output=bool(settings.get("norm_output")),
        )
