"""The command as users of other servers type it: flags, pipes, `chat`'s commands, `models` and `pull`."""

import contextlib
import io
import json
import os
import pty
import random
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from rich.cells import cell_len
from rich.console import Console
from typer.testing import CliRunner

from draftwire import DraftwireError, progress
from draftwire.sources.files import ModelFiles
from draftwire.sources.hub import repository
from draftwire_cli import terminal
from draftwire_cli.main import app
from support.gguf_files import write_gguf
from support.models import write_model
from support.ollama_store import LIBRARY, Store
from support.servers import DRAFTWIRE, one_line_error, run_draftwire


def invoke(*arguments, **options):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False, **options)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("serve --ctx-size 4096", "use --max-context"),
        ("serve x -c 4096", "use --max-context"),
        ("serve --api-key=secret", "use --token-file FILE"),
        ("serve -md x.gguf", "use --draft-model"),
        ("verifier --port 1", "use --http-listen"),
        ("chat --host h", "use --address"),
        ("chat --max-model-len 9", "--max-context of `draftwire serve`"),
        ("generate x -ngl 99", "use --device cuda"),
        ("generate say hello", "in quotes"),
        ("serve --port 1 --http-listen off", "not both"),
        ("bench a -m b", "give the model once"),
    ],
)
def test_another_servers_flag_is_answered_with_ours(arguments, advice):
    with pytest.raises(DraftwireError) as caught:
        invoke(*arguments.split())
    assert advice in caught.value.message and "secret" not in caught.value.message


def test_help_has_every_flag_whole_at_80_columns():
    shown = invoke("serve", "-h", terminal_width=80).output
    assert "--yarn-original-context" in shown and "-m, --model" in shown and "…" not in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_the_shell_completes_commands_and_flags():
    def complete(words):
        variables = {"_DRAFTWIRE_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
        return run_draftwire(environment=variables).stdout.split()

    assert complete("draftwire pu") == ["pull"] and complete("draftwire serve --max-c") == ["--max-context"]


@pytest.mark.slow
def test_a_second_server_needs_only_a_port_of_its_own(servers, tiny):
    with contextlib.ExitStack() as taken:
        for port in (50051, 9464):
            with contextlib.suppress(OSError):
                taken.enter_context(socket.create_server(("127.0.0.1", port)))
        served = servers.command(["serve", "-m", tiny, "--host", "localhost", "--port", "0"]).wait()
        assert served.client.generate("x", max_tokens=1).token_ids and served.metric("requests_total") == 1
        served.disconnect()
        failed = run_draftwire("serve", tiny, "--port", served.url.rpartition(":")[2])
    assert "choose another with --http-listen" in one_line_error(failed)


def test_generate_joins_piped_text_with_its_question_after_a_system_prompt(plain, tiny):
    flags = ["--address", plain.address, "--system", "Be brief.", "--max-tokens", 12, "--json"]
    result = json.loads(run_draftwire("generate", tiny, "Why?", *flags, input="Some text\n").stdout)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Some text\n\nWhy?"}]
    expected = plain.client.generate(messages, max_tokens=12)
    assert (result["token_ids"], result["usage"]["prompt_tokens"]) == (expected.token_ids, expected.usage.prompt_tokens)


def test_chat_saves_and_loads_and_keeps_its_commands_from_the_model(plain, tmp_path):
    def chat(*lines):
        flags = ["--address", plain.address, "--max-tokens", 6]
        return run_draftwire("chat", *flags, input="\n".join(lines), cwd=tmp_path)

    first = chat("/system Be brief.", "/sett x", "/etc/hosts?", "/save a.json")
    assert first.stderr.count("the first after") == first.stderr.count("/save FILE") == 1
    saved = (tmp_path / "a.json").read_text()
    (tmp_path / "a.json").write_text(saved.replace("\n", "\r\n"), encoding="utf-16")
    assert chat("/load a.json", " /think", "/save a.json").returncode == 0
    *asked, answer = json.loads((tmp_path / "a.json").read_text())["messages"]
    assert asked == [*json.loads(saved)["messages"], {"role": "user", "content": "/think"}]
    assert [each["content"] for each in asked[:2]] == ["Be brief.", "/etc/hosts?"]
    assert answer["content"] == plain.client.generate(asked, max_tokens=6).text
    (tmp_path / "notes.json").write_text('{"keep": 1}')
    assert "is not a saved chat" in one_line_error(chat("/save notes.json"))
    assert "is not a chat" in one_line_error(chat("/load notes.json"))
    assert (tmp_path / "notes.json").read_text() == '{"keep": 1}'


def test_chat_brings_back_the_lines_of_an_earlier_run(plain, tmp_path):
    def run(keys):
        ours, theirs = pty.openpty()
        command, variables = [DRAFTWIRE, "chat", "--address", plain.address], {"XDG_STATE_HOME": str(tmp_path)}
        with (
            subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | variables),
            open(ours, "r+b", 0) as screen,
        ):
            os.close(theirs)
            shown = b""
            for count, typed in enumerate((keys, b"\x04"), start=1):
                while shown.count(b"\n> ") < count:
                    shown += screen.read(1)
                screen.write(typed)
            with contextlib.suppress(OSError):
                screen.read()
        return shown

    run(b"/system Remember me\n")
    assert b"The system prompt is set" in run(b"\x1b[A\n")
    assert (tmp_path / "draftwire/history").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("seed", range(20))
