"""Each kernel against the torch ops or the CPU kernels."""

import math
import random
import re

import pytest
import torch
import triton
import triton.language as tl

from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.cuda.kernels.sampling import gumbel
from draftwire.runtime.backends.mixers import AttentionBatch, AttentionWeights, DeltaNetBatch, DeltaNetWeights
from draftwire.runtime.backends.ops import NO_TOKEN, SampleRequest
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.cache.paged import PageTable
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.runtime.weights.formats import FORMATS, StoredExperts, StoredMatrix
from draftwire.runtime.weights.layouts import LAYOUTS
from draftwire.sampling import Sampling
from draftwire.sources.blocks import Activation, AttentionSpec, DeltaNetSpec, ExpertsSpec
from support.quantised import randn, random_stored
from support.servers import ROOT

TORCH = TorchOps(torch.device("cpu"))
FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def close(ours, expected, share=1e-5):
    assert ours.shape == expected.shape
    assert (ours.cpu() - expected).abs().max() <= share * expected.abs().max()


def stored(name, rows, columns, seed=0):
    if name in FLOATS:
        return StoredMatrix.of(randn(seed, rows, columns).to(FLOATS[name]))
    return random_stored(name, rows, columns, seed)


def product(x, part):
    """With both sides rounded as the kernel rounds them, so that only the order of the sum is left to differ."""
    operand = FLOATS.get(part.format.name, torch.bfloat16)
    return x.to(operand).double() @ part.floats().to(operand).double().T


@pytest.mark.parametrize("name", [*FLOATS, *LAYOUTS, "IQ3_S"])
def test_every_format_multiplies_and_embeds(ops, name):
    part = stored(name, 70, {1: 301, 32: 352, 256: 512}[FORMATS[name].block])
    matrix = ops.pack([part], bias := randn(1, 70))
    for tokens in (1, 11, 40, 130):
        x, residual = randn(2, tokens, part.columns), randn(3, tokens, 70)
        close(ops.linear(ops.upload(x), matrix, ops.upload(residual)), product(x, part) + bias + residual)
    assert torch.equal(
        ops.embed(ops.load_embeddings(part, matrix), [69, 0, 17]).cpu(), part.floats()[[69, 0, 17]].float()
    )
    with pytest.raises(IndexError):
        ops.embed(matrix, [70])


def test_one_matrix_may_mix_formats_and_floats_may_be_rounded(ops):
    parts = [stored(name, rows, 256, rows) for name, rows in (("Q4_K", 20), ("Q4_K", 7), ("F16", 5), ("Q6_K", 33))]
    x, bias = randn(0, 3, 256), randn(1, 65)
    close(ops.linear(ops.upload(x), ops.pack(parts, bias)), torch.cat([product(x, p) for p in parts], dim=1) + bias)
    rounded = ops.pack([floats := stored("F32", 64, 256)], quantization=FORMATS["Q8_0"])
    assert rounded.data.nbytes < floats.data.nbytes / 3
    close(ops.linear(ops.upload(x), rounded), product(x, floats), 2e-2)


def test_norms_activations_and_caps(ops):
    def both(name, *arguments):
        ours = getattr(ops, name)(*(ops.upload(a.clone()) if torch.is_tensor(a) else a for a in arguments))
        close(ours, getattr(TORCH, name)(*arguments))

    x, other = 4 * randn(0, 3, 2200), randn(1, 3, 2200)
    both("norm", x, randn(2, 2200), 1e-5)
    both("norm", x, randn(2, 1100), 1e-2, other, 0.7)
    both("soft_cap", x, 3.0)
    both("logsumexp", 9 * randn(0, 2, 9001))
    for activation in Activation:
        both("gated", x, activation)
        both("gated", x, activation, other)
        both("gated", x[:, :1].contiguous(), activation, other)


