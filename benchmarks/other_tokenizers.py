"""Drafting through text: what it keeps of a drafter's acceptance, and what the translation costs.

Depth is fixed and every draft is waited for, so the counts are the same on any machine.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer
from safetensors.torch import load_file, save_file

from draftwire import Client
from draftwire.generation import Speculation
from draftwire.sources.files import ModelFiles
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.pair import Processes
from draftwire_drafter.providers.translation import Translator
from harness import start

GPT2 = "openai-community/gpt2"
DEPTH = 4
QUESTIONS = [
    "How does a bicycle's gear ratio change the effort of climbing a hill?",
    "Write a shell script that renames every .jpeg file in a folder to .jpg.",
    "List five things to pack for a week of walking in Scotland, with a reason for each.",
    "Summarise the plot of Hamlet for a ten-year-old.",
]
TEXTS = {
    "prose": [
        "The committee met on Tuesday to discuss the future of the harbour, and",
        "Photosynthesis is the process by which",
        "In 1969, 24 engineers spent 365 days on a project that",
    ],
    "code": ["def read_lines(path):\n    with open(path) as file:\n", "for (int i = 0; i < count; i++) {\n"],
    "CJK": ["東京は日本の首都です。東京には多くの", "北京是中国的首都。北京有很多"],
    "emoji": ["Party time 🎉🎉 Good morning ☀️ Party time 🎉🎉 Good morning", "I love cats 😻 and dogs 🐶 and"],
    "special tokens": [
        "It was late.<|endoftext|>The next morning, the",
        "<|im_start|>user\nName a fruit.<|im_end|>\n<|im_start|>assistant\n",
    ],
}

app = typer.Typer(help=__doc__, add_completion=False)


def write_shuffled(model: str, folder: Path) -> str:
    """The same model with every token under another id."""
    files = ModelFiles.open(model)
    ids = random.Random(0).sample(range(files.vocab_size), files.vocab_size)
    tensors = {name: value for file in files.weight_files() for name, value in load_file(file).items()}
    for name in {"model.embed_tokens.weight", "lm_head.weight"} & tensors.keys():
        tensors[name][ids] = tensors[name][: len(ids)].clone()
    save_file(tensors, folder / "model.safetensors")
    stored = json.loads(files.tokenizer.to_str())
    stored["model"]["vocab"] = {token: ids[index] for token, index in stored["model"]["vocab"].items()}
    stored["added_tokens"] = [token | {"id": ids[token["id"]]} for token in stored["added_tokens"]]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    shutil.copy(files.pretrained_folder() / "config.json", folder)
    return str(folder)


@contextmanager
def pair(target: str, draft_model: str) -> Iterator[Client]:
    """The drafter learns the target's tokenizer in the handshake."""
    with Processes() as processes:
        drafter = start(processes, "drafter", model=draft_model)
        flags: dict[str, Any] = {"fixed_depth": True, "max_draft_tokens": DEPTH, "draft_timeout": "inf"}
        with Client(start(processes, "verifier", model=target, drafter=drafter.address, **flags).address) as client:
            yield client


@app.command()
def shuffled(target: str = TARGET, draft_model: str = DRAFTER, max_tokens: int = 64) -> None:
    """A draft model with its ids shuffled, against itself as it is."""
    lengths: dict[float, list[float]] = {0.0: [], 0.8: []}
    answers = []
    with tempfile.TemporaryDirectory() as folder:
        for model in (draft_model, write_shuffled(draft_model, Path(folder))):
            with pair(target, model) as client:
                for temperature, found in lengths.items():
                    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
                    run = [client.generate(c, max_tokens=max_tokens, temperature=temperature, seed=1) for c in chats]
                    found.append(Speculation.total([each.speculation for each in run]).accepted_length)
                    answers.append([each.token_ids for each in run])
    for temperature, (usual, through_text) in lengths.items():
        print(f"at {temperature}: accepted length {through_text:.2f} against {usual:.2f}, {through_text / usual:.3f}x")
    if answers[:2] != answers[2:]:
        sys.exit("an answer changed")


def count(client: Client, texts: Mapping[str, Sequence[str]], max_tokens: int) -> None:
    for kind, prompts in texts.items():
        cells = []
        for temperature in (0.0, 0.8):
            counts = []
            for prompt in prompts:
                drafted, plain = (
                    client.generate(prompt, max_tokens=max_tokens, temperature=temperature, seed=1, max_draft_tokens=n)
                    for n in (DEPTH, 0)
                )
                if drafted.token_ids != plain.token_ids:
                    sys.exit(f"the answer to {prompt!r} changed")
                counts.append(drafted.speculation)
            total = Speculation.total(counts)
            cells.append(
                f"at {temperature}: {total.accepted:3} of {total.drafted:3}, length {total.accepted_length:.2f}"
            )
        print(f"  {kind:15}", *cells, sep="   ", flush=True)


@app.command()
def foreign(first: str = GPT2, second: str = DRAFTER, max_tokens: int = 32) -> None:
    """Two models with unrelated tokenizers, each drafted by the other. Every answer must equal the plain one."""
    for target, draft_model in ((first, second), (second, first)):
        print(f"{target} drafted by {draft_model}")
        with pair(target, draft_model) as client:
            count(client, TEXTS, max_tokens)


@app.command()
def cost(target: str = GPT2, draft_model: str = DRAFTER, context: int = 4000) -> None:
    """All the translation of one round: following three tokens, then five guesses made into the target's tokens."""
    own, theirs = (ModelFiles.open(each).tokenizer for each in (draft_model, target))
    translator = Translator(own, theirs)
    text = " ".join([*QUESTIONS, *(prompt for prompts in TEXTS.values() for prompt in prompts)])
    tokens = theirs.encode(text, add_special_tokens=False).ids
    tokens = (tokens * (2 + (context + 1000) // len(tokens)))[: context + 1000]
    row, seconds = [*translator.start, *translator.to_model_tokens(tokens[:context])], []
    for at in range(context, len(tokens) - 10, 3):
        guesses = translator.to_model_tokens(tokens[at + 3 : at + 10])[: DEPTH + 1]
        started = time.perf_counter()
        kept, new = translator.append_target_tokens(row, tokens[at : at + 3])
        row[kept:] = new
        for length in range(1, len(guesses) + 1):
            translator.draft(guesses[:length], [0.5] * length)
        seconds.append(time.perf_counter() - started)
    print(
        f"a round at {context} tokens: median {1e3 * statistics.median(seconds):.3f} ms, most {1e3 * max(seconds):.3f}"
    )


if __name__ == "__main__":
    app()
