"""Reads and writes one checkpoint file. README.md describes the format."""

import hashlib
import json
import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from draftwire.errors import DraftwireError, first_line, require

FORMAT, VERSION = "draftwire-checkpoint", "2"
WHOLE, PAGES, SNAPSHOT = "whole", "pages", "snapshot"

_CHECKED_FIELDS = {"1": ("namespace", "key", "croppable"), "2": ("namespace", "key", "kind", "min_length")}
_STATE = "state."
_MAX_HEADER_BYTES = 1 << 20


class CorruptFileError(DraftwireError):
    """A file says that it is a checkpoint of a version that we know, and its contents are wrong."""


class FileKey(NamedTuple):
    namespace: str
    key: str
    kind: str


class Header(NamedTuple):
    """Which prefixes a file serves: those of `tokens` that have at least `min_length` tokens."""

    key: FileKey
    tokens: NDArray[np.int32]
    min_length: int


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    fields = [metadata[name] for name in _CHECKED_FIELDS[metadata["version"]]]
    digest = hashlib.sha256(json.dumps(fields).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def encode(header: Header, state: Mapping[str, Tensor]) -> tuple[str, bytes]:
    """Return a file's name and its contents."""
    tensors = {_STATE + name: tensor.contiguous() for name, tensor in state.items()}
    tensors["tokens"] = torch.from_numpy(header.tokens)
    metadata = {"format": FORMAT, "version": VERSION, **header.key._asdict(), "min_length": str(header.min_length)}
    metadata["checksum"] = _checksum(metadata, tensors)
    return f"{metadata['checksum']}.safetensors", save(tensors, metadata)


def _read_metadata(path: Path) -> dict[str, str]:
    """Read the metadata without safetensors, which may reject a later version's tensors as it does damaged ones."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        require(stat.S_ISREG(os.fstat(file.fileno()).st_mode), "it is not a plain file")
        size = int.from_bytes(file.read(8), "little")
        metadata: dict[str, str] = json.loads(file.read(min(size, _MAX_HEADER_BYTES))).get("__metadata__", {})
    is_known = metadata.get("format") == FORMAT and metadata.get("version") in _CHECKED_FIELDS
    require(is_known, f"it is not a checkpoint of format version {' or '.join(_CHECKED_FIELDS)}")
    return metadata


def read_header(path: Path) -> Header:
    metadata = _read_metadata(path)
    try:
        with safe_open(path, "np") as stored:
            tokens = stored.get_tensor("tokens").astype(np.int32)
    except SafetensorError as error:
        raise CorruptFileError(first_line(error)) from None
    if metadata["version"] == "1":
        metadata |= {"kind": WHOLE, "min_length": "1" if metadata["croppable"] == "true" else str(len(tokens))}
    min_length = int(metadata["min_length"])
    require(0 < min_length <= len(tokens), "it serves no prefix")
    return Header(FileKey(*(metadata[name] for name in FileKey._fields)), tokens, min_length)


def read_state(path: Path, key: FileKey, prefix: Sequence[int]) -> tuple[tuple[int, ...], dict[str, Tensor]]:
    """Return a file's tokens and its state, after checking that it is intact and is a file of this key and prefix."""
    metadata = _read_metadata(path)
    try:
        tensors = load(path.read_bytes())
    except SafetensorError as error:
        raise CorruptFileError(first_line(error)) from None
    if _checksum(metadata, tensors) != metadata["checksum"]:
        raise CorruptFileError("its checksum is wrong")
    tokens = tuple(tensors.pop("tokens").tolist())
    is_same = (metadata["namespace"], metadata["key"], metadata["checksum"]) == (key.namespace, key.key, path.stem)
    require(is_same and tokens[: len(prefix)] == tuple(prefix), "it was replaced by another checkpoint")
    return tokens, {name.removeprefix(_STATE): tensor for name, tensor in tensors.items()}
