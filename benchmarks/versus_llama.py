"""Draftwire and llama.cpp on the same GGUF files, in alternation, through their HTTP fronts."""

import functools
import json
import os
import secrets
import shlex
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
    "--spec-draft-n-max 3 --spec-draft-p-min 0.3",
    "--spec-draft-n-max 7 --spec-draft-p-min 0.6",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
]
PROMPTS = Path(__file__).with_name("prompts.txt")  # for reporting only: tune nothing on them
PREFILL_TOKENS = 512
STREAMS = 8

Ask = Callable[[Prompt], Run]


def launch(processes: Processes, *command: object, **variables: str) -> "subprocess.Popen[bytes]":
    quiet = subprocess.DEVNULL
    child = subprocess.Popen([*map(str, command)], stdout=quiet, stderr=quiet, env=os.environ | variables)
    processes.children.append(child)
    return child


def llama(processes: Processes, server: Path, target: Path, *flags: object) -> str:
    host, port = reserve_address().split(":")
    launch(processes, server, "-m", target, "-t", usable_cores(), "-c", 4096, "--host", host, "--port", port, *flags)
    wait_until(lambda: DIRECT.open(f"http://{host}:{port}/health"))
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


def main(
    llama_server: Annotated[Path, typer.Argument(help="A llama-server built for this CPU.")],
    target: Annotated[Path, typer.Argument(help="The default target as GGUF.")],
    draft: Annotated[Path, typer.Argument(help="The default drafter as GGUF.")],
    prompts: Path = PROMPTS,
    max_tokens: int = 48,
    repeats: Annotated[int, typer.Option(help="Of the start, of prefill and of the streams.")] = 2,
    speculative: Annotated[
        list[str] | None, typer.Option(help="Flags of a llama.cpp setting. May be repeated.")
    ] = None,
) -> None:
    """DRAFTWIRE_CPU_LEVEL forces a level of our kernels; give it a llama-server built for the same."""
    asked = read_prompts(prompts)
    starts = (
        functools.partial(draftwire_serve, target=target, draft=draft),
        functools.partial(llama, server=llama_server, target=target),
    )
    seconds = [[*map(seconds_to_first_token, starts)] for _ in range(1 + repeats)]  # the first fills the page cache
    compare("start to first token", seconds[1:], "s")

    def ours(url: str, **fields: object) -> Ask:
        return lambda prompt: over_http(url, prompt, max_tokens, cache_salt=secrets.token_hex(8), **fields)

    def theirs(url: str) -> Ask:
        return lambda prompt: over_http(url, prompt, max_tokens, cache_prompt=False)

    with Processes() as processes:
        drafter = start(processes, "drafter", model=draft)
        verifier = start(processes, "verifier", model=target, drafter=drafter.address)
        urls = {"llama.cpp plain": llama(processes, llama_server, target)}
        for flags in speculative or SPECULATIVE:
            drafting = () if "--spec-type" in flags else ("-md", draft, "--spec-type", "draft-simple")
            urls[f"llama.cpp {flags}"] = llama(processes, llama_server, target, *drafting, *shlex.split(flags))
        for url in (verifier.url, *urls.values()):
            over_http(url, "Say hello.", max_tokens=8)
        contenders = {"draftwire plain": ours(verifier.url, max_draft_tokens=0), "draftwire": ours(verifier.url)}
        runs = alternate(asked, contenders | {name: theirs(url) for name, url in urls.items()})
        report({name: runs[name] for name in contenders}, "draftwire plain")
        report({name: runs[name] for name in urls}, "llama.cpp plain")
        compare(
            "speculative, against the best", [(rate(runs["draftwire"]), max(rate(runs[n]) for n in urls))], "tokens/s"
        )
        compare("plain", [(rate(runs["draftwire plain"]), rate(runs["llama.cpp plain"]))], "tokens/s")
        rounds, accepted = (
            verifier.metric(f"draftwire_spec_decode_num_{n}_total") for n in ("drafts", "accepted_tokens")
        )
        print(f"tokens a round: {1 + accepted / rounds:.2f}")
        over = gigabytes_over(verifier, target), gigabytes_over(drafter, draft)
        print(f"peak memory over the file and the KV cache: verifier {over[0]:.2f} GB, drafter {over[1]:.2f} GB")
        shared = drafter.memory("Shared_Clean", "smaps_rollup") / 1e9
        print(
            f"together, with the {shared:.2f} GB of libraries that they share counted once: {sum(over) - shared:.2f} GB"
        )

        prefills = [(prefill_rate(verifier.url), prefill_rate(urls["llama.cpp plain"])) for _ in range(repeats)]
        compare(f"prefill of {PREFILL_TOKENS} tokens", prefills, "tokens/s")
        sides = contenders["draftwire"], theirs(llama(processes, llama_server, target, "-np", STREAMS))
        batched = [[together(ask, asked[:STREAMS]) for ask in sides] for _ in range(repeats)]
        compare(f"{STREAMS} streams", [[speed for speed, _ in pair] for pair in batched], "tokens/s")
        alone = [run.text for run in runs["draftwire plain"]]
        print(f"batched answers unchanged: {all(pair[0][1] == alone[:STREAMS] for pair in batched)}")
        one_thread = ours(start(processes, "verifier", model=target, threads=1).url)
        print(f"answers on one thread unchanged: {together(one_thread, asked[:STREAMS])[1] == alone[:STREAMS]}")


if __name__ == "__main__":
    typer.run(main)
