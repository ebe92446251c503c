"""Every native family against transformers, and against itself in every arrangement of a pass."""

import dataclasses
import functools
import json
import random
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftwire import DrafterClient, DraftwireError, verify
from draftwire.draft import Advance, Open
from draftwire.inputs.address import Address
from draftwire.runtime.backends.cpu import _kernels
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.cache.native import MAX_ROLLBACK, PROMPT_END_ROLLBACK
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.lora import load_adapter
from draftwire.runtime.models.model import RowInput
from draftwire.sources.context import with_context
from draftwire.sources.files import ModelFiles
from draftwire_cli.pair import reserve_address
from support.families import MULTIMODAL, NATIVE, as_mxfp4, native_family, write_multimodal
from support.gguf_files import write_gguf
from support.models import VOCAB, decoder_of, edited_copy
from support.scripted import ScriptedDrafter, oracle

TOKENS = random.Random(0).choices(range(3, VOCAB), k=500)
FORGETFUL = ["mistral", "qwen3.5", "gemma3", "gemma4"]
SERVED = ["qwen3-moe", "qwen3.5", "qwen3.5-moe", "gemma3", "gemma4", "gemma4-moe", "smollm3", "granite-moe"]
SERVED += ["gpt-oss", "mixtral", "ministral3", "phi4-mini"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: native_family(name, tmp_path_factory.mktemp("family")))


@pytest.fixture(scope="module")
def load(folder):
    @functools.cache
    def load(name, kv="auto", threads=1, level=None):
        return decoder_of(folder(name), NativeOps(threads, level), kv_dtype=kv)

    return load


def reference(model):
    """Of transformers' attentions, only the eager one applies a soft cap."""
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


def straight(decoder, tokens, adapter=None):
    return decoder.extend([RowInput(decoder.new_cache(), tokens, len(tokens), adapter)])


