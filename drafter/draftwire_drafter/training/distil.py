"""The whole of a training: answer the prompts, fit the head, measure it, write the checkpoint."""

import hashlib
import json
import math
import random
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from rich.progress import Progress

from draftwire.errors import Code, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.models.loading import load_model
from draftwire.sampling import Sampling
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles, digest_files
from draftwire_drafter.training.answers import BATCH_ROWS, Answer, Question, Teacher, answers
from draftwire_drafter.training.export import export
from draftwire_drafter.training.trainer import Trainer
from draftwire_drafter.training.work_folder import WorkFolder

_TEMPERATURE = 0.8
_MOST_HELD_OUT = 64
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class Recipe:
    samples: int
    max_tokens: int
    epochs: int
    learning_rate: float
    seed: int


@dataclass(frozen=True)
class Outcome:
    held_out_acceptance: float
    held_out_prompts: int
    training_tokens: int


def _questions(prompts: Sequence[list[int]], recipe: Recipe) -> tuple[list[Question], list[Question]]:
    """A tenth of the distinct prompts is held out. Those, and each other prompt's first answer, are greedy."""
    distinct = [list(prompt) for prompt in dict.fromkeys(map(tuple, prompts))]
    require(len(distinct) >= 2, "training needs at least two different prompts, since one is held out")
    rng = random.Random(recipe.seed)
    rng.shuffle(distinct)
    held = min(math.ceil(len(distinct) / 10), _MOST_HELD_OUT)
    return [Question(prompt, Sampling()) for prompt in distinct[:held]], [
        Question(prompt, Sampling(_TEMPERATURE if sample else 0.0, seed=rng.getrandbits(64)))
        for sample in range(recipe.samples)
        for prompt in distinct[held:]
    ]


def _usable(given: Sequence[Answer]) -> list[Answer]:
    usable = [each for each in given if len(each.tokens) > each.prompt_length + 1]
    require(usable, "the target's answers end at once, so there is nothing to learn from", Code.FAILED_PRECONDITION)
    return usable


def distil(
    files: ModelFiles,
    prompts: Sequence[list[int]],
    ends: Collection[int],
    recipe: Recipe,
    ops: Ops,
    output: Path,
    progress: Progress,
) -> Outcome:
    files.pretrained_folder()  # these two refuse now what could not be exported or run after the work
    DecoderConfig.parse(files.config).head_layer()
    held, trained = _questions(prompts, recipe)
    asked = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
    model = files.config_digest + digest_files(files.weight_files())
    work = WorkFolder(output, {"model": model, "prompts": asked, **asdict(recipe)})
    if work.resumed:
        progress.console.print("resuming an unfinished training")

    teacher = Teacher(load_model(files, ops), files.as_target().num_layers, ends, recipe.max_tokens)
    questions, given = [*held, *trained], []
    for answer in progress.track(answers(teacher, questions, work), len(questions), description="Answering"):
        given.append(answer)
        if progress.disable and len(given) % (8 * BATCH_ROWS) == 0:  # a log has no bar
            progress.console.print(f"{len(given)} of {len(questions)} answers")
    del teacher
    tests, data = _usable(given[: len(held)]), _usable(given[len(held) :])
    tokens = sum(len(each.tokens) - each.prompt_length for each in data)
    progress.console.print(f"{len(data)} answers with {tokens} tokens to learn from; {len(tests)} held out")

    torch.set_num_threads(ops.threads)
    trainer = Trainer(files, data, recipe.epochs, recipe.learning_rate, recipe.seed, ops.device)
    if saved := work.load("trainer"):
        trainer.restore(saved)
    task, saved_at = progress.add_task("Training", total=trainer.steps, completed=trainer.step), time.monotonic()
    for loss in trainer.train():
        require(math.isfinite(loss), "the loss is no longer finite; use a lower --learning-rate", Code.INTERNAL)
        progress.advance(task)
        epoch, within = divmod(trainer.step, trainer.epoch_steps)
        if not within or time.monotonic() > saved_at + _SAVE_SECONDS:
            work.save("trainer", trainer.state())
            saved_at = time.monotonic()
        if not within:
            progress.console.print(f"epoch {epoch} of {recipe.epochs}: {trainer.acceptance(tests):.1%} held out")

    export(files, trainer.tensors(), output)
    work.remove()
    return Outcome(trainer.acceptance(tests), len(tests), tokens)
