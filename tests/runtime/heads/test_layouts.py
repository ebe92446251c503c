"""Heads as they are published, and what an embedded one shares with its target."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from draftwire import DrafterClient, DraftwireError
from draftwire.draft import Advance, Open, Ready, Taps
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.models.decoder import BlockStack
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire_drafter.providers.spec import ProviderSpec
from draftwire_drafter.training.answers import TrainingExample
from draftwire_drafter.training.export import export
from draftwire_drafter.training.trainer import Trainer
from support.families import EAGLE_LAYER, write_eagle, write_family, write_with_head
from support.gguf_files import write_gguf
from support.models import VOCAB, decoder_of

TOKENS = random.Random(0).choices(range(3, VOCAB), k=40)
STATES = torch.randn(40, 3, 72, generator=torch.Generator().manual_seed(0))
HOT = {"ignore_eos": True, "temperature": 4.0, "seed": 3}  # the shared noise makes even a random head often right


def eagle(folder, **changes):
    path = Path(write_eagle(folder, "plain")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def outputs_of(name, target=None, states=STATES, tokens=TOKENS):
    head = load_head(ProviderSpec.find(name, target).source, NativeOps(1), kv_dtype="float32")[0]
    return head.extend([RowInput(head.new_cache(), tokens, len(tokens))], head.fuse(states))


def test_nested_tap_ids_count_layer_outputs(tiny, tmp_path):
    nested = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 0]}}
    assert ProviderSpec.find(eagle(tmp_path / "a", **nested), tiny).source.tap_layers == (1, 2, 1)
    both = eagle(tmp_path / "b", **nested, eagle_aux_hidden_state_layer_ids=[0, 1, 0])
    assert ProviderSpec.find(both, tiny).source.tap_layers == (0, 1, 0)


@pytest.mark.parametrize(
    ("settings", "windowed"),
    [
        ({}, True),
        ({"layer_types": ["sliding_attention"]}, True),
        ({"layer_types": ["full_attention"]}, False),
        ({"use_sliding_window": False}, False),
    ],
)
def test_a_heads_window_hides_what_is_behind_it(tiny, tmp_path, settings, windowed):
    head, other = eagle(tmp_path / "head", sliding_window=8, **settings), STATES.clone()
    other[10] += 1
    changed = (outputs_of(head, tiny) != outputs_of(head, tiny, other)).any(dim=1)
    assert changed.nonzero().flatten().tolist() == list(range(10, 18 if windowed else 40))


@pytest.mark.parametrize("window", [None, 8])
def test_a_head_drafts_past_its_training_length_and_from_a_checkpoint(servers, plain, tiny, tmp_path, window):
    head = eagle(tmp_path / "head", max_position_embeddings=16, sliding_window=window)
    drafter = servers.drafter(head, target=tiny)
    client = servers.verifier(tiny, drafter).client
    cold, warm = (client.generate(TOKENS * 4, max_tokens=60, **HOT) for _ in range(2))
    assert cold.token_ids == plain.client.generate(TOKENS * 4, max_tokens=60, **HOT).token_ids
    assert cold.speculation == warm.speculation and cold.speculation.accepted
    assert drafter.metric("checkpoint_restored_tokens_total") == 159


def test_a_yarn_head_has_transformers_frequencies(tiny, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    head = eagle(tmp_path / "yarn", rope_scaling=rope)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["yarn"](LlamaConfig(**EAGLE_LAYER, rope_scaling=dict(rope)))
    mixer = ProviderSpec.find(head, tiny).source.layer.blocks[0].mixer
    assert (*mixer.frequencies, mixer.amplitude) == pytest.approx((*frequencies.tolist(), amplitude))
    assert not torch.allclose(outputs_of(head, tiny), outputs_of(eagle(tmp_path / "plain"), tiny))


def test_a_pickled_head_loads_and_runs_no_code(tiny, tmp_path):
    head = eagle(folder := tmp_path / "head")
    expected, tensors = outputs_of(head, tiny), load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(outputs_of(head, tiny), expected)
    torch.save(tensors | {"more": random.Random()}, folder / "pytorch_model.bin")
    with pytest.raises(DraftwireError, match="more than named tensors"):
        outputs_of(head, tiny)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_an_embedded_head_is_native_and_shares_all_that_it_can(servers, tmp_path, monkeypatch, family):
    model = write_with_head(tmp_path, family)
    target = decoder_of(model)
    verifier = servers.verifier(model, plan={"mode": "embedded"}, decoder=target)
    engine, observed = verifier.service._link._engine, []
    head, observe = engine._provider.head, engine._observe
    assert isinstance(head.body, BlockStack) and head.ops is target.ops and head.tables is target.tables
    monkeypatch.setattr(engine, "_observe", lambda row, taps: (observed.append(type(taps.states)), observe(row, taps)))
    answer = verifier.client.generate(TOKENS, max_tokens=30, **HOT)
    assert answer.token_ids == verifier.client.generate(TOKENS, max_tokens=30, max_draft_tokens=0, **HOT).token_ids
    assert answer.speculation.accepted and set(observed) == {torch.Tensor}


def test_an_eagle3_head_shares_its_targets_embeddings(tiny, tiny_decoder, tmp_path):
    source = ProviderSpec.find(name := eagle(tmp_path / "head"), tiny).source
    head = load_head(source, tiny_decoder.ops, kv_dtype="float32", target=tiny_decoder)[0]
    assert head.tables.embeddings is tiny_decoder.tables.embeddings
    assert torch.equal(head.extend([RowInput(head.new_cache(), TOKENS, 40)], head.fuse(STATES)), outputs_of(name, tiny))


def test_a_token_beyond_a_heads_table_harms_no_row(servers, headed):
    target = ModelFiles.open(headed).as_target()
    larger = type(target)(**vars(target) | {"vocab_size": VOCAB + 9})
    with DrafterClient(servers.drafter(f"mtp+{headed}").address) as client, client.draft(larger) as stream:
        stream.send(Open(1, [5, VOCAB + 1]), Taps(1, 0, STATES[:1, :1].numpy()), Advance(1, 2, (), 2))
        assert isinstance(stream.receive(30), Ready) and len(stream.receive(30).token_ids) == 2


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_moe", "gemma3_text", "smollm3", "granitemoe"])
def test_a_trained_head_runs_as_it_was_trained(tmp_path, family):
    kinds = {"layer_types": ["full_attention", "sliding_attention"]} if family == "gemma3_text" else {}
    files = ModelFiles.open(write_family(tmp_path / "model", family, **kinds))
    states = STATES[:, 0, : files.as_target().hidden_size].contiguous()
    trainer = Trainer(files, [TrainingExample(torch.tensor([1, *TOKENS]), states, 5)], 3, 1e-2, 0, torch.device("cpu"))
    assert len(list(trainer.train())) == 3
    (tmp_path / "out").mkdir()
    export(files, trainer.tensors(), tmp_path / "out")
    with torch.no_grad():
        expected = trainer.head(trainer._embeddings[TOKENS][None], states[None])[0]
    found = outputs_of(f"mtp+{tmp_path / 'out'}", states=states[:, None])
    assert (found - expected).norm() < 0.02 * expected.norm()  # it is stored in bf16


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_head_of_a_gguf_file_is_that_of_its_safetensors_and_drafts_in_both_places(servers, tmp_path, family):
    model = write_with_head(tmp_path, family)
    states, file = STATES[:, :1, :64].contiguous(), write_gguf(model, tmp_path / "model.gguf")
    torch.testing.assert_close(outputs_of(f"mtp+{file}", states=states), outputs_of(f"mtp+{model}", states=states))
    file = str(write_gguf(model, tmp_path / "q8_0.gguf", "Q8_0"))
    for where in ({"plan": {"mode": "embedded"}}, {"drafter": servers.drafter(f"mtp+{file}")}):
        client = servers.verifier(file, **where).client
        answer = client.generate(TOKENS, max_tokens=30, **HOT)
        assert answer.token_ids == client.generate(TOKENS, max_tokens=30, max_draft_tokens=0, **HOT).token_ids
        assert answer.speculation.accepted
