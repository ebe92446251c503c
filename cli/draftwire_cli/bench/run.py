"""The measurement behind `draftwire bench`."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from rich.progress import Progress

from draftwire import Client, Completion
from draftwire.generation import Speculation
from draftwire_cli.bench.prompts import Prompt

_MIN_BATCHES = 4  # prompts are repeated to make so many: with fewer, drift decides the verdict


@dataclass(frozen=True)
class Workload:
    prompts: Sequence[Prompt]
    max_tokens: int
    temperature: float
    max_draft_tokens: int | None


@dataclass(frozen=True)
class Case:
    """Rates are decoded tokens a second over all streams. The shares are of speculative decoding's time."""

    drafter: str
    concurrency: int
    plain_rate: float
    speculative_rate: float
    speedup: float
    end_to_end_speedup: float
    accepted_length: float
    drafted: int
    accepted: int
    handoff_ms: float
    draft_share: float
    handoff_share: float
    verify_share: float
    other_share: float  # lookup, grammars, commits, drafts that were not verified, and waits for other rows
    identical: bool


class _Timing(NamedTuple):
    """Requests that ran at once."""

    answers: list[Completion]
    seconds: float
    decoded: int
    decode_seconds: float


def _run_batch(client: Client, prompts: Sequence[Prompt], workload: Workload, max_draft_tokens: int | None) -> _Timing:
    def ask(prompt: Prompt) -> list[tuple[float, Completion]]:
        pieces = client.stream(
            prompt,
            max_tokens=workload.max_tokens,
            temperature=workload.temperature,
            seed=1,
            max_draft_tokens=max_draft_tokens,
            cache_salt=secrets.token_hex(8),  # or the second run would find the first one's state
        )
        return [(time.perf_counter(), piece) for piece in pieces]

    started = time.perf_counter()
    pool = ThreadPoolExecutor(len(prompts))
    try:
        streams = list(pool.map(ask, prompts))
    finally:
        pool.shutdown(wait=False)  # so that Ctrl-C need not wait for the answers
    # Decoding is timed from when the last prompt has been read, so that no prefill is counted in it.
    begin, end = max(stream[0][0] for stream in streams), max(stream[-1][0] for stream in streams)
    decoded = sum(len(piece.token_ids) for stream in streams for at, piece in stream if at > begin)
    return _Timing(
        [Completion.join([piece for _, piece in stream]) for stream in streams], end - started, decoded, end - begin
    )


def _ratio(a: float, b: float) -> float:
    return a / b if b else 0.0


def measure(client: Client, drafter: str, workload: Workload, concurrency: int, progress: Progress) -> Case:
    """Run each batch of prompts with and without speculation. The order flips each time, so that drift cancels."""
    count = len(workload.prompts)
    batches = [
        [workload.prompts[i % count] for i in range(first, first + concurrency)]
        for first in range(0, max(count, _MIN_BATCHES * concurrency), concurrency)
    ]
    task = progress.add_task(f"{concurrency} at once", total=2 * len(batches))
    progress.refresh()
    client.generate("Count from one to twenty.", max_tokens=16)  # warms both services
    plain: list[_Timing] = []
    speculative: list[_Timing] = []
    for index, prompts in enumerate(batches):
        for runs, cap in [(plain, 0), (speculative, workload.max_draft_tokens)][:: -1 if index % 2 else 1]:
            runs.append(_run_batch(client, prompts, workload, cap))
            progress.update(task, advance=1, refresh=True)

    plain_rate, rate = (
        _ratio(sum(w.decoded for w in runs), sum(w.decode_seconds for w in runs)) for runs in (plain, speculative)
    )
    expected, answers = ([answer for batch in runs for answer in batch.answers] for runs in (plain, speculative))
    counts = Speculation.total([answer.speculation for answer in answers])
    draft, handoff, verify, whole = (
        sum(getattr(answer.timings, f"{part}_seconds") for answer in answers)
        for part in ("draft", "handoff", "verify", "decode")
    )
    return Case(
        drafter=drafter,
        concurrency=concurrency,
        plain_rate=plain_rate,
        speculative_rate=rate,
        speedup=_ratio(rate, plain_rate),
        end_to_end_speedup=_ratio(sum(batch.seconds for batch in plain), sum(batch.seconds for batch in speculative)),
        accepted_length=counts.accepted_length,
        drafted=counts.drafted,
        accepted=counts.accepted,
        handoff_ms=1000 * _ratio(handoff, sum(answer.timings.handoff_rounds for answer in answers)),
        draft_share=_ratio(draft, whole),
        handoff_share=_ratio(handoff, whole),
        verify_share=_ratio(verify, whole),
        other_share=_ratio(max(0, whole - draft - handoff - verify), whole),
        identical=[answer.token_ids for answer in expected] == [answer.token_ids for answer in answers],
    )
