"""Queues the pass of fed steps before the readback that they are fed from ends, so that the device never idles."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.model import Model, RowInput
from draftwire.verify import Readback
from draftwire_verifier.engine.pending import PendingCommand
from draftwire_verifier.engine.readback import PendingReadback, ReadbackRequest, read_back
from draftwire_verifier.engine.scheduler import Work
from draftwire_verifier.engine.verify_stream import VerifyRow


class _Ahead(NamedTuple):
    commands: list[PendingCommand]
    caches: list[Cache]
    reading: PendingReadback


class Feeder:
    """A pass ahead runs on forks. So if its steps are refused, or other rows join them, it is simply dropped."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._ahead: _Ahead | None = None

    def drop(self) -> None:
        self._ahead = None

    def claim(self, batch: Sequence[Work]) -> PendingReadback | None:
        """This batch's pass, if it is queued already. Its rows then have their new caches."""
        ahead, self._ahead = self._ahead, None
        running = [row.command if isinstance(row, VerifyRow) and logits else None for row, _, logits, _ in batch]
        if not ahead or list(map(id, running)) != list(map(id, ahead.commands)):
            return None
        for work, cache in zip(batch, ahead.caches, strict=True):
            work.row.cache = cache
        return ahead.reading

    def run_ahead(self, batch: Sequence[Work], cells: Sequence[int]) -> None:
        """Only if every row goes on with a fed step: otherwise the next pass would read the weights again anyway."""
        commands, extensions, requests = [], [], list[ReadbackRequest]()
        ends = itertools.accumulate(work.logits for work in batch)
        for (row, _, logits, _), end in zip(batch, ends, strict=True):
            fed = (
                self._model.keeps_tokens_on_device
                and isinstance(row, VerifyRow)
                and logits == row.wanted
                and row.fed_next()
            )
            if not fed:
                return
            commands.append(fed[0])
            extensions.append(RowInput(row.cache, [cells[end - 1]], 1, row.adapter, len(row.tokens)))
            requests += ReadbackRequest(Readback.ARGMAX, ()), fed[1]
        forks = [each._replace(cache=each.cache.fork(each.cache.length)) for each in extensions]
        reading = read_back(self._model.ops, self._model.extend(forks), requests)
        self._ahead = _Ahead(commands, [each.cache for each in forks], reading)
