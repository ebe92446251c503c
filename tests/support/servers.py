"""Real services on loopback ports: in this process, or as processes of their own."""

import asyncio
import contextlib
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
from draftwire_drafter import service as drafter_service
from draftwire_verifier.api import service as verifier_service
from draftwire_verifier.limits import Limits

ROOT = Path(__file__).parents[2]
DRAFTWIRE = str(Path(sys.executable).with_name("draftwire"))
ANY_PORT = "127.0.0.1:0"
START_SECONDS = 120  # a real model may have to be downloaded
CROWDED = Compute.here(threads=1024)  # competes with anything on this machine, however many cores it has
ONE_THREAD = {"threads": 1, "compute": CROWDED}

# grpc.aio wants one event loop in a process.
LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def on_loop(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return result


@contextlib.contextmanager
def held(engine):
    """Keeps an engine from its mail, so that all that comes meanwhile is read before its next step."""
    entered, release = threading.Event(), threading.Event()
    engine.queue.post(lambda: (entered.set(), release.wait(60)))
    assert entered.wait(30)
    try:
        yield
    finally:
        release.set()


def deliver(engine, stream, *commands):
    """Returns once the commands are in a held engine's mail."""
    before = engine.queue._inbox.qsize()
    stream.send(*commands)
    eventually(lambda: engine.queue._inbox.qsize() > before)


class Running:
    """A service that is up, by its addresses."""

    def __init__(self, addresses):
        self.address, self.addresses = addresses["grpc"], addresses
        self.url = f"http://{addresses.get('http')}"
        self.client = Client(self.address)
        self.http = httpx.Client(trust_env=False, timeout=60, verify=False)

    def samples(self):
        text = self.http.get(f"http://{self.addresses['metrics']}/metrics").text
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def metric(self, name, **labels):
        values = [
            s.value for s in self.samples() if s.name == f"draftwire_{name}" and labels.items() <= s.labels.items()
        ]
        assert values, f"there is no series {name} {labels}"
        return sum(values)

    def await_drafters(self, count=1):
        eventually(lambda: len(self.client.info().drafters) == count)
        return self

    def await_no_rows(self):
        eventually(lambda: self.metric("rows_active") == 0 and self.metric("kv_bytes") == 0)

    def disconnect(self):
        self.client.close()
        self.http.close()


class Hosted(Running):
    def __init__(self, serve, load, settings):
        self.host = Host(settings)
        self.ended = on_loop(serve(self.host, load))
        eventually(lambda: self.ended.done() or not self.host._refusal, START_SECONDS)
        if self.ended.done():
            self.ended.result()
        self.service = self.host.service()
        super().__init__(self.host.addresses)

    def stop(self):
        LOOP.call_soon_threadsafe(self.host.stopping.set)
        self.ended.exception(30)


class Process(Running):
    """A `draftwire` service with JSON logs in a file. `wait` must be called before it is used."""

    def __init__(self, log, arguments, environment=None, launcher=()):
        self.log = log
        with log.open("w") as file:
            variables = {f"DRAFTWIRE_{name}_LOG_FORMAT": "json" for name in ("DRAFTER", "VERIFIER")}
            self.process = subprocess.Popen(
                [*launcher, DRAFTWIRE, *arguments], stderr=file, env=os.environ | variables | (environment or {})
            )

    def records(self):
        return [json.loads(line) for line in self.log.read_text().splitlines(keepends=True) if line.endswith("}\n")]

    def wait(self):
        def serving():
            assert self.process.poll() is None, self.log.read_text()
            return [record for record in self.records() if record["message"] == "serving"]

        super().__init__(eventually(serving, START_SECONDS)[0])
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()


class Servers(contextlib.ExitStack):
    """Starts services, and stops them all at the end."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.count = folder, 0

    def own(self, server):
        self.callback(server.stop)
        if hasattr(server, "client"):
            self.callback(server.disconnect)
        return server

    def drafter(
        self, model, *, listen=ANY_PORT, folder=None, kv_bytes=1 << 30, disk_bytes=1 << 30, security=None, **more
    ):
        """`model` is a name or a provider. `more` are fields of DrafterConfig."""
        sizes = {"kv_budget": str(kv_bytes), "prefix_budget": "256MiB", "checkpoint_budget": str(disk_bytes)}
        more.setdefault("draft_vocabulary", more.pop("vocabulary_file", None))
        more.setdefault("quantization", "int8" if more.pop("int8", True) else "none")
        config = DrafterConfig(model=str(model), checkpoint_dir=folder, **{**ONE_THREAD, **sizes, **more})
        load = load_provider if isinstance(model, str) else lambda config: (config.model, model)
        host = HostSettings(listen, ANY_PORT, None, security or Security(), 0)
        return self.own(Hosted(drafter_service.serve, lambda: build_drafter(config, load), host))

    def verifier(
        self, model, drafter=None, *, plan=None, depth=..., fixed=True, timeout=math.inf, lookahead=False, **more
    ):
        """By default it drafts at a fixed depth and waits for every draft, so that counts replay.

        That depth is 4, or 0 with neither a drafter nor a plan; None states no cap.
        What is not named here in `more` is a field of VerifierConfig.
        """
        security, connect, decoder = more.pop("security", None), more.pop("connect", True), more.pop("decoder", None)
        host = HostSettings(
            ANY_PORT, ANY_PORT, ANY_PORT, security or Security(), more.pop("drain", 0), more.pop("stall", 120)
        )
        for name, flag in (("kv_bytes", "kv_budget"), ("prefix_bytes", "prefix_budget"), ("tap_bytes", "tap_buffer")):
            if name in more:
                more[flag] = str(more.pop(name))
        if token := more.pop("link_token", None):
            self.count += 1
            more["drafter_token_file"] = self.folder / f"token-{self.count}"
            more["drafter_token_file"].write_text(token)
        if tls := more.pop("link_tls", None):
            more |= {f"drafter_tls_{part}": path for part, path in vars(tls).items()}
        limits = more.setdefault("limits", Limits())
        depth = (4 if drafter or plan else 0) if depth is ... else depth
        flags = {
            "model": str(model),
            "drafter": getattr(drafter, "address", drafter),
            "plan": plan and json.dumps(plan),
            "max_draft_tokens": depth,
            "fixed_depth": fixed,
            "draft_timeout": "auto" if timeout is None else str(timeout),
            "lookahead": None if plan else lookahead,
            "adapter": [f"{name}={source}" for name, source in more.pop("adapters", {}).items()],
            "max_rows": limits.max_rows,
            "max_waiting": limits.max_waiting_requests,
            "idle_row_seconds": limits.idle_row_seconds,
        }
        config = VerifierConfig(**{**ONE_THREAD, **flags, **more})
        load = (lambda files, config: decoder) if decoder else load_target
        server = self.own(Hosted(verifier_service.serve, lambda: build_verifier(config, load), host))
        if connect and server.service.info().plan.mode != "disabled":
            eventually(lambda: server.service.info().drafters)
        return server

    def process(self, command, *arguments, environment=None):
        ports = ["--listen", ANY_PORT, "--metrics-listen", ANY_PORT] + ["--http-listen", ANY_PORT] * (
            command == "verifier"
        )
        return self.command([command, *ports, "--threads", "1", *map(str, arguments)], environment)

    def command(self, arguments, environment=None, launcher=()):
        self.count += 1
        return self.own(Process(self.folder / f"{arguments[0]}-{self.count}.log", arguments, environment, launcher))


def run(*arguments, environment=None, **options):
    """The `draftwire` command, run to its end."""
    command = [DRAFTWIRE, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=200, env=os.environ | (environment or {}), **options
    )


def one_line_failure(result):
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.stderr.startswith("error: ")
    return result.stderr


def tool(name):
    """The path of a program that a test drives. A user may lack it; CI may not."""
    path = shutil.which(name)
    assert path or not os.environ.get("REQUIRE_TOOLS"), f"{name} is not installed"
    return path or pytest.skip(f"{name} is not installed")
