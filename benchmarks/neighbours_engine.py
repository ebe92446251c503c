"""What one client costs a verifier's engine and its other clients, at two sizes and under a memory cap."""

import contextlib
import json
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import typer

from draftwire import Client
from draftwire.v1 import common_pb2, drafter_pb2, drafter_pb2_grpc
from draftwire.verify import Command, Open, Readback, Step
from draftwire_cli.pair import Processes, reserve_address
from harness import Service, start, wait_until
from neighbours_http import measure, post, write_model

Case = Callable[[Service], str]


def verifying(streams: int, commands: list[Command]) -> Case:
    """So many Verify streams send the same commands, and then all disconnect at once."""

    def run(verifier: Service) -> str:
        with Client(verifier.address) as client, contextlib.ExitStack() as stack:
            opened = [stack.enter_context(client.verify()) for _ in range(streams)]
            for stream in opened:
                stream.send(*commands)
            replies = (stream.receive(200) for stream in opened for _ in commands)
            counts = Counter(reply.error.code.name if reply.error else "ok" for reply in replies)
        wait_until(lambda: not verifier.metric("draftwire_verify_streams"))
        return ", ".join(f"{count:,} {name}" for name, count in counts.items())

    return run


def completing(tokens: int, **fields: Any) -> Case:
    def run(verifier: Service) -> str:
        body = {"prompt": [5 + at % 200 for at in range(tokens)], "cache_salt": secrets.token_hex(8), **fields}
        return post(verifier, "/v1/completions", json.dumps(body | {"ignore_eos": True}).encode())

    return run


def cases(scale: int) -> dict[str, Case]:
    rows: list[Command] = [each for row in range(256) for each in (Open(row, [5, 6]), Step(row, [7]))]
    steps: list[Command] = [each for row in range(scale) for each in (Open(row), Step(row, [7] * 1024))]
    logits: list[Command] = [Open(1), Step(1, [7] * 100 * scale, Readback.HOST_LOGITS)]
    prompt, choices = 800 * scale, min(13 * scale, 128)
    return {
        f"{25 * scale} Verify streams of 256 rows, dropped": verifying(25 * scale, rows),
        f"{scale} Verify steps of 1,024 tokens": verifying(1, steps),
        f"a Verify step with {100 * scale:,} rows of logits": verifying(1, logits),
        f"n {choices}, 64 tokens each": completing(8, n=choices, max_tokens=64, temperature=1),
        f"a prompt of {prompt:,} tokens": completing(prompt, max_tokens=1),
        f"the same with n {2 * scale}": completing(prompt, max_tokens=1, n=2 * scale),
        "the same with prompt logprobs": completing(prompt, max_tokens=0, echo=True, logprobs=1),
    }


@contextlib.contextmanager
def greedy_drafter(address: str, taps: int) -> Iterator[None]:
    """It shakes hands, asks for so many tapped layers, and drafts nothing."""

    class Servicer(drafter_pb2_grpc.DrafterServiceServicer):
        def Describe(self, request: Any, context: Any) -> Any:
            return drafter_pb2.DescribeResponse(info=common_pb2.DrafterInfo(target_tap_layers=[1] * taps))

        def Draft(self, requests: Any, context: Any) -> Any:
            return (drafter_pb2.DraftResponse() for _ in requests)

    server = grpc.server(ThreadPoolExecutor(2))
    drafter_pb2_grpc.add_DrafterServiceServicer_to_server(Servicer(), server)
    server.add_insecure_port(address)
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()


def tapping(address: str, taps: int) -> Case:
    def run(verifier: Service) -> str:
        with greedy_drafter(address, taps):
            time.sleep(2)  # several attempts at a handshake
            completing(800, max_tokens=64)(verifier)
            return "admitted" if verifier.metric("draftwire_drafters_connected") else "refused"

    return run


def main(scale: list[int] | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        write_model(folder)
        address = reserve_address()
        plan = {"mode": "external", "placement": {"mode": "remote", "addresses": [address]}}
        verifier = start(processes, "verifier", model=folder, prefix_budget="16MiB", plan=json.dumps(plan))
        named: list[tuple[str, Case]] = [("a well-formed request", completing(8, max_tokens=8))]
        for size in scale or (1, 10):
            named += cases(size).items()
            named.append((f"a drafter that asks for {100_000 * size:,} taps", tapping(address, 100_000 * size)))
        measure(verifier, named)


if __name__ == "__main__":
    typer.run(main)
