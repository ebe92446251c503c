"""The `draftwire` command, as a user runs it."""

import contextlib
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
from typing import get_args
from xml.etree import ElementTree

import psutil
import pytest

from draftwire import Client, DraftwireError
from draftwire.lookup import NgramProvider
from draftwire_cli import options, pair
from draftwire_cli.connection import _await_handshake
from draftwire_cli.pair import reserve_address
from draftwire_cli.services.config import VerifierConfig
from support.servers import DRAFTWIRE, engine_paused, eventually, one_line_error, require_program, run_draftwire


def test_generate_starts_a_pair_and_prints_one_json_object(plain, tiny, tiny_draft):
    sampled = ["--temperature", 0.7, "--seed", 3, "--max-tokens", 40]
    flags = ["--model", tiny, "--draft-model", tiny_draft, "--fixed-depth", "--json", *sampled]
    result = run_draftwire("generate", "Hello [bold]", *flags, environment={"DRAFTWIRE_VERIFIER_DRAFT_TIMEOUT": "inf"})
    answer, expected = (
        json.loads(result.stdout),
        plain.client.generate("Hello [bold]", temperature=0.7, seed=3, max_tokens=40),
    )
    assert [answer[name] for name in ("text", "token_ids", "finish_reason", "seed")] == [
        expected.text,
        expected.token_ids,
        expected.finish_reason,
        3,
    ]
    assert set(answer["speculation"]) == {"rounds", "drafted", "accepted"} and answer["speculation"]["accepted"] > 0
    assert result.stderr == ""


def test_a_pipe_gets_plain_text_and_a_terminal_gets_colour_and_no_control_codes(pair):
    command = [DRAFTWIRE, "generate", "Hello", "--address", pair.address, "--max-tokens", "200"]
    expected = pair.client.generate("Hello", max_tokens=200).text
    piped = subprocess.run(command, capture_output=True)
    assert piped.stdout.decode() == expected + "\n"
    assert re.search(r"tokens/s \| accepted length \d\.\d+ .* handoff \d+\.\d+ ms", piped.stderr.decode())

    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdout=theirs, env={"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert b"\x1b[32m" in shown
    assert re.search("[\x00-\x08]", expected)
    assert not re.search("[\x00-\x08\x1b]", re.sub(r"\x1b\[(32|0)m", "", shown.decode()))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_generate(tiny, number):
    command = [DRAFTWIRE, "generate", "x", "--model", tiny, "--draft-model", "ngram"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as parent:
        eventually(lambda: len(parent.children()) == 2)
        children = parent.children()
        parent.send_signal(number)
        assert "Traceback" not in parent.communicate()[1]

    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    eventually(lambda: not any(map(running, children)))


@pytest.mark.slow
def test_serve_runs_two_processes_restarts_the_drafter_and_stops_both_though_it_is_frozen(servers, tiny, capfd):
    variables = {f"DRAFTWIRE_{name}_METRICS_LISTEN": "127.0.0.1:0" for name in ("DRAFTER", "VERIFIER")}
    flags = [tiny, "--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0", "--max-context", "99"]
    flags += ["--draft-model", "ngram"]
    served = servers.command(["serve", *flags], variables | {"DRAFTWIRE_DRAFTER_LISTEN": reserve_address()})

    def starts(service):
        return [
            record for record in served.log_records() if (record["service"], record["message"]) == (service, "serving")
        ]

    address = eventually(lambda: starts("verifier") and starts("drafter") and starts("verifier"), 120)[0]["grpc"]
    assert run_draftwire("health", address).stdout == "SERVING\n"
    with Client(address) as client:
        assert client.info().max_context == 99
        assert eventually(lambda: client.info().drafters)[0].model == "ngram"
    (drafter,) = (child for child in psutil.Process(served.process.pid).children() if "drafter" in child.cmdline())
    drafter.kill()
    eventually(lambda: len(starts("drafter")) == 2, 120)
    children = psutil.Process(served.process.pid).children()
    next(child for child in children if "drafter" in child.cmdline()).suspend()
    served.process.terminate()
    assert served.process.wait(60) == 0
    assert len(children) == 2 and not any(child.is_running() for child in children)
    assert f"http://{starts('verifier')[0]['http']}/v1\n" in capfd.readouterr().out


def test_auto_starts_no_drafter_for_prompt_lookup(servers, tiny):
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "http-listen", "metrics-listen")]
    served = servers.command(["serve", tiny, *ports, "--fixed-depth"]).wait()
    answer = served.client.generate([7] * 20, max_tokens=40, logit_bias={7: 100})
    assert answer.token_ids == [7] * 40 and answer.speculation.accepted > 30
    assert served.client.info().plan.mode == "disabled"
    assert len(psutil.Process(served.process.pid).children()) == 1
    assert "auto chose prompt lookup" in served.log.read_text()
    served.disconnect()


def test_a_refused_handshake_is_an_error_at_once(servers, plain):
    class Deep(NgramProvider):
        def target_tap_layers(self, target):
            return (99,)

    with pytest.raises(DraftwireError, match="layer 99"):
        _await_handshake(plain.client, servers.drafter(Deep()).address, None)


def test_chat_keeps_the_conversation(pair):
    def answer(*texts):
        roles = ["system", "user", "assistant", "user"]
        messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
        return pair.client.generate(messages, max_tokens=12).text

    command = [DRAFTWIRE, "chat", "--address", pair.address, "--system", "Be brief.", "--max-tokens", "12"]
    result = subprocess.run(command, input=b"One\n\nTwo\r\n/retry\n/clear\nTwo\n/exit\nThree", capture_output=True)
    first = answer("Be brief.", "One")
    second = answer("Be brief.", "One", first, "Two")
    assert result.stdout.decode() == "".join(
        f"{text}\n" for text in (first, second, second, answer("Be brief.", "Two"))
    )
    assert result.stderr.count(b"tokens/s | accepted length") == 4


def test_chat_forgets_the_earliest_turn_when_the_context_is_full(plain):
    result = run_draftwire(
        "chat", "--address", plain.address, "--max-tokens", 4, input=f"{'A' * 300}\n{'B' * 300}\n{'C' * 600}\n"
    )
    assert result.stderr.count("the first after") == result.stderr.count("the earliest turn is forgotten") == 2
    assert result.returncode == 1 and "context length is 512" in result.stderr


def test_ctrl_c_in_chat_stops_one_answer(servers, tiny):
    server = servers.verifier(tiny)
    ours, theirs = pty.openpty()
    command = [DRAFTWIRE, "chat", "--address", server.address, "--max-tokens", "5"]
    command = ["env", "--default-signal=INT", *command]  # a suite that runs in the background has it ignored
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as chat,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)

        def expect(text):
            shown = b""
            while text not in shown:
                shown += terminal.read(1)

        expect(b"\n> ")
        with engine_paused(server.service.engine):
            terminal.write(b"One\n")
            eventually(server.registry.busy)
            chat.send_signal(signal.SIGINT)
            expect(b"stopped after 0 tokens")
        expect(b"\n> ")
        terminal.write(b"Two\n")
        expect(b"the first after")
        expect(b"\n> ")
        terminal.write(b"\x04")
        assert chat.wait(30) == 0
    server.wait_for_no_rows()


