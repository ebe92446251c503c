"""The tokenizer that a GGUF file describes is the one that it was converted from."""

import hashlib
import json
from pathlib import Path

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from draftwire.errors import DraftwireError
from draftwire.sources.files import ModelFiles
from support.gguf_files import write_gguf
from support.models import EOS, TEMPLATE, VOCAB, write_model, write_spm_model

KEY = "tokenizer.ggml."
FRAGMENTS = ["<|start|>", "<|end|>", " ", "  ", "\n", "to", "at", "en", "'s", "12", "é", "🎉", "猫", "A"]


@pytest.fixture(scope="module", params=[write_model, write_spm_model])
def copies(request, tmp_path_factory):
    """With padding rows, for which the GGUF file has made-up tokens."""
    model = request.param(tmp_path_factory.mktemp("model"), vocab_size=VOCAB + 5)
    return ModelFiles.open(model), ModelFiles.open(write_gguf(model, f"{model}/model.gguf"))


def test_gguf_and_safetensors_have_the_same_fingerprint(copies):
    original, converted = copies
    assert converted.tokenizer_fingerprint == original.tokenizer_fingerprint
    assert converted.vocab_size == original.vocab_size == VOCAB
    assert converted.chat_templates == original.chat_templates == {"default": TEMPLATE}
    assert converted.special_tokens.items() >= original.special_tokens.items()
    assert converted.eos_token_ids() == {EOS}


@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3)).map("".join))
def test_gguf_and_safetensors_give_the_same_ids_and_text(copies, text):
    original, converted = (files.tokenizer for files in copies)
    ids = original.encode(text).ids
    assert converted.encode(text).ids == ids
    assert converted.decode(ids) == original.decode(ids)


