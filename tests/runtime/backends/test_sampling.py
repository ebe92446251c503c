"""Keyed sampling against a plain reading of docs/protocol.md, and against the distribution that it should have."""

import math
import re
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import Sampling
from draftwire.runtime.backends import noise
from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.ops import NO_TOKEN, SampleRequest
from draftwire.runtime.backends.torch_ops import TorchOps
from support.servers import ROOT
from support.statistics import passes_chi_square


@pytest.fixture(scope="module", params=[*_kernels.levels(), "torch"])
def ops(request):
    return TorchOps(torch.device("cpu")) if request.param == "torch" else NativeOps(2, request.param)


def mix(z):
    z %= 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def noise_bits(seed, position, token):
    golden = 0x9E3779B97F4A7C15
    return mix(mix(mix(seed + golden) + (position + 1) * golden) + (token + 1) * golden)


def gumbel(seed, position, token):
    return -math.log(-math.log(((noise_bits(seed, position, token) >> 12) + 0.5) / 2**52))


def kept(logits, sampling):
    """The tokens that truncation leaves, with their unnormalised probabilities."""
    ranked = sorted(logits, key=lambda token: (-logits[token], token))[: sampling.top_k or None]
    weights = {token: math.exp((logits[token] - logits[ranked[0]]) / sampling.temperature) for token in ranked}
    result, need = {}, sampling.top_p * sum(weights.values())
    for token in ranked:
        if (need > 0 or sampling.top_p == 1) and weights[token] >= sampling.min_p:
            result[token] = weights[token]
        need -= weights[token]
    return result


def expected_pick(logits, sampling, position):
    if not sampling.temperature:
        return max(logits, key=lambda token: (logits[token], -token))
    return max(
        kept(logits, sampling), key=lambda t: logits[t] / sampling.temperature + gumbel(sampling.seed, position, t)
    )


samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.3, 1.0, 5.0]),
    top_k=st.sampled_from([0, 1, 3, 20, 1000]),
    top_p=st.sampled_from([1.0, 0.9137, 0.3711, 1e-9]),
    min_p=st.sampled_from([0.0, 0.0513, 1.0]),
    seed=st.integers(0, 2**64 - 1),
)
tied_logits = st.lists(st.integers(-12, 12).map(lambda n: n / 4) | st.just(-0.0), min_size=3, max_size=70)


@settings(max_examples=300)
@given(
    values=tied_logits,
    sampling=samplings,
    position=st.integers(0, 2**32),
    banned=st.sets(st.integers(0, 2), max_size=2),
)
def test_picks_follow_the_definition_ties_included(ops, values, sampling, position, banned):
    allowed = {token: value for token, value in enumerate(values) if token not in banned}
    tokens, confidences = ops.sample(torch.tensor([values]), [SampleRequest(sampling, position, list(banned))])
    assert tokens == [expected_pick(allowed, sampling, position)]
    assert 0 < confidences[0] <= 1


@given(values=tied_logits, sampling=samplings)
def test_a_draft_vocabulary_keys_noise_by_the_full_id(ops, values, sampling):
    ids = [7 * column + 3 for column in range(len(values))]
    tokens, _ = ops.sample(torch.tensor([values]), [SampleRequest(sampling, 11)], torch.tensor(ids))
    assert tokens == [expected_pick(dict(zip(ids, values, strict=True)), sampling, 11)]


def test_the_documented_vectors_hold():
    vectors = re.findall(r"\| (\d+) \| (\d+) \| (\d+) \| `(\w+)` \| (\S+) \|", (ROOT / "docs/protocol.md").read_text())
    assert len(vectors) >= 4
    for *key, bits, value in vectors:
        seed, position, token = map(int, key)
        assert noise_bits(seed, position, token) == int(bits, 16)
        assert noise.gumbel(noise.keys([(seed, position)]), torch.tensor([token])).item() == pytest.approx(
            float(value), abs=1e-12
        )


def test_uniforms_stay_strictly_inside_the_unit_interval():
    lowest, highest = noise.uniform(torch.tensor([0, -1]))
    assert 0 < lowest < highest < 1


@pytest.mark.parametrize("sampling", [{}, {"top_k": 12}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 20, "top_p": 0.9}])
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_picks_fit_the_distribution(sampling, vary):
    logits, count = torch.randn(40, generator=torch.Generator().manual_seed(0)), 20000
    picks = [
        SampleRequest(Sampling(0.8, **sampling, seed=i * (vary == "seed")), i * (vary == "position"))
        for i in range(count)
    ]
    tokens, _ = NativeOps(2).sample(logits.repeat(count, 1), picks)
    weights = kept(dict(enumerate(logits.tolist())), Sampling(0.8, **sampling))
    assert passes_chi_square(Counter(tokens), weights)
    assert not passes_chi_square(Counter(tokens), {token: weight**0.8 for token, weight in weights.items()})


@pytest.mark.parametrize("temperature", [0, 1e-300, 1])
@pytest.mark.parametrize("top_p", [1, 0.5])
def test_unusable_logits_give_no_token_and_do_not_affect_other_rows(ops, temperature, top_p):
    logits = torch.tensor([[0, math.nan, 1], [-math.inf] * 3, [0, math.inf, 1], [-math.inf, -math.inf, 3]])
    tokens, _ = ops.sample(logits, [SampleRequest(Sampling(temperature, top_p=top_p), 0)] * 4)
    assert tokens == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 2]
