"""The shape of a native decoder, read from a config as transformers' classes read it, but without importing them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from draftwire.errors import DraftwireError, require
from draftwire.sources.blocks import AttentionSpec, BlockSpec, DeltaNetSpec
from draftwire.sources.native import FAMILIES, NESTED
from draftwire.sources.native.family import lacking, size

ROOTS = ("model.", "model.language_model.", "language_model.model.", "")
"""Where a checkpoint may keep its text model."""
TOWERS = r"(^|\.)(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
"""Finds the names of the tensors for images and sound."""

_MAX_LAYERS = 1024


class Part(NamedTuple):
    """A checkpoint's linear module, or some of its outputs."""

    module: str
    outputs: int
    rows: list[int] | None = None


class Projection(NamedTuple):
    """Modules with the same input, stacked to run as one."""

    inputs: int
    parts: list[Part]

    @property
    def outputs(self) -> int:
        return sum(len(part.rows) if part.rows else part.outputs for part in self.parts)


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm_eps: float
    norm_offset: float
    max_context: int
    tied_embeddings: bool
    embedding_scale: float
    logit_cap: float

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "DecoderConfig":
        """Raises UNIMPLEMENTED for what the blocks cannot do."""
        kind = str(stored.get("model_type"))
        lacking(kind not in FAMILIES and kind not in NESTED, f"the model type {kind!r}")
        family = FAMILIES[NESTED.get(kind, kind)]
        try:
            settings = {**family.defaults, **((stored.get("text_config") or {}) if kind in NESTED else stored)}
            lacking(settings.get("is_causal") is False, "attention that looks ahead")
            width, layers = size(settings, "hidden_size"), size(settings, "num_hidden_layers", _MAX_LAYERS)
            blocks = tuple(family.block(settings, layer) for layer in range(layers))
            stretched = [block.mixer.context for block in blocks if isinstance(block.mixer, AttentionSpec)]
            lacking(not stretched, "models with no attention")
            shared = (block.mixer == blocks[block.keys_from].mixer for block in blocks if block.keys_from is not None)
            require(all(shared), "config.json: layers that share keys and values differ in their attention")
            return cls(
                hidden_size=width,
                blocks=blocks,
                norm_eps=float(settings["rms_norm_eps"]),
                norm_offset=family.norm_offset,
                max_context=max(size(settings, "max_position_embeddings", 1 << 30), *stretched),
                tied_embeddings=bool(settings["tie_word_embeddings"] or stored.get("tie_word_embeddings")),
                embedding_scale=math.sqrt(width) if family.scaled_embeddings else 1.0,
                logit_cap=float(settings.get(family.logit_cap) or 0),
            )
        except KeyError as error:
            raise DraftwireError(f"config.json has no {error}") from None
        except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise DraftwireError(f"config.json has a value of the wrong kind: {error}") from None

    def head_layer(self, window: int = 0) -> "DecoderConfig":
        """A model of only the last attention block, which is what a prediction head is."""
        block, mixer = [(each, each.mixer) for each in self.blocks if isinstance(each.mixer, AttentionSpec)][-1]
        lacking(block.layer_input or block.keys_from is not None, "a head for blocks that depend on other blocks")
        return replace(self, blocks=(replace(block, mixer=replace(mixer, window=window)),))

    def projections(self, block: BlockSpec) -> dict[str, Projection]:
        """How a checkpoint's linear modules are joined into those that the block runs. Experts are apart."""
        hidden, names = self.hidden_size, block.modules

        def one(module: str, outputs: int, inputs: int = hidden) -> Projection:
            return Projection(inputs, [Part(module, outputs)])

        mixer = block.mixer
        found = _deltanet(hidden, mixer) if isinstance(mixer, DeltaNetSpec) else _attention(hidden, block, mixer)
        if block.inner:
            found["up"] = Projection(hidden, [Part(f"{names.dense}.{x}_proj", block.inner) for x in ("gate", "up")])
            found["down"] = one(f"{names.dense}.down_proj", hidden, block.inner)
        if names.dense_gate:
            found["dense_gate"] = one(names.dense_gate, 1)
        if block.experts:
            found["router"] = one(names.router, block.experts.count)
        if block.layer_input:
            found["input_gate"] = one("per_layer_input_gate", block.layer_input)
            found["input_out"] = one("per_layer_projection", hidden, block.layer_input)
        return found

    def active_weights(self, positions: int) -> float:
        """The blocks' weights that a pass reads, if each position chose its experts at random."""
        total = 0.0
        for block in self.blocks:
            total += sum(each.inputs * each.outputs for each in self.projections(block).values())
            if experts := block.experts:
                chosen = experts.count * (1 - (1 - experts.top_k / experts.count) ** positions)
                total += chosen * 3 * experts.inner * self.hidden_size
        return total


def _attention(hidden: int, block: BlockSpec, spec: AttentionSpec) -> dict[str, Projection]:
    width, found = spec.heads * spec.head_dim, {}
    queries = Part("self_attn.q_proj", width)
    if block.output_gate:  # each head's queries are followed by its gate
        rows = [row for row in range(2 * width) if row // spec.head_dim % 2 == 0]
        queries = Part(queries.module, 2 * width, rows)
        found["gate"] = Projection(hidden, [queries._replace(rows=[row + spec.head_dim for row in rows])])
    stored = "" if block.keys_from is not None else "kk" if block.keys_as_values else "kv"
    parts = [queries, *(Part(f"self_attn.{x}_proj", spec.kv_heads * spec.head_dim) for x in stored)]
    return found | {"qkv": Projection(hidden, parts), "out": Projection(width, [Part("self_attn.o_proj", hidden)])}


def _deltanet(hidden: int, spec: DeltaNetSpec) -> dict[str, Projection]:
    width, sizes = (
        spec.value_heads * spec.value_dim,
        {"qkv": spec.channels, "b": spec.value_heads, "a": spec.value_heads},
    )
    return {
        "qkv": Projection(hidden, [Part(f"linear_attn.in_proj_{name}", n) for name, n in sizes.items()]),
        "gate": Projection(hidden, [Part("linear_attn.in_proj_z", width)]),
        "out": Projection(width, [Part("linear_attn.out_proj", hidden)]),
    }
