"""Drafting with a head, for many rows in each pass. The drafter and `MtpSpeculative` both do it through this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftwire.provider import Constraints, Draft, Sampling
from draftwire.runtime.backends.ops import NO_TOKEN, Pick
from draftwire.runtime.cache.native import REWRITTEN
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
    constraints: Constraints = field(default_factory=Constraints)

    def commit(self, tokens: Sequence[int]) -> None:
        self.tokens += tokens

    def extension(self, tokens: Sequence[int]) -> Extension:
        """A window is kept for as far back as a next turn may rewrite the row."""
        return Extension(self.cache, tokens, 1, settled=max(0, len(self.tokens) - 1 - REWRITTEN))


def catch_up(head: Head, rows: Sequence[HeadRow]) -> None:
    """Reads the rows' committed tokens and their states, in one pass."""
    if behind := [row for row in rows if row.states]:
        head.ops.activate()
        states = torch.cat([states for row in behind for states in row.states]).float()
        hidden = head.fuse(states if states.device == head.ops.device else head.ops.upload(states))
        outputs = head.extend([row.extension(row.tokens[row.cache.length + 1 :]) for row in behind], hidden)
        for row, output in zip(behind, outputs, strict=True):
            row.output, row.states = output.clone(), []


def draft(head: Head, rows: Sequence[HeadRow], wants_more: Sequence[Callable[[Sequence[float]], bool]]) -> list[Draft]:
    """One pass for each token, while a row wants more after its confidences so far.

    The guesses leave no trace: they rest on states that the target will replace.
    """
    head.ops.activate()
    catch_up(head, rows)
    tokens: list[list[int]] = [[] for _ in rows]
    confidences: list[list[float]] = [[] for _ in rows]
    last = {i: row.output for i, row in enumerate(rows) if row.output is not None and wants_more[i](())}
    going, outputs = list(last), torch.stack(list(last.values())) if last else torch.empty(0)
    while going:
        picks = [Pick(rows[i].sampling, len(rows[i].tokens) + len(tokens[i])) for i in going]
        kept = []
        for place, guess in enumerate(zip(*head.ops.sample(head.logits(outputs), picks, head.listed), strict=True)):
            i = going[place]
            forced = rows[i].constraints.forced[len(tokens[i]) :]
            token, confidence = (forced[0], 1.0) if forced else guess
            if token != NO_TOKEN:
                tokens[i].append(token)
                confidences[i].append(confidence)
                kept += [place] if wants_more[i](confidences[i]) else []
        if going := [going[place] for place in kept]:
            hidden = outputs if len(kept) == len(outputs) else head.ops.take(outputs, kept)
            outputs = head.extend([rows[i].extension(tokens[i][-1:]) for i in going], hidden)
    for row in rows:
        row.cache.truncate(len(row.tokens) - 1)
    return list(map(Draft, tokens, confidences))
