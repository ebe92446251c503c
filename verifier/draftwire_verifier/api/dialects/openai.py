"""OpenAI's chat and text completions. Where OpenAI has no name for a field, it has vLLM's."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import ConfigDict, Field

from draftwire.errors import DraftwireError, FieldError
from draftwire.generation import Completion, Logprob, PositionLogprobs, Speculation, ToolCall
from draftwire.request import Count, Items, JsonText, Request, StrictModel
from draftwire_verifier.api.dialects.aliases import with_our_names
from draftwire_verifier.api.dialects.dialect import Dialect, ResponseInfo, sse, with_format_description

# Fields of `Request` that have another form here, or none.
_NOT_BY_NAME = {
    *("prompt", "text", "token_ids", "json_object", "json_schema", "regex", "choice", "strict", "allowed_tools"),
    *("adapter", "resume_token_ids", "resume_prompt_logprobs", "server_defaults"),
}
_MAX_PROMPTS = 1024  # no more are parsed; the front has the limit on choices


class _Schema(StrictModel):
    name: str = ""
    description: str = ""
    strict: bool = False
    definition: JsonText = Field("{}", alias="schema")


class _ResponseFormat(StrictModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    definition: JsonText | None = Field(default=None, alias="schema")  # as llama.cpp takes it


class _StructuredOutputs(StrictModel):
    regex: str | None = None
    choice: Items[str] | None = None
    json_schema: JsonText | None = Field(default=None, alias="json")


class _StreamOptions(StrictModel):
    include_usage: bool = False
    include_rounds: bool = False


class _OpenAIBody(StrictModel):
    """The fields that HTTP adds. Any other is one of `Request`, which has its range."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    seed: Annotated[int, Field(ge=-(2**63))] = -1

    def request(self, **overrides: Any) -> Request:
        given = dict(self.model_extra or {})
        if unsupported := given.keys() & _NOT_BY_NAME:
            raise FieldError(min(unsupported), "not supported")
        grammar = {name: value for name, value in self.structured_outputs if value is not None}
        kind, schema, definition = (value for _, value in self.response_format)
        if kind != "text" and definition is not None:
            kind, schema = "json_schema", schema or _Schema(schema=definition)
        if kind == "json_schema":
            if schema is None or "json_schema" in grammar:
                raise FieldError("response_format.json_schema", "give it, and no other schema")
            grammar |= {"json_schema": schema.definition, "strict": schema.strict}
        grammar["json_object"] = kind == "json_object"
        return Request.read(given | grammar | overrides | {"seed": self.seed + 2**64 if self.seed < -1 else self.seed})