@pytest.mark.parametrize("name", NATIVE)
def test_logits_and_tapped_states_agree_with_transformers(folder, load, name):
    with torch.no_grad():
        expected = reference(folder(name))(torch.tensor([TOKENS[:120]]), output_hidden_states=True)
    plain = decoder_of(folder(name), TorchOps(torch.device("cpu")), kv_dtype="float32")
    for decoder in (plain, *(load(name, "float32", 2, level) for level in _kernels.levels())):
        cache = decoder.new_cache()
        cache.states = TapLog(range(len(expected.hidden_states)))
        parts = TOKENS[:70], TOKENS[70:71], TOKENS[71:120]
        logits = torch.cat([decoder.extend([RowInput(cache, part, len(part))]) for part in parts])
        assert (logits - expected.logits[0]).abs().max() < 1e-3, decoder.backend
        states = torch.stack(expected.hidden_states, dim=2)[0]
        torch.testing.assert_close(cache.states.read(0, 120), states, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", NATIVE)
@settings(max_examples=12)
@given(
    level=st.sampled_from(_kernels.levels()),
    kv=st.sampled_from(["float16", "bfloat16", "float32", "int16", "int8"]),
    threads=st.integers(1, 4),
    seed=st.integers(0, 2**32),
)
def test_logits_are_bit_identical_in_any_batch_chunking_and_thread_count(load, name, level, kv, threads, seed):
    rng = random.Random(seed)
    sequences = [rng.choices(range(VOCAB), k=rng.randint(1, 120)) for _ in range(rng.randint(1, 5))]
    expected = [straight(load(name, kv, 1, level), tokens) for tokens in sequences]
    decoder = load(name, kv, threads, level)
    caches = [decoder.new_cache() for _ in sequences]
    while behind := [i for i, cache in enumerate(caches) if cache.length < len(sequences[i])]:
        rows, checks = [], []
        for i in rng.sample(behind, rng.randint(1, len(behind))):
            start = caches[i].length
            real = sequences[i][start : start + rng.choice([1, 1, 2, 5, 13, 40])]
            rejected = rng.choices(range(VOCAB), k=rng.choice([0, 0, 3]))
            skipped = rng.randint(0, len(real))
            if rng.random() < 0.2:  # a fork that goes its own way must not disturb the row
                decoder.extend([RowInput(caches[i].fork(rng.choice([start, rng.randint(0, start)])), [1] * 20, 1)])
            rows.append(RowInput(caches[i], real + rejected, len(real) - skipped + len(rejected)))
            checks.append((i, start + skipped, start + len(real)))
        blocks = decoder.extend(rows).split([row.num_logits for row in rows])
        for logits, (i, start, end) in zip(blocks, checks, strict=True):
            assert torch.equal(logits[: end - start], expected[i][start:end])
            caches[i].truncate(end)
            assert caches[i].length == end


_STEP = st.tuples(st.integers(1, 90), st.integers(0, 90), st.integers(0, 120), st.sampled_from(["cut", "fork", "save"]))


@pytest.mark.parametrize("name", FORGETFUL)
@settings(max_examples=25)
@given(steps=st.lists(_STEP, min_size=3, max_size=5))
def test_any_history_of_rollbacks_forks_and_saves_gives_the_same_bits_within_the_footprint(load, name, steps):
    decoder = load(name)
    expected, cache = straight(decoder, TOKENS), decoder.new_cache()
    for count, wanted, back, way in steps:
        end, wanted = cache.length + count, min(wanted, count)
        logits = decoder.extend([RowInput(cache, TOKENS[cache.length : end], wanted)])
        assert torch.equal(logits, expected[end - wanted : end])
        assert cache.nbytes <= decoder.footprint.nbytes(end)
        kept, old = max(0, end - back), cache
        rollback_length = kept if kept >= old.min_rollback_length else 0
        assert rollback_length == kept or back > min(wanted, MAX_ROLLBACK)
        cache = old.fork(kept) if way != "cut" else old
        cache.truncate(kept)
        assert cache.length == rollback_length
        if way != "cut":
            decoder.extend([RowInput(old, [9] * 3, 3)])
        if way == "save" and cache.length:
            cache = decoder.load_cache(cache.tensors())
    assert torch.equal(decoder.extend([RowInput(cache, [TOKENS[cache.length]], 1)])[0], expected[cache.length - 1])


@pytest.mark.parametrize("name", FORGETFUL)
def test_a_drafter_rolls_back_over_many_passes_without_recomputing(load, name):
    decoder = load(name)
    decoder.extend([RowInput(cache := decoder.new_cache(), TOKENS[:100], 0)])
    for token in [*TOKENS[100:103], *[9] * 63]:
        decoder.extend([RowInput(cache, [token], 1, min_rollback_length=101)])
    cache.truncate(103)
    assert torch.equal(decoder.extend([RowInput(cache, TOKENS[103:105], 2)]), straight(decoder, TOKENS[:105])[103:])


def test_pages_behind_a_window_are_freed(load):
    decoder, sizes = load("mistral"), []
    cache = decoder.new_cache()
    for start in range(0, 500, 4):
        decoder.extend([RowInput(cache, TOKENS[start : start + 4], 4)])
        sizes.append(cache.nbytes)
    assert max(sizes) == 2 * decoder.footprint.page_bytes
    assert decoder.footprint.nbytes(10**6) == decoder.footprint.nbytes(500) < 500 * decoder.footprint.token_bytes


def test_state_saved_as_one_pair_of_tensors_loads_into_layers_of_two_kinds(load):
    decoder = load("qwen2", "float16")
    decoder.extend([RowInput(cache := decoder.new_cache(), TOKENS[:50], 0)])
    saved = cache.tensors()
    released = {half: torch.cat([saved[f"0.{half}"], saved[f"1.{half}"]]) for half in ("keys", "values")}
    logits = decoder.extend([RowInput(decoder.load_cache(released), TOKENS[50:60], 10)])
    assert torch.equal(logits, straight(decoder, TOKENS[:60])[50:])
    with pytest.raises(DraftwireError, match="another shape"):
        load("qwen3.5").load_cache(released)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4"])
def test_a_drafters_checkpoint_survives_a_restart(servers, folder, tmp_path, name):
    target = ModelFiles.open(folder(name)).as_target()

    def visit():
        drafter = servers.drafter(folder(name), checkpoint_dir=tmp_path / "state")
        with (
            DrafterClient(drafter.address) as client,
            client.draft(target) as stream,
        ):
            stream.send(Open(1, TOKENS[:400]), Advance(1, 400, (), 8))
            ready, path = stream.receive(30), stream.receive(30)
        drafter.stop()
        return ready.cached_tokens, path.token_ids, path.confidences

    cached, *cold = visit()
    assert cached == 0 and len(cold[0]) == 8
    assert visit() == (400, *cold)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_a_sharded_family_has_the_same_bits(servers, folder, load, name):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(Address.parse(reserve_address()).port), "WORLD_SIZE": "2"}
    place["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    leader, _ = (servers.process("verifier", "--model", folder(name), environment=place | {"RANK": n}) for n in "01")
    with leader.wait().client.verify() as stream:
        stream.send(verify.Open(1, TOKENS[:60]), verify.Step(1, TOKENS[60:70], verify.Readback.HOST_LOGITS))
        logits = [stream.receive(60) for _ in range(2)][1].logits
    assert leader.client.info().backend.endswith("-x2")
    assert torch.equal(torch.tensor(logits), straight(load(name), TOKENS[:70])[60:])


@pytest.mark.parametrize("name", SERVED)
def test_a_family_is_served_exactly_under_rejections_and_reuses_a_rewritten_turn(servers, folder, load, name):
    def greedy(tokens, count):
        tokens = list(tokens)
        for _ in range(count):
            tokens.append(int(straight(load(name), tokens)[-1].argmax()))
        return tokens[-count:]

    prompt, drafter = TOKENS[:90], servers.add(ScriptedDrafter())
    client, expected = servers.verifier(folder(name), drafter, max_draft_tokens=3).client, greedy(prompt, 40)
    assert client.info().exact
    for wrong_at in (0, 1, 2, None):
        drafter.script = oracle(prompt + expected, wrong_at=wrong_at)
        answer = client.generate(prompt, max_tokens=40, ignore_eos=True)
        assert answer.token_ids == expected
        assert answer.speculation.drafted and bool(answer.speculation.accepted) == (wrong_at != 0)
    for shared in (len(prompt), len(prompt) - PROMPT_END_ROLLBACK):
        second = [*prompt[:shared], 0, *TOKENS[200:210]]
        answer = client.generate(second, max_tokens=4, ignore_eos=True, max_draft_tokens=0)
        assert (answer.usage.cached_tokens, answer.token_ids) == (shared, greedy(second, 4))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_conversations_share_a_system_prompt_of_token_ids_once_two_have_shown_where_it_ends(
    servers, folder, load, name
):
    client = servers.verifier(folder(name)).client
    for number, cached in enumerate((0, 0, 100, 100)):
        prompt = [*TOKENS[:100], number, *TOKENS[200:280]]
        answer = client.generate(prompt, max_tokens=1, ignore_eos=True)
        assert (answer.usage.cached_tokens, answer.token_ids) == (cached, [straight(load(name), prompt)[-1].argmax()])


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4"])
def test_a_family_drafts_for_another(servers, plain, tiny, folder, name):
    """At this temperature the shared noise decides most picks, so unrelated models both agree and differ."""
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 4.0, "seed": 1}
    answer = servers.verifier(tiny, servers.drafter(folder(name)), max_draft_tokens=3).client.generate(
        TOKENS[:60], **options
    )
    assert answer.token_ids == plain.client.generate(TOKENS[:60], **options).token_ids
    assert 0 < answer.speculation.accepted < answer.speculation.drafted


