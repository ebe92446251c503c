"""Converts tools, past calls and their results into the shape that a chat template takes."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from draftwire.errors import DraftwireError, FieldError
from draftwire.inputs.textfile import parse_json
from draftwire_verifier.output.parsing.formats import ToolCallFormat
from draftwire_verifier.output.template import Messages

Chat = list[dict[str, Any]]

_INSTRUCTIONS = """You can call functions. These are the functions that you have:
<tools>{tools}</tools>

To call them, reply in exactly this format, with no other text:
<tool_call>[{{"name": "function_name", "arguments": {{"parameter": "value"}}}}]</tool_call>

If the question needs none of them, answer it yourself in plain words."""
# Unless it is told that the call is done, a small model makes it again and again.
_RESULT = "The call is done, and {name} returned: {content}"
_AFTER_RESULTS = "Tell me the answer from this result, in plain words. Call a function only if you need something else."


def json_object(text: str, field: str) -> dict[str, Any]:
    try:
        value = parse_json(text, "text") if text.strip() else {}
    except DraftwireError as error:
        raise FieldError(field, error.message.partition(": ")[2]) from None
    if not isinstance(value, dict):
        raise FieldError(field, "must be a JSON object")
    return value


def resolve_calls(messages: Messages, form: ToolCallFormat) -> Chat:
    """Parse past calls' arguments into objects, and give each result its call's name."""
    chat: Chat = []
    calls: dict[str, dict[str, Any]] = {}
    unanswered: dict[str, dict[str, Any]] = {}
    numbers = itertools.count()
    for at, given in enumerate(messages):
        chat.append(message := dict(given))
        if "tool_calls" in given:
            if given["role"] != "assistant":
                raise FieldError(f"messages.{at}.tool_calls", "only the assistant makes calls")
            message["tool_calls"], unanswered = [], {}
            for index, past in enumerate(given["tool_calls"]):
                field = f"messages.{at}.tool_calls.{index}.function.arguments"
                function = {
                    "name": past["function"]["name"],
                    "arguments": json_object(past["function"]["arguments"], field),
                }
                generated_id = (
                    f"c{next(numbers):08}"  # Mistral's templates take nine letters and digits, and nothing else
                )
                shown = generated_id if form.name.startswith("mistral") else past.get("id") or generated_id
                call = {"id": shown, "type": "function", "function": function}
                calls[past.get("id") or generated_id] = unanswered[shown] = call
                message["tool_calls"].append(call)
        elif given["role"] == "tool":
            named = given.get("tool_call_id")
            answered = calls.get(named) if named else next(iter(unanswered.values()), None)
            if answered is None:
                raise FieldError(f"messages.{at}.tool_call_id", "no earlier message has this call")
            unanswered.pop(answered["id"], None)
            message |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
    return chat


def one_call_each(chat: Chat) -> Chat:
    """Give each call a turn of its own, just before its result, for templates that refuse parallel calls."""
    spread: Chat = []
    waiting: dict[str, dict[str, Any]] = {}
    for message in chat:
        if len(message.get("tool_calls", ())) > 1:
            spread += waiting.values()
            waiting = {call["id"]: message | {"tool_calls": [call]} for call in message["tool_calls"]}
            continue
        if message["role"] != "tool":
            spread += waiting.values()
            waiting = {}
        elif message["tool_call_id"] in waiting:
            spread.append(waiting.pop(message["tool_call_id"]))
        spread.append(message)
    return [*spread, *waiting.values()]


def as_plain_chat(chat: Chat, tools: Sequence[dict[str, Any]]) -> Chat:
    """Write tools, calls and results into system, user and assistant messages, for templates that know no tools."""
    plain: Chat = []
    for results, group in itertools.groupby(chat, lambda message: message["role"] == "tool"):
        if results:
            lines = [_RESULT.format_map(message) for message in group]
            plain.append({"role": "user", "content": "\n".join([*lines, "", _AFTER_RESULTS])})
            continue
        for message in group:
            if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                call_text = f"<tool_call>{json.dumps(calls, ensure_ascii=False)}</tool_call>"
                message["content"] = f"{message['content']}\n{call_text}".lstrip("\n")
            if plain and plain[-1]["content"].endswith(_AFTER_RESULTS) and message["role"] == "user":
                # Many templates insist that turns alternate.
                plain[-1]["content"] = plain[-1]["content"].removesuffix(_AFTER_RESULTS) + message["content"]
            else:
                plain.append(message)
    if not tools:
        return plain
    instructions = _INSTRUCTIONS.format(tools=json.dumps(tools, ensure_ascii=False))
    if plain[0]["role"] in ("system", "developer"):
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *plain]
