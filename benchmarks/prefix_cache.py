"""Times the prefix cache: a long prompt turn after turn and after a restart, and look-ups among many prompts."""

import argparse
import difflib
import inspect
import random
import statistics
import tempfile
import time
from types import ModuleType
from typing import Any

import typer

from draftwire import Client
from draftwire.provider import Checkpoint
from draftwire.runtime.prefix.memory_tier import MemoryTier
from draftwire.sources.files import ModelFiles
from draftwire_cli.pair import Processes
from harness import Run, Service, over_grpc, rate, start

app = typer.Typer(add_completion=False)

Chat = list[dict[str, str]]
OPTIONS: dict[str, Any] = {"cache_salt": "", "ignore_eos": True, "chat_template_kwargs": {"enable_thinking": False}}


def source_text(model: str, module: ModuleType, start: int, count: int) -> str:
    """Return so many tokens of a module of Python's own library."""
    tokenizer = ModelFiles.open(model).tokenizer
    return str(tokenizer.decode(tokenizer.encode(inspect.getsource(module)).ids[start : start + count]))


def timed_turn(name: str, verifier: Service, client: Client, chat: Chat) -> Run:
    """Print the time to the first token beside the time of the target's passes over the new tokens."""
    before = verifier.metric("draftwire_verify_compute_seconds_sum")
    run = over_grpc(client, chat, 1, **OPTIONS)
    passes = verifier.metric("draftwire_verify_compute_seconds_sum") - before
    seconds = run.first_token_seconds
    print(f"{name}: first token in {seconds:.2f} s, {seconds / passes:.3f} times its passes", flush=True)
    return run


@app.command()
def turns(model: str, tokens: int = 15_000, side_tokens: int = 7_000, new_tokens: int = 150, repeats: int = 5) -> None:
    """Run a chat with a long system prompt on default budgets."""
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        drafter = start(processes, "drafter", target=model, checkpoint_dir=folder)
        verifier = start(processes, "verifier", model=model, drafter=drafter.address, checkpoint_dir=folder)
        with Client(verifier.address) as client:
            questions = [source_text(model, random, at * new_tokens, new_tokens) for at in range(repeats + 2)]
            system = {"role": "system", "content": source_text(model, argparse, 0, tokens)}
            first = [system, {"role": "user", "content": "What does this module do?"}]
            cold = timed_turn("cold", verifier, client, first)
            chat = add_turn(client, first, questions.pop())
            timed_turn("second turn", verifier, client, chat)
            chat = add_turn(client, chat, questions.pop())
            side = [{"role": "user", "content": source_text(model, difflib, 0, side_tokens)}]
            over_grpc(client, side, 1, **OPTIONS)
            timed_turn("third turn, after a side request", verifier, client, chat)
        verifier.process.kill()
        verifier = start(processes, "verifier", model=model, drafter=drafter.address, checkpoint_dir=folder)
        with Client(verifier.address) as client:
            warm = timed_turn("after kill -9", verifier, client, first)
            print(f"that is {cold.first_token_seconds / warm.first_token_seconds:.0f} times sooner than cold")
            writing, idle = [], []
            for question in questions:  # a turn's new tokens are written while it decodes, and a repeat has none
                chat = [system, {"role": "user", "content": question}]
                writing.append(over_grpc(client, chat, 40, max_draft_tokens=0, **OPTIONS))
                idle.append(over_grpc(client, chat, 40, max_draft_tokens=0, **OPTIONS))
            print(f"decoding while writing: {rate(writing):.2f} tokens/s, {rate(writing) / rate(idle):.3f} of without")


def add_turn(client: Client, chat: Chat, question: str) -> Chat:
    answer = over_grpc(client, chat, 24, **OPTIONS)
    return [*chat, {"role": "assistant", "content": answer.text}, {"role": "user", "content": question}]


@app.command()
def lookups(shared_tokens: int = 200, own_tokens: int = 200) -> None:
    """Time a look-up among prompts that share a start."""
    rng, tiers = random.Random(0), {}
    system = rng.choices(range(50_000), k=shared_tokens)
    for count in (1_000, 10_000):
        tier = MemoryTier(1 << 40)
        prompts = [(*system, *rng.choices(range(50_000), k=own_tokens)) for _ in range(count)]
        for prompt in prompts:
            tier.put("", Checkpoint(prompt))
        tiers[count] = tier, prompts
    seconds: dict[int, list[float]] = {count: [] for count in tiers}
    for _ in range(5_000):
        for count, (tier, prompts) in tiers.items():
            query = [*rng.choice(prompts), 1]
            started = time.perf_counter()
            tier.get("", query)
            seconds[count].append(time.perf_counter() - started)
    for count, each in seconds.items():
        print(f"among {count:,} prompts: {1e6 * statistics.mean(each):.1f} microseconds")


if __name__ == "__main__":
    app()
