"""The `draftwire serve` command."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from typing import Annotated, Any

from typer import Argument, Option

from draftwire.errors import require
from draftwire.inputs.address import Address
from draftwire.serving.logs import configure_logs, printable
from draftwire_cli import options
from draftwire_cli.pair import Pair, reserve_address
from draftwire_cli.services.config import SMALL_DRAFTER_BUDGETS, VerifierConfig
from draftwire_cli.services.variables import PAIR_TOKEN, check_variables
from draftwire_cli.supervisor import Supervisor, reachable, say

_SHARED_FLAGS = ("device", "threads", "checkpoint_dir", "checkpoint_budget", "log_format", "log_level")
_STOP_SECONDS = 12.0  # a drafter takes up to ten to write its checkpoints


@options.with_flags(VerifierConfig, unset=True, without=("model", "other_model", "drafter", *options.HIDDEN_FLAGS))
def serve(
    sources: Annotated[
        list[str] | None,
        Argument(metavar="[MODEL]...", help="As --model. Of several, each loads on its first request."),
    ] = None,
    model: options.OptionalModel = None,
    draft_model: options.DraftModel = None,
    host: Annotated[str | None, Option(help="The host of --http-listen.", show_default="127.0.0.1")] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="The port of --http-listen.", show_default="8000")
    ] = None,
    **flags: Any,
) -> None:
    """Serve one model or several, each with its drafter.

    The flags are the verifier's; those of compute, disk and logs reach the drafters too. What no flag sets comes from
    the DRAFTWIRE_DRAFTER_* and DRAFTWIRE_VERIFIER_* variables.
    """
    require(draft_model is None or flags["plan"] is None, "give --draft-model or --plan, not both")
    first = options.one_model(sources[0] if sources else None, model) or options.TARGET
    models = list(dict.fromkeys([first, *(sources or ())]))
    flags |= {"model": first, "other_model": models[1:]} | _listen_flags(flags, host, port)
    if draft_model == "none":
        flags["max_draft_tokens"] = 0
    drafters = []
    if not flags["plan"] and flags["max_draft_tokens"] != 0:
        drafters = [_drafter_flags(draft_model or "auto", target, flags) for target in models]
        flags["drafter"], *flags["other_drafter"] = (reachable(each["listen"]) for each in drafters)
    configure_logs("serve", flags["log_format"] or os.environ.get("DRAFTWIRE_VERIFIER_LOG_FORMAT", "text"))
    check_variables(os.environ, ["drafter"])  # whose failure would not stop the server
    budgets = {f"DRAFTWIRE_DRAFTER_{name}_BUDGET": str(size) for name, size in SMALL_DRAFTER_BUDGETS.items()}
    environment = (budgets if len(models) > 1 else {}) | dict(os.environ) | _drafter_keys(flags)
    with Pair(flags, drafters, environment) as pair:
        say(f"Starting {printable(', '.join(models))}")
        try:
            Supervisor(pair).run()
        except (KeyboardInterrupt, SystemExit):
            _stop(pair.verifier, None)  # which drains for no longer than it was told to
        for drafter in pair.drafters.values():  # after the verifier, whose last requests they still speed up
            _stop(drafter, _STOP_SECONDS)
        status = pair.verifier.returncode
    sys.exit(128 - status if status < 0 else status)


def _listen_flags(flags: dict[str, Any], host: str | None, port: int | None) -> dict[str, str]:
    """Return the verifier's addresses that --host and --port imply.

    A port that the user did not choose moves if it is in use, so that a second server needs only --port.
    """
    names = ("http_listen", "listen", "metrics_listen")
    given = {name: flags[name] or os.environ.get(f"DRAFTWIRE_VERIFIER_{name.upper()}") for name in names}
    chosen = {}
    if host is not None or port is not None:
        require(flags["http_listen"] is None, "give --host and --port, or --http-listen, not both")
        base = Address.parse(options.optional_address(given["http_listen"] or "") or VerifierConfig.http_listen)
        address = Address((host or base.host).strip("[]"), base.port if port is None else port)
        given["http_listen"] = chosen["http_listen"] = str(address)
    has_own_http_port = options.optional_address(given["http_listen"] or "")
    for name in ("listen", "metrics_listen") if has_own_http_port else ("metrics_listen",):
        if given[name] is None:
            chosen[name] = reserve_address(Address.parse(getattr(VerifierConfig, name)).port)
    return chosen


def _drafter_flags(model: str, target: str, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags of a target's drafter. Only the first has the usual ports, and the others have free ones."""
    own = {name: flags[name] for name in _SHARED_FLAGS} | {"model": model, "target": target}
    metrics = os.environ.get("DRAFTWIRE_DRAFTER_METRICS_LISTEN")
    if target != flags["model"]:
        return own | {"listen": reserve_address(), "metrics_listen": "off" if metrics == "off" else reserve_address()}
    listen = os.environ.get("DRAFTWIRE_DRAFTER_LISTEN") or reserve_address(50052)
    metrics = reserve_address(9465) if metrics is None else metrics
    return own | {"tokenizer": flags["tokenizer"], "listen": listen, "metrics_listen": metrics}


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
