"""Turns flags into a plan, and checks that the plan can run."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from draftwire import plan as plans
from draftwire.compute import Ranks
from draftwire.errors import Code, DraftwireError, require
from draftwire.link import admission
from draftwire.plan import Disabled, Embedded, External, Plan
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import find_mtp
from draftwire.sources.implementation import native_config
from draftwire_drafter.providers.pairing import Pairing
from draftwire_drafter.providers.spec import MTP_PREFIX, ProviderSpec
from draftwire_verifier.speculation.settings import shares_target_queue

log = logging.getLogger(__name__)


def plan_from_flags(drafter: str | None, plan: str | None, max_draft_tokens: int | None) -> Plan:
    """Return the plan that --drafter or --plan gives, with --max-draft-tokens applied."""
    require(drafter is None or plan is None, "give --drafter or --plan, not both")
    chosen: Plan = Disabled()
    if plan is not None:
        chosen = plans.load(plan)
    elif drafter is not None:
        placement = {"mode": "remote", "addresses": drafter.split(",")}
        chosen = plans.parse({"mode": "external", "placement": placement}, "--drafter")
    if isinstance(chosen, Disabled) or max_draft_tokens == 0:
        return Disabled()
    return chosen.model_copy(update={"max_draft_tokens": max_draft_tokens}) if max_draft_tokens else chosen


def pair_plan(draft_model: str) -> Plan:
    """Return the plan of a local pair for admission. Its address is a placeholder."""
    placement = {"mode": "remote", "addresses": ["127.0.0.1:50052"]}
    return plans.parse({"mode": "external", "model": draft_model, "placement": placement}, "--draft-model")


def refuse(problems: Iterable[str]) -> None:
    if message := "; ".join(problems):
        raise DraftwireError(message, Code.FAILED_PRECONDITION)


@dataclass(frozen=True)
class AdmissionReview:
    target: ModelFiles | None
    draft: ProviderSpec | None
    pairing: Pairing | None
    needs: dict[admission.Mechanism, str]
    unsupported: admission.Unsupported
    problems: list[str]

    def admitted(self) -> ModelFiles:
        refuse(self.problems)
        assert self.target
        return self.target


def review(
    model: str, plan: Plan, device: str, *, tokenizer: str | None = None, dry_run: bool = False
) -> AdmissionReview:
    """Collect every problem that configs, tokenizers and tensor names can show. No weights are loaded.

    A `dry_run` downloads no weights either, and reads a remote drafter's model too.
    """
    problems: list[str] = []

    @contextlib.contextmanager
    def collecting(subject: str = "") -> Iterator[None]:
        try:
            yield
        except DraftwireError as error:
            problems.append(subject + error.message)

    target = draft = pairing = None
    native = draft_native = True
    with collecting():
        target = ModelFiles.open(model, tokenizer, headers_only=dry_run)
    if target:
        with collecting():
            target.check_tokenizer()
        with collecting(f"the target {model!r} cannot be run: "):
            native = native_config(target.config) is not None
    with collecting():
        if isinstance(plan, Embedded) and target and not problems:
            draft = ProviderSpec(MTP_PREFIX + model, find_mtp(target))
        elif isinstance(plan, External) and plan.model and (dry_run or plan.placement.mode != "remote"):
            draft = ProviderSpec.find(plan.model, target or (None if dry_run else model), dry_run)
    draft_files = draft.source if draft and isinstance(draft.source, ModelFiles) else None
    if draft_files:
        with collecting(f"the draft model {draft_files.name!r} cannot be run: "):
            draft_native = native_config(draft_files.config) is not None
    if draft and target:
        with collecting():
            pairing = draft.pairing(target)
    deployment = admission.Deployment(
        target.config if target else {},
        draft_files.config if draft_files else None,
        bool(draft and draft.may_tap),
        device,
        Ranks.from_environment().count,
    )
    needs = admission.required(plan, deployment)
    unsupported = admission.unsupported_by_backend(device) | admission.unsupported_by_model(native)
    if not draft_native:  # transformers runs the draft model, and brings what that needs
        unsupported.pop(admission.Mechanism.HyperNeuralOperations, None)
    return AdmissionReview(
        target, draft, pairing, needs, unsupported, [*problems, *admission.missing(needs, unsupported)]
    )


def warn_of_idle_lookahead(plan: Plan, flag: bool | None = None) -> None:
    if not isinstance(plan, Disabled) and shares_target_queue(plan) and (plan.lookahead if flag is None else flag):
        log.warning("lookahead is off: it can have no effect while the drafter shares the target's queue")
