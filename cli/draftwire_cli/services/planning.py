"""From flags to an admitted plan."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from draftwire import plan as plans
from draftwire.compute import Ranks
from draftwire.errors import Code, DraftwireError, require
from draftwire.link import admission
from draftwire.plan import Disabled, Embedded, External, OnTarget, Plan, Remote
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import find_mtp
from draftwire.sources.implementation import native_config
from draftwire_drafter.providers.pairing import Pairing
from draftwire_drafter.providers.spec import HEAD_OF, ProviderSpec

log = logging.getLogger(__name__)


def plan_from_flags(
    drafter: str | None, plan: str | None, max_draft_tokens: int | None, lookahead: bool | None
) -> Plan:
    """Flags that are given override the plan's values."""
    require(drafter is None or plan is None, "give --drafter or --plan, not both")
    chosen: Plan = Disabled()
    if plan is not None:
        chosen = plans.load(plan)
    elif drafter is not None:
        placement = {"mode": "remote", "addresses": drafter.split(",")}
        ahead = {"lookahead": True, "adaptive_lookahead": True} if lookahead is None else {}  # where it is free
        chosen = plans.parse({"mode": "external", "placement": placement, **ahead}, "--drafter")
    if isinstance(chosen, Disabled) or max_draft_tokens == 0:
        return Disabled()
    changes: dict[str, object] = {"max_draft_tokens": max_draft_tokens} if max_draft_tokens else {}
    if lookahead is not None:
        changes |= {"lookahead": lookahead, "adaptive_lookahead": lookahead and chosen.adaptive_lookahead}
    return chosen.model_copy(update=changes)


def pair_plan(draft_model: str) -> Plan:
    """What admission sees of a pair of local processes, whose address is not chosen yet."""
    placement = {"mode": "remote", "addresses": ["127.0.0.1:50052"]}
    return plans.parse({"mode": "external", "model": draft_model, "placement": placement}, "--draft-model")


def refuse(problems: Iterable[str]) -> None:
    if message := "; ".join(problems):
        raise DraftwireError(message, Code.FAILED_PRECONDITION)


@dataclass(frozen=True)
class Review:
    target: ModelFiles | None
    draft: ProviderSpec | None
    pairing: Pairing | None
    needs: dict[admission.Mechanism, str]
    lacks: admission.Lacks
    problems: list[str]

    def admitted(self) -> ModelFiles:
        refuse(self.problems)
        assert self.target
        return self.target


def review(
    model: str, plan: Plan, device: str, *, tokenizer: str | None = None, read_remote_model: bool = False
) -> Review:
    """Every problem that configs, tokenizers and the names of tensors can show. No weights are loaded."""
    problems: list[str] = []

    @contextlib.contextmanager
    def noting(subject: str = "") -> Iterator[None]:
        try:
            yield
        except DraftwireError as error:
            problems.append(subject + error.message)

    target = draft = pairing = None
    native = draft_native = True
    with noting():
        target = ModelFiles.open(model, tokenizer)
    if target:
        with noting():
            target.check_tokenizer()
        with noting(f"the target {model!r} cannot be run: "):
            native = native_config(target.config) is not None
    with noting():
        if isinstance(plan, Embedded) and target and not problems:
            draft = ProviderSpec(HEAD_OF + model, find_mtp(target))
        elif (
            isinstance(plan, External) and plan.model and (read_remote_model or not isinstance(plan.placement, Remote))
        ):
            draft = ProviderSpec.find(plan.model, target or model)
    draft_files = draft.source if draft and isinstance(draft.source, ModelFiles) else None
    if draft_files:
        with noting(f"the draft model {draft_files.name!r} cannot be run: "):
            draft_native = native_config(draft_files.config) is not None
    if draft and target:
        with noting():
            pairing = draft.pairing(target)
    deployment = admission.Deployment(
        target.config if target else {},
        draft_files.config if draft_files else None,
        bool(draft and draft.may_tap),
        device,
        Ranks.from_environment().count,
    )
    needs = admission.required(plan, deployment)
    lacks = admission.backend_lacks(device) | admission.model_lacks(native)
    if not draft_native:  # transformers runs the draft model, and brings what that needs
        lacks.pop(admission.Mechanism.HyperNeuralOperations, None)
    return Review(target, draft, pairing, needs, lacks, [*problems, *admission.missing(needs, lacks)])


def effective(plan: Plan) -> Plan:
    if (
        not isinstance(plan, Disabled)
        and plan.lookahead
        and not (isinstance(plan, External) and not isinstance(plan.placement, OnTarget))
    ):
        log.warning("lookahead is off: it can have no effect while the drafter shares the target's queue")
        return plan.model_copy(update={"lookahead": False, "adaptive_lookahead": False})
    return plan
