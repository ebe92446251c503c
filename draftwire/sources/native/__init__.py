"""The families that run natively, by `model_type`. docs/models.md says how to add one."""

from draftwire.sources.native import gemma, llama, qwen

FAMILIES = llama.FAMILIES | qwen.FAMILIES | gemma.FAMILIES

NESTED = {kind.removesuffix("_text"): kind for kind in FAMILIES if kind.endswith("_text")}
"""Multimodal types, whose `text_config` is of a family."""
