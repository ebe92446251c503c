"""Drafting with a head, for many rows in each pass. The drafter and `MtpSpeculative` both do it through this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftwire.provider import Draft, Sampling
from draftwire.runtime.backends.ops import NO_TOKEN, Pick
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.heads.head import Head
from draftwire.runtime.models.model import Extension


@dataclass
class HeadRow:
    """Every token but the first comes with the target's state at the position before it."""

    tokens: list[int]
    cache: Cache
    output: Tensor | None = None  # of the cache's last entry
    states: list[Tensor] = field(default_factory=list)  # for the entries that the cache lacks
    sampling: Sampling = field(default_factory=Sampling)


@dataclass(frozen=True)
class HeadRequest:
    row: HeadRow
    wants_more: Callable[[Sequence[float]], bool]  # given the confidences so far
    forced: Sequence[int] = ()


def catch_up(head: Head, rows: Sequence[HeadRow]) -> None:
    """Reads the rows' committed tokens and their states, in one pass."""
    if behind := [row for row in rows if row.states]:
        head.ops.activate()
        states = torch.cat([states for row in behind for states in row.states]).float()
        hidden = head.fuse(states if states.device == head.ops.device else head.ops.upload(states))
        outputs = head.extend([Extension(row.cache, row.tokens[row.cache.length + 1 :], 1) for row in behind], hidden)
        for row, output in zip(behind, outputs, strict=True):
            row.output, row.states = output.clone(), []


def draft(head: Head, wishes: Sequence[HeadRequest]) -> list[Draft]:
    """One pass for each token. The guesses leave no trace: they rest on states that the target will replace."""
    head.ops.activate()
    catch_up(head, [wish.row for wish in wishes])
    tokens: list[list[int]] = [[] for _ in wishes]
    confidences: list[list[float]] = [[] for _ in wishes]
    last = {i: wish.row.output for i, wish in enumerate(wishes) if wish.row.output is not None and wish.wants_more(())}
    going, outputs = list(last), torch.stack(list(last.values())) if last else torch.empty(0)
    while going:
        picks = [Pick(wishes[i].row.sampling, len(wishes[i].row.tokens) + len(tokens[i])) for i in going]
        kept = []
        for place, guess in enumerate(zip(*head.ops.sample(head.logits(outputs), picks, head.listed), strict=True)):
            i = going[place]
            forced = wishes[i].forced[len(tokens[i]) :]
            token, confidence = (forced[0], 1.0) if forced else guess
            if token != NO_TOKEN:
                tokens[i].append(token)
                confidences[i].append(confidence)
                kept += [place] if wishes[i].wants_more(confidences[i]) else []
        if going := [going[place] for place in kept]:
            rows = [Extension(wishes[i].row.cache, tokens[i][-1:], 1) for i in going]
            outputs = head.extend(rows, head.ops.take(outputs, kept))
    for wish in wishes:
        wish.row.cache.truncate(len(wish.row.tokens) - 1)
    return list(map(Draft, tokens, confidences))
