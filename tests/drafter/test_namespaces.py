"""The namespaces of checkpoints. Those of the first release are pinned, since folders on disk are filed under them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftwire_drafter.providers.spec import ProviderSpec
from support.families import EAGLE_LAYER, write_eagle
from support.models import edited_copy, write_tokenizer

RELEASED = {
    ("model", "int8"): "draft-model-v1:ea517b2744af0aa88a9d7a598219f908c41fbe5ff808b3c2094df9db820bc2a4",
    ("model", "none"): "draft-model-v1:c9dede14028d7418f53068823efb8cc545d442de16c65cc5f0ca3a243fccf32a",
    ("mtp+model", "int8"): "head-v1:b8e53783d0a367dcacd1f3717644e3ed14db9b00afa50a285884a29a4bd43786",
    ("mtp+model", "none"): "head-v1:b1fcda813ec7b37f237d9aa40ae104346beeb52a7f3bc420647f3fee6185c83e",
    ("normed", "int8"): "head-v1:eae1de04e5b500d427bf0aa0ac0636d06fdfab9fb8984113fc16da8a165258f2",
    ("chained", "int8"): "head-v1:8e450cbcdab9d2ec9ebd068a5a61dae0566f61d4beda2df4c6eae358c7e661ec",
}


def namespace(model, **options):
    return ProviderSpec.find(str(model)).build(threads=1, **options).checkpoint_namespace()


def write_frozen(folder, headed):
    """Checkpoints whose bytes depend on no version of torch or transformers."""
    (model := folder / "model").mkdir()
    rng, shapes = np.random.RandomState(0), sorted(load_file(f"{headed}/model.safetensors").items())
    save_file({name: torch.tensor(rng.randn(*each.shape)).half() for name, each in shapes}, model / "model.safetensors")
    (model / "config.json").write_text(
        json.dumps(EAGLE_LAYER | {"num_hidden_layers": 2, "intermediate_size": 101, "torch_dtype": "float16"})
    )
    write_tokenizer(model)
    for variant in ("normed", "chained"):
        write_eagle(folder / variant, variant, "model")


def test_released_checkpoint_namespaces_are_unchanged(headed, tmp_path, monkeypatch):
    write_frozen(tmp_path, headed)
    monkeypatch.chdir(tmp_path)
    assert {(name, held): namespace(name, quantization=held) for name, held in RELEASED} == RELEASED


@pytest.mark.parametrize("prefix", ["", "mtp+"])
def test_the_namespace_follows_the_weights_and_not_the_folder(headed, tmp_path, prefix):
    changed = edited_copy(headed, tmp_path / "changed", lambda tensors: tensors["mtp.norm.weight"][3].add_(0.5))
    moved = shutil.copytree(headed, tmp_path / "moved")
    assert namespace(f"{prefix}{headed}") == namespace(f"{prefix}{moved}", quantization="q8_0")
    others = {namespace(f"{prefix}{headed}", quantization=held) for held in ("int8", "none", "q5_0", "q4_0")}
    assert len(others | {namespace(f"{prefix}{changed}")}) == 5
