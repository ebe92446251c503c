"""Requests and answers as plain values. protos/draftwire/v1/verifier.proto has each field's meaning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from draftwire.draft import DrafterInfo
from draftwire.plan import Plan
from draftwire.provider import TargetView

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, kw_only=True)
class Request:
    """Exactly one of the first four is set, and at most one of the four grammars."""

    prompt: str | None = None
    messages: Sequence[Mapping[str, str]] | None = None
    token_ids: Sequence[int] | None = None
    text: str | None = None

    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    max_draft_tokens: int | None = None
    cache_salt: str = ""
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    adapter: str = ""
    resume_token_ids: Sequence[int] = ()

    json_object: bool = False
    json_schema: str | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    token: bytes


@dataclass(frozen=True)
class PositionLogprobs:
    picked: Logprob
    top: Sequence[Logprob]


@dataclass
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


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
        """The object of `generate --json` and of the HTTP front."""
        return {"rounds": self.rounds, "drafted": self.drafted, "accepted": self.accepted}


@dataclass
class Timings:
    first_token_seconds: float = 0.0
    decode_seconds: float = 0.0
    draft_seconds: float = 0.0
    handoff_seconds: float = 0.0
    verify_seconds: float = 0.0


@dataclass
class Completion:
    """A whole answer, or one round's piece of it. The last four fields come with the last piece."""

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

    @staticmethod
    def join(pieces: Sequence["Completion"]) -> "Completion":
        return replace(
            pieces[-1],
            text="".join(piece.text for piece in pieces),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[entry for piece in pieces for entry in piece.logprobs],
            accepted_tokens=0,
            accepted_chars=0,
            seed=pieces[0].seed,
        )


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
