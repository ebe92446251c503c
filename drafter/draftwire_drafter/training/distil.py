"""Runs `train-head`: answers the prompts, trains the head, measures it and writes the checkpoint."""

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
from draftwire_drafter.training.answers import (
    BATCH_ROWS,
    Teacher,
    TrainingExample,
    TrainingPrompt,
    generate_examples,
)
from draftwire_drafter.training.export import export
from draftwire_drafter.training.trainer import Trainer
from draftwire_drafter.training.work_folder import WorkFolder

_TEMPERATURE = 0.8
_MAX_HELD_OUT = 64
_SAVE_SECONDS = 30


@dataclass(frozen=True)
class TrainingOptions:
    samples: int
    max_tokens: int
    epochs: int
    learning_rate: float
    seed: int


@dataclass(frozen=True)
class TrainingResult:
    held_out_acceptance: float
    held_out_prompts: int
    training_tokens: int


def _split_prompts(
    prompts: Sequence[list[int]], options: TrainingOptions
) -> tuple[list[TrainingPrompt], list[TrainingPrompt]]:
    """Hold out a tenth of the distinct prompts. Those, and each other prompt's first answer, are decoded greedily."""
    distinct = [list(prompt) for prompt in dict.fromkeys(map(tuple, prompts))]
    require(len(distinct) >= 2, "training needs at least two different prompts, since one is held out")
    rng = random.Random(options.seed)
    rng.shuffle(distinct)
    held_out = min(math.ceil(len(distinct) / 10), _MAX_HELD_OUT)
    return [TrainingPrompt(prompt, Sampling()) for prompt in distinct[:held_out]], [
        TrainingPrompt(prompt, Sampling(_TEMPERATURE if sample else 0.0, seed=rng.getrandbits(64)))
        for sample in range(options.samples)
        for prompt in distinct[held_out:]
    ]


def _with_answers(examples: Sequence[TrainingExample]) -> list[TrainingExample]:
    usable = [each for each in examples if len(each.tokens) > each.prompt_length + 1]
    require(usable, "the target's answers end at once, so there is nothing to learn from", Code.FAILED_PRECONDITION)
    return usable


def distil(
    files: ModelFiles,
    prompts: Sequence[list[int]],
    ends: Collection[int],
    options: TrainingOptions,
    ops: Ops,
    output: Path,
    progress: Progress,
) -> TrainingResult:
    files.pretrained_folder()  # these two calls refuse early what could not be exported or served
    DecoderConfig.parse(files.config).head_layer()
    held_out, training = _split_prompts(prompts, options)
    prompts_digest = hashlib.sha256(json.dumps(prompts).encode()).hexdigest()
    model = files.config_digest + digest_files(files.weight_files())
    work = WorkFolder(output, {"model": model, "prompts": prompts_digest, **asdict(options)})
    if work.resumed:
        progress.console.print("resuming an unfinished training")

    teacher = Teacher(load_model(files, ops), files.as_target().num_layers, ends, options.max_tokens)
    all_prompts, examples = [*held_out, *training], []
    for answer in progress.track(
        generate_examples(teacher, all_prompts, work), len(all_prompts), description="Answering"
    ):
        examples.append(answer)
        if progress.disable and len(examples) % (8 * BATCH_ROWS) == 0:  # a log has no bar
            progress.console.print(f"{len(examples)} of {len(all_prompts)} answers")
    del teacher
    validation, data = _with_answers(examples[: len(held_out)]), _with_answers(examples[len(held_out) :])
    tokens = sum(len(each.tokens) - each.prompt_length for each in data)
    progress.console.print(f"{len(data)} answers with {tokens} tokens to learn from; {len(validation)} held out")

    torch.set_num_threads(ops.threads)
    trainer = Trainer(files, data, options.epochs, options.learning_rate, options.seed, ops.device)
    if saved := work.load("trainer"):
        trainer.restore(saved)
    task, saved_at = progress.add_task("Training", total=trainer.steps, completed=trainer.step), time.monotonic()
    for loss in trainer.train():
        require(math.isfinite(loss), "the loss is no longer finite; use a lower --learning-rate", Code.INTERNAL)
        progress.advance(task)
        epoch, step_in_epoch = divmod(trainer.step, trainer.epoch_steps)
        if not step_in_epoch or time.monotonic() > saved_at + _SAVE_SECONDS:
            work.save("trainer", trainer.state())
            saved_at = time.monotonic()
        if not step_in_epoch:
            progress.console.print(f"epoch {epoch} of {options.epochs}: {trainer.acceptance(validation):.1%} held out")

    export(files, trainer.tensors(), output)
    work.remove()
    return TrainingResult(trainer.acceptance(validation), len(validation), tokens)
