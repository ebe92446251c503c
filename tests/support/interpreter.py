"""The Triton ops under Triton's interpreter, which checks their indexing and not a GPU's bits."""

import functools
import threading
import warnings

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from draftwire.runtime.backends.cuda.graphs import Graphs
from draftwire.runtime.backends.cuda.ops import TritonOps

_LAUNCHING = threading.Lock()  # the interpreter keeps its grid in a global
_launch, _dot, _cast = GridExecutor.__call__, InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl
_recording = threading.local()


def _run(self, *args, **options):
    if (steps := getattr(_recording, "steps", None)) is not None:
        steps.append(functools.partial(_run, self, *args, **options))
        return
    with _LAUNCHING, np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        _launch(self, *args, **options)


def _widened(handle):
    """The interpreter holds bf16 as integers, and would multiply those."""
    if handle.dtype != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounding_cast(self, source, to):
    """Its own conversion to bf16 truncates."""
    if source.dtype.scalar == tl.float32 and to.scalar == tl.bfloat16:
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)
    return _cast(self, source, to)


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 converts an array of one element to an int, which numpy no longer allows."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


GridExecutor.__call__, InterpreterBuilder.cast_impl, interpreter._patch_lang_tensor = (
    _run,
    _rounding_cast,
    _patch_tensor,
)
InterpreterBuilder.create_dot = lambda self, a, b, *rest: _dot(self, _widened(a), _widened(b), *rest)


class _TorchSteps(torch.utils._python_dispatch.TorchDispatchMode):
    """Records the torch ops that fill new tensors between the launches."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and "empty" not in op.__name__:
            _recording.steps.append(lambda: result.copy_(op(*args, **kwargs or {})))
        return result


def record(work):
    """As a CUDA graph does, it repeats the launches with the arguments that they had, and none of the Python."""
    _recording.steps = steps = []
    try:
        with _TorchSteps():
            outputs = work()
    finally:
        _recording.steps = None

    def replay():
        for step in steps:
            step()
        return outputs

    return replay


class InterpretedOps(TritonOps):
    def __init__(self):
        super().__init__(torch.device("cpu"))

    def replayable(self, stack):
        return Graphs(stack, record)
