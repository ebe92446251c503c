"""Takes a tool's JSON Schema apart. Wherever it simplifies, it allows more values and never fewer."""

import functools
import json
from typing import Any, NamedTuple

import regex
from llguidance import LLMatcher

from draftwire.errors import DraftwireError, require

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")
_MAX_ALTERNATIVES = 2048  # references and nested unions can unfold to far more than a schema's size
_MAX_COUNT = 256  # larger lengths and repeat counts make a grammar slow, or too large
_MAX_FLOATING_COUNT = 4
_MAX_EXACT_NUMBER = 1e15  # llguidance holds bounds as doubles
_EXACT_FORMATS = ("date", "time", "date-time", "uuid", "ipv4")  # llguidance's others leave valid values out
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_GROUPS = regex.compile(r"(?s)\\.|\[(?:\\.|[^]\\])*\]|\((?:(?R)|[^()])*+\)")


class ToolSchema(NamedTuple):
    schema: Schema
    strict: bool


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def member(schema: Schema, key: str, kind: type[Any]) -> Any:
    if not isinstance(value := schema.get(key, kind()), kind):
        raise DraftwireError(f"{key} in a tool's schema must be a JSON {_TYPES[kind]}")
    return value


def _follow(root: Schema, reference: str) -> object:
    target: Any = root
    for step in reference.split("/")[1:]:
        steps = {str(at): each for at, each in enumerate(target)} if isinstance(target, list) else target
        target = steps.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(steps, dict) else None
    if target is None or reference.partition("/")[0] != "#":
        raise DraftwireError(f"a tool's schema refers to {reference[:100]!r}, which is not in it")
    return target


def _merge(outer: Schema, inner: object) -> object:
    """Apply the keywords beside a reference or a union to one of its parts."""
    if not isinstance(inner, dict):
        return inner and outer
    merged = outer | inner
    if "properties" in outer and "properties" in inner:
        merged["properties"] = member(outer, "properties", dict) | member(inner, "properties", dict)
    if "required" in outer and "required" in inner:
        merged["required"] = member(outer, "required", list) + member(inner, "required", list)
    return merged


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return the schema as a union of schemas of one `type` each, with no reference or union at the top.

    Only strings have an `enum`; any other listed value is a `const`.
    """
    found: list[Schema] = []
    stack, num_steps = [schema], 0
    while stack:
        num_steps += 1
        require(num_steps <= _MAX_ALTERNATIVES, f"a tool's schema unfolds to over {_MAX_ALTERNATIVES} alternatives")
        if (each := stack.pop()) is False:
            continue
        each = dict(each) if isinstance(each, dict) else {}
        parts = []
        if each.pop("nullable", False) is True:  # OpenAPI's keyword
            found.append({"type": "null"})
        if "$ref" in each:
            parts = [_follow(root, member({"$ref": each.pop("$ref")}, "$ref", str))]
        elif key := next((key for key in ("anyOf", "oneOf") if key in each), None):
            parts = member({key: each.pop(key)}, key, list)
        elif len(member(each, "allOf", list)) == 1:
            parts = each.pop("allOf")
        else:
            found += _by_type(each)
        stack += [_merge(each, part) for part in reversed(parts)]
    return found


def _by_type(schema: Schema) -> list[Schema]:
    if "enum" in schema or "const" in schema:
        values = [schema["const"]] if "const" in schema else member(schema, "enum", list)
        strings = [value for value in values if isinstance(value, str)]
        others = [{"type": type_of(value), "const": value} for value in values if not isinstance(value, str)]
        return [{"type": "string", "enum": strings}, *others] if strings else others
    stated = schema.get("type", "object" if "properties" in schema else [*_EVERY_TYPE])
    kinds = stated if isinstance(stated, list) else [stated]
    require(all(kind in (*_EVERY_TYPE, "integer") for kind in kinds), "a tool's schema has an unknown type")
    return [schema | {"type": kind} for kind in kinds]


def without_extra_properties(schema: Schema) -> Schema:
    """Forbid unlisted parameters unless the tool asks for them, since its function would not take them."""
    required = set(map(str, member(schema, "required", list)))
    listed = "properties" in schema and required <= set(member(schema, "properties", dict))
    simple = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties", "if"}
    return {"additionalProperties": False} | schema if listed and simple else schema


def with_root(schema: Schema, root: Schema) -> Schema:
    """Return part of a schema as a schema of its own, in which references still find their targets."""
    options = {"x-guidance": root.get("x-guidance", {})}
    if '"$ref": "#' not in json.dumps(schema):
        return schema | options
    text = json.dumps({"allOf": [schema], "$defs": {"root": root}})
    moved: Schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved | options


def enforceable(schema: Schema) -> Schema:
    """Return one of `alternatives` with only the limits that a grammar enforces exactly and cheaply."""
    kind = schema["type"]
    kept: Schema = {}
    if listed := schema.keys() & {"const", "enum"}:
        return {key: schema[key] for key in ("type", *listed)}
    if kind in ("integer", "number"):
        numbers = {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}
        kept = {key: number for key, number in numbers.items() if abs(number) < _MAX_EXACT_NUMBER}
    elif kind == "string" and schema.get("format") in _EXACT_FORMATS:
        kept = {"format": schema["format"]}
    elif kind == "string" and _is_simple_pattern(schema.get("pattern")):
        kept = {"pattern": schema["pattern"]}
    elif kind in ("string", "array"):
        counts = ("minLength", "maxLength") if kind == "string" else ("minItems", "maxItems")
        kept = {key: schema[key] for key in counts if type(schema.get(key)) is int and 0 <= schema[key] <= _MAX_COUNT}
    return {"type": kind} | (kept if kept and _compiles(json.dumps({"type": kind} | kept)) else {})


def _is_simple_pattern(pattern: object) -> bool:
    """Whether a pattern is short, has few states, and has no `|` that its anchors do not cover."""
    if not isinstance(pattern, str) or len(pattern) > _MAX_COUNT or "|" in _GROUPS.sub("", pattern):
        return False
    # A count that can start at many places takes a state for each set of those places.
    counts_start_once = pattern.startswith("^") and not regex.search(r"[*+]|,\}|\)\{", pattern)
    counts = map(int, regex.findall(r"[{,]([0-9]+)(?=[,}])", pattern))
    return max(counts, default=0) <= (_MAX_COUNT if counts_start_once else _MAX_FLOATING_COUNT)


@functools.lru_cache(1024)
def _compiles(schema: str) -> bool:
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
