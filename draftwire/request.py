"""The one request type, with each field's range. docs/requests.md has their meanings.

The Python client, gRPC and every HTTP dialect build it, so all of them take and refuse the same values.
"""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NotRequired, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator
from typing_extensions import TypedDict

from draftwire.errors import FieldError
from draftwire.sampling import Sampling

T = TypeVar("T")

GENERATION_CONFIG_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
"""The fields for which a model's publisher may state a default."""

# Fields that cannot change an answer, and values at which the others ask for nothing.
_IGNORED = {
    *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "keep_alive"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prompt_cache_breakpoint"),
    *("cache_control", "cache_prompt", "include_obfuscation", "continuous_usage_stats"),
    *("parsed", "parsed_arguments", "refusal", "annotations", "provider_specific_fields", "index"),
    *("verbosity", "context_management", "client_metadata"),  # hints that a server need not follow
}
_NO_OP_VALUES: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "typical_p": (1,),
    "reasoning_format": ("auto", "deepseek"),
    "best_of": (1,),
    "use_beam_search": (False,),
}
_MEDIA = dict.fromkeys(("image", "image_url", "input_image"), "an image")
_MEDIA |= dict.fromkeys(("document", "file", "input_file"), "a file")
_MEDIA_NOTE = "[The tool returned {}, which this model cannot see.]"
_MAX_KEYS = 128  # more than any model has, so an unknown key is among these


def _without_unset(data: Any) -> Any:
    """Return an object without its nulls and the fields that ask for nothing."""
    if isinstance(data, BaseModel) and not isinstance(data, StrictModel):
        data = data.model_dump()  # such as a message that the openai package returned
    if not isinstance(data, Mapping):
        return data
    kept = (
        (key, value)
        for key, value in data.items()
        if value is not None and key not in _IGNORED and not any(value == each for each in _NO_OP_VALUES.get(key, ()))
    )
    return dict(itertools.islice(kept, _MAX_KEYS))


def with_notes_for_media(content: Any) -> Any:
    """Replace each image or file among a tool result's parts with a note, so that the conversation can go on."""
    if not isinstance(content, list):
        return content
    kinds = [str(part.get("type")) if isinstance(part, dict) else "" for part in content]
    return [
        {"type": "text", "text": _MEDIA_NOTE.format(_MEDIA[kind])} if kind in _MEDIA else part
        for part, kind in zip(content, kinds, strict=True)
    ]


def _join_text_parts(content: Any) -> Any:
    """Join a list of OpenAI's content parts into one text."""
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"only text parts are supported, not {str(kind)[:100]!a}")
    return "\n".join(part["text"] for part in content)


