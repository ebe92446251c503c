"""Generate requests, from their arrival on the event loop to their end."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from draftwire.errors import Code, require
from draftwire.generation import Request
from draftwire.serving.mailbox import Mailbox
from draftwire_verifier.api.answers import Answers
from draftwire_verifier.api.intake import Intake
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.loop import Engine
from draftwire_verifier.metrics import VerifierMetrics


class Generations:
    def __init__(self, intake: Intake, engine: Engine, metrics: VerifierMetrics, mailboxes: set[Mailbox[Any]]) -> None:
        self.intake, self.engine, self.metrics, self.mailboxes = intake, engine, metrics, mailboxes
        self.limits = intake.limits
        self.admitted = 0

    @contextlib.asynccontextmanager
    async def generate(self, requests: Sequence[Request]) -> AsyncIterator[Answers]:
        """Admits all the requests or none. Leaving the block cancels those that are unfinished."""
        answers = Answers(len(requests), self.limits.max_unread_bytes, self.metrics)
        arrived, rows, outcome = time.perf_counter(), [], "refused"
        self.admitted += len(requests)
        self.mailboxes.add(answers.mailbox)
        try:
            room = self.admitted <= self.limits.max_rows + self.limits.max_waiting_requests
            require(room, "too many requests are waiting; try again later", Code.RESOURCE_EXHAUSTED)
            rows = await asyncio.to_thread(lambda: [self.intake.admit(request) for request in requests])
            for index, row in enumerate(rows):
                row.arrived, row.deliver = arrived, functools.partial(answers.put, index, row)
            self.engine.queue.post(lambda: self._start(rows))
            outcome = "cancelled"
            yield answers
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self.metrics.requests["error" if answers.failed else outcome].inc(answers.unfinished)
            self.admitted -= len(requests)
            self.mailboxes.discard(answers.mailbox)
            self.engine.queue.post(lambda: self._cancel(rows))

    def _start(self, rows: Sequence[Generation]) -> None:
        for row in rows:
            if row.finish_reason:  # it was resumed at its very end
                row.publish(time.perf_counter())
            else:
                self.engine.start(row)

    def _cancel(self, rows: Sequence[Generation]) -> None:
        for row in rows:
            row.done = True
