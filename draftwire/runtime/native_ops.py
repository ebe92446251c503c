"""The ops on the C kernels. The kernels trust their addresses, so every shape is checked here."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from draftwire.runtime import _kernels
from draftwire.runtime.config import DecoderConfig
from draftwire.runtime.kv_cache import KVCache, pages_for
from draftwire.runtime.memory import host_empty
from draftwire.runtime.ops import Attention, Matrix, Ops, Pick

# These mirror csrc/kernels.h.
_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.int8: 3}
_PAIRS = {torch.bfloat16: torch.int32, torch.int8: torch.int16}  # these keep two inputs' weights in one word
_PANEL = 16
_GROUP = 64
_PICK = np.dtype("f8, f8, f8, i8, u8, u8, i8, i8")


def _address(tensor: Tensor | None, *shape: int) -> int:
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype is not torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"expected contiguous fp32 of shape {shape}, got {tensor.dtype} of {tuple(tensor.shape)}")
    return tensor.data_ptr()


def _empty(*shape: int) -> Tensor:
    return torch.empty(*shape, dtype=torch.float32)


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
        self.name = f"native-{level}"
        self._queue = _kernels.open_queue(level, threads)

    def pack(self, parts: Sequence[Tensor], bias: Tensor | None = None, *, int8: bool = False) -> Matrix:
        outputs, inputs = sum(map(len, parts)), parts[0].shape[1]
        stored = parts[0].dtype if all(part.dtype is parts[0].dtype for part in parts) else torch.float32
        dtype = torch.int8 if int8 else stored
        word = _PAIRS.get(dtype, dtype)
        depth, together = inputs + inputs % 2, word.itemsize // dtype.itemsize
        data = host_empty(((outputs + -outputs % _GROUP) // _PANEL, depth // together, _PANEL, together), dtype)
        scale = _empty(outputs) if int8 else None
        panels = data.view(word).view(-1, _GROUP // _PANEL, depth // together, _PANEL)
        for group, block in enumerate(_groups(parts, torch.zeros(_GROUP, depth, dtype=stored))):
            if scale is not None:
                step = block.float().abs().amax(dim=1).clamp_min(1e-30) / 127
                scale[group * _GROUP : (group + 1) * _GROUP] = step[: outputs - group * _GROUP]
                block = (block / step[:, None]).round().to(dtype)
            panels[group] = block.view(word).unflatten(0, (-1, _PANEL)).transpose(1, 2)
        return Matrix(data, outputs, inputs, scale, None if bias is None else bias.float().clone())

    def lookup(self, table: Matrix, ids: Sequence[int]) -> Tensor:
        rows = torch.stack([table.data[token // _PANEL, :, token % _PANEL] for token in ids])
        return rows.flatten(1)[:, : table.inputs].float().contiguous()

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        rows, outputs = x.shape[0], matrix.outputs
        out = _empty(rows, outputs)
        _kernels.linear(
            self._queue,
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
        out = _empty(rows, width)
        source = _address(x, rows, width)
        _kernels.norm(self._queue, source, _address(weight, width), out.data_ptr(), rows, width, float(eps))
        return out

    def gated_silu(self, x: Tensor) -> Tensor:
        rows, width = x.shape[0], x.shape[1] // 2
        out = _empty(rows, width)
        _kernels.gated_silu(self._queue, _address(x, rows, 2 * width), out.data_ptr(), rows, width)
        return out

    def attention(self, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor) -> Attention:
        return _NativeAttention(self._queue, config, rows, rotary)

    def logsumexp(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        out = _empty(rows)
        _kernels.logsumexp(self._queue, _address(logits, rows, width), out.data_ptr(), rows, width)
        return out

    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        rows, width = len(picks), logits.shape[1]
        if ids is not None and (ids.shape != (width,) or ids.dtype is not torch.int64 or not ids.is_contiguous()):
            raise ValueError("expected one int64 id for each column")
        table = np.array(
            [(s.temperature, s.top_p, s.min_p, s.top_k, s.seed, at, *(*bans, -1, -1)[:2]) for s, at, bans in picks],
            dtype=_PICK,
        )
        tokens, confidences = torch.empty(rows, dtype=torch.int64), _empty(rows)
        _kernels.sample(
            self._queue,
            _address(logits, rows, width),
            table.ctypes.data,
            0 if ids is None else ids.data_ptr(),
            tokens.data_ptr(),
            confidences.data_ptr(),
            rows,
            width,
        )
        return tokens.tolist(), confidences.tolist()


class _NativeAttention(Attention):
    def __init__(self, queue: object, config: DecoderConfig, rows: Sequence[tuple[KVCache, int]], rotary: Tensor):
        layout = rows[0][0].layout
        if (layout.layers, layout.heads, layout.head_dim) != (config.layers, config.kv_heads, config.head_dim):
            raise ValueError("the cache belongs to another model")
        spans = []
        self._tokens = 0
        self._pages: list[Tensor] = []  # held, so that they outlive the pass whatever happens to their rows
        for cache, count in rows:
            if cache.layout != layout or count < 1 or len(cache.pages) < pages_for(cache.length + count):
                raise ValueError("a cache is not ready for this pass")
            spans.append((self._tokens, count, cache.length, len(self._pages)))
            self._tokens += count
            self._pages += cache.pages
        _address(rotary, self._tokens, 2, config.head_dim // 2)
        self._queue, self._config, self._rotary, self._format = queue, config, rotary, _FORMATS[layout.dtype]
        self._spans = torch.tensor(spans, dtype=torch.int64)
        self._table = torch.tensor([page.data_ptr() for page in self._pages], dtype=torch.int64)

    def __call__(self, layer: int, qkv: Tensor, q_norm: Tensor | None, k_norm: Tensor | None) -> Tensor:
        config = self._config
        out = _empty(self._tokens, config.heads * config.head_dim)
        _kernels.attention(
            self._queue,
            _address(qkv, self._tokens, (config.heads + 2 * config.kv_heads) * config.head_dim),
            out.data_ptr(),
            self._rotary.data_ptr(),
            _address(q_norm, config.head_dim),
            _address(k_norm, config.head_dim),
            self._spans.data_ptr(),
            self._table.data_ptr(),
            self._spans.shape[0],
            config.heads,
            config.kv_heads,
            config.head_dim,
            layer,
            config.windows[layer],
            self._format,
            float(config.norm_eps),
        )
        return out
