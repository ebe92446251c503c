"""Arguments as Gemma 4 writes them: JSON with bare keys, no spaces, and strings between markers."""

from collections.abc import Iterable
from typing import Any

import regex

from draftwire_verifier.output.parsing.arguments.rules import ValueRules, other_than
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema
from draftwire_verifier.output.parsing.arguments.syntax import ArgumentSyntax, parse_raw_string, to_json
from draftwire_verifier.output.parsing.lark import TEXT, LarkBuilder
from draftwire_verifier.output.parsing.markers import Marker, Parts, escape
from draftwire_verifier.output.parsing.reader import ParseStep, Sink, TextStream

_QUOTE = Marker('<|"|>')
# A bare key may hold a colon where no value could start after it, as in a URL. Any key may be quoted.
_BARE_KEY = r"[^:}<][^:]*(?::[^-0-9tfn:,<\[\]{}][^:,<\[\]{}]*)*"
_READABLE_KEY = r"[^:}<][^:]*(?::[^,<\[\]{}]*)?"  # what the parser can tell from its value


class _GemmaRules(ValueRules):
    SEPARATOR = '","'

    def _quoted(self, body: str) -> str:
        return f"{self.lark.sequence(_QUOTE)} {self.lark.until((_QUOTE,), body)}"

    def _string(self, schema: Schema) -> str:
        return self._quoted(self.text(schema))

    def _field(self, key: str, schema: object) -> str:
        keys = [self._quoted(f"/(?:{escape(key)})/") + ' ":"']
        if regex.fullmatch(_READABLE_KEY, key):
            keys.append(self.lark.sequence(key, ":"))
        return f"{self.lark.either(keys)} {self.value(schema)}"

    def _free_field(self, listed: Iterable[str], schema: object) -> str:
        bare = self.lark.rule(other_than(f"/{_BARE_KEY}/", listed) + ' ":"', "terminal")
        quoted = self._quoted(other_than(TEXT, listed)) + ' ":"'
        return f"{self.lark.either([bare, quoted])} {self.value(schema)}"


class GemmaSyntax(ArgumentSyntax):
    @property
    def delimiters(self) -> Parts:
        return (_QUOTE,)

    def grammar(self, lark: LarkBuilder, tool: ToolSchema) -> str:
        rules = _GemmaRules(lark, tool)
        return lark.either(map(rules.typed_value, rules.parameters()))

    def parse(self, reader: TextStream, sink: Sink, schema: Schema, tail: Parts) -> ParseStep[None]:
        quote = reader.pattern([_QUOTE])
        brackets = [(yield from reader.expect(r"\{"))[0]]
        sink(delimiter := "{")
        while brackets:
            key = None
            if brackets[-1] == "{" and delimiter in "{,":
                key = yield from _key_start(reader, quote)
            text, delimiter = yield from reader.read_through(rf"{quote}|[][{{}},]")
            if key is not None:
                rest, colon, text = text.rpartition(":")  # a number, true, false and null have no colon
                sink(f"{to_json(key + colon + rest)}: ")
            sink(text)
            if delimiter not in "[]{},":
                yield from parse_raw_string(reader, sink, (_QUOTE,))
                continue
            sink(", " if delimiter == "," else delimiter)
            if delimiter in "[{":
                brackets.append(delimiter)
            elif delimiter != ",":
                brackets.pop()

    def write(self, arguments: dict[str, Any]) -> str:
        return _write(arguments)


def _key_start(reader: TextStream, quote: str) -> ParseStep[str | None]:
    """Read a key as far as the first colon, or a whole quoted key. Return None at the end of an empty object."""
    if (yield from reader.accept(quote)):
        key, _ = yield from reader.read_through(f"{quote}:")
    elif reader.text.startswith("}"):
        return None
    else:
        key, _ = yield from reader.read_through(":")
    return key


def _write(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else to_json(value)
