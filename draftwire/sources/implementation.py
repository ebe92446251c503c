"""Chooses between the native decoder and transformers, from a model's config alone."""

from typing import Any

from draftwire.errors import Code, DraftwireError, require
from draftwire.sources.config import DecoderConfig, with_text_keys


def native_config(config: dict[str, Any]) -> DecoderConfig | None:
    """Return the native decoder's config, or None for a model that transformers runs. Raise if neither can."""
    found = implementation(config)
    return found if isinstance(found, DecoderConfig) else None


def implementation(config: dict[str, Any]) -> DecoderConfig | str:
    """Return the native decoder's config, or the reason why transformers must run the model. Raise if neither can."""
    quantization = config.get("quantization_config")
    is_mxfp4 = isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    problem = "quantised checkpoints do not load, apart from gpt-oss's; try a GGUF file of the model"
    require(not quantization or (is_mxfp4 and config.get("model_type") == "gpt_oss"), problem, Code.UNIMPLEMENTED)
    try:
        return DecoderConfig.parse(config)
    except DraftwireError as error:
        if error.code is not Code.UNIMPLEMENTED or quantization or config.get("gguf"):
            raise
        reason = error.message
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # a slow import

    family = str(config.get("model_type"))
    require(
        family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.get("is_encoder_decoder"),
        f"the model type {family!r} is not a causal language model that this version of transformers has, "
        "and code that comes with a model is never run",
        Code.UNIMPLEMENTED,
    )
    return reason


def max_context(config: dict[str, Any]) -> int:
    native = native_config(config)
    return native.max_context if native else fallback_max_context(with_text_keys(config))


def fallback_max_context(config: dict[str, Any]) -> int:
    """Return the longest context that a model serves through transformers.

    A rope that depends on the length would change earlier logits when a pass crosses its switch, so rows end there.
    """
    longest = int(config.get("max_position_embeddings") or 1 << 20)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for each in [value for value in rope.values() if isinstance(value, dict)] or [rope]:  # by layer type, or one
        if (each.get("rope_type") or each.get("type")) == "longrope":
            switch = each.get("original_max_position_embeddings") or config.get("original_max_position_embeddings")
            longest = min(longest, int(switch or longest))
    return longest