@pytest.mark.parametrize(("name", "normalised", "tokens"), [("F32", True, 70), ("F32", False, 1), ("Q8_0", True, 20)])
def test_routed_experts(ops, name, normalised, tokens):
    spec, scales = ExpertsSpec(5, 3, 32, Activation.SILU, normalised), 1 + randn(0, 5).abs()
    weights = [(stored(name, 32, 64, e), stored(name, 32, 64, e + 5), stored(name, 64, 32, e)) for e in range(5)]
    biases = (0.1 * randn(4, 5, 64), 0.1 * randn(5, 5, 64)) if normalised else ()
    weights = StoredExperts([each[:2] for each in weights], [each[2:] for each in weights], *biases)
    inputs = randn(1, tokens, 64), randn(2, tokens, 5).round(), randn(3, tokens, 64)  # the scores have ties
    x, scores, residual = map(ops.upload, inputs)
    packed = ops.pack_experts(spec, weights, ops.upload(scales))
    expected = TORCH.experts(*inputs[:2], TORCH.pack_experts(spec, weights, scales), inputs[2])
    close(ops.experts(x, scores, packed, residual), expected, 1e-5 if name == "F32" else 2e-2)
    scores[0] = math.nan
    assert ops.experts(x, scores, packed).isnan().any(dim=1).tolist() == [True] + [False] * (tokens - 1)


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "more"),
    [
        ((3, 1), 12, torch.float32, {}),
        ((2, 2), 80, torch.float16, {"window": 45, "soft_cap": 2.0, "value_norm": True}),
        ((2, 1), 512, torch.bfloat16, {"window": 700}),
        ((2, 1), 41, torch.int8, {"window": 100}),
        ((2, 2), 64, torch.int16, {"window": 100}),
    ],
)
def test_attention_over_pages_that_start_as_nan(ops, heads, dim, dtype, more):
    spec, results = AttentionSpec(*heads, dim, dim**-0.5, 1e-5, (0.0,) * (dim // 3), **more), []
    for each in (ops, TORCH):
        layout, outputs = each.page_layout(spec, 2, dtype), []
        rows, lengths = [PageTable(layout, spec.window) for _ in range(3)], [0, 0, 0]
        # The first row is long enough for a lane to fold two splits. Its past is written, and not computed.
        for seed, counts in enumerate([(1100, 0, 0), (1, 70, 2), (3, 1, 33), (1, 1, 1)]):
            shares = [row.extend(at, n, at) for row, at, n in zip(rows, lengths, counts, strict=True) if n]
            lengths = [at + n for at, n in zip(lengths, counts, strict=True)]
            for share in shares:
                for index, page in list(enumerate(share.pages))[-(-(share.length - share.start) // 32) :]:
                    page.view(torch.uint8).fill_(255)  # NaN in every float type
                    if not seed:
                        layout.write([page], 0, layout.encode(*each.upload(randn(index, 2, 2, heads[1], 32, dim))))
            if seed:
                mixers = each.begin(
                    [AttentionBatch(spec, layout, shares, randn(seed, sum(counts), 2, dim // 3).sin())], None
                )
                qkv, norms = randn(seed, sum(counts), (heads[0] + 2 * heads[1]) * dim), randn(9, 2, dim)
                norms = [each.upload(norm.clone()) if more else None for norm in norms]
                outputs.append(mixers.attend(0, 1, each.upload(qkv.clone()), AttentionWeights(*norms)))
        outputs.append(
            mixers.attend(0, 1, each.upload(qkv[:, -heads[0] * dim :].clone()), AttentionWeights(norms[0]), False)
        )
        results.append(torch.cat(outputs))
    close(
        *results,
        1e-5 if dtype is torch.float32 else 3 * torch.finfo(dtype if dtype.is_floating_point else torch.float16).eps,
    )


@pytest.mark.parametrize("tiled", [False, True])
def test_delta_net_replays_inputs_and_saves_state(ops, tiled):
    spec, results = DeltaNetSpec(2, 4, 12, 40 if tiled else 8, 4, tiled), []
    for each in (ops, TORCH):
        rows = []
        for seed, (replayed, count, settle) in enumerate([(0, 3, 3), (2, 1, 0), (1, 2, 2)]):
            state = each.upload(randn(seed, 2, 4, 12, spec.value_dim))
            past, kept = (each.upload(randn(seed, 3 + replayed + n, 2, spec.width)) for n in (0, count - settle))
            rows.append(RecurrentRow(state, past, count, settle, state.clone() if seed else state, kept))
        weights = DeltaNetWeights(*map(each.upload, (randn(0, 4, spec.channels), -randn(1, 4).abs(), 5 * randn(2, 4))))
        out = each.begin([], DeltaNetBatch(spec, rows)).delta_net(1, each.upload(randn(3, 6, spec.width)), weights)
        results.append([out, *(tensor for row in rows for tensor in (row.state, row.settled, row.kept))])
    for ours, expected in zip(*results, strict=True):
        close(ours, expected)


@triton.jit
def _noise(seed, position, token, out):
    tl.store(out, gumbel(tl.load(seed), tl.load(position), tl.load(token)))


def test_the_documented_noise_vectors(ops):
    vectors = re.findall(r"\| (\d+) \| (\d+) \| (\d+) \| `\w+` \| (\S+) \|", (ROOT / "docs/protocol.md").read_text())
    assert len(vectors) >= 4
    for *draw, expected in vectors:
        out = torch.empty(1, dtype=torch.float64, device=ops.device)
        _noise[(1,)](*(ops.upload(torch.tensor([(int(n) + 2**63) % 2**64 - 2**63])) for n in draw), out)
        assert out.item() == pytest.approx(float(expected), abs=1e-11)


@pytest.mark.parametrize(("width", "tied", "listed"), [(3, True, False), (70, True, True), (9001, False, False)])
def test_one_call_samples_rows_of_every_kind_as_the_cpu_does(ops, width, tied, listed):
    rng, rows = random.Random(width), 12 if width > 100 else 40
    logits = (2 * randn(0, rows, width)).round() / 2 if tied else 3 * randn(0, rows, width)
    choices = [0, 1e-40, 0.3, 1.0, 1.0, 5.0], [0, 0, 1, 3, 20, 1000], [1.0, 0.9137, 0.3711, 1e-9], [0, 0, 0.0513, 1]
    picks = [
        SampleRequest(
            Sampling(*map(rng.choice, choices), rng.getrandbits(64)), row, logits[row].topk(row % 3).indices.tolist()
        )
        for row in range(rows)
    ]
    ids = 7 * torch.arange(width) + 1 if listed else None
    tokens, confidences = ops.sample(ops.upload(logits), picks, ids)
    assert tokens == NativeOps(1).sample(logits, picks, ids)[0]
    assert confidences == pytest.approx(TORCH.sample(logits, picks, ids)[1], abs=1e-4)


def test_unusable_logits_give_no_token_and_a_cell_feeds_the_next_pass(ops):
    logits = torch.tensor([[0, math.nan, 1], [0, math.inf, 1], [-math.inf, 2, -math.inf], [0, 1, 3.0]])
    for sampling in (Sampling(), Sampling(0.01, 2, 0.5)):
        picked = ops.start_sampling(logits, [SampleRequest(sampling, 0, banned) for banned in ([1], [], [1], [1])])
        assert picked.read()[0] == [2, NO_TOKEN, NO_TOKEN, 2]
    assert ops.sample(logits[:1], [SampleRequest(sampling, 0)]) == ([NO_TOKEN], [0])
    table = stored("F32", 3, 8)
    assert torch.equal(ops.embed(ops.load_embeddings(table), [*picked.cells, 1]).cpu(), table.data[[2, 0, 0, 2, 1]])
