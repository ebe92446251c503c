"""A bad GGUF file gets one clear line, quickly and in little memory."""

import contextlib
import functools
import os
import resource
import struct
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire.errors import DraftwireError
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.sources.files import ModelFiles
from draftwire.sources.gguf.header import read_header
from support.families import native_family
from support.gguf_files import BLOCKY, write_gguf
from support.models import decoder_of, write_model, write_spm_model

EXTREMES = [0, 1, 3, 255, (1 << 21) - 1, (1 << 31) - 1, (1 << 32) - 1, 1 << 40, (1 << 64) - 1]
ops = functools.cache(lambda: TorchOps(torch.device("cpu"), 1))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **BLOCKY)


@pytest.fixture(scope="module")
def sound(model):
    return Path(write_gguf(model, f"{model}/sound.gguf", "Q4_0"))


@contextlib.contextmanager
def memory_cap(nbytes=300 << 20):
    if sys.platform != "linux":
        pytest.skip("only Linux enforces the cap")
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def refusal(path):
    """None if it loads."""
    try:
        with memory_cap():
            files = ModelFiles.open(path)
            assert files.tokenizer and files.as_target() and files.chat_templates is not None
            files.eos_token_ids()
            decoder_of(path, ops())
    except DraftwireError as error:
        message = error.message
    else:
        return None
    assert "\n" not in message and len(message) < 500
    return message


def saved(sound, data):
    """Under a new name each time, since a file that changes within one tick of the clock looks unchanged."""
    path = sound.with_name(f"damaged-{len(os.listdir(sound.parent))}.gguf")
    path.write_bytes(data)
    return path


def header_end(path):
    return min(extent.offset for extent in read_header(path).tensors.values())


def test_the_file_is_sound_before_it_is_damaged(sound):
    assert refusal(sound) is None


@given(st.data())
def test_a_file_cut_anywhere_is_refused(sound, data):
    length = data.draw(st.integers(4, header_end(sound)) | st.integers(4, sound.stat().st_size - 33))
    assert "cut short" in refusal(saved(sound, sound.read_bytes()[:length]))


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_header_loads_or_is_refused(sound, data):
    damaged, end = bytearray(sound.read_bytes()), header_end(sound)
    places = st.integers(0, 900) | st.integers(end - 1500, end) | st.integers(0, end)  # keys, tensors, anywhere
    patches = st.binary(min_size=1, max_size=4) | st.sampled_from([struct.pack("<Q", value) for value in EXTREMES])
    for at, patch in data.draw(st.lists(st.tuples(places, patches), min_size=1, max_size=2)):
        damaged[at : at + len(patch)] = patch
    refusal(saved(sound, damaged))


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    names = ("qwen3", "qwen3.5-moe", "gemma3", "gemma4", "gemma4-moe", "gpt-oss", "phi4-mini", "ministral3")
    models = [native_family(name, tmp_path_factory.mktemp("family")) for name in names]
    models.append(write_spm_model(tmp_path_factory.mktemp("family")))
    return {model: list(read_header(Path(write_gguf(model, f"{model}/m.gguf"))).metadata) for model in models}


@settings(max_examples=150)
@given(st.data())
def test_any_value_for_any_key_loads_or_is_refused(families, sound, data):
    model = list(families)[data.draw(st.integers(0, len(families) - 1))]
    key = data.draw(st.sampled_from([*families[model][1:], "split.count", "general.sampling.temp"]))
    values = [None, -1, 0, 1, (1 << 31) - 1, float("nan"), 1e30, True, "x", ["x"], ["a b c"], [1], [0.5, 2.0], [0] * 4]
    refusal(write_gguf(model, saved(sound, b""), metadata={key: data.draw(st.sampled_from(values))}))


@pytest.mark.parametrize(
    ("after", "skip", "patch", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 1), "GGUF version 1"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 40), "claims 1099511627776 tensors"),
        (b"ggml.tokens", 8, struct.pack("<Q", 1 << 40), "more than 2097152 strings"),
        (b"ggml.token_type", 8, struct.pack("<Q", 1 << 40), "runs past the end"),
        (b"output_norm.weight", 0, struct.pack("<I", 9), "9 dimensions"),
        (b"output_norm.weight", 4, struct.pack("<Q", 0), "impossible sizes"),
        (b"output_norm.weight", 4, struct.pack("<Q", 1 << 50), "cut short"),
        (b"output_norm.weight", 12, struct.pack("<I", 999), "weights of type 999"),
        (b"output_norm.weight", 16, struct.pack("<Q", 32), "does not start where"),
        (b"output_norm.weight", 16, struct.pack("<Q", 1 << 60), "does not start where"),
        (b"token_embd.weight", 4, struct.pack("<Q", 63), "impossible sizes"),
    ],
)
def test_impossible_counts_sizes_and_offsets_are_refused(sound, after, skip, patch, message):
    damaged = bytearray(sound.read_bytes())
    at = damaged.index(after) + len(after) + skip
    damaged[at : at + len(patch)] = patch
    assert message in refusal(saved(sound, damaged))


def test_a_header_is_read_no_further_than_its_limit_in_a_huge_file(sound):
    path = saved(sound, b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 32))
    os.truncate(path, 8 << 30)
    assert "runs past 64 MiB" in refusal(path)
    path.unlink()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "mamba"}, "architecture 'mamba'"),
        ({"general.architecture": "clip"}, "only a vision or audio encoder"),
        ({"general.type": "adapter"}, "'adapter', not a model"),
        ({"llama.vision.block_count": 2}, "Ollama's own layout"),
        ({"llama.expert_shared_count": 8}, "setting 'llama.expert_shared_count'"),
        ({"general.architecture": "dflash"}, "head of the kind DFlash"),
        ({"general.architecture": "gemma4-assistant"}, "head of the kind Gemma 4 assistant"),
        ({"llama.block_count": 3}, "no tensor blk.2.attn_norm.weight"),
        ({"llama.attention.causal": False}, "llama.attention.causal"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count to 8"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.attention.head_count_kv": [1, 2]}, "varies llama.attention.head_count_kv"),
        ({"llama.block_count": 1 << 30}, "in 1073741824 blocks"),
        ({"llama.context_length": None}, "has no llama.context_length"),
        ({"tokenizer.ggml.merges": ["e ?"]}, "a merge of its tokenizer"),
    ],
)
def test_what_is_not_supported_is_named(model, tmp_path, metadata, message):
    assert message in refusal(write_gguf(model, tmp_path / "m.gguf", metadata=metadata))


def test_a_tensor_that_would_be_ignored_is_named(model, tmp_path):
    def add_scale(tensors):
        tensors["blk.0.ffn_up.scale"] = tensors["output_norm.weight"]

    assert "'blk.0.ffn_up.scale'" in refusal(write_gguf(model, tmp_path / "m.gguf", edit=add_scale))


def test_the_parts_of_a_split_model_must_all_be_there(model, tmp_path):
    write_gguf(model, tmp_path / "m.gguf", split=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert ModelFiles.open(third).weight_files() == [first, second, third]
    assert "must end like -00001-of-00003.gguf" in refusal(first.rename(tmp_path / "m.gguf"))
    assert f"part 1 of 3 of the model is missing: {first}" in refusal(second)
    (tmp_path / "m.gguf").rename(first)
    second.write_bytes(third.read_bytes())
    assert "is not part 2 of 3" in refusal(first)


@pytest.mark.parametrize("content", [b"", b"GG", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_not_gguf_is_refused(sound, content):
    assert "is not a GGUF file" in refusal(saved(sound, content))
