"""OpenAI's Responses API, with no state: the client sends the whole conversation each time."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftwire.errors import DraftwireError, FieldError
from draftwire.generation import Completion
from draftwire.request import Items, JsonText, Request, StrictModel
from draftwire_verifier.api.http.blocks import ContentBlock, ContentBlocks
from draftwire_verifier.api.http.dialect import CommonBody, Dialect, ResponseInfo, sse, status_of

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class _ContentPart(StrictModel):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str
    logprobs: Any = None


_Parts = Annotated[
    Items[_ContentPart],
    BeforeValidator(lambda value: [{"type": "text", "text": value}] if isinstance(value, str) else value),
]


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


class _FunctionCallItem(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _Result(_Item):
    type: Literal["function_call_output"]
    call_id: str
    output: _Parts


_Input = Annotated[
    _MessageItem | _Reasoning | _FunctionCallItem | _Result,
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


class _ResponsesBody(CommonBody):
    input: Annotated[
        Items[_Input],
        BeforeValidator(lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value),
    ]
    instructions: str = ""
    stream_options: StrictModel = StrictModel()
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[Literal["reasoning.encrypted_content"]] = Field([])
    truncation: Literal["disabled"] = "disabled"
    top_logprobs: Literal[0] = 0
    background: bool = False
    client_metadata: Any = None
    max_output_tokens: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    tool_choice: Any = "auto"
    tools: Any = None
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
                    "tool_calls": [
                        {"id": each.call_id, "function": {"name": each.name, "arguments": each.arguments}}
                        for each in items
                        if isinstance(each, _FunctionCallItem)
                    ],
                }
                continue
            for each in items:
                if isinstance(each, _Result):
                    yield {"role": "tool", "tool_call_id": each.call_id, "content": _text(each.output)}
                elif isinstance(each, _MessageItem):
                    yield {"role": each.role, "content": _text(each.content)}

    def request(self) -> Request:
        choice, text_format = self.tool_choice, self.text.format
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            choice = {"type": "allowed_tools", "allowed_tools": choice | {"type": None}}
        return Request.read(
            self.common_fields("tools", "parallel_tool_calls")
            | {
                "messages": [*self.messages()],
                "max_tokens": self.max_output_tokens,
                "tool_choice": choice,
                "reasoning_effort": self.reasoning.effort,
                "json_object": text_format.type == "json_object",
                "json_schema": text_format.definition if text_format.type == "json_schema" else None,
                "strict": text_format.strict,
            }
        )


def _is_assistants(item: _Item) -> bool:
    return item.role == "assistant" if isinstance(item, _MessageItem) else not isinstance(item, _Result)


class Responses(Dialect):
    PATH = "/v1/responses"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        if stateful := next((name for name in _STATEFUL if body.get(name)), None):
            raise FieldError(stateful, "this server stores nothing; send the whole conversation as input")
        read = _ResponsesBody.read(body)
        self.requests, self.stream = [read.request()], read.stream
        self._info, self._blocks, self._numbers = info, ContentBlocks(), itertools.count()
        stated = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata")
        self._echoed = {name: body.get(name) for name in stated} | {
            "tools": read.tools or [],
            "tool_choice": read.tool_choice,
            "parallel_tool_calls": self.requests[0].parallel_tool_calls,
        }

    def _response(self, blocks: Sequence[ContentBlock], last: Completion | None = None) -> dict[str, Any]:
        truncated = last and last.finish_reason == "length"
        return self._echoed | {
            "id": f"resp_{self._info.id}",
            "object": "response",
            "created_at": self._info.created,
            "model": self._info.model,
            "store": False,
            "status": "incomplete" if truncated else "completed" if last else "in_progress",
            "incomplete_details": {"reason": "max_output_tokens"} if truncated else None,
            "error": None,
            "output": [self._item(block, done=True) for block in blocks],
            "usage": last and _usage(last),
        }

    def _id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._info.id}_{block.index}"

    def _item(self, block: ContentBlock, done: bool) -> dict[str, Any]:
        status = "incomplete" if block.truncated else "completed"
        item = {"id": self._id(block), "status": status if done else "in_progress"}
        if block.kind == "call":
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        content = [_part(block)] if done else []
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        return {"type": "reasoning", **item, "summary": [], "content": content}

    def _event(self, kind: str, **fields: object) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, f"response.{kind}")

    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]:
        return self._response(ContentBlocks.of(answers[0]), answers[0])

    def opening(self) -> Iterable[str]:
        return [self._event(kind, response=self._response([])) for kind in ("created", "in_progress")]

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        for change, block in self._blocks.add(piece):
            stream, has_parts = _STREAMS[block.kind], block.kind != "call"
            at: dict[str, object] = {"item_id": self._id(block), "output_index": block.index}
            at |= {"content_index": 0} if has_parts else {}
            extra: dict[str, object] = {"logprobs": []} if block.kind == "text" else {}
            if change == "start":
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
                if has_parts:
                    yield self._event("content_part.added", **at, part=_part(block))
            elif change == "delta":
                yield self._event(f"{stream}.delta", **at, **extra, delta=block.parts[-1])
            else:
                if has_parts:
                    yield self._event(f"{stream}.done", **at, **extra, text=block.text)
                    yield self._event("content_part.done", **at, part=_part(block))
                elif not block.truncated:
                    yield self._event(f"{stream}.done", **at, name=block.call.name, arguments=block.text)
                yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def closing(self, last_pieces: Sequence[Completion]) -> Iterable[str]:
        response = self._response(self._blocks.all, last_pieces[0])
        return [self._event(response["status"], response=response)]

    def failure(self, error: DraftwireError) -> Iterable[str]:
        code = "rate_limit_exceeded" if status_of(error) == 429 else "server_error"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        return [self._event("failed", response=self._response([]) | failed)]


def _part(block: ContentBlock) -> dict[str, Any]:
    return {"type": _STREAMS[block.kind], "text": block.text} | ({"annotations": []} if block.kind == "text" else {})


def _usage(last: Completion) -> dict[str, Any]:
    usage = last.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
