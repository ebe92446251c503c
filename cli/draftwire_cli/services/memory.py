"""Divides a machine's memory among the weights, the caches, a drafter and other programs."""

import contextlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from draftwire.runtime.prefix.settings import CacheSettings
from draftwire_cli import options
from draftwire_cli.services.config import SMALL_DRAFTER_BUDGETS, ServiceConfig

_MIN_CACHE_BYTES = 256 << 20
_VERIFIER_PROCESS_BYTES = 400 << 20  # of Python, torch and the tokenizer
_LEFT_TO_OTHERS = 0.15  # of the memory: for the system, other programs and a pass's activations
_DRAFTER_PROCESS_BYTES = 640 << 20  # a small draft model's weights, and its process
_DRAFTER_CACHE_SHARE = 0.1  # of the memory, beside a verifier
_MAX_DRAFTER_CACHE_BYTES = 2560 << 20
_MODEL_BYTES = 150 << 20  # of one among several models: its tokenizer and its workers
_WANTED_CACHE_BYTES = 2 << 30  # rather than give a model less, another is unloaded


def host_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory, or the lowest limit of this process's cgroup and those above it, in v1 or v2."""
    limits, mount, lines = [int(psutil.virtual_memory().total)], root / "sys/fs/cgroup", []
    with contextlib.suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        base, file = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a limit of "max"
                limits.append(int((base / folder / file).read_text()))
    return min(limits)


@dataclass(frozen=True)
class DeviceMemory:
    total: int
    used: int  # by this process or, on a GPU, by any
    is_gpu: bool = False

    @classmethod
    def measure(cls, device: str) -> "DeviceMemory":
        if device.partition(":")[0] != "cuda":
            return cls(host_memory(), psutil.Process().memory_info().rss)
        import torch

        from draftwire.runtime.backends.devices import find_device

        free, total = torch.cuda.mem_get_info(find_device(device))
        return cls(total, total - free, is_gpu=True)

    @property
    def _drafter_cache_bytes(self) -> int:
        return min(int(self.total * _DRAFTER_CACHE_SHARE), _MAX_DRAFTER_CACHE_BYTES)

    @property
    def usable(self) -> int:
        return int(self.total * (1 - _LEFT_TO_OTHERS))

    def for_weights(self, with_drafter: bool) -> int:
        """Return the most that a target's weights may take, if the caches are as small as they can be."""
        drafter = _DRAFTER_PROCESS_BYTES + _MIN_CACHE_BYTES if with_drafter else 0
        return max(0, self.usable - drafter - _VERIFIER_PROCESS_BYTES - _MIN_CACHE_BYTES)

    def for_verifier_caches(self, with_drafter: bool) -> int:
        drafter = _DRAFTER_PROCESS_BYTES + self._drafter_cache_bytes if with_drafter else 0
        return max(self.usable - drafter - self.used, _MIN_CACHE_BYTES)

    def for_drafter_caches(self, beside_verifier: bool) -> int:
        most = self._drafter_cache_bytes if beside_verifier else _MAX_DRAFTER_CACHE_BYTES
        return max(min(self.usable - self.used, most), _MIN_CACHE_BYTES)


@dataclass(frozen=True)
class BudgetFlags:
    kv_bytes: int | None
    prefix_bytes: int | None
    folder: Path | None
    disk_bytes: int

    @classmethod
    def parse(cls, config: ServiceConfig) -> "BudgetFlags":
        sizes = {"--kv-budget": config.kv_budget, "--prefix-budget": config.prefix_budget}
        kv, prefix = (None if text == "auto" else options.parse_size(flag, text) for flag, text in sizes.items())
        folder = config.checkpoint_dir and Path(os.path.expanduser(config.checkpoint_dir))
        return cls(kv, prefix, folder, options.parse_size("--checkpoint-budget", config.checkpoint_budget))

    def settings(self, free_bytes: int, is_gpu: bool) -> CacheSettings:
        """Return the caches' settings. A budget that is not given shares `free_bytes` with the other."""
        kv, prefix = self.kv_bytes, self.prefix_bytes
        given = (kv or 0) + (prefix or 0)
        total = given if kv is not None and prefix is not None else max(given, free_bytes)
        kv, prefix = (total if each is None else each for each in (kv, prefix))
        settings = CacheSettings(kv, prefix, total, given, folder=self.folder, disk_bytes=self.disk_bytes)
        return settings if is_gpu or self.prefix_bytes is not None else replace(settings, spare_bytes=_spare_host_bytes)


class ModelShares:
    """Divides the memory among several models. Each has its weights and its drafter, and the rest goes to caches."""

    def __init__(self, memory: DeviceMemory) -> None:
        self.capacity = memory.usable - _VERIFIER_PROCESS_BYTES
        self._fixed_bytes: dict[str, int] = {}
        self._needed_bytes: dict[str, int] = {}

    def add(self, name: str, weight_bytes: int, with_drafter: bool, budgets: BudgetFlags) -> None:
        drafter = _DRAFTER_PROCESS_BYTES + sum(SMALL_DRAFTER_BUDGETS.values()) if with_drafter else 0
        given = (budgets.kv_bytes or 0) + (budgets.prefix_bytes or 0)
        has_both = budgets.kv_bytes is not None and budgets.prefix_bytes is not None
        self._fixed_bytes[name] = weight_bytes + drafter + _MODEL_BYTES
        self._needed_bytes[name] = self._fixed_bytes[name] + (given if has_both else max(given, _WANTED_CACHE_BYTES))

    def total_bytes(self, name: str) -> int:
        """Return a model's share: its need and an equal part of the surplus, or else a whole fraction of the memory."""
        needed, surplus = self._needed_bytes[name], self.capacity - sum(self._needed_bytes.values())
        if surplus >= 0:
            return needed + surplus // len(self._needed_bytes)
        return self.capacity // max(1, self.capacity // needed)

    def cache_bytes(self, name: str) -> int:
        return max(self.total_bytes(name) - self._fixed_bytes[name], _MIN_CACHE_BYTES)


def _spare_host_bytes() -> int:
    """Return how much more the machine can give before it runs short. That is negative if it has."""
    memory = psutil.virtual_memory()
    return int(memory.available - memory.total * _LEFT_TO_OTHERS / 2)
