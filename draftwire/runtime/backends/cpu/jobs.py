"""Builds the argument structs of csrc/jobs.h, from the description that the compiled kernels give of them."""

import ctypes
import operator
import re
import struct

from draftwire.runtime.backends.cpu import _kernels

_STALE = "the CPU kernels were built from other sources; install again"


class Struct:
    """A C struct. Call it with every field by name to get its bytes. A pointer is an address, or 0."""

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


class PinnedStructs:
    """Structs at a fixed address, which jobs can point at for as long as this object lives."""

    def __init__(self, structs: bytes, *held: object) -> None:
        self._memory, self._held = ctypes.create_string_buffer(structs), held  # `held` is what they point at
        self.address = ctypes.addressof(self._memory)

    def overwrite(self, other: "PinnedStructs") -> None:
        """Copy other structs over these. What they point at stays alive only while `other` does."""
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
    """A kernel. Call it with its job's fields to get the bytes of a call."""

    def __init__(self, name: str) -> None:
        if name not in dict(_OPS):
            raise ImportError(_STALE)
        self._number, self._job = struct.pack("q", [*dict(_OPS)].index(name)), _struct(dict(_OPS)[name])

    def __call__(self, **fields: float) -> bytes:
        return self._number + self._job(**fields)


Layout, Weight, Span, SampleRequest = map(_struct, ("Layout", "Weight", "Span", "SampleRequest"))
PagedBatch, RecurrentBatch, RecurrentRow = map(_struct, ("PagedBatch", "RecurrentBatch", "RecurrentRow"))
repack, compress_bf16, embed, linear, route = map(Op, ("repack", "compress_bf16", "embed", "linear", "route"))
norm, gated, soft_cap, logsumexp = map(Op, ("norm", "gated", "soft_cap", "logsumexp"))
combine, attention, delta_net, sample = map(Op, ("combine", "attention", "delta_net", "sample"))
