"""Reads text and JSON files in the encodings that editors save them in."""

import json
from pathlib import Path
from typing import Any

from draftwire.errors import Code, DraftwireError, require

_MAX_BYTES = 1 << 30


def decode(data: bytes, source: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        text = data.decode(json.detect_encoding(data))
        if "\0" not in text:
            return text
        line, fault = text.count("\n", 0, text.index("\0")) + 1, "this holds a NUL byte, so it is not text"
    except UnicodeDecodeError as error:
        line, fault = data.count(b"\n", 0, error.start) + 1, "this is not UTF-8 or UTF-16 text"
    raise DraftwireError(f"{source}:{line}: {fault}; save it as UTF-8")


def read_text(path: Path) -> str:
    """Read a text file, and turn every kind of line end into a newline."""
    try:
        require(path.stat().st_size <= _MAX_BYTES, f"{path} is over 1 GiB, the most for a text file")
        data = path.read_bytes()
    except OSError as error:
        raise DraftwireError(f"cannot read {path}: {error.strerror}", Code.NOT_FOUND) from None
    return decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: str, first_line: int = 1) -> Any:
    """Parse JSON, naming the source and line in an error. A repeated key is an error, not a silent override."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise DraftwireError(f"{source}:{first_line}: the key {key[:100]!r} appears twice in one object")
            result[key] = value
        return result

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DraftwireError(f"{source}:{line}: not valid JSON at column {error.colno}: {error.msg}") from None
    except (RecursionError, ValueError):
        raise DraftwireError(f"{source}:{first_line}: the JSON is nested too deeply or holds a huge number") from None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def read_json_object(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """Read a file that holds a JSON object. An `optional` one that does not exist counts as empty."""
    found = {} if optional and not path.is_file() else read_json(path)
    require(isinstance(found, dict), f"{path} must hold a JSON object")
    return dict(found)


def nesting_depth(value: object) -> int:
    """Return how many objects and arrays lie one inside another in a JSON value."""
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
    return depth
