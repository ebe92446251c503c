"""Keeps a model's repacked weights on disk, so that its next start maps them instead of repacking them.

A file has the packed matrices, each at a multiple of 64 bytes, then a JSON object of each one's offset by its key, and
then that object's length in 8 bytes. A key covers the source files' versions and all that the packing depends on. A
matrix whose key is missing is packed again, so a stale file costs only time. Any file here may be deleted at any time.
"""

import contextlib
import hashlib
import json
import logging
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftwire import progress
from draftwire.inputs.file_version import file_version

log = logging.getLogger(__name__)

Bytes = NDArray[np.uint8]

_MIN_BYTES = 256 << 20  # less is repacked in a moment
_MAX_INDEX_BYTES = 16 << 20
_FREE_DISK_SHARE = 0.1  # is always left
_ABANDONED_SECONDS = 60  # after its last write, an unfinished file has lost its writer
_SUFFIX, _UNFINISHED_SUFFIX = ".weights", ".unfinished"


def cache_folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "draftwire", "weights")


def cached_files() -> list[Path]:
    """Return the cache's files, the least recently used first."""
    files = [file for suffix in (_SUFFIX, _UNFINISHED_SUFFIX) for file in cache_folder().glob(f"*{suffix}")]
    return sorted(files, key=os.path.getmtime)


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class WeightCache:
    """The packed matrices of one load. They must be asked for in the same order each time."""

    def __init__(self, sources: Sequence[Path], budget_bytes: int) -> None:
        self._path = cache_folder() / (_digest([str(file.resolve()) for file in sources]) + _SUFFIX)
        self._versions, self._budget_bytes = [*map(file_version, sources)], budget_bytes
        self._stored, self._offsets = np.empty(0, np.uint8), dict[str, int]()
        self._matrices: dict[str, Bytes] = {}
        with contextlib.suppress(OSError, ValueError):  # there is no file, or it is cut short
            self._open()

    def _open(self) -> None:
        with self._path.open("rb") as file:  # copy on write, since torch has no read-only tensors
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        with contextlib.suppress(OSError, AttributeError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        index_bytes = int.from_bytes(mapping[-8:], "little")
        index = json.loads(mapping[-8 - index_bytes : -8] if index_bytes < _MAX_INDEX_BYTES else b"")
        if isinstance(index, dict) and index.pop("end", None) == len(mapping) - 8 - index_bytes:
            self._stored, self._offsets = np.frombuffer(mapping, np.uint8), index
            os.utime(self._path)

    def next_key(self, *facts: object) -> str:
        return _digest(self._versions, len(self._matrices), facts)

    def find(self, key: str, size: int) -> Bytes | None:
        if key not in self._offsets:
            return None
        data = self._stored[self._offsets[key] :][:size]
        data[:: mmap.PAGESIZE].sum()  # maps its pages now, so that the memory budgets count them
        return data

    def add(self, key: str, data: Bytes) -> None:
        self._matrices[key] = data

    def save(self) -> None:
        """Write the file, unless it is current. This blocks, since a short command would end before a thread did."""
        nbytes = sum(data.nbytes for data in self._matrices.values())
        if self._matrices.keys() == self._offsets.keys() or not _MIN_BYTES <= nbytes <= self._budget_bytes:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(nbytes)
            disk = shutil.disk_usage(self._path.parent)
            if disk.free - nbytes >= disk.total * _FREE_DISK_SHARE:
                self._write(nbytes)
        except OSError as error:
            log.info("the repacked weights are not kept in %s: %s", self._path.parent, error.strerror)

    def _make_room(self, nbytes: int) -> None:
        for file in reversed(cached_files()):
            status = file.stat()
            is_abandoned = file.suffix == _UNFINISHED_SUFFIX and time.time() - status.st_mtime > _ABANDONED_SECONDS
            if file == self._path or is_abandoned or nbytes + status.st_size > self._budget_bytes:
                file.unlink(missing_ok=True)
            else:
                nbytes += status.st_size

    def _write(self, nbytes: int) -> None:
        descriptor, unfinished = tempfile.mkstemp(_UNFINISHED_SUFFIX, dir=self._path.parent)
        try:
            with open(descriptor, "wb") as file, progress.task("Saving for a quick next start", nbytes) as advance:
                offsets = {}
                for key, data in self._matrices.items():
                    offsets[key] = file.tell()
                    file.write(data.data)
                    file.write(bytes(-data.nbytes % 64))
                    advance(data.nbytes)
                index = json.dumps(offsets | {"end": file.tell()}).encode()
                file.write(index + len(index).to_bytes(8, "little"))
                file.flush()
                os.fsync(descriptor)
            os.replace(unfinished, self._path)
        finally:
            Path(unfinished).unlink(missing_ok=True)
