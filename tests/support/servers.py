"""Start real Draftwire services on loopback ports, in this process or as subprocesses."""

import asyncio
import contextlib
import functools
import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from draftwire import Client
from draftwire.compute import Compute
from draftwire.serving.host import Host, HostSettings
from draftwire.serving.security import Security
from draftwire_cli.services.build import build_drafter, build_verifier, load_provider, load_target
from draftwire_cli.services.config import DrafterConfig, VerifierConfig
from draftwire_cli.services.loaders import build_registry
from draftwire_drafter import service as drafter_service
from draftwire_verifier.api import service as verifier_service
from draftwire_verifier.limits import Limits

ROOT = Path(__file__).parents[2]
DRAFTWIRE = str(Path(sys.executable).with_name("draftwire"))
ANY_PORT = "127.0.0.1:0"
START_SECONDS = 120  # a real model may have to be downloaded
ALL_CORES = Compute.here(threads=1024)  # shares cores with any other service on this machine, however many it has
ONE_THREAD = {"threads": 1, "compute": ALL_CORES}
SIZE_FLAGS = ("kv_budget", "prefix_budget", "checkpoint_budget", "tap_buffer")

# grpc.aio supports one event loop per process.
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def submit_coroutine(coroutine):
    """Run a coroutine on the shared event loop, and return its future."""
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP)


def eventually(condition, seconds=30):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def engine_paused(engine):
    """Block an engine's compute thread. It reads every message queued meanwhile before its next step."""
    paused = threading.Event()
    resume = threading.Event()
    engine.queue.post(lambda: (paused.set(), resume.wait(60)))
    assert paused.wait(30)
    try:
        yield
    finally:
        resume.set()


def send_to_paused_engine(engine, stream, *commands):
    """Send commands, and wait until they are in the paused engine's queue."""
    num_queued = engine.queue._inbox.qsize()
    stream.send(*commands)
    eventually(lambda: engine.queue._inbox.qsize() > num_queued)


class RunningService:
    """The addresses of a running service, with a gRPC and an HTTP client for it."""

    def __init__(self, addresses):
        self.addresses = addresses
        self.address = addresses["grpc"]
        self.url = f"http://{addresses.get('http')}"
        self.client = Client(self.address)
        self.http = httpx.Client(base_url=f"http://{addresses.get('http')}", trust_env=False, timeout=60, verify=False)

    def metric_samples(self):
        text = self.http.get(f"http://{self.addresses['metrics']}/metrics").text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        """Return the sum of the series `draftwire_<name>` that have these labels."""
        samples = [sample for sample in self.metric_samples() if sample.name == f"draftwire_{name}"]
        values = [sample.value for sample in samples if labels.items() <= sample.labels.items()]
        assert values, f"there is no series {name} {labels}"
        return sum(values)

    def wait_for_drafters(self, count=1):
        eventually(lambda: len(self.client.info().drafters) == count)
        return self

    def wait_for_no_rows(self):
        eventually(lambda: self.metric("rows_active") == 0 and self.metric("kv_bytes") == 0)

    def disconnect(self):
        self.client.close()
        self.http.close()


class InProcessService(RunningService):
    """A service that runs on this process's event loop."""

    def __init__(self, serve, load, settings):
        self.host = Host(settings)
        self.ended = submit_coroutine(serve(self.host, load))
        eventually(lambda: self.ended.done() or not self.host._refusal, START_SECONDS)
        if self.ended.done():
            self.ended.result()
        self.service = self.host.service()
        super().__init__(self.host.addresses)

    def stop(self):
        LOOP.call_soon_threadsafe(self.host.stopping.set)
        self.ended.exception(30)


class SubprocessService(RunningService):
    """A `draftwire` process that writes JSON logs to a file. Call `wait` before using it."""

    def __init__(self, log, arguments, environment=None, launcher=()):
        self.log = log
        self._service = "drafter" if arguments[0] == "drafter" else "verifier"
        with log.open("w") as file:
            variables = {f"DRAFTWIRE_{name}_LOG_FORMAT": "json" for name in ("DRAFTER", "VERIFIER")}
            self.process = subprocess.Popen(
                [*launcher, DRAFTWIRE, *arguments], stderr=file, env=os.environ | variables | (environment or {})
            )

    def log_records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines(keepends=True) if line.endswith("}\n")]

    def wait(self):
        """Wait until the process logs that it is serving, and connect to it."""

        def serving_records():
            assert self.process.poll() is None, self.log.read_text()
            return [
                record
                for record in self.log_records()
                if record["message"] == "serving" and record["service"] == self._service
            ]

        super().__init__(eventually(serving_records, START_SECONDS)[0])
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()


def _sizes_as_text(flags):
    return {name: str(value) if name in SIZE_FLAGS else value for name, value in flags.items()}


