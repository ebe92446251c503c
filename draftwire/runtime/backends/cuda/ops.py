"""Implements the ops with the Triton kernels. Nothing here needs a GPU, so Triton's interpreter runs it too."""

import math
import struct
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from draftwire.runtime.backends.cuda.kernels import UNFUSED, linear, rowwise, sampling
from draftwire.runtime.backends.cuda.matrices import DeviceMatrix, DevicePacker, Routes, multiply, tile_tokens
from draftwire.runtime.backends.cuda.mixers import TritonPass, integers
from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import Experts, Matrix, Ops, PendingSamples, SampleRequest, Samples
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.cache.page_pool import PooledLayout
from draftwire.runtime.weights.formats import StoredExperts, StoredMatrix, WeightFormat
from draftwire.sources.blocks import Activation, AttentionSpec, ExpertsSpec

_BLOCK = 1024  # columns for one program, where several programs share a row
_ROW_BLOCK = 8192  # logits at a time, where one program reads a whole row
_SAMPLE_REQUEST = struct.Struct("dddqQQqq")


class _FeedCell(int):
    """A token that is still on the device. Its value is minus its address, which is valid while this object lives."""

    memory: Tensor


class TritonOps(Ops):
    name = "triton"
    exact = False
    keeps_tokens_on_device = True

    def __init__(self, device: torch.device, threads: int = 1) -> None:
        self.device, self.threads = device, threads
        self._packer = DevicePacker(device, threads)
        self._ids: dict[int, Tensor] = {}  # the device's copies of vocabularies, by the identity of the host's

    def page_layout(self, spec: AttentionSpec, layers: int, dtype: torch.dtype) -> KVLayout:
        return PooledLayout(layers, spec.kv_heads, spec.head_dim, dtype, self.device)

    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> Matrix:
        return self._packer.pack([parts], bias, quantization)

    def pack_experts(
        self, spec: ExpertsSpec, stored: StoredExperts, scales: Tensor | None, quantization: WeightFormat | None = None
    ) -> Experts:
        up = self._packer.pack(stored.gate_up, stored.gate_up_bias, quantization)
        down = self._packer.pack(stored.down, stored.down_bias, quantization)
        return Experts(spec, [up], [down], scales)

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> Matrix:
        kept = packed or self._packer.pack([[table]], None, None)
        self.embed(kept, [0])  # so that it is compiled
        return kept

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        assert isinstance(table, DeviceMatrix)
        if not all(0 <= token < table.outputs or isinstance(token, _FeedCell) for token in tokens):
            raise IndexError("a token has no embedding")
        (segment,), out = table.segments, torch.empty(len(tokens), table.inputs, device=self.device)
        if tokens:
            linear.embed[len(out), cdiv(table.inputs, _BLOCK)](
                self.upload(integers(tokens)), segment.data, out, table.outputs, table.inputs, segment.layout, _BLOCK
            )
        return out

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return multiply(x, matrix, x.new_empty(len(x), matrix.outputs), residual, tile_tokens(len(x)))

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        assert x.is_contiguous() and x.shape[1] % len(weight) == 0
        out, block = torch.empty_like(x), next_power_of_2(len(weight))
        rowwise.norm[(x.numel() // len(weight),)](
            x, weight, residual, out, len(weight), eps, float(scale), block, num_warps=_warps(block), **UNFUSED
        )
        return out

    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        if values is None:
            x, values = x.chunk(2, dim=1)
        out, width = x.new_empty(values.shape), values.shape[1]
        strides = x.stride(0), int(x.shape[1] == width), values.stride(0)
        rowwise.gated[len(x), cdiv(width, _BLOCK)](x, values, out, width, *strides, int(activation), _BLOCK, **UNFUSED)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rowwise.soft_cap[len(x), cdiv(x.shape[1], _BLOCK)](x, x.shape[1], float(cap), _BLOCK, **UNFUSED)
        return x

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        spec, (up,), (down,) = experts.spec, experts.up, experts.down
        pairs, tile = len(x) * spec.top_k, 16 if len(x) <= 64 else 64  # an expert gets a small part of the tokens
        capacity, most = cdiv(len(x), tile) * tile, min(pairs, spec.num_experts + pairs // tile)
        sizes = [spec.num_experts * capacity, spec.num_experts + 4 - spec.num_experts % 4, most]
        members, counts, tiles = x.new_full((sum(sizes),), -1, dtype=torch.int32).split_with_sizes(sizes)
        expert_weights, out = x.new_empty(pairs), torch.empty_like(x)
        choice = spec.num_experts, spec.top_k, spec.renormalize, next_power_of_2(spec.num_experts)
        rowwise.route[(len(x),)](
            scores,
            experts.scales,
            expert_weights,
            counts,
            tiles,
            members,
            capacity,
            tile,
            *choice,
            num_warps=1,
            **UNFUSED,
        )
        both = multiply(x, up, x.new_empty(pairs, up.outputs), None, tile, Routes(tiles, members, capacity, spec.top_k))
        inner, outputs = self.gated(both, spec.activation), x.new_empty(pairs, down.outputs)
        multiply(inner, down, outputs, None, tile, Routes(tiles, members, capacity, 1))
        rowwise.combine[len(x), cdiv(down.outputs, _BLOCK)](
            outputs, expert_weights, residual, out, down.outputs, spec.top_k, _BLOCK, **UNFUSED
        )
        return out

    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        return TritonPass(paged, recurrent, self.upload)

    def logsumexp(self, logits: Tensor) -> Tensor:
        logits, (rows, width) = self._to_device(logits), logits.shape
        out, block = logits.new_empty(rows), min(_ROW_BLOCK, next_power_of_2(width))
        sampling.logsumexp[(rows,)](logits, out, width, block, num_warps=_warps(block), **UNFUSED)
        return out

    def sample(self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None) -> Samples:
        return self.start_sampling(logits, picks, ids).read()

    def start_sampling(
        self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None
    ) -> PendingSamples:
        logits, (rows, width) = self._to_device(logits), logits.shape
        assert rows == len(picks) and width <= sampling.COLUMNS.value and (ids is None or ids.shape == (width,))
        table = self.upload(torch.frombuffer(bytearray(b"".join(map(_encode_request, picks))), dtype=torch.int64))
        tops, edges, out = logits.new_empty(rows), table.new_empty(rows), table.new_empty(rows, 2)
        count, block = cdiv(width, _BLOCK), min(_ROW_BLOCK, next_power_of_2(width))
        slices = logits.new_empty(rows, count, 3, dtype=torch.float64)
        draft_vocab = (table, 0) if ids is None else (self._vocabulary(ids), 1)
        sampling.truncate[(rows,)](logits, table, tops, edges, width, block, num_warps=_warps(block), **UNFUSED)
        sampling.score[rows, count](logits, table, tops, edges, *draft_vocab, slices, width, _BLOCK, **UNFUSED)
        sampling.choose[(rows,)](slices, tops, out, count, next_power_of_2(count), **UNFUSED)
        cells, fetched = [_FeedCell(-out.data_ptr() - 16 * row) for row in range(rows)], self.fetch(out)
        for cell in cells:
            cell.memory = out

        def read() -> Samples:
            tokens, confidences = fetched().unbind(dim=1)
            return tokens.tolist(), confidences.view(torch.float64).tolist()

        return PendingSamples(cells, read)

    def _to_device(self, logits: Tensor) -> Tensor:
        """Return logits on the device. Those that were read back go up again, so that one kernel samples all."""
        return logits.contiguous() if logits.device == self.device else self.upload(logits.contiguous())

    def _vocabulary(self, ids: Tensor) -> Tensor:
        if id(ids) not in self._ids:
            self._ids[id(ids)] = self._to_device(ids.clone())
            weakref.finalize(ids, self._ids.pop, id(ids))
        return self._ids[id(ids)]


def _warps(block: int) -> int:
    return min(16, max(1, block // 512))


def _encode_request(pick: SampleRequest) -> bytes:
    s = pick.sampling
    lowest = s.temperature * math.log(s.min_p) if s.min_p and s.temperature else -math.inf
    return _SAMPLE_REQUEST.pack(
        s.temperature, s.top_p, lowest, s.top_k, s.seed, pick.position, *(*pick.banned, -1, -1)[:2]
    )
