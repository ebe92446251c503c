"""Draftwire and llama.cpp, or ik_llama.cpp, on the same GGUF files, in alternation, through their HTTP fronts."""

import functools
import json
import os
import secrets
import shlex
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from draftwire.compute import usable_cores
from draftwire_cli.bench.prompts import Prompt, read_prompts
from draftwire_cli.pair import Processes, reserve_address
from harness import DIRECT, Run, Service, alternate, over_http, rate, report, start, wait_until

SPECULATIVE = [
    "--spec-type draft-simple --spec-draft-n-max 3 --spec-draft-p-min 0.3",
    "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.6",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
]
PROMPTS = Path(__file__).with_name("prompts.txt")  # for reporting only: tune nothing on them
PREFILL_TOKENS = 512
STREAMS = 8
MAX_TOKENS = 48

Ask = Callable[[Prompt], Run]
Server = Annotated[Path, typer.Argument(help="A llama-server built for this CPU.")]
Target = Annotated[Path, typer.Argument(help="The default target as GGUF.")]
Draft = Annotated[Path, typer.Argument(help="The default drafter as GGUF.")]
Flags = Annotated[str, typer.Option(help="For each server of the peer, such as ik_llama.cpp's -rtr.")]

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)


def launch(processes: Processes, *command: object, **variables: str) -> "subprocess.Popen[bytes]":
    quiet = subprocess.DEVNULL
    child = subprocess.Popen([*map(str, command)], stdout=quiet, stderr=quiet, env=os.environ | variables)
    processes.children.append(child)
    return child


def llama(processes: Processes, server: Path, target: Path, *flags: object) -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:  # ik_llama.cpp cannot listen on a reserved port
        host, port = probe.getsockname()
    arguments = "-m", target, "-t", usable_cores(), "-c", 4096, "--host", host, "--port", port, *flags
    child = launch(processes, server, *arguments)
    wait_until(lambda: child.poll() is not None or DIRECT.open(f"http://{host}:{port}/health"))
    if child.returncode is not None:
        sys.exit(f"{server} exited with status {child.returncode}")
    return f"http://{host}:{port}"


def seconds_to_first_token(serve: Callable[[Processes], str]) -> float:
    with Processes() as processes:
        started = time.perf_counter()
        over_http(serve(processes), "Say hello.", max_tokens=1)
        seconds = time.perf_counter() - started
    time.sleep(1)  # for the children of what was killed
    return seconds


def draftwire_serve(processes: Processes, target: Path, draft: Path) -> str:
    address = reserve_address()
    ports = {f"DRAFTWIRE_{name}_METRICS_LISTEN": "off" for name in ("DRAFTER", "VERIFIER")}
    flags = "--model", target, "--draft-model", draft, "--listen", reserve_address(), "--http-listen", address
    launch(
        processes,
        sys.executable,
        "-m",
        "draftwire_cli",
        "serve",
        *flags,
        DRAFTWIRE_DRAFTER_LISTEN=reserve_address(),
        **ports,
    )
    wait_until(lambda: DIRECT.open(f"http://{address}/health"))
    return f"http://{address}"


def prefill_rate(url: str) -> float:
    prompt = [1000 + secrets.randbelow(30000) for _ in range(PREFILL_TOKENS)]  # nothing that a cache has seen
    body = json.dumps({"prompt": prompt, "max_tokens": 1, "temperature": 0}).encode()
    started = time.perf_counter()
    DIRECT.open(urllib.request.Request(f"{url}/v1/completions", body, {"Content-Type": "application/json"})).read()
    return PREFILL_TOKENS / (time.perf_counter() - started)


def together(ask: Ask, prompts: Sequence[Prompt]) -> tuple[float, list[str]]:
    """The tokens a second of all the streams, prefill included, and their texts."""
    started = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        runs = list(pool.map(ask, prompts))
    return sum(run.tokens for run in runs) / (time.perf_counter() - started), [run.text for run in runs]


def gigabytes_over(service: Service, file: Path) -> float:
    """Its peak resident memory, less its file and the KV state that it holds now."""
    held = file.stat().st_size + service.metric("draftwire_prefix_store_bytes")
    return (service.memory("VmHWM") - held) / 1e9


