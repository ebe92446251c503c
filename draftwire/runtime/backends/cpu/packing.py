"""Lays stored weights out for the kernels. The stored bytes are read once, by all of a queue's threads."""

import ctypes
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftwire.errors import Code, require
from draftwire.runtime.backends.cpu import jobs
from draftwire.runtime.backends.cpu.queue import Queue
from draftwire.runtime.backends.ops import GROUP, Matrix
from draftwire.runtime.memory import Arena, host_empty
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.runtime.weights.layouts import IQ4_VALUES, LAYOUTS, PANEL, QUANTIZE_TYPES, WIDE, PackedLayout

log = logging.getLogger(__name__)

_WIDENED_WEIGHTS = 1 << 22  # that are held as floats at a time, on their way to the wide layout


@dataclass(frozen=True)
class Segment:
    """Neighbouring outputs of a matrix that share a format. In a stack, `data` has each expert's panels in turn."""

    data: Tensor  # bytes: [panels, chunks, chunk bytes] if there is a layout
    format: str
    layout: PackedLayout | None
    first: int
    outputs: int
    weight: jobs.Pinned


@dataclass(frozen=True, slots=True)
class Packed(Matrix):
    segments: Sequence[Segment] = ()
    experts: int = 1

    @property
    def dense(self) -> bool:
        return self.segments[0].format == "DENSE"


@functools.cache
def _described(layout: PackedLayout) -> jobs.Pinned:
    table = jobs.Pinned(bytes(value % 256 for value in IQ4_VALUES))
    struct = jobs.Layout(
        bits=layout.bits,
        centre=layout.centre,
        group=layout.group,
        span=layout.span,
        nested=layout.nested,
        minimums=layout.minimums,
        wide=layout.wide,
        table=table.address if layout.table else 0,
        minimums_at=layout.minimums_at,
        scales_at=layout.scales_at,
        minimum_scales_at=layout.minimum_scales_at,
        codes_at=layout.codes_at,
        chunk_bytes=layout.chunk_bytes,
    )
    return jobs.Pinned(struct, table)


def _weight(
    data: Tensor, name: str, layout: PackedLayout | None, inputs: int, outputs: int, experts: int = 1
) -> jobs.Pinned:
    struct = jobs.Weight(
        data=data.data_ptr(),
        format=jobs.FORMATS["Q8_0" if layout is WIDE else name],
        layout=_described(layout).address if layout else 0,
        inputs=inputs,
        outputs=outputs,
        group_bytes=data.nbytes // experts // max(1, -(-outputs // GROUP)),
    )
    return jobs.Pinned(struct, data)


def _groups(parts: Sequence[Tensor], block: Tensor) -> Iterator[Tensor]:
    """The stacked rows of `parts`, a block at a time. Larger temporaries would fragment the heap by gigabytes."""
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
    def __init__(self, queue: Queue) -> None:
        self._queue, self._arena = queue, Arena()
        self._widened: set[WeightFormat] = set()

    def pack(
        self, stack: Sequence[Sequence[StoredMatrix]], bias: Tensor | None, quantization: WeightFormat | None
    ) -> Packed:
        """`stack` has the parts of one matrix, or of each expert's. `quantization` rounds the parts that are floats."""
        if quantization:
            refusal = f"weights can be rounded to {', '.join(QUANTIZE_TYPES)}, but not to {quantization.name}"
            require(quantization.name in QUANTIZE_TYPES, refusal, Code.UNIMPLEMENTED)
        shapes = [[(part.format, len(part), part.columns) for part in parts] for parts in stack]
        alike = all(each == shapes[0] for each in shapes) and len({columns for *_, columns in shapes[0]}) == 1
        require(alike, "the parts of a matrix, or a layer's experts, differ in their type or shape", Code.DATA_LOSS)
        parts, inputs = stack[0], stack[0][0].columns
        held = [quantization if quantization and not part.format.quantised else part.format for part in parts]
        runs = [(kind, list(indices)) for kind, indices in itertools.groupby(range(len(parts)), held.__getitem__)]
        counts = [sum(len(parts[index]) for index in indices) for _, indices in runs]
        sizes = [
            len(stack) * (count + -count % GROUP) // PANEL * self._panel_bytes(kind, inputs)
            for (kind, _), count in zip(runs, counts, strict=True)
        ]
        data, segments = self._arena.zeros(sum(sizes)), list[Segment]()
        for (kind, indices), count, own in zip(runs, counts, data.split_with_sizes(sizes), strict=True):
            layout = self._layout(kind)
            for expert, panels in zip(stack, own.chunk(len(stack)), strict=True):
                self._fill(_weight(panels, kind.name, layout, inputs, count), layout, [expert[i] for i in indices])
            own = own.view(-1, -(-inputs // layout.span), layout.chunk_bytes) if layout else own
            weight = _weight(own, kind.name, layout, inputs, count, len(stack))
            segments.append(Segment(own, kind.name, layout, sum(counts[: len(segments)]), count, weight))
        return Packed(data, sum(counts), inputs, bias, segments, len(stack))

    def _layout(self, kind: WeightFormat) -> PackedLayout | None:
        layout = LAYOUTS.get(kind.name, WIDE) if kind.quantised else None
        stored_bits = 8 * kind.block_bytes / kind.block
        if layout and layout.bits_per_weight > stored_bits + 1 and kind not in self._widened:
            self._widened.add(kind)
            message = "%s weights have no kernel of their own: they keep their values, but take %.1f bits for %.1f"
            log.warning(message, kind.name, layout.bits_per_weight, stored_bits)
        return layout

    def _panel_bytes(self, kind: WeightFormat, inputs: int) -> int:
        layout = self._layout(kind)
        return (
            -(-inputs // layout.span) * layout.chunk_bytes
            if layout
            else PANEL * (inputs + inputs % 2) * kind.block_bytes
        )

    def _fill(self, weight: jobs.Pinned, layout: PackedLayout | None, parts: Sequence[StoredMatrix]) -> None:
        first, misfits = 0, ctypes.c_int64()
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
                    misfits=ctypes.addressof(misfits),
                )
                self._queue.submit(call)
            require(not misfits.value, f"{part.format.name} weights hold values that no layout keeps", Code.DATA_LOSS)
            first += len(part)

    def condense(self, parts: Sequence[StoredMatrix], bias: Tensor | None) -> Packed | None:
        """bf16 weights in three quarters of the bytes, unless their sizes are spread too widely."""
        inputs, outputs = parts[0].columns, sum(map(len, parts))
        depth = inputs + -inputs % 8
        room = depth // 4 + 32
        size = 64 + depth * GROUP * 3 // 2 + (room * 8 + 63) // 64 * 64
        data = host_empty((-(-outputs // GROUP), size), torch.uint8)  # not in the arena, since it may be dropped
        blocks = _groups([part.data for part in parts], torch.zeros(GROUP, depth, dtype=torch.bfloat16))
        for group, block in zip(data, blocks, strict=True):
            self._queue.submit(jobs.condense(source=block.data_ptr(), group=group.data_ptr(), depth=depth))
        if data[:, :64].view(torch.int64)[:, 2].max() > room:
            return None
        segment = Segment(data, "DENSE", None, 0, outputs, _weight(data, "DENSE", None, inputs, outputs))
        return Packed(data, outputs, inputs, bias, [segment])
