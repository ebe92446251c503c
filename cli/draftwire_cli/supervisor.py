"""Watches the processes of `draftwire serve`. It announces the addresses, and restarts a drafter that ends."""

import contextlib
import logging
import os
import queue
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from draftwire.inputs.address import Address
from draftwire_cli import progress_line
from draftwire_cli.pair import Pair, ServiceReport, describe_end

log = logging.getLogger(__name__)

_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 300.0
_STABLE_SECONDS = 60.0  # after a drafter has served for this long, the back-off starts again
_ANNOUNCE_DELAY_SECONDS = 3.0  # the URLs wait for a drafter that is still loading, so that they come last
_HANDSHAKE_SECONDS = 0.5


def say(text: str) -> None:
    """Print to standard output, so that standard error holds only logs."""
    progress_line.clear()
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


def reachable(listen: str) -> Address:
    address = Address.parse(listen)
    return address._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host))


def _urls(report: ServiceReport) -> str:
    addresses = {kind: reachable(address) for kind, address in report.fields["serving"].items()}
    scheme = "https" if report.fields["tls"] else "http"
    places = [
        ("http", "Chat in a browser", f"{scheme}://{{}}/"),
        ("http", "OpenAI base URL", f"{scheme}://{{}}/v1"),
        ("http", "Anthropic base URL", f"{scheme}://{{}}"),
        ("metrics", "Metrics", f"{scheme}://{{}}/metrics"),
        ("grpc", "Chat in a terminal", "draftwire chat --address {}" + " --tls" * report.fields["tls"]),
    ]
    lines = [f"  {label:20}{form.format(addresses[kind])}" for kind, label, form in places if kind in addresses]
    return "\n".join(["", "Ready.", *lines, ""])


@dataclass
class _DrafterState:
    error: str = ""
    serving_since: float | None = None
    retry_seconds: float = _FIRST_RETRY_SECONDS


class Supervisor:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._timers: dict[str, tuple[float, Callable[[], None]]] = {}
        self._verifier_serving: ServiceReport | None = None
        self._drafters: defaultdict[str, _DrafterState] = defaultdict(_DrafterState)

    def run(self) -> None:
        """Return when the verifier has ended. Raise if it could not start."""
        while True:
            name = min(self._timers, key=lambda each: self._timers[each][0], default=None)
            try:
                report = self._pair.next_report(max(0, self._timers[name][0] - time.monotonic()) if name else None)
            except queue.Empty:
                self._timers.pop(str(name))[1]()
                continue
            if report.service != "verifier":
                self._on_drafter_report(report)
            elif "serving" in report.fields:
                self._verifier_serving = report
                is_loading = any(not self._drafters[target].serving_since for target in self._pair.drafters)
                self._announce_after(_ANNOUNCE_DELAY_SECONDS if is_loading else _HANDSHAKE_SECONDS)
            elif target := report.fields.get("unloaded"):
                self._timers.pop(f"restart {target}", None)
                self._drafters.pop(target, None)
            elif not self._verifier_serving:
                report.check()
            elif "status" in report.fields:
                if report.fields["status"]:
                    log.error(describe_end("verifier", report.fields["status"]))
                return

    def _announce_after(self, seconds: float) -> None:
        assert self._verifier_serving
        urls = _urls(self._verifier_serving)
        self._timers["announce"] = (time.monotonic() + seconds, lambda: say(urls))

    def _on_drafter_report(self, report: ServiceReport) -> None:
        drafter = self._drafters[report.target]
        if "serving" in report.fields:
            drafter.serving_since = time.monotonic()
            if "announce" in self._timers:
                self._announce_after(_HANDSHAKE_SECONDS)
        elif "error" in report.fields:
            drafter.error = report.fields["error"]
        elif "status" in report.fields:
            self._restart_later(report.target, drafter.error or describe_end("drafter", report.fields["status"]))

    def _restart_later(self, target: str, reason: str) -> None:
        now, drafter = time.monotonic(), self._drafters[target]
        was_stable = drafter.serving_since and now - drafter.serving_since > _STABLE_SECONDS
        seconds = _FIRST_RETRY_SECONDS if was_stable else drafter.retry_seconds
        message = "serving without the drafter, which starts again in %g s: %s"
        log.warning(message, seconds, reason, extra={"fields": {"model": target}})
        self._timers[f"restart {target}"] = (now + seconds, lambda: self._pair.launch_drafter(target))
        self._drafters[target] = _DrafterState(retry_seconds=min(2 * seconds, _MAX_RETRY_SECONDS))
