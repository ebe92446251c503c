"""A program written against the last release keeps working, and the files that any release wrote still open."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compat import surface
from draftwire import plan
from draftwire.runtime.heads.loading import load_head
from support.servers import ROOT, one_line_error, require_program, run_draftwire

CHAT = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}
SCHEMA = {"type": "object", "properties": {}}
ROUTES = [  # the port, the path, and the body of a POST
    ("http", "/", None),
    ("http", "/health", None),
    ("http", "/v1/models", None),
    ("http", "/v1/models/{model}", None),
    ("http", "/v1/chat/completions", CHAT),
    ("http", "/v1/completions", {"prompt": "x", "max_tokens": 1}),
    ("http", "/v1/responses", {"input": "x", "max_output_tokens": 1}),
    ("http", "/v1/messages", CHAT),
    ("http", "/v1/messages/count_tokens", CHAT),
    ("http", "/v1/messages/count_tokens", CHAT | {"tools": [{"name": "f", "input_schema": SCHEMA}]}),
    ("http", "/tokenize", CHAT | {"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]}),
    ("http", "/detokenize", {"tokens": [5]}),
    ("metrics", "/health", None),
    ("metrics", "/metrics", None),
]


def released(part):
    return json.loads((surface.RELEASED / f"{part}.json").read_text())


def still_takes(old, new):
    """Whether every call that fitted the old parameters fits the new, and means the same."""
    if not (isinstance(old, list) and isinstance(new, list)):
        return old == new or (old == "exists" and new is not None)
    positional = [each for each in old if each[0] != "*"]
    in_place = len(new) >= len(positional) and all(
        b == a or b.startswith(f"{a}=") for a, b in zip(positional, new, strict=False)
    )
    by_name = all(
        any(b.lstrip("*") == a[1:] or b.lstrip("*").startswith(f"{a[1:]}=") for b in new) for a in old if a[0] == "*"
    )
    return in_place and by_name and all("=" in each or "..." in each or each in old for each in new)


def broken(old, new):
    return {name: (was, new.get(name)) for name, was in old.items() if not still_takes(was, new.get(name))}


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        (["a", "b=1", "*c=2"], True),
        (["a=0", "b=1", "d=3", "*e=4", "*c=2"], True),
        (["a", "d=3", "b=1", "*c=2"], False),
        (["a", "b=2", "*c=2"], False),
        (["a", "*b=1", "*c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*c=2", "*d"], False),
        (None, False),
    ],
)
def test_the_comparison_tells_an_addition_from_a_break(new, fits):
    assert still_takes(["a", "b=1", "*c=2"], new) == fits


def test_python_names_keep_their_signatures_and_their_modules():
    assert broken(released("python"), surface.python_names()) == {}


def test_flags_keep_their_defaults_choices_and_variables():
    changed = {f"{command} --{no}generation-config" for command in ("serve", "verifier") for no in ("", "no-")}
    changed |= {f"{command} --{name}-budget" for command in ("drafter", "verifier") for name in ("kv", "prefix")}
    changed |= {"verifier --kv-dtype"}
    changed |= {"serve --model", "check --model"}  # which are unset, and then mean the same model as before
    assert broken(released("flags"), surface.flags()).keys() == changed  # CHANGELOG.md has the new defaults


@pytest.mark.parametrize(
    ("variable", "command"),
    [
        ("DRAFTWIRE_TOKEN", ["generate", "x", "--address", "127.0.0.1:1"]),
        ("DRAFTWIRE_DRAFTER_TOKEN", ["drafter", "--model", "ngram"]),
        ("DRAFTWIRE_VERIFIER_TOKEN", ["verifier", "--model", "x"]),
    ],
)
def test_the_variables_that_have_no_flag_are_read(variable, command):
    assert "printable ASCII" in one_line_error(run_draftwire(*command, environment={variable: "t\u00f6ken"}))


@pytest.mark.parametrize(("port", "path", "body"), ROUTES)
def test_routes_answer(pair, port, path, body):
    url = f"http://{pair.addresses[port]}{path.format(model=pair.client.info().target.model)}"
    assert pair.http.request("POST" if body else "GET", url, json=body).status_code == 200


def test_metrics_keep_their_names_types_and_labels(pair, drafter):
    for name, server in (("verifier", pair), ("drafter", drafter)):
        assert broken(released("metrics")[name], surface.metrics(server.addresses["metrics"])) == {}


def test_the_protos_have_only_gained():
    buf = shutil.which("buf", path=Path(sys.executable).parent) or require_program("buf")
    subprocess.run([buf, "breaking", ROOT / "protos", "--against", surface.RELEASED / "protos.binpb"], check=True)


def test_plan_files_mean_what_they_meant(tmp_path):
    for written, meant in zip(surface.PLANS, released("plans")["parsed"], strict=True):
        for content in (written, meant):
            (tmp_path / "plan.json").write_text(json.dumps(content))
            assert meant.items() <= plan.load(str(tmp_path / "plan.json")).model_dump().items()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return surface.write_model(tmp_path_factory.mktemp("released"))


def test_a_released_drafters_checkpoints_are_restored(servers, model, tmp_path):
    folder = shutil.copytree(surface.RELEASED / "checkpoints", tmp_path / "checkpoints")
    target = servers.verifier(model).client.info().target
    restored = surface.visit(servers.drafter(model, checkpoint_dir=folder).address, target)
    assert restored == (len(surface.PROMPT), released("stored")["draft"])


def test_a_head_of_format_1_drafts_as_it_did(model, monkeypatch):
    """On its stored values. How a head is rounded for speed is no part of the format, and decides near-ties."""
    monkeypatch.setattr("draftwire.mtp.load_head", lambda *given, quantization, **named: load_head(*given, **named))
    assert surface.head_drafts(model) == released("stored")["head"]
