"""Tensor parallelism: each of several processes holds a slice of every linear layer's outputs.

Rank 0 runs the decoder and keeps the KV cache. For each linear it sends the input to all ranks and gathers their
slices. An output is summed by one rank in the usual order, so its bits are those of an unsharded target.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from draftwire.compute import Ranks
from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.backends.mixers import AttentionBatch, DeltaNetBatch, MixerPass
from draftwire.runtime.backends.ops import GROUP, Experts, Matrix, Ops, SampleRequest, Samples
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.weights.formats import StoredExperts, StoredMatrix, WeightFormat
from draftwire.sources.blocks import Activation, AttentionSpec, ExpertsSpec

log = logging.getLogger(__name__)

_FOREVER = timedelta(days=3650)  # a worker waits for as long as the server is idle
_STOP = -1


@dataclass(frozen=True, slots=True)
class _Shard(Matrix):
    index: int = 0


class ShardedOps(Ops):
    """Every rank loads the model through one of these and calls `finish_loading`. All but 0 then `run_worker`."""

    def __init__(self, local: Ops, ranks: Ranks, model_identity: str) -> None:
        self._local, self._ranks = local, ranks
        self.device, self.threads, self.exact = local.device, local.threads, local.exact
        self.name = f"{local.name}-x{ranks.count}"
        self.best_kv_dtype = local.best_kv_dtype
        self.slices: list[Matrix] = []
        self._loaded = self._warned = False
        self._lost_rank: str | None = None
        local.activate()
        try:
            dist.init_process_group("cpu:gloo,cuda:nccl" if local.device.type == "cuda" else "gloo")
            self._group, self._liveness_group = (dist.new_group(timeout=_FOREVER) for _ in range(2))
        except (RuntimeError, ValueError) as error:
            message = f"cannot reach the target's other ranks; start them all with torchrun: {first_line(error)}"
            raise DraftwireError(message, Code.UNAVAILABLE) from None
        all_ranks: list[tuple[str, str] | None] = [None] * ranks.count
        self._run_collective(lambda: dist.all_gather_object(all_ranks, (model_identity, local.name), self._group))
        require(len(set(all_ranks)) == 1, f"the ranks differ in their model or their kernels: {all_ranks}")

    def finish_loading(self) -> None:
        """Start watching the other ranks. Matrices that are packed later, such as an adapter's, are not sharded."""
        self._loaded = True
        for rank in range(1, self._ranks.count) if self._ranks.rank == 0 else ():
            threading.Thread(target=self._watch, args=(rank,), name="rank", daemon=True).start()

    def _watch(self, rank: int) -> None:
        """Block until a rank's connection breaks, and record that. Nothing is ever sent in this group."""
        try:
            dist.recv(torch.zeros(1), rank, self._liveness_group)
        except RuntimeError:
            self._lost_rank = f"rank {rank} of the sharded target is lost; start all {self._ranks.count} ranks again"

    def problem(self) -> str | None:
        return self._lost_rank

    def _run_collective(self, collective: Callable[[], object]) -> None:
        try:
            collective()
        except RuntimeError as error:
            message = self._lost_rank or f"a rank of the sharded target is lost: {first_line(error)}"
            raise DraftwireError(message, Code.UNAVAILABLE) from None

    def _broadcast_command(self, index: int = 0, rows: int = 0) -> list[int]:
        command = torch.tensor([index, rows])
        self._run_collective(lambda: dist.broadcast(command, 0, self._group))
        return command.tolist()

    def _compute(self, x: Tensor, local_matrix: Matrix) -> list[Tensor]:
        self._run_collective(lambda: dist.broadcast(x, 0, self._group))
        part = self._local.linear(x, local_matrix)
        parts = [torch.empty_like(part) for _ in range(self._ranks.count)] if self._ranks.rank == 0 else []
        self._run_collective(lambda: dist.gather(part, parts or None, 0, self._group))
        return parts

    def run_worker(self) -> None:
        """Compute this rank's slices until rank 0 closes."""
        self.activate()
        while (command := self._broadcast_command())[0] != _STOP:
            local_matrix = self.slices[command[0]]
            x = torch.empty(command[1], local_matrix.inputs, dtype=torch.float32, device=self.device)
            self._compute(x, local_matrix)

    def close(self) -> None:
        if not self._lost_rank:
            self._broadcast_command(_STOP)

    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> Matrix:
        if self._loaded:
            return self._local.pack(parts, bias, quantization=quantization)
        outputs = sum(map(len, parts))
        size = math.ceil(outputs / self._ranks.count / GROUP) * GROUP
        parts = self._slice(parts, size)
        if bias is not None:
            bias = torch.cat([each.data[:, 0] for each in self._slice([StoredMatrix.of(bias[:, None])], size)])
        local_matrix = self._local.pack(parts, bias, quantization=quantization)
        # An unsharded matrix is compressed only if all of it can be, and the bits must match.
        all_compressed = torch.tensor([int(local_matrix.compressed)])
        self._run_collective(lambda: dist.all_reduce(all_compressed, dist.ReduceOp.MIN, self._group))
        if local_matrix.compressed and not all_compressed.item():
            local_matrix = self._local.pack_uncompressed(parts, bias)
        self.slices.append(local_matrix)
        return _Shard(local_matrix.data, outputs, local_matrix.inputs, index=len(self.slices) - 1)

    def _slice(self, parts: Sequence[StoredMatrix], size: int) -> list[StoredMatrix]:
        """Return this rank's rows of the concatenated parts, padded with zeros to `size`."""
        taken, start, last = [], self._ranks.rank * size, parts[-1]
        for part in parts:
            taken.append(part[max(0, start) : max(0, start + size)])
            start -= len(part)
        zeros = StoredMatrix(last.format, last.data.new_zeros(size - sum(map(len, taken)), last.data.shape[1]))
        return [part for part in (*taken, zeros) if len(part)]

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        if not isinstance(matrix, _Shard):
            return self._local.linear(x, matrix, residual)
        if not len(x):
            return x.new_empty(0, matrix.outputs)
        self._broadcast_command(matrix.index, len(x))
        out = torch.cat(self._compute(x, self.slices[matrix.index]), dim=1)[:, : matrix.outputs]
        return out.contiguous() if residual is None else out + residual

    def load_embeddings(self, table: StoredMatrix, packed: Matrix | None = None) -> StoredMatrix | Matrix:
        return self._local.load_embeddings(table if self._ranks.rank == 0 else table[:1])

    def pack_experts(
        self, spec: ExpertsSpec, stored: StoredExperts, scales: Tensor | None, quantization: WeightFormat | None = None
    ) -> Experts:
        if self._ranks.rank:
            return Experts(spec, (), (), None)
        if not self._warned:
            self._warned = True
            log.warning("routed experts are not sharded: rank 0 holds all of them")
        return self._local.pack_experts(spec, stored, scales, quantization=quantization)

    # Everything else is rank 0's own work.

    def activate(self) -> None:
        self._local.activate()

    def wait(self) -> None:
        self._local.wait()

    def upload(self, tensor: Tensor) -> Tensor:
        return self._local.upload(tensor)

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        return self._local.fetch(tensor)

    def page_layout(self, spec: AttentionSpec, layers: int, dtype: torch.dtype) -> KVLayout:
        return self._local.page_layout(spec, layers, dtype)

    def embed(self, table: StoredMatrix | Matrix, tokens: Sequence[int]) -> Tensor:
        return self._local.embed(table, tokens)

    def norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        return self._local.norm(x, weight, eps, residual, scale)

    def gated(self, x: Tensor, activation: Activation, values: Tensor | None = None) -> Tensor:
        return self._local.gated(x, activation, values)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return self._local.soft_cap(x, cap)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        return self._local.experts(x, scores, experts, residual)

    def begin(self, paged: Sequence[AttentionBatch], recurrent: DeltaNetBatch | None) -> MixerPass:
        return self._local.begin(paged, recurrent)

    def logsumexp(self, logits: Tensor) -> Tensor:
        return self._local.logsumexp(logits)

    def sample(self, logits: Tensor, picks: Sequence[SampleRequest], ids: Tensor | None = None) -> Samples:
        return self._local.sample(logits, picks, ids)
