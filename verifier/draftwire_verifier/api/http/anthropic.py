"""Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire.errors import ContextError, DraftwireError, FieldError
from draftwire.generation import Completion, Usage
from draftwire.request import Items, JsonText, Request, StrictModel, Text
from draftwire_verifier.api.http.blocks import ContentBlock, ContentBlocks
from draftwire_verifier.api.http.dialect import CommonBody, Dialect, ResponseInfo, sse, status_of

_ERRORS = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}
_DELTAS = {"call": ("input_json_delta", "partial_json"), "text": ("text_delta", "text")}
_DELTAS |= {"reasoning": ("thinking_delta", "thinking")}
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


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


class _ToolUse(StrictModel):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonText
    caller: Any = None


class _ToolResult(StrictModel):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


class _InputMessage(StrictModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        Items[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]],
        BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
    ]

    def chat_messages(self) -> Iterator[dict[str, Any]]:
        results = [each for each in self.content if isinstance(each, _ToolResult)]
        for result in results:
            content = "Error: " * result.is_error + result.content
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
        if not results or len(results) < len(self.content):
            yield {
                "role": self.role,
                "content": "\n".join(each.text for each in self.content if isinstance(each, _Text)),
                "reasoning": "\n".join(each.thinking for each in self.content if isinstance(each, _Thinking)),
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
    eager_input_streaming: bool = False


class _ToolChoice(StrictModel):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingConfig(StrictModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int = 0  # a target in Anthropic's API too; max_tokens is the limit
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: JsonText = Field(alias="schema")


class _OutputConfig(StrictModel):
    effort: str = ""
    format: _OutputFormat | None = None


class _MessagesBody(CommonBody):
    messages: Items[_InputMessage]
    system: Text = ""
    stop_sequences: Items[str] = Field([])
    tools: Items[_Tool] = Field([])
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingConfig | None = None
    output_config: _OutputConfig = _OutputConfig()
    max_tokens: Any = None

    def request(self) -> Request:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        messages += [message for each in self.messages for message in each.chat_messages()]
        choice, output, effort = self.tool_choice, self.output_config, self.output_config.effort
        if (choice.type == "tool") != bool(choice.name):
            raise FieldError("tool_choice.name", 'goes with the type "tool", which needs it')
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "medium"
        last: dict[str, Any] = messages[-1] if messages else {}
        return Request.read(
            self.common_fields("max_tokens")
            | {
                "messages": messages,
                "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
                "stop": self.stop_sequences,
                "tools": [
                    {"name": t.name, "description": t.description, "parameters": t.input_schema, "strict": t.strict}
                    for t in self.tools
                ],
                "tool_choice": choice.type if choice.type in ("auto", "none") else "required",
                "allowed_tools": choice.name or None,
                "parallel_tool_calls": not (choice.disable_parallel_tool_use or choice.name),
                "reasoning_effort": effort,
                "json_schema": output.format.definition if output.format else None,
            }
        )


class Messages(Dialect):
    PATH = "/v1/messages"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        read = _MessagesBody.read(body)
        self.requests, self.stream = [read.request()], read.stream
        self._info, self._blocks, self._begun = info, ContentBlocks(), False
        self._hides_thinking = bool(read.thinking and read.thinking.display == "omitted")

    def _message(self, content: Sequence[object], piece: Completion) -> dict[str, Any]:
        head = {"id": f"msg_{self._info.id}", "type": "message", "role": "assistant", "model": self._info.model}
        return head | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": _usage(piece.usage)}

    def _content(self, block: ContentBlock, text: str) -> dict[str, Any]:
        if block.kind == "call":
            # A call that was cut off has no input; the stop reason says why.
            arguments = json.loads(text) if text and not block.truncated else {}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        if block.kind == "text":
            return {"type": "text", "text": text}
        return {"type": "thinking", "thinking": "" if self._hides_thinking else text, "signature": ""}

    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]:
        content = [self._content(block, block.text) for block in ContentBlocks.of(answers[0])]
        return self._message(content, answers[0]) | _stop(answers[0])

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        if not self._begun:  # the first piece knows the prompt's length
            self._begun = True
            yield _event("message_start", message=self._message([], piece))
        for change, block in self._blocks.add(piece):
            if change == "start":
                yield _event("content_block_start", index=block.index, content_block=self._content(block, ""))
            elif change == "stop":
                yield _event("content_block_stop", index=block.index)
            elif block.kind != "reasoning" or not self._hides_thinking:
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=block.index, delta={"type": kind, key: block.parts[-1]})

    def closing(self, last_pieces: Sequence[Completion]) -> Iterable[str]:
        return [
            _event("message_delta", delta=_stop(last_pieces[0]), usage=_usage(last_pieces[0].usage)),
            _event("message_stop"),
        ]

    def failure(self, error: DraftwireError) -> Iterable[str]:
        return [sse(self.error(error, status_of(error)), "error")]

    @staticmethod
    def error(error: DraftwireError, status: int) -> dict[str, Any]:
        kind, message = _ERRORS.get(status, "invalid_request_error" if status < 500 else "api_error"), error.message
        if isinstance(error, ContextError):  # clients match this wording
            message = f"prompt is too long: {error.tokens} tokens > {error.limit - 1} maximum"
        return {"type": "error", "error": {"type": kind, "message": message}}


def read_request(body: Any) -> Request:
    return _MessagesBody.read(body).request()


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind, **fields}, kind)


def _stop(last: Completion) -> dict[str, Any]:
    if last.finish_reason == "stop" and last.stop_reason:
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    return {"stop_reason": _STOPS[last.finish_reason or "stop"], "stop_sequence": None}


def _usage(usage: Usage) -> dict[str, int]:
    """Return the usage as Anthropic counts it, with cached tokens apart from the other input."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
