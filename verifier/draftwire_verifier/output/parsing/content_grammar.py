"""Writes the grammar that a request's JSON schema, regex or list of choices asks for."""

import json
from typing import Any

from llguidance import LLMatcher

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import nesting_depth, parse_json
from draftwire.request import Request
from draftwire_verifier.limits import Limits

# Free whitespace lets a small model pad an answer for ever; this much still allows indentation.
_WHITESPACE = {"whitespace_pattern": r"[\x20\x0A\x09]{1,24}"}
_LENIENT = {"lenient": True, "coerce_one_of": True}


def prepare_schema(limits: Limits, schema: object, strict: bool) -> dict[str, Any]:
    """Add llguidance's options. Unless `strict`, it skips keywords that it cannot enforce and reads oneOf as anyOf."""
    if not isinstance(schema, dict) or not isinstance(options := schema.get("x-guidance", {}), dict):
        raise DraftwireError("json_schema must be a JSON object, and so must any x-guidance in it")
    require(
        nesting_depth(schema) <= limits.max_schema_depth, f"json_schema is nested over {limits.max_schema_depth} deep"
    )
    return schema | {"x-guidance": _WHITESPACE | ({} if strict else _LENIENT) | options}


def content_grammar(request: Request, limits: Limits) -> str | None:
    """Return the grammar of the answer's content as Lark text, or None if that is free."""
    texts = (request.json_schema or "", request.regex or "", *(request.choice or ()))
    size = sum(len(text.encode(errors="replace")) + 1 for text in texts)
    require(size <= limits.max_grammar_bytes, f"the grammar is over {limits.max_grammar_bytes} bytes")
    if request.regex is not None:
        require(not any("\ud800" <= each <= "\udfff" for each in request.regex), "regex holds half of a surrogate pair")
        return str(json.loads(LLMatcher.grammar_from_regex(request.regex))["grammars"][0]["lark_grammar"])
    if request.choice is not None:
        require(request.choice, "choice needs at least one string")
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(each, ensure_ascii=False) for each in request.choice)
    if request.json_schema is None and not request.json_object:
        return None
    schema = {"type": "object"} if request.json_schema is None else parse_json(request.json_schema, "json_schema")
    return f"start: %json {json.dumps(prepare_schema(limits, schema, request.strict))}"
