"""Orders one thread's GPU work behind another's, by an event. Neither thread waits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def record_handoff(tensors: Sequence[Tensor] = ()) -> Callable[[], None]:
    """Marks the work that this thread has queued so far. The receiver calls the result before it queues its own.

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
