"""A folder of checkpoint files, which several processes may share under one budget."""

import contextlib
import fcntl
import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from draftwire.errors import first_line
from draftwire.runtime.prefix.file_format import CorruptFileError, FileKey, Header, read_header
from draftwire.runtime.prefix.radix import Entry, RadixTree, Span, Tokens

log = logging.getLogger(__name__)

_OUR_NAME = re.compile(r"[0-9a-f]{64}\.safetensors")
_PARTIAL = ".draftwire-partial"


class StoredFile(NamedTuple):
    path: Path
    key: FileKey
    length: int  # of its tokens
    nbytes: int


class CheckpointFolder:
    """Indexes the files by prefix. It removes one only if that is proven corrupt, or to keep the budget.

    The budget covers every namespace, so an old model's files age out. Any thread may search; one thread writes.
    """

    def __init__(self, path: Path, max_bytes: int, on_evict: Callable[[], None]) -> None:
        self.path, self.max_bytes, self._on_evict = path, max_bytes, on_evict
        self.nbytes = 0
        self._sizes: dict[str, int] = {}  # of every file with one of our names, least recently used first
        self._index_lock = threading.RLock()
        self._tree: RadixTree[StoredFile] = RadixTree()
        self._entries: dict[str, Entry[StoredFile]] = {}
        self._ignored: set[str] = set()  # the files that have been logged as unusable

    def spans(self, key: FileKey, tokens: Tokens) -> list[Span[StoredFile]]:
        with self._index_lock:
            return self._tree.spans(key, tokens)

    def longest(self, key: FileKey, tokens: Tokens) -> tuple[int, Entry[StoredFile] | None]:
        with self._index_lock:
            return self._tree.longest(key, tokens)

    def scan(self) -> None:
        """Bring the index up to date, and try again the files that could not be read."""
        found = {}
        with os.scandir(self.path) as listing:
            for each in listing:
                if _OUR_NAME.fullmatch(each.name):
                    with contextlib.suppress(FileNotFoundError):
                        found[each.name] = each.stat(follow_symlinks=False)
        names = sorted(found, key=lambda name: found[name].st_mtime_ns)
        self._sizes = {name: found[name].st_size for name in names}
        self.nbytes = sum(self._sizes.values())
        with self._index_lock:
            self._ignored &= found.keys()
            for name in self._entries.keys() - found.keys():
                self._unindex(name)
        for name in [name for name in names if name not in self._entries]:
            try:
                self._index(name, read_header(self.path / name))
            except Exception as error:
                self.ignore(self.path / name, error)

    def _index(self, name: str, header: Header) -> StoredFile:
        file = StoredFile(self.path / name, header.key, len(header.tokens), self._sizes[name])
        with self._index_lock:
            self._entries[name] = self._tree.add(header.key, header.tokens, header.min_length, file)
        return file

    def _unindex(self, name: str) -> None:
        with self._index_lock:
            if entry := self._entries.pop(name, None):
                self._tree.truncate(entry, 0)

    def ignore(self, path: Path, error: Exception) -> None:
        """Stop using a file until the next scan, and delete it if the error proves it corrupt."""
        with self._index_lock:
            self._unindex(path.name)
            was_logged = path.name in self._ignored
            self._ignored.add(path.name)
        if isinstance(error, CorruptFileError):
            with contextlib.suppress(OSError):
                path.unlink()
                log.warning("deleted the corrupt checkpoint %s: %s", path, first_line(error))
                return
        if not was_logged:
            log.warning("ignoring the checkpoint %s: %s", path, first_line(error))

    def touch(self, files: Sequence[StoredFile]) -> None:
        """Mark a prompt's files as used. Its first file counts as the most recent, since the others need it."""
        now = time.time_ns()
        for rank, file in enumerate(files):
            with contextlib.suppress(OSError):
                os.utime(file.path, ns=(now, now - 1000 * rank))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Lock the folder against other writers, and scan it. `add` and `make_room` need this."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            for leftover in self.path.glob(f"*{_PARTIAL}"):  # its writer died, or it would still hold the lock
                leftover.unlink(missing_ok=True)
            self.scan()
            yield
        finally:
            os.close(descriptor)

    def make_room(self, nbytes: int, kept: Sequence[StoredFile] = ()) -> bool:
        """Delete the least recently used files, but none of `kept`, until `nbytes` more fit. Return whether they do."""
        if nbytes + sum(file.nbytes for file in kept) > self.max_bytes:
            return False
        kept_names = {file.path.name for file in kept}
        while self.nbytes + nbytes > self.max_bytes:
            name = next(name for name in self._sizes if name not in kept_names)
            self._unindex(name)
            (self.path / name).unlink(missing_ok=True)
            self.nbytes -= self._sizes.pop(name)
            self._on_evict()
            log.info("deleted the checkpoint %s to keep the budget", self.path / name)
        return True

    def add(self, name: str, contents: bytes, header: Header) -> StoredFile:
        """Write a file, which appears whole or not at all."""
        descriptor, partial = tempfile.mkstemp(_PARTIAL, dir=self.path)  # readable by this user alone
        try:
            with open(descriptor, "wb") as file:
                file.write(contents)
            os.replace(partial, self.path / name)
        finally:
            Path(partial).unlink(missing_ok=True)
        self.nbytes += len(contents) - self._sizes.pop(name, 0)
        self._sizes[name] = len(contents)
        return self._index(name, header)