def _json_text(value: Any) -> Any:
    try:
        return json.dumps(dict(value), ensure_ascii=False) if isinstance(value, Mapping) else value
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each of a million items would take gigabytes
Strings = Annotated[Items[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Tolerant = Annotated[T, BeforeValidator(_without_unset)]
Text = Annotated[str, BeforeValidator(_join_text_parts)]
JsonText = Annotated[str, BeforeValidator(_json_text)]
Count = Annotated[int, Field(ge=0, lt=2**32)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class StrictModel(BaseModel):
    """An object from a client. Null means unset, and an unknown field that might matter is refused by name."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        return _without_unset(data)

    @classmethod
    def read(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors()[0]
            field = ".".join(str(step)[:100] for step in problem["loc"] if "[" not in str(step)) or "body"
            unknown = problem["type"] in ("extra_forbidden", "unexpected_keyword_argument")
            message = "not supported" if unknown else problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "union_tag_invalid":  # pydantic quotes the whole value
                message = (
                    f"the type must be one of {problem['ctx']['expected_tags']}, not {problem['ctx']['tag'][:100]!r}"
                )
            raise FieldError(field, message) from None
        except UnicodeEncodeError:  # from a validator whose message quotes it
            raise FieldError("body", "holds half of a surrogate pair, which is not text") from None


class Function(TypedDict):
    name: str
    arguments: JsonText


class PastCall(TypedDict):
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: Tolerant[Function]


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text
    name: NotRequired[str]
    reasoning: NotRequired[str]
    tool_calls: NotRequired[Items[Tolerant[PastCall]]]
    tool_call_id: NotRequired[str]


def _message(data: Any) -> Any:
    if not isinstance(data := _without_unset(data), dict):
        return data
    if "reasoning_content" in data:
        data["reasoning"] = data.pop("reasoning_content")
    if isinstance(details := data.pop("reasoning_details", None), list):  # OpenRouter's
        texts = [each.get("text") or each.get("summary") for each in details if isinstance(each, dict)]
        data.setdefault("reasoning", "".join(text for text in texts if isinstance(text, str)))
    if data.get("role") == "tool":
        data["content"] = with_notes_for_media(data.get("content", ""))
    return {"content": ""} | {key: value for key, value in data.items() if value != "" and value != []}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: JsonText = ""  # a JSON Schema; empty for no arguments
    strict: bool = False


def _unwrap_function(data: Any) -> Any:
    """Unwrap a tool, or the choice of one, from OpenAI's {"type": "function", "function": ...}."""
    if not isinstance(data, Mapping):
        return data
    if (kind := data.get("type", "function")) != "function":
        raise ValueError(f"only function tools are supported, not {str(kind)[:100]!a}")
    return _without_unset(data.get("function", {**data, "type": None}))


class _Named(StrictModel):
    name: str


class _Allowed(StrictModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[_Named, BeforeValidator(_unwrap_function)]]


class Request(StrictModel):
    """A generation request. Exactly one of the first four fields is set, and at most one of the four grammars."""

    prompt: str | None = None
    messages: Items[Annotated[Message, BeforeValidator(_message)]] | None = None
    token_ids: Items[Count] | None = None
    text: str | None = None

    suffix: str = ""
    add_special_tokens: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max"] = ""
    thinking_token_budget: Count | None = None
    parse_special_tokens: bool = False
    tools: Items[Annotated[Tool, BeforeValidator(_unwrap_function)]] = []
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Strings = []
    parallel_tool_calls: bool = True

    # `Sampling` has the ranges of these five, which the streams share.
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[Count, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)] = {}
    server_defaults: Items[str] = []

    json_object: bool = False
    json_schema: JsonText | None = None
    regex: str | None = None
    choice: Strings | None = None
    strict: bool = False

    max_tokens: Count | None = None
    min_tokens: Count = 0
    stop: Strings = []
    stop_token_ids: Items[Count] = []
    ignore_eos: bool = False

    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    echo: bool = False
    skip_special_tokens: bool = True
    return_progress: bool = False

    max_draft_tokens: Count | None = None
    prediction: Text = ""
    cache_salt: str = ""
    adapter: str = ""
    resume_token_ids: Items[Count] = []
    resume_prompt_logprobs: Count = 0

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        """Translate the spellings that clients of other servers use."""
        if not isinstance(data := _without_unset(data), dict):
            return data
        data.setdefault("server_defaults", [name for name in GENERATION_CONFIG_FIELDS if name not in data])
        for name in ("max_tokens", "seed", "top_k", "thinking_token_budget"):
            if data.get(name) == -1:
                del data[name]
        if isinstance(prediction := data.get("prediction"), Mapping) and prediction.get("type") == "content":
            data["prediction"] = prediction.get("content")
        if isinstance(choice := data.get("tool_choice"), Mapping):
            try:
                if choice.get("type") == "allowed_tools":
                    allowed = _Allowed.read(choice.get("allowed_tools"))
                    return data | {"tool_choice": allowed.mode, "allowed_tools": [tool.name for tool in allowed.tools]}
                name = _Named.read(_unwrap_function(choice)).name
            except (FieldError, ValueError) as error:
                raise FieldError("tool_choice", str(error)) from None
            return data | {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}
        return data

    @field_validator("stop")
    @classmethod
    def _not_empty(cls, stops: list[str]) -> list[str]:
        return [stop for stop in stops if stop]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.sampling.check()
        grammars = [name for name in ("json_schema", "regex", "choice") if getattr(self, name) is not None]
        if len(grammars := ["json_object"] * self.json_object + grammars) > 1:
            raise FieldError(grammars[1], f"give one grammar, not {' and '.join(grammars)}")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise FieldError("min_tokens", "must be at most max_tokens")
        return self

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """Return a copy that has these values for the fields which it left to the server, and leaves none to it."""
        defaults = {name: value for name, value in values.items() if name in self.server_defaults}
        return self.model_copy(update=defaults | {"server_defaults": []})

    @property
    def sampling(self) -> Sampling:
        # A `top_p` of 0 keeps the best token alone.
        top_k, top_p = (self.top_k, self.top_p) if self.top_p else (1, 1.0)
        return Sampling(self.temperature, top_k, top_p, self.min_p, self.seed or 0)
