"""The target's answers, with its last hidden state at every position."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import NO_TOKEN, Pick
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.models.model import Extension, Model
from draftwire.sampling import Sampling
from draftwire_drafter.training.work_folder import WorkFolder

BATCH_ROWS = 32
_PREFILL_TOKENS = 512


class Question(NamedTuple):
    prompt: list[int]
    sampling: Sampling


class Answer(NamedTuple):
    tokens: Tensor  # the prompt's, then the answer's
    states: Tensor  # [tokens - 1, hidden], bf16
    prompt_length: int


class Teacher(NamedTuple):
    model: Model
    last_layer: int
    ends: Collection[int]
    max_tokens: int

    def answer(self, questions: Sequence[Question]) -> dict[str, Tensor]:
        model, rows = self.model, [list(question.prompt) for question in questions]
        caches = [model.new_cache() for _ in rows]
        for cache, tokens in zip(caches, rows, strict=True):
            cache.states = TapLog([self.last_layer], dtype=torch.bfloat16)
            while chunk := tokens[cache.length : -1][:_PREFILL_TOKENS]:
                model.extend([Extension(cache, chunk, 0)])
        limits = [min(len(tokens) + self.max_tokens, model.max_context) for tokens in rows]
        going = list(range(len(rows)))
        while going:
            logits = model.extend([Extension(caches[i], rows[i][-1:], 1) for i in going])
            picked, _ = model.ops.sample(logits, [Pick(questions[i].sampling, len(rows[i])) for i in going])
            require(NO_TOKEN not in picked, "the target's logits are not finite", Code.INTERNAL)
            for i, token in zip(going, picked, strict=True):
                rows[i].append(token)
            going = [i for i in going if rows[i][-1] not in self.ends and len(rows[i]) < limits[i]]
        stored = {f"tokens.{i}": torch.tensor(tokens) for i, tokens in enumerate(rows)}
        return stored | {f"states.{i}": each.states.read(0, each.length)[:, 0].cpu() for i, each in enumerate(caches)}


def answers(teacher: Teacher, questions: Sequence[Question], work: WorkFolder) -> Iterator[Answer]:
    """Each batch is saved as it ends, and is read back instead of computed if it is there."""
    for first in range(0, len(questions), BATCH_ROWS):
        batch, name = questions[first : first + BATCH_ROWS], f"answers-{first}"
        if (stored := work.load(name)) is None:
            work.save(name, stored := teacher.answer(batch))
        for i, question in enumerate(batch):
            yield Answer(stored[f"tokens.{i}"], stored[f"states.{i}"], len(question.prompt))
