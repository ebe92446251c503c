"""Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from draftwire.errors import ContextError, DraftwireError
from draftwire.generation import Completion, Usage
from draftwire.request import Request
from draftwire_verifier.api.dialects.anthropic_body import MessagesBody, signature_of
from draftwire_verifier.api.dialects.blocks import ContentBlock, ContentBlocks
from draftwire_verifier.api.dialects.dialect import Dialect, ResponseInfo, sse, status_of

_ERRORS = {404: "not_found_error", 413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}
_DELTAS = {"call": ("input_json_delta", "partial_json"), "text": ("text_delta", "text")}
_DELTAS |= {"reasoning": ("thinking_delta", "thinking")}
_STOPS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Messages(Dialect):
    PATH = "/v1/messages"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        read = MessagesBody.read(body)
        self.requests, self.stream = [read.request()], read.stream
        self._info, self._blocks, self._begun = info, ContentBlocks(), False
        self._hides_thinking = bool(read.thinking and read.thinking.display != "summarized")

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
        if self._hides_thinking:
            return {"type": "thinking", "thinking": "", "signature": text and signature_of(text)}
        return {"type": "thinking", "thinking": text, "signature": ""}

    def _stop(self, last: Completion) -> dict[str, Any]:
        reason, usage = _STOPS[last.finish_reason or "stop"], last.usage
        is_context_full = usage.prompt_tokens + usage.completion_tokens >= self._info.max_context
        if reason == "max_tokens" and is_context_full and usage.completion_tokens != self.requests[0].max_tokens:
            reason = "model_context_window_exceeded"
        elif reason == "end_turn" and last.stop_reason:
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        return {"stop_reason": reason, "stop_sequence": None}

    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]:
        content = [self._content(block, block.text) for block in ContentBlocks.of(answers[0])]
        return self._message(content, answers[0]) | self._stop(answers[0])

    def progress(self, index: int, fields: dict[str, Any]) -> str:
        return _event("ping", **fields)

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        if not self._begun:  # the first piece knows the prompt's length
            self._begun = True
            yield _event("message_start", message=self._message([], piece))
        for change, block in self._blocks.add(piece):
            if change == "start":
                yield _event("content_block_start", index=block.index, content_block=self._content(block, ""))
            elif change == "stop":
                if block.kind == "reasoning" and self._hides_thinking:
                    delta = {"type": "signature_delta", "signature": signature_of(block.text)}
                    yield _event("content_block_delta", index=block.index, delta=delta)
                yield _event("content_block_stop", index=block.index)
            elif block.kind != "reasoning" or not self._hides_thinking:
                kind, key = _DELTAS[block.kind]
                yield _event("content_block_delta", index=block.index, delta={"type": kind, key: block.parts[-1]})

    def closing(self, last_pieces: Sequence[Completion]) -> Iterable[str]:
        return [
            _event("message_delta", delta=self._stop(last_pieces[0]), usage=_usage(last_pieces[0].usage)),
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
    return MessagesBody.read(body).request()


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind, **fields}, kind)


def _usage(usage: Usage) -> dict[str, int]:
    """Return the usage as Anthropic counts it, with cached tokens apart from the other input."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
