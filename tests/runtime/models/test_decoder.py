"""The decoder against transformers, and against itself in every arrangement of a pass."""

import functools
import json
import random
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import DraftwireError
from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.models.model import Extension
from support.models import SMOL_135M, VOCAB, decoder_of, edited_copy, reference_logits, write_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
WINDOWED = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
CHECKPOINTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "dtype": torch.float16}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "mistral-window": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", WINDOWED),
    "qwen3": ("qwen3", {"head_dim": 40}),
}
TOKENS = random.Random(0).choices(range(VOCAB), k=90)


def all_logits(decoder, tokens):
    return decoder.extend([Extension(decoder.new_cache(), tokens, len(tokens))])


@pytest.mark.parametrize("shard", ["1GB", "30KB"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_agree_with_transformers(tmp_path, name, shard):
    family, changes = CHECKPOINTS[name]
    model = write_model(tmp_path, family, shard=shard, **changes)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "30KB")
    expected = reference_logits(model, TOKENS)
    for ops in (*(NativeOps(2, level) for level in _kernels.levels()), TorchOps(torch.device("cpu"))):
        decoder = decoder_of(model, ops, kv_dtype="float32")
        cache = decoder.new_cache()
        logits = torch.cat([decoder.extend([Extension(cache, part, len(part))]) for part in (TOKENS[:50], TOKENS[50:])])
        assert (logits - expected).abs().max() < 1e-3, ops.name


def test_a_config_in_the_older_spelling_gives_the_same_logits(tmp_path):
    model = write_model(tmp_path, rope_parameters=LLAMA3_ROPE)
    expected = all_logits(decoder_of(model), TOKENS)
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(all_logits(decoder_of(model), TOKENS), expected)


@pytest.mark.models(SMOL_135M)
def test_smollm2_agrees_with_transformers(record_property):
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOL_135M).encode("A verifier keeps only the guesses that are right. " * 8)
    error = all_logits(decoder_of(SMOL_135M, NativeOps(2), kv_dtype="float32"), tokens) - reference_logits(
        SMOL_135M, tokens
    )
    record_property("largest_error", error.abs().max().item())
    assert error.abs().max() < 1e-3


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_cache_rounds_as_torch_does(tiny, dtype):
    states = []
    for kv_dtype in ("float32", dtype):
        decoder = decoder_of(tiny, kv_dtype=kv_dtype)
        decoder.extend([Extension(cache := decoder.new_cache(), TOKENS, 0)])
        states.append(torch.cat([half[0] for half in cache.tensors().values()]))
    assert torch.equal(states[0].to(getattr(torch, dtype)), states[1])


@pytest.fixture(scope="module")
def decoders(tmp_path_factory):
    models = {
        name: write_model(tmp_path_factory.mktemp(name), CHECKPOINTS[name][0], **CHECKPOINTS[name][1])
        for name in ("mistral-window", "qwen2", "qwen3")
    }
    return functools.cache(
        lambda name, level, kv, threads: decoder_of(models[name], NativeOps(threads, level), kv_dtype=kv)
    )


@pytest.mark.parametrize("level", _kernels.levels())
@settings(max_examples=50)
@given(
    name=st.sampled_from(["mistral-window", "qwen2", "qwen3"]),
    kv=st.sampled_from(["float16", "bfloat16", "float32"]),
    threads=st.integers(1, 4),
    seed=st.integers(0, 2**32),
)
def test_logits_are_bit_identical_in_any_batch_chunking_and_thread_count(decoders, level, name, kv, threads, seed):
    rng = random.Random(seed)
    sequences = [rng.choices(range(VOCAB), k=rng.randint(1, 100)) for _ in range(rng.randint(1, 5))]
    expected = [all_logits(decoders(name, level, kv, 1), tokens) for tokens in sequences]
    decoder = decoders(name, level, kv, threads)
    caches = [decoder.new_cache() for _ in sequences]
    while behind := [i for i, cache in enumerate(caches) if cache.length < len(sequences[i])]:
        rows, checks = [], []
        for i in rng.sample(behind, rng.randint(1, len(behind))):
            start = caches[i].length
            real = sequences[i][start : start + rng.choice([1, 1, 2, 5, 13, 40])]
            rejected = rng.choices(range(VOCAB), k=rng.choice([0, 0, 3]))
            skipped = rng.randint(0, len(real))
            if rng.random() < 0.2:  # a fork that goes its own way must not disturb the row
                decoder.extend([Extension(caches[i].fork(rng.randint(0, start)), [1, 2, 3], 0)])
            rows.append(Extension(caches[i], real + rejected, len(real) - skipped + len(rejected)))
            checks.append((i, start + skipped, start + len(real)))
        for logits, (i, start, end) in zip(
            decoder.extend(rows).split([row.logits for row in rows]), checks, strict=True
        ):
            assert torch.equal(logits[: end - start], expected[i][start:end])
            caches[i].truncate(end)


def test_a_rolled_back_nan_leaves_no_trace(tiny, tmp_path):
    model = edited_copy(tiny, tmp_path / "m", lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    decoder = decoder_of(model)
    logits = decoder.extend([Extension(cache := decoder.new_cache(), [5, 6, 9, 9], 4)])
    assert logits[2:].isnan().all()
    cache.truncate(2)
    logits = torch.cat([logits[:2], decoder.extend([Extension(cache, [7], 1)])])
    assert torch.equal(logits, all_logits(decoder, [5, 6, 7]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "homemade", "auto_map": {"AutoModelForCausalLM": "code.Model"}}, "'homemade' is not a causal"),
        ({"model_type": "gpt_neox"}, "has no tensor"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_size": 80}, "has the shape"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_attention_heads": "many"}, "wrong kind"),
    ],
)
def test_a_model_that_would_be_served_wrong_is_refused(tiny, tmp_path, change, message):
    folder = shutil.copytree(tiny, tmp_path / "m")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    with pytest.raises(DraftwireError, match=message):
        decoder_of(str(folder))


def test_torn_weights_are_named(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(DraftwireError, match=r"cannot read .*model\.safetensors"):
        decoder_of(str(weights.parent))
