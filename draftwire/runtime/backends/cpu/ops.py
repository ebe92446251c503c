"""The ops on the C kernels. The kernels trust their addresses, so every shape is checked here."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.tape import WORDS, Op, Tape, encode, word
from draftwire.runtime.backends.ops import GROUP, Attention, Matrix, Ops, Pick, Stack
from draftwire.runtime.cache.paged import KVCache, pages_for
from draftwire.runtime.memory import Arena
from draftwire.runtime.weights.formats import Format, Stored
from draftwire.sources.config import DecoderConfig

# These mirror csrc/kernels.h.
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3, torch.uint8: 4}  # bytes are DENSE
_PAIRS = {torch.bfloat16: torch.int32, torch.int8: torch.int16}  # these keep two inputs' weights in one word
_PANEL = 16
_PICK = np.dtype("f8, f8, f8, i8, u8, u8, i8, i8")

_KEPT_RECORDINGS = 32  # tokens; a longer pass takes so long that recording it again costs nothing


def _address(tensor: Tensor | None, *shape: int) -> int:
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous fp32 of shape {shape}, got {tensor.dtype} of {tuple(tensor.shape)}")
    return tensor.data_ptr()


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


class NativeOps(Ops):
    exact = True
    device = torch.device("cpu")

    def __init__(self, threads: int, level: str | None = None) -> None:
        level = level or _kernels.levels()[0]
        self.name, self.threads = f"native-{level}", threads
        self._queue = _kernels.open_queue(level, threads)
        self._tape: Tape | None = None
        self._weights = Arena()
        self._dense = level == "avx512"

    def pack(
        self,
        parts: Sequence[Stored],
        bias: Tensor | None = None,
        *,
        quantization: Format | None = None,
        dense: bool = True,
    ) -> Matrix:
        return self._pack([part.floats() for part in parts], bias, quantization is not None, dense)

    def _pack(self, parts: Sequence[Tensor], bias: Tensor | None, int8: bool, dense: bool) -> Matrix:
        outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        stored = parts[0].dtype if all(part.dtype is parts[0].dtype for part in parts) else torch.float32
        bias = None if bias is None else bias.float().clone()
        dense = dense and self._dense and stored is torch.bfloat16 and not int8
        if dense and (condensed := self._condense(parts)) is not None:
            return Matrix(condensed, outputs, inputs, None, bias)
        dtype = torch.int8 if int8 else stored
        unit = _PAIRS.get(dtype, dtype)
        depth, together = inputs + inputs % 2, unit.itemsize // dtype.itemsize
        data = self._weights.empty(((outputs + -outputs % GROUP) // _PANEL, depth // together, _PANEL, together), dtype)
        scale = self._output(outputs) if int8 else None
        panels = data.view(unit).view(-1, GROUP // _PANEL, depth // together, _PANEL)
        for group, block in enumerate(_groups(parts, torch.zeros(GROUP, depth, dtype=stored))):
            if scale is not None:
                step = block.float().abs().amax(dim=1).clamp_min(1e-30) / 127
                scale[group * GROUP : (group + 1) * GROUP] = step[: outputs - group * GROUP]
                block = (block / step[:, None]).round().to(dtype)
            panels[group] = block.view(unit).unflatten(0, (-1, _PANEL)).transpose(1, 2)
        return Matrix(data, outputs, inputs, scale, bias)

    def _condense(self, parts: Sequence[Tensor]) -> Tensor | None:
        """The same weights in three quarters of the bytes, unless their sizes are spread too widely."""
        depth = parts[0].shape[1] + -parts[0].shape[1] % 8
        room = depth // 4 + 32
        size = 64 + depth * GROUP * 3 // 2 + (room * 8 + 63) // 64 * 64
        data = self._weights.empty((-(-sum(map(len, parts)) // GROUP), size), torch.uint8)
        for group, block in zip(data, _groups(parts, torch.zeros(GROUP, depth, dtype=torch.bfloat16)), strict=True):
            self._submit(Op.CONDENSE, block.data_ptr(), group.data_ptr(), depth)
        return data if data[:, :64].view(torch.int64)[:, 2].max() <= room else None

    def _output(self, *shape: int) -> Tensor:
        return self._tape.empty(*shape) if self._tape else torch.empty(*shape, dtype=torch.float32)

    def _submit(self, op: Op, *fields: int) -> None:
        if self._tape:
            self._tape.steps += encode(op, *fields)
        else:
            _kernels.run(self._queue, encode(op, *fields))

    def replayable(self, stack: Stack) -> Stack:
        def record(rows: int, width: int, attention: Attention) -> _Recording:
            self._tape = tape = Tape()
            try:
                source = tape.empty(rows, width)
                outputs = stack(source, attention)
            finally:
                self._tape = None
            steps = np.frombuffer(tape.steps, np.int64).reshape(-1, WORDS)
            return _Recording(tape, source, outputs, steps, np.flatnonzero(steps[:, 0] == Op.ATTENTION))

        recordings: dict[int, _Recording] = {}

        def replay(x: Tensor, attention: Attention) -> tuple[Tensor, ...]:
            rows, width = x.shape
            if not isinstance(attention, _NativeAttention) or attention.tokens != rows:
                raise ValueError("the attention was prepared for another pass")
            recording = recordings.get(rows) or record(rows, width, attention)
            if rows <= _KEPT_RECORDINGS:
                recordings[rows] = recording
            recording.source.copy_(x)
            recording.steps[recording.attending, 1 : 1 + len(attention.fields)] = attention.fields
            _kernels.run(self._queue, recording.steps.data)
            return recording.outputs

        return replay

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        rows, outputs = x.shape[0], matrix.outputs
        out = self._output(rows, outputs)
        self._submit(
            Op.LINEAR,
            _address(x, rows, matrix.inputs),
            matrix.data.data_ptr(),
            _address(matrix.scale, outputs),
            _address(matrix.bias, outputs),
            _address(residual, rows, outputs),
            out.data_ptr(),
            rows,
            matrix.inputs,
            outputs,
            _FORMATS[matrix.data.dtype],
        )
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        rows, width = x.shape
        out = self._output(rows, width)
        self._submit(Op.NORM, _address(x, rows, width), _address(weight, width), out.data_ptr(), rows, width, word(eps))
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        rows, width = x.shape[0], x.shape[1] // 2
        out = self._output(rows, width)
        self._submit(Op.GATED_SILU, _address(x, rows, 2 * width), out.data_ptr(), rows, width)
        return out

    def attention(self, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor) -> Attention:
        return _NativeAttention(self, config, rows, rotary)

    def logsumexp(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        out = self._output(rows)
        self._submit(Op.LOGSUMEXP, _address(logits, rows, width), out.data_ptr(), rows, width)
        return out

    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        rows, width = len(picks), logits.shape[1]
        if ids is not None and (ids.shape != (width,) or ids.dtype is not torch.int64 or not ids.is_contiguous()):
            raise ValueError("expected one int64 id for each column")
        table = np.array(
            [(s.temperature, s.top_p, s.min_p, s.top_k, s.seed, at, *(*bans, -1, -1)[:2]) for s, at, bans in picks],
            dtype=_PICK,
        )
        tokens, confidences = torch.empty(rows, dtype=torch.int64), self._output(rows)
        inputs = _address(logits, rows, width), table.ctypes.data, 0 if ids is None else ids.data_ptr()
        self._submit(Op.SAMPLE, *inputs, tokens.data_ptr(), confidences.data_ptr(), rows, width)
        return tokens.tolist(), confidences.tolist()


class _Recording(NamedTuple):
    tape: Tape
    source: Tensor
    outputs: tuple[Tensor, ...]
    steps: NDArray[np.int64]
    attending: NDArray[np.intp]  # the steps that must be pointed at each pass's rows


class _NativeAttention(Attention):
    def __init__(self, ops: NativeOps, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor):
        layout = rows[0][0].layout
        if (layout.layers, layout.heads, layout.head_dim) != (config.layers, config.kv_heads, config.head_dim):
            raise ValueError("the cache belongs to another model")
        spans = []
        pages: list[Tensor] = []
        self.tokens = 0
        for cache, count in rows:
            if cache.layout != layout or count < 1 or len(cache.pages) < pages_for(cache.length + count):
                raise ValueError("a cache is not ready for this pass")
            spans.append((self.tokens, count, cache.length, len(pages)))
            self.tokens += count
            pages += cache.pages
        tables = np.array([page.data_ptr() for page in pages], np.int64), np.array(spans, np.int64)
        angles = _address(rotary, self.tokens, 2, config.head_dim // 2)
        self.fields = (angles, *(table.ctypes.data for table in tables), len(spans))
        self._held = (rotary, pages, tables)  # so that they outlive the pass, whatever happens to its rows
        self._ops, self._config, self._format = ops, config, _FORMATS[layout.dtype]

    def __call__(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None) -> Tensor:
        config = self._config
        out = self._ops._output(self.tokens, config.heads * config.head_dim)
        self._ops._submit(
            Op.ATTENTION,
            *self.fields,
            _address(qkv, self.tokens, (config.heads + 2 * config.kv_heads) * config.head_dim),
            out.data_ptr(),
            _address(q_norm, config.head_dim),
            _address(k_norm, config.head_dim),
            config.heads,
            config.kv_heads,
            config.head_dim,
            layer,
            config.windows[layer],
            self._format,
            word(config.norm_eps),
        )
        return out
