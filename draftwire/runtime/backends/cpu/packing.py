"""Packs stored weights into the kernels' layouts. The stored bytes are read once, by all the threads."""

import ctypes
import functools
import itertools
import logging
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.inputs.file_version import file_version
from draftwire.runtime.backends.cpu import _kernels, jobs
from draftwire.runtime.backends.cpu.runner import KernelRunner
from draftwire.runtime.backends.ops import GROUP, Matrix
from draftwire.runtime.memory import Arena, host_empty
from draftwire.runtime.weight_cache import WeightCache
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.runtime.weights.layouts import FP4_VALUES, IQ4_VALUES, LAYOUTS, PANEL, QUANTIZE_TYPES, WIDE, PackedLayout

log = logging.getLogger(__name__)

_WIDENED_WEIGHTS = 1 << 22  # how many are dequantised at a time, on their way to the wide layout


@dataclass(frozen=True)
class Segment:
    """Consecutive outputs of a matrix that share a format. For experts, `data` has each one's panels in turn."""

    data: Tensor  # bytes: [panels, chunks, chunk bytes] if there is a layout
    format: str
    layout: PackedLayout | None
    first: int
    outputs: int
    weight: jobs.PinnedStructs


@dataclass(frozen=True, slots=True)
class PackedMatrix(Matrix):
    segments: Sequence[Segment] = ()
    experts: int = 1

    @property
    def compressed(self) -> bool:
        return self.segments[0].format == "BF16_COMPRESSED"


@functools.cache
def _layout_struct(layout: PackedLayout) -> jobs.PinnedStructs:
    table = jobs.PinnedStructs(bytes(value % 256 for value in (FP4_VALUES if layout.fp4 else IQ4_VALUES)))
    struct = jobs.Layout(
        bits=layout.bits,
        centre=layout.centre,
        group=layout.group,
        span=layout.span,
        nested=layout.nested,
        minimums=layout.minimums,
        wide=layout.wide,
        fp4=layout.fp4,
        table=table.address if layout.table else 0,
        minimums_at=layout.minimums_at,
        scales_at=layout.scales_at,
        minimum_scales_at=layout.minimum_scales_at,
        codes_at=layout.codes_at,
        chunk_bytes=layout.chunk_bytes,
    )
    return jobs.PinnedStructs(struct, table)


def _weight_struct(
    data: Tensor, name: str, layout: PackedLayout | None, inputs: int, outputs: int, experts: int = 1
) -> jobs.PinnedStructs:
    struct = jobs.Weight(
        data=data.data_ptr(),
        format=jobs.FORMATS["Q8_0" if layout is WIDE else name],
        layout=_layout_struct(layout).address if layout else 0,
        inputs=inputs,
        outputs=outputs,
        group_bytes=data.nbytes // experts // max(1, -(-outputs // GROUP)),
    )
    return jobs.PinnedStructs(struct, data)


def _row_groups(parts: Sequence[Tensor], block: Tensor) -> Iterator[Tensor]:
    """Yield the rows of `parts` through one reused block. Larger temporaries would fragment the heap by gigabytes."""
    filled = 0
    for part in parts:
        while len(part):
            count = min(len(part), len(block) - filled)
            block[filled : filled + count, : part.shape[1]] = part[:count]
            part, filled = part[count:], (filled + count) % len(block)
            if not filled:
                yield block
    if filled:
        block[filled:] = 0
        yield block


