"""Prediction heads that are published as GGUF files beside their model."""

import json
import shutil

import pytest

from draftwire import DraftwireError
from draftwire.sources.files import ModelFiles
from draftwire.sources.locating import heads_beside
from draftwire_cli.services import auto
from draftwire_drafter.providers.spec import ProviderSpec
from support.families import write_eagle, write_with_head
from support.gguf_files import write_eagle_gguf, write_gguf, write_mtp_gguf

OPTIONS = {
    "max_tokens": 40,
    "ignore_eos": True,
    "temperature": 4.0,
    "seed": 1,
}  # so hot that a random head is often right
PROMPT = list(range(10, 40))


def drafted(servers, target, head):
    """Return the answer and its counts, which show the head's every draft."""
    answer = servers.verifier(target, servers.drafter(head, target=target, quantization="none")).client.generate(
        PROMPT, **OPTIONS
    )
    assert 0 < answer.speculation.accepted < answer.speculation.drafted
    return answer.token_ids, answer.speculation.accepted, answer.speculation.drafted


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model with a head, and a folder that has the two as GGUF files."""
    model, folder = write_with_head(tmp_path_factory.mktemp("model"), "qwen3_5_text"), tmp_path_factory.mktemp("gguf")

    def drop_head(tensors):
        for name in [name for name in tensors if name.startswith("blk.2.")]:
            del tensors[name]

    write_gguf(model, folder / "Tiny-Q4_K_M.gguf", edit=drop_head)
    write_mtp_gguf(model, folder / "mtp-Tiny-Q8_0.gguf")
    return model, folder


def test_an_mtp_file_drafts_as_the_head_in_the_checkpoint_does(servers, published):
    model, folder = published
    target, head = str(folder / "Tiny-Q4_K_M.gguf"), str(folder / "mtp-Tiny-Q8_0.gguf")
    found = drafted(servers, target, head)
    assert found == drafted(servers, model, f"mtp+{model}")
    assert found[0] == servers.verifier(target).client.generate(PROMPT, **OPTIONS).token_ids


@pytest.mark.parametrize("variant", ["plain", "normed"])
def test_an_eagle3_file_drafts_as_its_safetensors_do(servers, tiny, plain, tmp_path, variant):
    found = drafted(servers, tiny, write_eagle_gguf(variant, tmp_path / "eagle3-tiny.gguf"))
    assert found == drafted(servers, tiny, write_eagle(tmp_path / "head", variant, tiny))
    assert found[0] == plain.client.generate(PROMPT, **OPTIONS).token_ids


def test_auto_finds_the_head_beside_its_own_model(published, hub, tmp_path):
    folder = shutil.copytree(published[1], tmp_path / "models")
    hub.push("org/tiny", folder)
    for target, head in {
        "org/tiny:Q4_K_M": "org/tiny:mtp-Tiny-Q8_0.gguf",
        f"{folder}/Tiny-Q4_K_M.gguf": f"{folder}/mtp-Tiny-Q8_0.gguf",
    }.items():
        assert auto.choose(ModelFiles.open(target), lambda spec: spec.name, print) == head
    assert heads_beside(str(shutil.copy(folder / "Tiny-Q4_K_M.gguf", folder / "Other-Q4_K_M.gguf"))) == []


def test_a_head_is_never_taken_for_the_model(published, hub, tmp_path):
    hub.push("org/tiny", published[1])
    with pytest.raises(DraftwireError, match=r"no GGUF file for 'Q8_0'; choose one of Q4_K_M$"):
        ModelFiles.open("org/tiny:Q8_0")
    for head in (published[1] / "mtp-Tiny-Q8_0.gguf", write_eagle_gguf("plain", tmp_path / "m.gguf")):
        with pytest.raises(DraftwireError, match="is a prediction head, not a model"):
            ModelFiles.open(head)


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"model_type": "qwen3", "architectures": ["DFlashDraftModel"]}, "DFlash"),
        ({"speculators_model_type": "dspark", "draft_vocab_size": 9}, "DSpark"),
        ({"model_type": "gemma4_assistant"}, "Gemma 4 assistant"),
    ],
)
def test_another_kind_of_head_is_refused_by_its_name(tiny, tmp_path, config, kind):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(DraftwireError, match=f"head of the kind {kind};"):
        ProviderSpec.find(str(tmp_path), tiny)
