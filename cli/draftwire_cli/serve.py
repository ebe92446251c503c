"""`draftwire serve`."""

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
from draftwire_cli.pair import News, Pair, reserve_address
from draftwire_cli.services.config import VerifierConfig

_FOR_BOTH = ("tokenizer", "device", "threads", "log_format", "log_level")
_RESTART_SECONDS = 5.0
_LAST_WORD_SECONDS = 3.0  # that the URLs wait for a drafter which is still loading, so that they come last
_STOP_SECONDS = 12.0  # a drafter takes up to ten to write its checkpoints


@options.with_flags(VerifierConfig, unset=True, without=("model", "drafter", "supervised", "report"))
def serve(
    source: options.Source = None,
    model: options.Model = options.TARGET,
    draft_model: options.DraftModel = None,
    checkpoint_dir: options.CheckpointDir = None,
    **flags: Any,
) -> None:
    """Run both services as two processes. The flags are the verifier's; those of compute and logs reach both.

    What no flag sets comes from the DRAFTWIRE_DRAFTER_* and DRAFTWIRE_VERIFIER_* variables.
    """
    require(source is None or model in (options.TARGET, source), "give the model once: as MODEL or with --model")
    require(draft_model is None or flags["plan"] is None, "give --draft-model or --plan, not both")
    model = source or model
    drafter = None
    if draft_model == "none":
        flags["max_draft_tokens"] = 0
    if draft_model := None if flags["plan"] or flags["max_draft_tokens"] == 0 else draft_model or "auto":
        listen = os.environ.get("DRAFTWIRE_DRAFTER_LISTEN") or reserve_address(50052)
        metrics = os.environ.get("DRAFTWIRE_DRAFTER_METRICS_LISTEN", reserve_address(9465))
        drafter = {name: flags[name] for name in _FOR_BOTH} | {"listen": listen, "metrics_listen": metrics}
        drafter |= {"model": draft_model, "target": model, "checkpoint_dir": checkpoint_dir}
        flags["drafter"] = _reachable(listen)
    require(drafter or not checkpoint_dir, "--checkpoint-dir is for a drafter service, and none will run")
    with Pair(flags | {"model": model}, drafter, os.environ) as pair:
        _say(f"Starting {printable(model)}")
        try:
            _supervise(pair)
        except (KeyboardInterrupt, SystemExit):
            _stop(pair.services["verifier"], None)  # which drains for no longer than it was told to
        if drafter:  # after the verifier, whose last requests it still speeds up
            _stop(pair.services["drafter"], _STOP_SECONDS)
        status = pair.services["verifier"].returncode
    sys.exit(128 - status if status < 0 else status)


def _say(text: str) -> None:
    """On standard output, so that standard error holds nothing but logs."""
    with contextlib.suppress(OSError):
        os.write(1, f"{text}\n".encode(errors="replace"))


def _reachable(listen: str) -> Address:
    address = Address.parse(listen)
    return address._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host))


def _urls(news: News) -> str:
    addresses = {kind: _reachable(address) for kind, address in news.said["serving"].items()}
    scheme = "https" if news.said["tls"] else "http"
    places = [
        ("http", "Chat in a browser", f"{scheme}://{{}}/"),
        ("http", "OpenAI base URL", f"{scheme}://{{}}/v1"),
        ("http", "Anthropic base URL", f"{scheme}://{{}}"),
        ("metrics", "Metrics", f"{scheme}://{{}}/metrics"),
        ("grpc", "Chat in a terminal", "draftwire chat --address {}" + " --tls" * news.said["tls"]),
    ]
    lines = [f"  {label:20}{form.format(addresses[kind])}" for kind, label, form in places if kind in addresses]
    return "\n".join(["", "Ready.", *lines, ""])


def _supervise(pair: Pair) -> None:
    """Until the verifier ends. A drafter that dies is started again, unless its settings are what is wrong."""
    served: dict[str, News] = {}
    launched = time.monotonic()
    due: dict[str, float] = {}
    while True:
        try:
            news = pair.news.get(timeout=max(0, min(due.values()) - time.monotonic()) if due else None)
        except queue.Empty:
            del due[task := min(due, key=due.__getitem__)]
            if task == "announce":
                _say(_urls(served["verifier"]))
            else:
                pair.launch("drafter")
                launched = time.monotonic()
            continue
        match news:
            case (service, {"serving": _}):
                served[service] = news
                if service == "verifier" or "announce" in due:
                    # Even with both up, the handshake is still to be logged.
                    wait = _LAST_WORD_SECONDS if len(served) < len(pair.services) else 0.5
                    due["announce"] = time.monotonic() + wait
            case (service, {"error": _}) if service not in served:
                news.check()
            case ("verifier", {"status": _}):
                if "verifier" not in served:
                    news.check()
                return
            case ("drafter", {"status": status}):
                if status > 0 and "drafter" not in served:
                    news.check()
                due["restart"] = launched + _RESTART_SECONDS


def _stop(child: "subprocess.Popen[bytes]", seconds: float | None) -> None:
    """What is left after so long is killed with the pair."""
    child.terminate()
    child.send_signal(signal.SIGCONT)  # or a stopped process would never see it
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