def test_words_are_wrapped_whole_however_the_stream_cuts_them(seed):
    rng = random.Random(seed)
    text = "".join("x" * rng.randint(1, 19) + rng.choice("   \n") for _ in range(60))
    screen = io.StringIO()
    wrapper = terminal._WordWrapper(Console(file=screen, force_terminal=True, width=20))
    for piece in re.findall(f"(?s).{{1,{rng.randint(1, 9)}}}", text):
        wrapper.write(piece)
    wrapper.flush()
    assert screen.getvalue().split() == text.split()
    assert max(map(cell_len, screen.getvalue().splitlines())) <= 20


@pytest.fixture
def machine(hub, tiny, tiny_draft, tmp_path, monkeypatch):
    """A Hub with some models, an empty cache, and Ollama's store with one model."""
    (files := tmp_path / "gguf").mkdir()
    gguf = Path(write_gguf(tiny, files / "tiny-F32.gguf"))
    shutil.copy(gguf, files / "tiny-Q8_0.gguf")
    other = write_model(tmp_path / "other", "olmo")
    for name, folder in {"tiny": tiny, "draft": tiny_draft, "tiny-GGUF": files, "other": other}.items():
        hub.push(f"org/{name}", folder)
    (tmp_path / "ollama").mkdir()
    store = Store(tmp_path / "ollama")
    store.write(f"{LIBRARY}/tiny/1b", store.manifest(model=gguf.read_bytes()))
    store.write(f"{LIBRARY}/broken/latest", {})
    monkeypatch.setenv("OLLAMA_MODELS", str(store.folder))
    return gguf


def test_pull_fetches_what_then_runs_offline_and_models_lists_it(machine, hub, monkeypatch):
    reports = []
    monkeypatch.setattr(progress, "_listener", reports.append)
    monkeypatch.setattr(progress, "_INTERVAL_SECONDS", 0)
    invoke("pull", "org/tiny", "org/tiny-GGUF:F32", "org/other", "--draft-model", "org/draft")
    assert any(each.label.endswith("GB of org/draft") and each.fraction == 1 for each in reports)
    hub.down = True
    repository.cache_clear()
    listed = {each.pop("name"): each for each in json.loads(invoke("models", "--json").stdout)["models"]}
    assert listed.pop("ollama:broken:latest")["runs"].startswith("no: ")
    assert {name: each["runs"] for name, each in listed.items()} == {
        **dict.fromkeys(("ollama:tiny:1b", "org/draft", "org/tiny", "org/tiny-GGUF:F32"), "natively"),
        "org/other": "through transformers",
    }
    for name, each in listed.items():
        assert sum(file.stat().st_size for file in ModelFiles.open(name).weight_files()) == each["bytes"]
    assert re.search(r"org/tiny +0\.\d\d GB  natively", invoke("models").stdout)


def test_a_mistyped_name_suggests_the_near_ones(machine):
    invoke("pull", "org/tiny")
    for name, advice in {
        "org/tinny": "Did you mean org/tiny?",
        "tiny:1b": "give ollama:tiny:1b",
        "ollama:tiny:1": "Did you mean ollama:tiny:1b?",
        str(machine).replace("F32", "f23"): f"Did you mean {machine}",
    }.items():
        with pytest.raises(DraftwireError, match=re.escape(advice)):
            ModelFiles.open(name)
