"""Tells one state of a file from the next, so that what was parsed from it can be kept."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    inode: int
    size: int
    changed: int


def stamp(path: Path) -> Stamp:
    status = path.stat()
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)
