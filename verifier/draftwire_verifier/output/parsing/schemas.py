"""Takes JSON Schemas apart, for the formats whose arguments are not JSON."""

from typing import Any

from draftwire.errors import DraftwireError

Schema = dict[str, Any]

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ("string", "number", "boolean", "null", "array", "object")


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def member(schema: Schema, key: str, kind: type[Any]) -> Any:
    if not isinstance(value := schema.get(key, kind()), kind):
        raise DraftwireError(f"{key} in a tool's schema must be a JSON {_TYPES[kind]}")
    return value


def _follow(root: Schema, reference: str) -> object:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if target is None or not reference.startswith("#"):
        raise DraftwireError(f"a tool's schema refers to {reference[:100]!r}, which is not in it")
    return target


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return the schema as a union of schemas of one `type` each, with no reference, union or `enum` at the top."""
    found: list[Schema] = []
    stack, seen = [schema], set()
    while stack:
        if (each := stack.pop()) is False:
            continue
        each = dict(each) if isinstance(each, dict) else {}
        if "$ref" in each:
            if (reference := member(each, "$ref", str)) in seen:
                continue
            seen.add(each.pop("$ref"))
            parts = [_follow(root, reference)]
        elif key := next((key for key in ("anyOf", "oneOf") if key in each), None):
            parts = member({key: each.pop(key)}, key, list)
        elif len(member(each, "allOf", list)) == 1:
            parts = each.pop("allOf")
        elif "enum" in each or "const" in each:
            values = [each["const"]] if "const" in each else member(each, "enum", list)
            found += [{"type": type_of(value), "const": value} for value in values]
            continue
        else:
            kinds = each.get("type", "object" if "properties" in each else [*_EVERY_TYPE])
            found += [each | {"type": str(kind)} for kind in (kinds if isinstance(kinds, list) else [kinds])]
            continue
        stack += [each | part if isinstance(part, dict) else part and each for part in reversed(parts)]
    return found


def without_extra_properties(schema: Schema) -> Schema:
    """Forbid unlisted properties in an object that does not ask for them, since a model would invent some."""
    required = set(map(str, member(schema, "required", list)))
    listed = "properties" in schema and required <= set(member(schema, "properties", dict))
    simple = not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}
    return {"additionalProperties": False} | schema if listed and simple else schema
