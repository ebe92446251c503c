"""Orders one thread's GPU work after another's with a CUDA event. Neither thread waits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def record_handoff(tensors: Sequence[Tensor] = ()) -> Callable[[], None]:
    """Record an event after this thread's queued work, and return a function that makes the caller's stream wait.

    The memory of `tensors` is then not reused, even if they are dropped, until the receiver's work on them has ended.
    """
    if not torch.cuda.is_initialized():
        return lambda: None
    sender = torch.cuda.current_stream()
    queued = sender.record_event()

    def receive() -> None:
        receiver = torch.cuda.current_stream(sender.device)
        receiver.wait_event(queued)
        for tensor in tensors:
            if tensor.is_cuda:
                tensor.record_stream(receiver)

    return receive
