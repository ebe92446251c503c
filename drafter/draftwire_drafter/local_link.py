"""The link to a drafter inside the verifier's process."""

import time
from collections.abc import Callable, Sequence

from torch import Tensor

from draftwire.draft import Command, Taps
from draftwire.link import Connected, Event, Link, Replied, Session
from draftwire.provider import TargetView
from draftwire.runtime.backends.handoff import record_handoff
from draftwire_drafter.engine import DraftEngine


class LocalLink(Link):
    def __init__(self, engine: DraftEngine, own_queue: bool) -> None:
        self._engine, self._own_queue = engine, own_queue

    def start(self, target: TargetView, deliver: Callable[[Event], None]) -> None:
        stream = self._engine.connect(target, lambda replies: deliver(Replied(session, replies, time.perf_counter())))

        def send(commands: Sequence[Command]) -> None:
            states = [each.states for each in commands if isinstance(each, Taps) and isinstance(each.states, Tensor)]
            if states and self._own_queue:
                self._engine.queue.post(record_handoff(states))
            self._engine.submit(stream, commands)

        session = Session("local", self._engine.describe(target), send, local=True)
        if self._own_queue:
            self._engine.queue.start()
        deliver(Connected(session))

    def run_drafter_step(self) -> bool:
        return not self._own_queue and self._engine.queue.run_once(0) is not None

    def close(self) -> None:
        self._engine.close()
