"""Where a process computes, so that a verifier can tell whether drafting ahead would slow its target."""

import hashlib
import math
import os
import socket
from dataclasses import dataclass
from pathlib import Path


def _cpus() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may use, which in a container can be far fewer than the host has."""
    try:
        quota, period = quota_file.read_text().split()
        return max(1, min(len(_cpus()), math.floor(int(quota) / int(period))))
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return len(_cpus())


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
