"""Presents each kind of tool in the Responses API to the model as a function, and remembers which kind it was."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from draftwire.request import Items, JsonText, StrictModel, Tool

SEARCH = "tool_search"
_CUSTOM_PARAMETERS = json.dumps({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]})


class _Function(StrictModel):
    type: Literal["function"]
    name: str
    description: str = ""
    parameters: JsonText = ""
    strict: bool = False
    defer_loading: bool = False
    output_schema: Any = None
    allowed_callers: Any = None


class _CustomFormat(StrictModel):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class _Custom(StrictModel):
    """A tool whose input is free text."""

    type: Literal["custom"]
    name: str
    description: str = ""
    format: _CustomFormat = _CustomFormat()
    defer_loading: bool = False
    allowed_callers: Any = None


class _Namespace(StrictModel):
    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Items[Annotated[_Function | _Custom, Field(discriminator="type")]]


class _ClientSearch(StrictModel):
    type: Literal["tool_search"]
    execution: Literal["client"]
    description: str = ""
    parameters: JsonText = ""


def _offered_by_client(tools: Any) -> Any:
    """Leave out the tools that OpenAI's own servers would run. The model is never shown them, so it calls none."""
    if not isinstance(tools, list):
        return tools
    kept = []
    for tool in tools:
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):  # as chat completions nest it
            tool = {"type": "function"} | tool["function"]
        kind = tool.get("type", "function") if isinstance(tool, dict) else None
        if kind is None or kind in ("function", "custom", "namespace") or tool.get("execution") == "client":
            kept.append(tool if kind is None else {"type": kind} | tool)
    return kept


Definitions = Annotated[
    Items[Annotated[_Function | _Custom | _Namespace | _ClientSearch, Field(discriminator="type")]],
    BeforeValidator(_offered_by_client),
]


class ClientTool(NamedTuple):
    """A tool as the client knows it."""

    type: str
    name: str
    namespace: str = ""


def function_name(name: str, namespace: str) -> str:
    return f"{namespace}.{name}" if namespace else name


class ToolSet:
    """The functions that the model sees. A deferred tool is among them once a search has loaded it."""

    def __init__(self, offered: Definitions, loaded: Iterable[Definitions]) -> None:
        self.functions: list[Tool] = []
        self.by_function_name: dict[str, ClientTool] = {}
        can_search = any(isinstance(each, _ClientSearch) for each in offered)
        self._add(offered, with_deferred=not can_search, may_repeat=False)
        for found in loaded:
            self._add(found, with_deferred=True, may_repeat=True)

    def _add(self, definitions: Definitions, with_deferred: bool, may_repeat: bool) -> None:
        for definition in definitions:
            if isinstance(definition, _ClientSearch):
                self.functions.append(Tool(SEARCH, definition.description, definition.parameters))
                self.by_function_name[SEARCH] = ClientTool(SEARCH, SEARCH)
                continue
            namespace, preface = "", ""
            if isinstance(definition, _Namespace):
                namespace, preface = definition.name, definition.description
            for tool in definition.tools if isinstance(definition, _Namespace) else [definition]:
                name = function_name(tool.name, namespace)
                if (tool.defer_loading and not with_deferred) or (may_repeat and name in self.by_function_name):
                    continue
                self.functions.append(_as_function(name, preface, tool))
                self.by_function_name[name] = ClientTool(tool.type, tool.name, namespace)
                preface = ""  # a namespace is described once


def _as_function(name: str, preface: str, tool: _Function | _Custom) -> Tool:
    description = "\n\n".join(filter(None, [preface, tool.description]))
    if isinstance(tool, _Function):
        return Tool(name, description, tool.parameters, tool.strict)
    if tool.format.definition:
        description += f"\n\nThe input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}"
    return Tool(name, description, _CUSTOM_PARAMETERS)
