"""Implements the ops with the C kernels."""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftwire.errors import require
from draftwire.runtime.backends.cpu import _kernels, jobs
from draftwire.runtime.backends.cpu.mixers import NativePass
from draftwire.runtime.backends.cpu.packing import PackedMatrix, Packer
from draftwire.runtime.backends.cpu.runner import CallRecorder, KernelRunner, address
from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import Experts, LayerStack, Matrix, Ops, SampleRequest, Samples
from draftwire.runtime.weight_cache import WeightCache
from draftwire.runtime.weights.formats import StoredExperts, StoredMatrix, WeightFormat
from draftwire.sources.blocks import Activation, ExpertsSpec

_MAX_REPLAYED_TOKENS = 32  # a longer pass is so slow that recording it anew costs nothing


class _Recording(NamedTuple):
    recorder: CallRecorder
    inputs: Sequence[Tensor]
    outputs: tuple[Tensor, ...]
    batches: Sequence[jobs.PinnedStructs]  # where its calls read the pass's rows from


class NativeOps(Ops):
    exact = True
    device = torch.device("cpu")

    def __init__(self, threads: int, level: str | None = None) -> None:
        levels = _kernels.levels()
        level = level or levels[0]
        require(level in levels, f"this CPU runs the kernel levels {', '.join(levels)}, but not {level!r}")
        self.name, self.threads = f"native-{level}", threads
        self._runner = KernelRunner(level, threads)
        self._packer = Packer(self._runner)
        self.best_kv_dtype = "int16" if level.startswith("avx") else "float16"
        self._can_compress = level.startswith("avx512")

    def use_weight_cache(self, cache: WeightCache | None) -> None:
        self._packer.cache = cache

    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> PackedMatrix:
        bias = None if bias is None else bias.float().clone()
        compressible = self._can_compress and not quantization and all(part.format.name == "BF16" for part in parts)
        compressed = self._packer.compress_bf16(parts, bias) if compressible else None
        return compressed or self._packer.pack([parts], bias, quantization)

    def pack_uncompressed(self, parts: Sequence[StoredMatrix], bias: Tensor | None = None) -> PackedMatrix:
        return self._packer.pack([parts], None if bias is None else bias.float().clone(), None)

    def pack_experts(
        self, spec: ExpertsSpec, stored: StoredExperts, scales: Tensor | None, quantization: WeightFormat | None = None
    ) -> Experts:
        """Pack all the experts' gate and up matrices as one tensor, and their down matrices as another."""
        up = self._packer.pack(stored.gate_up, stored.gate_up_bias, quantization)
        down = self._packer.pack(stored.down, stored.down_bias, quantization)
        return Experts(spec, [up], [down], scales)

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> StoredMatrix | Matrix:
        if isinstance(packed, PackedMatrix) and not packed.compressed:
            return packed
        return self._packer.pack([[table]], None, None) if table.format.quantised else super().load_embeddings(table)

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        if not isinstance(table, PackedMatrix):
            return super().embed(table, tokens)
        if tokens and not 0 <= min(tokens) <= max(tokens) < table.outputs:
            raise IndexError("a token has no embedding")
        (segment,), ids, out = table.segments, array.array("q", tokens), self._runner.output(len(tokens), table.inputs)
        self._runner.submit(
            jobs.embed(weight=segment.weight.address, tokens=ids.buffer_info()[0], out=out.data_ptr(), rows=len(ids))
        )
        return out

    def replayable(self, stack: LayerStack) -> LayerStack:
        recordings: dict[int, _Recording] = {}

        def record(given: Sequence[Tensor], mixers: NativePass) -> _Recording:
            with self._runner.recording() as recorder:
                inputs = [recorder.empty(*each.shape) for each in given]
                outputs = stack(inputs[0], mixers, *inputs[1:])
            for each in (*inputs, *outputs):
                recorder.check(each)
            return _Recording(recorder, inputs, outputs, mixers.batches)

        def replay(x: Tensor, mixers: MixerPass, *more: Tensor) -> tuple[Tensor, ...]:
            if not isinstance(mixers, NativePass) or mixers.tokens != len(x):
                raise ValueError("the mixers were prepared for another pass")
            recording = recordings.get(mixers.tokens) or record([x, *more], mixers)
            if mixers.tokens <= _MAX_REPLAYED_TOKENS:
                recordings[mixers.tokens] = recording
            for buffer, given in zip(recording.inputs, (x, *more), strict=True):
                buffer.copy_(given)
            for slot, batch in zip(recording.batches, mixers.batches, strict=True):
                slot.overwrite(batch)
            self._runner.submit(recording.recorder.calls)
            return recording.outputs

        return replay

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        return self._linear(x, matrix, residual)

    def _linear(
        self,
        x: Tensor,
        matrix: Matrix,
        residual: Tensor | None,
        expert_ids: Tensor | None = None,
        rows_per_input: int = 1,
    ) -> Tensor:
        assert isinstance(matrix, PackedMatrix)
        runner, rows = self._runner, x.shape[0] * rows_per_input
        source, out = runner.input(x, x.shape[0], matrix.inputs), runner.output(rows, matrix.outputs)
        bias = address(matrix.bias, *(() if expert_ids is None else (matrix.experts,)), matrix.outputs)
        residual_address = runner.input(residual, rows, matrix.outputs)
        for segment in matrix.segments:
            offset = 4 * segment.first
            call = jobs.linear(
                x=source,
                weight=segment.weight.address,
                bias=bias and bias + offset,
                residual=residual_address and residual_address + offset,
                out=out.data_ptr() + offset,
                rows=rows,
                stride=matrix.outputs,
                expert_ids=0 if expert_ids is None else expert_ids.data_ptr(),
                experts=matrix.experts,
                rows_per_input=rows_per_input,
            )
            runner.submit(call)
        return out

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        runner, spec, (rows, width) = self._runner, experts.spec, x.shape
        (up,), (down,) = experts.up, experts.down
        has_all_experts = isinstance(up, PackedMatrix) and 0 < spec.top_k <= spec.num_experts == up.experts
        if not has_all_experts or down.outputs != width:
            raise ValueError("the experts are not those of their spec")
        expert_ids = runner.output(rows, spec.top_k)  # the kernels store int32 in it
        expert_weights = runner.output(rows, spec.top_k)
        call = jobs.route(
            scores=runner.input(scores, rows, spec.num_experts),
            scales=address(experts.scales, spec.num_experts),
            expert_ids=expert_ids.data_ptr(),
            expert_weights=expert_weights.data_ptr(),
            rows=rows,
            experts=spec.num_experts,
            top_k=spec.top_k,
            normalised=spec.renormalize,
        )
        runner.submit(call)
        inner = self.gated(self._linear(x, up, None, expert_ids, spec.top_k), spec.activation)
        each, out = self._linear(inner, down, None, expert_ids), runner.output(rows, width)
        call = jobs.combine(
            x=each.data_ptr(),
            expert_weights=expert_weights.data_ptr(),
            residual=runner.input(residual, rows, width),
            out=out.data_ptr(),
            rows=rows,
            top_k=spec.top_k,
            width=width,
        )
        runner.submit(call)
        return out

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        runner, rows, width = self._runner, x.shape[0], weight.shape[0]
        num_norms, out = x.shape[1] // width, runner.output(*x.shape)
        call = jobs.norm(
            x=runner.input(x, rows, num_norms * width),
            weight=address(weight, width),
            residual=runner.input(residual, *x.shape),
            out=out.data_ptr(),
            rows=rows,
            num_norms=num_norms,
            width=width,
            eps=eps,
            scale=scale,
        )
        runner.submit(call)
        return out

    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        runner, (rows, columns) = self._runner, x.shape
        width = columns // 2 if values is None else values.shape[1]
        broadcast_gate, out = columns == 1, runner.output(rows, width)
        gates = runner.input(x, rows, 2 * width if values is None else 1 if broadcast_gate else width)
        call = jobs.gated(
            gates=gates,
            values=gates + 4 * width if values is None else runner.input(values, rows, width),
            out=out.data_ptr(),
            rows=rows,
            width=width,
            gate_stride=columns,
            value_stride=columns if values is None else width,
            broadcast_gate=broadcast_gate,
            activation=jobs.ACTIVATIONS[activation.name],
        )
        runner.submit(call)
        return out

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        rows, width = x.shape
        source = self._runner.input(x, rows, width)
        self._runner.submit(jobs.soft_cap(x=source, out=source, rows=rows, width=width, cap=cap))
        return x

    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        return NativePass(self._runner, paged, recurrent)

    def logsumexp(self, logits: Tensor) -> Tensor:
        rows, width = logits.shape
        source, out = self._runner.input(logits, rows, width), self._runner.output(rows)
        self._runner.submit(jobs.logsumexp(x=source, out=out.data_ptr(), rows=rows, width=width))
        return out

    def sample(self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None) -> Samples:
        rows, width = len(picks), logits.shape[1]
        if ids is not None and (ids.shape != (width,) or ids.dtype is not torch.int64 or not ids.is_contiguous()):
            raise ValueError("expected one int64 id for each column")
        table = jobs.PinnedStructs(b"".join(map(_sample_request, picks)))
        tokens, confidences = array.array("q", [0]) * rows, array.array("f", [0]) * rows
        call = jobs.sample(
            logits=self._runner.input(logits, rows, width),
            sample_requests=table.address,
            ids=0 if ids is None else ids.data_ptr(),
            tokens=tokens.buffer_info()[0],
            confidences=confidences.buffer_info()[0],
            rows=rows,
            width=width,
        )
        self._runner.submit(call)
        return tokens.tolist(), confidences.tolist()


def _sample_request(pick: SampleRequest) -> bytes:
    sampling, (banned, also_banned, *_) = pick.sampling, (*pick.banned, -1, -1)
    return jobs.SampleRequest(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        seed=sampling.seed,
        position=pick.position,
        banned=banned,
        also_banned=also_banned,
    )
