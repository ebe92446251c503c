"""Finds out how a model writes tool calls and reasoning, from trial chats in its template and from its vocabulary."""

import contextlib
import json
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

import regex

from draftwire.errors import DraftwireError
from draftwire_verifier.output.parsing import harmony
from draftwire_verifier.output.parsing.formats import (
    FORMATS,
    GENERIC,
    REASONING_FORMATS,
    ReasoningFormat,
    ToolCallFormat,
)
from draftwire_verifier.output.parsing.markers import Markers
from draftwire_verifier.output.text import TargetTokenizer

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
NO_EFFORT = ("none", "no_think")  # as templates spell it

_NAME, _KEY, _RESULT = "draftwire_probe", "draftwire_key", "draftwire_result"
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "a key"}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "a tool", "parameters": _SCHEMA}}]
_ARGUMENTS = {_KEY: "value"}
_QUESTION = {"role": "user", "content": "draftwire_question"}
_SPELLED = Markers({})


@dataclass(frozen=True)
class ToolTraits:
    """A model's format for calls, and which parts of a chat with tools its template writes. We write the others."""

    format: ToolCallFormat = GENERIC
    evidence: str = "since no format of the model's own was recognised"
    lists_tools: bool = False
    explains_calls: bool = False
    writes_calls: bool = False
    takes_json_text: bool = False  # as a past call's arguments, rather than an object
    shows_results: bool = False

    def without_tool_list(self) -> "ToolTraits":
        return replace(self, lists_tools=False, explains_calls=False)


def _render(tokenizer: TargetTokenizer, *messages: dict[str, Any], **variables: Any) -> str:
    """Render a trial chat, or return nothing if the template refuses it."""
    with contextlib.suppress(DraftwireError):
        return tokenizer.render_chat(messages, **variables)
    return ""


def _trial_call(tokenizer: TargetTokenizer, arguments: object) -> str:
    """Return what the template writes for a call and its result."""
    call = {"id": "c00000000", "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "name": _NAME, "content": _RESULT}
    text = _render(tokenizer, _QUESTION, turn, result, tools=_TOOLS)
    text = text or _render(tokenizer, _QUESTION, turn, tools=_TOOLS)  # it may refuse the role of a result
    return text.rpartition(_QUESTION["content"])[2]


def _is_written_in(form: ToolCallFormat, text: str) -> bool:
    arguments = form.arguments.write(_ARGUMENTS)
    start = [*(() if form.bare else form.opener), *form.head, _NAME, *form.arguments_prefix]
    return bool(regex.search(_SPELLED.pattern([*start, arguments[: arguments.index(_KEY)], _KEY]), text))


def _described_format(instructions: str) -> ToolCallFormat | None:
    """Return the format whose whole opener the instructions show, or else whose markers they all name."""
    for form in FORMATS:
        if len(form.opener) > 1 and regex.search(_SPELLED.pattern(form.opener), instructions):
            return form
    return _format_with_markers(instructions)


def _format_with_markers(known: Container[str]) -> ToolCallFormat | None:
    """Of the formats whose markers are all known, return the one with the most."""
    fitting = [form for form in FORMATS if all(marker in known for marker in form.markers)]
    return max(fitting, key=lambda form: len(form.markers), default=None)


def tool_traits(tokenizer: TargetTokenizer) -> ToolTraits:
    instructions = _render(tokenizer, _QUESTION, tools=_TOOLS)
    lists_tools = _NAME in instructions
    as_object, as_text = (_trial_call(tokenizer, each) for each in (_ARGUMENTS, json.dumps(_ARGUMENTS)))
    formats = (harmony.FORMAT,) if harmony.MARKERS.issubset(tokenizer.control.markers.ids) else FORMATS
    for text in (as_object, as_text):
        if form := next((form for form in formats if _is_written_in(form, text)), None):
            written = ToolTraits(form, "which the chat template writes", lists_tools, lists_tools, writes_calls=True)
            return replace(written, takes_json_text=text != as_object, shows_results=_RESULT in text)
    if _KEY in as_object + as_text:  # it writes calls in a format that we lack
        return ToolTraits()
    shown = ToolTraits(lists_tools=lists_tools, shows_results=_RESULT in as_object)
    if form := _described_format(instructions):
        # Granite's template leaves its instructions out where the chat has a system message.
        with_system = _render(tokenizer, {"role": "system", "content": "system"}, _QUESTION, tools=_TOOLS)
        explains_calls = _described_format(with_system) is form
        return replace(shown, format=form, evidence="which the chat template asks for", explains_calls=explains_calls)
    if form := _format_with_markers(tokenizer.control.markers.ids):
        return replace(shown, format=form, evidence="whose markers are in the vocabulary")
    return ToolTraits()


def reasoning_format(tokenizer: TargetTokenizer) -> ReasoningFormat | None:
    turn = {"role": "assistant", "content": "answer", "reasoning": "thought"}
    text = _render(tokenizer, _QUESTION, enable_thinking=True, thinking=True)
    text += _render(tokenizer, _QUESTION, turn, add_generation_prompt=False)
    for each in REASONING_FORMATS:
        has_markers = each.opener in text or each.closer in text or each.closer in tokenizer.control.markers.ids
        if has_markers and all(tag in text for tag in each.answer_tags or ()):
            return each
    return None


def known_efforts(tokenizer: TargetTokenizer) -> list[str]:
    """Return the values of `reasoning_effort` that the template does not refuse."""
    known = []
    for effort in (*NO_EFFORT, *EFFORTS):
        thinks = effort in EFFORTS
        if _render(tokenizer, _QUESTION, reasoning_effort=effort, enable_thinking=thinks, thinking=thinks):
            known.append(effort)
    return known
