"""Runs Generate requests, from their arrival on the event loop to their end."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from draftwire.errors import Code, require
from draftwire.generation import Speculation
from draftwire.request import Request
from draftwire.sampling import new_seed
from draftwire.serving.mailbox import Mailbox
from draftwire_verifier.api.answers import AnswerStream
from draftwire_verifier.api.intake import Choice, PreparedRequest, RequestProcessor
from draftwire_verifier.api.request_log import RequestLog
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.engine.loop import Engine
from draftwire_verifier.metrics import VerifierMetrics


class GenerationRunner:
    def __init__(
        self, intake: RequestProcessor, engine: Engine, metrics: VerifierMetrics, mailboxes: set[Mailbox[Any]]
    ) -> None:
        self.intake, self.engine, self.metrics, self.mailboxes = intake, engine, metrics, mailboxes
        self.limits = intake.limits
        self.admitted = 0
        # Threads of their own, so that a request with no grammar never waits for one.
        self._compilers = ThreadPoolExecutor(2, "grammar")

    @contextlib.asynccontextmanager
    async def generate(
        self, requests: Sequence[Request], record: RequestLog, n: int = 1, *, aligned: bool = False
    ) -> AsyncIterator[AnswerStream]:
        """Admit `n` choices of every request, or none. Leaving the block cancels those that are unfinished."""
        answers, count, outcome = AnswerStream(self.limits), n * len(requests), "refused"
        self.admitted += count
        self.mailboxes.add(answers.mailbox)
        try:
            room = self.admitted <= self.limits.max_rows + self.limits.max_waiting_requests
            require(room, "too many requests are waiting; try again later", Code.RESOURCE_EXHAUSTED)
            answers.choices = await self._admit(requests, n, aligned)
            for index, (row, _) in enumerate(answers.choices):
                row.arrived, row.client, row.deliver = record.arrived, record.id, functools.partial(answers.put, index)
            self.engine.queue.post(lambda: self._start(answers.choices))
            outcome = "cancelled"
            yield answers
        except asyncio.CancelledError:
            outcome = "cancelled"
            raise
        finally:
            self.admitted -= count
            self.mailboxes.discard(answers.mailbox)
            self.engine.queue.post(answers.cancel)
            self._record_outcome(answers, count, "error" if answers.error else outcome, record)

    async def _admit(self, requests: Sequence[Request], n: int, aligned: bool) -> list[Choice]:
        """Prepare the rows in separate steps, so that a client that leaves costs only the step that has begun."""
        grammars: dict[tuple[str, ...], Grammar | None] = {(): None}
        choices = []
        for request in requests:
            prepared = await self.intake.prepare(request)
            if (sources := prepared.grammar_sources) not in grammars:
                compiled = self._compilers.submit(Grammar, self.intake.tokenizer, *sources)
                grammars[sources] = await asyncio.wrap_future(compiled)
            choices += await asyncio.to_thread(self._choices, prepared, n, grammars[sources], aligned)
        return choices

    def _choices(self, prepared: PreparedRequest, n: int, grammar: Grammar | None, aligned: bool) -> list[Choice]:
        seed = new_seed() if prepared.request.seed is None else prepared.request.seed
        return [self.intake.choice(prepared, (seed + i) % 2**64, grammar, aligned) for i in range(n)]

    def _start(self, choices: Sequence[Choice]) -> None:
        for row, _ in choices:
            if row.finish_reason:  # it was resumed at its very end
                row.publish(time.perf_counter())
            else:
                self.engine.start(row)

    def _record_outcome(self, answers: AnswerStream, count: int, unfinished: str, record: RequestLog) -> None:
        for last in answers.finished:
            self.metrics.requests["length" if last.finish_reason == "length" else "stop"].inc()
            if last.usage.completion_tokens > 1:
                self.metrics.per_token.observe(last.timings.decode_seconds / (last.usage.completion_tokens - 1))
        self.metrics.requests[unfinished].inc(left := count - len(answers.finished))
        record.fields["outcome"] = unfinished if left else answers.finished[-1].finish_reason
        if rows := [choice.row for choice in answers.choices]:
            drafts = Speculation.total([row.speculation for row in rows])
            record.fields |= {
                "choices": count,
                "prompt_tokens": sum(row.prompt_length for row in rows),
                "completion_tokens": sum(row.generated for row in rows),
                "drafted": drafts.drafted,
                "accepted": drafts.accepted,
            }
