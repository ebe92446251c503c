"""Mistakes on the way to the kernels are errors, never other work."""

import struct

import pytest
import torch

from draftwire.runtime.backends.cpu import jobs
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.cpu.runner import KernelRunner
from draftwire.runtime.backends.mixers import DeltaNetBatch
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.sources.blocks import DeltaNetSpec

NOTHING = jobs.logsumexp(x=0, out=0, rows=0, width=0)


@pytest.mark.parametrize(
    "calls", [struct.pack("16q", op, *[0] * 15) for op in (-1, 99)] + [NOTHING[:-1], NOTHING + b"1"]
)
def test_an_unknown_op_or_a_truncated_job_is_an_error(calls):
    runner = KernelRunner("portable", 1)
    runner.submit(NOTHING)
    with pytest.raises(ValueError, match="unknown op"):
        runner.submit(calls)


def test_a_field_that_the_kernels_lack_or_need_is_named():
    with pytest.raises(TypeError, match=r"\['columns', 'width'\]"):
        jobs.logsumexp(x=0, out=0, rows=0, columns=0)


def test_kernels_of_other_sources_do_not_import():
    with pytest.raises(ImportError, match="install again"):
        jobs.Op("divine")
    with pytest.raises(ImportError, match="eight bytes"):
        jobs.Struct("Narrow", 8, {"a": "int32_t", "b": "int32_t"})


@pytest.mark.parametrize(
    "layers",
    [
        lambda norm, x: norm(norm(x) * 2),
        lambda norm, x: norm(norm(x).add_(1)),
        lambda norm, x: norm(x) + x,
        lambda norm, x: norm(x)[:, :2].mul_(2),
        lambda norm, x: norm(torch.ones(1, 4)),
    ],
)
def test_torch_arithmetic_in_a_recording_is_an_error(layers):
    ops, weight, spec = NativeOps(1), torch.ones(4), DeltaNetSpec(1, 1, 1, 1, 1)
    state, past, kept = torch.zeros(1, 1, 1, 1), torch.zeros(0, 1, spec.width), torch.zeros(1, 1, spec.width)
    mixers = ops.begin([], DeltaNetBatch(spec, [RecurrentRow(state, past, 1, 0, state, kept)]))

    def norm(x):
        return ops.norm(x, weight, 1e-6)

    plain = ops.replayable(lambda x, _: (norm(norm(x)),))
    for x in torch.arange(8.0).view(2, 1, 4):
        assert torch.equal(plain(x, mixers)[0], norm(norm(x)))
    with pytest.raises(RuntimeError, match="torch arithmetic cannot be recorded"):
        ops.replayable(lambda x, _: (layers(norm, x),))(torch.ones(1, 4), mixers)
