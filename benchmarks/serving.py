"""Benchmarks of the running services. Each command starts its own processes."""

import functools
import os
import secrets
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import typer
from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire.sources.files import ModelFiles
from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, Prompt, read_prompts
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.pair import Processes, reserve_address
from harness import DIRECT, Run, Service, alternate, over_grpc, over_http, report, start, wait_until
from proxy import Proxy

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False)


def handoff_bounds(verifier: Service) -> str:
    text = DIRECT.open(f"http://{verifier.metrics}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    buckets = [(float(s.labels["le"]), s.value) for s in samples if s.name == "draftwire_queue_handoff_seconds_bucket"]
    p50, p99 = (next(bound for bound, count in buckets if count >= q * buckets[-1][1]) for q in (0.5, 0.99))
    return f"handoff over {buckets[-1][1]:.0f} rounds: p50 at most {1e3 * p50:g} ms, p99 at most {1e3 * p99:g} ms"


@app.command()
def transformers(prompts: Path = DEFAULT_PROMPTS, max_tokens: int = 64) -> None:
    """Plain and speculative decoding over gRPC against transformers' generate, with memory and handoff."""
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(TARGET)
    model: Any = AutoModelForCausalLM.from_pretrained(TARGET, dtype="auto")

    def generate(prompt: Prompt) -> Run:
        stamps: list[float] = []

        def stamp(*arguments: object, **named: object) -> bool:
            stamps.append(time.perf_counter())
            return False

        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        inputs, started = (
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt"),
            time.perf_counter(),
        )
        ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, stopping_criteria=[stamp])
        text = tokenizer.decode(ids[0, -len(stamps) :], skip_special_tokens=True)
        return Run(text, len(stamps), stamps[0] - started, stamps[-1] - stamps[0])

    with Processes() as processes:
        verifier = start(processes, "verifier", drafter=start(processes, "drafter").address)
        ask = functools.partial(over_grpc, Client(verifier.address), max_tokens=max_tokens)
        contenders = {"transformers": generate, "plain": functools.partial(ask, max_draft_tokens=0), "speculative": ask}
        runs = alternate(read_prompts(prompts), contenders)  # type: ignore[arg-type]
        report(runs, "plain")
        print(handoff_bounds(verifier))
        peak = verifier.memory("VmHWM")
        weights, cache = (
            sum(f.stat().st_size for f in ModelFiles.open(TARGET).weight_files()),
            verifier.metric("draftwire_prefix_store_bytes"),
        )
        ratio = peak / (weights + cache)
        print(f"peak memory {peak / 1e9:.2f} GB; weights {weights / 1e9:.2f}, cache {cache / 1e9:.2f}: {ratio:.2f}x")


@app.command()
def drafter_loss(max_tokens: int = 64, repeats: int = 2) -> None:
    """Decoding with the drafter frozen or dead, against plain. The fault is fresh for each answer."""
    with Processes() as processes:
        drafter = start(processes, "drafter")
        verifier = start(processes, "verifier", drafter=drafter.address, history_budget="0")
        ask = functools.partial(over_grpc, Client(verifier.address), max_tokens=max_tokens, cache_salt="")

        def faulty(number: signal.Signals, prompt: Prompt) -> Run:
            nonlocal drafter
            ask(prompt, max_tokens=1)  # so that decoding starts before the link notices
            drafter.process.send_signal(number)
            run = ask(prompt)
            drafter.process.send_signal(signal.SIGCONT)
            if number is signal.SIGKILL:
                drafter = start(processes, "drafter", listen=drafter.address)
            wait_until(lambda: verifier.metric("draftwire_drafters_connected"))
            return run

        contenders = {
            "plain": functools.partial(ask, max_draft_tokens=0),
            "drafter frozen": functools.partial(faulty, signal.SIGSTOP),
            "drafter dead": functools.partial(faulty, signal.SIGKILL),
        }
        report(alternate(read_prompts(DEFAULT_PROMPTS) * repeats, contenders), "plain")


