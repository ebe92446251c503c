"""The `draftwire serve` command."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import time
from typing import Any

from draftwire.errors import require
from draftwire.inputs.address import Address
from draftwire.serving.logs import printable
from draftwire_cli import options
from draftwire_cli.pair import Pair, ServiceReport, reserve_address
from draftwire_cli.services.config import VerifierConfig

_SHARED_FLAGS = ("tokenizer", "device", "threads", "checkpoint_dir", "checkpoint_budget", "log_format", "log_level")
_RESTART_SECONDS = 5.0
_ANNOUNCE_DELAY_SECONDS = 3.0  # the URLs wait for a drafter that is still loading, so that they come last
_STOP_SECONDS = 12.0  # a drafter takes up to ten to write its checkpoints


@options.with_flags(VerifierConfig, unset=True, without=("model", "drafter", *options.HIDDEN_FLAGS))
def serve(
    source: options.Source = None,
    model: options.Model = options.TARGET,
    draft_model: options.DraftModel = None,
    **flags: Any,
) -> None:
    """Run both services as two processes. The flags are the verifier's; those of compute, disk and logs reach both.

    What no flag sets comes from the DRAFTWIRE_DRAFTER_* and DRAFTWIRE_VERIFIER_* variables.
    """
    require(draft_model is None or flags["plan"] is None, "give --draft-model or --plan, not both")
    model = options.one_model(source, model)
    drafter = None
    if draft_model == "none":
        flags["max_draft_tokens"] = 0
    if draft_model := None if flags["plan"] or flags["max_draft_tokens"] == 0 else draft_model or "auto":
        listen = os.environ.get("DRAFTWIRE_DRAFTER_LISTEN") or reserve_address(50052)
        metrics = os.environ.get("DRAFTWIRE_DRAFTER_METRICS_LISTEN", reserve_address(9465))
        drafter = {name: flags[name] for name in _SHARED_FLAGS} | {"listen": listen, "metrics_listen": metrics}
        drafter |= {"model": draft_model, "target": model}
        flags["drafter"] = _reachable(listen)
    with Pair(flags | {"model": model}, drafter, os.environ) as pair:
        _say(f"Starting {printable(model)}")
        try:
            _supervise(pair)
        except (KeyboardInterrupt, SystemExit):
            _stop(pair.services["verifier"], None)  # which drains for no longer than it was told to
        if "drafter" in pair.services:  # after the verifier, whose last requests it still speeds up
            _stop(pair.services["drafter"], _STOP_SECONDS)
        status = pair.services["verifier"].returncode
    sys.exit(128 - status if status < 0 else status)


def _say(text: str) -> None:
    """Print to standard output, so that standard error holds only logs."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


def _reachable(listen: str) -> Address:
    address = Address.parse(listen)
    return address._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host))


def _urls(report: ServiceReport) -> str:
    addresses = {kind: _reachable(address) for kind, address in report.fields["serving"].items()}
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


def _supervise(pair: Pair) -> None:
    """Watch the pair until the verifier ends. A drafter that dies is restarted, unless its settings are wrong."""
    served: dict[str, ServiceReport] = {}
    launched = time.monotonic()
    due: dict[str, float] = {}
    while True:
        try:
            report = pair.next_report(max(0, min(due.values()) - time.monotonic()) if due else None)
        except queue.Empty:
            del due[task := min(due, key=due.__getitem__)]
            if task == "announce":
                _say(_urls(served["verifier"]))
            else:
                pair.launch("drafter")
                launched = time.monotonic()
            continue
        match report:
            case (service, {"serving": _}):
                served[service] = report
                if service == "verifier" or "announce" in due:
                    # Even with both up, the handshake is still to be logged.
                    wait = _ANNOUNCE_DELAY_SECONDS if len(served) < len(pair.services) else 0.5
                    due["announce"] = time.monotonic() + wait
            case (service, {"error": _}) if service not in served:
                report.check()
            case ("verifier", {"status": _}):
                if "verifier" not in served:
                    report.check()
                return
            case ("drafter", {"status": status}):
                if status > 0 and "drafter" not in served:
                    report.check()
                due["restart"] = launched + _RESTART_SECONDS


def _stop(child: "subprocess.Popen[bytes]", seconds: float | None) -> None:
    """Ask a child to stop, and wait for it. If it outlasts `seconds`, it is killed with the pair."""
    child.terminate()
    child.send_signal(signal.SIGCONT)  # or a stopped process would never see it
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
