"""Builds the prompt of a chat request, and the format that its answer must have."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import regex

from draftwire.errors import DraftwireError, FieldError
from draftwire.inputs.textfile import parse_json
from draftwire.request import Request, Tool
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.chat import history, traits
from draftwire_verifier.output.chat.traits import EFFORTS, NO_EFFORT
from draftwire_verifier.output.control_tokens import ESCAPE
from draftwire_verifier.output.parsing import harmony
from draftwire_verifier.output.parsing.answer_format import AnswerFormat, PromptReasoning
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema
from draftwire_verifier.output.parsing.formats import ReasoningFormat
from draftwire_verifier.output.parsing.parser import NAME, Parser
from draftwire_verifier.output.template import Messages, TemplateRefusedError
from draftwire_verifier.output.text import TargetTokenizer

_TEMPLATE_CHARS = 64  # more than a template puts between a reasoning marker and the message's text


@dataclass(frozen=True)
class ChatTurn:
    prompt: str  # with `ESCAPE` in the control tokens that users spelled
    answer_format: AnswerFormat
    call_id_key: bytes  # a digest of the prompt
    sampled: bool

    def parser(self, seed: int) -> Parser | None:
        """Return a parser for the answer, or None if all of it is content."""
        if not self.answer_format.tools and not self.answer_format.reasoning:
            return None
        kind = harmony.HarmonyParser if isinstance(self.answer_format, harmony.HarmonyFormat) else Parser
        return kind(self.answer_format, self.call_id_key + b"%d" % (seed if self.sampled else 0))


class ChatFormat:
    def __init__(self, tokenizer: TargetTokenizer, template_kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._template_kwargs = tokenizer, template_kwargs
        self.tool_traits = traits.tool_traits(tokenizer)
        self._is_harmony = self.tool_traits.format is harmony.FORMAT
        self.reasoning = harmony.REASONING if self._is_harmony else traits.reasoning_format(tokenizer)

    @functools.cached_property
    def _known_efforts(self) -> list[str]:
        return harmony.EFFORTS if self._is_harmony else traits.known_efforts(self._tokenizer)

    def turn(self, request: Request, limits: Limits) -> ChatTurn:
        tools = _tool_schemas(request, limits)
        definitions = [_definition(tool, tools[tool.name].schema) for tool in request.tools]
        if request.tool_choice == "none":
            definitions, tools = [], {}
        elif request.allowed_tools:
            tools = {name: tools[name] for name in request.allowed_tools}
        messages: Messages = request.messages or [{"role": "user", "content": request.prompt}]
        chat = history.resolve_calls(messages, self.tool_traits.format)
        chat, definitions = self._as_text([chat, definitions], request)
        self._keep_inline_reasoning(chat)
        prompt = self._prompt(chat, definitions, request)
        continued = chat[-1]["content"] if request.continue_final_message else None
        reasoning, prompt_reasoning = self._reasoning_after(prompt, continued)
        if reasoning and prompt_reasoning == "open" and request.reasoning_effort == "none":  # it has no switch for it
            prompt, prompt_reasoning = f"{prompt}\n{reasoning.closer}\n\n", "closed"
        if self._is_harmony and continued is not None:  # the prompt ends inside the final message
            reasoning, tools = None, {}
        kind = harmony.HarmonyFormat if self._is_harmony and reasoning else AnswerFormat
        answer_format = kind(
            self._tokenizer.control.markers,
            reasoning,
            prompt_reasoning,
            self.tool_traits.format,
            tools,
            required=request.tool_choice == "required",
            max_calls=limits.max_tool_calls if request.parallel_tool_calls else 1,
            constrained=request.json_object or (request.json_schema, request.regex, request.choice) != (None,) * 3,
        )
        return ChatTurn(
            prompt, answer_format, hashlib.sha256(prompt.encode(errors="replace")).digest(), request.temperature > 0
        )

    def _as_text(self, value: object, request: Request) -> Any:
        """Return a copy of users' data in which half a character is U+FFFD, and no text is a control token."""
        try:
            text = regex.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))
            return json.loads(text if request.parse_special_tokens else self._tokenizer.control.escape_json(text))
        except RecursionError:
            raise DraftwireError("a tool or a call is nested too deeply") from None

    def _keep_inline_reasoning(self, chat: history.Chat) -> None:
        """Unescape the reasoning's markers in the assistant's messages, where some clients send its reasoning back."""
        markers = (self.reasoning.opener, self.reasoning.closer) if self.reasoning and not self._is_harmony else ()
        for message in (each for each in chat if each["role"] == "assistant"):
            for marker in markers:
                message["content"] = message["content"].replace(marker[0] + ESCAPE + marker[1:], marker)

    def _prompt(self, chat: history.Chat, tools: Sequence[dict[str, Any]], request: Request) -> str:
        """Render a chat. Where the template refuses it, try with alternating turns, and then with our list of tools."""
        variables, own = self._variables(request), self.tool_traits
        attempts = [(own, False), (own, True)]
        if tools and own.lists_tools:
            attempts.append((own.without_tool_list(), True))
        errors = []
        for tool_traits, alternate in attempts:
            adapted: Messages = history.adapt(chat, tools, tool_traits)
            shown = tools if tools and tool_traits.lists_tools else None
            if alternate:
                adapted = history.alternating(self._tokenizer.template(shown).place_system(adapted, bool(shown)))
            try:
                return self._tokenizer.render_chat(adapted, tools=shown, **variables)
            except TemplateRefusedError as error:
                errors.append(error)
        raise errors[0]

    def _variables(self, request: Request) -> dict[str, Any]:
        variables = {**self._template_kwargs, "continue_final_message": request.continue_final_message}
        if effort := request.reasoning_effort:
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
        variables |= request.chat_template_kwargs
        if "documents" in variables:
            variables["documents"] = self._as_text(variables["documents"], request)
        if variables.get("reasoning_effort") in ("none", *EFFORTS):
            asked = variables.pop("reasoning_effort")
            if self._is_harmony and asked == "none":  # it has no such effort, so the thinking budget ends its reasoning
                asked = "low"
            if known := [effort for effort in _by_distance(asked) if effort in self._known_efforts]:
                variables["reasoning_effort"] = known[0]
        return variables

    def _reasoning_after(self, prompt: str, continued: str | None) -> tuple[ReasoningFormat | None, PromptReasoning]:
        """Return the reasoning format that may follow the prompt, and how the prompt leaves the reasoning."""
        if (reasoning := self.reasoning) is None:
            return None, "none"
        if continued:
            tail = prompt[-len(continued) - _TEMPLATE_CHARS :]
            start = tail.rfind(continued.strip())
            recent = tail[:start].rstrip()[-len(reasoning.opener) :] + tail[start:]
            is_open = recent.rfind(reasoning.opener) > recent.rfind(reasoning.closer)
            return (reasoning, "open") if is_open else (None, "closed")
        if prompt.rstrip().endswith(reasoning.closer):
            return reasoning, "closed"
        return reasoning, "open" if prompt.rstrip().endswith(reasoning.opener + reasoning.label) else "none"


