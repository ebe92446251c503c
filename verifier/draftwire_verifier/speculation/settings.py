"""The operator's speculation settings, and what follows from them."""

from dataclasses import dataclass
from typing import Literal

from draftwire.compute import Compute
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.plan import Disabled, External, OnTarget, Plan


@dataclass(frozen=True, kw_only=True)
class DraftSettings:
    plan: Plan
    compute: Compute  # where the target runs
    tap_bytes: int  # of hidden states that a row keeps, to rebuild a tapped drafter's state from
    history_bytes: int = 0  # for earlier answers, which lookup drafts from
    fixed_depth: bool = False
    timeout_seconds: float | None = None  # None lets the planner choose
    lookahead: bool | Literal["auto"] | None = None  # overrides the plan's
    max_draft_tokens: int | None = None  # the operator's cap on a draft from any source

    @property
    def max_drafter_tokens(self) -> int:
        return 0 if isinstance(self.plan, Disabled) else self.plan.max_draft_tokens

    @property
    def max_tokens_from_any_source(self) -> int:
        """The longest draft. The plan's default cap limits only drafters, and a stated cap limits every source."""
        if self.max_drafter_tokens and (self.fixed_depth or "max_draft_tokens" in self.plan.model_fields_set):
            return self.max_drafter_tokens
        return MAX_DRAFT_TOKENS if self.max_draft_tokens is None else self.max_draft_tokens


def shares_target_queue(plan: Plan) -> bool:
    return not isinstance(plan, External) or isinstance(plan.placement, OnTarget)


def resolve_lookahead(plan: Plan, override: bool | Literal["auto"] | None, shares_compute: bool) -> Plan:
    """Return the plan as it applies to one drafter. "auto" is adaptive lookahead, if that has compute of its own."""
    if isinstance(plan, Disabled):
        return plan
    lookahead, adaptive = plan.lookahead, plan.adaptive_lookahead
    if override == "auto":
        lookahead = adaptive = not shares_compute
    elif override is not None:
        lookahead = override
    lookahead = lookahead and not shares_target_queue(plan)
    return plan.model_copy(update={"lookahead": lookahead, "adaptive_lookahead": lookahead and adaptive})
