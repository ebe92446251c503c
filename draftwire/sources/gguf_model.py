"""Presents a GGUF model, whole or split, as a Hugging Face config and tensors with Hugging Face names."""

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
from draftwire.sources import head_kinds
from draftwire.sources.families import BY_GGUF_ARCHITECTURE
from draftwire.sources.family import Family, GgufArchitecture
from draftwire.sources.gguf.header import GgufHeader, TensorInfo, read_header
from draftwire.sources.gguf.keys import ConfigDict, GgufKeys
from draftwire.sources.gguf.tokenizer import end_tokens

SPLIT_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_BLOCK_TENSOR = re.compile(r"blk\.([0-9]{1,5})\.(.+)")
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_MODEL_TENSORS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_MTP_TENSORS = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_head": "lm_head",
}


class Conversion(Enum):
    """What llama.cpp's converter did to a tensor's values."""

    NONE = 0
    INTERLEAVED_ROPE = 1
    PLUS_ONE = 2
    NEGATED_EXP = 3
    PLUS_INDEX = 4  # EAGLE-3's offsets from draft ids to target ids become the target ids


@dataclass(frozen=True)
class GgufTensor:
    info: TensorInfo
    conversion: Conversion = Conversion.NONE
    head_dim: int = 0


@dataclass(frozen=True, eq=False)
class GgufModel:
    header: GgufHeader  # of the first file, which holds the metadata
    files: list[Path]
    config: ConfigDict
    tensors: dict[str, GgufTensor]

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


def open_gguf(path: Path) -> GgufModel:
    """Read a GGUF model's headers. `path` may be any part of a split model."""
    return _read_model(tuple(_part_headers(read_header(path))))


def _part_headers(given: GgufHeader) -> Iterator[GgufHeader]:
    count = given.get("split.count", int, 0)
    if count <= 1:
        yield given
        return
    if not SPLIT_SUFFIX.search(given.path.name):
        given.refuse(f"is one of {count} parts, so its name must end like -00001-of-{count:05}.gguf")
    for index in range(count):
        path = given.path.with_name(SPLIT_SUFFIX.sub(f"-{index + 1:05}-of-{count:05}.gguf", given.path.name))
        if not path.is_file():
            raise DraftwireError(f"part {index + 1} of {count} of the model is missing: {path}", Code.NOT_FOUND)
        part = read_header(path)
        if (part.get("split.no", int), part.get("split.count", int)) != (index, count):
            part.refuse(f"is not part {index + 1} of {count}, as its name says")
        yield part


def _find_family(header: GgufHeader) -> Family:
    name, kind = header.get("general.architecture", str), header.get("general.type", str, "model")
    if name == "clip" or kind in ("mmproj", "projector"):
        header.refuse("holds only a vision or audio encoder; give the language model's file", Code.UNIMPLEMENTED)
    if kind != "model":
        header.refuse(f"is of the type {kind[:40]!r}, not a model", Code.UNIMPLEMENTED)
    if name == head_kinds.EAGLE3:
        return head_kinds.EAGLE3_FAMILY
    head_kinds.refuse_unsupported_head(str(header.path), name)
    if f"{name}.vision.block_count" in header.metadata or name == "gptoss":
        header.refuse("is in Ollama's own layout; use a file that llama.cpp converted", Code.UNIMPLEMENTED)
    if name not in BY_GGUF_ARCHITECTURE:
        known = ", ".join(BY_GGUF_ARCHITECTURE)
        problem = f"has the architecture {name[:40]!r}, and GGUF loads for {known}; try the model's safetensors"
        header.refuse(problem, Code.UNIMPLEMENTED)
    by_key = {family.gguf.selected_by: family for family in BY_GGUF_ARCHITECTURE[name] if family.gguf}
    return by_key[next((key for key in by_key if key and header.get(f"{name}.{key}", int, 0)), "")]


@functools.lru_cache(maxsize=4)
def _read_model(parts: tuple[GgufHeader, ...]) -> GgufModel:
    header = parts[0]
    family = _find_family(header)
    assert family.gguf
    stored = {name: info for part in parts for name, info in part.tensors.items()}
    num_tensors = sum(len(part.tensors) for part in parts)
    if not len(stored) == num_tensors == (header.get("split.tensors.count", int, 0) or num_tensors):
        header.refuse("has parts that do not belong together")
    keys = GgufKeys(header, stored, family.gguf.name)
    is_eagle3 = family is head_kinds.EAGLE3_FAMILY
    is_mtp = f"blk.{keys.num_layers}.nextn.eh_proj.weight" in stored and "blk.0.attn_norm.weight" not in stored
    table = "output.weight" if is_eagle3 else "token_embd.weight"
    needed = [table, f"blk.{keys.num_layers if is_mtp else keys.num_layers - 1}.attn_norm.weight"]
    for name in needed if family.gguf.may_tie else [*needed, "output.weight"]:
        if name not in stored:
            header.refuse(f"is not a whole model: it has no tensor {name}")
    config: ConfigDict = family.gguf.read_config(keys) | {
        "model_type": family.model_type,
        "vocab_size": stored[table].shape[0],
        "tie_word_embeddings": "output.weight" not in stored,
        "eos_token_id": sorted(end_tokens(header)),
        "gguf": True,
        "gguf_digest": _digest(parts, stored),
    }
    if is_mtp:
        config[head_kinds.MTP_ONLY] = True
    keys.refuse_unread()
    tensors = {}
    weights = {name: info for name, info in stored.items() if name not in keys.tensors_in_config}
    for name, info in _split_fused(header, weights, family.gguf):
        if (hf_name := _hf_name(name, family.gguf, keys)) is None or hf_name in tensors:
            header.refuse_unsupported(f"has the tensor {name[:80]!r}")
        hf_name = hf_name.removeprefix("model.") if is_eagle3 else hf_name
        tensors[hf_name] = _describe_tensor(header, hf_name, info, family, config["head_dim"])
    return GgufModel(header, [part.path for part in parts], config, tensors)


