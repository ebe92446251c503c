"""Stores checkpoints on disk. docs/drafter.md describes the format.

A file is a cache entry: whatever is wrong with one, the result is a logged miss.
"""

import contextlib
import hashlib
import json
import logging
import os
import queue
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.provider import Checkpoint, Provider
from draftwire.runtime.backends.handoff import record_handoff
from draftwire.runtime.cache.prefix_store import PrefixEntry, PrefixIndex, croppable

log = logging.getLogger(__name__)

FORMAT = "draftwire-checkpoint"
VERSION = "1"

_OUR_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
_PARTIAL = ".draftwire-partial"
_STATE = "state."
_MAX_UNWRITTEN = 32
_READ_SPEEDUP = 20  # reading a token's state is at least this much cheaper than computing it

LoadCheckpoint = Callable[[], Checkpoint | None]
"""Moves what has been read into the provider's own memory, which only the drafting thread may touch."""


class _ForeignFile(DraftwireError):
    """A file of another program or a later version, which must not be deleted."""


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps([metadata[name] for name in ("namespace", "key", "croppable")]).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read(path: Path, whole: bool) -> tuple[dict[str, str], dict[str, Tensor]]:
    with safe_open(path, "pt") as stored:
        metadata = stored.metadata() or {}
        if (metadata.get("format"), metadata.get("version")) != (FORMAT, VERSION):
            raise _ForeignFile(f"it is not a checkpoint of format version {VERSION}")
        tensors = {name: stored.get_tensor(name).clone() for name in (stored.keys() if whole else ["tokens"])}
    require(not whole or _checksum(metadata, tensors) == metadata["checksum"], "its checksum is wrong")
    return metadata, tensors


class CheckpointFolder:
    """The checkpoint files of a folder. One budget covers every namespace, so an old model's files age out."""

    def __init__(self, folder: Path, max_bytes: int, provider: Provider) -> None:
        self._folder, self._provider, self._namespace = folder, provider, provider.checkpoint_namespace()
        self._index: PrefixIndex[Path] = PrefixIndex(max_bytes)
        self._lock = threading.Lock()
        self._unwritten: queue.Queue[tuple[str, Checkpoint, Callable[[], None]] | None] = queue.Queue(_MAX_UNWRITTEN)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            for leftover in folder.glob(f"*{_PARTIAL}"):
                leftover.unlink()
            for path in sorted(folder.glob("*.safetensors"), key=lambda path: path.lstat().st_mtime):
                self._index_file(path)
        except OSError as error:
            message = f"cannot keep checkpoints in {folder}: {error.strerror}"
            raise DraftwireError(message, Code.FAILED_PRECONDITION) from None
        self._reader = ThreadPoolExecutor(1, "checkpoint-reader")
        self._writer = threading.Thread(target=self._write_all, name="checkpoints", daemon=True)
        self._writer.start()

    @property
    def nbytes(self) -> int:
        return self._index.nbytes

    def _index_file(self, path: Path) -> None:
        try:
            if not _OUR_NAME.fullmatch(path.name):
                raise _ForeignFile("its name is not that of a checkpoint")
            metadata, tensors = _read(path, whole=False)
            self._add(path, metadata, tensors["tokens"].tolist())
        except Exception as error:
            self._discard(path, error)

    def _add(self, path: Path, metadata: Mapping[str, str], tokens: Sequence[int]) -> None:
        key = (metadata["namespace"], metadata["key"])
        with self._lock:
            evicted = self._index.add(key, tokens, path.stat().st_size, metadata["croppable"] == "true", path)
        for each in evicted:
            each.unlink(missing_ok=True)

    def _discard(self, path: Path, error: Exception) -> None:
        log.warning("ignoring the checkpoint %s: %s", path, first_line(error))
        if not isinstance(error, _ForeignFile) and os.access(self._folder, os.W_OK) and path.is_file():
            path.unlink(missing_ok=True)

    def read(self, key: str, tokens: Sequence[int], cached_length: int) -> Future[LoadCheckpoint] | None:
        """Start to read the longest stored prefix, if it is enough longer than `cached_length` to be worth reading."""
        with self._lock:
            length, entry = self._index.find((self._namespace, key), tokens)
        if entry is None or (length - cached_length) * _READ_SPEEDUP < len(entry.tokens):
            return None
        return self._reader.submit(self._read_entry, entry, tuple(tokens[:length]))

    @contextlib.contextmanager
    def _discard_on_error(self, entry: PrefixEntry[Path]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with self._lock:
                self._discard(self._index.remove(entry), error)

    def _read_entry(self, entry: PrefixEntry[Path], prefix: tuple[int, ...]) -> LoadCheckpoint:
        def load() -> Checkpoint | None:
            with self._discard_on_error(entry):
                state = {name.removeprefix(_STATE): tensor for name, tensor in tensors.items()}
                checkpoint = self._provider.load_checkpoint(stored, state)
                return checkpoint if stored == prefix else checkpoint.cropped(len(prefix))
            return None

        with self._discard_on_error(entry):
            metadata, tensors = _read(entry.value, whole=True)
            stored = tuple(tensors.pop("tokens").tolist())
            same = (metadata["namespace"], metadata["key"]) == entry.key and stored[: len(prefix)] == prefix
            require(same, "it was replaced by another checkpoint")
            os.utime(entry.value)  # the order of eviction survives a restart
            return load
        return lambda: None

    def put(self, key: str, checkpoint: Checkpoint) -> None:
        """Queue a checkpoint for writing. If the disk cannot keep up, it is dropped."""
        if not self._unwritten.full():
            self._unwritten.put((key, checkpoint, record_handoff()))

    def _write_all(self) -> None:
        while item := self._unwritten.get():
            try:
                self._write(*item)
            except Exception as error:
                log.warning("could not save a checkpoint in %s: %s", self._folder, first_line(error))
            del item  # or its pages would stay alive until the next one comes

    def _write(self, key: str, checkpoint: Checkpoint, receive: Callable[[], None]) -> None:
        receive()  # on a GPU, the pass that fills its pages may still be queued
        with self._lock:
            if self._index.find((self._namespace, key), checkpoint.tokens)[0] == len(checkpoint.tokens):
                return
        if (state := checkpoint.tensors()) is None:
            return
        tensors = {_STATE + name: tensor.contiguous() for name, tensor in state.items()}
        tensors["tokens"] = torch.tensor(checkpoint.tokens, dtype=torch.int64)
        metadata = {"format": FORMAT, "version": VERSION, "namespace": self._namespace, "key": key}
        metadata["croppable"] = "true" if croppable(checkpoint) else "false"
        metadata["checksum"] = _checksum(metadata, tensors)
        path = self._folder / f"{metadata['checksum']}.safetensors"
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self._folder)  # readable by this user alone
        try:
            with open(descriptor, "wb") as file:
                file.write(save(tensors, metadata))
            os.replace(partial, path)
        finally:
            Path(partial).unlink(missing_ok=True)
        self._add(path, metadata, checkpoint.tokens)

    def close(self, timeout: float = 10.0) -> None:
        """Wait, within the timeout, for what is still to be written."""
        self._reader.shutdown(wait=False)
        deadline = time.monotonic() + timeout
        try:
            self._unwritten.put(None, timeout=timeout)
        except queue.Full:
            return
        self._writer.join(deadline - time.monotonic())