def _by_distance(effort: str) -> Sequence[str]:
    """Return the efforts that can stand for this one, nearest first. Of two as near, the higher comes first."""
    if effort == "none":
        return NO_EFFORT
    target = EFFORTS.index(effort) + 0.1  # which breaks the ties
    return sorted(EFFORTS, key=lambda other: abs(EFFORTS.index(other) - target))


def _definition(tool: Tool, schema: Schema) -> dict[str, Any]:
    return {"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": schema}}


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
        tools[tool.name] = ToolSchema(_parameters(tool, f"tools.{at}.parameters"), tool.strict)
    if unknown := [name for name in request.allowed_tools if name not in tools]:
        raise FieldError("tool_choice", f"there is no tool named {unknown[0][:128]!r}")
    if request.tool_choice == "required" and not tools:
        raise FieldError("tool_choice", "needs tools")
    return tools


def _parameters(tool: Tool, field: str) -> Schema:
    try:
        schema = parse_json(tool.parameters.strip() or "{}", "text")
    except DraftwireError as error:
        raise FieldError(field, error.message.partition(": ")[2]) from None
    if not isinstance(schema, dict) or (tool.strict and schema.get("type", "object") != "object"):
        raise FieldError(field, "must be the schema of an object")
    return schema or {"type": "object", "properties": {}}