@pytest.mark.parametrize(
    ("name", "root", "tower"),
    [
        ("qwen3.5", "model.language_model.", "model.visual.blocks.0.attn.qkv.weight"),
        ("gemma3", "language_model.model.", "vision_tower.vision_model.post_layernorm.weight"),
        ("gemma4", "model.language_model.", "model.embed_audio.embedding_projection.weight"),
    ],
)
def test_the_text_model_of_a_multimodal_checkpoint_loads(folder, load, tmp_path, caplog, name, root, tower):
    model = shutil.copytree(folder(name), tmp_path / "m")
    text = json.loads((model / "config.json").read_text())
    nested = {"model_type": text["model_type"].removesuffix("_text"), "text_config": text, "vision_config": {}}
    (model / "config.json").write_text(json.dumps(nested))
    tensors = {k.replace("model.", root, 1): v for k, v in load_file(model / "model.safetensors").items()}
    save_file(tensors | {tower: torch.ones(3)}, model / "model.safetensors")
    assert torch.equal(straight(decoder_of(str(model)), TOKENS[:20]), straight(load(name), TOKENS[:20]))
    assert not caplog.records


@pytest.mark.parametrize("name", MULTIMODAL)
def test_a_multimodal_checkpoint_agrees_with_transformers_on_text(tmp_path, name):
    with torch.no_grad():
        expected = write_multimodal(name, tmp_path)(input_ids=torch.tensor([TOKENS[:60]])).logits[0]
    decoder = decoder_of(tmp_path, kv_dtype="float32")
    assert decoder.exact
    torch.testing.assert_close(logits := straight(decoder, TOKENS[:60]), expected, atol=1e-3, rtol=0)
    if name == "qwen3-vl-moe":  # as it was published

        def transpose(tensors):
            tensors |= {key: value.mT.contiguous() for key, value in tensors.items() if ".experts." in key}

        transposed = edited_copy(tmp_path, tmp_path / "transposed", transpose)
        assert torch.equal(straight(decoder_of(transposed, kv_dtype="float32"), TOKENS[:60]), logits)
    if name == "qwen2.5-vl":  # as it was published, with the text model's keys at the top
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config.pop("text_config") | config))
        assert torch.equal(straight(decoder_of(tmp_path, kv_dtype="float32"), TOKENS[:60]), logits)


