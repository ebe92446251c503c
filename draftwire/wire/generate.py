"""Converts the messages of Generate and GetInfo."""

import json
from collections.abc import Iterable
from typing import Any

from google.protobuf.message import Message as ProtoMessage
from pydantic.alias_generators import to_pascal

from draftwire.errors import require
from draftwire.generation import (
    Completion,
    FinishReason,
    Info,
    Logprob,
    PositionLogprobs,
    PromptProgress,
    Speculation,
    Timings,
    ToolCall,
    Usage,
)
from draftwire.inputs.textfile import parse_json
from draftwire.provider import TargetView
from draftwire.request import Message, Request
from draftwire.v1 import common_pb2
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.common import KV_DTYPES, read_drafter_info, read_fields, read_plan, write_drafter_info, write_plan

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_MECHANISMS = {
    to_pascal(name).removeprefix("Mechanism"): value for name, value in common_pb2.Mechanism.items() if value
}
_GRAMMAR = ("json_object", "json_schema", "regex", "choice", "strict")
# Two bytes on the wire can be an object of hundreds here, so these are counted first.
_MAX_PAST_CALLS, _MAX_KWARGS = 1 << 15, 1 << 20
_CHOICES = {"none": pb.TOOL_CHOICE_NONE, "required": pb.TOOL_CHOICE_REQUIRED}
_REASONS: dict[FinishReason, pb.FinishReason.ValueType] = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}


def write_request(request: Request) -> pb.GenerateRequest:
    """Encode a request. A field has the same name on the wire, except for those that are handled here."""
    body = {name: value for name, value in request if value != Request.model_fields[name].default}
    body["sampling"] = {name: body.pop(name) for name in _SAMPLING if name in body}
    if request.choice is not None:
        body["choice"] = {"values": request.choice}
    if (grammar := {name: body.pop(name) for name in _GRAMMAR if name in body}).keys() - {"strict"}:
        body["grammar"] = grammar
    if "messages" in body:
        body["chat"] = {"messages": [*map(_write_message, body.pop("messages"))]}
    if request.token_ids is not None:
        body["token_ids"] = {"ids": request.token_ids}
    if request.chat_template_kwargs:
        body["chat_template_kwargs"] = json.dumps(request.chat_template_kwargs)
    body |= {"tools": [*map(vars, request.tools)], "tool_choice": _CHOICES.get(request.tool_choice)}
    return pb.GenerateRequest(**body)


def _write_message(message: Message) -> dict[str, Any]:
    calls = [{"id": call.get("id"), **call["function"]} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls}


def _set_fields(message: ProtoMessage) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def read_request(message: pb.GenerateRequest, max_messages: int, max_tools: int) -> Request:
    require(len(message.chat.messages) <= max_messages, f"the chat has over {max_messages} messages")
    calls = sum(len(each.tool_calls) for each in message.chat.messages)
    require(calls <= _MAX_PAST_CALLS, f"the chat has over {_MAX_PAST_CALLS} tool calls")
    require(len(message.chat_template_kwargs) <= _MAX_KWARGS, f"chat_template_kwargs is over {_MAX_KWARGS} characters")
    require(len(message.tools) <= max_tools, f"tools holds over {max_tools} tools")
    body = _set_fields(message) | _set_fields(message.sampling) | _set_fields(message.grammar)
    if "grammar" in body:
        require(message.grammar.WhichOneof("kind") and body.get("json_object", True), "the grammar is empty")
    if "chat" in body:
        body["messages"] = [*map(_read_message, message.chat.messages)]
    if "token_ids" in body:
        body["token_ids"] = message.token_ids.ids
    if "choice" in body:
        body["choice"] = message.grammar.choice.values
    if "chat_template_kwargs" in body:
        body["chat_template_kwargs"] = parse_json(message.chat_template_kwargs, "chat_template_kwargs")
    if "tool_choice" in body:
        body["tool_choice"] = {value: name for name, value in _CHOICES.items()}.get(message.tool_choice, "unknown")
    body |= {"tools": [*map(_set_fields, message.tools)], "server_defaults": message.server_defaults}
    return Request.read(
        body | {"logit_bias": dict(message.logit_bias), "sampling": None, "grammar": None, "chat": None}
    )


def _read_message(message: pb.ChatMessage) -> dict[str, Any]:
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in message.tool_calls
    ]
    return _set_fields(message) | {"tool_calls": calls}


def _write_logprobs(entries: Iterable[PositionLogprobs]) -> list[dict[str, Any]]:
    return [vars(entry) | {"picked": vars(entry.picked), "top": [*map(vars, entry.top)]} for entry in entries]


def _read_logprobs(entries: Iterable[pb.PositionLogprobs]) -> list[PositionLogprobs]:
    return [
        PositionLogprobs(
            read_fields(Logprob, entry.picked), [read_fields(Logprob, other) for other in entry.top], entry.text_offset
        )
        for entry in entries
    ]


def write_completion(piece: Completion) -> pb.GenerateResponse:
    converted: dict[str, Any] = {
        "logprobs": _write_logprobs(piece.logprobs),
        "prompt_logprobs": _write_logprobs(piece.prompt_logprobs),
        "tool_calls": [*map(vars, piece.tool_calls)],
        "finish_reason": piece.finish_reason and _REASONS[piece.finish_reason],
        "prompt_progress": piece.prompt_progress and vars(piece.prompt_progress),
    }
    for name in ("usage", "speculation", "timings"):
        converted[name] = vars(getattr(piece, name)) if piece.finish_reason else None
    return pb.GenerateResponse(**vars(piece) | converted)


def read_completion(message: pb.GenerateResponse) -> Completion:
    has_progress = message.HasField("prompt_progress")
    return read_fields(
        Completion,
        message,
        token_ids=list(message.token_ids),
        logprobs=_read_logprobs(message.logprobs),
        prompt_logprobs=_read_logprobs(message.prompt_logprobs),
        tool_calls=[read_fields(ToolCall, call) for call in message.tool_calls],
        seed=message.seed if message.HasField("seed") else None,
        finish_reason=next((name for name, value in _REASONS.items() if value == message.finish_reason), None),
        usage=read_fields(Usage, message.usage),
        speculation=read_fields(Speculation, message.speculation),
        timings=read_fields(Timings, message.timings),
        prompt_progress=read_fields(PromptProgress, message.prompt_progress) if has_progress else None,
    )


def write_info(info: Info) -> pb.GetInfoResponse:
    converted: dict[str, Any] = {
        "target": vars(info.target),
        "kv_dtype": KV_DTYPES[info.kv_dtype],
        "plan": write_plan(info.plan),
        "drafters": [write_drafter_info(drafter) for drafter in info.drafters],
        "mechanisms": [_MECHANISMS[name] for name in info.mechanisms],
    }
    return pb.GetInfoResponse(**vars(info) | converted)


def read_info(message: pb.GetInfoResponse) -> Info:
    return read_fields(
        Info,
        message,
        target=read_fields(TargetView, message.target),
        kv_dtype=next((name for name, value in KV_DTYPES.items() if value == message.kv_dtype), "unknown"),
        plan=read_plan(message.plan),
        drafters=[read_drafter_info(drafter) for drafter in message.drafters],
        mechanisms=[name for name, value in _MECHANISMS.items() if value in message.mechanisms],
        limits=dict(message.limits),
    )