class _ChatBody(_OpenAIBody):
    messages: Any
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    add_generation_prompt: bool | None = None

    def chat(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        schema = self.response_format.json_schema
        messages = with_format_description(self.messages, schema.description if schema else "")
        overrides = {"messages": messages, "logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            overrides["max_tokens"] = self.max_completion_tokens
        request = self.request(**overrides)
        if request.echo:
            raise FieldError("echo", "not supported in a chat")
        if self.add_generation_prompt is None:
            return request
        variables = request.chat_template_kwargs | {"add_generation_prompt": self.add_generation_prompt}
        return request.model_copy(update={"chat_template_kwargs": variables})


class _CompletionBody(_OpenAIBody):
    prompt: Any
    max_tokens: int = 16


class Detokenize(StrictModel):
    model: str = ""
    tokens: Items[Count]
    skip_special_tokens: bool = False


def read_tokenize(body: dict[str, Any]) -> Request:
    if "messages" in body:
        return _ChatBody.read(with_our_names(body)).chat()
    read = _CompletionBody.read(with_our_names(body))
    return read.request(**_input(read.prompt))


def _input(prompt: object) -> dict[str, Any]:
    return {"text" if isinstance(prompt, str) else "token_ids": prompt}


class _OpenAI(Dialect):
    OBJECTS: ClassVar[tuple[str, str]]  # whole and streamed
    ID_PREFIX: ClassVar[str]

    def _begin(self, body: _OpenAIBody, info: ResponseInfo, requests: list[Request]) -> None:
        self.requests, self.n, self.stream = requests, body.n, body.stream
        self._options, self._info = body.stream_options, info
        self._begun: set[int] = set()
        self._ends: list[dict[str, Any]] = []

    @abstractmethod
    def _choice(self, index: int, piece: Completion) -> dict[str, Any]:
        """Return the choice object of a whole answer, or of a piece."""

    def _envelope(self, choices: Sequence[object]) -> dict[str, Any]:
        return {
            "id": f"{self.ID_PREFIX}-{self._info.id}",
            "object": self.OBJECTS[self.stream],
            "created": self._info.created,
            "model": self._info.model,
            "system_fingerprint": self._info.fingerprint,
            "seed": self.requests[0].seed,
            "choices": choices,
        }

    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]:
        choices = [self._choice(index, each) | _end(each) for index, each in enumerate(answers)]
        return self._envelope(choices) | {"usage": _usage(answers, self.n)} | _totals(answers)

    def progress(self, index: int, fields: dict[str, Any]) -> str:
        return sse(self._envelope([self._choice(index, Completion()) | {"finish_reason": None}]) | fields)

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        """Yield a piece's chunks. As at OpenAI, a choice's end has its own chunk, which clients merge differently."""
        has_output = piece.text or piece.reasoning or piece.tool_calls or piece.logprobs or piece.prompt_logprobs
        if has_output or self._options.include_rounds:
            chunk = self._envelope([self._choice(index, piece) | {"finish_reason": None}])
            yield sse(chunk | ({"round": _round(piece)} if self._options.include_rounds else {}))
        if piece.finish_reason:
            self._ends.append(self._envelope([self._choice(index, Completion()) | {"logprobs": None} | _end(piece)]))
            if len(self._ends) < self.n * len(self.requests):  # the last waits for the totals
                yield sse(self._ends[-1])

    def closing(self, last_pieces: Sequence[Completion]) -> Iterable[str]:
        chunks = self._ends[-1:]
        if self._options.include_usage:
            chunks.append(self._envelope([]) | {"usage": _usage(last_pieces, self.n)})
        chunks[-1] |= _totals(last_pieces)
        return [*map(sse, chunks), "data: [DONE]\n\n"]


class Chat(_OpenAI):
    PATH, OBJECTS, ID_PREFIX = "/v1/chat/completions", ("chat.completion", "chat.completion.chunk"), "chatcmpl"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        read = _ChatBody.read(with_our_names(body))
        self._begin(read, info, [read.chat()])

    def events(self, index: int, piece: Completion) -> Iterator[str]:
        if index not in self._begun:
            self._begun.add(index)
            role = {"role": "assistant", "content": ""}
            yield sse(self._envelope([{"index": index, "delta": role, "logprobs": None, "finish_reason": None}]))
        yield from super().events(index, piece)

    def _choice(self, index: int, piece: Completion) -> dict[str, Any]:
        def entry(each: Logprob) -> dict[str, Any]:
            return {"token": _text(each), "logprob": _finite(each), "bytes": list(each.token)}

        message: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if not self.stream:
            message = {"role": "assistant", "content": piece.text or (None if piece.tool_calls else "")}
        if piece.reasoning:  # clients read one name or the other
            message |= {"reasoning": piece.reasoning, "reasoning_content": piece.reasoning}
        if piece.tool_calls:
            message["tool_calls"] = [*map(self._call, ToolCall.join(piece.tool_calls))]
        content = [entry(each.picked) | {"top_logprobs": [*map(entry, each.top)]} for each in piece.logprobs]
        logprobs = None if self.requests[0].logprobs is None else {"content": content}
        return {
            "index": index,
            "delta" if self.stream else "message": message,
            "logprobs": logprobs,
        } | _prompt_logprobs(piece)

    def _call(self, call: ToolCall) -> dict[str, Any]:
        start = {"index": call.index} if self.stream else {}
        if not call.name:
            return start | {"function": {"arguments": call.arguments}}
        return start | {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


class Completions(_OpenAI):
    PATH, OBJECTS, ID_PREFIX = "/v1/completions", ("text_completion", "text_completion"), "cmpl"

    def __init__(self, body: Any, info: ResponseInfo) -> None:
        read = _CompletionBody.read(with_our_names(body))
        batch = isinstance(read.prompt, list) and read.prompt and isinstance(read.prompt[0], str | list)
        prompts = read.prompt[:_MAX_PROMPTS] if batch else [read.prompt]
        shared = read.request(max_tokens=read.max_tokens)
        if shared.prediction and len(prompts) > 1:
            raise FieldError("prediction", "cannot go with several prompts")
        self._has_prompt_logprobs = shared.prompt_logprobs is not None
        if shared.echo and shared.logprobs is not None:
            best = max(shared.logprobs, shared.prompt_logprobs or 0)
            shared = shared.model_copy(update={"prompt_logprobs": best})
        self._begin(read, info, [shared.model_copy(update=self._checked(each)) for each in prompts])

    @staticmethod
    def _checked(prompt: object) -> dict[str, Any]:
        try:
            request = Request.read(_input(prompt))
        except DraftwireError:
            raise FieldError("prompt", "must be a string, a list of token ids, or a list of either") from None
        return {"text": request.text, "token_ids": request.token_ids}

    def _choice(self, index: int, piece: Completion) -> dict[str, Any]:
        choice = {"index": index, "text": piece.text, "logprobs": None} | (
            _prompt_logprobs(piece) if self._has_prompt_logprobs else {}
        )
        if (best := self.requests[0].logprobs) is None:
            return choice
        echoed = piece.prompt_logprobs if self.requests[0].echo else []
        entries = [*echoed, *piece.logprobs]
        logprobs: list[float | None] = [_finite(entry.picked) for entry in entries]
        # Where two tokens have one spelling, the likelier stands, as harnesses compare with the best.
        tops: list[object] = [_likeliest([*entry.top[:best], entry.picked]) for entry in entries]
        if echoed and piece.seed is not None:  # the prompt's first token follows nothing
            logprobs[0] = tops[0] = None
        tokens, offsets = [_text(entry.picked) for entry in entries], [entry.text_offset for entry in entries]
        legacy = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}
        return choice | {"logprobs": legacy}


def _text(entry: Logprob) -> str:
    return entry.token.decode(errors="backslashreplace")


def _finite(entry: Logprob) -> float:
    return entry.logprob if math.isfinite(entry.logprob) else -9999.0  # JSON has no infinity


def _likeliest(entries: Iterable[Logprob]) -> dict[str, float]:
    best: dict[str, float] = {}
    for entry in entries:
        best.setdefault(_text(entry), _finite(entry))
    return best


def _prompt_logprobs(piece: Completion) -> dict[str, Any]:
    """Return vLLM's `prompt_logprobs`. A token has a rank if it is among the best."""

    def position(entry: PositionLogprobs) -> dict[int, object]:
        ranked = [(None, entry.picked), *enumerate(entry.top, 1)]
        return {e.token_id: {"logprob": _finite(e), "rank": rank, "decoded_token": _text(e)} for rank, e in ranked}

    positions: list[object] = [*map(position, piece.prompt_logprobs)]
    if positions and piece.seed is not None:
        positions[0] = None
    return {"prompt_logprobs": positions} if positions else {}


def _end(last: Completion) -> dict[str, Any]:
    return {"finish_reason": last.finish_reason, "stop_reason": last.stop_reason or None}


def _round(piece: Completion) -> dict[str, Any]:
    accepted = {"accepted_tokens": piece.accepted_tokens}
    accepted["accepted_chars"] = piece.accepted_reasoning_chars + piece.accepted_chars
    return {"tokens": len(piece.token_ids), **accepted, **_totals([piece])}


def _totals(last_pieces: Sequence[Completion]) -> dict[str, Any]:
    """Return the speculation counts of all choices, and the timings of the one that took longest."""
    timings = max((each.timings for each in last_pieces), key=lambda t: t.first_token_seconds + t.decode_seconds)
    return {
        "speculation": Speculation.total([each.speculation for each in last_pieces]).summary(),
        "timings": vars(timings),
    }


def _usage(last_pieces: Sequence[Completion], n: int) -> dict[str, Any]:
    """Return OpenAI's usage. A prompt counts once, however many choices it has."""
    prompt = sum(each.usage.prompt_tokens for each in last_pieces[::n])
    completion = sum(each.usage.completion_tokens for each in last_pieces)
    details = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.usage.cached_tokens for each in last_pieces[::n])},
        "completion_tokens_details": {name: sum(getattr(each.usage, name) for each in last_pieces) for name in details},
    }
