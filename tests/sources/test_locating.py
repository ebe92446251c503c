"""From a model's name to its files: folders, the Hub and Ollama's store."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from huggingface_hub import constants

from draftwire.errors import DraftwireError
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.files import ModelFiles
from draftwire.sources.hub import repository
from draftwire.sources.locating import smaller_quantizations, weight_bytes, weight_files
from support.gguf_files import BLOCKY, write_gguf
from support.hub import ADVICE, Hub
from support.models import EOS, write_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    served = Hub()
    monkeypatch.setattr(constants, "ENDPOINT", served.url)
    template = served.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield served
    served.stop()
    repository.cache_clear()


@pytest.fixture(scope="module")
def quantisations(tmp_path_factory):
    """A repository as people publish them. Only the names say Q4_K_M."""
    model, folder = write_model(tmp_path_factory.mktemp("model"), **BLOCKY), tmp_path_factory.mktemp("quantisations")
    (folder / "F32").mkdir()
    for name in ("tiny-Q4_K_M", "tiny-UD-Q4_K_M", "tiny-UD-Q4_K_XL", "tiny-IQ4_XS", "mmproj-Q8_0"):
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


def test_a_model_is_found_in_ollamas_store(tmp_path, monkeypatch, quantisations):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()
    blob = Path(shutil.copy(quantisations / "tiny.q8_0.gguf", tmp_path / "blobs" / f"sha256-{'a' * 64}"))

    def manifest(path, *kinds, digest=f"sha256:{'a' * 64}"):
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": digest} for kind in kinds]
        (path := tmp_path / "manifests" / path).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"layers": layers}))

    for name, path in {
        "tiny": "registry.ollama.ai/library/tiny/latest",
        "tiny3.2:1b-q8_0": "registry.ollama.ai/library/tiny3.2/1b-q8_0",
        "someone/tiny:1b": "registry.ollama.ai/someone/tiny/1b",
        "hf.co/org/tiny:Q8_0": "hf.co/org/tiny/Q8_0",
    }.items():
        manifest(path, "template", "model")
        assert ModelFiles.open(f"ollama:{name}").weight_files() == [blob]
    manifest("registry.ollama.ai/library/tiny/tuned", "model", "adapter")
    manifest("registry.ollama.ai/library/tiny/odd", "model", digest="../../elsewhere")
    assert "has an adapter" in failure(ModelFiles.open, "ollama:tiny:tuned")
    assert "names no GGUF file" in failure(ModelFiles.open, "ollama:tiny:odd")
    assert "ollama pull other:1b" in failure(ModelFiles.open, "ollama:other:1b")
    assert "not of the form" in failure(ModelFiles.open, "ollama:../tiny")