def test_gpt_oss_keeps_its_mxfp4_experts_at_4_bits_with_transformers_values(folder, tmp_path):
    packed = edited_copy(folder("gpt-oss"), tmp_path / "packed", as_mxfp4)

    def widen(tensors):
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            tensors[name] = convert_moe_packed_tensors(tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales"))

    wide = edited_copy(packed, tmp_path / "wide", widen)
    config = json.loads(Path(packed, "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    Path(packed, "config.json").write_text(json.dumps(config))
    in_floats = [decoder_of(each, TorchOps(torch.device("cpu")), kv_dtype="float32") for each in (packed, wide)]
    torch.testing.assert_close(*(straight(each, TOKENS[:40]) for each in in_floats), atol=1e-4, rtol=0)
    decoder = decoder_of(packed, kv_dtype="float32")
    assert 8 * decoder.blocks[0].experts.down[0].data.nbytes == 4.25 * 6 * 64 * 64
    errors = (straight(decoder, TOKENS[:40]) - straight(in_floats[1], TOKENS[:40])).abs()
    assert errors.median() < 0.05  # the kernels round their inputs to 8 bits


def test_longrope_takes_its_long_factors_for_a_context_that_needs_them(folder, load):
    assert load("phi4-mini").max_context == 512
    files, tokens = ModelFiles.open(folder("phi4-mini")), [*TOKENS, *TOKENS[:20]]
    decoder = load_model(
        dataclasses.replace(files, config=with_context(files.config, 513)), NativeOps(1), kv_dtype="float32"
    )
    with torch.no_grad():
        expected = reference(folder("phi4-mini"))(torch.tensor([tokens])).logits[0]
    assert decoder.max_context == 4096
    torch.testing.assert_close(straight(decoder, tokens), expected, atol=2e-3, rtol=0)


def write_adapter(model, folder, **options):
    torch.manual_seed(0)
    layers = r".*layers\.\d+\.(self_attn\..*_proj|linear_attn\..*proj.*|mlp\..*(_proj|expert_gate)|per_layer_.*[en])"
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=layers, **{"init_lora_weights": False} | options)
    adapted = peft.get_peft_model(reference(model), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe", "gemma4", "gemma4-unified"])
def test_an_adapter_agrees_with_peft(folder, load, tmp_path, name):
    with torch.no_grad():
        expected = write_adapter(folder(name), tmp_path)(torch.tensor([TOKENS[:40]])).logits[0]
    decoder = load(name, "float32")
    logits = straight(decoder, TOKENS[:40], load_adapter("a", str(tmp_path), decoder.config, decoder.ops))
    assert (logits - expected).abs().max() < 1e-3 < (straight(decoder, TOKENS[:40]) - expected).abs().max() / 10


def test_an_adapter_on_a_deltanet_from_gguf_gives_what_it_does_on_safetensors(folder, load, tmp_path):
    write_adapter(folder("qwen3.5"), tmp_path)
    decoders = (
        load("qwen3.5", "float32"),
        decoder_of(write_gguf(folder("qwen3.5"), tmp_path / "m.gguf"), kv_dtype="float32"),
    )
    found = [straight(each, TOKENS[:40], load_adapter("a", str(tmp_path), each.config, each.ops)) for each in decoders]
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)


def test_an_empty_adapter_is_refused(tiny, tiny_decoder, tmp_path):
    write_adapter(tiny, tmp_path)
    save_file({}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(DraftwireError, match="adapter 'a' is empty"):
        load_adapter("a", str(tmp_path), tiny_decoder.config, tiny_decoder.ops)


def test_an_unsupported_adapter_option_is_refused(tiny, tiny_decoder, tmp_path):
    write_adapter(tiny, tmp_path)
    plain = json.loads((tmp_path / "adapter_config.json").read_text())
    starts = [{"init_lora_weights": start} for start in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")]
    for change in (*starts, {"use_dora": True}, {"fan_in_fan_out": True}, {"invented_next_year": {"k": 1}}):
        (tmp_path / "adapter_config.json").write_text(json.dumps(plain | change))
        with pytest.raises(DraftwireError, match=f"uses {next(iter(change))}"):
            load_adapter("a", str(tmp_path), tiny_decoder.config, tiny_decoder.ops)
