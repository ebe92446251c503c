"""Runs Generate requests, from their arrival on the event loop to their end."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from draftwire.generation import Speculation
from draftwire.serving.mailbox import Mailbox
from draftwire.serving.request_log import RequestLog
from draftwire_verifier.api.answers import AnswerStream
from draftwire_verifier.api.held_bytes import Hold
from draftwire_verifier.api.intake import Choice, RequestProcessor
from draftwire_verifier.api.preparing import PreparedRequest
from draftwire_verifier.api.queue_places import QueuePlaces
from draftwire_verifier.engine.loop import Engine
from draftwire_verifier.metrics import VerifierMetrics


class GenerationRunner:
    def __init__(
        self,
        intake: RequestProcessor,
        engine: Engine,
        metrics: VerifierMetrics,
        mailboxes: set[Mailbox[Any]],
        model_fingerprint: str,
    ) -> None:
        self._model_fingerprint = model_fingerprint
        self.intake, self.engine, self.metrics, self.mailboxes = intake, engine, metrics, mailboxes
        self.limits = intake.limits
        # Further choices have places of their own, so that requests with a large `n` cannot shut out those with none.
        capacity = self.limits.max_rows + self.limits.max_waiting_requests
        self.requests, self._further_choices = QueuePlaces("requests", capacity), QueuePlaces("choices", capacity - 1)

    @contextlib.asynccontextmanager
    async def generate(
        self, prepared: Sequence[PreparedRequest], record: RequestLog, hold: Hold, n: int = 1, *, aligned: bool = False
    ) -> AsyncIterator[AnswerStream]:
        """Admit `n` choices of every prompt, or none. Leaving the block cancels those that are unfinished."""
        answers, count, outcome = AnswerStream(self.limits, hold), n * len(prepared), "refused"
        self.mailboxes.add(answers.mailbox)
        try:
            with self.requests.take(record.caller, 1), self._further_choices.take(record.caller, count - 1):
                hold.grow(sum(each.nbytes(n) for each in prepared))
                await asyncio.sleep(0)  # where it ends, if there is no room for those bytes
                answers.choices = await self.intake.choices(prepared, n, record.caller, aligned)
                for index, (row, _) in enumerate(answers.choices):
                    row.arrived, row.client, row.request_id = record.arrived, record.unique_id, record.id
                    row.deliver = functools.partial(answers.put, index)
                self.engine.queue.post(lambda: self._start(answers.choices))
                outcome = "cancelled"
                yield answers
        except asyncio.CancelledError:
            outcome = "refused" if hold.error else "cancelled"
            raise
        finally:
            self.mailboxes.discard(answers.mailbox)
            self.engine.queue.post(answers.cancel)
            self._record_outcome(answers, count, n, "error" if answers.error else outcome, record)

    def fingerprint(self, prepared: PreparedRequest) -> str:
        """Return a name that two verifiers give a request only if they would give it the same answer."""
        adapter = self.intake.adapter(prepared.request.adapter)
        facts = (self._model_fingerprint, adapter and adapter.digest, prepared.digest)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    def _start(self, choices: Sequence[Choice]) -> None:
        for row, _ in choices:
            if row.finish_reason:  # it was resumed at its very end
                row.publish(time.perf_counter())
            else:
                self.engine.start(row)

    def _record_outcome(self, answers: AnswerStream, count: int, n: int, unfinished: str, record: RequestLog) -> None:
        for last in answers.finished:
            self.metrics.requests["length" if last.finish_reason == "length" else "stop"].inc()
            if last.usage.completion_tokens > 1:
                self.metrics.per_token.observe(last.timings.decode_seconds / (last.usage.completion_tokens - 1))
        self.metrics.requests[unfinished].inc(left := count - len(answers.finished))
        record.fields["outcome"] = unfinished if left else answers.finished[-1].finish_reason
        if rows := [choice.row for choice in answers.choices]:
            firsts = rows[::n]  # a prompt counts once, however many choices it has
            drafts = Speculation.total([row.speculation for row in rows])
            record.fields |= {
                "choices": count,
                "prompt_tokens": sum(row.prompt_length for row in firsts),
                "cached_tokens": sum(row.usage.cached_tokens for row in firsts),
                "completion_tokens": sum(row.generated for row in rows),
                "drafted": drafts.drafted,
                "accepted": drafts.accepted,
                "queue_seconds": round(rows[0].timings.queue_seconds or time.perf_counter() - record.arrived, 3),
            }
            if rows[0].decoding:
                record.fields["first_token_seconds"] = round(rows[0].timings.first_token_seconds, 3)
        if answers.error:
            record.note_error(answers.error)
