"""The `draftwire serve` command."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from typing import Any

from draftwire.errors import require
from draftwire.serving.logs import configure_logs, printable
from draftwire_cli import options
from draftwire_cli.pair import Pair, reserve_address
from draftwire_cli.services.config import VerifierConfig
from draftwire_cli.services.variables import PAIR_TOKEN, check_variables
from draftwire_cli.supervisor import Supervisor, reachable, say

_SHARED_FLAGS = ("tokenizer", "device", "threads", "checkpoint_dir", "checkpoint_budget", "log_format", "log_level")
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
        flags["drafter"] = reachable(listen)
    configure_logs("serve", flags["log_format"] or os.environ.get("DRAFTWIRE_VERIFIER_LOG_FORMAT", "text"))
    check_variables(os.environ, ["drafter"])  # whose failure would not stop the server
    environment = os.environ | _drafter_keys(flags)
    with Pair(flags | {"model": model}, drafter, environment) as pair:
        say(f"Starting {printable(model)}")
        try:
            Supervisor(pair).run()
        except (KeyboardInterrupt, SystemExit):
            _stop(pair.services["verifier"], None)  # which drains for no longer than it was told to
        if "drafter" in pair.services:  # after the verifier, whose last requests it still speeds up
            _stop(pair.services["drafter"], _STOP_SECONDS)
        status = pair.services["verifier"].returncode
    sys.exit(128 - status if status < 0 else status)


def _drafter_keys(flags: dict[str, Any]) -> dict[str, str]:
    """Return the variables that keep a drafter for its verifier, if only the verifier has keys.

    The drafter's metrics then take the verifier's keys.
    """
    given = {name.removeprefix("DRAFTWIRE_"): value for name, value in os.environ.items() if value}
    keys = {"TOKEN": given.get("VERIFIER_TOKEN"), "TOKEN_FILE": flags["token_file"] or given.get("VERIFIER_TOKEN_FILE")}
    if not any(keys.values()) or flags["plan"] or given.keys() & {"DRAFTER_TOKEN", "DRAFTER_TOKEN_FILE"}:
        return {}
    token = secrets.token_hex(32)
    if keys["TOKEN_FILE"] and not os.path.isfile(keys["TOKEN_FILE"]):  # only one process can read a pipe
        keys = {"TOKEN": token}
    variables = {f"DRAFTWIRE_DRAFTER_{name}": str(value) for name, value in keys.items() if value}
    return variables | {PAIR_TOKEN: token, "DRAFTWIRE_VERIFIER_DRAFTER_TOKEN": token}


def _stop(child: "subprocess.Popen[bytes]", seconds: float | None) -> None:
    """Ask a child to stop, and wait for it. If it outlasts `seconds`, it is killed with the pair."""
    child.terminate()
    child.send_signal(signal.SIGCONT)  # or a stopped process would never see it
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)
