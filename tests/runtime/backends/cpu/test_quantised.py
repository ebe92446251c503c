"""The integer kernels against the values that the gguf library reads, at every SIMD level that this CPU has."""

import math

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import DraftwireError
from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.weights.formats import FORMATS, StoredMatrix
from draftwire.runtime.weights.layouts import LAYOUTS, QUANTIZE_TYPES
from support.quantised import QUANTISED, randn, random_stored


def as_bytes(x):
    """What the kernels make of their inputs: bytes, with a step for every 32."""
    blocks = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    steps = blocks.abs().amax(dim=2, keepdim=True) / 127
    return ((blocks * (1 / steps)).round().nan_to_num() * steps.double()).flatten(1)[:, : x.shape[1]]


def assert_product(result, x, weight):
    error = (result - as_bytes(x) @ weight.double().T).abs()
    assert (error <= 1e-6 * x.abs().sum(dim=1, keepdim=True) * weight.abs().amax(dim=1)).all()


def values(ops, matrix):
    return ops.embed(matrix, range(matrix.outputs))


@pytest.mark.parametrize("name", QUANTISED)
def test_every_type_keeps_its_values_and_multiplies_each_row_alike(ops, name):
    stored, x = random_stored(name, 70, 512), randn(0, 19, 512) * randn(1, 19, 512).exp()
    matrix = ops.pack([stored])
    torch.testing.assert_close(values(ops, matrix), stored.floats(), atol=0, rtol=0 if name in LAYOUTS else 3e-7)
    whole = ops.linear(x, matrix)
    assert_product(whole, x, stored.floats())
    alone = NativeOps(1, ops.name.removeprefix("native-"))
    for rows in range(1, 14):
        assert torch.equal(alone.linear(x[-rows:], matrix), whole[-rows:])


@pytest.mark.parametrize("name", LAYOUTS)
def test_no_sum_overflows_at_the_largest_codes_and_inputs(ops, name):
    kind, x = FORMATS[name], torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    sane = random_stored(name, 1, 256).data.view(-1, kind.block_bytes)
    steps = {"Q6_K": slice(208, 210), "Q3_K": slice(108, 110), "Q2_K": slice(80, 84)}.get(name)
    steps = steps or slice(0, 4 if LAYOUTS[name].minimums else 2)
    for byte in (0x00, 0xFF, 0x7F, 0x80):
        blocks = torch.full_like(sane, byte)
        blocks[:, steps] = sane[:, steps]
        stored = StoredMatrix(kind, blocks.view(1, -1))
        assert_product(ops.linear(x, ops.pack([stored])), x, stored.floats())


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_levels_with_fused_multiply_add_give_the_same_bits(name):
    stored, x = random_stored(name, 40, 2304), randn(0, 7, 2304)
    levels = [NativeOps(2, level) for level in _kernels.levels()]
    *fused, portable = (each.linear(x, each.pack([stored])) for each in levels)
    assert all(torch.equal(each, fused[0]) for each in fused[1:])
    assert_product(portable, x, stored.floats())


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from([*LAYOUTS, "F32"]), st.integers(1, 70)), min_size=2, max_size=4))
def test_a_matrix_may_mix_formats(ops, parts):
    stored = [StoredMatrix.of(randn(0, n, 256)) if name == "F32" else random_stored(name, n, 256) for name, n in parts]
    outputs = sum(map(len, stored))
    x, bias, residual = randn(1, 3, 256), randn(2, outputs), randn(3, 3, outputs)
    apart = torch.cat([ops.linear(x, ops.pack([part])) for part in stored], dim=1)
    assert torch.equal(ops.linear(x, ops.pack(stored, bias), residual), apart + bias + residual)


@pytest.mark.parametrize("name", QUANTIZE_TYPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_is_as_close_as_the_gguf_librarys_at_any_width(ops, name, dtype):
    weight, x, kind = randn(0, 50, 128).to(dtype), randn(1, 3, 101), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.float().numpy(), kind), kind))
    ours = values(ops, ops.pack([StoredMatrix.of(weight)], quantization=FORMATS[name]))
    assert 0 < (ours - weight).norm() <= 1.001 * (theirs - weight).norm()
    ragged = ops.pack([StoredMatrix.of(weight[:, :101])], quantization=FORMATS[name])
    assert torch.equal(values(ops, ragged)[:, :96], ours[:, :96])
    assert_product(ops.linear(x, ragged), x, values(ops, ragged))


def test_quantised_weights_are_never_rounded_again_and_an_unknown_rounding_is_refused(ops):
    stored = random_stored("Q6_K", 8, 256)
    assert torch.equal(values(ops, ops.pack([stored], quantization=FORMATS["Q4_0"])), stored.floats())
    with pytest.raises(DraftwireError, match="not to Q4_K"):
        ops.pack([StoredMatrix.of(torch.ones(8, 256))], quantization=FORMATS["Q4_K"])


def test_a_type_without_its_own_kernel_is_logged_once(caplog):
    ops = NativeOps(1)
    for name in ("Q4_K", "IQ3_S", "IQ3_S", "Q3_K"):
        ops.pack([random_stored(name, 1, 256)])
    assert [record.args[0] for record in caplog.records] == ["IQ3_S", "Q3_K"]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_nan_input_gives_nan_in_its_own_row_only(ops, bad):
    matrix, x = ops.pack([random_stored("Q4_K", 20, 256)]), randn(0, 3, 256)
    x[2], x[1, 77] = 0, bad
    result = ops.linear(x, matrix)
    assert result[0].isfinite().all() and not result[1].isfinite().any() and not result[2].any()
