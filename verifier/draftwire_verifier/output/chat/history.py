"""Converts tools, past calls and their results into the shape that a chat template takes."""

import contextlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import pydantic_core

from draftwire.errors import FieldError
from draftwire_verifier.output.chat.traits import ToolTraits
from draftwire_verifier.output.parsing import harmony
from draftwire_verifier.output.parsing.arguments.syntax import to_json
from draftwire_verifier.output.parsing.formats import ToolCallFormat
from draftwire_verifier.output.template import Messages

Chat = list[dict[str, Any]]

_TOOL_LIST = """You can call functions. These are the functions that you have:
<tools>{}</tools>"""
_HOW_TO_CALL = """To call them, reply in exactly this format, with no other text:
{}

If the question needs none of them, answer it yourself in plain words."""
_HOW_TO_CALL_LISTED = """When you need one of your tools, reply with only its call, in this format:
{}"""
_EXAMPLE_CALL = {"name": "function_name", "arguments": {"parameter": "value"}}
# Unless it is told that the call is done, a small model makes it again and again.
_RESULT = "The call is done, and {name} returned: {content}"
_AFTER_RESULTS = "Tell me the answer from this result, in plain words. Call a function only if you need something else."


def _past_arguments(text: str) -> dict[str, Any]:
    """Parse a past call's arguments. A call that was cut off keeps what it has, and any other text is kept whole."""
    for parse in (json.loads, lambda text: pydantic_core.from_json(text, allow_partial="trailing-strings")):
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            if isinstance(value := parse(text.strip() or "{}"), dict):
                return value
    return {"arguments": text}


def resolve_calls(messages: Messages, form: ToolCallFormat) -> Chat:
    """Parse past calls' arguments into objects, and give each result its call's name."""
    chat: Chat = []
    calls: dict[str, dict[str, Any]] = {}
    unanswered: dict[str, dict[str, Any]] = {}
    generated_ids = (f"c{number:08}" for number in itertools.count())
    for at, given in enumerate(messages):
        chat.append(message := dict(given))
        if "tool_calls" in given:
            if given["role"] != "assistant":
                raise FieldError(f"messages.{at}.tool_calls", "only the assistant makes calls")
            message["tool_calls"], unanswered = [], {}
            for past, generated_id in zip(given["tool_calls"], generated_ids, strict=False):
                function = past["function"] | {"arguments": _past_arguments(past["function"]["arguments"])}
                shown = generated_id if form.needs_short_ids else past.get("id") or generated_id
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


def adapt(chat: Chat, tools: Sequence[dict[str, Any]], traits: ToolTraits) -> Chat:
    """Write whatever the template would leave out (tools, calls or results) into the messages' text."""
    if traits.format is harmony.FORMAT:
        chat = [*map(_remark_as_reasoning, chat)]
    if traits.format.bare or traits.format is harmony.FORMAT:
        chat = one_call_each(chat)
    chat = [_adapt_message(message, traits) for message in chat]
    if not traits.shows_results:
        chat = _results_as_user_messages(chat)
    if not tools or traits.explains_calls:
        return chat
    example = traits.format.write([_EXAMPLE_CALL])
    if traits.lists_tools and chat[0]["role"] not in ("system", "developer"):
        return chat  # a system message of ours would replace the template's own, which has its instructions
    if traits.lists_tools:
        instructions = _HOW_TO_CALL_LISTED.format(example)
    else:
        instructions = _TOOL_LIST.format(to_json(tools)) + "\n\n" + _HOW_TO_CALL.format(example)
    if chat[0]["role"] in ("system", "developer"):
        instructions = f"{chat.pop(0)['content']}\n\n{instructions}"
    return [{"role": "system", "content": instructions}, *chat]


def _remark_as_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Join the text before a call to its reasoning. gpt-oss's template shows either as reasoning, and refuses both."""
    if not message.get("tool_calls"):
        return {key: value for key, value in message.items() if key != "tool_calls"}
    reasoning = "\n\n".join(filter(None, [message.get("reasoning"), message["content"]]))
    return message | {"content": "", "reasoning": reasoning}


def _adapt_message(message: dict[str, Any], traits: ToolTraits) -> dict[str, Any]:
    message = dict(message)
    calls = message.get("tool_calls", ())
    if calls and not traits.writes_calls:
        text = traits.format.write([call["function"] for call in message.pop("tool_calls")])
        message["content"] = f"{message['content']}\n{text}".lstrip("\n")
    elif calls and traits.takes_json_text:
        texts = [to_json(call["function"]["arguments"]) for call in calls]
        functions = [call["function"] | {"arguments": text} for call, text in zip(calls, texts, strict=True)]
        message["tool_calls"] = [call | {"function": each} for call, each in zip(calls, functions, strict=True)]
    elif message["role"] == "tool" and traits.shows_results and not traits.writes_calls:
        message["content"] = traits.format.write_result(message["content"])
    return message


def _results_as_user_messages(chat: Chat) -> Chat:
    plain: Chat = []
    for are_results, group in itertools.groupby(chat, lambda message: message["role"] == "tool"):
        if are_results:
            lines = [_RESULT.format_map(message) for message in group]
            plain.append({"role": "user", "content": "\n".join([*lines, "", _AFTER_RESULTS])})
            continue
        first, *rest = group
        if plain and first["role"] == "user":  # the user's own words replace ours
            plain[-1]["content"] = plain[-1]["content"].removesuffix(_AFTER_RESULTS) + first["content"]
            plain += rest
        else:
            plain += [first, *rest]
    return plain


def alternating(messages: Messages) -> Chat:
    """Make the turns alternate, starting with the user's, for templates that refuse any other order."""
    chat: Chat = [dict(each) for each in itertools.takewhile(lambda each: each["role"] == "system", messages)]
    rest = messages[len(chat) :]
    if not rest or rest[0]["role"] != "user":
        chat.append({"role": "user", "content": ""})
    for message in rest:
        last = chat[-1] if chat else {}
        if message["role"] == last.get("role") != "tool" and "tool_calls" not in last:
            joined = "\n\n".join(filter(None, [last["content"], message["content"]]))
            chat[-1] = {**last, **message, "content": joined}
            continue
        if message["role"] == "user" and (last.get("role") == "tool" or "tool_calls" in last):
            chat.append({"role": "assistant", "content": "OK."})
        chat.append(dict(message))
    return chat
