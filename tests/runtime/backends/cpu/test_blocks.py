"""The kernels of the newer blocks against the torch ops, and against themselves in other arrangements of a pass."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.runtime.backends.mixers import AttentionBatch, AttentionWeights, DeltaNetBatch, DeltaNetWeights
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.cache.paged import PagedRow
from draftwire.runtime.cache.recurrent import RecurrentRow
from draftwire.runtime.weights.formats import StoredExperts, StoredMatrix
from draftwire.sources.blocks import Activation, AttentionSpec, DeltaNetSpec, ExpertsSpec
from support.quantised import randn, random_stored

TORCH = TorchOps(torch.device("cpu"))
few = settings(max_examples=15)


def agree(ops, work, atol=1e-5):
    ours = work(ops)
    torch.testing.assert_close(ours, work(TORCH), atol=atol, rtol=1e-4)
    return ours


@few
@given(width=st.integers(2, 70), activation=st.sampled_from(Activation))
def test_gates_norms_and_caps(ops, width, activation):
    x, other, weight = 4 * randn(0, 3, 2 * width), randn(1, 3, 2 * width), randn(2, width)
    agree(ops, lambda each: each.gated(x, activation))
    agree(ops, lambda each: each.gated(x, activation, other))
    agree(ops, lambda each: each.gated(randn(3, 3, 1), activation, other))
    agree(ops, lambda each: each.norm(x, weight, 1e-6, other, 0.5))
    agree(ops, lambda each: each.soft_cap(20 * x, 30.0))


@few
@given(count=st.integers(1, 9), top_k=st.integers(1, 4), rows=st.integers(1, 20), normalised=st.booleans())
def test_experts_with_ties_among_their_scores(ops, count, top_k, rows, normalised):
    spec = ExpertsSpec(count, min(top_k, count), 37, Activation.GELU, normalised)
    shapes = (37, 24), (37, 24), (24, 37)
    stored = [
        tuple(StoredMatrix.of(0.2 * randn(3 * e + i, *shape)) for i, shape in enumerate(shapes)) for e in range(count)
    ]
    biases = (randn(103, count, 74), randn(104, count, 24)) if rows % 2 else ()
    stored = StoredExperts([each[:2] for each in stored], [each[2:] for each in stored], *biases)
    x, scores, scales = randn(100, rows, 24), randn(101, rows, count).round(), randn(102, count)
    whole = agree(ops, lambda each: each.experts(x, scores, each.pack_experts(spec, stored, scales), x))
    assert torch.equal(ops.experts(x[-1:], scores[-1:], ops.pack_experts(spec, stored, scales), x[-1:]), whole[-1:])


def test_a_quantised_expert_is_the_feed_forward_of_its_own_matrices(ops):
    names, spec, x = ("Q4_K", "Q5_K", "Q6_K"), ExpertsSpec(3, 1, 256, Activation.SILU), randn(0, 17, 256)
    stored = [tuple(random_stored(name, 256, 256, seed) for name in names) for seed in range(3)]
    scores = randn(1, 17, 3)
    experts = StoredExperts([each[:2] for each in stored], [each[2:] for each in stored])
    routed = ops.experts(x, scores, ops.pack_experts(spec, experts, None))
    for expert, (gate, up, down) in enumerate(stored):
        own = scores.argmax(dim=1) == expert
        inner = ops.gated(ops.linear(x[own], ops.pack([gate, up])), spec.activation)
        assert own.any() and torch.equal(routed[own], ops.linear(inner, ops.pack([down])))


@few
@given(key_dim=st.integers(1, 40), value_dim=st.integers(1, 80), sharing=st.integers(1, 3), cut=st.integers(1, 8))
def test_delta_net_gives_the_same_bits_from_saved_state_or_replayed_inputs(ops, key_dim, value_dim, sharing, cut):
    spec = DeltaNetSpec(2, 2 * sharing, key_dim, value_dim, 4)
    weights = DeltaNetWeights(randn(0, 4, spec.channels), -randn(1, 2 * sharing).exp(), randn(2, 2 * sharing))
    start, before, x = randn(3, 2, 2 * sharing, key_dim, value_dim), randn(4, 3, 2, spec.width), randn(5, 9, spec.width)

    def run(each, state, past, new, settle):
        settled, kept = state.clone(), torch.zeros(len(past) + len(new) - settle, 2, spec.width)
        row = RecurrentRow(state, past, len(new), settle, settled, kept)
        return each.begin([], DeltaNetBatch(spec, [row])).delta_net(1, new, weights), settled, kept

    whole, final, _ = agree(ops, lambda each: run(each, start, before, x, 9), atol=1e-4)
    for settle in (0, cut // 2, cut):
        first, state, kept = run(ops, start, before, x[:cut], settle)
        rest, state, _ = run(ops, state, kept, x[cut:], 9 - settle)
        assert torch.equal(torch.cat([first, rest]), whole) and torch.equal(state, final)


@pytest.mark.parametrize("changes", [{}, {"window": 9}, {"soft_cap": 2.0}, {"value_norm": True}])
def test_attention_with_part_of_a_head_rotated_and_with_shared_keys(ops, changes):
    spec = AttentionSpec(4, 2, 40, 0.3, 1e-6, (1.0,) * 6, **changes)
    qkv, rotary, norm = randn(0, 45, 8 * 40), randn(1, 45, 2, 6), 0.3 * randn(2, 40)

    def work(each):
        layout = each.page_layout(spec, 2, torch.float32)
        mixers = each.begin(
            [AttentionBatch(spec, layout, [PagedRow([layout.new_page() for _ in "12"], 0, 0, 45)], rotary)], None
        )
        first = mixers.attend(0, 1, qkv.clone(), AttentionWeights(norm, norm))
        return first, mixers.attend(0, 1, randn(3, 45, 160), AttentionWeights(norm, None, randn(4, spec.heads)), False)

    agree(ops, work)
