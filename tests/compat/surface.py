"""What a program can see of whichever Draftwire is on the path, and files for it to open. Only public names are used.

To record a release in released/, run this file with that release on PYTHONPATH, and then:

    buf build RELEASE/protos --exclude-source-info -o tests/compat/released/protos.binpb
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
import typing
import urllib.request
from pathlib import Path

import numpy as np
import pydantic
import torch
import typer
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, models

from draftwire import Client, DrafterClient, plan
from draftwire.draft import Advance, Open
from draftwire.mtp import MtpSpeculative
from draftwire_cli.main import app

RELEASED = Path(__file__).with_name("released")
MODULES = ["draftwire", *(f"draftwire.{name}" for name in ("draft", "mtp", "plan", "provider", "verify", "vllm"))]
# Public functions take and return these, though no `__all__` lists them.
REACHABLE = {
    "draftwire.client": ["Options"],
    "draftwire.generation": ["Logprob", "PositionLogprobs", "Speculation", "Timings", "ToolCall", "Usage"],
    "draftwire.request": ["Tool"],
    "draftwire.streams": ["AsyncStream", "Stream"],
}
DUNDERS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__")
PLANS = [
    {"mode": "disabled"},
    {"mode": "embedded"},
    {"mode": "external", "model": "ngram", "placement": {"mode": "target"}, "max_draft_tokens": 32},
    {"mode": "external", "model": "a/b", "placement": {"mode": "device", "device": {"device": "cpu"}}},
    {"mode": "external", "placement": {"mode": "remote", "addresses": ["[::1]:1", "a:2"]}, "lookahead": True},
]
PROMPT, SALT = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3], "a tenant"
WIDTH, VOCAB = 64, 32


def _parameters(function):
    """Each as "name", "*name" if it is keyword-only, and "name=default"."""
    marks = {"KEYWORD_ONLY": "*", "VAR_POSITIONAL": "...", "VAR_KEYWORD": "*..."}
    return [
        marks.get(each.kind.name, "") + name + ("" if each.default is each.empty else f"={_value(each.default)}")
        for name, each in inspect.signature(function).parameters.items()
    ]


def _value(default):
    return type(default).__name__ if dataclasses.is_dataclass(default) else repr(default)


def _members(path, value):
    if inspect.isfunction(value):
        yield path, _parameters(value)
    elif not inspect.isclass(value):
        yield path, "exists"
    elif issubclass(value, enum.Enum):
        yield from ((f"{path}.{member.name}", repr(member.value)) for member in value)
    elif issubclass(value, dict):
        yield from ((f"{path}[{key}]", "exists") for key in value.__annotations__)
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("draftwire")]
        is_error = issubclass(value, Exception) and not inspect.isfunction(value.__init__)
        yield path, "exists" if is_error else _parameters(value)
        yield f"{path} must implement", ", ".join(sorted(getattr(value, "__abstractmethods__", ())))
        yield from ((f"{path} is a {base.__name__}", "exists") for base in ours[1:] if base.__name__[0] != "_")
        names = {name for base in ours for name in vars(base) if name[0] != "_" or name in DUNDERS}
        for name in sorted(names - {"model_config"} if issubclass(value, pydantic.BaseModel) else names):
            member = getattr(value, name, None)
            yield f"{path}.{name}", _parameters(member) if inspect.isroutine(member) else "exists"


def python_names():
    listed = {name: importlib.import_module(name).__all__ for name in MODULES} | REACHABLE
    found = {}
    for module, names in listed.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            found |= _members(f"{module}.{name}", value)
            if inspect.isclass(value):  # where pickles and `from ... import` find it
                found[f"{module}.{name} is defined in"] = value.__module__
    return found


def _choices(annotation):
    kind = typing.get_args(annotation)[0]
    return [member.value for member in kind] if isinstance(kind, enum.EnumType) else []


def flags():
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        prefix = command.context_settings.get("auto_envvar_prefix")
        annotations = inspect.signature(command.callback).parameters
        for place, each in enumerate(command.params):
            default = each.default.name if isinstance(each.default, Path) else each.default
            facts = {"default": str(default), "required": each.required, "repeats": each.multiple}
            if each.param_type_name == "argument":
                found[f"{name} argument {place}"] = facts
                continue
            facts |= {"variable": prefix and f"{prefix}_{each.name.upper()}", "switch": each.is_flag}
            for flag in () if each.hidden else (*each.opts, *each.secondary_opts):
                found[f"{name} {flag}"] = facts
                found |= {f"{name} {flag} {choice}": "exists" for choice in _choices(annotations[each.name].annotation)}
    return found


def metrics(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(direct.open(f"http://{address}/metrics").read().decode())
    return {
        sample.name: f"{family.type} by {', '.join(sorted(sample.labels))}"
        for family in families
        for sample in family.samples
        if sample.name.startswith("draftwire_") and not sample.name.endswith("_created")
    }


def _write_tensors(path, shapes, seed, metadata):
    """A safetensors file of bf16, written out here since a namespace is a digest of these very bytes."""
    random, header, data = np.random.RandomState(seed), {"__metadata__": metadata}, b""
    for name, shape in shapes.items():
        values = random.randint(-64, 65, shape) / 256 + (len(shape) == 1)
        stored = (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(data), len(data) + len(stored)]}
        data += stored
    text = json.dumps(header).encode().ljust(4096)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_model(folder):
    """A one-layer Llama with a trained head beside it, as format 1 lays them out."""

    def layer(prefix):
        matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
        norms = {f"{prefix}{name}_layernorm.weight": [WIDTH] for name in ("input", "post_attention")}
        return {f"{prefix}{name}.weight": [WIDTH, WIDTH] for name in matrices} | norms

    body = {"model.embed_tokens.weight": [VOCAB, WIDTH], "model.norm.weight": [WIDTH]} | layer("model.layers.0.")
    head = {f"mtp.{name}.weight": [WIDTH] for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    head |= {"mtp.fc.weight": [WIDTH, 2 * WIDTH]} | layer("mtp.layers.0.")
    marks = {"format": "pt", "draftwire_format": "draftwire-head", "draftwire_version": "1"}
    _write_tensors(folder / "model.safetensors", body | {"lm_head.weight": [VOCAB, WIDTH]}, 1, {"format": "pt"})
    _write_tensors(folder / "model-mtp.safetensors", head, 2, marks)
    shards = dict.fromkeys([*body, "lm_head.weight"], "model.safetensors")
    shards |= dict.fromkeys(head, "model-mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    config = {"model_type": "llama", "vocab_size": VOCAB, "hidden_size": WIDTH, "intermediate_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    (folder / "config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE({chr(65 + i): i for i in range(VOCAB)}, [])).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return str(folder)


def visit(drafter, target):
    """How much of the prompt the drafter had stored, and what it drafts."""
    with DrafterClient(drafter) as client, client.draft(target) as stream:
        stream.send(Open(1, PROMPT, cache_salt=SALT), Advance(1, len(PROMPT), (), 4))
        return stream.receive(30).cached_tokens, list(stream.receive(30).token_ids)


def head_drafts(model):
    with MtpSpeculative(model, n_max=6, p_min=0.0) as speculative:
        speculative.begin(PROMPT)
        batch = speculative.decode(PROMPT)
        speculative.process(batch)
        return list(speculative.draft(n_past=len(PROMPT), id_last=int(torch.argmax(batch.logits[0][-1]))))


def _start(command, *arguments):
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "metrics-listen", "http-listen")][
        : 2 + (command == "verifier")
    ]
    line = [sys.executable, "-P", "-m", "draftwire_cli", command, "--log-format=json", *ports, *map(str, arguments)]
    process = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
    return process, next(json.loads(line) for line in process.stderr if re.search('"message": "serving"', line))


def record(model):
    drafter, at = _start("drafter", "--model", model, "--checkpoint-dir", RELEASED / "checkpoints")
    verifier, served = _start("verifier", "--model", model, "--drafter", at["grpc"], "--fixed-depth")
    try:
        next(line for line in verifier.stderr if "drafting with" in line)
        with Client(served["grpc"]) as client:
            target = client.info().target
        found = {
            "python": python_names(),
            "flags": flags(),
            "metrics": {"drafter": metrics(at["metrics"]), "verifier": metrics(served["metrics"])},
            "plans": {"parsed": [plan.parse(each).model_dump() for each in PLANS]},
            "stored": {"draft": visit(at["grpc"], target)[1], "head": head_drafts(model)},
        }
    finally:
        for process in (verifier, drafter):
            process.terminate()
            process.wait()
    for part, entries in found.items():
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())
        (RELEASED / f"{part}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(write_model(Path(scratch)))
