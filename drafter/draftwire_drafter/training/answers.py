"""Generates training data: the target's answers, with its last hidden state at every position."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import NO_TOKEN, SampleRequest
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.models.model import Model, RowInput
from draftwire.sampling import Sampling
from draftwire_drafter.training.work_folder import WorkFolder

BATCH_ROWS = 32
_PREFILL_TOKENS = 512


class TrainingPrompt(NamedTuple):
    tokens: list[int]
    sampling: Sampling


class TrainingExample(NamedTuple):
    tokens: Tensor  # the prompt's, then the answer's
    states: Tensor  # [tokens - 1, hidden], bf16
    prompt_length: int


class Teacher(NamedTuple):
    model: Model
    last_layer: int
    end_tokens: Collection[int]
    max_tokens: int

    def answer(self, prompts: Sequence[TrainingPrompt]) -> dict[str, Tensor]:
        model = self.model
        rows = [list(prompt.tokens) for prompt in prompts]
        caches = [model.new_cache() for _ in rows]
        for cache, tokens in zip(caches, rows, strict=True):
            cache.states = TapLog([self.last_layer], dtype=torch.bfloat16)
            while chunk := tokens[cache.length : -1][:_PREFILL_TOKENS]:
                model.extend([RowInput(cache, chunk, 0)])
        limits = [min(len(tokens) + self.max_tokens, model.max_context) for tokens in rows]
        active = list(range(len(rows)))
        while active:
            logits = model.extend([RowInput(caches[i], rows[i][-1:], 1) for i in active])
            picked, _ = model.ops.sample(logits, [SampleRequest(prompts[i].sampling, len(rows[i])) for i in active])
            require(NO_TOKEN not in picked, "the target's logits are not finite", Code.INTERNAL)
            for i, token in zip(active, picked, strict=True):
                rows[i].append(token)
            active = [i for i in active if rows[i][-1] not in self.end_tokens and len(rows[i]) < limits[i]]
        stored = {f"tokens.{i}": torch.tensor(tokens) for i, tokens in enumerate(rows)}
        return stored | {f"states.{i}": each.states.read(0, each.length)[:, 0].cpu() for i, each in enumerate(caches)}


def generate_examples(
    teacher: Teacher, prompts: Sequence[TrainingPrompt], work: WorkFolder
) -> Iterator[TrainingExample]:
    """Yield the target's answer to each prompt. Batches are saved, so that a resumed run reads them back."""
    for first in range(0, len(prompts), BATCH_ROWS):
        batch, name = prompts[first : first + BATCH_ROWS], f"answers-{first}"
        if (stored := work.load(name)) is None:
            work.save(name, stored := teacher.answer(batch))
        for i, prompt in enumerate(batch):
            yield TrainingExample(stored[f"tokens.{i}"], stored[f"states.{i}"], len(prompt.tokens))