class Packer:
    def __init__(self, runner: KernelRunner) -> None:
        self._runner, self._arena = runner, Arena()
        self.cache: WeightCache | None = None
        self._warned_formats: set[WeightFormat] = set()

    def pack(
        self, stack: Sequence[Sequence[StoredMatrix]], bias: Tensor | None, quantization: WeightFormat | None
    ) -> PackedMatrix:
        """Pack one matrix, or one for each expert, from its parts. `quantization` applies to parts that are floats."""
        if quantization:
            refusal = f"weights can be rounded to {', '.join(QUANTIZE_TYPES)}, but not to {quantization.name}"
            require(quantization.name in QUANTIZE_TYPES, refusal, Code.UNIMPLEMENTED)
        shapes = [[(part.format, len(part), part.columns) for part in parts] for parts in stack]
        alike = all(each == shapes[0] for each in shapes) and len({columns for *_, columns in shapes[0]}) == 1
        require(alike, "the parts of a matrix, or a layer's experts, differ in their type or shape", Code.DATA_LOSS)
        parts, inputs = stack[0], stack[0][0].columns
        formats = [quantization if quantization and not part.format.quantised else part.format for part in parts]
        runs = [(kind, list(indices)) for kind, indices in itertools.groupby(range(len(parts)), formats.__getitem__)]
        counts = [sum(len(parts[index]) for index in indices) for _, indices in runs]
        sizes = [
            len(stack) * (count + -count % GROUP) // PANEL * self._panel_bytes(kind, inputs)
            for (kind, _), count in zip(runs, counts, strict=True)
        ]
        data, is_packed = self._allocate(sum(sizes), stack, formats)
        segments = list[Segment]()
        for (kind, indices), count, own in zip(runs, counts, data.split_with_sizes(sizes), strict=True):
            layout = self._layout(kind)
            for expert, panels in () if is_packed else zip(stack, own.chunk(len(stack)), strict=True):
                self._repack(
                    _weight_struct(panels, kind.name, layout, inputs, count), layout, [expert[i] for i in indices]
                )
            own = own.view(-1, -(-inputs // layout.span), layout.chunk_bytes) if layout else own
            weight = _weight_struct(own, kind.name, layout, inputs, count, len(stack))
            segments.append(Segment(own, kind.name, layout, sum(counts[: len(segments)]), count, weight))
        return PackedMatrix(data, sum(counts), inputs, bias, segments, len(stack))

    def _allocate(
        self, size: int, stack: Sequence[Sequence[StoredMatrix]], formats: Sequence[WeightFormat]
    ) -> tuple[Tensor, bool]:
        """Return a matrix's memory, and whether the weight cache has filled it. That keeps only quantised ones."""
        if self.cache is None or not any(kind.quantised for kind in formats):
            return self._arena.zeros(size), False
        rows = [part.data[len(part) // 3].contiguous().view(torch.uint8) for part in stack[0]]
        samples = [zlib.crc32(row.numpy().data) for row in rows]  # they tell apart matrices of one shape
        layouts = [(kind.name, self._layout(kind)) for kind in formats]
        key = self.cache.next_key(file_version(Path(_kernels.__file__)), size, layouts, samples)
        cached = self.cache.find(key, size)
        data = self._arena.zeros(size) if cached is None else torch.from_numpy(cached)
        self.cache.add(key, data.numpy())
        return data, cached is not None

    def _layout(self, kind: WeightFormat) -> PackedLayout | None:
        layout = LAYOUTS.get(kind.name, WIDE) if kind.quantised else None
        stored_bits = 8 * kind.block_bytes / kind.block
        if layout and layout.bits_per_weight > stored_bits + 1 and kind not in self._warned_formats:
            self._warned_formats.add(kind)
            message = "%s weights have no kernel of their own: they keep their values, but take %.1f bits for %.1f"
            log.warning(message, kind.name, layout.bits_per_weight, stored_bits)
        return layout

    def _panel_bytes(self, kind: WeightFormat, inputs: int) -> int:
        layout = self._layout(kind)
        if layout:
            return -(-inputs // layout.span) * layout.chunk_bytes
        return PANEL * (inputs + inputs % 2) * kind.block_bytes

    def _repack(self, weight: jobs.PinnedStructs, layout: PackedLayout | None, parts: Sequence[StoredMatrix]) -> None:
        first, inexact_flag = 0, ctypes.c_int64()
        for part in parts:
            step = max(1, _WIDENED_WEIGHTS // part.columns if layout is WIDE else len(part))
            for start in range(0, len(part), step):
                piece = StoredMatrix.of(part[start : start + step].floats()) if layout is WIDE else part
                source = piece.data.contiguous()
                call = jobs.repack(
                    source=source.data_ptr(),
                    format=jobs.FORMATS[piece.format.name],
                    rows=len(source),
                    row_bytes=source.nbytes // len(source),
                    weight=weight.address,
                    first=first + start,
                    inexact_flag=ctypes.addressof(inexact_flag),
                )
                self._runner.submit(call)
            require(
                not inexact_flag.value, f"{part.format.name} weights hold values that no layout keeps", Code.DATA_LOSS
            )
            first += len(part)

    def compress_bf16(self, parts: Sequence[StoredMatrix], bias: Tensor | None) -> PackedMatrix | None:
        """Pack bf16 weights without loss in three quarters of the bytes, or return None if too many are outliers."""
        inputs, outputs = parts[0].columns, sum(map(len, parts))
        padded_inputs = inputs + -inputs % 8
        max_outliers = padded_inputs // 4 + 32
        size = 64 + padded_inputs * GROUP * 3 // 2 + (max_outliers * 8 + 63) // 64 * 64
        data = host_empty((-(-outputs // GROUP), size), torch.uint8)  # not in the arena, since it may be dropped
        blocks = _row_groups([part.data for part in parts], torch.zeros(GROUP, padded_inputs, dtype=torch.bfloat16))
        for group, block in zip(data, blocks, strict=True):
            self._runner.submit(
                jobs.compress_bf16(source=block.data_ptr(), group=group.data_ptr(), padded_k=padded_inputs)
            )
        if data[:, :64].view(torch.int64)[:, 2].max() > max_outliers:
            return None
        weight = _weight_struct(data, "BF16_COMPRESSED", None, inputs, outputs)
        segment = Segment(data, "BF16_COMPRESSED", None, 0, outputs, weight)
        return PackedMatrix(data, outputs, inputs, bias, [segment])
