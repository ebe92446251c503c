"""A model as people really download and edit it is read rightly, or refused at start-up with the cause."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from draftwire import DraftwireError
from draftwire.runtime.weights.formats import StoredMatrix
from draftwire.runtime.weights.layouts import LAYOUTS
from draftwire.sources.config import DecoderConfig
from draftwire.sources.files import ModelFiles
from support.families import YARN, native_family, write_family
from support.gguf_files import BLOCKY, tokenizer_metadata, write_gguf
from support.models import TEMPLATE, VOCAB, decoder_of, edited_copy, reference_logits, write_model
from support.quantised import random_stored

CHAT = [{"role": "user", "content": "a test\n"}]
PAD, START = 0, 1


def update_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("template", [TEMPLATE, "{{ bos_token }}" + TEMPLATE])
def test_a_gguf_that_asks_for_bos_starts_each_chat_with_exactly_one(servers, tiny, tmp_path, template):
    metadata = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": PAD}
    verifier = servers.verifier(
        write_gguf(tiny, tmp_path / "m", metadata=metadata | {"tokenizer.chat_template": template})
    )
    for fields in ({}, {"add_special_tokens": True}):
        assert verifier.http.post("/tokenize", json={"messages": CHAT, **fields}).json()["tokens"][:2] == [PAD, START]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("mistral-v7-tekken", "only the name or text 'mistral-v7-tekken'"),
        (TEMPLATE[:60], "line 2 of the chat template"),
        ("{% set system = 'cut here' %}", "leaves out the user's message"),
        ("{{ messages[0].content + 1 }}", "refused these messages"),
    ],
)
def test_a_template_that_cannot_work_is_refused_until_another_is_given(servers, tiny, tmp_path, template, message):
    model = write_gguf(tiny, tmp_path / "m.gguf", metadata={"tokenizer.chat_template": template})
    with pytest.raises(DraftwireError, match=f"{message}.*--chat-template"):
        servers.verifier(model)
    assert servers.verifier(model, chat_template=Path(tiny, "chat_template.jinja")).client.generate(CHAT, max_tokens=1)


def test_a_template_is_found_in_each_file_that_may_hold_it(folder, hub):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    hub.push("org/model", folder)
    assert (
        ModelFiles.open(folder).chat_templates == ModelFiles.open("org/model").chat_templates == {"default": TEMPLATE}
    )
    update_json(folder / "tokenizer_config.json", chat_template=[{"name": "tool_use", "template": "b"}])
    assert ModelFiles.open(folder).chat_templates == {"tool_use": "b"}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")])
def test_text_files_mean_the_same_however_an_editor_saved_them(servers, plain, folder, encoding, newline):
    for path in (*folder.glob("*.json"), *folder.glob("*.jinja")):
        path.write_text(path.read_text(), encoding, newline=newline)
    answer, expected = (each.client.generate(CHAT, max_tokens=12) for each in (servers.verifier(folder), plain))
    assert (answer.token_ids, answer.usage.prompt_tokens) == (expected.token_ids, expected.usage.prompt_tokens)


def test_a_model_that_transformers_runs_may_have_a_byte_order_mark_too(tmp_path):
    model = write_family(tmp_path, "olmo")
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    assert decoder_of(model).vocab_size == VOCAB


@pytest.mark.parametrize("count", [1, 5])
def test_suppressed_tokens_are_never_sampled(servers, plain, drafter, folder, count):
    options = {"max_tokens": 30, "ignore_eos": True}
    suppressed = plain.client.generate(CHAT, **options).token_ids[:count]
    update_json(folder / "generation_config.json", suppress_tokens=suppressed)
    answer = servers.verifier(folder, drafter, generation_config=False).client.generate(CHAT, **options)
    biased = plain.client.generate(CHAT, logit_bias=dict.fromkeys(suppressed, -100), **options)
    assert answer.token_ids == biased.token_ids and answer.speculation.accepted


@pytest.mark.parametrize(
    ("in_config", "in_gguf", "amplitude"),
    [
        ({"attn_factor": 0.8782488562869419}, {"yarn_attn_factor": 0.8782488562869419}, 1.0),
        ({"attention_factor": 1.25}, {"yarn_attn_factor": 1.25}, 1.25),
        ({"extrapolation_factor": 1.0}, {"yarn_ext_factor": 1.0}, 1 + 0.1 * math.log(4)),
        ({"extrapolation_factor": 0.5}, {"yarn_ext_factor": 0.5}, 1 + 0.1 * math.log(4)),
        ({}, {"yarn_ext_factor": -1.0}, 1 + 0.1 * math.log(4)),
    ],
)
def test_yarn_means_the_same_in_both_formats(tmp_path, in_config, in_gguf, amplitude):
    model = native_family("qwen3", tmp_path)
    update_json(tmp_path / "config.json", rope_parameters=YARN | in_config)
    metadata = {f"qwen3.rope.scaling.{key}": value for key, value in in_gguf.items()}
    both = model, write_gguf(model, tmp_path / "m.gguf", metadata=metadata)
    first, second = (DecoderConfig.parse(ModelFiles.open(each).config).blocks[0].mixer for each in both)
    assert first.frequencies == second.frequencies
    assert (first.amplitude, second.amplitude) == pytest.approx((amplitude, amplitude))


def test_gemma_2_caps_its_logits_at_30_unless_its_file_says_otherwise(tmp_path):
    model = write_gguf(
        native_family("gemma2", tmp_path), tmp_path / "m", metadata={"gemma2.final_logit_softcapping": None}
    )
    assert DecoderConfig.parse(ModelFiles.open(model).config).scales.logit_cap == 30


Q_BIAS, DOWN = "model.layers.1.self_attn.q_proj.bias", "model.layers.1.mlp.down_proj.weight"


@pytest.mark.parametrize(
    ("config", "edit", "message"),
    [
        ({}, lambda tensors: tensors.update({Q_BIAS: torch.ones(72)}), f"holds the tensor {Q_BIAS}"),
        ({}, lambda tensors: tensors.update({"output.weight": torch.ones(2)}), "holds the tensor output.weight"),
        ({}, lambda tensors: tensors.pop("lm_head.weight"), "no tensor lm_head.weight"),
        ({}, lambda tensors: tensors[DOWN][3].fill_(math.inf), f"{DOWN} holds a weight that is infinite"),
        (
            {},
            lambda tensors: tensors["model.embed_tokens.weight"][99, 1:2].fill_(math.nan),
            "embed_tokens.weight holds",
        ),
        ({"attention_bias": True}, len, "no tensor model.layers.0.self_attn.k_proj.bias"),
        ({"mlp_bias": True}, len, "no tensor model.layers.0.mlp.down_proj.bias"),
        ({"model_type": "qwen2"}, len, "no tensor model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 1}, len, r"holds the tensor model\.layers\.1\..* and 8 more"),
        ({"rms_norm_eps": -1}, len, "rms_norm_eps is -1"),
        ({"rms_norm_eps": math.nan}, len, "rms_norm_eps is nan"),
        ({"rope_parameters": {"rope_theta": -1}}, len, "rope_theta must be a positive number"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused_by_name(tiny, tmp_path, config, edit, message):
    model = edited_copy(tiny, tmp_path / "model", edit)
    update_json(f"{model}/config.json", **config)
    with pytest.raises(DraftwireError, match=message):
        decoder_of(model)


def test_transformers_may_not_leave_a_tensor_unused_either(tmp_path):
    update_json(Path(write_family(tmp_path, "olmo"), "config.json"), num_hidden_layers=1)
    with pytest.raises(DraftwireError, match=r"holds the tensor model\.layers\.1\."):
        decoder_of(tmp_path)


def test_a_gguf_needs_a_bias_in_every_layer_or_in_none_and_an_output_that_its_family_never_ties(tmp_path):
    biased = write_model(tmp_path / "biased", attention_bias=True)

    def without(model, *names):
        return write_gguf(model, tmp_path / f"{names[-1]}.gguf", edit=lambda tensors: [*map(tensors.pop, names)])

    assert decoder_of(without(biased, "blk.0.attn_output.bias", "blk.1.attn_output.bias"))
    with pytest.raises(DraftwireError, match=r"no tensor model\.layers\.1\.self_attn\.v_proj\.bias"):
        decoder_of(without(biased, "blk.1.attn_v.bias"))
    with pytest.raises(DraftwireError, match=r"no tensor output\.weight"):
        decoder_of(without(native_family("gpt-oss", tmp_path / "oss"), "output.weight"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_quantised_matrix_is_finite_exactly_if_its_values_are(name):
    sound = random_stored(name, 2, 256)
    assert sound.is_finite()
    for at in range(0, sound.format.block_bytes - 1, 2):
        damaged = StoredMatrix(sound.format, sound.data.clone())
        damaged.data[1, at : at + 2] = 255
        assert damaged.is_finite() == damaged.floats().isfinite().all()


def test_a_context_beyond_the_models_needs_yarn(servers, tiny, folder, tmp_path):
    with pytest.raises(
        DraftwireError, match=r"--max-context is 1000, but the model has a context of 512 .*--yarn-factor"
    ):
        servers.verifier(tiny, max_context=1000)
    client = servers.verifier(tiny, max_context=1000, yarn_factor=4, kv_dtype="float32").client
    update_json(folder / "config.json", rope_parameters=YARN)
    prompt = [3 + at * 7 % 300 for at in range(600)]
    answer = client.generate(prompt, max_tokens=1, logprobs=0)
    expected = reference_logits(folder, prompt)[-1].log_softmax(0)[answer.token_ids[0]]
    assert client.info().max_context == 1000
    assert answer.logprobs[0].picked.logprob == pytest.approx(float(expected), abs=1e-3)
    with pytest.raises(DraftwireError, match="--yarn-factor needs a model"):
        servers.verifier(native_family("gemma3", tmp_path / "gemma"), yarn_factor=2)


def test_a_token_with_no_embedding_is_plain_text_and_breaks_no_grammar(servers, plain, folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image_soft_token>"])
    assert tokenizer.token_to_id("<image_soft_token>") == VOCAB
    tokenizer.save(str(folder / "tokenizer.json"))
    options = {"prompt": "a <image_soft_token>", "raw": True, "regex": "[a-f]{6}"}
    assert servers.verifier(folder).client.generate(**options).text == plain.client.generate(**options).text


def test_both_ids_of_a_repeated_token_have_its_text(servers, tiny, tmp_path):
    tokens = tokenizer_metadata(Path(tiny), VOCAB)["tokenizer.ggml.tokens"]
    first, last = tokens.index("!"), tokens.index("#")
    tokens[last] = "!"
    verifier = servers.verifier(write_gguf(tiny, tmp_path / "m.gguf", metadata={"tokenizer.ggml.tokens": tokens}))
    assert verifier.http.post("/tokenize", json={"prompt": "!"}).json()["tokens"] == [last]
    assert verifier.http.post("/detokenize", json={"tokens": [first, last]}).json()["prompt"] == "!!"
    assert verifier.client.generate("a", regex="!{3}").text == "!!!"


@pytest.mark.parametrize(
    ("alias", "name"),
    [("pixtral", "tekken"), ("falcon3", "llama3"), ("midm-2.0", "llama3"), ("megrez", "qwen2"), ("kormo", "qwen2")],
)
def test_a_pre_tokenizers_other_name_splits_as_it_does(tiny, tmp_path, alias, name):
    files = [write_gguf(tiny, tmp_path / pre, metadata={"tokenizer.ggml.pre": pre}) for pre in (alias, name)]
    first, second = (ModelFiles.open(each).tokenizer.pre_tokenizer for each in files)
    assert first.pre_tokenize_str("It's 12345 camelCase/\n") == second.pre_tokenize_str("It's 12345 camelCase/\n")


def test_a_raw_completion_ends_at_a_fill_in_the_middle_end_token(servers, tmp_path):
    model = write_model(tmp_path, vocab_size=VOCAB + 4, **BLOCKY)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"])
    tokenizer.save(f"{model}/tokenizer.json")
    text, bias = "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>", {VOCAB + 3: 100}
    answer = servers.verifier(model).client.generate(text, raw=True, logit_bias=bias, max_tokens=5)
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([VOCAB + 3], "", "stop")
