"""Reads prompt files: one prompt to a line, as plain text or as JSON."""

import re
from pathlib import Path

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import parse_json, read_text

Prompt = str | list[dict[str, str]]

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.txt")

_FIELDS = ("prompt", "messages", "turns")


def read_prompts(path: Path) -> list[Prompt]:
    """Read a file's prompts. It is JSON Lines if its name says so or its first line starts like an object."""
    numbered = enumerate(read_text(path).split("\n"), start=1)
    lines = [(number, text) for number, line in numbered if (text := line.lstrip("\ufeff").strip())]
    require(lines, f"{path} holds no prompts")
    first = lines[0][1]
    require(
        not re.match(r'\[\s*(\{|"|$)', first),
        f"{path}:{lines[0][0]}: this is a JSON array; put one object on each line",
    )
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\{\s*("|$)', first):
        return [_from_json(parse_json(text, str(path), number), f"{path}:{number}") for number, text in lines]
    return [text for _, text in lines]


def _from_json(record: object, where: str) -> Prompt:
    found = {name: record[name] for name in _FIELDS if record.get(name) is not None} if isinstance(record, dict) else {}
    match found:
        case {"prompt": str(text)} | {"turns": [str(text), *_]} if len(found) == 1 and text.strip():
            return text
        case {"messages": [_, *_] as messages} if len(found) == 1:
            return [_message(message, where) for message in messages]
    raise DraftwireError(
        f"{where}: expected an object with exactly one of prompt (text), messages (a chat) or turns (texts)"
    )


def _message(message: object, where: str) -> dict[str, str]:
    match message:
        case {"role": str(role), "content": str(content)}:
            return {"role": role, "content": content}
    raise DraftwireError(f"{where}: each message needs a role and a content, both text")
