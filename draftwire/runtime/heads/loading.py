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
from draftwire.runtime.models.decoder import Decoder, EmbeddingTables
from draftwire.runtime.models.model import Model, RowInput
from draftwire.runtime.models.weight_loader import WeightLoader
from draftwire.runtime.weights.formats import WeightFormat
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.blocks import Scales
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import FORMAT, VERSION, HeadLayout, HeadSource
from draftwire.sources.locating import weight_files

_PROJECTIONS = ("self_attn.q self_attn.k self_attn.v", "self_attn.o", "mlp.gate mlp.up", "mlp.down")
_NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")


class _HeadWeightFiles(WeightFiles):
    """A head's tensors and their digest. That is part of a checkpoint namespace, so its order must never change."""

    def layer_names(self, prefix: str) -> list[str]:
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
    quantization: WeightFormat | None = None,
    draft_vocab: Sequence[int] | None = None,
    target: Model | None = None,
) -> tuple[Head, str]:
    """Return the head and a digest of its weights. It shares the embeddings of a native `target` on the same ops."""
    shared = target.tables if isinstance(target, Decoder) and target.ops is ops and not draft_vocab else None
    if source.layout is HeadLayout.EAGLE3:
        require(not draft_vocab, "an EAGLE-3 head brings its own draft vocabulary")
        builder: _MtpBuilder | _Eagle3Builder = _Eagle3Builder(source, shared)
    else:
        builder = _MtpBuilder(source, shared, draft_vocab)
    with ThreadPoolExecutor(1, "digest") as executor:
        digest = executor.submit(builder.weights.digest, builder.names)
        return builder.build(WeightLoader(builder.weights, ops, quantization), kv_dtype), digest.result()


def table_names(target: ModelFiles) -> tuple[str, str]:
    """Return the names of the target's embeddings and LM head, which may be the same tensor."""
    names = sorted(target.tensor_names(), key=len)
    embeddings = next((name for name in names if name.endswith("embed_tokens.weight")), "model.embed_tokens.weight")
    output = next((name for name in names if name.endswith("lm_head.weight")), embeddings)
    return embeddings, embeddings if target.text_config.get("tie_word_embeddings") else output


class _MtpBuilder:
    def __init__(self, source: HeadSource, shared: EmbeddingTables | None, draft_vocab: Sequence[int] | None) -> None:
        self._source = source
        self._shared = shared
        self._draft_vocab = draft_vocab
        if source.layout is HeadLayout.EXTRA_LAYER:
            prefix = self._layer = f"model.layers.{source.tap_layers[0]}."
            modules = "shared_head.norm", "enorm", "hnorm", "eh_proj"
        else:
            prefix, self._layer = "mtp.", "mtp.layers.0."
            modules = "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc"
        self._modules = [prefix + module for module in modules]
        tables = self._tables = () if shared else table_names(source.target)
        self.weights = _HeadWeightFiles(
            weight_files(source.name, lambda name: name.startswith(prefix) or name in tables)
        )
        final, *others = (f"{module}.weight" for module in self._modules)
        self.names = [*self.weights.layer_names(self._layer), final, *tables, *others]

    def build(self, loader: WeightLoader, kv_dtype: str) -> Head:
        source, weights = self._source, self.weights
        final, *norms, fc = self._modules
        width, config = source.target.as_target().hidden_size, source.layer
        metadata = weights.metadata(f"{fc}.weight")
        require(
            metadata.get("draftwire_format") != FORMAT or metadata.get("draftwire_version") == VERSION,
            f"the head of {source.name!r} has the format version {metadata.get('draftwire_version')!r}; "
            f"this Draftwire reads version {VERSION}",
            Code.UNIMPLEMENTED,
        )
        body: CacheSource
        if config:
            body = layers = loader.layers(config, [self._layer], kv_dtype)
            final_norm, offset = loader.norm(config, final, width), config.norm_offset

            def block(rows: Sequence[RowInput], x: Tensor) -> Tensor:
                return layers.norm(layers.run_single_block(rows, x), final_norm)

        else:
            from draftwire.runtime.heads.fallback_layer import TransformersLayer

            others = (fc, *norms, f"{self._layer}shared_head", f"{self._layer}embed_tokens")
            own = [name for name in weights.names if name.startswith(self._layer) and not name.startswith(others)]
            tensors = {name.replace(self._layer, "layers.0."): weights.read_unchecked(name) for name in sorted(own)}
            tensors["norm.weight"] = weights.read(f"{final}.weight", width)
            body = block = TransformersLayer.load(source.target, tensors, loader.ops)
            offset = 1 if source.layout is HeadLayout.QWEN else 0  # Qwen3.5 stores each norm's weight minus one
        embedding_norm, hidden_norm = (loader.vector(name, width) + offset for name in norms)
        return MtpHead(
            ops=loader.ops,
            body=body,
            tables=self._shared or self._read_tables(loader, width),
            vocab_size=source.target.vocab_size,
            draft_vocab=torch.tensor(self._draft_vocab) if self._draft_vocab else None,
            eps=float(source.config.get("rms_norm_eps", 1e-6)),
            embedding_norm=embedding_norm,
            hidden_norm=hidden_norm,
            fc=loader.linear(fc, width, 2 * width),
            block=block,
        )

    def _read_tables(self, loader: WeightLoader, width: int) -> EmbeddingTables:
        config, size = self._source.layer, self._source.target.vocab_size
        stored = {name: self.weights.matrix(name, None, width)[:size] for name in self._tables}
        embeddings, output = (stored[name] for name in self._tables)
        return loader.tables(embeddings, output, config.scales if config else Scales(), self._draft_vocab)


