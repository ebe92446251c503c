"""A cache key that changes whenever a file does, so that what was parsed from the file can be reused."""

from pathlib import Path
from typing import NamedTuple


class FileVersion(NamedTuple):
    inode: int
    size: int
    changed_ns: int


def file_version(path: Path) -> FileVersion:
    status = path.stat()
    return FileVersion(status.st_ino, status.st_size, status.st_ctime_ns)
