"""Models in Ollama's store: their manifests, their own GGUF keys and their Modelfiles' defaults."""

from pathlib import Path

import pytest
import torch

from draftwire import DraftwireError
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire.sources.gguf.ollama_keys import translate_ollama_keys
from support.families import native_family
from support.gguf_files import write_gguf
from support.models import decoder_of
from support.ollama_store import LIBRARY, Store


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    return Store(tmp_path)


@pytest.fixture(scope="module")
def weights(tiny, tmp_path_factory):
    return Path(write_gguf(tiny, tmp_path_factory.mktemp("gguf") / "m.gguf")).read_bytes()


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("tiny", f"{LIBRARY}/tiny/latest"),
        ("Tiny3.2:1B-q4_k_m", f"{LIBRARY}/tiny3.2/1b-q4_K_M"),
        ("someone/tiny:1b", "manifests/registry.ollama.ai/someone/tiny/1b"),
        ("hf.co/org/tiny:Q8_0", "manifests/hf.co/org/tiny/Q8_0"),
        ("tiny:1b", "manifests-v2/ollama.com/library/tiny/1b"),
        ("registry.ollama.ai/library/tiny", "manifests-v2/ollama.com/library/tiny/latest"),
        ("hf.co/org/tiny:q8_0", "manifests-v2/hf.co/org/tiny/Q8_0"),
    ],
)
def test_a_model_is_found_by_its_name(store, weights, name, path):
    store.write(path, store.manifest(template="{{ .Prompt }}", model=weights))
    assert ModelFiles.open(f"ollama:{name}").weight_files()[0].read_bytes() == weights


def test_a_list_of_manifests_leads_to_its_gguf_child(store, weights):
    children = [{"digest": f"sha256:{'0' * 64}", "format": "safetensors"}]
    store.write("manifests-v2/ollama.com/library/tiny/mlx", {"manifests": children})
    children = [*children, {"digest": store.blob(store.manifest(model=weights)), "format": "gguf"}]
    store.write("manifests-v2/ollama.com/library/tiny/latest", {"manifests": children})
    assert ModelFiles.open("ollama:tiny").weight_files()[0].read_bytes() == weights
    with pytest.raises(DraftwireError, match="names no GGUF file"):
        ModelFiles.open("ollama:tiny:mlx")


def test_what_cannot_be_served_is_named(store, weights):
    store.write(f"{LIBRARY}/tiny/tuned", store.manifest(model=weights, adapter=b"x"))
    odd = store.manifest(model=weights)
    odd["layers"][0]["digest"] = "../../elsewhere"
    store.write(f"{LIBRARY}/tiny/odd", odd)
    for name, message in {
        "tiny:tuned": "has an adapter",
        "tiny:odd": "names no GGUF file",
        "other:1b": "ollama pull other:1b",
        "../tiny": "not of the form",
    }.items():
        with pytest.raises(DraftwireError, match=message):
            ModelFiles.open(f"ollama:{name}")


def test_a_modelfiles_system_prompt_and_parameters_are_the_defaults(store, weights, servers, plain, caplog):
    parameters = {"temperature": 0.5, "top_k": 7, "repeat_penalty": 1.3, "seed": 5, "num_predict": 30, "mirostat": 2}
    fields = {"temperature": 0.5, "top_k": 7, "repetition_penalty": 1.3, "seed": 5, "max_tokens": 30}
    system, question = {"role": "system", "content": "Be terse."}, {"role": "user", "content": "a test"}
    stop = next(each for each in plain.client.generate([system, question], **fields).text[5:] if each.isalpha())
    store.write(
        f"{LIBRARY}/tiny/latest",
        store.manifest(model=weights, system="Be terse.", params=parameters | {"stop": [stop]}),
    )
    verifier = servers.verifier("ollama:tiny")
    assert "sets mirostat, which Draftwire does not apply" in caplog.text

    def over_http(*messages, **given):
        reply = verifier.http.post("/v1/chat/completions", json={"messages": messages, **given}).json()
        return reply["choices"][0]["message"]["content"]

    expected = plain.client.generate([system, question], stop=[stop], **fields)
    assert expected.stop_reason == stop
    assert over_http(question) == verifier.client.generate("a test").text == expected.text
    own, given = {"role": "system", "content": "Be long."}, {"temperature": 0, "stop": ["never"], "max_tokens": 9}
    assert over_http(own, question, **given) == plain.client.generate([own, question], **fields | given).text


@pytest.mark.parametrize(
    ("family", "changes", "metadata"),
    [
        (
            "gemma3",
            {"query_pre_attn_scalar": 16},
            {"gemma3.rope.freq_base": None, "gemma3.rope.global.freq_base": 1e6, "gemma3.rope.local.freq_base": 1e4}
            | {"gemma3.attention.layer_norm_rms_epsilon": None, "tokenizer.chat_template": None},
        ),
        (
            "qwen3-moe",
            {"mlp_only_layers": [], "norm_topk_prob": False},
            {"qwen3moe.expert_feed_forward_length": None, "qwen3moe.norm_top_k_prob": False},
        ),
    ],
)
def test_ollamas_own_keys_give_the_same_model(tmp_path, family, changes, metadata):
    model = native_family(family, tmp_path / "model", **changes)
    converted = write_gguf(model, tmp_path / "m.gguf", metadata=metadata)
    decoders = [decoder_of(each, kv_dtype="float32") for each in (model, converted)]
    logits = [each.extend([RowInput(each.new_cache(), range(5, 45), 40)]) for each in decoders]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)
    assert ModelFiles.open(converted).chat_templates


def test_an_older_llama_3_file_is_known_by_its_vocabulary():
    for last, expected in (("<|eot_id|>", "llama-bpe"), ("other", None)):
        metadata = {"general.architecture": "llama", "tokenizer.ggml.tokens": ["a"] * 128009 + [last]}
        translate_ollama_keys(metadata, {})
        assert metadata.get("tokenizer.ggml.pre") == expected
