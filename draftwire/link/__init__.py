"""The verifier's link to drafters, wherever they run. Private."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from draftwire.draft import Command, DrafterInfo, Reply
from draftwire.provider import TargetView


@dataclass(frozen=True, eq=False)
class Session:
    """One stream to one drafter. Its rows end with it, and sending on a closed one does nothing."""

    name: str
    info: DrafterInfo
    send: Callable[[Sequence[Command]], None]
    unsent_bytes: Callable[[], int] = int
    local: bool = False  # in the target's process, so that tapped states can stay on its device


@dataclass(frozen=True)
class Connected:
    session: Session


@dataclass(frozen=True)
class Disconnected:
    session: Session


@dataclass(frozen=True)
class Replied:
    session: Session
    replies: Sequence[Reply]
    arrived: float  # time.perf_counter()


Event = Connected | Disconnected | Replied


class Link(ABC):
    @abstractmethod
    def start(self, target: TargetView, deliver: Callable[[Event], None]) -> None:
        """Start connecting, and return at once. `deliver` may be called from any thread."""

    def run_drafter_step(self) -> bool:
        """Let a drafter with no queue of its own take one step on this thread. Return whether it has more work."""
        return False

    @abstractmethod
    def close(self) -> None: ...
