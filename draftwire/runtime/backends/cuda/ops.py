"""The torch ops on a CUDA stream of their own. The host waits once in a pass, for its readback."""

from collections.abc import Callable

import torch
from torch import Tensor

from draftwire.runtime.backends.torch_ops import TorchOps


class CudaOps(TorchOps):
    def __init__(self, device: torch.device, threads: int = 1) -> None:
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        super().__init__(device, threads)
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
