"""OpenAI's request and response shapes, to and from our own."""

import json
import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from draftwire.errors import Code, DraftwireError
from draftwire.generation import Completion, Logprob, PositionLogprobs, Request, Speculation

# Fields that cannot change an answer, and values at which the others ask for nothing.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prediction"}
_IGNORED |= {"parallel_tool_calls", "prompt_cache_retention"}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_calls": ([],),
    "annotations": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
}


class FieldError(DraftwireError):
    def __init__(self, field: str, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(f"{field}: {message}", code)
        self.field = field


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            key: value
            for key, value in data.items()
            if value is not None and key not in _IGNORED and value not in _NEUTRAL.get(key, ())
        }


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Part(_Shape):
    type: Literal["text"]
    text: str


class _Message(_Shape):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_Part], BeforeValidator(_as_parts)] = []
    name: str | None = None

    def plain(self) -> dict[str, str]:
        named = {"name": self.name} if self.name else {}
        return {"role": self.role, "content": "\n".join(part.text for part in self.content), **named}


class _Schema(_Shape):
    name: str = ""
    description: str = ""
    strict: bool = True
    definition: dict[str, Any] = Field({}, alias="schema")


class _ResponseFormat(_Shape):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _StructuredOutputs(_Shape):
    regex: str | None = None
    choice: list[str] | None = None


class _StreamOptions(_Shape):
    include_usage: bool = False
    include_obfuscation: bool = False


class Body(_Shape):
    """What the two endpoints share. Ranges are checked where gRPC's are."""

    OBJECT: ClassVar[str]
    CHUNK: ClassVar[str]
    ID_PREFIX: ClassVar[str]

    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs()
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    top_k: int = Field(0, ge=-1)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,10}$")], float] = {}
    # From here on they are fields of `Request` as they stand.
    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    stop: Annotated[list[str], BeforeValidator(_as_list)] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_draft_tokens: int | None = None
    cache_salt: str = ""

    @classmethod
    def read(cls, data: object) -> "Body":
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(str(step)[:100] for step in problem["loc"] if "[" not in str(step)) or "body"
            raise FieldError(
                field, "not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            ) from None

    def inputs(self) -> list[dict[str, Any]]:
        """For each prompt, the fields of `Request` that are this endpoint's own."""
        raise NotImplementedError

    def choice(self, index: int, piece: Completion, offset: int) -> dict[str, Any]:
        """`offset` is how much of this choice's text came before the piece."""
        raise NotImplementedError

    def requests(self, adapter: str, seed: int) -> list[Request]:
        """Choice i of a prompt uses seed + i."""
        shape = self.response_format
        if shape.type == "json_schema" and shape.json_schema is None:
            raise FieldError("response_format.json_schema", "Field required")
        shared = {name: getattr(self, name) for name in Body.model_fields.keys() & Request.model_fields.keys()}
        shared.update(top_k=max(self.top_k, 0), logit_bias={int(k): v for k, v in self.logit_bias.items()})
        base = dict(
            **shared,
            **dict(self.structured_outputs),
            adapter=adapter,
            json_object=shape.type == "json_object",
            json_schema=json.dumps(shape.json_schema.definition)
            if shape.type == "json_schema" and shape.json_schema
            else None,
        )
        return [
            Request.read(base | each | {"seed": (seed + i) % 2**64}) for each in self.inputs() for i in range(self.n)
        ]


class ChatBody(Body):
    OBJECT, CHUNK, ID_PREFIX = "chat.completion", "chat.completion.chunk", "chatcmpl"

    messages: list[_Message]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def inputs(self) -> list[dict[str, Any]]:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        return [
            {
                "messages": [message.plain() for message in self.messages],
                "max_tokens": self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens,
                "logprobs": self.top_logprobs if self.logprobs else None,
            }
        ]

    def choice(self, index: int, piece: Completion, offset: int) -> dict[str, Any]:
        def entry(each: Logprob) -> dict[str, Any]:
            return {"token": _text(each), "logprob": _finite(each), "bytes": list(each.token)}

        content = [entry(each.picked) | {"top_logprobs": [*map(entry, each.top)]} for each in piece.logprobs]
        role = {"role": "assistant"} if piece.seed is not None else {}  # only the first piece has the seed
        return {
            "index": index,
            "delta" if self.stream else "message": role | {"content": piece.text},
            "logprobs": {"content": content} if self.logprobs else None,
            "finish_reason": piece.finish_reason,
        }


class CompletionBody(Body):
    OBJECT, CHUNK, ID_PREFIX = "text_completion", "text_completion", "cmpl"

    prompt: Annotated[list[str] | list[int] | list[list[int]], BeforeValidator(_as_list), Field(min_length=1)]
    max_tokens: int | None = 16
    logprobs: int | None = None

    def inputs(self) -> list[dict[str, Any]]:
        prompts: Sequence[object] = [self.prompt] if isinstance(self.prompt[0], int) else self.prompt
        return [{"text" if isinstance(each, str) else "token_ids": each, "logprobs": self.logprobs} for each in prompts]

    def choice(self, index: int, piece: Completion, offset: int) -> dict[str, Any]:
        logprobs = None if self.logprobs is None else _legacy_logprobs(piece.logprobs, offset)
        return {"index": index, "text": piece.text, "logprobs": logprobs, "finish_reason": piece.finish_reason}


def _text(entry: Logprob) -> str:
    return entry.token.decode(errors="backslashreplace")


def _finite(entry: Logprob) -> float:
    return entry.logprob if math.isfinite(entry.logprob) else -9999.0  # JSON has no infinity


def _legacy_logprobs(entries: Sequence[PositionLogprobs], offset: int) -> dict[str, Any]:
    offsets = []
    for entry in entries:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in entry.picked.token)  # the characters that start in it
    return {
        "tokens": [_text(entry.picked) for entry in entries],
        "token_logprobs": [_finite(entry.picked) for entry in entries],
        "top_logprobs": [{_text(each): _finite(each) for each in (*entry.top, entry.picked)} for entry in entries],
        "text_offset": offsets,
    }


def usage(finished: Sequence[Completion], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt = sum(each.usage.prompt_tokens for each in finished[::n])
    completion = sum(each.usage.completion_tokens for each in finished)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(each.usage.cached_tokens for each in finished[::n])},
    }


def speculation(finished: Sequence[Completion]) -> dict[str, int]:
    return Speculation.total([each.speculation for each in finished]).summary()
