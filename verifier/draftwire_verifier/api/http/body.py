"""Receives a request's body, within its limits on size and time. A worker parses it."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from draftwire.errors import DraftwireError
from draftwire_verifier.api.dialects.dialect import HttpError
from draftwire_verifier.api.dialects.parsing import Body
from draftwire_verifier.api.held_bytes import Hold
from draftwire_verifier.limits import Limits

_LARGE_BYTES = 64 << 10  # uvicorn stops reading a connection once so much of its body is waiting


async def read_body(request: Request, hold: Hold, limits: Limits, turn: asyncio.Lock) -> Body:
    """Read a body. Large ones wait for the `turn` after each chunk, so that the event loop also serves the others."""
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("", "identity", "gzip"):
        raise HttpError(415, f"the Content-Encoding {encoding[:40]!r} is not supported; send gzip or none")
    too_large = HttpError(413, f"the body is over {limits.max_http_body_bytes} bytes")
    if int(request.headers.get("content-length", 0)) > limits.max_http_body_bytes:
        raise too_large
    chunks, size = [], 0
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                hold.grow(len(chunk))
                if size > limits.max_http_body_bytes:
                    raise too_large
                if size > _LARGE_BYTES:
                    async with turn:
                        await asyncio.sleep(0)
        return Body(b"".join(chunks), is_gzip=encoding == "gzip")
    except TimeoutError:
        raise HttpError(408, f"the body did not arrive in {limits.max_upload_seconds} s") from None
    except ClientDisconnect:
        raise DraftwireError("the client left before its body was complete") from None
    finally:
        chunks.clear()  # an error's traceback keeps this frame for a while
