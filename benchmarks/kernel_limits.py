"""Passes of a target against this machine's memory limit, and a drafter's groups."""

import statistics
import time
from collections.abc import Callable

import torch
import typer

from draftwire.compute import usable_cores
from draftwire.provider import Constraints, DraftLimit, Provider, Sampling
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.cache.paged import PagedRow
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.memory import host_empty
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.services.build import load_provider
from draftwire_cli.services.config import DrafterConfig


def side_by_side(*actions: Callable[[], object], repeats: int = 5) -> list[float]:
    """Median seconds of each."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(repeats):
        for action, each in zip(actions, times, strict=True):
            time.sleep(0.02)  # lets the last action's threads fall asleep
            started = time.perf_counter()
            action()
            each.append(time.perf_counter() - started)
    return [statistics.median(each) for each in times]


def threaded(action: Callable[[], object]) -> Callable[[], None]:
    def run() -> None:
        torch.set_num_threads(usable_cores())
        action()
        torch.set_num_threads(1)

    return run


def filled_cache(decoder: Decoder, length: int) -> Cache:
    """Return a cache whose pages are all copies of one that the model computed."""
    cache = decoder.new_cache()
    decoder.extend([RowInput(cache, range(1000, 1032), 0)])
    for row in cache.extend(length - 32, 0, None):
        assert isinstance(row, PagedRow)
        for page in row.pages[1:]:
            page.copy_(row.pages[0])
    return cache


def passes(decoder: Decoder, long_context: int) -> None:
    matrices = [decoder.tables.lm_head, *(matrix for layer in decoder.blocks for matrix in layer.matrices.values())]
    weight_bytes, weights = sum(m.data.nbytes for m in matrices), sum(m.inputs * m.outputs for m in matrices)
    # The limit is the better of two ways in which torch's own libraries read 1 GiB.
    memory = host_empty((1 << 16, 1 << 12), torch.float32).fill_(1)
    limits = [threaded(memory.sum), threaded(lambda: memory @ memory[0])]
    print("context positions      ms  G products/s    GB/s   limit  share of the limit")
    short, long = (1, 2, 3, 4, 5, 6, 8, 16, 48), (1, 2, 3, 4, 8, 48)
    caches = {context: filled_cache(decoder, context) for context in (64, long_context)}
    for context, positions in [*((64, count) for count in short), *((long_context, count) for count in long)]:
        cache = caches[context]

        def step(cache: Cache = cache, context: int = context, positions: int = positions) -> None:
            decoder.extend([RowInput(cache, range(positions), positions if positions <= 32 else 0)])  # or prefill
            cache.truncate(context)

        seconds, *reading = side_by_side(step, *limits)
        reached, limit = (weight_bytes + cache.nbytes) / seconds / 1e9, memory.nbytes / min(reading) / 1e9
        label = f"{context:7} {positions:9} {1e3 * seconds:7.0f} {weights * positions / seconds / 1e9:13.0f}"
        print(f"{label} {reached:7.1f} {limit:7.1f} {reached / limit:19.2f}")


def groups(provider: Provider, files: ModelFiles) -> None:
    def drafting(rows: int) -> Callable[[], None]:
        targets = [files.as_target()] * rows
        prefill = provider.open_prefill([None] * rows, targets)
        prefill.extend([range(100 * row + 100, 100 * row + 164) for row in range(rows)])
        group = provider.open(
            [*map(prefill.capture, range(rows))], [Sampling()] * rows, [Constraints()] * rows, targets
        )

        def draft() -> None:
            for row in range(rows):
                group.commit(row, [7])
            group.draft([DraftLimit(4)] * rows)

        return draft

    sizes = (1, 8, 32)
    times = side_by_side(*map(drafting, sizes), repeats=21)
    for rows, seconds in zip(sizes, times, strict=True):
        rate, gain = 4 * rows / seconds, rows * times[0] / seconds
        print(f"drafter, {rows:2} rows of 4 tokens: {1e3 * seconds:4.0f} ms, {rate:4.0f} tokens/s, {gain:.1f}x")


def main(model: str = TARGET, draft_model: str = DRAFTER, context: int = 4000, kv_dtype: str = "auto") -> None:
    """For a dense target. DRAFTWIRE_CPU_LEVEL forces a level of the kernels."""
    ops = open_ops()
    print(f"{ops.name}, {ops.threads} threads")
    groups(load_provider(DrafterConfig(model=draft_model))[1], ModelFiles.open(draft_model))
    target = load_model(ModelFiles.open(model), ops, kv_dtype=kv_dtype)
    assert isinstance(target, Decoder)
    passes(target, context)


if __name__ == "__main__":
    typer.run(main)
