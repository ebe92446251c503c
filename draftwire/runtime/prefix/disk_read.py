"""Restores a checkpoint from its files, one at a time."""

import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from typing import NamedTuple

from torch import Tensor

from draftwire.provider import Checkpoint
from draftwire.runtime.cache.native import NativeCache, StateLayout
from draftwire.runtime.prefix.checkpoint import CacheCheckpoint, paged_cache
from draftwire.runtime.prefix.file_format import PAGES, SNAPSHOT, read_state
from draftwire.runtime.prefix.folder import CheckpointFolder, StoredFile

Post = Callable[[Callable[[], None]], None]
"""Runs a function on the compute thread."""


class StateSource(NamedTuple):
    """The model or provider whose state a folder holds."""

    namespace: str
    layout: StateLayout | None  # of its caches, if they are native, and so can be stored page by page
    load_whole: Callable[[tuple[int, ...], Mapping[str, Tensor]], Checkpoint] | None = None


class FilePart(NamedTuple):
    """A file, and the positions that a prompt needs from it. A snapshot has none, and lies at `end`."""

    file: StoredFile
    start: int
    end: int
    offset: int  # of `start` among the file's positions


class DiskRead:
    """A read in progress. The reader thread checks each file, and the compute thread copies it into the cache.

    So neither thread is held for longer than one file takes, and only one file is in memory beside the cache.
    """

    def __init__(
        self,
        folder: CheckpointFolder,
        source: StateSource,
        reader: Executor,
        tokens: Sequence[int],
        parts: Sequence[FilePart],
        found: Checkpoint | None,
    ) -> None:
        """Prepare to read `parts`, which continue the pages of the checkpoint that was `found` in memory."""
        self._folder, self._source, self._reader = folder, source, reader
        self._tokens, self._parts, self._found = tokens, list(parts), found
        self._cache = NativeCache(source.layout) if source.layout else None
        if cache := paged_cache(found):
            self._cache = cache.fork(cache.length)
        self.is_cancelled = False

    def start(self, post: Post, on_done: Callable[[Checkpoint | None], None]) -> None:
        """Start to read. `on_done` gets the checkpoint on the compute thread, or None if a file could not be used."""
        self._post, self._on_done = post, on_done
        self._read_next()

    def _read_next(self) -> None:
        part = self._parts.pop(0)
        reading = self._reader.submit(read_state, part.file.path, part.file.key, self._tokens[: part.end])
        reading.add_done_callback(lambda _: self._post(functools.partial(self._on_read, part, reading)))

    def _on_read(self, part: FilePart, reading: Future[tuple[tuple[int, ...], dict[str, Tensor]]]) -> None:
        if self.is_cancelled:
            return
        try:
            checkpoint = self._load(part, *reading.result())
        except Exception as error:
            self._folder.ignore(part.file.path, error)
            self._on_done(None)
            return
        if self._parts:
            self._read_next()
        else:
            self._on_done(checkpoint)

    def _load(self, part: FilePart, stored: tuple[int, ...], state: Mapping[str, Tensor]) -> Checkpoint | None:
        """Take a file's state, and return the checkpoint if this was its last file."""
        if self._cache and part.file.key.kind == PAGES:
            self._cache.load_pages(state, part.offset, part.end - part.start)
        elif self._cache and part.file.key.kind == SNAPSHOT:
            self._cache.load_snapshot(state, len(stored))
        else:
            assert self._source.load_whole
            whole = self._source.load_whole(stored, state)
            return whole if len(stored) == part.end else whole.cropped(part.end)
        return None if self._parts else CacheCheckpoint.capture(self._tokens[: part.end], self._cache)
