"""Parses a call's arguments in each of the three syntaxes, and passes them on as JSON while they arrive."""

import contextlib
import json
from collections.abc import Callable

from draftwire_verifier.output.parsing.argument_rules import PARAMETER_END
from draftwire_verifier.output.parsing.formats import QUOTE, escape
from draftwire_verifier.output.parsing.reader import ParseStep, Sink, TextStream
from draftwire_verifier.output.parsing.schemas import Schema, alternatives, member, type_of

_PYTHON = {"True": "true", "False": "false", "None": "null"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class ArgumentsParser:
    def __init__(self, reader: TextStream, sink: Sink, schema: Schema, pattern: Callable[[list[str]], str]) -> None:
        self._reader, self._sink, self._schema, self._pattern = reader, sink, schema, pattern

    def json(self) -> ParseStep[None]:
        reader, sink, depth = self._reader, self._sink, 1
        sink((yield from reader.expect(r"\{"))[0])
        while depth:
            sink(found := (yield from reader.through(r'[{}"]', sink)))
            depth += {"{": 1, "}": -1}.get(found, 0)
            inside = found == '"'
            while inside:
                sink(found := (yield from reader.through(r'\\.|"', sink)))
                inside = found != '"'

    def xml(self) -> ParseStep[None]:
        before, end = "{", escape(PARAMETER_END)
        while found := (yield from self._reader.accept(r"<parameter=([^\n]*)>\n")):
            self._sink(f"{before}{_quoted(found[1])}: ")
            if (types := self._types(found[1])) == {"string"}:
                yield from self._string(end)
            else:
                parts: list[str] = []
                yield from self._reader.through(end, parts.append)
                self._sink(_typed("".join(parts), types))
            yield from self._reader.expect(r"\n")
            before = ", "
        yield from self._reader.expect(r"(?=</function>)")
        self._sink("{}" if before == "{" else "}")

    def gemma(self) -> ParseStep[None]:
        reader, sink, quote = self._reader, self._sink, self._pattern([QUOTE])
        brackets = [(yield from reader.expect(r"\{"))[0]]
        sink(last := "{")
        while brackets:
            keyed = brackets[-1] == "{" and last in "{,"
            if keyed and (key := (yield from reader.accept(r"([^:}][^:]*):"))):
                sink(f"{_quoted(key[1])}: ")
            scalar: list[str] = []
            last = yield from reader.through(rf"{quote}|[][{{}},]", scalar.append)
            sink(_PYTHON.get(text := "".join(scalar), text))
            if last not in "[]{},":
                yield from self._string(quote)
                continue
            sink(", " if last == "," else last)
            if last in "[{":
                brackets.append(last)
            elif last != ",":
                brackets.pop()

    def _string(self, end: str) -> ParseStep[None]:
        self._sink('"')
        yield from self._reader.through(end, lambda text: self._sink(_quoted(text)[1:-1]))
        self._sink('"')

    def _types(self, key: str) -> set[str]:
        objects = [each for each in alternatives(self._schema, self._schema) if each["type"] == "object"]
        listed = [each["properties"][key] for each in objects if key in member(each, "properties", dict)]
        schemas = listed or [each.get("additionalProperties", True) for each in objects]
        return {each["type"] for each in alternatives({"anyOf": schemas}, self._schema)}


def _typed(text: str, types: set[str]) -> str:
    """Convert a bare value to JSON. It is a string unless it spells a value of another type that is allowed."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON.get(text, text))
        kind = type_of(value)
        if "string" not in types or (kind != "string" and types & {kind, "number" if kind == "integer" else kind}):
            json.dumps(value, allow_nan=False)
            return _PYTHON.get(text, text)
    return _quoted(text)
