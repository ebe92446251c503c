"""Reads a config.json into the description of a native decoder, as transformers reads it but without importing it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from draftwire.errors import DraftwireError, require
from draftwire.sources.blocks import AttentionSpec, BlockSpec, DeltaNetSpec, Scales, unsupported_if
from draftwire.sources.families import BY_MODEL_TYPE, BY_MULTIMODAL_TYPE
from draftwire.sources.family import Family, HfConfig

_MAX_LAYERS = 1024


class LinearModule(NamedTuple):
    """A linear module of a checkpoint."""

    name: str
    outputs: int
    rows: list[int] | None = None  # if only some of its outputs are used


class Projection(NamedTuple):
    """Linear modules with the same input, whose rows are concatenated so that they run as one matrix."""

    inputs: int
    modules: list[LinearModule]

    @property
    def outputs(self) -> int:
        return sum(len(module.rows) if module.rows else module.outputs for module in self.modules)


@dataclass(frozen=True, eq=False)
class DecoderConfig:
    hidden_size: int
    blocks: tuple[BlockSpec, ...]
    norm_eps: float
    norm_offset: float
    max_context: int
    tied_embeddings: bool
    scales: Scales
    biased_roles: frozenset[str]  # of `projections`; a DeltaNet's never have a bias

    @property
    def num_layers(self) -> int:
        return len(self.blocks)

    @classmethod
    def parse(cls, stored: dict[str, Any]) -> "DecoderConfig":
        """Read a config.json. Raise UNIMPLEMENTED if it needs a feature that the native decoder lacks."""
        try:
            family, text_config = _find_family(stored)
            config = HfConfig({**family.defaults, **text_config})
            unsupported_if(config.get("is_causal") is False, "bidirectional attention")
            hidden_size = config.size("hidden_size")
            num_layers = config.size("num_hidden_layers", _MAX_LAYERS)
            max_positions = config.size("max_position_embeddings", 1 << 30)
            blocks = tuple(family.read_block(config, layer) for layer in range(num_layers))
            scaled_contexts = [block.mixer.scaled_context for block in blocks if isinstance(block.mixer, AttentionSpec)]
            unsupported_if(not scaled_contexts, "models with no attention")
            for block in blocks:
                matches = block.kv_source_layer is None or block.mixer == blocks[block.kv_source_layer].mixer
                require(matches, "config.json: layers that share keys and values differ in their attention")
            return cls(
                hidden_size=hidden_size,
                blocks=blocks,
                norm_eps=config.norm_eps,
                norm_offset=family.norm_offset,
                max_context=max(scaled_contexts) or max_positions,
                tied_embeddings=bool(config["tie_word_embeddings"] or stored.get("tie_word_embeddings")),
                scales=family.read_scales(config),
                biased_roles=frozenset(family.biased_roles(config)),
            )
        except KeyError as error:
            raise DraftwireError(f"config.json has no {error}") from None
        except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise DraftwireError(f"config.json has a value of the wrong kind: {error}") from None

    def head_layer(self, window: int = 0) -> "DecoderConfig":
        """Return the config of a prediction head, which is a model of only the last attention block."""
        block, mixer = [(each, each.mixer) for each in self.blocks if isinstance(each.mixer, AttentionSpec)][-1]
        depends_on_others = block.per_layer_input or block.kv_source_layer is not None
        unsupported_if(depends_on_others, "a head for blocks that depend on other blocks")
        return replace(self, blocks=(replace(block, mixer=replace(mixer, window=window)),))

    def projections(self, block: BlockSpec) -> dict[str, Projection]:
        """Return the matrices that a block runs, by their role. The experts are not among them."""
        hidden, names, mixer = self.hidden_size, block.modules, block.mixer
        found = _deltanet(hidden, block, mixer) if isinstance(mixer, DeltaNetSpec) else _attention(hidden, block, mixer)
        if mlp_size := block.intermediate_size:
            found["gate_up"] = _projection(hidden, names.gate_up, [mlp_size, mlp_size])
            found["down"] = _projection(mlp_size, [names.down], [hidden])
        if names.mlp_gate:
            found["mlp_gate"] = _projection(hidden, [names.mlp_gate], [1])
        if block.experts:
            found["router"] = _projection(hidden, [names.router], [block.experts.num_experts])
        if per_layer := block.per_layer_input:
            found["per_layer_gate"] = _projection(hidden, [per_layer.gate], [per_layer.size])
            found["per_layer_out"] = _projection(per_layer.size, [per_layer.out], [hidden])
        return found

    def state_bytes(self, tokens: int) -> int:
        """Estimate the state of a row of so many tokens, with a KV cache of 16 bits."""
        total = 0
        for mixer in (block.mixer for block in self.blocks if block.kv_source_layer is None):
            if isinstance(mixer, DeltaNetSpec):
                total += 4 * mixer.value_heads * mixer.key_dim * mixer.value_dim
            else:
                total += 2 * 2 * mixer.kv_heads * mixer.head_dim * min(tokens, mixer.window or tokens)
        return total

    def active_weights(self, positions: int) -> float:
        """Count the blocks' weights that a pass is expected to read, if each position chose its experts at random."""
        total = 0.0
        for block in self.blocks:
            total += sum(each.inputs * each.outputs for each in self.projections(block).values())
            if experts := block.experts:
                chosen = experts.num_experts * (1 - (1 - experts.top_k / experts.num_experts) ** positions)
                total += chosen * 3 * experts.intermediate_size * self.hidden_size
        return total


