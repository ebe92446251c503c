"""Parses and checks a GGUF file's header: its metadata, and where each tensor lies.

gguf.GGUFReader makes several arrays of every string, which takes it seconds on a vocabulary, and it trusts counts.
"""

import functools
import hashlib
import math
import mmap
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFReader, GGUFValueType

from draftwire.errors import Code, DraftwireError
from draftwire.inputs.file_version import FileVersion, file_version
from draftwire.sources.gguf.ollama_keys import translate_ollama_keys

T = TypeVar("T")

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 64 << 20  # Gemma 4's is 15 MiB
MAX_STRINGS = 1 << 21  # Gemma 4 has 780,000 tokens and merges
MAX_ENTRIES = 1 << 16  # keys, and tensors
_FIRST_READ_BYTES = 4 << 20
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's place in its file, its type and its shape."""

    path: Path
    offset: int
    format: GGMLQuantizationType
    shape: tuple[int, ...]  # outermost first, as in torch

    @property
    def nbytes(self) -> int:
        block, block_bytes = GGML_QUANT_SIZES[self.format]
        return math.prod(self.shape) // block * block_bytes


@dataclass(frozen=True, eq=False)
class GgufHeader:
    path: Path
    metadata: dict[str, Any]  # an array is a list of strings or a numpy array
    tensors: dict[str, TensorInfo]
    digest: bytes

    def refuse(self, problem: str, code: Code = Code.DATA_LOSS) -> NoReturn:
        raise DraftwireError(f"{self.path} {problem}", code)

    def refuse_unsupported(self, feature: str) -> NoReturn:
        self.refuse(f"{feature}, which is not supported", Code.UNIMPLEMENTED)

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a metadata value of this type. Without a default, the file must have it."""
        value = self.metadata.get(key, default)
        if value is None:
            self.refuse(f"has no {key}")
        if kind in (float, bool) and type(value) is int:
            value = kind(value)  # type: ignore[call-arg]
        if not isinstance(value, kind):
            self.refuse(f"is damaged: its {key} is of the wrong type")
        return value


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self.data = data
        self.offset = 0
        self._strings_left = MAX_STRINGS

    def read_bytes(self, size: int) -> bytes:
        if self.offset + size > len(self.data):
            raise EOFError
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def unpack(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.read_bytes(struct.calcsize(f"<{layout}")))

    def strings(self, count: int) -> list[str]:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"it claims more than {MAX_STRINGS} strings")
        data, offset, length_at, found = self.data, self.offset, _LENGTH.unpack_from, []
        for _ in range(count):  # this loop is most of the time that it takes to open a file
            start = offset + 8
            offset = start + length_at(data, offset)[0]
            found.append(data[start:offset].decode(errors="replace"))
        if offset > len(data):
            raise EOFError
        self.offset = offset
        return found

    def value(self) -> Any:
        (kind,), count = self.unpack("I"), 1
        if is_array := kind == GGUFValueType.ARRAY:
            kind, count = self.unpack("IQ")
        if kind == GGUFValueType.STRING:
            return self.strings(count) if is_array else self.strings(1)[0]
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise ValueError(f"a value has the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        values = np.frombuffer(self.read_bytes(count * dtype.itemsize), dtype)
        if is_array:
            return values
        return float(str(values[0])) if dtype.kind == "f" else values[0].item()  # 1e-05, not 9.9999997e-06


def is_gguf(path: Path) -> bool:
    """Whether the file starts with GGUF's magic number. A file in Ollama's store has no suffix to go by."""
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise DraftwireError(f"cannot read {path}: {error.strerror}", Code.NOT_FOUND) from None


def read_header(path: Path) -> GgufHeader:
    if not is_gguf(path):
        raise DraftwireError(f"{path} is not a GGUF file; give a model's folder or a GGUF file", Code.DATA_LOSS)
    return _read(path, file_version(path))


def copy_header(read: Callable[[int, int], bytes], size: int, path: Path) -> None:
    """Write a sparse copy of a remote file, with only what its config comes from. `read` takes a start and a count."""
    data, header = b"", None
    while header is None and len(data) < min(size, MAX_HEADER_BYTES):
        data += (more := read(len(data), min(max(len(data), _FIRST_READ_BYTES), size - len(data))))
        try:
            header = _parse(path, _Cursor(data), size)
        except (EOFError, struct.error):
            if not more:
                break
        except (ValueError, OverflowError):
            break  # opening the copy reports it
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        for name, info in header.tensors.items() if header else ():
            if name.startswith("rope_") and info.nbytes <= _FIRST_READ_BYTES:
                file.seek(info.offset)
                file.write(read(info.offset, info.nbytes))
        file.truncate(size)


@functools.lru_cache(maxsize=128)
def _read(path: Path, version: FileVersion) -> GgufHeader:
    with (
        path.open("rb") as file,
        mmap.mmap(file.fileno(), min(version.size, MAX_HEADER_BYTES), access=mmap.ACCESS_READ) as data,
    ):
        try:
            return _parse(path, _Cursor(data), version.size)
        except (EOFError, struct.error, OverflowError):
            end = "the end of the file" if version.size <= MAX_HEADER_BYTES else f"{MAX_HEADER_BYTES >> 20} MiB"
            problem = f"is cut short or damaged: its header runs past {end}"
        except ValueError as error:
            problem = f"is damaged: {error}"
    raise DraftwireError(f"{path} {problem}", Code.DATA_LOSS)


def _parse(path: Path, cursor: _Cursor, size: int) -> GgufHeader:
    _, version, tensor_count, key_count = cursor.unpack("IIQQ")
    if version not in (2, 3):
        what = "big-endian GGUF" if version & 0xFFFF == 0 else f"GGUF version {version}"
        raise DraftwireError(f"{path} is {what}; little-endian versions 2 and 3 load", Code.UNIMPLEMENTED)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise ValueError(f"it claims {tensor_count} tensors and {key_count} keys, and the limit is {MAX_ENTRIES}")
    metadata = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}
    entries = {cursor.strings(1)[0]: _tensor(path, cursor) for _ in range(tensor_count)}
    if (len(metadata), len(entries)) != (key_count, tensor_count):
        raise ValueError("a key or a tensor appears twice")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 4 or alignment.bit_count() != 1:
        raise ValueError("its alignment is not a power of two from 4")
    start = end = cursor.offset + -cursor.offset % alignment
    tensors = {}
    for name, (offset, format, shape) in sorted(entries.items(), key=lambda entry: entry[1]):
        tensors[name] = info = TensorInfo(path, start + offset, format, shape)
        if not 0 <= info.offset - end < alignment or offset % alignment:
            raise ValueError(f"the tensor {name[:80]!r} does not start where the one before it ends")
        end = info.offset + info.nbytes
    if tensors and end > size:
        raise DraftwireError(f"{path} is cut short: it has {size:,} bytes of {end:,}; fetch it again", Code.DATA_LOSS)
    translate_ollama_keys(metadata, {name: info.shape for name, info in tensors.items()})
    return GgufHeader(path, metadata, tensors, hashlib.sha256(cursor.data[: cursor.offset]).digest())


def _tensor(path: Path, cursor: _Cursor) -> tuple[int, GGMLQuantizationType, tuple[int, ...]]:
    (rank,) = cursor.unpack("I")
    if not 1 <= rank <= 4:
        raise ValueError(f"a tensor has {rank} dimensions")
    *sizes, kind, offset = cursor.unpack(f"{rank}QIQ")
    if kind not in GGML_QUANT_SIZES:
        message = f"{path} has weights of type {kind}, which this version of the gguf package does not know"
        raise DraftwireError(message, Code.UNIMPLEMENTED)
    format = GGMLQuantizationType(kind)
    if not all(sizes) or sizes[0] % GGML_QUANT_SIZES[format][0]:
        raise ValueError(f"a {format.name} tensor has the impossible sizes {sizes}")
    return offset, format, tuple(reversed(sizes))
