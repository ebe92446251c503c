"""Translates the metadata that Ollama's own converter wrote into llama.cpp's."""

from collections.abc import Mapping
from typing import Any

_GEMMA3_TEMPLATE = """{{ bos_token }}
{%- for message in messages if message.role in ("user", "assistant") -%}
<start_of_turn>{{ "model" if message.role == "assistant" else "user" }}
{{ message.content | trim }}<end_of_turn>
{% endfor %}
{% if add_generation_prompt %}<start_of_turn>model
{% endif %}"""
_LLAMA3_EOT = 128009


def translate_ollama_keys(metadata: dict[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Add or rename keys in place. A file from llama.cpp's converter is unchanged."""
    architecture = str(metadata.get("general.architecture"))
    if architecture == "gemma3" and "gemma3.rope.local.freq_base" in metadata:
        metadata["gemma3.rope.freq_base_swa"] = metadata.pop("gemma3.rope.local.freq_base")
        metadata.setdefault("gemma3.rope.freq_base", metadata.pop("gemma3.rope.global.freq_base", 1e6))
        metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
        metadata.setdefault("tokenizer.chat_template", _GEMMA3_TEMPLATE)  # Ollama keeps its own outside the file
        if str(metadata.get("gemma3.context_length")) == "131072":  # every size from 4B up scales its rope
            metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if architecture == "llama" and str(metadata.get("tokenizer.ggml.pre", "default")) == "default":
        tokens = metadata.get("tokenizer.ggml.tokens")
        if isinstance(tokens, list) and tokens[_LLAMA3_EOT : _LLAMA3_EOT + 1] == ["<|eot_id|>"]:
            metadata["tokenizer.ggml.pre"] = "llama-bpe"
    if architecture == "qwen3moe" and "blk.0.ffn_down_exps.weight" in shapes:
        metadata.setdefault("qwen3moe.expert_feed_forward_length", shapes["blk.0.ffn_down_exps.weight"][-1])