class _Eagle3Builder:
    def __init__(self, source: HeadSource, shared: EmbeddingTables | None) -> None:
        self._source = source
        self._embeddings = "embed_tokens.weight"
        self.weights = weights = _HeadWeightFiles(weight_files(source.name, pickled=True))
        self._layer = "midlayer." if "midlayer.hidden_norm.weight" in weights else "layers.0."
        same_width = source.config["hidden_size"] == source.config["target_hidden_size"]
        self._shared = shared if same_width and self._embeddings not in weights else None
        if self._embeddings not in weights and not self._shared:
            self._embeddings = table = table_names(source.target)[0]
            weights.add(weight_files(source.target.name, lambda name: name == table), only=table)
        norms = "input_norm", *(f"fc_norm.{tap}" for tap in range(len(source.tap_layers))), f"{self._layer}hidden_norm"
        self.names = ["lm_head.weight", "d2t", *weights.layer_names(self._layer), self._embeddings]
        self.names += ["fc.weight", "fc.bias", *(f"{module}.weight" for module in (*norms, "norm"))]

    def build(self, loader: WeightLoader, kv_dtype: str) -> Head:
        source, weights, settings, config = self._source, self.weights, self._source.config, self._source.layer
        assert config
        width, tapped, taps = config.hidden_size, settings["target_hidden_size"], len(source.tap_layers)
        output = weights.matrix("lm_head.weight", None, width)
        ids = torch.arange(len(output))
        if "d2t" in weights:
            offsets = weights.read_unchecked("d2t")
            problem = f"d2t of {source.name!r} has not one offset for each logit"
            require(offsets.shape == ids.shape, problem, Code.DATA_LOSS)
            ids = ids + offsets.long()
        ids, order = ids.sort()
        served = (ids >= 0) & (ids < source.target.vocab_size)  # the rest are padding
        require(served.any(), f"d2t of {source.name!r} leads to no token of its target", Code.DATA_LOSS)
        embeddings = output[:1] if self._shared else weights.matrix(self._embeddings, None, width)
        tables = loader.tables(embeddings, output, Scales(), order[served].tolist())
        return Eagle3Head(
            ops=loader.ops,
            body=loader.layers(config, [self._layer], kv_dtype, 2 * width),  # over the embedding and the state
            tables=replace(tables, embeddings=self._shared.embeddings) if self._shared else tables,
            vocab_size=source.target.vocab_size if self._shared else len(embeddings),
            draft_vocab=ids[served],
            eps=config.norm_eps,
            fc=loader.linear("fc", width, taps * tapped),
            joint_norm=loader.vector("input_norm", taps * tapped) if settings.get("norm_before_fc") else None,
            tap_norms=[loader.vector(f"fc_norm.{tap}", tapped) for tap in range(taps) if settings.get("fc_norm")],
            hidden_norm=loader.vector(f"{self._layer}hidden_norm", width),
            final_norm=loader.vector("norm", width),
            norm_before_residual=bool(settings.get("norm_before_residual")),
            norm_output=bool(settings.get("norm_output")),
        )
