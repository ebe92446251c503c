"""Attention and the DeltaNet recurrence on the C kernels."""

import array
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from draftwire.runtime.backends.cpu import jobs
from draftwire.runtime.backends.cpu.runner import KernelRunner, address
from draftwire.runtime.backends.mixers import (
    AttentionBatch,
    AttentionWeights,
    DeltaNetBatch,
    DeltaNetWeights,
    MixerPass,
)
from draftwire.runtime.cache.state import PAGE_TOKENS

_KV_FORMATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.int16: "I16", torch.int8: "I8"}


class NativePass(MixerPass):
    """The mixers of one pass. It keeps the rows' pages alive, even if a row is dropped before the pass ends."""

    def __init__(self, runner: KernelRunner, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> None:
        self._runner, self._paged, self._recurrent = runner, paged, recurrent
        self.tokens = sum(row.count for row in (paged[0].rows if paged else recurrent.rows if recurrent else ()))
        self._tables: list[object] = []
        self.batches = [*map(self._paged_batch, paged), *map(self._recurrent_batch, [recurrent] if recurrent else [])]

    def _table(self, structs: bytes) -> int:
        self._tables.append(table := jobs.PinnedStructs(structs))
        return table.address

    def _paged_batch(self, group: AttentionBatch) -> jobs.PinnedStructs:
        spec, layout, rows, rotary = group
        same_heads = (layout.heads, layout.head_dim) == (spec.kv_heads, spec.head_dim)
        if not same_heads or 2 * len(spec.frequencies) > spec.head_dim:
            raise ValueError("the cache belongs to another model")
        spans, pages, first = [], array.array("Q"), 0
        for row in rows:
            position = row.length - row.start
            if row.count < 1 or not 0 <= position <= len(row.pages) * PAGE_TOKENS - row.count:
                raise ValueError("a cache is not ready for this pass")
            spans.append(
                jobs.Span(first=first, count=row.count, position=row.length, start=row.start, pages=len(pages))
            )
            first += row.count
            pages.extend(map(Tensor.data_ptr, row.pages))
        self._tables.append([[*row.pages] for row in rows])
        batch = jobs.PagedBatch(
            rotary=address(rotary, self.tokens, spec.rotary_rows, len(spec.frequencies)),
            pages=self._table(pages.tobytes()),
            spans=self._table(b"".join(spans)),
            span_count=len(spans),
        )
        return jobs.PinnedStructs(batch)

    def _recurrent_batch(self, recurrent: DeltaNetBatch) -> jobs.PinnedStructs:
        spec, rows = recurrent
        layers, structs = len(rows[0].state), []
        state = (layers, spec.value_heads, spec.key_dim, spec.value_dim)
        for row, end in zip(rows, itertools.accumulate(row.count for row in rows), strict=True):
            past = len(row.past)
            if row.count < 1 or past < spec.kernel - 1 or not 0 <= row.settle <= past + row.count - spec.kernel + 1:
                raise ValueError("a recurrent state is not ready for this pass")
            struct = jobs.RecurrentRow(
                state=address(row.state, *state),
                past=address(row.past, past, layers, spec.width),
                settled=address(row.settled, *state),
                kept=address(row.kept, past + row.count - row.settle, layers, spec.width),
                past_count=past,
                first=end - row.count,
                count=row.count,
                settle=row.settle,
            )
            structs.append(struct)
        return jobs.PinnedStructs(
            jobs.RecurrentBatch(rows=self._table(b"".join(structs)), row_count=len(rows), layers=layers)
        )

    def attend(self, group: int, layer: int, qkv: Tensor, weights: AttentionWeights, stores_kv: bool = True) -> Tensor:
        spec, layout, *_ = self._paged[group]
        out = self._runner.output(self.tokens, spec.heads * spec.head_dim)
        call = jobs.attention(
            batch=self.batches[group].address,
            qkv=self._runner.input(qkv, self.tokens, (spec.heads + 2 * stores_kv * spec.kv_heads) * spec.head_dim),
            out=out.data_ptr(),
            q_norm=address(weights.q_norm, spec.head_dim),
            k_norm=address(weights.k_norm, spec.head_dim),
            sinks=address(weights.sinks, spec.heads),
            rotary_rows=spec.rotary_rows,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            rotary_pairs=len(spec.frequencies),
            layer=range(layout.layers)[layer],
            window=spec.window,
            format=jobs.FORMATS[_KV_FORMATS[layout.dtype]],
            stores_kv=stores_kv,
            value_norm=spec.value_norm,
            scale=spec.scale,
            soft_cap=spec.soft_cap,
            eps=spec.eps,
        )
        self._runner.submit(call)
        return out

    def delta_net(self, layer: int, x: Tensor, weights: DeltaNetWeights) -> Tensor:
        assert self._recurrent
        spec, rows = self._recurrent
        out = self._runner.output(self.tokens, spec.value_heads * spec.value_dim)
        call = jobs.delta_net(
            batch=self.batches[-1].address,
            x=self._runner.input(x, self.tokens, spec.width),
            out=out.data_ptr(),
            convolution=address(weights.convolution, spec.kernel, spec.channels),
            rate=address(weights.rate, spec.value_heads),
            bias=address(weights.bias, spec.value_heads),
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_dim=spec.key_dim,
            value_dim=spec.value_dim,
            kernel=spec.kernel,
            tiled=spec.tiled,
            layer=range(len(rows[0].state))[layer],
        )
        self._runner.submit(call)
        return out
