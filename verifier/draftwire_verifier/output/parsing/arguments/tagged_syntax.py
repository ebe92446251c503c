"""Arguments between XML-like tags, as Qwen3-Coder, GLM and DeepSeek-V3.2 write them. A string is bare."""

import contextlib
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from draftwire.errors import DraftwireError
from draftwire_verifier.output.parsing.arguments.rules import ValueRules, other_than
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema, alternatives, member, type_of
from draftwire_verifier.output.parsing.arguments.syntax import ArgumentSyntax, parse_raw_string, to_json
from draftwire_verifier.output.parsing.lark import TEXT, LarkBuilder
from draftwire_verifier.output.parsing.markers import Parts, escape
from draftwire_verifier.output.parsing.reader import ParseStep, Sink, TextStream

_FREE_KEY = r'/[^\n<>"]+/'
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as some templates print them


@dataclass(frozen=True)
class TaggedSyntax(ArgumentSyntax):
    """Each argument is `key_open KEY key_close VALUE value_close after`. A value that is no string is JSON."""

    key_open: Parts
    key_close: Parts
    value_close: Parts
    after: str
    json_key_close: Parts = ()  # in place of `key_close` before JSON; without it, the schema tells JSON from a string

    @property
    def delimiters(self) -> Parts:
        return self.key_open + self.key_close + self.value_close

    def grammar(self, lark: LarkBuilder, tool: ToolSchema) -> str:
        rules = ValueRules(lark, tool)

        def field(key: str, schema: object) -> str:
            return self._argument(rules, f"/(?:{escape(key)})/", schema)

        def free_field(listed: Iterable[str], schema: object) -> str:
            return self._argument(rules, other_than(_FREE_KEY, listed), schema)

        return lark.either(rules.fields(each, field, free_field, "") for each in rules.parameters())

    def _argument(self, rules: ValueRules, key: str, schema: object) -> str:
        lark, options = rules.lark, rules.alternatives(schema)
        until_key_close = functools.partial(lark.until, body=key)
        texts = [rules.text(each) for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] != "string"]
        if not self.json_key_close:
            texts += _python_constants(others)
            others = [] if TEXT in texts else others  # free text covers the spelling of every other value
        values = []
        if texts:
            text = TEXT if TEXT in texts else f"({' | '.join(texts)})"
            values.append(f"{until_key_close(self.key_close)} {lark.until(self.value_close, text)}")
        if others:
            value = rules.exact_json({"anyOf": others}) if rules.strict else lark.either(map(rules.typed_value, others))
            key_close = self.json_key_close or self.key_close
            values.append(f"{until_key_close(key_close)} {value} {lark.sequence(*self.value_close)}")
        return f"{lark.sequence(*self.key_open)} {lark.either(values)} {lark.sequence(self.after)}"

    def parse(self, reader: TextStream, sink: Sink, schema: Schema, tail: Parts) -> ParseStep[None]:
        key_closes = "|".join(reader.pattern(each) for each in (self.key_close, self.json_key_close) if each)
        before = "{"
        while (yield from reader.accept(reader.pattern(self.key_open))):
            key, key_close = yield from reader.read_through(key_closes)
            sink(f"{before}{to_json(key)}: ")
            types = _types(schema, key)
            if self.json_key_close:
                types = set() if key_close == "".join(self.json_key_close) else {"string"}
            if types == {"string"}:
                yield from parse_raw_string(reader, sink, self.value_close)
            else:
                text, _ = yield from reader.read_through(reader.pattern(self.value_close))
                sink(_typed(text, types))
            yield from reader.expect(escape(self.after))
            before = ", "
        yield from reader.expect(f"(?={reader.pattern(tail)})")
        sink("{}" if before == "{" else "}")

    def write(self, arguments: dict[str, Any]) -> str:
        parts: list[str] = []
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            key_close = self.key_close if is_string else self.json_key_close or self.key_close
            parts += [*self.key_open, key, *key_close, value if is_string else to_json(value)]
            parts += [*self.value_close, self.after]
        return "".join(parts)


def _python_constants(options: list[Schema]) -> list[str]:
    """Return terminals for True, False and None, where the options allow those values."""
    constants: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
    allowed = [(each, value) for each in options for value in constants.get(each["type"], ())]
    return [f'"{value}"' for each, value in allowed if each.get("const", value) is value]


def _types(schema: Schema, key: str) -> set[str]:
    """Return the types that an argument may have, or none if the schema cannot tell."""
    with contextlib.suppress(DraftwireError):
        objects = [each for each in alternatives(schema, schema) if each["type"] == "object"]
        listed = [each["properties"][key] for each in objects if key in member(each, "properties", dict)]
        unlisted = ["patternProperties" in each or each.get("additionalProperties", True) for each in objects]
        return {each["type"] for each in alternatives({"anyOf": listed or unlisted}, schema)}
    return set()


def _typed(text: str, types: set[str]) -> str:
    """Convert a bare value to JSON. It is a string unless it spells a value of another type that is allowed."""
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(_PYTHON.get(text, text))
        kind = type_of(value)
        if "string" not in types or (kind != "string" and types & {kind, "number" if kind == "integer" else kind}):
            json.dumps(value, allow_nan=False)
            return _PYTHON.get(text, text)
    return to_json(text)
