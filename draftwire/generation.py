"""Answers as plain values. protos/draftwire/v1/verifier.proto has each field's meaning."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from draftwire.draft import DrafterInfo
from draftwire.plan import Plan
from draftwire.provider import TargetView

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    token: bytes


@dataclass(frozen=True)
class PositionLogprobs:
    picked: Logprob
    top: Sequence[Logprob]
    text_offset: int = 0


@dataclass
class ToolCall:
    """A tool call or, in a streamed piece, a delta of the call with this index. The id and the name come once."""

    index: int = 0
    id: str = ""
    name: str = ""
    arguments: str = ""
    complete: bool = False

    @staticmethod
    def join(deltas: Iterable["ToolCall"]) -> list["ToolCall"]:
        calls: dict[int, list[ToolCall]] = {}
        for delta in deltas:
            calls.setdefault(delta.index, []).append(delta)
        return [
            replace(parts[0], arguments="".join(part.arguments for part in parts), complete=parts[-1].complete)
            for parts in calls.values()
        ]


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


@dataclass
class Speculation:
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    lookahead_drafted: int = 0
    lookahead_reused: int = 0
    lookahead_discarded: int = 0

    @property
    def accepted_length(self) -> float:
        """The mean number of tokens that a round with a draft committed."""
        return 1 + self.accepted / max(self.rounds, 1)

    @staticmethod
    def total(counts: "Sequence[Speculation]") -> "Speculation":
        return Speculation(*map(sum, zip(*(vars(each).values() for each in counts), strict=True)))

    def summary(self) -> dict[str, int]:
        """Return the counts as `generate --json` and the HTTP responses give them."""
        return {"rounds": self.rounds, "drafted": self.drafted, "accepted": self.accepted}


@dataclass
class Timings:
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    handoff_seconds: float = 0.0
    verify_seconds: float = 0.0
    queue_seconds: float = 0.0
    cached_tokens: int = 0
    handoff_rounds: int = 0


@dataclass(frozen=True)
class PromptProgress:
    """How much of a prompt has been read. The first four fields are llama.cpp's."""

    total: int
    cache: int
    processed: int
    time_ms: int
    time_left_ms: int


@dataclass
class Completion:
    """A whole answer, or one round's piece of it. The finish reason and the totals come with the last piece."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] = field(default_factory=list)
    accepted_tokens: int = 0
    accepted_chars: int = 0
    seed: int | None = None
    finish_reason: FinishReason | None = None
    usage: Usage = field(default_factory=Usage)
    speculation: Speculation = field(default_factory=Speculation)
    timings: Timings = field(default_factory=Timings)
    reasoning: str = ""
    accepted_reasoning_chars: int = 0
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs] = field(default_factory=list)
    stop_reason: str = ""
    prompt_progress: PromptProgress | None = None
    fingerprint: str = ""

    @staticmethod
    def join(pieces: Sequence["Completion"]) -> "Completion":
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[entry for piece in pieces for entry in piece.logprobs],
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=ToolCall.join(delta for piece in pieces for delta in piece.tool_calls),
            prompt_logprobs=[entry for piece in pieces for entry in piece.prompt_logprobs],
            accepted_tokens=0,
            accepted_chars=0,
            accepted_reasoning_chars=0,
            seed=pieces[0].seed,
            fingerprint=pieces[0].fingerprint,
        )

    @property
    def message(self) -> dict[str, Any]:
        """A whole answer as the assistant's turn, to append to the chat."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in extras.items() if value}


@dataclass(frozen=True)
class Info:
    version: str
    target: TargetView
    max_context: int
    eos_token_ids: Sequence[int]
    exact: bool
    backend: str
    kv_dtype: str
    plan: Plan
    drafters: Sequence[DrafterInfo]
    mechanisms: Sequence[str]
    adapters: Sequence[str]
    limits: Mapping[str, int]
    models: Sequence[str] = ()  # that this server has, the one that is described too
