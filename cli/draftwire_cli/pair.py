"""Runs the services as child processes that never outlive this one. It imports little, so that they start at once."""

import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from typer import Exit

from draftwire.errors import DraftwireError
from draftwire.progress import TaskProgress
from draftwire_cli import progress_line

Flags = Mapping[str, object]

_NEGATABLE_FLAGS = ("lookahead", "generation_config")
_reservations: list[socket.socket] = []


def reserve_address(preferred_port: int = 0) -> str:
    """Reserve a loopback address until this process exits, on the preferred port unless that is in use.

    The port stays bound but does not listen. Linux then assigns it to no other socket and refuses connections to it,
    yet a server that sets SO_REUSEADDR, as ours do, can listen on it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        if preferred_port and sys.platform == "linux":  # two reservations could share a port, but not this name
            _reservations.append(name := socket.socket(socket.AF_UNIX))
            name.bind(f"\0draftwire-port-{preferred_port}")
        reservation.bind(("127.0.0.1", preferred_port))
    except OSError:
        reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    _reservations.append(reservation)
    if sys.platform != "linux":  # other systems would refuse the server too
        reservation.close()
    return f"127.0.0.1:{port}"


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask for a stop. Under nohup, SIGHUP is not one."""
    is_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT] if is_nohup else [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]


def _exit_on_signal(number: int, frame: object) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # a terminal that closes may send two
    sys.exit(128 + number)


def describe_end(service: str, status: int) -> str:
    """Say how a service's process ended."""
    if status >= 0:
        return f"the {service} exited with status {status}"
    hint = "; is there enough memory?" * (status == -signal.SIGKILL)
    return f"the {service} was ended by {signal.Signals(-status).name}{hint}"


def _arguments(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        negated = [f"--no-{flag}"] if name in _NEGATABLE_FLAGS else []
        return [f"--{flag}"] if value else negated
    return [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value]) if each is not None]


class Processes:
    """A context manager that kills its child processes on exit. If this process is killed, their input closes."""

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
        numbers = [number for number in stop_signals() if number != signal.SIGINT]
        self._handlers_before = {number: signal.signal(number, _exit_on_signal) for number in numbers}
        return self

    def __exit__(self, *exception: object) -> None:
        for child in self.children:
            child.kill()
        for child in self.children:
            with child:  # closes its pipes and waits
                pass
        for number, handler in self._handlers_before.items():
            signal.signal(number, handler)


class ServiceReport(NamedTuple):
    """One report of a service: `note`, `serving` or `error`, and last its exit `status`.

    The verifier also says when a model that needs a drafter is `downloaded` and `loaded`, and when one is `unloaded`.
    """

    service: str
    target: str  # the model that a drafter is for
    fields: dict[str, Any]

    def check(self) -> None:
        """Raise if the service has failed."""
        if "error" in self.fields:
            raise DraftwireError(self.fields["error"])
        if (status := self.fields.get("status", 0)) < 0:
            raise DraftwireError(describe_end(self.service, status))
        if "status" in self.fields:
            raise Exit(status or 1)  # it has said why


class Pair(Processes):
    """A verifier, and perhaps a drafter for each of its models. Each is a process.

    A drafter starts when its target is `loaded`, so that it does not delay the first request. For a caller that waits
    for both, it can start when the target is `downloaded`.
    """

    def __init__(
        self, verifier: Flags, drafters: Sequence[Flags], environment: Mapping[str, str], drafter_start: str = "loaded"
    ) -> None:
        super().__init__()
        self._verifier_flags = {**verifier, "pair_drafter": drafters[0]["model"] if drafters else None}
        self._drafter_flags = {flags["target"]: flags for flags in drafters}
        self._environment, self._drafter_start = environment, drafter_start
        self._reports: queue.Queue[tuple[subprocess.Popen[bytes], ServiceReport]] = queue.Queue()
        self.drafters: dict[str, subprocess.Popen[bytes]] = {}  # by target, while it is loaded

    def __enter__(self) -> Self:
        super().__enter__()
        self.verifier = self._launch("verifier", "", self._verifier_flags)
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        progress_line.clear()

    def next_report(self, timeout: float | None = None) -> ServiceReport:
        """Wait for a service's next report, and do what it asks. Raise queue.Empty after `timeout`."""
        child, report = self._reports.get(timeout=timeout)
        fields = report.fields
        if "progress" in fields:
            progress_line.show(TaskProgress(*fields["progress"]))
        if "status" in fields:
            progress_line.clear()
        if fields.get(self._drafter_start) in self._drafter_flags:
            self.launch_drafter(fields[self._drafter_start])
        if unwanted := self.drafters.pop(fields.get("unloaded", ""), None):
            unwanted.terminate()
        is_current = child in (self.verifier, *self.drafters.values())
        return report if is_current else report._replace(fields={})

    def launch_drafter(self, target: str) -> None:
        for ended in [child for child in self.children if child is not self.verifier and child.poll() is not None]:
            with ended:
                self.children.remove(ended)
        self.drafters[target] = self._launch("drafter", target, self._drafter_flags[target])

    def _launch(self, service: str, target: str, flags: Flags) -> "subprocess.Popen[bytes]":
        child = self.start(service, {**flags, "report": True}, self._environment)
        assert child.stdout
        pipe = os.dup(child.stdout.fileno())

        def listen() -> None:
            with open(pipe, "rb") as lines:
                for line in lines:
                    if line.startswith(b'{"'):  # not what a library printed before the service took its output over
                        self._reports.put((child, ServiceReport(service, target, json.loads(line))))
            self._reports.put((child, ServiceReport(service, target, {"status": child.wait()})))

        threading.Thread(target=listen, daemon=True).start()
        return child
