"""Detects a model's tool-call and reasoning formats by trying its template, and builds a request's turn in them."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from draftwire.errors import DraftwireError, FieldError
from draftwire.request import Request
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.parsing import history
from draftwire_verifier.output.parsing.answer_format import AnswerFormat, PrepareSchema, ToolSchema
from draftwire_verifier.output.parsing.formats import (
    FORMATS,
    GENERIC,
    REASONING_FORMATS,
    Markers,
    ReasoningFormat,
    ToolCallFormat,
)
from draftwire_verifier.output.parsing.parser import NAME, Parser
from draftwire_verifier.output.template import Messages
from draftwire_verifier.output.text import TargetTokenizer

Render = Callable[[Messages, Sequence[object] | None], str]

_PROBE = "draftwire_probe"
_QUESTION = {"role": "user", "content": "question"}
_TEMPLATE_CHARS = 64  # more than a template puts between a reasoning marker and the message's text


def _definition(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


@dataclass(frozen=True)
class ChatTurn:
    prompt: str
    answer_format: AnswerFormat
    sampled: bool

    def grammar(self, content: str | None, prepare: PrepareSchema) -> str | None:
        return self.answer_format.grammar(content, prepare)

    @functools.cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self.prompt.encode()).digest()

    def parser(self, seed: int) -> Parser | None:
        """Return a parser for the answer, or None if all of it is content."""
        if not self.answer_format.tools and not self.answer_format.thinking:
            return None
        return Parser(self.answer_format, self._digest + b"%d" % (seed if self.sampled else 0))


class ChatFormat:
    def __init__(self, tokenizer: TargetTokenizer) -> None:
        self._tokenizer = tokenizer

    @functools.cached_property
    def _markers(self) -> Markers:
        # The tokens that llguidance keeps out of text.
        added = self._tokenizer.backend.get_added_tokens_decoder().items()
        control = {each.content: token for token, each in added if each.special or regex.match("<.*>$", each.content)}
        return Markers({text: token for text, token in control.items() if token < self._tokenizer.vocab_size})

    def _rendered(self, *messages: dict[str, Any], **variables: Any) -> str:
        with contextlib.suppress(DraftwireError):
            return self._tokenizer.render_chat([_QUESTION, *messages], **variables)
        return ""

    @functools.cached_property
    def format(self) -> ToolCallFormat:
        """The format in which the template writes a call, or the generic one if it does not show the tools."""
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "a key"}}}
        tools = [_definition(_PROBE, "a tool", schema | {"required": ["key"]})]
        if _PROBE not in self._rendered(tools=tools):
            return GENERIC
        call = {"id": "c00000000", "type": "function", "function": {"name": _PROBE, "arguments": {"key": "value"}}}
        turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._rendered(turn, tools=tools, add_generation_prompt=False).rpartition(_QUESTION["content"])[2]
        for form in FORMATS:
            start = [*(() if form.bare else (form.opener, form.lead)), *form.head, _PROBE, *form.arguments_prefix]
            if regex.search(Markers({}).pattern([*start, r'(?:\{"?|<parameter=)key']), text):
                return form
        return GENERIC

    @functools.cached_property
    def thinking(self) -> ReasoningFormat | None:
        turn = {"role": "assistant", "content": "answer", "reasoning": "thought"}
        text = self._rendered(enable_thinking=True) + self._rendered(turn, add_generation_prompt=False)
        return next(
            (each for each in REASONING_FORMATS if each.opener in text or each.closer in self._markers.ids), None
        )

    def turn(self, request: Request, limits: Limits, render: Render) -> ChatTurn:
        tools = _tool_schemas(request, limits)
        definitions = [_definition(tool.name, tool.description, tools[tool.name].schema) for tool in request.tools]
        if request.tool_choice == "none":
            definitions, tools = [], {}
        elif request.allowed_tools:
            tools = {name: tools[name] for name in request.allowed_tools}
        messages: Messages = request.messages or [{"role": "user", "content": request.prompt}]
        form = GENERIC
        if definitions or any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            form = self.format
            messages = history.resolve_calls(messages, form)
            if form is GENERIC:
                messages, definitions = history.as_plain_chat(messages, definitions), []
            elif form.bare:
                messages = history.one_call_each(messages)
        prompt = render(messages, definitions or None)
        thinking, opened = self._thinking_after(
            prompt, messages[-1]["content"] if request.continue_final_message else None
        )
        if thinking and opened and request.reasoning_effort == "none":  # the template has no switch for it
            prompt, thinking = f"{prompt}\n{thinking.closer}\n\n", None
        answer_format = AnswerFormat(
            self._markers,
            thinking,
            opened,
            form,
            tools,
            required=request.tool_choice == "required",
            max_calls=limits.max_tool_calls if request.parallel_tool_calls else 1,
            constrained=request.json_object or (request.json_schema, request.regex, request.choice) != (None,) * 3,
        )
        return ChatTurn(prompt, answer_format, request.temperature > 0)

    def _thinking_after(self, prompt: str, continued: str | None) -> tuple[ReasoningFormat | None, bool]:
        """Return the reasoning format that may follow the prompt, and whether the prompt has opened it."""
        if (thinking := self.thinking) is None:
            return None, False
        if continued:
            tail = prompt[-len(continued) - _TEMPLATE_CHARS :]
            start = tail.rfind(continued.strip())
            recent = tail[:start].rstrip()[-len(thinking.opener) :] + tail[start:]
            opened = recent.rfind(thinking.opener) > recent.rfind(thinking.closer)
            return (thinking if opened else None), opened
        if prompt.rstrip().endswith(thinking.closer):
            return None, False
        return thinking, prompt.rstrip().endswith(thinking.opener + thinking.label)


def _tool_schemas(request: Request, limits: Limits) -> dict[str, ToolSchema]:
    if len(request.tools) > limits.max_tools:
        raise FieldError("tools", f"there are over {limits.max_tools}")
    texts = (text for tool in request.tools for text in (tool.name, tool.description, tool.parameters))
    if sum(len(text.encode(errors="replace")) for text in texts) > limits.max_tool_bytes:
        raise FieldError("tools", f"they are over {limits.max_tool_bytes} bytes")
    tools: dict[str, ToolSchema] = {}
    for at, tool in enumerate(request.tools):
        if not regex.fullmatch(NAME, tool.name):
            raise FieldError(f"tools.{at}.name", "must be 1 to 128 letters, digits and any of _ . : / -")
        if tool.name in tools:
            raise FieldError(f"tools.{at}.name", f"there are two tools named {tool.name!r}")
        schema = history.json_object(tool.parameters, f"tools.{at}.parameters")
        if schema.get("type", "object") != "object":
            raise FieldError(f"tools.{at}.parameters", "must be the schema of an object")
        tools[tool.name] = ToolSchema(schema or {"type": "object", "properties": {}}, tool.strict)
    if unknown := [name for name in request.allowed_tools if name not in tools]:
        raise FieldError("tool_choice", f"there is no tool named {unknown[0][:128]!r}")
    if request.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "needs tools")
    return tools