@app.command()
def branches(prompts: Path = DEFAULT_PROMPTS, max_tokens: int = 48) -> None:
    """One core each, through a delaying proxy: the default, which drafts branches, against no lookahead."""
    with Processes() as processes:
        proxy = Proxy(start(processes, "drafter", cpu=1).address)
        verifiers = {
            "no lookahead": start(
                processes, "verifier", cpu=0, drafter=proxy.address, history_budget="0", lookahead=False
            ),
            "branches": start(processes, "verifier", cpu=0, drafter=proxy.address, history_budget="0"),
        }
        asks = {
            name: functools.partial(over_grpc, Client(v.address), max_tokens=max_tokens, cache_salt="")
            for name, v in verifiers.items()
        }
        for round_trip in (0.04, 0.1):
            proxy.delay = round_trip / 2
            print(f"round trip {1e3 * round_trip:.0f} ms")
            report(alternate(read_prompts(prompts), asks), "no lookahead")


@app.command()
def sharded(max_tokens: int = 48) -> None:
    """Plain decoding on two ranks that share this machine's cores, against one process."""
    host, port = reserve_address().split(":")
    place = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    first, second = ({**os.environ, **place, "GLOO_SOCKET_IFNAME": "lo", "RANK": rank} for rank in "01")
    with Processes() as processes:
        processes.start("verifier", {"model": TARGET, "log_level": "error"}, second)
        verifiers = {
            "two ranks": start(processes, "verifier", environment=first),
            "one process": start(processes, "verifier"),
        }
        asks = {
            name: functools.partial(over_grpc, Client(v.address), max_tokens=max_tokens)
            for name, v in verifiers.items()
        }
        report(alternate(read_prompts(DEFAULT_PROMPTS), asks), "one process")


@app.command()
def two_models(model: str, other_model: str, max_tokens: int = 48, repeats: int = 2) -> None:
    """Decoding through a server with two models loaded, against a server with one."""
    with Processes() as processes:
        drafter = start(processes, "drafter").address
        one = start(processes, "verifier", model=model, drafter=drafter)
        two = start(processes, "verifier", model=model, other_model=[other_model], drafter=drafter)
        for name in (other_model, model):
            over_http(two.url, "Say hello.", 8, model=name)
        over_http(one.url, "Say hello.", 8)

        def ask(url: str, prompt: Prompt) -> Run:
            return over_http(url, prompt, max_tokens, model=model, cache_salt=secrets.token_hex(8))

        contenders = {"one model": functools.partial(ask, one.url), "two models": functools.partial(ask, two.url)}
        report(alternate(read_prompts(DEFAULT_PROMPTS) * repeats, contenders), "one model")


@app.command()
def fairness(model: str = TARGET, queued: int = 200, repeats: int = 5) -> None:
    """Time one key's first token while another key has many requests queued."""
    prompts = read_prompts(DEFAULT_PROMPTS)
    environment = os.environ | {"DRAFTWIRE_VERIFIER_TOKEN": "batch one\nperson two"}
    with ThreadPoolExecutor(queued) as pool, Processes() as processes:
        verifier = start(processes, "verifier", environment=environment, model=model)
        batch, person = Client(verifier.address, token="one"), Client(verifier.address, token="two")
        for index in range(queued):
            pool.submit(over_grpc, batch, prompts[index % len(prompts)], 256)
        for index in range(repeats):
            time.sleep(5)
            timings = person.generate(prompts[index], max_tokens=2).timings
            figures = timings.queue_seconds, timings.first_token_seconds, timings.verify_seconds
            print("queued for {:.2f} s, first token after {:.2f} s; a pass takes {:.2f} s".format(*figures))


@app.command()
def useless_drafter(folder: Path) -> None:
    """Writes a drafter for `draftwire bench` that costs what the real one does and is sure of itself, but wrong."""
    from safetensors.torch import load_file, save_file

    files = ModelFiles.open(DRAFTER)
    tensors = load_file(files.weight_files()[0])
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].roll(1000, 0)
    shutil.copytree(files.pretrained_folder(), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors")


if __name__ == "__main__":
    app()
