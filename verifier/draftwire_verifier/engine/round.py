"""One round: verify, agree, commit the cache, publish. Plain decoding is a round with no drafts."""

import time
from collections.abc import Sequence

from draftwire.errors import DraftwireError
from draftwire.runtime.models.model import Extension, Model
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.readback import Result, read_back
from draftwire_verifier.engine.scheduler import Work
from draftwire_verifier.engine.verify_stream import VerifyRow
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.drafting import Drafting
from draftwire_verifier.speculation.policy import agree


def run_round(model: Model, batch: Sequence[Work], drafting: Drafting, metrics: VerifierMetrics) -> tuple[int, float]:
    """Returns the positions in the pass and the seconds that it took."""
    started = time.perf_counter()
    decoding = [row for row, count, logits in batch if isinstance(row, Generation) and row.decoding and logits]
    drafts = drafting.take(decoding, sum(work.tokens for work in batch) - len(decoding), started)

    # Verify: one pass over every row's new tokens, each followed by its draft.
    extensions = []
    for row, count, logits in batch:
        draft = drafts.get(row, ())
        tokens = [*row.tokens[row.cache.length : row.cache.length + count], *draft]
        extensions.append(Extension(row.cache, tokens, logits + len(draft), row.adapter))
    readings = {
        work.row: work.row.reading(each.logits) for work, each in zip(batch, extensions, strict=True) if each.logits
    }
    results = read_back(model.ops, model.extend(extensions), list(readings.values()))
    ended = time.perf_counter()
    metrics.verify_seconds.observe(ended - started)
    metrics.pass_rows.observe(len(batch))

    for (row, reading), result in zip(readings.items(), results, strict=True):
        metrics.readback[reading.mode].inc()
        try:
            if isinstance(row, VerifyRow):
                row.answer(result)  # its client does the agreeing, and commits in a later command
            elif isinstance(row, Generation):
                _finish(row, drafts.get(row, ()), result, drafting, metrics, started, ended)
        except DraftwireError as error:
            row.cache.truncate(0)  # it may hold NaN, which the prefix store must not pass on
            row.fail(error)
    return sum(len(each.tokens) for each in extensions), ended - started


def _finish(
    row: Generation,
    draft: Sequence[int],
    result: Result,
    drafting: Drafting,
    metrics: VerifierMetrics,
    started: float,
    ended: float,
) -> None:
    # Agree: keep the target's own picks for as long as the draft had them too.
    before, accepted = len(row.tokens), 0
    for token, was_drafted in agree(draft, row.picks(result)):
        row.commit(token, was_drafted)
        accepted += was_drafted
        if row.finish_reason:
            break

    # Commit the cache: rejected drafts are cut off. The newest token is fed in the next round.
    row.cache.truncate(len(row.tokens) - 1)
    drafting.settle(row, accepted, ended)
    metrics.generated.inc(len(row.tokens) - before)
    if row.decoding:
        row.timings.verify_seconds += ended - started
    else:
        metrics.first_token.observe(ended - row.arrived)
        metrics.prompt_tokens.inc(row.prompt_length)

    row.publish(time.perf_counter())
