"""Whatever file holds a checkpoint, it has the same tensors and gives the same logits."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from safetensors.torch import load_file

from draftwire.errors import DraftwireError
from draftwire.runtime.models.model import RowInput
from draftwire.runtime.weights.experts import read_experts
from draftwire.runtime.weights.reading import WeightFiles
from draftwire.sources.blocks import Activation, ExpertsSpec, ModuleNames
from draftwire.sources.files import ModelFiles
from draftwire.sources.locating import weight_files
from support.families import native_family, write_with_head
from support.gguf_files import BLOCKY, write_gguf
from support.models import decoder_of, reference_logits, write_model

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 32}
CHANGES = {  # to what a GGUF file can say
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "qwen3-moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3.5": {},
    "qwen3.5-moe": {},
    "gemma2": {"query_pre_attn_scalar": 16},
    "gemma3": {"query_pre_attn_scalar": 16, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gemma4": {},
    "gemma4-moe": {},
    "smollm3": {"use_sliding_window": False},
    "granite": {},
    "granite-moe": {},
    "gpt-oss": {},
    "mixtral": {"sliding_window": None},
    "ministral3": {},
    "phi3": {},
    "phi4-mini": {},
}
TOKENS = list(range(5, 75))


def logits(model):
    decoder = decoder_of(model, kv_dtype="float32")
    assert decoder.exact
    return decoder.extend([RowInput(decoder.new_cache(), TOKENS, len(TOKENS))])


def joining(whole, *parts):
    def edit(tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            pieces = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], whole)] = torch.cat(pieces, dim=int(pieces[0].dim() == 3))

    return edit


@pytest.fixture(scope="module")
def blocky(tmp_path_factory):
    rope = LLAMA3_ROPE | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return write_model(tmp_path_factory.mktemp("blocky"), **BLOCKY, rope_parameters=rope, attention_bias=True)


@pytest.mark.parametrize("options", [{}, {"split": 5}, {"edit": joining("attn_qkv", "attn_q", "attn_k", "attn_v")}])
def test_llama_3_from_gguf_agrees_with_transformers(blocky, tmp_path, options):
    found = logits(write_gguf(blocky, tmp_path / "m.gguf", "BF16", **options))
    torch.testing.assert_close(found, reference_logits(blocky, TOKENS), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", CHANGES)
def test_each_family_from_gguf_agrees_with_its_safetensors(tmp_path, family):
    model = native_family(family, tmp_path / "model", **CHANGES[family])
    torch.testing.assert_close(logits(write_gguf(model, tmp_path / "m.gguf")), logits(model), atol=1e-3, rtol=0)


def test_fused_matrices_and_the_head_of_a_hybrid_get_their_hugging_face_names(tmp_path):
    def join(tensors):
        joining("attn_qkv_gate", "attn_qkv", "attn_gate")(tensors)
        joining("attn_qkv", "attn_q", "attn_k", "attn_v")(tensors)
        joining("ssm_beta_alpha", "ssm_beta", "ssm_alpha")(tensors)
        joining("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps")(tensors)

    model = write_with_head(tmp_path, "qwen3_5_moe_text", linear_num_value_heads=2)
    files = ModelFiles.open(write_gguf(model, tmp_path / "m.gguf", edit=join))
    original, converted = WeightFiles(weight_files(model)), WeightFiles(files.weight_files())
    assert files.as_target().num_layers == 2 and "mtp.fc.weight" in files.tensor_names()
    for name in original.names:
        if ".experts." not in name:
            torch.testing.assert_close(converted.read_unchecked(name), original.read_unchecked(name).float())
    for layer in ("model.layers.0", "model.layers.1", "mtp.layers.0"):
        spec = ExpertsSpec(4, 2, 16, Activation.SILU)
        experts = (read_experts(each, f"{layer}.", ModuleNames(), spec, 64) for each in (original, converted))
        both = ([part for parts in (*each.gate_up, *each.down) for part in parts] for each in experts)
        assert all(a.data.float().equal(b.data) for a, b in zip(*both, strict=True))
    assert original.unread() == converted.unread() == []


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
def test_quantised_rows_are_put_back_in_order_with_their_bytes_unchanged(blocky, tmp_path, kind):
    name, weights = (
        "model.layers.1.self_attn.k_proj.weight",
        WeightFiles([Path(write_gguf(blocky, tmp_path / "m", kind))]),
    )
    values = load_file(f"{blocky}/model.safetensors")[name].float().numpy()
    stored = weights.matrix(name, 32, 64)
    assert stored.format.name == kind
    assert (stored.data.numpy() == gguf.quantize(values, gguf.GGMLQuantizationType[kind])).all()
    with pytest.raises(DraftwireError, match=r"has the shape \(32, 64\), but its config implies \(32, 96\)"):
        weights.matrix(name, 32, 96)


def test_the_identity_tells_quantisations_of_one_name_apart(blocky, tmp_path):
    def requantised(tensors):
        for tensor in tensors.values():
            tensor *= 1.01

    identities = []
    for index, (kind, edit) in enumerate([("Q4_0", None), ("Q8_0", None), ("Q4_0", requantised), ("Q4_0", None)]):
        os.replace(write_gguf(blocky, tmp_path / str(index), kind, edit=edit), tmp_path / "m.gguf")
        identities.append(ModelFiles.open(tmp_path / "m.gguf").as_target().identity)
    assert len(set(identities)) == 3 and identities[0] == identities[3]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_file_is_mapped_only_while_a_matrix_is_held(blocky, tmp_path):
    path, maps = write_gguf(blocky, tmp_path / "mapped.gguf", "Q4_0"), Path("/proc/self/maps")
    gc.disable()  # a mapping must not wait for a collection
    try:
        held = WeightFiles([Path(path)]).matrix("lm_head.weight", None, None)
        assert path in maps.read_text()
        del held
        assert path not in maps.read_text()
    finally:
        gc.enable()


def test_opening_a_gguf_imports_nothing_slow(blocky, tmp_path):
    program = (
        "import sys; from draftwire.sources.files import ModelFiles; files = ModelFiles.open(sys.argv[1]);"
        "files.tokenizer, files.chat_templates, files.eos_token_ids(), files.as_target(), files.weight_files();"
        "print(sys.modules.keys() & {'torch', 'transformers', 'huggingface_hub'})"
    )
    command = [sys.executable, "-c", program, write_gguf(blocky, tmp_path / "m.gguf")]
    assert subprocess.check_output(command, text=True) == "set()\n"


def test_a_gguf_pair_serves_what_the_safetensors_do(servers, tiny, tiny_draft, plain, tmp_path):
    drafter = servers.drafter(write_gguf(tiny_draft, tmp_path / "draft.gguf"))
    verifier = servers.verifier(write_gguf(tiny, tmp_path / "target.gguf", "BF16"), drafter)
    asked = {"max_tokens": 24, "temperature": 0.0}
    messages = [{"role": "user", "content": "a test"}]
    assert verifier.client.generate(messages, **asked).text == plain.client.generate(messages, **asked).text
    assert verifier.metric("spec_decode_num_accepted_tokens_total") > 0


def test_a_template_from_a_file_runs_sandboxed(servers, tiny, tmp_path):
    template = "{{ cycler.__init__.__globals__.os.mkdir('" + str(tmp_path / "escaped") + "') }}"
    with pytest.raises(DraftwireError, match="unsafe"):
        servers.verifier(write_gguf(tiny, tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template}))
    assert not (tmp_path / "escaped").exists()


class Mkdir:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("zipped", [True, False])
def test_torchs_format_loads_only_when_allowed_and_runs_no_code(tmp_path, zipped):
    tensor, file = torch.randn(3, 4), tmp_path / "pytorch_model.bin"
    torch.save({"fc.weight": tensor}, file, _use_new_zipfile_serialization=zipped)
    assert WeightFiles(weight_files(str(tmp_path), pickled=True)).read("fc.weight", 3, 4).equal(tensor)
    with pytest.raises(DraftwireError, match="only safetensors and GGUF load"):
        weight_files(str(tmp_path))
    torch.save({"fc.weight": Mkdir(tmp_path / "escaped")}, file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(DraftwireError, match="more than named tensors"):
        WeightFiles([file])
    assert not (tmp_path / "escaped").exists()
