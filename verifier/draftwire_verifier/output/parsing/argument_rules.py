"""Builds the grammar that constrains a call's arguments to its tool's schema, in each of the three syntaxes."""

import json
from typing import Any

import regex
from llguidance import LLMatcher

from draftwire.errors import require
from draftwire_verifier.output.parsing.formats import ANY, QUOTE, Marker, escape
from draftwire_verifier.output.parsing.lark import TEXT, LarkBuilder
from draftwire_verifier.output.parsing.schemas import Schema, alternatives, member, without_extra_properties

PARAMETER_END = Marker("\n</parameter>")
_FREE_KEY = r"[\w.-]{1,128}"
_MAX_STEPS = 20_000  # references can make a schema unfold to far more than its size
_UNENFORCED = {
    *("allOf", "not", "if", "format", "prefixItems", "contains", "uniqueItems", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}


class ArgumentRules:
    """The rules for one tool's arguments. Properties come in one order, as they do in llguidance's JSON."""

    def __init__(self, lark: LarkBuilder, root: Schema, strict: bool) -> None:
        self._lark, self._root, self._strict = lark, root, strict
        self._values: dict[str, str] = {}
        self._steps = 0

    def json(self) -> str:
        return self._lark.json({"type": "object"} | without_extra_properties(self._root))

    def xml(self) -> str:
        return self._lark.either(self._parameters(each) for each in self._objects())

    def gemma(self) -> str:
        return self._lark.either(self._object(each) for each in self._objects())

    def _alternatives(self, schema: object) -> list[Schema]:
        found = alternatives(schema, self._root)
        self._steps += len(found)
        require(found, "a tool's schema has a part that no value fits")
        require(self._steps <= _MAX_STEPS, f"a tool's schema unfolds to over {_MAX_STEPS} parts")
        return found

    def _objects(self) -> list[Schema]:
        objects = [each for each in self._alternatives(self._root) if each["type"] == "object"]
        require(objects, "a tool's parameters must be an object")
        return objects

    def _check(self, schema: Schema) -> None:
        skipped = min(schema.keys() & _UNENFORCED, default="")
        require(not (self._strict and skipped), f"this model's call format cannot enforce {skipped} in a strict tool")

    def _fields(self, schema: Schema) -> tuple[list[tuple[str, object, bool]], object]:
        """Return each property's key, schema and whether it is required, and the schema of any other properties."""
        self._check(schema)
        required = dict.fromkeys(map(str, member(schema, "required", list)), True)
        properties = member(schema, "properties", dict)
        properties = properties | {key: True for key in required if key not in properties}
        fields = [(key, value, key in required) for key, value in properties.items() if value is not False]
        return fields, without_extra_properties(schema).get("additionalProperties", True)

    def _free_key(self, schema: Schema) -> str:
        listed = "|".join(map(escape, member(schema, "properties", dict)))
        return f"(/{_FREE_KEY}/ & ~/{listed}/)" if listed else f"/{_FREE_KEY}/"

    def _text(self, schema: Schema) -> str:
        """Return a terminal for a string that is written with no escapes."""
        if "const" in schema:
            return f"/{escape(schema['const'])}/" if schema["const"] else '""'
        self._check(schema)
        terms = []
        if schema.keys() & {"minLength", "maxLength"}:
            terms.append(f"/(?s:.){_count(schema, 'Length', 0)}/")
        if pattern := member(schema, "pattern", str):
            anchored = regex.fullmatch(r"(?s)(\^?)(.*?)((?<!\\)\$?)", pattern + " " * pattern.endswith("\\"))
            assert anchored
            start, body, end = anchored.groups()
            body = regex.sub(r"(?s)\\.|[/\n\r]", lambda found: found[0] if found[0][1:] else escape(found[0]), body)
            term = f"/{'' if start else ANY}(?:{body}){'' if end else ANY}/"
            problem = LLMatcher.validate_grammar(f"start: {term}")
            require(not (self._strict and problem), f"the pattern {pattern[:100]!r} cannot be enforced")
            terms += [] if problem else [term]
        return " & ".join(terms) or TEXT

    def _json_rule(self, schema: Schema) -> str:
        """Return a JSON rule for part of the schema, with the definitions that it may refer to."""
        refers = "$ref" in json.dumps(schema)
        shared = ("x-guidance", "$defs", "definitions") if refers else ("x-guidance",)
        return self._lark.json(schema | {key: self._root[key] for key in shared if key in self._root})

    # Qwen's XML: a string is bare, and anything else is JSON.

    def _parameters(self, schema: Schema) -> str:
        lark, (fields, others) = self._lark, self._fields(schema)
        expressions = [
            lark.rule(lark.sequence(f"<parameter={escape(key)}>\\n") + self._parameter(value)) + "?" * (not required)
            for key, value, required in fields
        ]
        if others is not False:
            key = lark.rule(f'"<parameter=" {self._free_key(schema)} ">\\n"', "terminal")
            expressions.append(f"({key}{self._parameter(others)})*")
        return " ".join(expressions) or '""'

    def _parameter(self, schema: object) -> str:
        lark, options = self._lark, self._alternatives(schema)
        texts = [self._text(each) for each in options if each["type"] == "string"]
        if TEXT in texts:  # which covers the spelling of every other value
            return f' {lark.until(PARAMETER_END)} "\\n"'
        # The templates print these as Python does.
        python: dict[str, list[object]] = {"boolean": [True, False], "null": [None]}
        texts += [
            f'"{value}"'
            for each in options
            for value in python.get(each["type"], ())
            if each.get("const", value) is value
        ]
        expressions = [lark.until(PARAMETER_END, f"({' | '.join(texts)})")] if texts else []
        if rest := [each for each in options if each["type"] != "string"]:
            expressions.append(f"{self._json_rule({'anyOf': rest})} {lark.sequence(PARAMETER_END)}")
        return f' {lark.either(expressions)} "\\n"'

    # Gemma's: JSON with bare keys in sorted order, no spaces, and strings between markers.

    def _value(self, schema: object) -> str:
        key = json.dumps(schema)
        if key not in self._values:
            name = self._values[key] = self._lark.name()  # before its parts, which may refer to it
            self._lark.define(name, " | ".join(map(self._typed, self._alternatives(schema))))
        return self._values[key]

    def _typed(self, schema: Schema) -> str:
        if schema["type"] == "string":
            return f"{self._lark.sequence(QUOTE)} {self._lark.until(QUOTE, self._text(schema))}"
        if schema["type"] == "object":
            return self._object(_fixed(schema["const"]) if "const" in schema else schema)
        if schema["type"] != "array":
            return self._json_rule(schema)
        if "const" in schema:
            return '"[" ' + ' "," '.join(self._value({"const": each}) for each in schema["const"]) + ' "]"'
        self._check(schema)
        if schema.get("maxItems") == 0:
            return '"[" "]"'
        item = self._value(schema.get("items") or True)
        return f'"[" ({item} ("," {item}){_count(schema, "Items", 1)}){"" if schema.get("minItems") else "?"} "]"'

    def _object(self, schema: Schema) -> str:
        lark, (fields, others) = self._lark, self._fields(schema)
        first = later = '""'  # the fields from here on, where none and where some came before
        if others is not False:
            field = lark.rule(f'{self._free_key(schema)} ":"', "terminal") + " " + self._value(others)
            later = lark.rule(f'("," {field})*')
            first = lark.rule(f"({field} {later})?")
        for key, value, required in sorted(fields, key=lambda each: each[0].lower(), reverse=True):
            field = f"{lark.sequence(escape(key) + ':')} {self._value(value)} {later}"
            first = lark.either([field] if required else [field, first])
            later = lark.either([f'"," {field}'] if required else [f'"," {field}', later])
        return f'"{{" {first} "}}"'


def _fixed(value: dict[str, Any]) -> Schema:
    return {"properties": {key: {"const": each} for key, each in value.items()}, "required": [*value]}


def _count(schema: Schema, unit: str, less: int) -> str:
    least = max(member(schema, f"min{unit}", int) - less, 0)
    return f"{{{least},{member(schema, f'max{unit}', int) - less if f'max{unit}' in schema else ''}}}"