@pytest.mark.parametrize(("redirect", "said"), [(">&-", "tokens/s"), ("| true", ""), (">/dev/full", "No space left")])
def test_an_output_that_is_closed_or_full_gives_no_traceback(pair, redirect, said):
    command = ["sh", "-c", f'"$@" {redirect}', "sh", DRAFTWIRE, "generate", "x", "--address", pair.address]
    errors = subprocess.run(command, capture_output=True, text=True).stderr
    assert said in errors and len(errors.splitlines()) == bool(said)


@pytest.mark.slow
def test_running_out_of_memory_as_a_model_loads_says_so(tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import draftwire_cli.services.build as b\nb.build_verifier = lambda *given: bytearray(1 << 60)"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    result = run_draftwire("generate", "x", "--model", tiny, "--draft-model", "none", environment={"PYTHONPATH": path})
    assert "the verifier ran out of memory" in one_line_error(result)


@pytest.mark.slow
def test_usage_errors_print_one_line(pair, tiny, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "'nobody/no-such-model'" in one_line_error(
        run_draftwire("generate", "x", "--model", "nobody/no-such-model", environment=offline)
    )
    assert "no config.json" in one_line_error(
        run_draftwire(
            "verifier",
            "--model",
            tmp_path,
            "--listen",
            "127.0.0.1:0",
            "--http-listen",
            "off",
            "--metrics-listen",
            "off",
        )
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        for flags in (
            ["--listen", address, "--metrics-listen", "off"],
            ["--listen", "127.0.0.1:0", "--metrics-listen", address],
        ):
            assert f"cannot listen on {address}: address already in use" in one_line_error(
                run_draftwire("drafter", "--model", tiny, *flags)
            )
    assert "already in use" in one_line_error(
        run_draftwire("drafter", "--model", tiny, "--listen", pair.address, "--metrics-listen", "off")
    )
    for command in (["generate", "x", "--address"], ["health"], ["conform"]):
        assert f"{address} is unavailable" in one_line_error(run_draftwire(*command, address))
    assert "not an address" in one_line_error(run_draftwire("health", "localhost"))
    assert "context length is 512" in one_line_error(
        run_draftwire("generate", "-", "--address", pair.address, input="word " * 999)
    )
    assert "mode: must be one of" in one_line_error(
        run_draftwire("generate", "x", "--model", tiny, "--plan", '{"mode": "fast"}')
    )


def test_without_the_kernels_the_torch_ops_serve_and_say_so(servers, tiny, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nsys.modules['draftwire.runtime.backends.cpu._kernels'] = None\n"
    )
    verifier = servers.process("verifier", "--model", tiny, environment={"PYTHONPATH": str(tmp_path)}).wait()
    assert "the CPU kernels are not built" in verifier.log.read_text()
    assert not verifier.client.info().exact and verifier.client.generate("x", max_tokens=2).token_ids


def test_help_and_the_parent_of_a_pair_import_nothing_slow():
    check = "import sys, draftwire_cli.main as m; m.app(['--help'], standalone_mode=False)"
    subprocess.run(
        [sys.executable, "-c", f"{check}; assert not {{'torch', 'grpc', 'numpy', 'tokenizers'}} & set(sys.modules)"],
        check=True,
        capture_output=True,
    )


def test_bench_compares_both_ways_and_reports_three_ways(pair, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("One.\nTwo <b>.\nThree.\n")
    outputs = ["--output", tmp_path / "bench.json", "--plot", tmp_path / "bench.svg"]
    result = run_draftwire(
        "bench",
        "--address",
        pair.address,
        "--prompts",
        prompts,
        "--max-tokens",
        24,
        "--concurrency",
        1,
        "--concurrency",
        2,
        *outputs,
    )
    assert result.returncode == 0, result.stderr
    cases = json.loads((tmp_path / "bench.json").read_text())["cases"]
    assert [(case["concurrency"], case["identical"], case["accepted"] > 0) for case in cases] == [
        (1, True, True),
        (2, True, True),
    ]
    assert all(case["speedup"] == pytest.approx(case["speculative_rate"] / case["plain_rate"]) for case in cases)
    assert f"{cases[0]['speedup']:.2f}x" in result.stdout and "Does speculation pay with 2 at once?" in result.stdout
    assert len(ElementTree.parse(tmp_path / "bench.svg").findall("{*}rect")) == 5


def test_grpcurl_lists_and_calls_by_reflection(pair, drafter):
    def grpcurl(*arguments):
        return subprocess.check_output([require_program("grpcurl"), "-plaintext", *arguments], text=True)

    assert "draftwire.v1.DrafterService" in grpcurl(drafter.address, "list")
    assert "draftwire.v1.VerifierService.Generate" in grpcurl(pair.address, "list", "draftwire.v1.VerifierService")
    output = grpcurl("-d", '{"prompt": "Hi", "max_tokens": 9}', pair.address, "draftwire.v1.VerifierService/Generate")
    replies = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert [
        token for reply in replies for token in reply.get("tokenIds") or reply["token_ids"]
    ] == pair.client.generate("Hi", max_tokens=9).token_ids


def test_serve_hands_on_every_flag_that_can_be_turned_off():
    flags = options.flags_of(VerifierConfig)
    negatable = [name for name, flag in flags.items() if get_args(flag.annotation)[0] == bool | None]
    assert "generation_config" in negatable
    for name in negatable:
        assert pair._arguments(name, False) == [f"--no-{name.replace('_', '-')}"]


def test_generate_shows_a_bar_for_a_slow_prompt_only_on_a_terminal(servers, tiny):
    server = servers.verifier(tiny, prefix_budget=0)
    cost = server.service.engine.drafting.cost
    cost.per_position, cost.observe = 0.05, lambda *_: None
    command = [DRAFTWIRE, "generate", "Tell me more. " * 20, "--address", server.address, "--max-tokens", "2"]
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=theirs, env={"TERM": "xterm"}):
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                shown += data
    assert re.search(r"\d+ of \d+ tokens, 0 reused, 0:00:\d\d left", shown.decode())
    assert b"reused" not in subprocess.run(command, capture_output=True).stderr
