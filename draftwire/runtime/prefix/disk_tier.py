"""Keeps checkpoints on disk. A native cache is stored in parts, so that each position is written once."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from draftwire.errors import Code, first_line, require
from draftwire.provider import Checkpoint
from draftwire.runtime.backends.handoff import record_handoff
from draftwire.runtime.prefix.checkpoint import min_length, paged_cache
from draftwire.runtime.prefix.disk_read import DiskRead, FilePart, StateSource
from draftwire.runtime.prefix.file_format import PAGES, SNAPSHOT, WHOLE, FileKey, Header, encode
from draftwire.runtime.prefix.folder import CheckpointFolder, StoredFile

log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 32
_FILE_BYTES = 32 << 20  # of pages; it bounds the memory of a read or a write, and how long either holds the GIL
_MIN_FILES = 8  # that fit in the budget, so that a prompt which is over it keeps its start
_READ_SPEEDUP = 20  # reading a token's state is at least this much cheaper than computing it


class DiskTier:
    """Reads and writes on threads of its own. Whatever goes wrong with the folder, the result is a logged miss."""

    def __init__(self, path: Path, max_bytes: int, source: StateSource, on_evict: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):  # the writer reports why a folder cannot be reached
            problem = f"cannot keep checkpoints in {path}: it is not a folder"
            require(path.is_dir() or not path.exists(), problem, Code.FAILED_PRECONDITION)
        self._source, self.folder = source, CheckpointFolder(path, max_bytes, on_evict)
        with contextlib.suppress(OSError):
            self.folder.scan()
        self._unwritten: queue.Queue[Callable[[], object] | None] = queue.Queue(_MAX_UNWRITTEN)
        self._unwritten.put(lambda: self.folder.make_room(0))
        self._reader = ThreadPoolExecutor(1, "checkpoint-reader")
        self._writer = threading.Thread(target=self._write_all, name="checkpoint-writer", daemon=True)
        self._writer.start()

    def _key(self, key: str, kind: str) -> FileKey:
        return FileKey(self._source.namespace, key, kind)

    def _page_parts(self, key: str, tokens: NDArray[np.int32]) -> list[FilePart]:
        """Return the files that hold the pages of a prompt, from its start up to the first gap."""
        parts = []
        for start, end, entry in self.folder.spans(self._key(key, PAGES), tokens):
            if entry is None:
                break
            parts.append(FilePart(entry.value, start, end, start + 1 - entry.min_length))
        return parts

    def _parts(self, key: str, tokens: NDArray[np.int32]) -> list[FilePart]:
        """Return the files of the longest prefix that can be restored."""
        layout = self._source.layout
        parts = self._page_parts(key, tokens) if layout else []
        if layout and parts and not layout.footprint.croppable:
            length, snapshot = self.folder.longest(self._key(key, SNAPSHOT), tokens[: parts[-1].end])
            parts = [part._replace(end=min(part.end, length)) for part in parts if part.start < length]
            parts += [FilePart(snapshot.value, length, length, 0)] if snapshot else []
        length, whole = self.folder.longest(self._key(key, WHOLE), tokens)
        if whole and length > (parts[-1].end if parts else 0):
            return [FilePart(whole.value, 0, length, 0)]
        return parts

    def longest(self, key: str, tokens: Sequence[int]) -> int:
        """Return how many of `tokens` it can restore."""
        parts = self._parts(key, np.asarray(tokens, np.int32))
        return parts[-1].end if parts else 0

    def read(self, key: str, tokens: Sequence[int], found: Checkpoint | None) -> DiskRead | None:
        """Return a read of the longest stored prefix, if that is enough longer than what was `found` in memory."""
        parts = self._parts(key, np.asarray(tokens, np.int32))
        known = len(found.tokens) if found else 0
        if not parts or parts[-1].end <= known:
            return None
        start = known if paged_cache(found) and parts[0].file.key.kind != WHOLE else 0
        needed = [part for part in parts if part.end > start]
        skipped = max(0, start - needed[0].start)
        needed[0] = needed[0]._replace(start=needed[0].start + skipped, offset=needed[0].offset + skipped)
        num_read = needed[-1].file.length - needed[0].start + needed[0].offset
        if (parts[-1].end - known) * _READ_SPEEDUP < num_read:
            return None
        self._reader.submit(self.folder.touch, [part.file for part in parts])
        return DiskRead(self.folder, self._source, self._reader, tokens, needed, found)

    def put(self, key: str, checkpoint: Checkpoint) -> None:
        """Queue a checkpoint for writing. If the disk cannot keep up, it is dropped."""
        receive = record_handoff()  # on a GPU, the pass that fills its pages may still be queued

        def write() -> None:
            receive()
            self._write(key, checkpoint)

        with contextlib.suppress(queue.Full):
            self._unwritten.put_nowait(write)

    def _write_all(self) -> None:
        last_problem = None
        while write := self._unwritten.get():
            try:
                with self.folder.writing():
                    write()
            except Exception as error:
                problem = getattr(error, "strerror", None) or first_line(error)
                if problem != last_problem:
                    log.warning("cannot save checkpoints in %s: %s", self.folder.path, problem)
                last_problem = problem
            del write  # or its pages would stay alive until the next one comes

    def _write(self, key: str, checkpoint: Checkpoint) -> None:
        tokens = np.array(checkpoint.tokens, np.int32)
        pages = self._page_parts(key, tokens)
        files: list[StoredFile] = [part.file for part in pages]
        for header, state in self._new_files(key, checkpoint, tokens, pages[-1].end if pages else 0):
            name, contents = encode(header, state)
            if not self.folder.make_room(len(contents), files):
                break
            files.append(self.folder.add(name, contents, header))
        self.folder.touch([*dict.fromkeys([*files, *(part.file for part in self._parts(key, tokens))])])

    def _new_files(
        self, key: str, checkpoint: Checkpoint, tokens: NDArray[np.int32], num_stored: int
    ) -> Iterator[tuple[Header, Mapping[str, Tensor]]]:
        """Yield what the folder lacks of a checkpoint, given that it has the pages of `num_stored` positions."""
        cache = paged_cache(checkpoint)
        if cache:
            file_bytes = min(_FILE_BYTES, self.folder.max_bytes // _MIN_FILES)
            step = max(1, file_bytes // cache.layout.footprint.token_bytes)
            for start in range(num_stored, len(tokens), step):
                end = min(start + step, len(tokens))
                yield Header(self._key(key, PAGES), tokens[:end], start + 1), cache.page_tensors(start, end)
            if cache.layout.footprint.croppable:
                return
        header = Header(self._key(key, SNAPSHOT if cache else WHOLE), tokens, min_length(checkpoint))
        length, entry = self.folder.longest(header.key, tokens)
        if entry and length == len(tokens) and entry.min_length <= header.min_length:
            return
        if (state := cache.snapshot_tensors() if cache else checkpoint.tensors()) is not None:
            yield header, state

    def close(self, timeout: float = 10.0) -> None:
        """Wait, within the timeout, for what is still to be written."""
        self._reader.shutdown(wait=False)
        deadline = time.monotonic() + timeout
        with contextlib.suppress(queue.Full):
            self._unwritten.put(None, timeout=timeout)
            self._writer.join(deadline - time.monotonic())
