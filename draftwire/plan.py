"""Drafting plans: whether a verifier speculates, with what, and where that runs."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator, model_validator

from draftwire.errors import DraftwireError
from draftwire.inputs.address import Address
from draftwire.inputs.textfile import parse_json, read_json
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS

__all__ = ["Device", "Disabled", "Embedded", "External", "OnDevice", "OnTarget", "Plan", "Remote", "load", "parse"]

DEFAULT_DRAFT_TOKENS = 6


class _StrictPlanModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Device(_StrictPlanModel):
    backend: Literal["torch"] = "torch"
    device: str = Field(min_length=1)


class OnTarget(_StrictPlanModel):
    """The drafter runs in the verifier, on the target's queue."""

    mode: Literal["target"] = "target"


class OnDevice(_StrictPlanModel):
    """The drafter runs in the verifier, on a queue of its own."""

    mode: Literal["device"] = "device"
    device: Device


class Remote(_StrictPlanModel):
    """The drafter runs in drafter services."""

    mode: Literal["remote"] = "remote"
    addresses: list[str] = Field(min_length=1)

    @field_validator("addresses")
    @classmethod
    def _normalise(cls, addresses: list[str]) -> list[str]:
        try:
            return list(dict.fromkeys(str(Address.parse(address)) for address in addresses))
        except DraftwireError as error:
            raise ValueError(error.message) from None


class Disabled(_StrictPlanModel):
    """The target decodes alone."""

    mode: Literal["disabled"] = "disabled"


class _Drafting(_StrictPlanModel):
    max_draft_tokens: int = Field(DEFAULT_DRAFT_TOKENS, ge=1, le=MAX_DRAFT_TOKENS, strict=True)
    lookahead: bool = Field(False, strict=True)
    adaptive_lookahead: bool = Field(False, strict=True)

    @model_validator(mode="after")
    def _adaptive_needs_lookahead(self) -> Self:
        if self.adaptive_lookahead and not self.lookahead:
            raise ValueError("adaptive_lookahead needs lookahead to be true")
        return self


class Embedded(_Drafting):
    """The prediction head in the target's own checkpoint drafts."""

    mode: Literal["embedded"] = "embedded"


class External(_Drafting):
    """A separate model or method drafts."""

    mode: Literal["external"] = "external"
    model: str | None = Field(None, min_length=1)
    placement: Annotated[OnTarget | OnDevice | Remote, Field(discriminator="mode")]

    @model_validator(mode="after")
    def _names_a_model(self) -> Self:
        if self.model is None and not isinstance(self.placement, Remote):
            raise ValueError("model is required unless the placement is remote")
        return self


Plan = Disabled | Embedded | External

_ADAPTER: TypeAdapter[Plan] = TypeAdapter(Annotated[Plan, Field(discriminator="mode")])


def parse(data: object, source: str = "plan") -> Plan:
    """Validate decoded JSON as a plan. One error lists every field that is wrong."""
    try:
        return _ADAPTER.validate_python(data)
    except ValidationError as error:
        raise DraftwireError(f"{source}: " + "; ".join(map(_describe, error.errors()))) from None


def load(file_or_json: str) -> Plan:
    """Read a plan from inline JSON, or from the file of that name."""
    if file_or_json.lstrip().startswith("{"):
        return parse(parse_json(file_or_json, "plan"))
    return parse(read_json(Path(file_or_json)), file_or_json)


def _describe(problem: Any) -> str:
    path = [str(step) for step in problem["loc"][1:]]  # pydantic puts a union's tag after the union's name
    if path[:1] == ["placement"]:
        del path[1:2]
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "union_tag_not_found":
        path, message = [*path, "mode"], "Field required"
    elif problem["type"] == "union_tag_invalid":
        path, message = [*path, "mode"], f"must be one of {problem['ctx']['expected_tags']}"
    elif problem["type"] == "extra_forbidden":
        message = "unknown key"
    return f"{'.'.join(path)}: {message}" if path else str(message)
