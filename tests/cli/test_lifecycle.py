"""`serve` outlives its drafter, logs never block, and a shutdown finishes what it started."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import time

import httpx
import psutil
import pytest

from draftwire.inputs.address import Address
from draftwire.verify import Open, Step
from draftwire_cli.pair import reserve_address
from support.servers import DRAFTWIRE, LOOP, RunningService, eventually, one_line_error, run_draftwire

PORTS = [f"--{name}=127.0.0.1:0" for name in ("listen", "http-listen", "metrics-listen")]
PROVIDER = """
import os, pathlib
from draftwire.lookup import NgramProvider

class Flaky(NgramProvider):
    def __init__(self):
        if not pathlib.Path(__file__).with_name("mended").exists():
            os._exit(7)
        super().__init__()
"""


def messages(served, service):
    return [record["message"] for record in served.log_records() if record["service"] == service]


def child(served, name):
    return next(each for each in psutil.Process(served.process.pid).children() if name in each.cmdline())


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_a_drafter_that_fails_to_load_is_tried_again_while_the_verifier_serves(servers, tiny, tmp_path):
    (tmp_path / "flaky.py").write_text(PROVIDER)
    served = servers.command(["serve", tiny, *PORTS, "--draft-model=flaky:Flaky"], {"PYTHONPATH": str(tmp_path)}).wait()
    assert served.client.generate("x", max_tokens=2).token_ids
    eventually(lambda: len(messages(served, "serve")) >= 2)
    expected = "serving without the drafter, which starts again in {} s: the drafter exited with status 7"
    assert messages(served, "serve")[:2] == [expected.format(1), expected.format(2)]
    (tmp_path / "mended").touch()
    eventually(lambda: served.client.info().drafters, 60)
    served.disconnect()

    child(served, "verifier").kill()
    assert served.process.wait(30) == 128 + signal.SIGKILL
    assert messages(served, "serve")[-1] == "the verifier was ended by SIGKILL; is there enough memory?"


def test_a_drafter_name_that_is_plainly_wrong_is_refused(tiny):
    result = run_draftwire("serve", tiny, *PORTS, "--draft-model=no_such_module:Class", "--log-level=error")
    assert "no_such_module" in one_line_error(result)


def test_a_stopped_drafter_does_not_outlive_a_killed_serve(servers, tiny):
    served = servers.command(["serve", tiny, *PORTS, "--draft-model=ngram"])
    eventually(lambda: "serving" in messages(served, "drafter"), 120)
    (drafter := child(served, "drafter")).suspend()
    descendants = psutil.Process(served.process.pid).children(recursive=True)
    served.process.kill()
    assert drafter in descendants
    eventually(lambda: not any(map(is_running, descendants)))


def test_sighup_drains_and_says_so(servers, tiny):
    served = servers.command(["serve", tiny, *PORTS], launcher=["env", "--default-signal=HUP"]).wait()
    pieces = served.client.stream("x", max_tokens=400, ignore_eos=True)
    next(pieces)
    served.process.send_signal(signal.SIGHUP)
    assert [*pieces][-1].finish_reason == "length"
    assert served.process.wait(30) == 0 and "draining" in messages(served, "verifier")
    served.disconnect()


@pytest.mark.slow
def test_a_log_that_nobody_reads_stops_nothing(tiny):
    addresses = {kind: reserve_address() for kind in ("grpc", "http", "metrics")}
    ports = [
        "--listen",
        addresses["grpc"],
        "--http-listen",
        addresses["http"],
        "--metrics-listen",
        addresses["metrics"],
    ]
    with subprocess.Popen([DRAFTWIRE, "verifier", "--model", tiny, *ports], stderr=subprocess.PIPE) as process:
        fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, os.sysconf("SC_PAGE_SIZE"))
        verifier = RunningService(addresses)
        try:

            def is_healthy():
                with contextlib.suppress(httpx.TransportError):
                    return verifier.http.get("/health").is_success

            eventually(is_healthy, 120)
            assert all(verifier.http.get("/v1/models").is_success for _ in range(4500))
            assert 0 < verifier.metric("log_lines_dropped_total") < 500
            assert verifier.client.generate("x", max_tokens=2).token_ids
            process.terminate()
            assert process.wait(20) == 0
        finally:
            process.kill()
            verifier.disconnect()


@pytest.mark.slow
def test_a_drain_waits_for_a_whole_answer_that_is_still_being_read(servers, tiny):
    verifier = servers.verifier(tiny, drain_seconds=30)
    body = json.dumps({"prompt": "x", "n": 48, "logprobs": 20, "max_tokens": 300, "ignore_eos": True})
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(Address.parse(verifier.addresses["http"]))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        first = connection.recv(1)
        LOOP.call_soon_threadsafe(verifier.host.stopping.set)
        time.sleep(3)  # longer than the two seconds that last writes get
        assert not verifier.ended.done()
        with connection.makefile("rb") as rest:
            assert len(json.loads((first + rest.read()).partition(b"\r\n\r\n")[2])["choices"]) == 48


def test_an_idle_verify_row_does_not_hold_the_drain(servers, tiny):
    verifier = servers.verifier(tiny, drain_seconds=600)
    with verifier.client.verify() as stream:
        stream.send(Open(1, [5]), Step(1, [6]))
        assert not stream.receive(20).error and not stream.receive(20).error
        assert verifier.registry.busy()
        LOOP.call_soon_threadsafe(verifier.host.stopping.set)
        verifier.ended.result(30)
