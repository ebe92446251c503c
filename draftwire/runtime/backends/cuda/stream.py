"""The Triton ops on a CUDA stream of their own. The host waits once in a pass, for its readback."""

import contextlib
import gc
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from draftwire.runtime.backends.cuda.graphs import GraphFunction, Graphs
from draftwire.runtime.backends.cuda.matrices import TILE_TOKENS
from draftwire.runtime.backends.cuda.ops import TritonOps
from draftwire.runtime.backends.ops import LayerStack, Matrix
from draftwire.runtime.weights.formats import StoredMatrix, WeightFormat

_CAPTURE_LOCK = threading.Lock()  # torch records one graph at a time in a process


class CudaOps(TritonOps):
    name = "triton-cuda"
    needs_invariance_check = True

    def __init__(self, device: torch.device, threads: int = 1) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch.device("cuda", index), threads)
        self._stream, self._capture_stream = torch.cuda.Stream(self.device), torch.cuda.Stream(self.device)
        self._compiled: set[object] = set()
        self.activate()

    def activate(self) -> None:
        """Switch to this stream, after the work of the thread's last one: the loader's, or another queue's."""
        torch.cuda.set_device(self.device)
        if (previous := torch.cuda.current_stream(self.device)) != self._stream:
            self._stream.wait_event(previous.record_event())
            torch.cuda.set_stream(self._stream)

    def upload(self, tensor: Tensor) -> Tensor:
        source = tensor if tensor.is_cuda else tensor.pin_memory()  # torch keeps the buffer until the copy ends
        return source.to(self.device, non_blocking=True)

    def fetch(self, tensor: Tensor) -> Callable[[], Tensor]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self.device).record_event()

        def result() -> Tensor:
            if not copied.query():
                copied.synchronize()
            return pinned

        return result

    def wait(self) -> None:
        self._stream.record_event().synchronize()

    def pack(
        self, parts: Sequence[StoredMatrix], bias: Tensor | None = None, *, quantization: WeightFormat | None = None
    ) -> Matrix:
        """Pack a matrix, and compile the kernels for a new kind of matrix, so that no request has to."""
        self.activate()
        matrix = super().pack(parts, bias, quantization=quantization)
        kind = quantization, bias is None, *((part.format, *part.data.shape) for part in parts)
        if kind not in self._compiled:
            self._compiled.add(kind)
            for tokens in TILE_TOKENS:
                x = torch.zeros(tokens, matrix.inputs, device=self.device)
                self.linear(x, matrix, self.linear(x, matrix))
        return matrix

    def replayable(self, stack: LayerStack) -> LayerStack:
        """Wrap the layers in CUDA graphs. They share a memory pool, since one's results are used before the next."""
        first: list[torch.cuda.CUDAGraph] = []  # keeps that memory's pool alive

        def capture(work: GraphFunction) -> GraphFunction:
            graph = torch.cuda.CUDAGraph()
            with _CAPTURE_LOCK, torch.cuda.stream(self._capture_stream), contextlib.ExitStack() as after:
                if gc.isenabled():  # to free an old graph or pinned memory now would end the recording
                    gc.disable()
                    after.callback(gc.enable)
                graph.capture_begin(pool=first[0].pool() if first else None, capture_error_mode="thread_local")
                after.callback(graph.capture_end)
                outputs = work()
            first[:] = first or [graph]

            def replay() -> tuple[Tensor, ...]:
                graph.replay()
                return outputs

            return replay

        return Graphs(stack, capture)
