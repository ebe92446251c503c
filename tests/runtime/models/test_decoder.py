"""Loading a Llama checkpoint in all its forms, against transformers."""

import json
import random
import shutil

import pytest
import torch

from draftwire import DraftwireError
from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.models.model import RowInput
from support.models import SMOL_135M, VOCAB, decoder_of, edited_copy, reference_logits, write_model

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CHECKPOINTS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "dtype": torch.float16}),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.float32}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
}
TOKENS = random.Random(0).choices(range(VOCAB), k=90)


def all_logits(decoder, tokens):
    return decoder.extend([RowInput(decoder.new_cache(), tokens, len(tokens))])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_agree_with_transformers(tmp_path, name):
    family, changes = CHECKPOINTS[name]
    model = write_model(tmp_path, family, shard="30KB", **changes)
    assert (tmp_path / "model.safetensors.index.json").exists()
    expected = reference_logits(model, TOKENS)
    for ops in (*(NativeOps(2, level) for level in _kernels.levels()), TorchOps(torch.device("cpu"))):
        decoder = decoder_of(model, ops, kv_dtype="float32")
        cache = decoder.new_cache()
        logits = torch.cat([decoder.extend([RowInput(cache, part, len(part))]) for part in (TOKENS[:50], TOKENS[50:])])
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
        decoder.extend([RowInput(cache := decoder.new_cache(), TOKENS, 0)])
        states.append(torch.cat([half[0] for half in cache.page_tensors(0, cache.length).values()]))
    assert torch.equal(states[0].to(getattr(torch, dtype)), states[1])


def test_a_rolled_back_nan_leaves_no_trace(tiny, tmp_path, nan_weights_load):
    model = edited_copy(tiny, tmp_path / "m", lambda tensors: tensors["model.embed_tokens.weight"][9].fill_(torch.nan))
    decoder = decoder_of(model)
    logits = decoder.extend([RowInput(cache := decoder.new_cache(), [5, 6, 9, 9], 4)])
    assert logits[2:].isnan().all()
    cache.truncate(2)
    logits = torch.cat([logits[:2], decoder.extend([RowInput(cache, [7], 1)])])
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


@pytest.mark.parametrize("stored", ["another head", "the same head", "only the head"])
def test_a_stored_lm_head_is_used_even_if_the_config_ties_it(tmp_path, stored, caplog):
    def edit(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"] = table.flip(0) if stored == "another head" else table.clone()
        if stored == "only the head":
            del tensors["model.embed_tokens.weight"]

    model = edited_copy(write_model(tmp_path / "tied", tie_word_embeddings=True), tmp_path / "m", edit)
    logits = all_logits(decoder_of(model, kv_dtype="float32"), TOKENS)
    assert not caplog.records
    assert (logits - reference_logits(model, TOKENS)).abs().max() < 1e-3


def test_a_tensor_that_the_config_has_no_use_for_is_named(tiny, tmp_path):
    names = "model.layers.0.self_attn.q_norm.weight", "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight"
    model = edited_copy(tiny, tmp_path / "m", lambda tensors: tensors.update({n: torch.ones(12) for n in names}))
    with pytest.raises(DraftwireError, match=f"the tensor {names[0]}, which"):
        decoder_of(model)


def test_a_truncated_weights_file_is_named(tiny, tmp_path):
    weights = shutil.copytree(tiny, tmp_path / "m") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(DraftwireError, match=r"cannot read .*model\.safetensors"):
        decoder_of(str(weights.parent))
