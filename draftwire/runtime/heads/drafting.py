"""Drafts with a prediction head, for many rows in each pass. The drafter and `MtpSpeculative` both use this."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from draftwire.provider import Draft, DraftLimit
from draftwire.runtime.cache.native import PROMPT_END_ROLLBACK
from draftwire.runtime.heads.head import Head
from draftwire.runtime.models.draft_loop import DraftRow, Guess, run_draft_loop
from draftwire.runtime.models.model import RowInput


@dataclass(eq=False)
class HeadRow(DraftRow):
    """A head's row. Every token but the first comes with the target's hidden state at the position before it."""

    output: Tensor | None = None  # the head's, for the last committed token
    states: list[Tensor] = field(default_factory=list)  # the target's, for the tokens that the cache lacks

    def input(self, tokens: Sequence[int]) -> RowInput:
        """Return the input for these tokens. The cache stays able to roll back as far as a next turn may need."""
        return RowInput(self.cache, tokens, 1, min_rollback_length=max(0, len(self.tokens) - 1 - PROMPT_END_ROLLBACK))


def prefill(head: Head, rows: Sequence[HeadRow]) -> None:
    """Run the rows' new committed tokens and their hidden states, in one pass."""
    if behind := [row for row in rows if row.states]:
        head.ops.activate()
        states = torch.cat([states for row in behind for states in row.states]).float()
        hidden = head.fuse(states if states.device == head.ops.device else head.ops.upload(states))
        outputs = head.extend([row.input(row.tokens[row.cache.length + 1 :]) for row in behind], hidden)
        for row, output in zip(behind, outputs, strict=True):
            row.output, row.states = output.clone(), []


def draft(head: Head, rows: Sequence[HeadRow], limits: Sequence[DraftLimit]) -> list[Draft]:
    """Draft for each row. The guesses are then dropped from its cache, since the target's states will replace them."""
    head.ops.activate()
    prefill(head, rows)
    outputs = {row: row.output for row in rows if row.output is not None}

    def next_logits(active: list[HeadRow]) -> Tensor:
        while behind := [row for row in active if row.cache.length + 1 < row.position]:  # repeats for forced tokens
            inputs = [row.input([row.guesses[row.cache.length + 1 - len(row.tokens)].token]) for row in behind]
            outputs.update(zip(behind, head.extend(inputs, torch.stack([outputs[row] for row in behind])), strict=True))
        return head.logits(torch.stack([outputs[row] for row in active]))

    requests = [(row, limit) for row, limit in zip(rows, limits, strict=True) if row in outputs]
    for row, limit in requests:
        row.logit_ids = head.draft_vocab
        row.guesses = [Guess(token, 1.0) for token in row.constraints.forced[: limit.depth]]
    run_draft_loop(head.ops, requests, next_logits, head.ops.keeps_tokens_on_device)
    drafts = [row.as_draft(len(row.guesses)) for row in rows]
    for row in rows:
        row.guesses = []
        row.cache.truncate(len(row.tokens) - 1)
    return drafts
