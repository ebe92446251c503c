"""A GGUF model, whole or split, as a config and tensors by their Hugging Face names."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from draftwire.errors import Code, DraftwireError
from draftwire.sources.gguf.architectures import ARCHITECTURES, HEAD, OUTSIDE_BLOCKS, Architecture
from draftwire.sources.gguf.header import Extent, Header, read_header
from draftwire.sources.gguf.settings import ROPE_DIVISORS, Config, Settings
from draftwire.sources.gguf.tokenizer import end_tokens

SPLIT = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_IN_BLOCK = re.compile(r"blk\.([0-9]{1,5})\.(.+)")
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}


class Change(Enum):
    """What the converter did to a tensor's values."""

    NONE = 0
    PAIRED_ROTARY = 1
    PLUS_ONE = 2
    NEGATED_EXP = 3


@dataclass(frozen=True)
class Converted:
    extent: Extent
    change: Change = Change.NONE
    head_dim: int = 0


@dataclass(frozen=True, eq=False)
class GgufCheckpoint:
    header: Header  # of the first file, which holds the metadata
    files: list[Path]
    config: Config
    tensors: dict[str, Converted]

    @property
    def generation_config(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, name, kind in [*((key, name, float) for key, name in _SAMPLING.items()), ("top_k", "top_k", int)]:
            if f"general.sampling.{key}" in self.header.metadata:
                found[name] = self.header.get(f"general.sampling.{key}", kind)
        if found:
            found["do_sample"] = True
        if "tokenizer.ggml.suppress_tokens" in self.header.metadata:
            found["suppress_tokens"] = self.header.get("tokenizer.ggml.suppress_tokens", np.ndarray).tolist()
        return found


def open_gguf(path: Path) -> GgufCheckpoint:
    """`path` may be any part of a split model."""
    return _join(tuple(_parts(read_header(path))))


def _parts(given: Header) -> Iterator[Header]:
    count = given.get("split.count", int, 0)
    if count <= 1:
        yield given
        return
    if not SPLIT.search(given.path.name):
        given.refuse(f"is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    for index in range(count):
        path = given.path.with_name(SPLIT.sub(f"-{index + 1:05}-of-{count:05}.gguf", given.path.name))
        if not path.is_file():
            raise DraftwireError(f"part {index + 1} of {count} of the model is missing: {path}", Code.NOT_FOUND)
        part = read_header(path)
        if (part.get("split.no", int), part.get("split.count", int)) != (index, count):
            part.refuse(f"is not part {index + 1} of {count}, as its name says")
        yield part


def _architecture(header: Header) -> str:
    name, kind = header.get("general.architecture", str), header.get("general.type", str, "model")
    if name == "clip" or kind in ("mmproj", "projector"):
        header.refuse("holds only a vision or audio encoder; give the language model's file", Code.UNIMPLEMENTED)
    if kind != "model":
        header.refuse(f"is of the type {kind[:40]!r}, not a model", Code.UNIMPLEMENTED)
    if name not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        problem = f"has the architecture {name[:40]!r}, and GGUF loads for {known}; try the model's safetensors"
        header.refuse(problem, Code.UNIMPLEMENTED)
    if f"{name}.vision.block_count" in header.metadata:
        header.refuse("is in Ollama's own layout; use a file that llama.cpp converted", Code.UNIMPLEMENTED)
    return name


@functools.lru_cache(maxsize=4)
def _join(parts: tuple[Header, ...]) -> GgufCheckpoint:
    header = parts[0]
    architecture = ARCHITECTURES[name := _architecture(header)]
    stored = {name: extent for part in parts for name, extent in part.tensors.items()}
    listed = sum(len(part.tensors) for part in parts)
    if not len(stored) == listed == (header.get("split.tensors.count", int, 0) or listed):
        header.refuse("has parts that do not belong together")
    for needed in ("token_embd.weight", "blk.0.attn_norm.weight"):
        if needed not in stored:
            header.refuse(f"is not a whole model: it has no tensor {needed}")
    settings = Settings(header, stored, name)
    config: Config = architecture.config(settings) | {
        "model_type": architecture.model_type,
        "vocab_size": stored["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "eos_token_id": sorted(end_tokens(header)),
        "gguf": True,
        "gguf_digest": _digest(parts, stored),
    }
    settings.refuse_unread()
    tensors = {}
    for name, extent in _separate(header, stored, architecture):
        if (renamed := _rename(name, architecture, settings)) is None or renamed in tensors:
            header.refuse(f"has the tensor {name[:80]!r}, which is not supported", Code.UNIMPLEMENTED)
        tensors[renamed] = _converted(header, renamed, extent, architecture, config["head_dim"])
    return GgufCheckpoint(header, [part.path for part in parts], config, tensors)


def _digest(parts: tuple[Header, ...], stored: Mapping[str, Extent]) -> str:
    """The headers tell types apart. Some weights tell apart two quantisations of one type, without reading them all."""
    digest = hashlib.sha256(b"".join(part.digest for part in parts))
    matrices = [extent for extent in stored.values() if len(extent.shape) > 1]
    for extent in matrices[:: len(matrices) // 16 + 1]:
        with extent.path.open("rb") as file:
            digest.update(os.pread(file.fileno(), min(extent.nbytes, 4096), extent.offset))
    return digest.hexdigest()


def _separate(header: Header, stored: Mapping[str, Extent], architecture: Architecture) -> Iterator[tuple[str, Extent]]:
    """The stored tensors, with those that the converter joined as runs of their rows."""
    for name, extent in stored.items():
        block, module, suffix = re.findall(r"(?s)^(blk\.\d+\.)?([^.]*)(.*)", name)[0]
        rows, attention_out = extent.shape[0], stored.get(f"{block}attn_output.weight")
        if module == "attn_qkv" and attention_out:
            queries = attention_out.shape[-1] * (1 + architecture.gated_queries)
            runs = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        elif module == "attn_qkv_gate" and (recurrence_out := stored.get(f"{block}ssm_out.weight")):
            runs = {"attn_qkv": rows - recurrence_out.shape[-1], "attn_gate": recurrence_out.shape[-1]}
        elif module == "ssm_beta_alpha":
            runs = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        else:
            if name != ROPE_DIVISORS:  # which is in the config
                yield name, extent
            continue
        if min(runs.values()) <= 0 or sum(runs.values()) != rows or (extent.nbytes < rows):
            header.refuse(f"is damaged: the tensor {name[:80]!r} has the impossible shape {extent.shape}")
        for part, count in runs.items():
            yield block + part + suffix, (run := replace(extent, shape=(count, *extent.shape[1:])))
            extent = replace(extent, offset=extent.offset + run.nbytes)


def _rename(name: str, architecture: Architecture, settings: Settings) -> str | None:
    prefix, table = "", OUTSIDE_BLOCKS
    if found := _IN_BLOCK.fullmatch(name):
        block, name, table = int(found[1]), found[2], architecture.block
        if block >= settings.blocks:
            return None
        prefix = f"model.layers.{block}." if block < settings.layers else f"mtp.layers.{block - settings.layers}."
        if block == settings.layers and name.startswith("nextn."):
            prefix, table = "mtp.", HEAD
    module, _, suffix = name.rpartition(".")
    if name in table:
        return prefix + table[name]
    return f"{prefix}{table[module]}.{suffix}" if module in table and suffix in ("weight", "bias") else None


def _converted(header: Header, name: str, extent: Extent, architecture: Architecture, head_dim: int) -> Converted:
    if architecture.paired_rotary and (".q_proj." in name or ".k_proj." in name):
        if head_dim % 2 or extent.shape[0] % head_dim:
            header.refuse(f"is damaged: {name} is not made of heads of an even width")
        return Converted(extent, Change.PAIRED_ROTARY, head_dim)
    if architecture.norms_plus_one and "norm" in name and ".linear_attn." not in name:
        return Converted(extent, Change.PLUS_ONE)
    if name.endswith(".A_log"):
        return Converted(extent, Change.NEGATED_EXP)
    if name.endswith((".conv1d.weight", ".shared_expert_gate.weight")):  # the converter drops a dimension of 1
        *rest, last = extent.shape
        return Converted(replace(extent, shape=(*(size for size in rest if size > 1), 1, last)))
    return Converted(extent)