def test_the_fingerprint_is_the_released_one(tiny):
    vocabulary = transformers.AutoTokenizer.from_pretrained(tiny).get_vocab()
    entries = sorted((index, token.encode()) for token, index in vocabulary.items())
    spelled = b"".join(i.to_bytes(4, "little") + len(token).to_bytes(4, "little") + token for i, token in entries)
    assert ModelFiles.open(tiny).tokenizer_fingerprint == hashlib.sha256(spelled).hexdigest()


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 12345", "!", "\n", "(", "e", "\u0301", "t"]),
        ("smollm", ["I", "'", "M", " ", *"12345", "!", "\n", "(", "e", "\u0301", "t"]),
        ("llama-bpe", ["I", "'M", " ", "123", "45", "!\n", "(e", "\u0301t"]),
        ("qwen2", ["I", "'M", " ", *"12345", "!\n", "(ét"]),
        ("qwen35", ["I", "'M", " ", *"12345", "!\n", "(e\u0301t"]),
        ("tekken", ["I", "'M", " ", *"12345", "!\n", "(e\u0301t"]),
    ],
)
def test_each_pre_tokenizer_splits_text_in_its_own_way(tiny, tmp_path, pre, words):
    tokenizer = ModelFiles.open(write_gguf(tiny, tmp_path / "m.gguf", metadata={f"{KEY}pre": pre})).tokenizer
    text = "I'M 12345!\n(e\u0301t"
    text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    cut = tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [tokenizer.decoder.decode([word]) for word, _ in cut] == words
    assert (tokenizer.encode("").ids == [1]) == (pre in ("llama-bpe", "tekken"))


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"pre": "superbpe"}, "pre-tokenizer 'superbpe'"),
        ({"pre": None}, "pre-tokenizer 'default'"),
        ({"model": "t5"}, "kind 't5'"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name_and_can_be_overridden(tiny, tmp_path, metadata, named):
    path = write_gguf(tiny, tmp_path / "m.gguf", metadata={KEY + key: value for key, value in metadata.items()})
    for use in (ModelFiles.check_tokenizer, lambda files: files.tokenizer):
        with pytest.raises(DraftwireError, match=f"{named}.*--tokenizer"):
            use(ModelFiles.open(path))
    expected = ModelFiles.open(tiny).tokenizer.encode("a test").ids
    for source in (tiny, f"{tiny}/tokenizer.json", write_gguf(tiny, tmp_path / "other.gguf")):
        files = ModelFiles.open(path, source)
        files.check_tokenizer()
        assert files.tokenizer.encode("a test").ids == expected
        assert (files.chat_templates, files.eos_token_ids()) == ({"default": TEMPLATE}, {EOS})


def test_stop_tokens_templates_and_sampling_defaults_come_from_the_file(tiny, tmp_path):
    vocabulary = json.loads(Path(tiny, "tokenizer.json").read_text())["model"]["vocab"]
    tokens = ["<|eot_id|>", *list(vocabulary)[1:]]
    metadata = {f"{KEY}tokens": tokens, f"{KEY}eos_token_id": 7, f"{KEY}eom_token_id": 9}
    metadata |= {"tokenizer.chat_template.tool_use": "T", "general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    files = ModelFiles.open(write_gguf(tiny, tmp_path / "m.gguf", metadata=metadata))
    assert files.eos_token_ids() == {0, EOS, 7, 9}
    assert files.chat_templates == {"default": TEMPLATE, "tool_use": "T"}
    assert files.generation_config == {"do_sample": True, "temperature": 0.6, "top_k": 20}


def test_runs_of_spaces_that_the_converter_spells_out_are_pieces_again(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "  ", "▁", "a", "▁a"]
    values = {"tokens": tokens, "token_type": [2, 3, 3, 4, 1, 1, 1], "scores": [0.0] * 7, "add_space_prefix": False}
    metadata = {KEY + key: value for key, value in values.items()}
    files = ModelFiles.open(write_gguf(write_spm_model(tmp_path), tmp_path / "m.gguf", metadata=metadata))
    assert files.vocabulary["▁▁"] == 3
    assert files.tokenizer.encode("a   a").ids == [1, 5, 3, 6]
    assert files.tokenizer.decode([1, 5, 3, 6]) == "a   a"
    assert files.tokenizer.encode("ab").ids == [1, 5, 0]  # with no byte tokens, what is unknown is not dropped


def test_gemma_4s_tokenizer_follows_its_merges_under_ollamas_name_too(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "▁", "a", "b", "c", "ab", "bc"]
    values = {"tokens": tokens, "token_type": [2, 3, 3] + [1] * 6, "merges": ["a b", "b c"], "pre": "gemma4"}
    values["scores"] = [float(index) for index in range(9)]  # Ollama's are the ids, which would favour "bc"
    model = write_spm_model(tmp_path)
    for kind in ("gemma4", "llama"):
        metadata = {KEY + key: value for key, value in (values | {"model": kind}).items()}
        files = ModelFiles.open(write_gguf(model, tmp_path / f"{kind}.gguf", metadata=metadata))
        assert files.tokenizer.encode("abc").ids == [1, 7, 6]


@pytest.mark.parametrize(
    ("family", "stated", "spaced"), [("llama", None, True), ("gemma2", None, False), ("gemma2", True, True)]
)
def test_without_add_space_prefix_the_familys_default_applies(tmp_path, family, stated, spaced):
    model = write_spm_model(tmp_path, family=family, head_dim=12, query_pre_attn_scalar=12)
    files = ModelFiles.open(write_gguf(model, tmp_path / "m.gguf", metadata={f"{KEY}add_space_prefix": stated}))
    assert files.tokenizer.encode("a").tokens[1].startswith("▁") == spaced


def test_a_list_of_eos_tokens_counts(tiny, tmp_path):
    path = write_gguf(tiny, tmp_path / "m.gguf", metadata={f"{KEY}eos_token_ids": [7, 9, -1, VOCAB]})
    assert ModelFiles.open(path).eos_token_ids() == {EOS, 7, 9}
