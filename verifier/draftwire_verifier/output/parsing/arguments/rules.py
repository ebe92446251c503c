"""Builds the grammar of the values that a tool's schema allows. The properties of an object come in any order."""

import json
from collections.abc import Callable, Iterable

import regex
from llguidance import LLMatcher

from draftwire.errors import DraftwireError, require
from draftwire_verifier.output.parsing.arguments import schemas
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema, member
from draftwire_verifier.output.parsing.lark import MAX_COUNTED_ITEMS, TEXT, LarkBuilder
from draftwire_verifier.output.parsing.markers import ANY, escape

_JSON_STRING = r'/"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/'
# JSON Schema's \w and \d are ASCII, and the other three would end a Lark expression.
_AS_LARK = {r"\w": "[[:word:]]", r"\W": "[[:^word:]]", r"\d": "[0-9]", r"\D": "[^0-9]"}
_AS_LARK |= {each: escape(each) for each in "/\n\r"}
_MAX_PARTS = 20_000  # references can make a schema unfold to far more than its size
_MAX_DEPTH = 32
_UNENFORCED = {
    *("allOf", "not", "if", "format", "prefixItems", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


def other_than(body: str, texts: Iterable[str]) -> str:
    """Return a terminal for what `body` matches, apart from these texts."""
    listed = "|".join(map(escape, texts))
    return f"({body} & ~/(?:{listed})/)" if listed else body


class ValueRules:
    """The rules for one tool's values, in JSON's syntax unless a subclass spells strings and keys otherwise.

    What cannot be enforced is an error in a strict tool. In any other, the grammar allows more there.
    """

    SEPARATOR = '", "'

    def __init__(self, lark: LarkBuilder, tool: ToolSchema) -> None:
        self.lark, self._root, self.strict = lark, tool.schema, tool.strict
        self._names: dict[str, str] = {}
        self._num_parts = self._depth = 0

    def parameters(self) -> list[Schema]:
        """Return the alternatives of the whole object of arguments."""
        closed = schemas.without_extra_properties(self._root)
        objects = [each for each in self.alternatives(closed) if each["type"] == "object"]
        require(objects, "a tool's parameters must be an object")
        return objects

    def alternatives(self, schema: object) -> list[Schema]:
        try:
            require(self._num_parts <= _MAX_PARTS, f"a tool's schema unfolds to over {_MAX_PARTS} parts")
            require(self._depth <= _MAX_DEPTH, f"a tool's schema unfolds to over {_MAX_DEPTH} levels")
            found = schemas.alternatives(schema, self._root)
            require(found, "a tool's schema has a part that no value fits")
        except DraftwireError:
            if self.strict:
                raise
            found = schemas.alternatives(True, {})
        self._num_parts += len(found)
        return found

    def value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._names:
            name = self._names[key] = self.lark.name()  # before its parts, which may refer to it
            self._depth += 1
            self.lark.define(name, " | ".join(map(self.typed_value, self.alternatives(schema))))
            self._depth -= 1
        return self._names[key]

    def typed_value(self, schema: Schema) -> str:
        if schema["type"] == "object":
            fields = self.fields(schema, self._field, self._free_field, self.SEPARATOR)
            return f'"{{" {fields} "}}"'
        if schema["type"] == "array":
            return self._array(schema)
        return self._string(schema) if schema["type"] == "string" else self.exact_json(self._limits(schema))

    def exact_json(self, schema: Schema) -> str:
        """Return llguidance's own rule for part of the schema. Properties come in the schema's order there."""
        return self.lark.json(schemas.with_root(schema, self._root) if self.strict else schema)

    def fields(
        self,
        schema: Schema,
        field: Callable[[str, object], str],
        free_field: Callable[[Iterable[str], object], str],
        separator: str,
    ) -> str:
        """Match an object's properties. The two functions give the rule of a listed one, and that of any other."""
        self._check(schema)
        if "const" in schema:
            properties = {key: {"const": each} for key, each in schema["const"].items()}
            schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
        names = schema.get("required")  # old drafts have a boolean here
        required = dict.fromkeys(map(str, names if isinstance(names, list) else ()), True)
        properties = required | member(schema, "properties", dict)
        is_countable = not self.strict or len(properties) <= MAX_COUNTED_ITEMS
        require(is_countable, f"this model's call format takes {MAX_COUNTED_ITEMS} properties in a strict object")
        rules = {key: field(key, value) for key, value in properties.items() if value is not False}
        others = "patternProperties" in schema or schema.get("additionalProperties", True)
        return self.lark.any_order(
            [rule for key, rule in rules.items() if key in required],
            [rule for key, rule in rules.items() if key not in required],
            "" if others is False else free_field(properties, others),
            separator,
        )

    def text(self, schema: Schema) -> str:
        """Return a terminal for a string that is written with no escapes."""
        if "enum" in schema:
            return f"/(?:{'|'.join(map(escape, schema['enum']))})/"
        self._check(schema)
        schema = self._limits(schema)
        terms = []
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.){_count(schema, 'Length', 0)}/")
        if pattern := member(schema, "pattern", str):
            anchored = regex.fullmatch(r"(?s)(\^?)(.*?)((?<!\\)\$?)", pattern + " " * pattern.endswith("\\"))
            assert anchored
            start, body, end = anchored.groups()
            body = regex.sub(r"(?s)\\.|[/\n\r]", lambda found: _AS_LARK.get(found[0], found[0]), body)
            term = f"/{'' if start else ANY}(?:{body}){'' if end else ANY}/"
            problem = LLMatcher.validate_grammar(f"start: {term}")
            require(not (self.strict and problem), f"the pattern {pattern[:100]!r} cannot be enforced")
            terms += [] if problem else [term]
        return " & ".join(terms) or TEXT

    def _limits(self, schema: Schema) -> Schema:
        return schema if self.strict else schemas.enforceable(schema)

    def _check(self, schema: Schema) -> None:
        skipped = min(schema.keys() & _UNENFORCED, default="")
        require(not (self.strict and skipped), f"this model's call format cannot enforce {skipped} in a strict tool")

    def _string(self, schema: Schema) -> str:
        limits = self._limits(schema)
        return self.exact_json(limits) if len(limits) > 1 else self.lark.rule(_JSON_STRING, "terminal")

    def _field(self, key: str, schema: object) -> str:
        return f"{self.lark.sequence(json.dumps(key, ensure_ascii=False), ': ')} {self.value(schema)}"

    def _free_field(self, listed: Iterable[str], schema: object) -> str:
        key = other_than(_JSON_STRING, (json.dumps(key, ensure_ascii=False) for key in listed))
        return f"{self.lark.rule(f'{key} /: /', 'terminal')} {self.value(schema)}"

    def _array(self, schema: Schema) -> str:
        if "const" in schema:
            items = f" {self.SEPARATOR} ".join(self.value({"const": each}) for each in schema["const"])
            return f'"[" {items} "]"'
        self._check(schema)
        limits = self._limits(schema)
        if limits.get("maxItems") == 0:
            return '"[" "]"'
        item = self.value("prefixItems" in schema or schema.get("items") or True)
        items = f"{item} ({self.SEPARATOR} {item}){_count(limits, 'Items', 1)}"
        return f'"[" ({items}){"" if limits.get("minItems") else "?"} "]"'


def _count(schema: Schema, unit: str, less: int) -> str:
    least = max(member(schema, f"min{unit}", int) - less, 0)
    return f"{{{least},{member(schema, f'max{unit}', int) - less if f'max{unit}' in schema else ''}}}"
