"""The C kernels against torch in fp64, at every SIMD level that this CPU has."""

import io
import math
import os

import loky
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftwire.compute import usable_cores
from draftwire.runtime.weights.formats import StoredMatrix
from draftwire.sources.blocks import Activation
from support.quantised import randn


@given(
    rows=st.integers(0, 27),
    inputs=st.integers(1, 150),
    outputs=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    extras=st.booleans(),
)
def test_linear_takes_any_shape_and_rounds_no_weight(ops, rows, inputs, outputs, dtype, extras):
    parts = [randn(index, count, inputs).to(dtype) for index, count in enumerate(outputs)]
    weight, x = torch.cat(parts), randn(9, rows, inputs)
    bias, residual = (randn(7, len(weight)), randn(8, rows, len(weight))) if extras else (None, None)
    matrix = ops.pack([*map(StoredMatrix.of, parts)], bias)
    expected = x.double() @ weight.double().T + (bias + residual if extras else 0)
    torch.testing.assert_close(ops.linear(x, matrix, residual), expected.float(), atol=3e-5, rtol=1e-5)
    assert torch.equal(ops.linear(torch.eye(inputs), ops.pack([*map(StoredMatrix.of, parts)])), weight.float().T)


def test_every_fp16_value_widens_exactly(ops):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[:, None]
    widened = ops.linear(torch.ones(1, 1), ops.pack([StoredMatrix.of(values)]))[0]
    torch.testing.assert_close(widened, values[:, 0].float(), atol=0, rtol=0, equal_nan=True)


@given(rows=st.integers(1, 5), width=st.integers(1, 130), scale=st.sampled_from([0.01, 1, 100]))
def test_rowwise_ops(ops, rows, width, scale):
    x, weight, both = scale * randn(0, rows, width), randn(1, width), scale * randn(2, rows, 2 * width)
    close = {"atol": 1e-6, "rtol": 1e-5}
    torch.testing.assert_close(ops.norm(x, weight, 1e-5), torch.rms_norm(x, [width], weight, 1e-5), **close)
    gates, values = both.chunk(2, dim=1)
    torch.testing.assert_close(ops.gated(both, Activation.SILU), torch.nn.functional.silu(gates) * values, **close)
    torch.testing.assert_close(ops.logsumexp(x), x.logsumexp(1), **close)


def test_nan_is_carried_through_and_not_hidden(ops):
    x = torch.tensor([[math.nan, 1.0, 2.0, 3.0]])
    assert ops.gated(x, Activation.SILU)[0, 0].isnan()
    assert ops.logsumexp(x).isnan().all()
    assert ops.norm(x, torch.ones(4), 1e-5).isnan().all()


def test_a_wrong_shape_never_reaches_the_kernels(ops):
    matrix = ops.pack([StoredMatrix.of(torch.ones(4, 8))])
    for x in (torch.ones(2, 7), torch.ones(2, 8, dtype=torch.float16), torch.ones(8, 2).T):
        with pytest.raises(ValueError, match="expected contiguous fp32"):
            ops.linear(x, matrix)


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "100000 100000"}, {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}],
    ids=["cgroup v2", "cgroup v1"],
)
def test_threads_follow_a_containers_quota(monkeypatch, files):
    files = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.setattr(os.path, "exists", lambda path: path in files)
    monkeypatch.setattr(loky.backend.context, "open", lambda path: io.StringIO(files[path]), raising=False)
    assert usable_cores() == 1
    files.clear()
    assert usable_cores() == 8


@pytest.mark.parametrize("spread", [0, 40])
def test_bf16_compression_is_lossless_or_not_used(ops, spread):
    weight = randn(0, 130, 520) * 2.0 ** (spread * randn(1, 130, 520).clamp(-2, 2))
    weight[::7, ::50] = torch.tensor([0.0, 1e30, -1e-30, 1e-39, 3e-9, -7e5, 1e-12, 65536, -0.0, 1e-20, 1])
    matrix = ops.pack([StoredMatrix.of(weight.bfloat16())])
    assert torch.equal(ops.linear(torch.eye(520), matrix), weight.bfloat16().float().T)
    assert (matrix.data.nbytes < 0.8 * 2 * 192 * 520) == (ops.name.startswith("native-avx512") and not spread)
