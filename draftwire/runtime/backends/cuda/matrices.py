"""Holds weights on the GPU, and launches the kernels that multiply by them."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from draftwire.errors import Code, DraftwireError, require
from draftwire.runtime.backends.cuda.kernels import UNFUSED, linear
from draftwire.runtime.backends.ops import Matrix, Ops
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.runtime.weights.layouts import PackedLayout


class DeviceSegment(NamedTuple):
    """Consecutive outputs that share a format."""

    data: Tensor  # [experts, outputs, inputs] of floats, or each expert's panels
    layout: PackedLayout | None
    first: int
    outputs: int


@dataclass(frozen=True, slots=True)
class DeviceMatrix(Matrix):
    segments: Sequence[DeviceSegment] = ()


class Tile(NamedTuple):
    """The part of a product that one Triton program computes. It changes the speed, but no bit of the result."""

    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int


class Routes(NamedTuple):
    """The (token, expert) pairs grouped by expert, as `rowwise.route` writes them."""

    tiles: Tensor
    members: Tensor
    capacity: int
    pairs_per_input: int  # pairs that read one row of the input


TILE_TOKENS = (8, 16, 64, 128)


def tile_tokens(tokens: int) -> int:
    return next((each for each in TILE_TOKENS if tokens <= each), TILE_TOKENS[-1])


def choose_tile(tokens: int, segment: DeviceSegment) -> Tile:
    """Choose a tile. Sums are never split, so few outputs need narrow tiles to reach every multiprocessor."""
    if segment.data.dtype is torch.float32:  # no tensor core keeps its precision
        return Tile(tokens, 32, 32, 4, 2)
    if segment.layout:
        return Tile(tokens, 32, 256, 4, 3) if tokens <= 16 else Tile(tokens, 64, 64, 4, 3)
    if tokens <= 16:
        return Tile(tokens, 32, 256, 2, 4)
    return Tile(tokens, 64, 64, 4, 4) if tokens <= 64 else Tile(tokens, 128, 64, 8, 3)


def multiply(
    x: Tensor, matrix: Matrix, out: Tensor, residual: Tensor | None, tokens: int, routes: Routes | None = None
) -> Tensor:
    """Write x @ matrix^T + bias + residual to `out`. `tokens` is the number of tokens in a tile."""
    assert isinstance(matrix, DeviceMatrix) and x.shape[1] == matrix.inputs and x.is_contiguous()
    assert residual is None or (residual.shape == out.shape and residual.is_contiguous())
    for segment in matrix.segments if len(out) else ():
        tile, (data, layout, first, outputs) = choose_tile(tokens, segment), segment
        # A large pass reads its input many times, so it pays to round it once. The kernel rounds in the same way.
        operand = x.to(torch.bfloat16 if layout else data.dtype) if tokens > 16 else x
        grid = len(routes.tiles) if routes else cdiv(len(x), tokens), cdiv(outputs, tile.outputs)
        linear.linear[grid](
            operand,
            data,
            out if matrix.bias is None else matrix.bias[..., first:],
            out if residual is None else residual[:, first:],
            out[:, first:],
            len(x),
            outputs,
            matrix.inputs,
            matrix.outputs,
            int(matrix.bias is not None),
            int(residual is not None),
            *(routes or (None, None, 0, 0)),
            data.stride(0),
            layout,
            tile.tokens,
            tile.outputs,
            tile.depth,
            num_warps=tile.warps,
            num_stages=tile.stages,
            **UNFUSED,
        )
    return out


class DevicePacker:
    def __init__(self, device: torch.device, threads: int) -> None:
        self._device, self._threads = device, threads

    @functools.cached_property
    def _repacker(self) -> Ops:
        try:
            from draftwire.runtime.backends.cpu.ops import NativeOps
        except ImportError:
            problem = "quantised weights are laid out by the CPU kernels: reinstall with a C compiler on PATH"
            raise DraftwireError(problem, Code.FAILED_PRECONDITION) from None
        return NativeOps(self._threads)

    def pack(
        self, stack: Sequence[Sequence[StoredMatrix]], bias: Tensor | None, quantization: WeightFormat | None
    ) -> DeviceMatrix:
        """Pack one matrix, or one for each expert, from its parts."""
        shapes = {tuple((part.format, len(part), part.columns) for part in parts) for parts in stack}
        alike = len(shapes) == len({part.columns for part in stack[0]}) == 1
        require(alike, "the parts of a matrix, or a layer's experts, differ in their type or shape", Code.DATA_LOSS)
        segments, first = [], 0
        for _, run in itertools.groupby(range(len(stack[0])), lambda index: stack[0][index].format):
            indices = list(run)
            packed = [self._lay_out([parts[index] for index in indices], quantization) for parts in stack]
            data = torch.stack([each for each, _ in packed]) if len(packed) > 1 else packed[0][0][None]
            segments.append(DeviceSegment(data, packed[0][1], first, sum(len(stack[0][index]) for index in indices)))
            first += segments[-1].outputs
        bias = None if bias is None else bias.to(self._device, torch.float32, copy=True)
        return DeviceMatrix(segments[0].data, first, stack[0][0].columns, bias, segments)

    def _lay_out(
        self, parts: Sequence[StoredMatrix], quantization: WeightFormat | None
    ) -> tuple[Tensor, PackedLayout | None]:
        if quantization or parts[0].format.quantised:
            (segment,) = self._repacker.pack(parts, quantization=quantization).segments  # type: ignore[attr-defined]
            return segment.data.to(self._device, copy=True), segment.layout
        data = torch.empty(sum(map(len, parts)), parts[0].columns, dtype=parts[0].data.dtype, device=self._device)
        for rows, part in zip(data.split_with_sizes([len(part) for part in parts]), parts, strict=True):
            rows.copy_(part.data)
        return data, None
