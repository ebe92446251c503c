"""Whole models against the CPU kernels, and whole speculative requests."""

import random

import pytest
import torch

from draftwire.runtime.models.model import RowInput
from support.families import NATIVE, native_family
from support.models import VOCAB, decoder_of, write_model

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.parametrize("name", NATIVE)
def test_every_family_agrees_with_the_cpu_through_a_rollback(ops, tmp_path, name):
    sizes = SMALL | ({"hidden_size": 24} if name == "phi4-mini" else {})  # its rope's factors fit heads of 12
    folder, results = native_family(name, tmp_path, dtype=torch.float32, **sizes), []
    for each in (ops, None):
        model = decoder_of(folder, each, kv_dtype="float32")
        first, second = model.new_cache(), model.new_cache()
        logits = model.extend([RowInput(first, range(10, 20), 3)])
        first.truncate(8)
        results.append(torch.cat([logits, model.extend([RowInput(second, [9], 1), RowInput(first, [5, 6], 2)])]))
    torch.testing.assert_close(results[0].cpu(), results[1], atol=2e-3, rtol=0)


def test_a_replay_runs_no_python_and_follows_rows_to_new_memory(ops, tmp_path, monkeypatch):
    settings = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = native_family("qwen3.5", tmp_path, dtype=torch.float32, **SMALL | settings)
    models, rng = [decoder_of(folder, each, kv_dtype="float32") for each in (ops, None)], random.Random(0)
    rows, kept = [[model.new_cache() for model in models] for _ in range(2)], []
    for step in range(4):
        tokens = [rng.choices(range(VOCAB), k=count) for count in (5 + step, rng.randint(4, 6))]  # padded to 16
        ours, expected = (
            model.extend([RowInput(row[i], each, 2) for row, each in zip(rows, tokens, strict=True)])
            for i, model in enumerate(models)
        )
        torch.testing.assert_close(ours.cpu(), expected, atol=2e-3, rtol=0)
        monkeypatch.setattr("draftwire.runtime.backends.cuda.mixers.TritonPass.attend", None)
        models[0].reserve(1 << 20 + step)
        kept += rows  # so that each fork must write to other pages than the recording saw
        rows = [[cache.fork(cache.length - 1) for cache in row] for row in reversed(rows)]
    del rows, kept
    pool = models[0].layout.groups[0].layout.pool
    assert len(pool.free) == pool.size


def test_a_speculative_request_gives_the_cpus_plain_answer(new_ops, servers, tmp_path, monkeypatch):
    model = write_model(tmp_path / "model", dtype=torch.float32, num_hidden_layers=1, **SMALL)
    options = {"max_tokens": 8, "ignore_eos": True, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "seed": 3}
    expected = servers.verifier(model, kv_dtype="float32").client.generate([5, 6, 7], **options)
    plan = {"mode": "external", "model": model, "placement": {"mode": "target"}}
    target = decoder_of(model, new_ops(), kv_dtype="float32")
    answer = servers.verifier(model, plan=plan, max_draft_tokens=3, decoder=target).client.generate(
        [5, 6, 7], **options
    )
    assert answer.token_ids == expected.token_ids and answer.speculation.accepted >= 3
