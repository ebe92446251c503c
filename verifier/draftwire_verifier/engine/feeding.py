"""Queues the pass of fed steps before the readback that feeds them ends, so that the device never idles."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.model import Model, RowInput
from draftwire.verify import Readback
from draftwire_verifier.engine.pending import PendingCommand
from draftwire_verifier.engine.readback import PendingReadback, ReadbackRequest, read_back
from draftwire_verifier.engine.scheduler import ScheduledRow
from draftwire_verifier.engine.verify_stream import VerifyRow


class _QueuedPass(NamedTuple):
    commands: list[PendingCommand]
    caches: list[Cache]
    reading: PendingReadback


class FedStepRunner:
    """Runs the next pass early, on forked caches. It is dropped if its steps are refused or other rows join them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._queued: _QueuedPass | None = None

    def drop(self) -> None:
        self._queued = None

    def claim(self, batch: Sequence[ScheduledRow]) -> PendingReadback | None:
        """Return this batch's readback if its pass is queued already, and give its rows their new caches."""
        queued, self._queued = self._queued, None
        running = [row.command if isinstance(row, VerifyRow) and logits else None for row, _, logits, _ in batch]
        if not queued or list(map(id, running)) != list(map(id, queued.commands)):
            return None
        for work, cache in zip(batch, queued.caches, strict=True):
            work.row.cache = cache
        return queued.reading

    def run_ahead(self, batch: Sequence[ScheduledRow], cells: Sequence[int]) -> None:
        """Queue the next pass, if every row goes on with a fed step. Otherwise another pass would be needed anyway."""
        commands, inputs, requests = [], [], list[ReadbackRequest]()
        ends = itertools.accumulate(work.logits for work in batch)
        for (row, _, logits, _), end in zip(batch, ends, strict=True):
            fed = isinstance(row, VerifyRow) and logits == row.num_logits and row.next_fed_step()
            if not (fed and self._model.keeps_tokens_on_device):
                return
            commands.append(fed[0])
            inputs.append(RowInput(row.cache, [cells[end - 1]], 1, row.adapter, len(row.tokens)))
            requests += ReadbackRequest(Readback.ARGMAX, ()), fed[1]
        forks = [each._replace(cache=each.cache.fork(each.cache.length)) for each in inputs]
        reading = read_back(self._model.ops, self._model.extend(forks), requests)
        self._queued = _QueuedPass(commands, [each.cache for each in forks], reading)
