"""Reads a request of Anthropic's Messages API."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire.errors import FieldError
from draftwire.request import Count, Items, JsonText, Request, StrictModel, Text, with_notes_for_media
from draftwire_verifier.api.dialects.dialect import CommonBody, as_parts

_SIGNATURE_PREFIX = "draftwire:"
# Claude Code's first line is for Anthropic's accounts. It changes between requests, so no prefix after it is reused.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_UNDESCRIBED_TOOLS = ("bash_", "computer_", "memory_", "text_editor_")  # Claude learnt these, so they have no schema


def signature_of(thinking: str) -> str:
    """Return a signature that carries omitted thinking to the next request. It is encoded, not encrypted."""
    return _SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()


class _Text(StrictModel):
    type: Literal["text"]
    text: str
    citations: Any = None
    parsed_output: Any = None


class _Thinking(StrictModel):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""
    data: str = ""

    def text(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNATURE_PREFIX):
            with contextlib.suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
        return self.thinking


class _ToolUse(StrictModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonText
    caller: Any = None


class _ToolReference(StrictModel):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


class _ToolResult(StrictModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[Annotated[_Text | _ToolReference, Field(discriminator="type")]],
        BeforeValidator(lambda value: with_notes_for_media(as_parts(value))),
    ] = Field([])
    is_error: bool = False


class _EffortConfig(StrictModel):
    effort: str = ""


class _InputMessage(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]],
        BeforeValidator(as_parts),
    ]
    output_config: _EffortConfig = _EffortConfig()  # from this message on

    def chat_messages(self) -> Iterator[dict[str, Any]]:
        results = [each for each in self.content if isinstance(each, _ToolResult)]
        for result in results:
            content = "Error: " * result.is_error + "\n".join(each.text for each in result.content)
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if not results or len(results) < len(self.content):
            yield {
                "role": self.role,
                "content": "\n".join(each.text for each in self.content if isinstance(each, _Text)),
                "reasoning": "\n".join(each.text() for each in self.content if isinstance(each, _Thinking)),
                "tool_calls": [
                    {"id": each.id, "function": {"name": each.name, "arguments": each.input}}
                    for each in self.content
                    if isinstance(each, _ToolUse)
                ],
            }


class _Tool(StrictModel):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: JsonText
    strict: bool = False
    input_examples: Items[Any] = Field([])
    defer_loading: bool = False
    eager_input_streaming: bool = False
    allowed_callers: Any = None

    def function(self) -> dict[str, Any]:
        examples = (f"An example of the arguments: {json.dumps(x, ensure_ascii=False)}" for x in self.input_examples)
        description = "\n".join([self.description, *examples])
        return {"name": self.name, "description": description, "parameters": self.input_schema, "strict": self.strict}


def _offered_by_client(tools: Any) -> Any:
    """Leave out the tools that Anthropic's own servers would run. The model is never shown them, so it calls none."""
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        return tools
    kinds = [str(tool.get("type") or "custom") for tool in tools]
    if undescribed := next((kind for kind in kinds if kind.startswith(_UNDESCRIBED_TOOLS)), None):
        raise ValueError(f"only Claude knows the tool {undescribed[:100]}; describe it with an input_schema")
    kept = [tool for tool, kind in zip(tools, kinds, strict=True) if kind == "custom"]
    if any(kind.startswith("tool_search_tool") for kind in kinds):  # no search will load the deferred ones
        return [tool | {"defer_loading": False} for tool in kept]
    return kept


class _ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: Literal["summarized", "omitted", "updates"] = "summarized"  # we have no updates, so the last two hide it


class _OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: JsonText = Field(alias="schema")


class _OutputConfig(_EffortConfig):
    format: _OutputFormat | None = None


class MessagesBody(CommonBody):
    messages: Items[_InputMessage]
    system: Text = ""
    stop_sequences: Items[str] = Field([])
    tools: Annotated[Items[_Tool], BeforeValidator(_offered_by_client)] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    max_tokens: Any = None

    def _functions(self) -> list[dict[str, Any]]:
        """Return the tools that the model sees. A deferred one is among them once a result has referred to it."""
        results = (block for each in self.messages for block in each.content if isinstance(block, _ToolResult))
        loaded = {part.tool_name for result in results for part in result.content if isinstance(part, _ToolReference)}
        loaded.add(self.tool_choice.name)
        return [tool.function() for tool in self.tools if not tool.defer_loading or tool.name in loaded]

    def _reasoning_fields(self) -> dict[str, Any]:
        configs = [self.output_config, *(each.output_config for each in self.messages)]
        effort = next((each.effort for each in reversed(configs) if each.effort), "")
        thinking = self.thinking
        if thinking is None:  # an effort alone reaches the template, and does not turn thinking on
            variables = self.chat_template_kwargs or {}
            can_add = effort and isinstance(variables, dict)
            return {"chat_template_kwargs": {"reasoning_effort": effort} | variables} if can_add else {}
        fields = {"reasoning_effort": "none" if thinking.type == "disabled" else effort or "medium"}
        return fields if thinking.budget_tokens is None else fields | {"thinking_token_budget": thinking.budget_tokens}

    def request(self) -> Request:
        system = _BILLING_LINE.sub("", self.system)
        messages = [{"role": "system", "content": system}] if system else []
        messages += [message for each in self.messages for message in each.chat_messages()]
        choice, output_format = self.tool_choice, self.output_config.format
        if (choice.type == "tool") != bool(choice.name):
            raise FieldError("tool_choice.name", 'goes with the type "tool", which needs it')
        last: dict[str, Any] = messages[-1] if messages else {}
        fields = {
            "messages": messages,
            "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
            "stop": self.stop_sequences,
            "tools": self._functions(),
            "tool_choice": choice.type if choice.type in ("auto", "none") else "required",
            "allowed_tools": choice.name or None,
            "parallel_tool_calls": not (choice.disable_parallel_tool_use or choice.name),
            "json_schema": output_format.definition if output_format else None,
            "strict": output_format is not None,
        }
        return Request.read(self.common_fields("max_tokens") | fields | self._reasoning_fields())
