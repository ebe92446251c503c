"""Configs are read as transformers' classes read them."""

import contextlib
import copy
import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from draftwire import DraftwireError
from draftwire.sources.blocks import AttentionSpec
from draftwire.sources.config import DecoderConfig
from draftwire.sources.families import BY_MODEL_TYPE
from draftwire.sources.implementation import implementation

SIZES = {"hidden_size": 128, "intermediate_size": 8, "num_hidden_layers": 6, "num_attention_heads": 32, "vocab_size": 8}
SIZES |= {"pad_token_id": None}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"type": "longrope", "short_factor": [1.5], "long_factor": [9.0]}
WIDE = {"head_dim": 64, "rope_theta": 1e6}
ALTERNATING = ["sliding_attention", "full_attention"] * 3
SPELLINGS = [
    *((family, {"head_dim": 4} if family == "ministral" else {}) for family in BY_MODEL_TYPE),
    ("mistral", {"layer_types": ALTERNATING, "head_dim": 4}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 4}),
    ("qwen3_moe", {"use_sliding_window": True, "decoder_sparse_step": 2, "num_local_experts": 16}),
    ("qwen3", WIDE | {"rope_scaling": YARN}),
    ("qwen3", WIDE | {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
    ("qwen3", WIDE | {"rope_scaling": YARN | {"beta_fast": 8, "beta_slow": 2, "truncate": False}}),
    ("qwen3", WIDE | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    ("qwen3", WIDE | {"rope_scaling": YARN | {"attention_factor": 0.9}, "original_max_position_embeddings": 512}),
    ("llama", WIDE | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 256}}),
    ("llama", WIDE | {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 5.0}}),
    ("llama", WIDE | {"rope_parameters": {"rope_theta": 500.0}}),
    ("qwen3_5_text", {"full_attention_interval": 3, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    ("gemma3_text", {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 700.0}),
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1, 1], "use_sliding_window": True, "sliding_window": 9}),
    ("smollm3", WIDE | {"no_rope_layer_interval": 2, "rope_scaling": YARN}),
    ("qwen2_5_vl_text", {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 0]}}),
    ("phi3", {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5, "rope_scaling": LONGROPE}),
    ("granite", {"residual_multiplier": 0.2, "attention_multiplier": 0.1}),
    ("gemma4_text", {"global_head_dim": 64, "num_global_key_value_heads": 2}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 2}),
    ("gemma4_text", {"layer_types": ALTERNATING, "num_kv_shared_layers": 2}),
]


@pytest.mark.parametrize(("family", "written"), SPELLINGS)
def test_a_config_means_what_it_does_to_transformers(tmp_path, family, written):
    stored = {"model_type": family} | SIZES | written
    (tmp_path / "config.json").write_text(json.dumps(stored))
    theirs, ours = transformers.AutoConfig.from_pretrained(tmp_path), DecoderConfig.parse(stored)
    in_full = DecoderConfig.parse(json.loads(theirs.to_json_string(use_diff=False)))
    assert dataclasses.astuple(ours) == dataclasses.astuple(in_full)

    with torch.device("meta"):
        rotary = type(transformers.AutoModel.from_config(copy.deepcopy(theirs)).rotary_emb)
    buffers = rotary(theirs)
    for layer, block in enumerate(ours.blocks):
        kind = theirs.layer_types[layer] if getattr(theirs, "layer_types", None) else None
        assert isinstance(block.mixer, AttentionSpec) == (kind != "linear_attention")
        if isinstance(block.mixer, AttentionSpec):
            window = getattr(theirs, "sliding_window", 0) if kind != "full_attention" else 0
            assert block.mixer.window == (window or 0)
            if family == "smollm3" and not theirs.no_rope_layers[layer]:
                assert not any(block.mixer.frequencies) and block.mixer.amplitude == 1
                continue
            prefix = "" if hasattr(buffers, "inv_freq") else f"{kind}_"
            frequencies = torch.tensor(block.mixer.frequencies)
            torch.testing.assert_close(frequencies, getattr(buffers, f"{prefix}inv_freq"), atol=0, rtol=1e-6)
            assert block.mixer.amplitude == pytest.approx(getattr(buffers, f"{prefix}attention_scaling"))


def test_yarn_lengthens_the_context():
    assert DecoderConfig.parse({"model_type": "qwen3", "rope_scaling": YARN} | SIZES).max_context == 131072


@pytest.mark.parametrize(
    ("family", "written", "reason"),
    [
        ("qwen4_text", {}, "model type 'qwen4_text'"),
        ("llama", {"partial_rotary_factor": 0.5}, "part of each head"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic"}}, "rope type 'dynamic'"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 6}, "'chunked_attention'"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "'sigmoid'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("gemma4_text", {"hidden_activation": "gelu"}, "'gelu'"),
    ],
)
def test_an_unsupported_feature_falls_back_to_transformers_with_the_reason(family, written, reason):
    assert reason in implementation({"model_type": family} | SIZES | written)


KEYS = sorted(
    {key for family in BY_MODEL_TYPE.values() for key in family.defaults} | {k for _, w in SPELLINGS for k in w}
)
JUNK = st.sampled_from([None, 0, -1, 3, 10**12, 0.5, float("inf"), float("nan"), True, "x", [], [1], {}, {"a": {}}])


@given(st.sampled_from(SPELLINGS), st.dictionaries(st.sampled_from([*KEYS, *SIZES]), JUNK, max_size=3))
def test_a_damaged_config_parses_or_gets_a_message(spelling, damage):
    with contextlib.suppress(DraftwireError):
        config = DecoderConfig.parse({"model_type": spelling[0]} | SIZES | spelling[1] | damage)
        assert 0 < config.active_weights(1) <= config.active_weights(4)


def test_deciding_on_a_native_model_imports_neither_torch_nor_transformers():
    config = {"model_type": "gemma3", "text_config": SIZES}
    script = f"import sys, draftwire.sources.implementation as f; assert f.native_config({config}); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers"} & set(loaded)
