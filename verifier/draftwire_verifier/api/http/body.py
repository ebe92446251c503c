"""A request's body as JSON, within limits that bound the time and memory of everything after it."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect, Request

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import parse_json
from draftwire_verifier.api.http.dialect import HttpError
from draftwire_verifier.limits import Limits

_SLICE_CHARS = 1 << 16
_CONTAINER_WEIGHT = 8  # an object or an array takes about this many numbers' memory


async def read_body(request: Request, limits: Limits) -> dict[str, Any]:
    too_large = HttpError(413, f"the body is over {limits.max_http_body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > limits.max_http_body_bytes:
        raise too_large
    data = bytearray()
    try:
        async for part in request.stream():
            data += part
            if len(data) > limits.max_http_body_bytes:
                raise too_large
        text = data.decode("utf-8-sig")
    except (UnicodeDecodeError, ClientDisconnect):
        raise DraftwireError("the body is not whole UTF-8 text") from None
    return await asyncio.to_thread(_parse, text, limits)


def _crowded(text: str, most: int) -> bool:
    """Whether JSON has too many values. They are counted by the marks outside its strings, a slice at a time."""
    text, values, inside = text.replace("\\\\", "").replace('\\"', ""), 0, 0
    for start in range(0, len(text), _SLICE_CHARS):
        parts = text[start : start + _SLICE_CHARS].split('"')
        bare, inside = "".join(parts[inside::2]), (inside + len(parts) - 1) % 2
        values += bare.count(",") + bare.count(":") + _CONTAINER_WEIGHT * (bare.count("{") + bare.count("["))
        if values > most:
            return True
    return False


def _parse(text: str, limits: Limits) -> dict[str, Any]:
    # The parser holds the interpreter's lock until it is done, so the values are counted first.
    if _crowded(text, most := limits.max_http_body_values):
        raise HttpError(413, f"the body has over {most} values, an object or array counting {_CONTAINER_WEIGHT}")
    body: dict[str, Any] = parse_json(text, "body")
    require(isinstance(body, dict), "the body must be a JSON object")
    most = limits.max_messages
    require(
        not isinstance(messages := body.get("messages"), list) or len(messages) <= most,
        f"the chat has over {most} messages",
    )
    return body
