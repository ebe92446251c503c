"""Changes a model's config so that it has the context that the operator asks for."""

from typing import Any

from draftwire.errors import Code, require
from draftwire.sources.config import text_model_config
from draftwire.sources.implementation import max_context, native_config
from draftwire.sources.rope import USE_LONG_FACTOR, rope_parameters, rope_type

Config = dict[str, Any]


def _with_rope(config: Config, changes: Config) -> Config:
    text = text_model_config(config)
    changed = text | {"rope_scaling": rope_parameters(text) | changes}
    return changed if text is config else config | {"text_config": changed}


def with_yarn(config: Config, factor: float, original_context: int | None) -> Config:
    """Scale the rope by YaRN, to `factor` times the context that the model was trained at."""
    rope = rope_parameters(text_model_config(config))
    native = native_config(config)
    ropes = {getattr(block.mixer, "frequencies", ()) for block in native.blocks} if native else set()
    has_one_rope = len({each for each in ropes if any(each)}) == 1
    is_plain = rope_type(rope) in ("default", "yarn") and "rope_divisors" not in rope
    problem = "--yarn-factor needs a model that runs natively, with one rope that no other method scales"
    require(has_one_rope and is_plain, problem, Code.FAILED_PRECONDITION)
    original_context = original_context or rope.get("original_max_position_embeddings") or max_context(config)
    changes = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original_context}
    return _with_rope(config, changes | {"attention_factor": None})


def with_long_factors(config: Config) -> Config:
    """Give a LongRoPE model the factors of its whole context. Any other model is unchanged."""
    is_longrope = rope_type(rope_parameters(text_model_config(config))) == "longrope"
    return _with_rope(config, {USE_LONG_FACTOR: True}) if is_longrope else config


def with_context(config: Config, tokens: int | None) -> Config:
    """Return a config whose context has at least so many tokens, or raise if the model has none."""
    if tokens is None or tokens <= max_context(config):
        return config
    config = with_long_factors(config)
    longest = max_context(config)
    require(
        tokens <= longest,
        f"--max-context is {tokens}, but the model has a context of {longest} tokens; "
        "if its publisher allows YaRN scaling, lengthen it with --yarn-factor",
        Code.FAILED_PRECONDITION,
    )
    return config
