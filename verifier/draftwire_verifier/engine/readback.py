"""Reads a pass's results back from the device, for Generate and Verify alike."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.backends.ops import NO_TOKEN, Ops, SampleRequest
from draftwire.verify import Readback

MAX_BANNED = 2


class ReadbackRequest(NamedTuple):
    """What a row wants from a pass: a mode, and how to sample at each of its positions."""

    mode: Readback
    picks: Sequence[SampleRequest]


ReadbackResult = list[int] | NDArray[np.float32]
"""Ids from the argmax modes, or [positions, vocabulary] of logits."""


class PendingReadback(NamedTuple):
    """A readback that is under way."""

    cells: Sequence[int]  # of the argmax positions
    results: Callable[[], list[ReadbackResult]]  # waits for the device


def read_back(ops: Ops, logits: Tensor, requests: Sequence[ReadbackRequest]) -> PendingReadback:
    """Start a pass's readback. All argmax positions are sampled on the device in one call, with noise and masks."""
    spans = []
    on_device: list[int] = []
    picks: list[SampleRequest] = []
    end = 0
    for request in requests:
        start, end = end, end + len(request.picks)
        spans.append((start, end))
        if request.mode is not Readback.HOST_LOGITS:
            on_device += range(start, end)
            picks += request.picks
    # The copies are queued before the picks, so that the wait for those is the only one.
    blocks = [
        ops.fetch(logits[start:end]) if request.mode is Readback.HOST_LOGITS and start < end else None
        for request, (start, end) in zip(requests, spans, strict=True)
    ]
    picked = (
        ops.start_sampling(logits if len(picks) == end else ops.select_rows(logits, on_device), picks)
        if picks
        else None
    )

    def results() -> list[ReadbackResult]:
        ids = iter(picked.read()[0] if picked else ())
        return [
            block().numpy() if block else [next(ids) for _ in request.picks]
            for request, block in zip(requests, blocks, strict=True)
        ]

    return PendingReadback(picked.cells if picked else (), results)


def checked(token: int) -> int:
    if token == NO_TOKEN:
        raise DraftwireError("the target's logits allow no token: they are NaN, infinite or all banned", Code.INTERNAL)
    return token
