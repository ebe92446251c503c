"""The structs and ops of csrc/jobs.h, as the compiled kernels describe them. Nothing is defined a second time here."""

import ctypes
import operator
import re
import struct

from draftwire.runtime.backends.cpu import _kernels

_STALE = "the CPU kernels were built from other sources; install again"


class Struct:
    """Called with every field by name, it gives the struct's bytes. A pointer is an address, or 0."""

    def __init__(self, name: str, size: int, fields: dict[str, str]) -> None:
        self._name, self._fields, self._values = name, fields.keys(), operator.itemgetter(*fields)
        self._struct = struct.Struct(
            "".join({"double": "d", "int64_t": "q"}.get(kind, "Q") for kind in fields.values())
        )
        if self._struct.size != size:
            raise ImportError(f"{name} has a field that is not eight bytes wide")

    def __call__(self, **fields: float) -> bytes:
        if fields.keys() != self._fields:
            raise TypeError(f"{self._name} and its caller disagree about {sorted(fields.keys() ^ self._fields)}")
        return self._struct.pack(*self._values(fields))


class Pinned:
    """Structs in memory that jobs can point at, for as long as this object lives."""

    def __init__(self, structs: bytes, *held: object) -> None:
        self._memory, self._held = ctypes.create_string_buffer(structs), held  # and what the structs point at
        self.address = ctypes.addressof(self._memory)

    def overwrite(self, other: "Pinned") -> None:
        """What the new structs point at stays alive only while `other` does."""
        self._memory.raw = other._memory.raw


_DESCRIPTION = _kernels.describe()
_STRUCTS = {
    name: Struct(name, int(size), dict(re.findall(r" (\w+):([^;]+);", fields)))
    for name, size, fields in re.findall(r"^struct (\w+) (\d+)(.*)$", _DESCRIPTION, re.MULTILINE)
}
_OPS = re.findall(r"^op (\w+) (\w+)$", _DESCRIPTION, re.MULTILINE)
FORMATS, ACTIVATIONS = (
    {name: number for number, name in enumerate(re.findall(rf"^{kind} (\w+)$", _DESCRIPTION, re.MULTILINE))}
    for kind in ("format", "activation")
)


def _struct(name: str) -> Struct:
    if name not in _STRUCTS:
        raise ImportError(_STALE)
    return _STRUCTS[name]


class Op:
    """Called with its job's fields, it gives the bytes of a call."""

    def __init__(self, name: str) -> None:
        if name not in dict(_OPS):
            raise ImportError(_STALE)
        self._number, self._job = struct.pack("q", [*dict(_OPS)].index(name)), _struct(dict(_OPS)[name])

    def __call__(self, **fields: float) -> bytes:
        return self._number + self._job(**fields)


Layout, Weight, Span, Pick = map(_struct, ("Layout", "Weight", "Span", "Pick"))
PagedBatch, RecurrentBatch, RecurrentRow = map(_struct, ("PagedBatch", "RecurrentBatch", "RecurrentRow"))
repack, condense, embed, linear, route, combine = map(Op, ("repack", "condense", "embed", "linear", "route", "combine"))
norm, gated, soft_cap, logsumexp = map(Op, ("norm", "gated", "soft_cap", "logsumexp"))
attention, delta_net, sample = map(Op, ("attention", "delta_net", "sample"))
