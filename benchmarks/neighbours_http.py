"""What one hostile HTTP client costs a verifier and its other clients, at two sizes and under a memory cap.

The model is a tiny random one with SmolLM2's tokenizer and context, so that the front's cost is all there is to see.
"""

import contextlib
import itertools
import json
import multiprocessing
import socket
import statistics
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import typer

from costly_inputs import TEMPLATE, Burst, bursts
from draftwire import Client
from draftwire.inputs.address import Address
from draftwire_cli.options import DRAFTER
from draftwire_cli.pair import Processes
from harness import DIRECT, Service, over_http, start, wait_until

CAP_BYTES = 1 << 30  # above what the verifier has mapped once it is warm


def write_model(folder: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    config = AutoConfig.from_pretrained(DRAFTER, num_attention_heads=4, num_key_value_heads=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    PreTrainedTokenizerFast.from_pretrained(DRAFTER, chat_template=TEMPLATE).save_pretrained(folder)


def post(verifier: Service, route: str, body: bytes) -> str:
    request = urllib.request.Request(verifier.url + route, body, {"Content-Type": "application/json"})
    try:
        return str(DIRECT.open(request, timeout=600).status)
    except urllib.error.HTTPError as error:
        return f"{error.code} {json.load(error)['error']['message'][:48]}"
    except (urllib.error.URLError, ConnectionError):  # the refusal came while the body was still being sent
        return "closed during the upload"


def sending(route: str, body: object) -> Callable[[Service], str]:
    data = json.dumps(body, separators=(",", ":")).encode()
    return lambda verifier: post(verifier, route, data)


def sending_at_once(burst: Burst) -> Callable[[Service], str]:
    send = sending(burst.route, burst.body)

    def run(verifier: Service) -> str:
        with ThreadPoolExecutor(burst.copies) as pool:
            counts = Counter(pool.map(send, [verifier] * burst.copies))
        return "; ".join(f"{count} x {result}" for result, count in counts.items())

    return run


def unfinished_uploads(clients: int) -> Callable[[Service], str]:
    def run(verifier: Service) -> str:
        size = 8 << 20
        data = f"POST /tokenize HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {size}\r\n\r\n".encode() + b" " * (
            size - 1
        )
        with contextlib.ExitStack() as stack:
            for _ in range(clients):
                connection = stack.enter_context(socket.create_connection(Address.parse(verifier.url[7:])))
                with contextlib.suppress(ConnectionError):
                    connection.sendall(data)
            return f"{verifier.metric('draftwire_held_bytes') / 1e6:.0f} MB held"

    return run


def unread(body: dict[str, Any], clients: int, seconds: float) -> Callable[[Service], str]:
    """Clients that ask, read nothing, and leave after so many seconds, or once the verifier has given up on them."""

    def run(verifier: Service) -> str:
        data, deadline = json.dumps(body), time.monotonic() + seconds
        with contextlib.ExitStack() as stack:
            for _ in range(clients):
                connection = stack.enter_context(socket.create_connection(Address.parse(verifier.url[7:])))
                connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n")
                connection.sendall(f"Content-Length: {len(data)}\r\n\r\n{data}".encode())
            time.sleep(min(seconds, 2))
            while (rows := verifier.metric("draftwire_rows_active") > 1) and time.monotonic() < deadline:
                time.sleep(0.5)
        wait_until(lambda: verifier.metric("draftwire_rows_active") <= 1)
        return "left" if rows or seconds < 2 else "ended by the verifier"

    return run


def cases(scale: int, patience: float) -> dict[str, Callable[[Service], str]]:
    def branch(name: str) -> dict[str, Any]:
        return {"type": "object", "properties": {f"{name}{at}": {"type": "string"} for at in range(3)}}

    schema = {"allOf": [{"anyOf": [branch(f"{letter}{at}") for letter in "ab"]} for at in range(9)]}
    grammar = {"prompt": "x", "n": 16, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    endless = {"prompt": "x", "n": 48, "logprobs": 20, "max_tokens": 8000, "ignore_eos": True, "stream": True}
    words, message = "the quick brown fox " * 10_000 * scale, {"role": "user", "content": "x"}
    whole = endless | {"stream": False, "n": 8, "max_tokens": 1000}
    return {name: sending_at_once(burst) for name, burst in bursts(scale).items()} | {
        f"{100 * scale:,} uploads that stop short of 8 MiB": unfinished_uploads(100 * scale),
        f"{4 * scale} whole answers never read": unread(whole, 4 * scale, patience),
        f"a prompt of {200_000 * scale:,} ids and a null": sending(
            "/v1/completions", {"prompt": [1] * 200_000 * scale + [None]}
        ),
        f"{20_000 * scale:,} messages": sending("/v1/chat/completions", {"messages": [message] * 20_000 * scale}),
        f"a prompt of {len(words):,} bytes": sending("/v1/completions", {"prompt": words}),
        f"/tokenize of {len(words):,} bytes": sending("/tokenize", {"prompt": words}),
        f"a prediction of {len(words) // 2:,} bytes": sending(
            "/v1/completions", {"prompt": "x", "prediction": words[: len(words) // 2]}
        ),
        f"{6 * scale} costly schemas, n 16, abandoned": unread(grammar, 6 * scale, 0.2),
        f"{scale} never reading n 48, 20 logprobs": unread(endless, scale, patience),
    }


def stand_by(address: str, parent: Connection) -> None:
    """Sends short requests, every other one with a schema. When asked, it tells its longest wait for a piece since."""
    kinds: Iterator[dict[str, Any]] = itertools.cycle([{"ignore_eos": True}, {"json_schema": {"type": "boolean"}}])
    with Client(address) as client:
        while True:
            longest, failure = 0.0, ""
            while not parent.poll(0.02):
                options = next(kinds)
                last = time.perf_counter()
                try:
                    for _ in client.stream("Hello", max_tokens=8, timeout=60, **options):
                        longest, last = max(longest, time.perf_counter() - last), time.perf_counter()
                except Exception as error:
                    failure = f"; the other client failed: {error}"
            parent.recv()
            parent.send(f"{longest:13.3f}s{failure}")


@contextlib.contextmanager
def bystander(address: str) -> Iterator[Callable[[], str]]:
    """In a process of its own, or it would wait for the bad client's threads as well."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=stand_by, args=(address, theirs))
    process.start()

    def longest_wait() -> str:
        ours.send(None)
        return str(ours.recv())

    try:
        yield longest_wait
    finally:
        process.kill()


def measure(verifier: Service, named: Iterable[tuple[str, Callable[[Service], str]]]) -> None:
    """Memory is the peak over what the verifier held before the case, and over what it held before the first."""
    pid, warm = verifier.process.pid, verifier.memory("VmRSS")
    psutil.Process(pid).rlimit(psutil.RLIMIT_DATA, (verifier.memory("VmData") + CAP_BYTES,) * 2)
    print(f"{'':46}{'seconds':>8}{'MB':>6}{'in all':>8}{'longest wait':>14}  result")
    with bystander(verifier.address) as longest_wait:
        for name, case in named:
            longest_wait()
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
            before, started = verifier.memory("VmRSS"), time.perf_counter()
            result, seconds = case(verifier), time.perf_counter() - started
            time.sleep(1)  # for work that outlives its client
            waited, peak = longest_wait(), verifier.memory("VmHWM")
            figures = f"{seconds:8.2f}{(peak - before) / 1e6:6.0f}{(peak - warm) / 1e6:8.0f}{waited}"
            print(f"{name:46}{figures}  {result}", flush=True)


def report_rest(verifier: Service) -> None:
    """Print an ordinary chat's median time to its first token, and the memory of the idle workers."""
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue? " * 20}]
    seconds = statistics.median(over_http(verifier.url, chat, 1).first_token_seconds for _ in range(300))
    workers = psutil.Process(verifier.process.pid).children(recursive=True)
    megabytes = sum(each.memory_full_info().pss for each in workers) / 1e6
    print(f"first token {1000 * seconds:.2f} ms; {len(workers)} workers at rest, {megabytes:.0f} MB (PSS)")


def main(scale: list[int] | None = None, patience: float = 15) -> None:
    """`--patience` is the most seconds that a client which never reads stays."""
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        write_model(folder)
        verifier = start(processes, "verifier", model=folder, prefix_budget="16MiB")
        sending("/v1/completions", {"prompt": "x", "structured_outputs": {"regex": "warm"}})(verifier)
        report_rest(verifier)
        quiet = ("a well-formed request", sending("/v1/completions", {"prompt": "x"}))
        measure(verifier, [quiet, *(each for size in scale or (1, 10) for each in cases(size, patience).items())])
        report_rest(verifier)


if __name__ == "__main__":
    typer.run(main)
