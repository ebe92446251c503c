"""Drafting with a head, for many rows in each pass. The drafter and `MtpSpeculative` both do it through this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from draftwire.provider import Constraints, Draft, Sampling
from draftwire.runtime.backends.ops import NO_TOKEN, PendingSamples, SampleRequest
from draftwire.runtime.cache.native import REWRITTEN
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.heads.head import Head
from draftwire.runtime.models.model import RowInput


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

    def extension(self, tokens: Sequence[int]) -> RowInput:
        """A window is kept for as far back as a next turn may rewrite the row."""
        return RowInput(self.cache, tokens, 1, min_rollback_length=max(0, len(self.tokens) - 1 - REWRITTEN))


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

    Where tokens can stay on the device, all passes are queued as if every guess were sure, and then read.
    The guesses leave no trace: they rest on states that the target will replace.
    """
    head.ops.activate()
    catch_up(head, rows)
    guesses: list[dict[int, tuple[int, float]]] = []  # for each pass, by row
    pending: list[tuple[PendingSamples, list[int]]] = []
    confidences: list[list[float]] = [[] for _ in rows]
    last = {i: row.output for i, row in enumerate(rows) if row.output is not None and wants_more[i](())}
    going, outputs = list(last), torch.stack(list(last.values())) if last else torch.empty(0)

    def unless_forced(at: int, going: list[int], *found: Sequence[Any]) -> dict[int, tuple[int, float]]:
        return {
            i: (forced[at], 1.0) if at < len(forced := rows[i].constraints.forced) else (token, confidence)
            for i, token, confidence in zip(going, *found, strict=True)
        }

    while going:
        picks = [SampleRequest(rows[i].sampling, len(rows[i].tokens) + len(guesses)) for i in going]
        pending.append((picked := head.ops.start_sampling(head.logits(outputs), picks, head.draft_vocab), going))
        found = (picked.cells, [1.0] * len(going)) if head.ops.keeps_tokens_on_device else picked.read()
        guesses.append(new := unless_forced(len(guesses), going, *found))
        for i in going:
            confidences[i].append(new[i][1])
        kept = [place for place, i in enumerate(going) if new[i][0] != NO_TOKEN and wants_more[i](confidences[i])]
        if going := [going[place] for place in kept]:
            hidden = outputs if len(kept) == len(outputs) else head.ops.select_rows(outputs, kept)
            outputs = head.extend([rows[i].extension([new[i][0]]) for i in going], hidden)
    for at in reversed(
        range(len(pending) if head.ops.keeps_tokens_on_device else 0)
    ):  # the wait for the last is the only one
        guesses[at] = unless_forced(at, pending[at][1], *pending[at][0].read())
    for row in rows:
        row.cache.truncate(len(row.tokens) - 1)
    return [_wanted([each[i] for each in guesses if i in each], wants_more[i]) for i in range(len(rows))]


def _wanted(guesses: Sequence[tuple[int, float]], wants_more: Callable[[Sequence[float]], bool]) -> Draft:
    tokens: list[int] = []
    confidences: list[float] = []
    for token, confidence in guesses:
        if token == NO_TOKEN or not wants_more(confidences):
            break
        tokens.append(token)
        confidences.append(confidence)
    return Draft(tokens, confidences)
