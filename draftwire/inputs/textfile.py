"""Text files as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from draftwire.errors import Code, DraftwireError

# The UTF-32 little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16, with or without a byte order mark, with every kind of line end made a newline."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DraftwireError(f"cannot read {path}: {error.strerror}", Code.NOT_FOUND) from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        encoding = "utf-16-be" if data[::2].count(0) > data[1::2].count(0) else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DraftwireError(f"{path}:{line}: this is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, source: str, first_line: int = 1) -> Any:
    """JSON whose errors name the source and line. A repeated key is an error, not a silent override."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise DraftwireError(f"{source}:{first_line}: the key {key!r} appears twice in one object")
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
