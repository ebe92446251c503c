"""Keeps a value that was read from files up to date."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Generic, TypeVar

from draftwire.errors import DraftwireError
from draftwire.inputs.file_version import FileVersion, file_version

log = logging.getLogger(__name__)

T = TypeVar("T")


class Reloading(Generic[T]):
    """Reads its value again once the files have changed and then stood still, so that no half-written one counts."""

    def __init__(self, what: str, paths: Iterable[Path], read: Callable[[], T]) -> None:
        self._what, self._read = what, read
        self._paths = [path for path in paths if path.is_file()]  # a pipe can be read only once
        self._read_versions = self._seen_versions = self._versions()
        self.value = read()

    def _versions(self) -> list[FileVersion] | None:
        try:
            return [file_version(path) for path in self._paths]
        except OSError:
            return None

    def poll(self) -> bool:
        """Look at the files, and return whether the value is new. If they are broken, it stays as it was."""
        before = self._seen_versions
        self._seen_versions = self._versions()
        if self._seen_versions != before or before == self._read_versions:
            return False
        self._read_versions = before
        try:
            self.value = self._read()
        except DraftwireError as error:
            log.error("keeping the old %s: %s", self._what, error.message)
            return False
        log.info("reloaded the %s", self._what)
        return True
