"""Runs the services as child processes that never outlive this one. It imports little, so that they start at once."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from typer import Exit

from draftwire.errors import DraftwireError

Flags = Mapping[str, object]

_reservations: list[socket.socket] = []


def reserve_address(preferred_port: int = 0) -> str:
    """Reserve a loopback address until this process exits, on the preferred port unless that is in use.

    The port stays bound but does not listen. Linux then assigns it to no other socket and refuses connections to it,
    yet a server that sets SO_REUSEADDR, as ours do, can listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reservation.bind(("127.0.0.1", preferred_port))
    except OSError:
        reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    _reservations.append(reservation)
    if sys.platform != "linux":  # other systems would refuse the server too
        reservation.close()
    return f"127.0.0.1:{port}"


def _arguments(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}"] if value else ["--no-lookahead"] if name == "lookahead" else []
    return [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]) if each is not None]


class Processes:
    """Leaving the block kills what is left. If this process is killed, its children see their input close."""

    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []

    def start(
        self, command: str, flags: Flags, environment: Mapping[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        arguments = [argument for name, value in flags.items() for argument in _arguments(name, value)]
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
        self._previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            with child:  # closes its pipes and waits
                pass
        signal.signal(signal.SIGTERM, self._previous)


class News(NamedTuple):
    """What a service has said of itself: `fetched`, `note`, `serving` or `error`; and last its exit `status`."""

    service: str
    said: dict[str, Any]

    def check(self) -> None:
        """Raises if the service has failed."""
        if "error" in self.said:
            raise DraftwireError(self.said["error"])
        if (status := self.said.get("status", 0)) < 0:
            hint = "; is there enough memory?" * (status == -signal.SIGKILL)
            raise DraftwireError(f"the {self.service} was ended by {signal.Signals(-status).name}{hint}")
        if "status" in self.said:
            raise Exit(status or 1)  # it has said why


class Pair(Processes):
    """A verifier and perhaps a drafter, which load side by side. Each reads and admits its own model."""

    def __init__(self, verifier: Flags, drafter: Flags | None, environment: Mapping[str, str]) -> None:
        super().__init__()
        self._flags = {"verifier": verifier} | ({"drafter": drafter} if drafter else {})
        self._environment, self._fetched = environment, False
        self.services: dict[str, subprocess.Popen[bytes]] = {}
        self.news: queue.Queue[News] = queue.Queue()

    def __enter__(self) -> Self:
        super().__enter__()
        for service in self._flags:
            self.launch(service)
        return self

    def _pass_turn(self) -> None:
        """The drafter downloads after the target: requests are served sooner, and a terminal has one bar at a time."""
        if self._fetched and (drafter := self.services.get("drafter")) and drafter.stdin:
            with contextlib.suppress(OSError, ValueError):  # it has ended
                os.write(drafter.stdin.fileno(), b"\n")

    def launch(self, service: str) -> None:
        if ended := self.services.get(service):
            with ended:
                self.children.remove(ended)
        child = self.start(service, {**self._flags[service], "report": True}, self._environment)
        self.services[service] = child
        self._pass_turn()
        assert child.stdout
        pipe = os.dup(child.stdout.fileno())

        def listen() -> None:
            with open(pipe, "rb") as lines:
                for line in lines:
                    if line.startswith(b'{"'):  # not what a library printed before the service took its output over
                        self.news.put(News(service, said := json.loads(line)))
                        if "fetched" in said:
                            self._fetched = True
                            self._pass_turn()
            self.news.put(News(service, {"status": child.wait()}))

        threading.Thread(target=listen, daemon=True).start()
