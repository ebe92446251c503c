"""The ops on the C kernels."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.backends.cpu import _kernels, jobs
from draftwire.runtime.backends.cpu.mixers import NativePass
from draftwire.runtime.backends.cpu.packing import Packed, Packer
from draftwire.runtime.backends.cpu.queue import Queue, Tape, address
from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import Experts, LayerStack, Matrix, Ops, Pick
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat
from draftwire.sources.blocks import Activation, ExpertsSpec

_KEPT_RECORDINGS = 32  # tokens; a longer pass takes so long that recording it again costs nothing


class _Recording(NamedTuple):
    tape: Tape
    inputs: Sequence[Tensor]
    outputs: tuple[Tensor, ...]
    batches: Sequence[jobs.Pinned]  # where its calls look for the pass's rows


class NativeOps(Ops):
    exact = True
    device = torch.device("cpu")

    def __init__(self, threads: int, level: str | None = None) -> None:
        levels = _kernels.levels()
        level = level or levels[0]
        require(level in levels, f"this CPU runs the kernel levels {', '.join(levels)}, but not {level!r}")
        self.name, self.threads = f"native-{level}", threads
        self._queue = Queue(level, threads)
        self._packer = Packer(self._queue)
        self._dense = level.startswith("avx512")

    def pack(
        self,
        parts: Sequence[StoredMatrix],
        bias: Tensor | None = None,
        *,
        quantization: WeightFormat | None = None,
        dense: bool = True,
    ) -> Packed:
        bias = None if bias is None else bias.float().clone()
        dense = dense and self._dense and not quantization and all(part.format.name == "BF16" for part in parts)
        return (dense and self._packer.condense(parts, bias)) or self._packer.pack([parts], bias, quantization)

    def pack_experts(
        self,
        spec: ExpertsSpec,
        stored: Sequence[tuple[StoredMatrix, StoredMatrix, StoredMatrix]],
        scales: Tensor | None = None,
        *,
        quantization: WeightFormat | None = None,
    ) -> Experts:
        """All the experts' matrices of one kind are one stack."""
        stacks = [each[:2] for each in stored], [each[2:] for each in stored]
        up, down = (self._packer.pack(stack, None, quantization) for stack in stacks)
        return Experts(spec, [up], [down], scales)

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> StoredMatrix | Matrix:
        if isinstance(packed, Packed) and not packed.dense:
            return packed
        return self._packer.pack([[table]], None, None) if table.format.quantised else super().load_embeddings(table)

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        if not isinstance(table, Packed):
            return super().embed(table, tokens)
        if tokens and not 0 <= min(tokens) <= max(tokens) < table.outputs:
            raise IndexError("a token has no embedding")
        (segment,), ids, out = table.segments, array.array("q", tokens), self._queue.output(len(tokens), table.inputs)
        self._queue.submit(
            jobs.embed(weight=segment.weight.address, tokens=ids.buffer_info()[0], out=out.data_ptr(), rows=len(ids))
        )
        return out

    def replayable(self, stack: LayerStack) -> LayerStack:
        recordings: dict[int, _Recording] = {}

        def record(given: Sequence[Tensor], mixers: NativePass) -> _Recording:
            with self._queue.recording() as tape:
                inputs = [tape.empty(*each.shape) for each in given]
                outputs = stack(inputs[0], mixers, *inputs[1:])
            for each in (*inputs, *outputs):
                tape.check(each)
            return _Recording(tape, inputs, outputs, mixers.batches)

        def replay(x: Tensor, mixers: MixerPass, *more: Tensor) -> tuple[Tensor, ...]:
            if not isinstance(mixers, NativePass) or mixers.tokens != len(x):
                raise ValueError("the mixers were prepared for another pass")
            recording = recordings.get(mixers.tokens) or record([x, *more], mixers)
            if mixers.tokens <= _KEPT_RECORDINGS:
                recordings[mixers.tokens] = recording
            for buffer, given in zip(recording.inputs, (x, *more), strict=True):
                buffer.copy_(given)
            for slot, batch in zip(recording.batches, mixers.batches, strict=True):
                slot.overwrite(batch)
            self._queue.submit(recording.tape.calls)
            return recording.outputs

        return replay

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self._linear(x, matrix, residual)

    def _linear(
        self, x: Tensor, matrix: Matrix, residual: Tensor | None, routes: Tensor | None = None, fanout: int = 1
    ) -> Tensor:
        assert isinstance(matrix, Packed)
        queue, rows = self._queue, x.shape[0] * fanout
        source, out = queue.input(x, x.shape[0], matrix.inputs), queue.output(rows, matrix.outputs)
        bias, added = address(matrix.bias, matrix.outputs), queue.input(residual, rows, matrix.outputs)
        for segment in matrix.segments:
            skip = 4 * segment.first
            call = jobs.linear(
                x=source,
                weight=segment.weight.address,
                bias=bias and bias + skip,
                residual=added and added + skip,
                out=out.data_ptr() + skip,
                rows=rows,
                stride=matrix.outputs,
                routes=0 if routes is None else routes.data_ptr(),
                experts=matrix.experts,
                fanout=fanout,
            )
            queue.submit(call)
        return out

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        queue, spec, (rows, width) = self._queue, experts.spec, x.shape
        (up,), (down,) = experts.up, experts.down
        if not isinstance(up, Packed) or not 0 < spec.top_k <= spec.num_experts == up.experts or down.outputs != width:
            raise ValueError("the experts are not those of their spec")
        routes, shares = queue.output(rows, spec.top_k), queue.output(rows, spec.top_k)  # the first holds int32
        call = jobs.route(
            scores=queue.input(scores, rows, spec.num_experts),
            scales=address(experts.scales, spec.num_experts),
            routes=routes.data_ptr(),
            shares=shares.data_ptr(),
            rows=rows,
            experts=spec.num_experts,
            top_k=spec.top_k,
            normalised=spec.renormalize,
        )
        queue.submit(call)
        inner = self.gated(self._linear(x, up, None, routes, spec.top_k), spec.activation)
        each, out = self._linear(inner, down, None, routes), queue.output(rows, width)
        call = jobs.combine(
            x=each.data_ptr(),
            shares=shares.data_ptr(),
            residual=queue.input(residual, rows, width),
            out=out.data_ptr(),
            rows=rows,
            top_k=spec.top_k,
            width=width,
        )
        queue.submit(call)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        queue, rows, width = self._queue, x.shape[0], weight.shape[0]
        runs, out = x.shape[1] // width, queue.output(*x.shape)
        call = jobs.norm(
            x=queue.input(x, rows, runs * width),
            weight=address(weight, width),
            residual=queue.input(residual, *x.shape),
            out=out.data_ptr(),
            rows=rows,
            runs=runs,
            width=width,
            eps=eps,
            scale=scale,
        )
        queue.submit(call)
        return out

    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        queue, (rows, columns) = self._queue, x.shape
        width = columns // 2 if values is None else values.shape[1]
        shared, out = columns == 1, queue.output(rows, width)
        gates = queue.input(x, rows, 2 * width if values is None else 1 if shared else width)
        call = jobs.gated(
            gates=gates,
            values=gates + 4 * width if values is None else queue.input(values, rows, width),
            out=out.data_ptr(),
            rows=rows,
            width=width,
            gate_stride=columns,
            value_stride=columns if values is None else width,
            shared=shared,
            activation=jobs.ACTIVATIONS[activation.name],
        )
        queue.submit(call)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rows, width = x.shape
        source = self._queue.input(x, rows, width)
        self._queue.submit(jobs.soft_cap(x=source, out=source, rows=rows, width=width, cap=cap))
        return x

    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        return NativePass(self._queue, paged, recurrent)

    def logsumexp(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        source, out = self._queue.input(logits, rows, width), self._queue.output(rows)
        self._queue.submit(jobs.logsumexp(x=source, out=out.data_ptr(), rows=rows, width=width))
        return out

    def sample(self, logits: Tensor, picks: Sequence[Pick], ids: Tensor | None = None) -> tuple[list[int], list[float]]:
        rows, width = len(picks), logits.shape[1]
        if ids is not None and (ids.shape != (width,) or ids.dtype is not torch.int64 or not ids.is_contiguous()):
            raise ValueError("expected one int64 id for each column")
        table = jobs.Pinned(b"".join(map(_pick, picks)))
        tokens, confidences = array.array("q", [0]) * rows, array.array("f", [0]) * rows
        call = jobs.sample(
            logits=self._queue.input(logits, rows, width),
            picks=table.address,
            ids=0 if ids is None else ids.data_ptr(),
            tokens=tokens.buffer_info()[0],
            confidences=confidences.buffer_info()[0],
            rows=rows,
            width=width,
        )
        self._queue.submit(call)
        return tokens.tolist(), confidences.tolist()


def _pick(pick: Pick) -> bytes:
    sampling, (banned, also_banned, *_) = pick.sampling, (*pick.banned, -1, -1)
    return jobs.Pick(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        seed=sampling.seed,
        position=pick.position,
        banned=banned,
        also_banned=also_banned,
    )
