"""Describes where a process computes, so that a verifier can tell whether lookahead would slow its target."""

import hashlib
import os
import socket
from dataclasses import dataclass, fields
from pathlib import Path

from draftwire.errors import require


def _cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Return the cores that this process may use, under its affinity mask and its container's quota."""
    import loky  # not at the top, since a client imports this module and never calls this

    return int(loky.cpu_count())


@dataclass(frozen=True)
class Compute:
    device: str = ""
    cpus: tuple[int, ...] = ()
    threads: int = 0

    @classmethod
    def here(cls, device: str = "cpu", threads: int | None = None) -> "Compute":
        try:
            machine = Path("/proc/sys/kernel/random/boot_id").read_text()  # containers on one host share it
        except OSError:
            machine = socket.gethostname()
        device = device.removesuffix(":0")
        name = hashlib.sha256(f"{machine}/{device}".encode()).hexdigest()[:16]
        return cls(name, _cpus(), threads or usable_cores()) if device == "cpu" else cls(name)

    def competes_with(self, other: "Compute") -> bool:
        if not self.device or self.device != other.device:
            return False
        shared = set(self.cpus) & set(other.cpus)
        return not self.cpus or (bool(shared) and self.threads + other.threads > len({*self.cpus, *other.cpus}))


@dataclass(frozen=True)
class Ranks:
    """This process's place among those that torchrun started."""

    rank: int = 0
    count: int = 1
    local_rank: int = 0
    local_count: int = 1

    @classmethod
    def from_environment(cls) -> "Ranks":
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        given = {field.name: os.environ.get(name) for field, name in zip(fields(cls), names, strict=True)}
        require(all(value.isdecimal() for value in given.values() if value), f"{', '.join(names)} must be numbers")
        return cls(**{name: int(value) for name, value in given.items() if value})

    def device(self, name: str) -> str:
        return f"cuda:{self.local_rank}" if name == "cuda" and self.count > 1 else name

    def threads(self, asked: int | None) -> int:
        return asked or max(1, usable_cores() // self.local_count)
