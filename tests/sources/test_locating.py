"""From a model's name to its files: folders, the Hub and Ollama's store."""

import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from draftwire.errors import Code, DraftwireError
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.files import ModelFiles
from draftwire.sources.hub import repository
from draftwire.sources.locating import smaller_quantizations, weight_bytes, weight_files
from support.gguf_files import BLOCKY, write_gguf
from support.hub import ADVICE
from support.models import EOS, write_model


@pytest.fixture(scope="module")
def quantisations(tmp_path_factory):
    """A repository as people publish them. Only the names say Q4_K_M."""
    model, folder = write_model(tmp_path_factory.mktemp("model"), **BLOCKY), tmp_path_factory.mktemp("quantisations")
    (folder / "F32").mkdir()
    for name in (
        "tiny-Q4_K_M",
        "tiny-UD-Q4_K_M",
        "tiny-UD-Q4_K_XL",
        "tiny-IQ4_XS",
        "mmproj-Q8_0",
        "mtp-tiny-Q8_0",
        "eagle3-tiny-Q8_0",
    ):
        write_gguf(model, folder / f"{name}.gguf", "Q4_0")
    write_gguf(model, folder / "tiny.q8_0.gguf", "Q8_0")
    write_gguf(model, folder / "F32/tiny-F32.gguf", split=12)
    return folder


def failure(call, *arguments):
    with pytest.raises(DraftwireError) as caught:
        call(*arguments)
    assert "\n" not in caught.value.message
    return caught.value.message


def test_the_tokenizers_eos_counts_beside_the_configs(tmp_path):
    assert ModelFiles.open(write_model(tmp_path, eos_token_id=0)).eos_token_ids() == {0, EOS}


@pytest.mark.parametrize("stated", ["2.0", '"2"', '[1, "2"]', "true"])
def test_an_eos_that_is_no_id_is_refused_by_name(tiny, tmp_path, stated):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"eos_token_id": {stated}}}')
    assert "eos_token_id" in failure(ModelFiles.open(folder).eos_token_ids)


def test_a_folder_that_was_saved_sharded_and_then_whole_loads_whole(tmp_path, hub):
    folder = Path(write_model(tmp_path / "model", shard="50KB"))
    index = (folder / "model.safetensors.index.json").read_text()
    assert len(ModelFiles.open(folder).weight_files()) > 1
    write_model(folder, seed=1)
    (folder / "model.safetensors.index.json").write_text(index)  # whether or not this transformers leaves it
    hub.push("org/resaved", folder)
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    for name in (folder, "org/resaved"):
        assert WeightFiles(ModelFiles.open(name).weight_files()).read_unchecked("lm_head.weight").equal(expected)


def test_config_and_weights_come_from_one_commit_while_the_branch_moves(tmp_path, hub, tiny):
    first = hub.push("org/model", tiny)
    files = ModelFiles.open("org/model")
    assert weight_bytes("org/model") == Path(tiny, "model.safetensors").stat().st_size
    assert "model.safetensors" not in hub.downloads
    hub.push("org/model", write_model(tmp_path / "newer", num_hidden_layers=1))
    assert files.weight_files()[0].read_bytes() == Path(tiny, "model.safetensors").read_bytes()
    repository.cache_clear()
    layers = [ModelFiles.open(name).config["num_hidden_layers"] for name in ("org/model", f"org/model@{first}")]
    assert layers == [1, 2]


def test_a_revision_is_a_branch_a_tag_or_a_commit(hub, tiny, quantisations):
    hub.push("org/model", quantisations)
    hub.push("org/model", tiny, "refs/pr/1")
    hub.push("org/old", quantisations, "v1")
    assert ModelFiles.open("org/model@refs/pr/1").weight_files()[0].name == "model.safetensors"
    assert weight_files("org/old@v1:Q8_0") == weight_files("org/old:Q8_0@v1")
    assert "Revision Not Found" in failure(ModelFiles.open, "org/model@v2")


def test_a_gated_model_keeps_the_hubs_advice(hub, tiny):
    hub.push("org/gated", tiny)
    hub.gated.add("org/gated")
    message = failure(ModelFiles.open, "org/gated")
    assert ADVICE in message and "HF_TOKEN" in message


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("org/q:Q4_K_M", ["tiny-Q4_K_M.gguf"]),
        ("org/q:ud-q4_k_m", ["tiny-UD-Q4_K_M.gguf"]),
        ("org/q:Q4_K_XL", ["tiny-UD-Q4_K_XL.gguf"]),
        ("hf.co/org/q:Q8_0", ["tiny.q8_0.gguf"]),
        ("org/q:tiny-IQ4_XS.gguf", ["tiny-IQ4_XS.gguf"]),
        ("org/q:F32", ["F32/tiny-F32-00001-of-00002.gguf", "F32/tiny-F32-00002-of-00002.gguf"]),
    ],
)
def test_a_quantisation_downloads_its_files_alone_and_then_needs_no_hub(hub, quantisations, name, files):
    hub.push("org/q", quantisations)
    assert weight_bytes(name) == sum((quantisations / file).stat().st_size for file in files)
    assert not hub.downloads
    opened = ModelFiles.open(name)
    assert "lm_head.weight" in WeightFiles(opened.weight_files())
    assert sorted(hub.downloads) == files
    repository.cache_clear()
    hub.down = True
    assert ModelFiles.open(name).as_target() == opened.as_target()