def compare(name: str, pairs: Sequence[Sequence[float]], unit: str) -> None:
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    print(f"{name}: {ours:.2f} against {theirs:.2f} {unit}, {ours / theirs:.2f}x")


@app.command()
def first_token(llama_server: Server, target: Target, draft: Draft, repeats: int = 4) -> None:
    """Time each server from its start to its first token, with the files in the page cache."""
    starts = (
        functools.partial(draftwire_serve, target=target, draft=draft),
        functools.partial(llama, server=llama_server, target=target),
    )
    seconds = [[*map(seconds_to_first_token, starts)] for _ in range(1 + repeats)]  # the first fills the page cache
    compare("start to first token", seconds[1:], "s")


def ours(url: str, **fields: object) -> Ask:
    return lambda prompt: over_http(url, prompt, MAX_TOKENS, cache_salt=secrets.token_hex(8), **fields)


def theirs(url: str) -> Ask:
    return lambda prompt: over_http(url, prompt, MAX_TOKENS, cache_prompt=False)


@app.command()
def decode(
    llama_server: Server,
    target: Target,
    draft: Draft,
    flags: Flags = "",
    speculative: Annotated[
        list[str] | None, typer.Option(help="Flags of a speculative setting of the peer. May be repeated.")
    ] = None,
) -> None:
    """Time decoding and prefill. DRAFTWIRE_CPU_LEVEL forces a level of our kernels; build the peer for the same."""
    with Processes() as processes:
        drafter = start(processes, "drafter", model=draft)
        verifier = start(processes, "verifier", model=target, drafter=drafter.address)
        urls = {"peer plain": llama(processes, llama_server, target, *shlex.split(flags))}
        for each in speculative or SPECULATIVE:
            drafting = () if "ngram" in each else ("-md", draft)
            urls[f"peer {each}"] = llama(processes, llama_server, target, *drafting, *shlex.split(f"{flags} {each}"))
        for url in (verifier.url, *urls.values()):
            over_http(url, "Say hello.", max_tokens=8)
        contenders = {"draftwire plain": ours(verifier.url, max_draft_tokens=0), "draftwire": ours(verifier.url)}
        runs = alternate(read_prompts(PROMPTS), contenders | {name: theirs(url) for name, url in urls.items()})
        report({name: runs[name] for name in contenders}, "draftwire plain")
        report({name: runs[name] for name in urls}, "peer plain")
        best = max(rate(runs[name]) for name in urls)
        compare("speculative, against the best", [(rate(runs["draftwire"]), best)], "tokens/s")
        compare("plain", [(rate(runs["draftwire plain"]), rate(runs["peer plain"]))], "tokens/s")
        over = gigabytes_over(verifier, target), gigabytes_over(drafter, draft)
        print(f"peak memory over the file and the KV cache: verifier {over[0]:.2f} GB, drafter {over[1]:.2f} GB")
        prefills = [(prefill_rate(verifier.url), prefill_rate(urls["peer plain"])) for _ in range(2)]
        compare(f"prefill of {PREFILL_TOKENS} tokens", prefills, "tokens/s")


@app.command()
def streams(llama_server: Server, target: Target, draft: Draft, flags: Flags = "", repeats: int = 2) -> None:
    """Time several streams at once, and check that neither batching nor the threads change our answers."""
    asked = read_prompts(PROMPTS)[:STREAMS]
    with Processes() as processes:
        drafter = start(processes, "drafter", model=draft)
        verifier = start(processes, "verifier", model=target, drafter=drafter.address)
        sides = ours(verifier.url), theirs(llama(processes, llama_server, target, "-np", STREAMS, *shlex.split(flags)))
        batched = [[together(ask, asked) for ask in sides] for _ in range(repeats)]
        compare(f"{STREAMS} streams", [[speed for speed, _ in pair] for pair in batched], "tokens/s")
        one_thread = together(ours(start(processes, "verifier", model=target, threads=1).url), asked)[1]
        alone = [sides[0](prompt).text for prompt in asked]
        print(f"the same alone, batched and on one thread: {alone == batched[0][0][1] == one_thread}")


if __name__ == "__main__":
    app()
