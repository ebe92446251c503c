"""Generate and GetInfo."""

from typing import Any

from draftwire.errors import require
from draftwire.generation import (
    Completion,
    FinishReason,
    Info,
    Logprob,
    PositionLogprobs,
    Request,
    Speculation,
    Timings,
    Usage,
)
from draftwire.link.admission import Mechanism
from draftwire.provider import TargetView
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.common import DTYPES, read_drafter_info, read_fields, read_plan, write_drafter_info, write_plan

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
_GRAMMARS = ("json_object", "json_schema", "regex", "choice")
_REASONS: dict[FinishReason, pb.FinishReason.ValueType] = {
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
}


def write_request(request: Request) -> pb.GenerateRequest:
    body = {name: value for name, value in vars(request).items() if value is not None and value is not False}
    body["sampling"] = {name: body.pop(name) for name in _SAMPLING if name in body}
    if grammar := {name: body.pop(name) for name in _GRAMMARS if name in body}:
        require(len(grammar) == 1, f"give one grammar, not {' and '.join(grammar)}")
        body["grammar"] = {"choice": {"values": grammar["choice"]}} if "choice" in grammar else grammar
    if "messages" in body:
        body["chat"] = {"messages": [dict(message) for message in body.pop("messages")]}
    if "token_ids" in body:
        body["token_ids"] = {"ids": body["token_ids"]}
    return pb.GenerateRequest(**body)


def read_request(message: pb.GenerateRequest) -> Request:
    body: dict[str, Any] = {
        field.name: value for part in (message, message.sampling, message.grammar) for field, value in part.ListFields()
    }
    if "grammar" in body:
        require(message.grammar.WhichOneof("kind") and body.get("json_object", True), "the grammar is empty")
    body.pop("sampling", None)
    body.pop("grammar", None)
    if "chat" in body:
        body["messages"] = [{"role": turn.role, "content": turn.content} for turn in body.pop("chat").messages]
    if "token_ids" in body:
        body["token_ids"] = list(message.token_ids.ids)
    if "choice" in body:
        body["choice"] = list(message.grammar.choice.values)
    body |= {name: list(getattr(message, name)) for name in ("stop", "stop_token_ids", "resume_token_ids")}
    body["logit_bias"] = dict(message.logit_bias)
    return Request(**body)


def write_completion(piece: Completion) -> pb.GenerateResponse:
    message = pb.GenerateResponse(
        text=piece.text,
        token_ids=piece.token_ids,
        accepted_tokens=piece.accepted_tokens,
        accepted_chars=piece.accepted_chars,
        seed=piece.seed,
    )
    for entry in piece.logprobs:
        message.logprobs.add(picked=vars(entry.picked), top=[vars(other) for other in entry.top])
    if piece.finish_reason:
        message.finish_reason = _REASONS[piece.finish_reason]
        message.usage.CopyFrom(pb.Usage(**vars(piece.usage)))
        message.speculation.CopyFrom(pb.Speculation(**vars(piece.speculation)))
        message.timings.CopyFrom(pb.Timings(**vars(piece.timings)))
    return message


def read_completion(message: pb.GenerateResponse) -> Completion:
    return read_fields(
        Completion,
        message,
        token_ids=list(message.token_ids),
        logprobs=[
            PositionLogprobs(read_fields(Logprob, entry.picked), [read_fields(Logprob, other) for other in entry.top])
            for entry in message.logprobs
        ],
        seed=message.seed if message.HasField("seed") else None,
        finish_reason=next((name for name, value in _REASONS.items() if value == message.finish_reason), None),
        usage=read_fields(Usage, message.usage),
        speculation=read_fields(Speculation, message.speculation),
        timings=read_fields(Timings, message.timings),
    )


def write_info(info: Info) -> pb.GetInfoResponse:
    converted: dict[str, Any] = {
        "target": vars(info.target),
        "kv_dtype": DTYPES[info.kv_dtype],
        "plan": write_plan(info.plan),
        "drafters": [write_drafter_info(drafter) for drafter in info.drafters],
        "mechanisms": [Mechanism[name].value for name in info.mechanisms],
    }
    return pb.GetInfoResponse(**vars(info) | converted)


def read_info(message: pb.GetInfoResponse) -> Info:
    return read_fields(
        Info,
        message,
        target=read_fields(TargetView, message.target),
        kv_dtype=next((name for name, value in DTYPES.items() if value == message.kv_dtype), "unknown"),
        plan=read_plan(message.plan),
        drafters=[read_drafter_info(drafter) for drafter in message.drafters],
        mechanisms=[mechanism.name for mechanism in Mechanism if mechanism.value in message.mechanisms],
        limits=dict(message.limits),
    )
