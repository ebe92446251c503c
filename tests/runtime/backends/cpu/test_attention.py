"""Attention over every KV dtype, at every SIMD level that this CPU has."""

import pytest
import torch

from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.mixers import AttentionBatch, AttentionWeights
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.cache.paged import PageTable
from draftwire.runtime.models.model import RowInput
from draftwire.sources.blocks import AttentionSpec
from support.models import VOCAB, decoder_of, write_model
from support.quantised import randn

DTYPES = [torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.int8]
TORCH = TorchOps(torch.device("cpu"))
NEW_TOKENS = 40


def attend(ops, spec, dtype, past, qkv, chunks, neighbour=False):
    """Run tokens in chunks after a past that is written and not computed. Unwritten slots hold NaN or -1."""
    layout, (keys, values), length = ops.page_layout(spec, 1, dtype), past, past[0].shape[-2]
    table, outputs = PageTable(layout, spec.window), []
    for page in table.extend(0, length + len(qkv), 0).pages:
        page.view(torch.uint8).fill_(255)
    table.append(0, layout.encode(keys, values))
    rotary = randn(5, len(qkv), 2, len(spec.frequencies)).sin()
    for chunk, angles in zip(qkv.split(chunks), rotary.split(chunks), strict=True):
        rows = [table.extend(length, len(chunk), length)]
        rows += [PageTable(layout, 0).extend(0, len(chunk), 0)] * neighbour
        mixers = ops.begin([AttentionBatch(spec, layout, rows, angles.repeat(len(rows), 1, 1))], None)
        outputs.append(mixers.attend(0, 0, chunk.repeat(len(rows), 1), AttentionWeights())[: len(chunk)])
        length += len(chunk)
    return torch.cat(outputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("length", "dim", "changes"), [(16_110, 64, {}), (1_010, 41, {"window": 300, "soft_cap": 2.0}), (0, 128, {})]
)
def test_a_long_row_has_the_same_bits_in_any_chunks_batch_and_threads(ops, dtype, length, dim, changes):
    spec = AttentionSpec(6, 2, dim, 2 * dim**-0.5, 1e-6, (1.0,) * 8, **changes)
    past, qkv = randn(0, 2, 1, 2, length, dim), randn(1, NEW_TOKENS, 10 * dim)
    whole = attend(ops, spec, dtype, past, qkv, NEW_TOKENS)
    for threads, chunks, neighbour in ((1, 1, False), (5, [2, 17, 1, 5, 15], True), (16, NEW_TOKENS, False)):
        other = NativeOps(threads, ops.name.removeprefix("native-"))
        assert torch.equal(attend(other, spec, dtype, past, qkv, chunks, neighbour), whole)
    error = whole - attend(TORCH, spec, dtype, past, qkv, NEW_TOKENS)
    # 256 equal weights in int16 are each about 125, so rounding them is an error of 0.29 / 125.
    assert error.norm() / whole.norm() < {torch.float32: 1e-5, torch.int16: 3e-3, torch.int8: 3e-3}.get(dtype, 1e-3)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int8], ids=str)
@pytest.mark.parametrize("shape", ["flat", "one column", "zero"])
def test_no_integer_sum_overflows_when_all_vectors_point_one_way(ops, dtype, shape):
    head = {"flat": torch.ones(512), "one column": 30 * torch.eye(512)[0], "zero": torch.zeros(512)}[shape]
    spec = AttentionSpec(1, 1, 512, 1.0, 1e-6, ())
    result = attend(ops, spec, dtype, head.expand(2, 1, 1, 600, -1), head.repeat(2, 3), 2)
    torch.testing.assert_close(result, head.expand(2, -1), atol=1e-6, rtol=5e-3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("half", [0, 1])
def test_a_nan_in_a_key_or_a_value_reaches_the_output(ops, dtype, half):
    spec, qkv = AttentionSpec(1, 1, 32, 1.0, 1e-6, ()), randn(1, 2, 96)
    qkv[1, 32 * (1 + half)] = torch.nan
    result = attend(ops, spec, dtype, randn(0, 2, 1, 1, 300, 32), qkv, 2)
    assert result.isnan().any(dim=1).tolist() == [False, True]


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=16_384, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_model_gives_the_same_logits_at_16000_tokens_in_any_chunks_and_after_rejected_drafts(ops, long_model, dtype):
    tokens = torch.randint(VOCAB, (16_008,), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, answer = tokens[:16_000], tokens[16_000:]

    def prefilled(threads, chunk):
        each = NativeOps(threads, ops.name.removeprefix("native-"))
        model = decoder_of(long_model, each, kv_dtype=str(dtype).removeprefix("torch."))
        cache = model.new_cache()
        for start in range(0, len(prompt), chunk):
            model.extend([RowInput(cache, prompt[start : start + chunk], 0)])
        return model, cache

    model, cache = prefilled(2, 512)
    plain = torch.cat([model.extend([RowInput(cache, [token], 1)]).clone() for token in answer])
    model, cache = prefilled(3, 333)
    drafted = []
    for start in (0, 4):
        rows = [RowInput(cache, [*answer[start : start + 4], 7, 7, 7], 7), RowInput(model.new_cache(), [5, 6], 0)]
        drafted.append(model.extend(rows)[:4].clone())
        cache.truncate(len(prompt) + start + 4)
    assert torch.equal(torch.cat(drafted), plain) and plain.isfinite().all()
