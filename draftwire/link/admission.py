"""Decides, before any weights load, whether this backend can run a plan. Pure functions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from draftwire.draft import DrafterInfo
from draftwire.plan import Disabled, Embedded, External, OnDevice, Plan, Remote
from draftwire.provider import TargetView


class Mechanism(Enum):
    """A capability that a plan may need. The values are those of the protobuf enum."""

    TensorOperations = 1
    NeuralOperations = 2
    GroupedNeuralOperations = 3
    HyperNeuralOperations = 4
    PayloadMaterialization = 5
    LogitsProcessing = 6
    Sampling = 7
    Randomness = 8
    StateStorage = 9
    StorageResidency = 10
    ExactCompletion = 11
    Observation = 12
    Timing = 13
    QueueBinding = 14
    Communication = 15
    Agreement = 16
    Publication = 17
    SameDeviceHandoff = 18
    CrossDeviceTransfer = 19


_ALWAYS = frozenset(Mechanism) - {
    Mechanism.GroupedNeuralOperations,
    Mechanism.HyperNeuralOperations,
    Mechanism.Observation,
    Mechanism.Communication,
    Mechanism.SameDeviceHandoff,
    Mechanism.CrossDeviceTransfer,
}


Unsupported = dict[Mechanism, str]
"""Each mechanism that is missing, with what lacks it. tests/README.md names the test behind each of the rest."""


def unsupported_by_backend(device: str) -> Unsupported:
    """Return what a device lacks. Only CPUs and CUDA have second queues and collectives."""
    if device.partition(":")[0] in ("cpu", "cuda"):
        return {}
    return dict.fromkeys([Mechanism.SameDeviceHandoff, Mechanism.Communication], f"the backend for {device!r}")


def unsupported_by_model(native: bool) -> Unsupported:
    runner = "the native decoder" if native else "transformers, which runs this target,"
    return {Mechanism.HyperNeuralOperations if native else Mechanism.Communication: runner}


def available(unsupported: Unsupported) -> frozenset[Mechanism]:
    return frozenset(Mechanism).difference(unsupported)


@dataclass(frozen=True)
class Deployment:
    """What admission needs to know besides the plan."""

    target_config: dict[str, Any]
    draft_config: dict[str, Any] | None = None
    taps: bool = False
    device: str = "cpu"
    processes: int = 1


def required(plan: Plan, deployment: Deployment) -> dict[Mechanism, str]:
    """Return each mechanism that is needed, with the reason."""
    needs = dict.fromkeys(sorted(_ALWAYS, key=lambda mechanism: mechanism.value), "every plan needs it")
    for role, stored in (("draft model", deployment.draft_config or {}), ("target", deployment.target_config)):
        config = stored | (stored.get("text_config") or {})
        if any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
            needs[Mechanism.GroupedNeuralOperations] = f"the {role} has routed experts"
        if config.get("hc_mult"):
            needs[Mechanism.HyperNeuralOperations] = f"the {role} has hyper-connections"
    if isinstance(plan, Embedded) or (deployment.taps and not isinstance(plan, Disabled)):
        needs[Mechanism.Observation] = "the drafter reads the target's hidden states"
    if deployment.processes > 1:
        needs[Mechanism.Communication] = f"the target is sharded over {deployment.processes} processes"
    match plan.placement if isinstance(plan, External) else None:
        case Remote():
            needs[Mechanism.CrossDeviceTransfer] = "the drafter is another service"
        case OnDevice(device=device) if same_device(device.device, deployment.device):
            needs[Mechanism.SameDeviceHandoff] = "the drafter has a second queue on the target's device"
        case OnDevice():
            needs[Mechanism.CrossDeviceTransfer] = "the drafter is on another device"
    return needs


def same_device(a: str, b: str) -> bool:
    return a.removesuffix(":0") == b.removesuffix(":0")


def missing(needs: Mapping[Mechanism, str], unsupported: Unsupported) -> list[str]:
    return [
        f"{reason}, but {unsupported[each]} lacks {each.name}" for each, reason in needs.items() if each in unsupported
    ]


def mismatches(drafter: DrafterInfo, target: TargetView, expected_model: str | None = None) -> Iterator[str]:
    """Yield each reason why this drafter cannot draft for this target. Both sides of the handshake call this."""
    if drafter.tokenizer_fingerprint not in ("", target.tokenizer_fingerprint):
        yield f"the tokenizers of {drafter.model!r} and {target.model!r} give different ids to some tokens"
    if expected_model not in (None, drafter.model):
        yield f"the plan names the draft model {expected_model!r}, but the drafter serves {drafter.model!r}"
    if (deepest := max(drafter.target_tap_layers, default=0)) > target.num_layers:
        yield f"{drafter.model!r} reads the states of layer {deepest}, but {target.model!r} has {target.num_layers}"
