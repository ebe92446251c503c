"""Sample tools and calls, and helpers that write them in each format."""

import functools
import json

import pytest

from support.tool_templates import FORMAT_NAMES, Harness, byte_tokenizer, template

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}/[a-z]$"},
        "unit": {"enum": ["c", "f"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "exact": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    },
    "required": ["text", "days"],
    "$defs": {
        "Stop": {
            "type": "object",
            "properties": {"at": {"type": "integer", "minimum": -9, "maximum": 9}, "next": {"$ref": "#/$defs/Stop"}},
            "required": ["at"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [{"name": "plan", "parameters": SCHEMA}, {"name": "plan.b"}]
ARGUMENTS = {
    "text": ' 12 "é🎉" \\ }],{\n<b>\n',
    "code": "42/x",
    "unit": "f",
    "days": 3,
    "exact": True,
    "note": None,
    "stops": [{"at": -1, "next": {"at": 2}}, {"at": 0}],
}
CALLS = [("plan", ARGUMENTS), ("plan.b", {}), ("plan", {"text": "12", "days": 1})]
every_format = pytest.mark.parametrize("name", FORMAT_NAMES)
either_vocabulary = pytest.mark.parametrize("tokens", [True, False], ids=["marker tokens", "spelled markers"])


@functools.cache
def harness(name, tokens=True, opening=""):
    return Harness(template(name, opening), byte_tokenizer(tokens))


def said(calls, **more):
    made = [{"id": f"id-{at}", "function": {"name": n, "arguments": a}} for at, (n, a) in enumerate(calls)]
    return {"role": "assistant", "tool_calls": made, **more}


def written(model, calls, **more):
    """The assistant's turn as the template writes it."""
    prompt = model.turn(messages=[{"role": "user", "content": "Go."}, said(calls, **more)], tools=TOOLS).prompt
    return prompt.split("<|start|>assistant\n")[1].removesuffix("<|end|>")


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls if call.complete]
