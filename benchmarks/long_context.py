"""Decoding with drafts against plain decoding, with a long file in the prompt: questions, and an agent's edits."""

import argparse
import functools
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from draftwire import Client, Completion
from draftwire_cli.pair import Processes
from harness import alternate, over_http, report, start
from prefix_cache import source_text
from tool_calls import TEXT, tool

Chat = list[dict[str, Any]]

QUESTIONS = (
    "Explain in plain words what this code is for.",
    "Which parts of it would be hardest to test, and why?",
    "Write a short example that uses it.",
    "How does it decide where to wrap a long usage line?",
)
EDITS = (
    ("_copy_items", "rename the parameter items to values"),
    ("_get_action_name", "rename the parameter argument to action"),
    ("HelpFormatter._fill_text", "add a one-line docstring"),
)
TOOLS = [
    tool("read_function", "Return the source of one function of a file.", 2, path=TEXT, name=TEXT),
    tool("edit_file", "Replace old_text with new_text in a file.", 3, path=TEXT, old_text=TEXT, new_text=TEXT),
]
NO_THINKING: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}


def speed(answers: list[Completion]) -> float:
    return sum(len(each.token_ids) - 1 for each in answers) / sum(each.timings.decode_seconds for each in answers)


def both_ways(client: Client, chat: Chat, **options: Any) -> tuple[Completion, Completion]:
    """Answer with drafts, and then plainly. In the other order, the drafter would have had time to read the prompt."""
    drafted, plain = (client.generate(chat, max_draft_tokens=most, **NO_THINKING, **options) for most in (None, 0))
    assert drafted.token_ids == plain.token_ids
    return drafted, plain


def agent_turns(client: Client, system: dict[str, str]) -> Iterator[tuple[Completion, Completion]]:
    """Replay a conversation in which each request is read and then edited. The model writes the calls."""
    chat: Chat = [system]
    for name, change in EDITS:
        chat.append(
            {"role": "user", "content": f"In argparse.py, read {name} and {change}. Replace the whole function."}
        )
        source = inspect.getsource(functools.reduce(getattr, name.split("."), argparse))
        for tool_name, result in (("read_function", source), ("edit_file", "The file was changed.")):
            choice = {"type": "function", "function": {"name": tool_name}}
            pair = both_ways(client, chat, tools=TOOLS, tool_choice=choice, max_tokens=200, reasoning_effort="none")
            yield pair
            chat.append(pair[0].message)
            chat += ({"role": "tool", "tool_call_id": call.id, "content": result} for call in pair[0].tool_calls)


def summarise(name: str, pairs: list[tuple[Completion, Completion]]) -> None:
    drafted, plain = (list(side) for side in zip(*pairs, strict=True))
    each = " ".join(f"{speed([one]) / speed([other]):.2f}" for one, other in pairs)
    rates = f"{speed(drafted):.2f} against {speed(plain):.2f} tokens/s, {speed(drafted) / speed(plain):.2f}x"
    rates += (
        f", {sum(len(one.token_ids) for one in drafted)} tokens, {sum(len(one.tool_calls) for one in drafted)} calls"
    )
    print(f"{name} at {drafted[0].usage.prompt_tokens:,} tokens: {rates}; each answer: {each}")
    rounds = sum(len(one.token_ids) - 1 - one.speculation.accepted for one in drafted)  # the plain ones too
    parts = {
        part: sum(getattr(one.timings, f"{part}_seconds") for one in drafted) for part in ("draft", "handoff", "verify")
    }
    profile = {part: round(1e3 * seconds / rounds, 1) for part, seconds in parts.items()}
    counts = {count: sum(getattr(one.speculation, count) for one in drafted) for count in ("drafted", "accepted")}
    print(f"  {rounds} rounds, {json.dumps(counts)}, ms for each: {json.dumps(profile)}", flush=True)


def main(
    model: str,
    tokens: Annotated[list[int], typer.Option(help="The length of the file. May be repeated.")],
    peer: Annotated[list[str] | None, typer.Option(help="The URL of a server to compare at the last length.")] = None,
    agent: bool = True,
    kv_dtype: str = "auto",
    checkpoint_dir: Annotated[Path | None, typer.Option(help="Spares a second run the prefill.")] = None,
    max_tokens: int = 48,
) -> None:
    with Processes() as processes:
        drafter = start(processes, "drafter", target=model)
        flags: dict[str, Any] = {"kv_dtype": kv_dtype, "checkpoint_dir": checkpoint_dir}
        verifier = start(processes, "verifier", model=model, drafter=drafter.address, **flags)
        with Client(verifier.address) as client:
            for count in tokens:
                system = {"role": "system", "content": source_text(model, argparse, 0, count)}
                chats: list[Chat] = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
                if peer and count == tokens[-1]:
                    ask = functools.partial(over_http, max_tokens=max_tokens, **NO_THINKING)
                    contenders = {url: functools.partial(ask, url) for url in (verifier.url, *peer)}
                    report(alternate(chats, contenders), peer[0])
                    continue
                pairs = [both_ways(client, chat, max_tokens=max_tokens) for chat in chats]
                usage, seconds = pairs[0][0].usage, pairs[0][0].timings.first_token_seconds
                print(f"read tokens {usage.cached_tokens:,} to {usage.prompt_tokens:,} in {seconds:.1f} s")
                summarise("questions", pairs)
                if agent:
                    summarise("an agent", list(agent_turns(client, system)))


if __name__ == "__main__":
    typer.run(main)
