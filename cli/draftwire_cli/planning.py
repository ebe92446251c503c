"""From flags to an admitted plan, and from a plan to the verifier's link."""

import logging
import os
from dataclasses import dataclass

from draftwire import admission
from draftwire import plan as plans
from draftwire.channels import TLS, Endpoint
from draftwire.compute import Compute
from draftwire.draft import DrafterInfo
from draftwire.errors import Code, DraftwireError, require
from draftwire.link import Link
from draftwire.link.remote import RemoteLink
from draftwire.model_files import ModelFiles
from draftwire.plan import Disabled, Embedded, External, OnDevice, OnTarget, Plan, Remote
from draftwire.runtime.config import DecoderConfig
from draftwire_drafter.providers import ProviderSpec

log = logging.getLogger(__name__)

_LOCAL_KV_BYTES = 2 << 30
_LOCAL_CHECKPOINT_BYTES = 512 << 20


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


@dataclass(frozen=True)
class Review:
    target: ModelFiles | None
    draft: ProviderSpec | None
    needs: dict[admission.Mechanism, str]
    problems: list[str]

    def admitted(self) -> ModelFiles:
        if self.problems or self.target is None:
            raise DraftwireError("; ".join(self.problems), Code.FAILED_PRECONDITION)
        return self.target


def model_problems(role: str, files: ModelFiles) -> list[str]:
    try:
        DecoderConfig.parse(files.config)
    except DraftwireError as error:
        return [f"the {role} {files.name!r} cannot be run: {error.message}"]
    return []


def review(model: str, plan: Plan, device: str, *, read_remote_model: bool) -> Review:
    """Every problem that configs and tokenizers can show. No weights are fetched."""
    problems: list[str] = []
    target = draft = None
    try:
        target = ModelFiles.open(model)
        problems += model_problems("target", target)
    except DraftwireError as error:
        problems.append(error.message)
    if isinstance(plan, Embedded):
        problems.append("this version cannot draft with an embedded head; use an external plan")
    if isinstance(plan, External) and plan.model and (read_remote_model or not isinstance(plan.placement, Remote)):
        try:
            draft = ProviderSpec.find(plan.model)
        except DraftwireError as error:
            problems.append(error.message)
    draft_files = draft.source if draft and isinstance(draft.source, ModelFiles) else None
    if draft_files:
        problems += model_problems("draft model", draft_files)
    taps = False
    if draft and target:
        fingerprint, taps = draft.source.tokenizer_fingerprint, draft.may_tap
        problems += admission.mismatches(DrafterInfo(draft.name, tokenizer_fingerprint=fingerprint), target.as_target())
    deployment = admission.Deployment(
        target.config if target else {},
        draft_files.config if draft_files else None,
        taps,
        device,
        int(os.environ.get("WORLD_SIZE") or 1),  # torchrun's count of processes
    )
    needs = admission.required(plan, deployment)
    return Review(target, draft, needs, [*problems, *admission.missing(needs)])


def effective(plan: Plan) -> Plan:
    if (
        not isinstance(plan, Disabled)
        and plan.lookahead
        and not (isinstance(plan, External) and not isinstance(plan.placement, OnTarget))
    ):
        log.warning("lookahead is off: it can have no effect while the drafter shares the target's queue")
        return plan.model_copy(update={"lookahead": False, "adaptive_lookahead": False})
    return plan


def open_link(
    plan: Plan, draft: ProviderSpec | None, device: str, threads: int | None, token: str | None, tls: TLS | None
) -> Link | None:
    if not isinstance(plan, External):
        return None
    if isinstance(plan.placement, Remote):
        return RemoteLink([Endpoint(address, token, tls) for address in plan.placement.addresses], plan.model)
    from draftwire_drafter.checkpoints import Checkpoints
    from draftwire_drafter.engine import DraftEngine
    from draftwire_drafter.local_link import LocalLink

    assert draft
    own = plan.placement.device.device if isinstance(plan.placement, OnDevice) else None
    provider = draft.build(device=own or device, threads=threads, progress=True)
    engine = DraftEngine(
        draft.name,
        provider,
        Checkpoints(provider, _LOCAL_CHECKPOINT_BYTES),
        _LOCAL_KV_BYTES,
        Compute.here(own or device, threads),
    )
    return LocalLink(engine, own_queue=own is not None)
