"""OpenAI's Responses API, with no state: the client sends the whole conversation each time."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftwire.errors import DraftwireError, FieldError
from draftwire.generation import Completion
from draftwire_verifier.api.dialects.blocks import ContentBlock, ContentBlocks
from draftwire_verifier.api.dialects.dialect import Dialect, ResponseInfo, sse, status_of
from draftwire_verifier.api.dialects.responses_body import ResponsesBody
from draftwire_verifier.api.dialects.responses_tools import SEARCH

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background")
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text"}


class Responses(Dialect):
    PATH = "/v1/responses"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        if stateful := next((name for name in _STATEFUL if body.get(name)), None):
            raise FieldError(stateful, "this server stores nothing; send the whole conversation as input")
        read = ResponsesBody.read(body)
        self._tools = read.tool_set()
        self.requests, self.stream = [read.request(self._tools)], read.stream
        self._info, self._blocks, self._numbers = info, ContentBlocks(), itertools.count()
        stated = ("instructions", "max_output_tokens", "temperature", "top_p", "reasoning", "text", "metadata")
        self._echoed = {name: body.get(name) for name in stated} | {
            "tools": body.get("tools") or [],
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
            return item | self._call(block, done)
        content = [_part(block)] if done else []
        if block.kind == "text":
            return {"type": "message", **item, "role": "assistant", "content": content}
        return {"type": "reasoning", **item, "summary": [], "content": content}

    def _call(self, block: ContentBlock, done: bool) -> dict[str, Any]:
        kind, name, namespace = self._tools.by_function_name[block.call.name]
        arguments = json.loads(block.text) if kind != "function" and done and not block.truncated else {}
        if kind == SEARCH:
            return {"type": "tool_search_call", "call_id": block.call.id, "execution": "client", "arguments": arguments}
        call = {"call_id": block.call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return {"type": "custom_tool_call", **call, "input": arguments.get("input", "")}
        return {"type": "function_call", **call, "arguments": block.text}

    def _event(self, kind: str, **fields: object) -> str:
        return sse({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}, f"response.{kind}")

    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]:
        return self._response(ContentBlocks.of(answers[0]), answers[0])

    def opening(self) -> Iterable[str]:
        return [self._event(kind, response=self._response([])) for kind in ("created", "in_progress")]

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response([]))  # Codex does not count comments

    def progress(self, index: int, fields: dict[str, Any]) -> str:
        return self._event("in_progress", response=self._response([]), **fields)

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        for change, block in self._blocks.add(piece):
            if change == "start":
                yield self._event("output_item.added", output_index=block.index, item=self._item(block, done=False))
            at = {"item_id": self._id(block), "output_index": block.index}
            yield from (self._call_events if block.kind == "call" else self._text_events)(change, block, at)
            if change == "stop":
                yield self._event("output_item.done", output_index=block.index, item=self._item(block, done=True))

    def _text_events(self, change: str, block: ContentBlock, at: dict[str, Any]) -> Iterator[str]:
        stream, at = _STREAMS[block.kind], at | {"content_index": 0}
        extra: dict[str, object] = {"logprobs": []} if block.kind == "text" else {}
        if change == "start":
            yield self._event("content_part.added", **at, part=_part(block))
        elif change == "delta":
            yield self._event(f"{stream}.delta", **at, **extra, delta=block.parts[-1])
        else:
            yield self._event(f"{stream}.done", **at, **extra, text=block.text)
            yield self._event("content_part.done", **at, part=_part(block))

    def _call_events(self, change: str, block: ContentBlock, at: dict[str, Any]) -> Iterator[str]:
        kind, name, _ = self._tools.by_function_name[block.call.name]
        is_whole = change == "stop" and not block.truncated
        if kind == "function" and change == "delta":
            yield self._event("function_call_arguments.delta", **at, delta=block.parts[-1])
        elif kind == "function" and is_whole:
            yield self._event("function_call_arguments.done", **at, name=name, arguments=block.text)
        elif kind == "custom" and is_whole:
            text = self._call(block, done=True)["input"]
            yield self._event("custom_tool_call_input.delta", **at, delta=text)
            yield self._event("custom_tool_call_input.done", **at, input=text)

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
