"""Runs a service as a process: its logs, signals, exit status and reports to its parent."""

import asyncio
import contextlib
import ctypes
import gc
import json
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, NoReturn, Self, TypeVar

from draftwire import progress
from draftwire.errors import DraftwireError, first_line
from draftwire.runtime.compute_queue import out_of_memory
from draftwire.serving import logs
from draftwire.serving.host import Host, HostSettings
from draftwire.serving.logs import configure_logs, printable
from draftwire.serving.security import Security
from draftwire_cli import options
from draftwire_cli.pair import stop_signals
from draftwire_cli.services.config import DrafterConfig, VerifierConfig
from draftwire_cli.services.variables import PAIR_TOKEN, check_variables

log = logging.getLogger(__name__)

T = TypeVar("T")

_PR_SET_PDEATHSIG = 1


def _exit(status: int) -> NoReturn:
    """Exit at once, so that a hung engine or an unfinished download cannot keep the process alive."""
    logs.handler.flush()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


class ServiceProcess:
    """A context manager around a service's life. Leaving the block ends the process."""

    def __init__(self, name: str, config: DrafterConfig | VerifierConfig) -> None:
        self._name, self._config = name, config
        self._has_token = self._loaded = False
        self._parent: int | None = None

    def __enter__(self) -> Self:
        configure_logs(self._name, self._config.log_format, self._config.log_level)
        if self._config.supervised:
            if sys.platform == "linux":  # which ends even a process that has been stopped
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            threading.Thread(target=self._exit_with_parent, daemon=True).start()
            self._parent = os.dup(1) if self._config.report else None
            os.dup2(2, 1)  # whatever a provider prints is for the user
            progress.listen(lambda report: self.tell_parent(progress=report))
        with contextlib.suppress(ValueError, OSError):  # macOS states a ceiling that it does not grant
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        gc.disable()  # imports make a million objects that last, and collections would walk them again and again
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            _exit(0)
        if isinstance(error, DraftwireError):
            message = error.message
        elif out_of_memory(error):
            message = (
                f"the {self._name} ran out of memory with {self._config.model!r} ({first_line(error)}); "
                "try a smaller model, a quantised one, or smaller --kv-budget and --prefix-budget"
            )
        else:
            return
        if self._parent is not None and not self._loaded and self._config.log_format != "json":
            self.tell_parent(error=message)  # which prints one, though both services may have met it
        elif self._config.log_format == "json":
            log.error(message)
        else:
            logs.handler.write(f"error: {printable(message)}")
        _exit(1)

    def _exit_with_parent(self) -> None:
        """Exit when standard input closes. The parent holds its other end, so that happens however the parent ends."""
        while os.read(0, 1024):
            pass
        _exit(1)

    def tell_parent(self, **fields: object) -> None:
        """Write one line of JSON, which `pair.py` reads."""
        if self._parent is not None:
            with contextlib.suppress(OSError):
                os.write(self._parent, json.dumps(fields).encode() + b"\n")

    def say(self, text: str) -> None:
        """Log a note, and send it to a parent that shows no log."""
        log.info(text)
        self.tell_parent(note=text)

    def loaded(self, **effective: object) -> None:
        """Log the settings in force, none of which is a secret, and tune the interpreter for serving."""
        flags = {name: getattr(self._config, name) for name in options.flags_of(type(self._config))}
        shown = {name: value for name, value in flags.items() if name not in options.HIDDEN_FLAGS}
        at_terminal = self._config.report and sys.stderr.isatty()  # whose user has just typed the settings
        fields = shown | effective | {"token": self._has_token}
        log.log(logging.DEBUG if at_terminal else logging.INFO, "settings", extra={"fields": fields})
        self._loaded = True
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a round
        gc.enable()
        sys.setswitchinterval(0.0005)  # the engine and the event loop hand the GIL to each other all the time

    def _host_settings(self) -> HostSettings:
        config = self._config
        check_variables(os.environ, [self._name])
        keys = config.token_file or os.environ.get(f"DRAFTWIRE_{self._name.upper()}_TOKEN")
        self._has_token = keys is not None
        tls = options.tls_config(config.tls_client_ca, config.tls_cert, config.tls_key)
        settings = HostSettings(
            listen=config.listen,
            metrics_listen=options.optional_address(config.metrics_listen),
            health_listen=options.optional_address(config.health_listen),
            stall_seconds=config.stall_seconds,
        )
        if isinstance(config, DrafterConfig):
            security = Security(keys, tls, pair_token=os.environ.get(PAIR_TOKEN))
            return replace(settings, security=security, drain_seconds=0)
        return replace(
            settings,
            security=Security(keys, tls, config.cors_origin or ()),
            http_listen=options.optional_address(config.http_listen),
            drain_seconds=config.drain_seconds,
            drain_delay_seconds=config.drain_delay,
            max_message_bytes=config.limits.max_grpc_message_bytes,
        )

    def run(self, serve: Callable[[Host[Any], Callable[[], T]], Awaitable[None]], load: Callable[[], T]) -> None:
        """Serve until a signal. The first drains, and a later SIGTERM or SIGINT ends the process."""
        settings = self._host_settings()
        host: Host[Any] = Host(
            settings, lambda: self.tell_parent(serving=host.addresses, tls=bool(settings.security.tls))
        )

        def on_signal(number: int) -> None:
            log.info("received %s", signal.Signals(number).name)
            if host.stopping.is_set() and number != signal.SIGHUP:  # a terminal that closes may send two
                _exit(128 + number)
            host.stopping.set()

        loop = asyncio.new_event_loop()
        for number in stop_signals():
            loop.add_signal_handler(number, on_signal, number)
        loop.run_until_complete(serve(host, load))
