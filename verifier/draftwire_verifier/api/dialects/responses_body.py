"""Reads a request of OpenAI's Responses API."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire.errors import FieldError
from draftwire.request import Items, JsonText, Request, StrictModel, with_notes_for_media
from draftwire_verifier.api.dialects.dialect import CommonBody, as_parts, with_format_description
from draftwire_verifier.api.dialects.responses_tools import SEARCH, Definitions, ToolSet, function_name


class _ContentPart(StrictModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    logprobs: Any = None


_Parts = Annotated[Items[_ContentPart], BeforeValidator(as_parts)]


def _text(parts: Iterable[_ContentPart]) -> str:
    return "\n".join(part.text for part in parts)


class _Item(StrictModel):
    id: str = ""
    status: str = ""


class _MessageItem(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    phase: str = ""


class _Reasoning(_Item):
    type: Literal["reasoning"]
    content: _Parts = Field([])
    summary: _Parts = Field([])
    encrypted_content: str = ""


class _CallItem(_Item):
    type: Literal["function_call", "custom_tool_call", "tool_search_call"]
    call_id: str
    name: str = ""
    namespace: str = ""
    arguments: JsonText = ""
    input: str = ""  # of a custom tool
    execution: str = ""
    caller: Any = None

    def call(self) -> dict[str, Any]:
        name = SEARCH if self.type == "tool_search_call" else self.name
        if not name:
            raise FieldError("input", f"a {self.type} needs a name")
        arguments = json.dumps({"input": self.input}) if self.type == "custom_tool_call" else self.arguments
        return {"id": self.call_id, "function": {"name": function_name(name, self.namespace), "arguments": arguments}}


class _Result(_Item):
    type: Literal["function_call_output", "custom_tool_call_output", "tool_search_output"]
    call_id: str
    output: Annotated[_Parts, BeforeValidator(with_notes_for_media)] = Field([])
    tools: Definitions = Field([])  # that a search found
    name: str = ""
    namespace: str = ""
    execution: str = ""
    caller: Any = None

    def text(self) -> str:
        if self.type != "tool_search_output":
            return _text(self.output)
        return f"These tools can now be called: {', '.join(ToolSet([], [self.tools]).by_function_name) or 'none'}"


class _AdditionalTools(_Item):
    type: Literal["additional_tools"]
    role: str = ""
    tools: Definitions


_Input = Annotated[
    _MessageItem | _Reasoning | _CallItem | _Result | _AdditionalTools,
    Field(discriminator="type"),
    BeforeValidator(lambda value: {"type": "message"} | value if isinstance(value, dict) else value),
]


class _TextFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    description: str = ""
    strict: bool = False
    definition: JsonText = Field(default="{}", alias="schema")


class _TextOptions(StrictModel):
    format: _TextFormat = _TextFormat()


class _ReasoningOptions(StrictModel):
    effort: str = ""
    summary: str = ""  # the reasoning comes whole, so there is none
    generate_summary: str = ""
    context: str = ""  # the template decides which turns keep their reasoning


class ResponsesBody(CommonBody):
    input: Annotated[
        Items[_Input],
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str = ""
    stream_options: StrictModel = StrictModel()
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[str] = Field([])
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    background: bool = False
    max_tool_calls: int = 0  # it limits only the tools that OpenAI's servers run
    max_output_tokens: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    tool_choice: Any = "auto"
    tools: Definitions = Field([])
    parallel_tool_calls: Any = None

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yield the input as chat messages. Consecutive reasoning, text and calls of the assistant become one."""
        if self.instructions:
            yield {"role": "system", "content": self.instructions}
        for is_assistant, group in itertools.groupby(self.input, _is_assistants):
            items = list(group)
            if is_assistant:
                thoughts = (each.content or each.summary for each in items if isinstance(each, _Reasoning))
                yield {
                    "role": "assistant",
                    "content": "\n".join(_text(each.content) for each in items if isinstance(each, _MessageItem)),
                    "reasoning": "\n".join(map(_text, thoughts)),
                    "tool_calls": [each.call() for each in items if isinstance(each, _CallItem)],
                }
                continue
            for each in items:
                if isinstance(each, _Result):
                    yield {"role": "tool", "tool_call_id": each.call_id, "content": each.text()}
                elif isinstance(each, _MessageItem):
                    yield {"role": each.role, "content": _text(each.content)}

    def tool_set(self) -> ToolSet:
        added = [tool for each in self.input if isinstance(each, _AdditionalTools) for tool in each.tools]
        return ToolSet([*self.tools, *added], [each.tools for each in self.input if isinstance(each, _Result)])

    def request(self, tools: ToolSet) -> Request:
        if "message.output_text.logprobs" in self.include:
            raise FieldError("include", "logprobs are not supported in this API")
        choice, text_format = _function_choice(self.tool_choice), self.text.format
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = choice.get("tools")
            allowed = [*map(_function_choice, allowed)] if isinstance(allowed, list) else allowed
            choice = {"type": "allowed_tools", "allowed_tools": choice | {"type": None, "tools": allowed}}
        return Request.read(
            self.common_fields("parallel_tool_calls")
            | {
                "messages": with_format_description([*self.messages()], text_format.description),
                "tools": [*map(vars, tools.functions)],
                "max_tokens": self.max_output_tokens,
                "tool_choice": choice,
                "reasoning_effort": self.reasoning.effort,
                "json_object": text_format.type == "json_object",
                "json_schema": text_format.definition if text_format.type == "json_schema" else None,
                "strict": text_format.strict,
            }
        )


def _function_choice(choice: Any) -> Any:
    """Turn the choice of a custom or namespaced tool into that of the function which stands for it."""
    if not isinstance(choice, dict) or choice.get("type") not in ("function", "custom") or "name" not in choice:
        return choice
    return {"type": "function", "name": function_name(choice["name"], choice.get("namespace", ""))}


def _is_assistants(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _MessageItem) else isinstance(item, _Reasoning | _CallItem)
