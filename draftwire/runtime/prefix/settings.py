"""The budgets of a service's caches. This imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CacheSettings:
    kv_bytes: int  # the most for running rows
    prefix_bytes: int  # the most for cached prefixes, which give way to running rows
    total_bytes: int  # the most for both
    reserved_bytes: int = 0  # to allocate on a GPU at start-up
    spare_bytes: Callable[[], int] | None = None  # what other programs leave free now; below 0, cached prefixes go
    folder: Path | None = None
    disk_bytes: int = 0
