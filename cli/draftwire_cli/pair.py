"""Runs the services as child processes that never outlive this one."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Self

import typer

from draftwire import Client, Code, DraftwireError
from draftwire.inputs.address import Address
from draftwire.sources.files import ModelFiles
from draftwire_cli import planning

Flags = Mapping[str, object]

_PRIVATE = {"metrics_listen": "off", "log_level": "error"}
_RESTART_SECONDS = 5.0


def admit(model: str, *, draft_model: str | None = None, plan: str | None = None) -> None:
    """Refuses a bad pair, and downloads a good one with progress, before any process starts."""
    chosen = planning.pair_plan(draft_model) if draft_model else planning.plan_from_flags(None, plan, None, None)
    review = planning.review(model, chosen, "cpu", read_remote_model=bool(draft_model))
    for files in (review.admitted(), review.draft and review.draft.source):
        if isinstance(files, ModelFiles):
            files.weight_files()


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Processes:
    """Leaving the block kills what is left. If this process is killed, its children see their input close."""

    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: str, flags: Flags, environment: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        given = {
            f"--{name.replace('_', '-')}": value
            for name, value in flags.items()
            if value is not None and value is not False
        }
        arguments = [flag if value is True else f"{flag}={value}" for flag, value in given.items()]
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftwire_cli", command, "--supervised", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # Ctrl-C comes to us alone, and we stop them in order
        )
        self.children.append(child)
        return child

    def __enter__(self) -> Self:
        self._previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            child.communicate()
        signal.signal(signal.SIGTERM, self._previous)


@contextlib.contextmanager
def private_pair(verifier: Flags, drafter: Flags | None) -> Iterator[Client]:
    """A verifier, and a drafter if one is given, on free loopback ports. Yields once they have shaken hands."""
    # A deployment's tokens, certificates and ports are not meant for this pair.
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("DRAFTWIRE_DRAFTER_", "DRAFTWIRE_VERIFIER_"))
    }
    address, drafter_address = free_address(), free_address() if drafter else None
    with Processes() as processes, Client(address) as client:
        if drafter:
            processes.start(
                "drafter", {**_PRIVATE, **drafter, "target": verifier["model"], "listen": drafter_address}, environment
            )
        own = {"listen": address, "http_listen": "off", "drafter": drafter_address}
        processes.start("verifier", {**_PRIVATE, **verifier, **own}, environment)
        while not _ready(client, bool(drafter)):
            if any(child.poll() is not None for child in processes.children):
                status = next(child.returncode for child in processes.children if child.returncode is not None)
                if status < 0:
                    raise DraftwireError(
                        f"a service was ended by {signal.Signals(-status).name}; is there enough memory?"
                    )
                raise typer.Exit(status)  # it has said why
            time.sleep(0.1)
        yield client


def _ready(client: Client, with_drafter: bool) -> bool:
    try:
        return bool(client.info(timeout=2).drafters) >= with_drafter
    except DraftwireError as error:
        if error.code not in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
            raise
        return False


def _announced(child: "subprocess.Popen[bytes]") -> bool:
    """Whether the child has written the byte that says it loaded."""
    assert child.stdout
    return bool(select.select([child.stdout], [], [], 0)[0] and os.read(child.stdout.fileno(), 1))


def serve_pair(processes: Processes, drafter_flags: Flags, verifier_flags: Flags) -> int:
    """Runs until a signal or the verifier's end. A drafter that dies after a good start is started again."""
    listen = Address.parse(os.environ.get("DRAFTWIRE_DRAFTER_LISTEN") or "127.0.0.1:50052")
    local = listen._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(listen.host, listen.host))
    drafter = processes.start("drafter", drafter_flags)
    verifier = processes.start("verifier", {**verifier_flags, "drafter": local})
    started, has_served = time.monotonic(), False
    try:
        while verifier.poll() is None:
            has_served = has_served or _announced(drafter)
            if drafter.poll() is not None:
                if drafter.returncode > 0 and not has_served:
                    return drafter.returncode  # its settings are wrong, and it has said how
                if time.monotonic() > started + _RESTART_SECONDS:
                    processes.children.remove(drafter)
                    drafter, started = processes.start("drafter", drafter_flags), time.monotonic()
            time.sleep(0.1)
    except KeyboardInterrupt:
        verifier.terminate()
        verifier.wait()
    drafter.terminate()  # after the verifier, whose last requests it still speeds up
    drafter.wait()
    return 128 - verifier.returncode if verifier.returncode < 0 else verifier.returncode
