"""One round: verify, agree, commit the cache, publish. Plain decoding is a round with no drafts."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.backends.ops import SampleRequest
from draftwire.runtime.models.model import Model, RowInput
from draftwire.sampling import Sampling
from draftwire.verify import Readback
from draftwire_verifier.engine.feeding import FedStepRunner
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.readback import ReadbackRequest, ReadbackResult, read_back
from draftwire_verifier.engine.row import Row
from draftwire_verifier.engine.scheduler import ScheduledRow
from draftwire_verifier.engine.verify_stream import VerifyRow
from draftwire_verifier.metrics import RoundRecord, VerifierMetrics
from draftwire_verifier.speculation.drafting import Drafting
from draftwire_verifier.speculation.policy import agree


class PassResult(NamedTuple):
    """For each row of a batch, the logits of its scored prompt positions and its readback."""

    results: list[tuple[ReadbackResult, ReadbackResult]]
    started: float
    ended: float


class CommittedRound(NamedTuple):
    """A row's round whose tokens are final but not yet published."""

    row: Generation
    tokens: int
    record: RoundRecord | None


def verify(
    model: Model,
    batch: Sequence[ScheduledRow],
    drafts: Mapping[object, list[int]],
    fed_steps: FedStepRunner,
    metrics: VerifierMetrics,
) -> PassResult:
    """Run one pass over every row's new tokens, each followed by its draft."""
    started = time.perf_counter()
    inputs, requests = [], []
    for row, count, logits, scored in batch:
        draft = drafts.get(row, [])
        tokens = row.tokens[row.cache.length : row.cache.length + count] + draft
        min_rollback_length = min(row.min_rollback_length, row.cache.length + count)
        inputs.append(RowInput(row.cache, tokens, scored + logits + len(draft), row.adapter, min_rollback_length))
        requests.append(ReadbackRequest(Readback.HOST_LOGITS, [SampleRequest(Sampling(), 0)] * scored))
        requests.append(row.readback_request(logits + len(draft)) if logits else ReadbackRequest(Readback.ARGMAX, ()))
    reading = fed_steps.claim(batch) or read_back(model.ops, model.extend(inputs), requests)
    fed_steps.run_ahead(batch, reading.cells)
    results = reading.results()
    ended = time.perf_counter()
    for request in filter(lambda request: request.picks, requests):
        metrics.readback[request.mode].inc()
    return PassResult(list(zip(results[::2], results[1::2], strict=True)), started, ended)


def commit(
    batch: Sequence[ScheduledRow], drafts: Mapping[object, list[int]], done: PassResult, drafting: Drafting
) -> list[CommittedRound]:
    """Commit each row's tokens. Once the grammars' budget is spent, a row with a grammar waits for the next round."""
    committed = []
    cheapest_first = sorted(zip(batch, done.results, strict=True), key=lambda each: _grammar_seconds(each[0].row))
    for (row, _, logits, scored), (scores, result) in cheapest_first:
        try:
            if isinstance(row, VerifyRow) and logits:
                row.answer(result)  # its client does the agreeing, and commits in a later command
            if isinstance(row, Generation) and not isinstance(scores, list):
                row.score(row.cache.length - logits - scored, scores)
            if isinstance(row, Generation) and logits and row.is_over_budget:
                row.cache.truncate(len(row.tokens) - 1)
            elif isinstance(row, Generation) and logits:
                committed.append(_agree(row, drafts.get(row, []), result, drafting, done))
        except (DraftwireError, MemoryError) as error:
            row.cache.truncate(0)  # it may hold NaN, which the prefix store must not pass on
            row.fail(error if isinstance(error, DraftwireError) else out_of_memory_error())
    return committed


def _grammar_seconds(row: Row) -> float:
    grammar = row.processors.grammar if isinstance(row, Generation) else None
    return grammar.recent_seconds if grammar else 0.0


def _agree(
    row: Generation, draft: Sequence[int], result: ReadbackResult, drafting: Drafting, done: PassResult
) -> CommittedRound:
    # Keep the target's own picks for as long as the draft had them too.
    before, accepted = len(row.tokens), 0
    for token, was_drafted in agree(draft, row.picks(result)):
        row.commit(token)
        accepted += was_drafted
        if row.finish_reason or row.is_over_budget:
            break

    # Commit the cache: rejected drafts are cut off. The newest token is fed in the next round.
    row.cache.truncate(len(row.tokens) - 1)
    if row.decoding:
        row.timings.verify_seconds += done.ended - done.started
    # A round's last token needed no draft, even where it had one. So every round commits 1 + accepted tokens.
    row.num_accepted_tokens = min(accepted, max(0, len(row.tokens) - before - 1))
    record = drafting.finish_round(row, accepted, row.num_accepted_tokens, done.ended)
    return CommittedRound(row, len(row.tokens) - before, record)


def publish(rounds: Sequence[CommittedRound], metrics: VerifierMetrics) -> None:
    for row, tokens, record in rounds:
        now = time.perf_counter()
        metrics.generated.inc(tokens)
        if record:
            metrics.record(record)
        if not row.decoding:
            metrics.first_token.observe(now - row.arrived)
            metrics.prompt_tokens.inc(row.prompt_length)
        row.publish(now)


def out_of_memory_error() -> DraftwireError:
    advice = "try a shorter one, or give the verifier more memory or a smaller --kv-budget"
    return DraftwireError(f"the verifier ran out of memory for this request; {advice}", Code.RESOURCE_EXHAUSTED)