class Servers(contextlib.ExitStack):
    """Starts services, and stops them all on exit. Settings have the names of the flags; a size may be an int."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._file_numbers = itertools.count(1)

    def add(self, server):
        """Stop this server on exit too."""
        self.callback(server.stop)
        if hasattr(server, "client"):
            self.callback(server.disconnect)
        return server

    def drafter(self, model, *, listen=ANY_PORT, security=None, **flags):
        """Start a drafter in this process. `model` is a name or a provider; `flags` are fields of DrafterConfig."""
        defaults = ONE_THREAD | {"kv_budget": "1GiB", "prefix_budget": "256MiB", "checkpoint_budget": "1GiB"}
        config = DrafterConfig(model=str(model), **_sizes_as_text(defaults | flags))
        load = load_provider if isinstance(model, str) else lambda config: (config.model, model)
        host = HostSettings(listen, ANY_PORT, None, security or Security(), 0)
        return self.add(InProcessService(drafter_service.serve, lambda: build_drafter(config, load), host))

    def verifier(self, model, drafter=None, *, decoder=None, security=None, wait_for_drafter=True, **flags):
        """Start a verifier in this process. It runs `decoder`, if given, instead of loading the model's weights.

        `flags` are fields of VerifierConfig; see `_verifier_config` for their defaults.
        """
        config = self._verifier_config(model, drafter, **flags)
        security = security or Security()
        timeouts = config.drain_seconds, config.stall_seconds
        host = HostSettings(ANY_PORT, ANY_PORT, ANY_PORT, security, *timeouts, config.limits.max_grpc_message_bytes)
        load = (lambda files, config: decoder) if decoder else load_target
        build = functools.partial(build_registry, config, lambda each: build_verifier(each, load))
        server = self.add(InProcessService(verifier_service.serve, build, host))
        server.registry, server.service = server.service, server.service.models[0].verifier
        if wait_for_drafter and server.service and server.service.info().plan.mode != "disabled":
            eventually(lambda: server.service.info().drafters)
        return server

    def _verifier_config(
        self,
        model,
        drafter,
        *,
        plan=None,
        draft_timeout=math.inf,
        lookahead=False,
        adapters=None,
        drafter_token=None,
        drafter_tls=None,
        **flags,
    ):
        """Build a config that by default drafts at a fixed depth and waits for every draft, so that counts repeat.

        That depth is 4, or 0 with neither a drafter nor a plan. The named arguments take Python values where the
        flags take text or files.
        """
        limits = flags.setdefault("limits", Limits())
        defaults = ONE_THREAD | {
            "model": str(model),
            "drafter": getattr(drafter, "address", drafter),
            "plan": plan and json.dumps(plan),
            "max_draft_tokens": 4 if drafter or plan else 0,
            "fixed_depth": True,
            "draft_timeout": str(draft_timeout),
            "lookahead": None if plan else lookahead,
            "adapter": [f"{name}={source}" for name, source in (adapters or {}).items()],
            "drain_seconds": 0,
            "weight_cache_budget": "0",
            "max_rows": limits.max_rows,
            "max_waiting": limits.max_waiting_requests,
            "idle_row_seconds": limits.idle_row_seconds,
        }
        if drafter_token:
            flags["drafter_token_file"] = self._folder / f"token-{next(self._file_numbers)}"
            flags["drafter_token_file"].write_text(drafter_token)
        if drafter_tls:
            flags |= {f"drafter_tls_{name}": path for name, path in vars(drafter_tls).items()}
        return VerifierConfig(**_sizes_as_text(defaults | flags))

    def process(self, command, *arguments, environment=None):
        """Start `draftwire drafter` or `draftwire verifier` on free ports, with one thread."""
        ports = ["--listen", ANY_PORT, "--metrics-listen", ANY_PORT]
        if command == "verifier":
            ports += ["--http-listen", ANY_PORT]
        return self.command([command, *ports, "--threads", "1", *map(str, arguments)], environment)

    def command(self, arguments, environment=None, launcher=()):
        """Start `draftwire` with exactly these arguments."""
        log = self._folder / f"{arguments[0]}-{next(self._file_numbers)}.log"
        return self.add(SubprocessService(log, arguments, environment, launcher))


def run_draftwire(*arguments, environment=None, **options):
    """Run the `draftwire` command to its end, and capture its output."""
    command = [DRAFTWIRE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | (environment or {}), **options
    )


def one_line_error(result):
    """Assert that a command failed with a single `error:` line, and return that line."""
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("error: ")
    return result.stderr


def require_program(name):
    """Return the path of an external program. Skip the test if it is missing, or fail if REQUIRE_TOOLS is set."""
    path = shutil.which(name)
    assert path or not os.environ.get("REQUIRE_TOOLS"), f"{name} is not installed"
    return path or pytest.skip(f"{name} is not installed")
