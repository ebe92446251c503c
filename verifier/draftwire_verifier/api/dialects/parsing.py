"""Parses an HTTP request's body, and finds the model that it names. This runs in a worker."""

import difflib
import fnmatch
import glob
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from draftwire.errors import Code, DraftwireError, FieldError, require
from draftwire.inputs.textfile import nesting_depth, parse_json
from draftwire.sources.locating import listed_name
from draftwire_verifier.api.dialects.dialect import HttpError
from draftwire_verifier.limits import Limits

_SLICE_CHARS = 1 << 16
_CONTAINER_WEIGHT = 8  # an object or an array takes about this many numbers' memory
_MAX_NAME_CHARS = 4096
_GZIP = 16 + zlib.MAX_WBITS


class ModelNames(NamedTuple):
    """The names that a model answers to."""

    listed: Sequence[str]  # the first is the default
    unlisted: Sequence[str]  # in which `*` stands for any text
    adapters: Sequence[str] = ()

    @classmethod
    def of(cls, model: str, served: Sequence[str], adapters: Iterable[str]) -> "ModelNames":
        own = [name for name in served if "*" not in name] or [listed_name(model)]
        return cls([*own, *adapters], [*served, listed_name(model), model], [*adapters])

    @property
    def all(self) -> set[str]:
        return {*self.listed, *self.unlisted}

    def matches(self, name: str) -> bool:
        patterns = ("*".join(map(glob.escape, each.split("*"))) for each in self.unlisted)
        return name in self.listed or any(fnmatch.fnmatchcase(name, each) for each in patterns)

    def resolve(self, asked: object) -> str:
        name = checked_model_name(asked)
        if name and not self.matches(name):
            raise unknown_model(name, self.listed)
        return name or self.listed[0]


def checked_model_name(asked: object) -> str:
    if not isinstance(asked, str | None):
        raise FieldError("model", "must be a string")
    if asked and len(asked) > _MAX_NAME_CHARS:
        raise FieldError("model", f"is over {_MAX_NAME_CHARS} characters")
    return asked or ""


def unknown_model(name: str, listed: Sequence[str]) -> DraftwireError:
    near = difflib.get_close_matches(name[:200], listed, 1)
    advice = f"did you mean {near[0]!r}?" if near else "see /v1/models"
    return FieldError("model", f"this server has no model {name[:200]!r}; {advice}", Code.NOT_FOUND)


class Body(NamedTuple):
    data: bytes
    is_gzip: bool = False

    def parse(self, limits: Limits) -> dict[str, Any]:
        try:
            text = (_decompress(self.data, limits) if self.is_gzip else self.data).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise DraftwireError("the body is not UTF-8 text") from None
        if _has_too_many_values(text, limit := limits.max_http_body_values):
            raise HttpError(413, f"the body has over {limit} values, an object or array counting {_CONTAINER_WEIGHT}")
        body: dict[str, Any] = parse_json(text, "body")
        require(isinstance(body, dict), "the body must be a JSON object")
        depth = limits.max_http_body_depth
        require(nesting_depth(body) <= depth, f"the body is nested too deeply; the limit is {depth} levels")
        num_messages = len(messages) if isinstance(messages := body.get("messages"), list) else 0
        require(num_messages <= limits.max_messages, f"the chat has over {limits.max_messages} messages")
        return body


def _decompress(data: bytes, limits: Limits) -> bytes:
    stream = zlib.decompressobj(_GZIP)
    try:
        plain = stream.decompress(data, limits.max_http_body_bytes + 1)
    except zlib.error:
        raise DraftwireError("the body is not valid gzip, as its Content-Encoding says") from None
    if len(plain) > limits.max_http_body_bytes:
        raise HttpError(413, f"the body is over {limits.max_http_body_bytes} bytes once it is decompressed")
    require(stream.eof and not stream.unused_data, "the body is not one whole gzip stream")
    return plain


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
