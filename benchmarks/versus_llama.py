"""Draftwire and llama.cpp on the same weights, in alternation, through their HTTP fronts."""

import functools
import json
import secrets
import shlex
import statistics
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Annotated

import typer

from draftwire.compute import usable_cores
from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, read_prompts
from draftwire_cli.pair import Processes, free_address
from harness import DIRECT, alternate, over_http, rate, report, start, wait_until

SPECULATIVE = ["--spec-draft-n-max 3 --spec-draft-p-min 0.3", "--spec-draft-n-max 5 --spec-draft-p-min 0.4"]
PREFILL_TOKENS = 512


def prefill_rate(url: str, **fields: object) -> float:
    prompt = [1000 + secrets.randbelow(30000) for _ in range(PREFILL_TOKENS)]  # nothing that a cache has seen
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0, **fields}).encode()
    started = time.perf_counter()
    DIRECT.open(urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})).read()
    return PREFILL_TOKENS / (time.perf_counter() - started)


def main(
    llama_server: Annotated[Path, typer.Argument(help="A llama-server built for this CPU.")],
    target_gguf: Annotated[Path, typer.Argument(help="The default target in bf16.")],
    draft_gguf: Annotated[Path, typer.Argument(help="The default drafter in Q8_0.")],
    prompts: Path = DEFAULT_PROMPTS,
    max_tokens: int = 64,
    speculative: Annotated[
        list[str] | None, typer.Option(help="Flags of a llama.cpp setting. May be repeated.")
    ] = None,
) -> None:
    with Processes() as processes:

        def llama(*flags: object) -> str:
            host, port = free_address().split(":")
            command = [
                llama_server,
                "-m",
                target_gguf,
                "-t",
                usable_cores(),
                "-c",
                4096,
                "--host",
                host,
                "--port",
                port,
            ]
            quiet = subprocess.DEVNULL
            processes.children.append(subprocess.Popen([*map(str, [*command, *flags])], stdout=quiet, stderr=quiet))
            wait_until(lambda: DIRECT.open(f"http://{host}:{port}/health"))
            return f"http://{host}:{port}"

        ours, theirs = start(processes, "verifier", drafter=start(processes, "drafter").address).url, llama()
        ask = functools.partial(over_http, max_tokens=max_tokens)
        contenders = {
            "draftwire plain": functools.partial(ask, ours, max_draft_tokens=0),
            "draftwire": functools.partial(ask, ours),
            "draftwire at temperature 0.8": functools.partial(ask, ours, temperature=0.8),
            "llama.cpp plain": functools.partial(ask, theirs),
        }
        settings = [f"llama.cpp {flags}" for flags in speculative or SPECULATIVE]
        for name in settings:
            url = llama("-md", draft_gguf, "--spec-type", "draft-simple", *shlex.split(name)[1:])
            contenders[name] = functools.partial(ask, url)
        for contender in contenders.values():
            contender("Say hello.", max_tokens=8)
        runs = alternate(read_prompts(prompts), contenders)
        prefills = [(prefill_rate(ours), prefill_rate(theirs)) for _ in range(3)]

    report(runs, "draftwire plain")
    report({name: runs[name] for name in ("llama.cpp plain", *settings)}, "llama.cpp plain")
    best = max(rate(runs[name]) for name in settings)
    our_prefill, their_prefill = map(statistics.median, zip(*prefills, strict=True))
    print(f"speculative, against llama.cpp's best: {rate(runs['draftwire']) / best:.2f}x")
    print(f"plain, against llama.cpp: {rate(runs['draftwire plain']) / rate(runs['llama.cpp plain']):.2f}x")
    print(
        f"temperature 0.8, against greedy: {rate(runs['draftwire at temperature 0.8']) / rate(runs['draftwire']):.2f}x"
    )
    print(f"prefill: {our_prefill:.1f} against {their_prefill:.1f} tokens/s, {our_prefill / their_prefill:.2f}x")


if __name__ == "__main__":
    typer.run(main)
