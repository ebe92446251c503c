"""A folder's text is tokenised as its tokenizer.json says, whatever class transformers would choose for it."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, pre_tokenizers

from draftwire.sources.files import METADATA_FILES, ModelFiles
from draftwire.sources.gguf.header import GgufHeader
from draftwire.sources.gguf.tokenizer import GgufTokenizer
from draftwire.sources.locating import find_folder
from support.gguf_files import tokenizer_metadata
from support.models import SMOL_135M, write_model, write_spm_model

FRAGMENTS = [
    *("\n", "\n\n", "\r\n", " ", "  ", "    ", "\t", "1. ", "2) ", "- ", "* ", "7", "42", "2026", "3.14159", "1,000"),
    *("The", " answer", " isn't", " I'M", " naïve", "猫", "🎉", "def f(x):", "return x**2", '{"a": [1, 2]}', "```"),
]  # fmt: skip


def sample_texts():
    """Seeded mixes of lists, digits and code."""
    rng = random.Random(0)
    return ["a\n\n1", *("".join(rng.choices(FRAGMENTS, k=rng.randint(1, 30))) for _ in range(500))]


def update_tokenizer_config(folder, **changes):
    path = Path(folder, "tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("named_class", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizer", "GemmaTokenizer"])
def test_the_tokenizer_class_does_not_replace_the_stored_pre_tokenizer(tmp_path, named_class):
    folder = write_model(tmp_path)
    stored = Tokenizer.from_file(f"{folder}/tokenizer.json")
    stored.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("t", "isolated"), stored.pre_tokenizer])
    stored.save(f"{folder}/tokenizer.json")
    update_tokenizer_config(folder, tokenizer_class=named_class)
    assert ModelFiles.open(folder).tokenizer.encode("ate tea").tokens == [*"ateĠt", "ea"]


@pytest.mark.parametrize(("legacy", "after"), [(None, "▁a"), (True, "▁a"), (False, "a")])
def test_an_old_sentencepiece_file_adds_no_space_after_a_special_token_if_its_config_says_so(tmp_path, legacy, after):
    folder = write_spm_model(tmp_path)
    update_tokenizer_config(folder, legacy=legacy)
    assert ModelFiles.open(folder).tokenizer.encode("a<|end|>a").tokens == ["<|start|>", "▁a", "<|end|>", after]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "pre"),  # `pre` is what llama.cpp's converter writes for the model
    [
        (SMOL_135M, "smollm"),
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "smollm"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("ibm-granite/granite-3.3-2b-instruct", "refact"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
    ],
)
def test_safetensors_gguf_and_tokenizer_json_give_the_same_ids(model, pre):
    folder = find_folder(model, METADATA_FILES)
    files = ModelFiles.open(model)
    metadata = tokenizer_metadata(folder, files.token_count) | {"tokenizer.ggml.pre": pre}
    metadata["general.architecture"] = files.config["model_type"]
    metadata = {key: value for key, value in metadata.items() if not key.endswith("_token_id")}
    metadata["tokenizer.ggml.token_type"] = np.array(metadata["tokenizer.ggml.token_type"])
    from_gguf = GgufTokenizer(GgufHeader(Path("model.gguf"), metadata, {}, b"")).tokenizer
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in [*sample_texts(), f"1\n{files.special_tokens['eos_token']}\n\n2"]:
        assert files.tokenizer.encode(text).ids == from_gguf.encode(text).ids == stored.encode(text).ids, repr(text)