def text_model_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the text model's own config. Most multimodal checkpoints keep it one level down, but not Qwen2-VL."""
    return stored.get("text_config") or stored


def with_text_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a config with its text model's keys at the top, over those that are there."""
    return stored | text_model_config(stored)


def _find_family(stored: dict[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Return the family of a config's text model, and that model's own config."""
    model_type, text_config = str(stored.get("model_type")), stored
    if model_type in BY_MULTIMODAL_TYPE:
        text_config = text_model_config(stored)
        inner_type = str(text_config.get("model_type", model_type))
        model_type = BY_MULTIMODAL_TYPE[model_type].model_type if inner_type == model_type else inner_type
    unsupported_if(model_type not in BY_MODEL_TYPE, f"the model type {model_type[:80]!r}")
    return BY_MODEL_TYPE[model_type], text_config


def _projection(inputs: int, names: Sequence[str], sizes: Sequence[int]) -> Projection:
    """Describe outputs of these sizes, which are stored as one module each or as one fused module."""
    if len(names) == 1:
        return Projection(inputs, [LinearModule(names[0], sum(sizes))])
    return Projection(inputs, [LinearModule(name, size) for name, size in zip(names, sizes, strict=False)])


def _attention(hidden: int, block: BlockSpec, spec: AttentionSpec) -> dict[str, Projection]:
    query_size, kv_size = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    sizes = [query_size, kv_size, kv_size] if block.kv_source_layer is None else [query_size]
    found = {"qkv": _projection(hidden, block.modules.qkv, sizes)}
    if block.gated_queries:
        name = block.modules.qkv[0]
        query_rows = [row for row in range(2 * query_size) if row // spec.head_dim % 2 == 0]
        gate_rows = [row + spec.head_dim for row in query_rows]
        found["qkv"].modules[0] = LinearModule(name, 2 * query_size, query_rows)
        found["gate"] = Projection(hidden, [LinearModule(name, 2 * query_size, gate_rows)])
    return found | {"out": _projection(query_size, [block.modules.out], [hidden])}


def _deltanet(hidden: int, block: BlockSpec, spec: DeltaNetSpec) -> dict[str, Projection]:
    value_size = spec.value_heads * spec.value_dim
    return {
        "qkv": _projection(hidden, block.modules.qkv, [spec.channels, spec.value_heads, spec.value_heads]),
        "gate": _projection(hidden, [block.modules.deltanet_gate], [value_size]),
        "out": _projection(value_size, [block.modules.out], [hidden]),
    }
