"""Converts the message types that both services share."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any, TypeVar

import numpy as np
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from numpy.typing import NDArray

from draftwire import plan
from draftwire.compute import Compute
from draftwire.draft import DrafterInfo
from draftwire.errors import Code, DraftwireError, require
from draftwire.sampling import Sampling
from draftwire.v1 import common_pb2 as pb

M = TypeVar("M", bound=Message)
T = TypeVar("T")

PIECE_BYTES = 1 << 20  # well under gRPC's 4 MiB, since one oversized message kills its stream

DTYPES = {"float32": pb.DATA_TYPE_FLOAT32, "float16": pb.DATA_TYPE_FLOAT16, "bfloat16": pb.DATA_TYPE_BFLOAT16}
KV_DTYPES = DTYPES | {"int8": pb.DATA_TYPE_INT8, "int16": pb.DATA_TYPE_INT16}


@dataclass(frozen=True)
class Malformed:
    """A command that could not be read. It is refused in its turn, like any other."""

    row: int
    error: DraftwireError
    tag: int = 0


def read_fields(kind: type[T], message: Message, **known: Any) -> T:
    """Return a dataclass filled from the message's fields of the same names."""
    for field in fields(kind):  # type: ignore[arg-type]
        if field.name not in known:
            value = getattr(message, field.name)
            known[field.name] = value if isinstance(value, str | bytes | int | float) else tuple(value)
    return kind(**known)


def read_sampling(message: pb.Sampling) -> Sampling:
    return read_fields(Sampling, message, top_p=message.top_p if message.HasField("top_p") else 1.0)


def write_sampling(sampling: Sampling) -> pb.Sampling:
    return pb.Sampling(**{field.name: getattr(sampling, field.name) for field in fields(sampling)})


def read_drafter_info(message: pb.DrafterInfo) -> DrafterInfo:
    return read_fields(DrafterInfo, message, compute=read_fields(Compute, message.compute))


def write_drafter_info(info: DrafterInfo) -> pb.DrafterInfo:
    return pb.DrafterInfo(**asdict(info))


def read_error(message: pb.RowError) -> DraftwireError:
    return DraftwireError(message.message, Code(message.code))


def write_error(error: DraftwireError) -> pb.RowError:
    return pb.RowError(code=error.code, message=error.message)


def write_plan(value: plan.Plan) -> pb.DraftingPlan:
    def tagged(part: dict[str, Any]) -> dict[str, Any]:
        return {part.pop("mode"): {key: tagged(inner) if key == "placement" else inner for key, inner in part.items()}}

    return json_format.ParseDict(tagged(value.model_dump(exclude_none=True)), pb.DraftingPlan())


def read_plan(message: pb.DraftingPlan) -> plan.Plan:
    def untagged(oneof: dict[str, Any]) -> dict[str, Any]:
        for mode, part in oneof.items():
            return {"mode": mode} | {
                key: untagged(inner) if key == "placement" else inner for key, inner in part.items()
            }
        return {}

    return plan.parse(untagged(json_format.MessageToDict(message, preserving_proto_field_name=True)))


def write_tensor(array: NDArray[np.float32]) -> Iterator[pb.Tensor]:
    data = np.ascontiguousarray(array, dtype="<f4").reshape(-1).view(np.uint8)
    for offset in range(0, len(data), PIECE_BYTES):
        piece = data[offset : offset + PIECE_BYTES].tobytes()
        yield pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=array.shape, data=piece, offset=offset)


def write_small_tensor(array: NDArray[np.float32]) -> pb.Tensor:
    """Encode a tensor in one piece, as bf16 if that loses nothing."""
    halves = np.ascontiguousarray(array, dtype="<f4").reshape(-1).view("<u2")
    if halves[::2].any():
        return pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=array.shape, data=halves.tobytes())
    return pb.Tensor(dtype=pb.DATA_TYPE_BFLOAT16, shape=array.shape, data=halves[1::2].tobytes())


class TensorReader:
    """Joins the pieces of one tensor after another."""

    def __init__(self) -> None:
        self._data = bytearray()
        self._form: tuple[int, tuple[int, ...]] | None = None

    def add(self, piece: pb.Tensor) -> NDArray[np.float32] | None:
        """Take a piece, and return the whole tensor as fp32 if it was the last."""
        require(piece.dtype in DTYPES.values(), "the tensor has no known dtype")
        require(0 < len(piece.shape) <= 8 and min(piece.shape) > 0, "the tensor needs 1 to 8 dimensions, none empty")
        form = (piece.dtype, tuple(piece.shape))
        size = math.prod(piece.shape) * (4 if piece.dtype == pb.DATA_TYPE_FLOAT32 else 2)
        require(self._form in (None, form), "the pieces of a tensor disagree on its dtype or shape")
        require(piece.offset == len(self._data), "a piece of a tensor does not start where the last one ended")
        require(0 < len(piece.data) <= size - piece.offset, f"the tensor's data does not fit its {size} bytes")
        self._form = form
        self._data += piece.data
        if len(self._data) < size:
            return None
        data, self._data, self._form = self._data, bytearray(), None
        if piece.dtype == pb.DATA_TYPE_BFLOAT16:
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(form[1])
        stored = np.frombuffer(data, "<f4" if piece.dtype == pb.DATA_TYPE_FLOAT32 else "<f2")
        return stored.astype(np.float32, copy=False).reshape(form[1])


def parse_message(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise DraftwireError("a message is not valid protobuf") from None
