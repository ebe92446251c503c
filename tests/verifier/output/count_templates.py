"""Tries a folder of published chat templates: `PYTHONPATH=tests python THIS FOLDER`.

A template counts only if it writes or asks for a format that we have. It passes if the call in its prompt fits that
format's grammar, and parses back to itself a token at a time, with its markers as tokens and spelled out.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import regex

from draftwire.errors import DraftwireError
from draftwire_verifier.output.parsing.formats import GENERIC
from draftwire_verifier.output.parsing.markers import Markers, Pattern
from support.tool_templates import Harness, byte_tokenizer

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "exact": {"type": "boolean"}}
PROPERTIES = {name: schema | {"description": name} for name, schema in PROPERTIES.items()}
TOOLS = [{"name": "forecast", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["city"]}}]
ARGUMENTS = {"city": "Tromsø 🎉", "days": 3, "exact": True}
CALL = {"id": "a1b2c3d4e", "function": {"name": "forecast", "arguments": ARGUMENTS}}
CHAT = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "Rain."},
]


def round_trip(source, form, marker_tokens):
    """Whether the call came back."""
    model = Harness(source, byte_tokenizer(marker_tokens))
    prompt = model.turn(messages=CHAT, tools=TOOLS).prompt
    start = [*(() if form.bare else form.opener), *form.head, "forecast", *form.arguments_prefix]
    end = [*form.tail, *form.optional_tail, *form.closer]
    arguments = Pattern("...", r"(?s:.*?exact.*?[Tt]rue(?:\}|\n?</[^>]*>\n?))")
    found = regex.search(Markers({}).pattern([*start, arguments, *end]), prompt)
    turn = model.turn(tools=TOOLS, tool_choice="required", reasoning_effort="none")
    if not (found and model.allows(turn, found[0])):
        return False
    calls = model.parse(turn, found[0]).tool_calls
    return [(call.name, json.loads(call.arguments), call.complete) for call in calls] == [("forecast", ARGUMENTS, True)]


def main(folder):
    counts = defaultdict(list)
    for path in sorted(Path(folder).glob("*.jinja")):
        source = path.read_text("utf-8")
        form = Harness(source, byte_tokenizer(False)).chat.tool_traits.format  # no marker tokens, so no hint from them
        try:
            passed = form is not GENERIC and all(round_trip(source, form, tokens) for tokens in (True, False))
        except DraftwireError as error:
            passed = False
            print(f"{path.stem} is refused: {error.message}")
        counts[form.name].append(passed)
        if not passed:
            print(f"{path.stem} fails as {form.name}")
    for name, passed in counts.items():
        print(f"{name}: {sum(passed)} of {len(passed)}")


if __name__ == "__main__":
    main(sys.argv[1])
