"""Chooses the backend for a device."""

import logging
import os
import shutil
from importlib.util import find_spec

import torch

from draftwire.compute import usable_cores
from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.runtime.backends.ops import Ops
from draftwire.runtime.backends.torch_ops import TorchOps

log = logging.getLogger(__name__)


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, dtype=torch.float64, device=device).item()  # sampling needs fp64, which Apple's GPUs lack
    except Exception as error:  # each torch backend has its own way to say that it is missing
        raise DraftwireError(f"cannot use the device {name!r}: {first_line(error)}", Code.FAILED_PRECONDITION) from None
    return device


def device_identity(name: str) -> str:
    """Return a GPU's UUID, since every container calls its first GPU "cuda", or any other device's name."""
    return str(torch.cuda.get_device_properties(find_device(name)).uuid) if name.startswith("cuda") else name


def open_ops(device_name: str = "cpu", threads: int | None = None) -> Ops:
    device, threads = find_device(device_name), threads or usable_cores()
    if device.type == "cpu":
        try:
            from draftwire.runtime.backends.cpu.ops import NativeOps
        except ImportError as error:
            log.warning(
                "the CPU kernels are not built (%s), so torch ops serve: slower, and not exact at near-ties. "
                "Reinstall with a C compiler on PATH to get them",
                first_line(error),
            )
        else:
            torch.set_num_threads(1)  # torch's own pool would spin on the cores that the kernels need
            return NativeOps(threads, os.environ.get("DRAFTWIRE_CPU_LEVEL"))
    torch.set_num_threads(threads)
    return _cuda_ops(device, threads) if device.type == "cuda" else TorchOps(device, threads)


def _cuda_ops(device: torch.device, threads: int) -> Ops:
    recent = torch.version.cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    if not recent:
        log.warning("the GPU kernels need an NVIDIA GPU from Ampere on, so torch ops serve: slower, and not exact")
        return TorchOps(device, threads)
    require(find_spec("triton"), "a GPU needs Triton, which torch's CUDA build brings", Code.FAILED_PRECONDITION)
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    require(compiler, "a GPU needs a C compiler on PATH, for Triton to build its launchers", Code.FAILED_PRECONDITION)
    from draftwire.runtime.backends.cuda.stream import CudaOps

    return CudaOps(device, threads)
