"""What the benchmarks share: real services as processes, and timing in alternation."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire_cli.bench.prompts import Prompt
from draftwire_cli.options import DRAFTER, TARGET
from draftwire_cli.pair import Processes, reserve_address

T = TypeVar("T")

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            if condition():
                return
        except OSError:
            pass
        time.sleep(0.02)
    sys.exit("a service did not become ready")


@dataclass
class Service:
    process: "subprocess.Popen[bytes]"
    address: str
    metrics: str
    url: str

    def metric(self, name: str) -> float:
        families = text_string_to_metric_families(DIRECT.open(f"http://{self.metrics}/metrics").read().decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def memory(self, field: str, file: str = "status") -> int:
        """In bytes, from the process's files in /proc."""
        text = Path(f"/proc/{self.process.pid}/{file}").read_text()
        return int(re.findall(rf"{field}:\s*(\d+)", text)[0]) << 10


def start(
    processes: Processes,
    command: str,
    cpu: int | None = None,
    environment: Mapping[str, str] | None = None,
    **flags: object,
) -> Service:
    """Returns once it serves. With `cpu` it runs on that core alone."""
    ports = {"listen": reserve_address(), "metrics_listen": reserve_address()}
    ports |= {"http_listen": reserve_address()} if command == "verifier" else {}
    defaults = {"model": TARGET if command == "verifier" else DRAFTER, "log_level": "error"}
    settings = {**ports, **defaults, **flags}
    process = processes.start(command, settings, environment)
    if cpu is not None:
        os.sched_setaffinity(process.pid, {cpu})
    service = Service(process, str(settings["listen"]), ports["metrics_listen"], f"http://{ports.get('http_listen')}")
    wait_until(lambda: process.poll() is None and DIRECT.open(f"http://{service.metrics}/health"))
    if flags.get("drafter") and not flags.get("other_model"):  # of several models, none is loaded yet
        wait_until(lambda: service.metric("draftwire_drafters_connected"))
    return service


@dataclass(frozen=True)
class Run:
    """One answer. Decoding is all that comes after the first token."""

    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float


def over_grpc(client: Client, prompt: Prompt, max_tokens: int, **options: Any) -> Run:
    options.setdefault("cache_salt", secrets.token_hex(8))
    started = time.perf_counter()
    pieces = client.stream(prompt, max_tokens=max_tokens, **options)
    stamped = [(time.perf_counter(), piece) for piece in pieces]
    text, tokens = "".join(piece.text for _, piece in stamped), stamped[-1][1].usage.completion_tokens
    return Run(text, tokens, stamped[0][0] - started, stamped[-1][0] - stamped[0][0])


def over_http(url: str, prompt: Prompt, max_tokens: int, **fields: object) -> Run:
    """The same measurement for any OpenAI-compatible server."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    body = {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "seed": 1, "stream": True}
    body |= {"stream_options": {"include_usage": True}, **fields}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    started, stamps, text, tokens = time.perf_counter(), [], "", 0
    with DIRECT.open(request, timeout=900) as reply:
        for chunk in (json.loads(line[6:]) for line in reply if line.startswith(b"data: {")):
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            for choice in chunk["choices"]:
                if choice["delta"].get("content") or choice["finish_reason"]:
                    text += choice["delta"].get("content") or ""
                    stamps.append(time.perf_counter())
    return Run(text, tokens, stamps[0] - started, stamps[-1] - stamps[0])


def alternate(items: Sequence[T], contenders: Mapping[str, Callable[[T], Run]]) -> dict[str, list[Run]]:
    """Every contender takes each item in turn, starting one further on each time, so that drift cancels."""
    runs: dict[str, list[Run]] = {name: [] for name in contenders}
    names = list(contenders)
    for index, item in enumerate(items):
        print(f"{index + 1} of {len(items)}", end="\r", file=sys.stderr, flush=True)
        for name in names[index % len(names) :] + names[: index % len(names)]:
            runs[name].append(contenders[name](item))
    return runs


def rate(runs: Sequence[Run]) -> float:
    return sum(run.tokens - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def report(runs: Mapping[str, Sequence[Run]], against: str) -> None:
    for name, each in runs.items():
        same = sum(run.text == other.text for run, other in zip(each, runs[against], strict=True))
        ratio = rate(each) / rate(runs[against])
        print(f"{name:52} {rate(each):6.2f} tokens/s  {ratio:5.2f}x  same text {same}/{len(each)}")
