"""Translates the names that llama.cpp, Ollama and OpenRouter have for our fields. Where both are given, ours wins."""

from typing import Any, Literal

from pydantic import Field

from draftwire.errors import FieldError
from draftwire.request import StrictModel

_RENAMED = {
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "reasoning_budget": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
}
# Ollama's options for loading a model, which this server has done already.
_LOAD_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "num_thread", "main_gpu", "use_mmap", "use_mlock", "keep_alive")


class _ReasoningOptions(StrictModel):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None
    summary: str = ""  # the reasoning comes whole, so there is none
    exclude: Literal[False] = False


class _Aliases(StrictModel):
    options: dict[str, Any] = Field({})
    reasoning: _ReasoningOptions = _ReasoningOptions()
    think: bool | str | None = None
    enable_thinking: bool | None = None


def with_our_names(body: dict[str, Any]) -> dict[str, Any]:
    """Return a body of chat or text completions with our names in place of the others."""
    aliases = _Aliases.read({name: body.get(name) for name in _Aliases.model_fields})
    options = {name: value for name, value in aliases.options.items() if name not in _LOAD_OPTIONS}
    given = options | {name: value for name, value in body.items() if value is not None}
    ours = {name: value for name, value in given.items() if name not in {*_RENAMED, *_Aliases.model_fields}}
    translated = {our_name: given[name] for name, our_name in _RENAMED.items() if name in given}
    translated.setdefault("thinking_token_budget", aliases.reasoning.max_tokens)
    translated["reasoning_effort"] = aliases.think if isinstance(aliases.think, str) else aliases.reasoning.effort
    switches = (aliases.think, aliases.enable_thinking, aliases.reasoning.enabled)
    if False in switches:
        translated["reasoning_effort"] = "none"
    elif True in switches and "reasoning_effort" not in ours:
        if not isinstance(variables := ours.get("chat_template_kwargs", {}), dict):
            raise FieldError("chat_template_kwargs", "must be an object")
        ours["chat_template_kwargs"] = {"enable_thinking": True, "thinking": True} | variables
    return translated | ours