def _digest(parts: tuple[GgufHeader, ...], stored: Mapping[str, TensorInfo]) -> str:
    """Hash the headers and the start of some matrices, which tells two quantisations of one type apart."""
    digest = hashlib.sha256(b"".join(part.digest for part in parts))
    matrices = [info for info in stored.values() if len(info.shape) > 1]
    for info in matrices[:: len(matrices) // 16 + 1]:
        with info.path.open("rb") as file:
            digest.update(os.pread(file.fileno(), min(info.nbytes, 4096), info.offset))
    return digest.hexdigest()


def _split_fused(
    header: GgufHeader, stored: Mapping[str, TensorInfo], architecture: GgufArchitecture
) -> Iterator[tuple[str, TensorInfo]]:
    """Yield the stored tensors. One that a converter fused, and the family keeps apart, is split by rows."""
    for name, info in stored.items():
        block, module, suffix = re.findall(r"(?s)^(blk\.\d+\.)?([^.]*)(.*)", name)[0]
        rows = info.shape[0]
        attention_out = stored.get(f"{block}attn_output.weight")
        if module == "attn_qkv" and attention_out and "attn_q" in architecture.block_tensors:
            queries = attention_out.shape[-1] * (1 + architecture.gated_queries)
            part_rows = {"attn_q": queries, "attn_k": (rows - queries) // 2, "attn_v": (rows - queries) // 2}
        elif module == "attn_qkv_gate" and (deltanet_out := stored.get(f"{block}ssm_out.weight")):
            part_rows = {"attn_qkv": rows - deltanet_out.shape[-1], "attn_gate": deltanet_out.shape[-1]}
        elif module == "ssm_beta_alpha":
            part_rows = {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        else:
            yield name, info
            continue
        if min(part_rows.values()) <= 0 or sum(part_rows.values()) != rows or (info.nbytes < rows):
            header.refuse(f"is damaged: the tensor {name[:80]!r} has the impossible shape {info.shape}")
        for part_name, count in part_rows.items():
            part = replace(info, shape=(count, *info.shape[1:]))
            yield block + part_name + suffix, part
            info = replace(info, offset=info.offset + part.nbytes)


def _hf_name(name: str, architecture: GgufArchitecture, keys: GgufKeys) -> str | None:
    """Return a tensor's name in a Hugging Face checkpoint, or None if the family has no such tensor."""
    prefix = ""
    table: Mapping[str, str] = {**_MODEL_TENSORS, **architecture.model_tensors}
    if match := _BLOCK_TENSOR.fullmatch(name):
        block, name = int(match[1]), match[2]
        if block >= keys.num_blocks:
            return None
        table = architecture.block_tensors
        prefix = f"model.layers.{block}." if block < keys.num_layers else f"mtp.layers.{block - keys.num_layers}."
        if block == keys.num_layers and name.startswith("nextn."):
            prefix, table = "mtp.", _MTP_TENSORS
    module, _, suffix = name.rpartition(".")
    if name in table:
        return prefix + table[name]
    return f"{prefix}{table[module]}.{suffix}" if module in table and suffix in ("weight", "bias") else None


def _describe_tensor(header: GgufHeader, name: str, info: TensorInfo, family: Family, head_dim: int) -> GgufTensor:
    """Work out from a tensor's Hugging Face name what the converter did to it."""
    if family.gguf and family.gguf.interleaved_rope and (".q_proj." in name or ".k_proj." in name):
        if head_dim % 2 or info.shape[0] % head_dim:
            header.refuse(f"is damaged: {name} is not made of heads of an even width")
        return GgufTensor(info, Conversion.INTERLEAVED_ROPE, head_dim)
    if family.norm_offset == 1 and "norm" in name and ".linear_attn." not in name:
        return GgufTensor(info, Conversion.PLUS_ONE)
    if name == "d2t":
        return GgufTensor(info, Conversion.PLUS_INDEX)
    if name.endswith(".A_log"):
        return GgufTensor(info, Conversion.NEGATED_EXP)
    if name.endswith((".conv1d.weight", ".shared_expert_gate.weight")):  # the converter drops a dimension of 1
        *rest, last = info.shape
        return GgufTensor(replace(info, shape=(*(size for size in rest if size > 1), 1, last)))
    return GgufTensor(info)