def test_a_name_that_picks_no_file_gets_the_choices(hub, quantisations):
    hub.push("org/q", quantisations)
    choices = "F32, IQ4_XS, Q4_K_M, UD-Q4_K_M, Q4_K_XL, q8_0"
    assert failure(ModelFiles.open, "org/q:Q4_XS").endswith(choices)
    assert failure(ModelFiles.open, "org/q").endswith(f"give org/q:TYPE, with one of {choices}")
    assert "tiny-Q4_K_M.gguf" in failure(ModelFiles.open, quantisations)
    assert "there is no file" in failure(ModelFiles.open, "models/absent.gguf")
    smaller = smaller_quantizations("org/q:F32", weight_bytes("org/q:Q8_0"))
    assert smaller[0] == "org/q:q8_0" and len(smaller) == 5
    assert not hub.downloads


def test_offline_a_tag_means_what_it_did_online(hub, quantisations, tmp_path, monkeypatch):
    hub.push("org/q", quantisations)
    downloaded = weight_files("org/q:UD-Q4_K_M"), weight_files("org/q:Q4_K_XL")
    repository.cache_clear()
    hub.down = True
    assert (weight_files("org/q:UD-Q4_K_M"), weight_files("org/q:Q4_K_XL")) == downloaded
    assert "could not be fetched" in failure(weight_files, "org/q:Q4_K_M")
    older = shutil.copytree(tmp_path / "cache", tmp_path / "older", ignore=shutil.ignore_patterns("trees"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(older))  # as an older client left it, with no listing
    repository.cache_clear()
    assert "no GGUF file in the cache for 'Q4_K_M'" in failure(weight_files, "org/q:Q4_K_M")


def test_a_hub_that_does_not_answer_costs_a_cached_model_only_the_deadline(hub, tiny, monkeypatch):
    hub.push("org/model", tiny)
    hub.push("org/other", tiny)
    files = ModelFiles.open("org/model").weight_files()
    repository.cache_clear()
    hub.answering.clear()
    for name in ("CACHED_DEADLINE_SECONDS", "DEADLINE_SECONDS"):
        monkeypatch.setattr(f"draftwire.sources.hub.{name}", 0.2)
    assert ModelFiles.open("org/model").weight_files() == files
    with pytest.raises(DraftwireError, match="did not answer") as caught:
        ModelFiles.open("org/other")
    assert caught.value.code is Code.UNAVAILABLE


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_tried_again_when_it_says(hub, tiny, monkeypatch, status):
    hub.push("org/model", tiny)
    monkeypatch.setattr("time.sleep", (waits := []).append)
    hub.faults = [(status, {"Retry_After": 7})]
    assert ModelFiles.open("org/model").weight_files() and waits == [7]
    for answered in range(1, 12):  # whichever request of a first start it refuses
        hub.push(name := f"org/model-{answered}", tiny)
        hub.faults = [*[None] * answered, (status, {"Retry_After": 1})]
        assert ModelFiles.open(name).weight_files()
    hub.faults = [(status, {"Retry_After": 3600})]
    with pytest.raises(DraftwireError, match="try again later") as caught:
        ModelFiles.open("org/another")
    assert caught.value.code is Code.UNAVAILABLE


def test_reading_a_newer_config_leaves_the_cached_model_usable_offline(hub, tiny, tmp_path):
    hub.push("org/model", tiny)
    old = ModelFiles.open("org/model").weight_files()
    hub.push("org/model", write_model(tmp_path / "newer", num_hidden_layers=1))
    for down, download, layers in ((False, False, 1), (True, True, 2), (False, True, 1), (True, True, 1)):
        repository.cache_clear()
        hub.down = down
        files = ModelFiles.open("org/model")
        assert files.config["num_hidden_layers"] == layers and files.tensor_names()
        assert not download or (files.weight_files() == old) == (layers == 2)


def test_a_token_without_access_is_told_to_request_it(hub, tiny, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    hub.push("org/gated", tiny)
    hub.gated.add("org/gated")
    message = failure(ModelFiles.open, "org/gated")
    assert "request access at https://huggingface.co/org/gated" in message and "hf auth login" not in message
