"""A service as a process: its logs, its signals and its exit status."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, NoReturn

from draftwire.errors import DraftwireError
from draftwire.serving.host import Host
from draftwire.serving.logs import configure_logs, printable

log = logging.getLogger(__name__)


def _exit(status: int) -> NoReturn:
    """Leaves at once: a hung engine or an unfinished download must not hold the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _follow_parent() -> None:
    """The parent holds the other end of our input, so it closes however the parent ends."""
    while os.read(0, 1024):
        pass
    _exit(1)


@contextlib.contextmanager
def service_process(name: str, flags: Mapping[str, Any]) -> Iterator[None]:
    configure_logs(name, flags["log_format"], flags["log_level"])
    if flags["supervised"]:
        threading.Thread(target=_follow_parent, daemon=True).start()
    sys.setswitchinterval(0.0005)  # the engine and the event loop hand the GIL to each other all the time
    try:
        yield
    except DraftwireError as error:
        if flags["log_format"] == "json":
            log.error(error.message)
        else:
            print(f"error: {printable(error.message)}", file=sys.stderr)
        _exit(1)
    _exit(0)


def loaded(flags: Mapping[str, Any], **effective: object) -> None:
    """Reports the settings in force. No flag holds a secret."""
    log.info("settings", extra={"fields": {**{k: v for k, v in flags.items() if k != "supervised"}, **effective}})
    if flags["supervised"]:
        os.write(1, b"\n")  # tells the parent that a later exit is not the settings' fault
        os.dup2(2, 1)  # and it reads no more
    gc.freeze()  # a full collection over torch's and transformers' objects would stall a round


def run_host(host: Host[Any], serve: Callable[[], Awaitable[None]]) -> None:
    """The first SIGTERM or SIGINT drains; a second ends the process."""

    def on_signal(number: int) -> None:
        if host.stopping.is_set():
            _exit(128 + number)
        host.stopping.set()

    async def run() -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        await serve()

    asyncio.new_event_loop().run_until_complete(run())
