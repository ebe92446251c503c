"""Models that transformers runs, as targets and as drafters."""

import random

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import DraftwireError
from draftwire.runtime.models.model import RowInput
from draftwire.runtime.weights.formats import FORMATS
from support.families import greedy_reference, write_family
from support.models import VOCAB, decoder_of, reference_logits, write_model
from support.scripted import ScriptedDrafter, oracle

PROMPT = random.Random(0).choices(range(3, VOCAB), k=13)
FAMILIES = ["olmo", "lfm2", "deepseek_v4"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_gives_transformers_answer_under_rejections_at_every_offset(servers, tmp_path, family):
    model = write_family(tmp_path / "m", family, tie_word_embeddings=False)
    expected, drafter = greedy_reference(model, PROMPT, 20), servers.add(ScriptedDrafter())
    assert len(set(expected)) > 5
    client = servers.verifier(model, drafter, max_draft_tokens=3).client
    assert client.generate(PROMPT, max_tokens=20, ignore_eos=True, max_draft_tokens=0).token_ids == expected
    for wrong_at in (0, 1, 2, None):
        drafter.script = oracle(PROMPT + expected, wrong_at=wrong_at)
        answer = client.generate(PROMPT, max_tokens=20, ignore_eos=True)
        assert answer.token_ids == expected
        assert answer.speculation.drafted and bool(answer.speculation.accepted) == (wrong_at != 0)
    info = client.info()
    assert (info.exact, info.backend, "Communication" in info.mechanisms) == (False, "transformers-cpu", False)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_drafts_for_another(servers, plain, tiny, tmp_path, family):
    """At this temperature the shared noise decides most picks, so unrelated models both agree and differ."""
    options = {"max_tokens": 20, "ignore_eos": True, "temperature": 4.0, "seed": 1}
    verifier = servers.verifier(tiny, servers.drafter(write_family(tmp_path / "m", family)), max_draft_tokens=3)
    answer = verifier.client.generate(PROMPT, **options)
    assert answer.token_ids == plain.client.generate(PROMPT, **options).token_ids
    assert 0 < answer.speculation.accepted < answer.speculation.drafted


@pytest.fixture(scope="module", params=["lfm2", "olmo"])
def known(request, tmp_path_factory):
    model = write_family(tmp_path_factory.mktemp("family"), request.param)
    tokens = random.Random(1).choices(range(VOCAB), k=300)
    return decoder_of(model), tokens, reference_logits(model, tokens)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 5), st.integers(0, 45), st.booleans()), max_size=8))
def test_any_history_of_rollbacks_and_forks_gives_the_straight_logits(known, steps):
    model, tokens, expected = known
    cache = model.new_cache()
    for count, junk, back, forked in steps:
        start = cache.length
        logits = model.extend([RowInput(cache, tokens[start : start + count] + [9] * junk, count + junk)])
        torch.testing.assert_close(logits[:count], expected[start : start + count], atol=2e-3, rtol=0)
        kept = max(0, start + count - back)
        original, cache = cache, cache.fork(kept) if forked else cache
        original.truncate(0 if forked else kept)
        assert cache.nbytes <= model.footprint.row_bytes + model.footprint.token_bytes * (start + count + junk)


@pytest.mark.parametrize(("family", "after_a_rewrite"), [("olmo", 9), ("lfm2", 0)])
def test_attention_state_is_cropped_and_recurrent_state_needs_an_exact_prefix(
    servers, tmp_path, family, after_a_rewrite
):
    model = write_family(tmp_path / "m", family)
    client = servers.verifier(model).client
    client.generate(PROMPT, max_tokens=1)
    for prompt, cached in ((PROMPT + [5, 6], len(PROMPT)), (PROMPT[:9] + [5, 6], after_a_rewrite)):  # noqa: RUF005
        answer = client.generate(prompt, max_tokens=6, ignore_eos=True)
        assert (answer.usage.cached_tokens, answer.token_ids) == (cached, greedy_reference(model, prompt, 6))


def test_a_model_that_fails_the_self_check_is_refused_by_name_and_never_served_wrong(
    servers, tmp_path, drafter, monkeypatch
):
    model = write_family(tmp_path / "m", "olmo")
    expected, longer = greedy_reference(model, PROMPT, 6), greedy_reference(model, PROMPT * 2, 6)
    forward, shortest_broken = transformers.OlmoModel.forward, 2

    def lose_the_place(self, input_ids, position_ids, **more):
        broken = input_ids.shape[1] >= shortest_broken
        return forward(self, input_ids, position_ids=position_ids - broken * position_ids[0, 0], **more)

    monkeypatch.setattr(transformers.OlmoModel, "forward", lose_the_place)
    for start in (lambda: servers.verifier(model, drafter), lambda: servers.drafter(model)):
        with pytest.raises(DraftwireError, match=f"'{model}' cannot speculate"):
            start()
    client = servers.verifier(model).client
    assert client.generate(PROMPT, max_tokens=6, ignore_eos=True).token_ids == expected
    warm = client.generate(PROMPT * 2, max_tokens=6, ignore_eos=True)
    assert warm.usage.cached_tokens and warm.token_ids == longer

    shortest_broken = 1
    with pytest.raises(DraftwireError, match=f"'{model}' cannot be served"):
        decoder_of(model)


def test_a_rope_that_depends_on_the_length_ends_the_context_at_its_switch(tmp_path):
    factors = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6}
    longrope = {"rope_parameters": {"rope_type": "longrope", **factors}, "original_max_position_embeddings": 48}
    assert decoder_of(write_family(tmp_path / "long", "olmo", **longrope)).max_context == 48
    dynamic = decoder_of(write_model(tmp_path / "dynamic", rope_parameters={"rope_type": "dynamic", "factor": 4.0}))
    assert (dynamic.backend, dynamic.max_context) == ("transformers-cpu", 512)


def test_start_up_says_why_transformers_runs_a_model_and_which_settings_it_drops(tmp_path, caplog):
    model = decoder_of(write_model(tmp_path, hidden_act="relu"), kv_dtype="bfloat16", quantization=FORMATS["Q8_0"])
    (line,) = [record.getMessage() for record in caplog.records if record.name.startswith("draftwire")]
    assert model.backend == "transformers-cpu"
    assert all(word in line for word in ("activation 'relu'", "KV dtype bfloat16", "quantization q8_0"))


@pytest.mark.models("openai-community/gpt2", "distilbert/distilgpt2")
@pytest.mark.slow
def test_gpt2_is_drafted_by_distilgpt2(servers):
    target = "openai-community/gpt2"
    prompt = transformers.AutoTokenizer.from_pretrained(target).encode("The best way to learn a language is")
    answer = servers.verifier(target, servers.drafter("distilbert/distilgpt2")).client.generate(prompt, max_tokens=24)
    assert answer.token_ids == greedy_reference(target, prompt, 24)
    assert 0 < answer.speculation.accepted < answer.speculation.drafted
