"""The torch ops on a CUDA stream of their own. The host waits once in a pass, for its readback."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from draftwire.runtime.backends.cuda.graphs import Graphs, Work, power_of_two
from draftwire.runtime.backends.ops import Stack
from draftwire.runtime.backends.torch_ops import TorchOps

_RECORDING = threading.Lock()  # torch records one graph at a time in a process


class CudaOps(TorchOps):
    def __init__(self, device: torch.device, threads: int = 1) -> None:
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        super().__init__(device, threads, power_of_two)
        self._stream = torch.cuda.Stream(device)

    def activate(self) -> None:
        """The stream starts behind an event of the last one that this thread used: the loader's, or another queue's."""
        torch.cuda.set_device(self.device)
        if (previous := torch.cuda.current_stream(self.device)) != self._stream:
            self._stream.wait_event(previous.record_event())
            torch.cuda.set_stream(self._stream)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True)  # torch keeps the buffer until the copy ends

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

    def replayable(self, stack: Stack) -> Stack:
        """Its graphs share their memory, since the results of one are used up before the next runs."""
        first: list[torch.cuda.CUDAGraph] = []  # keeps that memory's pool alive

        def record(work: Work) -> Work:
            work()  # libraries set themselves up on their first call, which cannot be recorded
            graph = torch.cuda.CUDAGraph()
            with _RECORDING:
                graph.capture_begin(pool=first[0].pool() if first else None, capture_error_mode="thread_local")
                try:
                    outputs = work()
                finally:
                    graph.capture_end()
            first[:] = first or [graph]

            def replay() -> tuple[Tensor, ...]:
                graph.replay()
                return outputs

            return replay

        return Graphs(stack, record)
