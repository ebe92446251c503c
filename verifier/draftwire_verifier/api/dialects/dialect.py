"""The interface between the HTTP front and each API that it serves."""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from draftwire.errors import Code, ContextError, DraftwireError
from draftwire.generation import Completion
from draftwire.request import Request, StrictModel


@dataclass(frozen=True)
class ResponseInfo:
    """What a response says about the request and the server."""

    id: str
    created: int
    model: str
    fingerprint: str
    max_context: int


class CommonBody(StrictModel):
    """The fields that Anthropic's API and the Responses API share. `Request` checks those that are passed on to it."""

    model: str = ""
    stream: bool = False
    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None
    seed: Any = None
    repetition_penalty: Any = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    thinking_token_budget: Any = None
    parse_special_tokens: Any = None
    max_draft_tokens: Any = None
    return_progress: Any = None
    cache_salt: Any = None
    chat_template_kwargs: Any = None

    def common_fields(self, *others: str) -> dict[str, Any]:
        names = [name for name in CommonBody.model_fields if name in Request.model_fields]
        return {name: getattr(self, name) for name in (*names, *others)}


def as_parts(content: Any) -> Any:
    """Turn content that is a plain string into a list of one text part."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def with_format_description(messages: Any, description: str) -> Any:
    """Tell the model what a response format is for, after the system messages that open the chat."""
    if not description or not isinstance(messages, list):
        return messages
    roles = (each.get("role") if isinstance(each, dict) else None for each in messages)
    at = len(list(itertools.takewhile(lambda role: role in ("system", "developer"), roles)))
    return [*messages[:at], {"role": "system", "content": f"The format of your answer: {description}"}, *messages[at:]]


class HttpError(DraftwireError):
    """A refusal for which gRPC has no code."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message, Code.NOT_FOUND if status == 404 else Code.INVALID_ARGUMENT)
        self.status = status


def status_of(error: DraftwireError) -> int:
    if isinstance(error, HttpError):
        return error.status
    statuses = {Code.INVALID_ARGUMENT: 400, Code.UNIMPLEMENTED: 400, Code.NOT_FOUND: 404}
    return (statuses | {Code.RESOURCE_EXHAUSTED: 429, Code.UNAVAILABLE: 503}).get(error.code, 500)


def sse(data: object, event: str | None = None) -> str:
    return (f"event: {event}\n" if event else "") + f"data: {json.dumps(data)}\n\n"


class Dialect(ABC):
    """One HTTP request in one API. A worker process makes it from the body, and sends it to the verifier.

    The worker has read `model` from the body. It sets the requests' adapter, and any seed or sampling that is unset.
    """

    PATH: ClassVar[str]

    requests: list[Request]
    n = 1
    """Choices of each request. Choice i of request r has the index r * n + i."""
    stream = False

    @abstractmethod
    def __init__(self, body: Any, info: ResponseInfo) -> None: ...

    @abstractmethod
    def whole(self, answers: Sequence[Completion]) -> dict[str, Any]: ...

    def opening(self) -> Iterable[str]:
        """Return a stream's first events. This and the next five methods return what `sse` makes."""
        return ()

    def keep_alive(self) -> str:
        """Return what to send when the stream has been silent, so that proxies and clients keep it open."""
        return ": keep-alive\n\n"

    @abstractmethod
    def progress(self, index: int, fields: dict[str, Any]) -> str:
        """Return an event that adds nothing to the answer and has these fields too."""

    @abstractmethod
    def events(self, index: int, piece: Completion) -> Iterable[str]: ...

    @abstractmethod
    def closing(self, last_pieces: Sequence[Completion]) -> Iterable[str]:
        """Return the events that follow the last piece of every choice."""

    def failure(self, error: DraftwireError) -> Iterable[str]:
        """Return the events that replace `closing` after an error. They must not look like a clean stop."""
        return [sse(self.error(error, status_of(error)))]

    @staticmethod
    def error(error: DraftwireError, status: int) -> dict[str, Any]:
        """Return an error's body, in OpenAI's shape unless the API has another."""
        kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
        code = "context_length_exceeded" if isinstance(error, ContextError) else error.code.name.lower()
        return {"error": {"message": error.message, "type": kind, "param": error.field or None, "code": code}}
