"""Reads a request's body as JSON, within limits that bound the time and memory of all later steps."""

import asyncio
from typing import Any

from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import parse_json
from draftwire_verifier.api.http.dialect import HttpError
from draftwire_verifier.limits import Limits

_SLICE_CHARS = 1 << 16
_CONTAINER_WEIGHT = 8  # an object or an array takes about this many numbers' memory


def limit_body(app: ASGIApp) -> ASGIApp:
    """Apply Starlette's limit on the body. The app keeps its own `send`, so that a refusal has its API's shape."""

    async def limited(scope: Scope, receive: Receive, send: Send) -> None:
        limit = Limits.max_http_body_bytes
        await RequestBodyLimitMiddleware(lambda _, counted, __: app(scope, counted, send), limit)(scope, receive, send)

    return limited


async def read_body(request: Request, limits: Limits) -> dict[str, Any]:
    try:
        text = (await request.body()).decode("utf-8-sig")
    except (UnicodeDecodeError, ClientDisconnect):
        raise DraftwireError("the body is not whole UTF-8 text") from None
    return await asyncio.to_thread(_parse, text, limits)


def _has_too_many_values(text: str, limit: int) -> bool:
    """Count JSON's values by the punctuation outside its strings, a slice at a time, and compare with the limit."""
    text, values, in_string = text.replace("\\\\", "").replace('\\"', ""), 0, 0
    for start in range(0, len(text), _SLICE_CHARS):
        parts = text[start : start + _SLICE_CHARS].split('"')
        outside_strings, in_string = "".join(parts[in_string::2]), (in_string + len(parts) - 1) % 2
        values += (
            outside_strings.count(",")
            + outside_strings.count(":")
            + _CONTAINER_WEIGHT * (outside_strings.count("{") + outside_strings.count("["))
        )
        if values > limit:
            return True
    return False


def _parse(text: str, limits: Limits) -> dict[str, Any]:
    # The parser holds the interpreter's lock until it is done, so the values are counted first.
    if _has_too_many_values(text, limit := limits.max_http_body_values):
        raise HttpError(413, f"the body has over {limit} values, an object or array counting {_CONTAINER_WEIGHT}")
    body: dict[str, Any] = parse_json(text, "body")
    require(isinstance(body, dict), "the body must be a JSON object")
    num_messages = len(messages) if isinstance(messages := body.get("messages"), list) else 0
    require(num_messages <= limits.max_messages, f"the chat has over {limits.max_messages} messages")
    return body
