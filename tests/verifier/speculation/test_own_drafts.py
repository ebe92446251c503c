"""Drafts that the verifier makes itself: from a prediction, from the prompt and from a grammar."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire.inputs.tokens import common_prefix
from draftwire.lookup import PromptLookup
from draftwire_verifier.speculation.planner import DraftToken, merge_drafts, merge_with_drafter
from support.models import decoder_of
from support.paced import Paced
from support.scripted import ScriptedDrafter, oracle

PROMPT = [10, 20, 30, 40, 50]
# Printable tokens that seldom repeat, so that the answer's text encodes to much the same tokens.
TEXT = {"max_tokens": 150, "regex": "[0-9#%&*+/<=>@^|~]{150}", "temperature": 50.0, "seed": 1}


def rounds(lookup, answer, known=None):
    """How many rounds the answer takes if every draft is verified whole."""
    done = count = 0
    while done < len(answer):
        step = answer[done : done + common_prefix(lookup.draft(32)[0], answer[done:]) + 1]
        if known is not None:
            known += step
        lookup.advance(step)
        done, count = done + len(step), count + 1
    return count


@given(seed=st.integers(0, 2**32), edits=st.integers(0, 5), in_prompt=st.booleans())
def test_lookup_finds_its_position_again_after_every_edit(seed, edits, in_prompt):
    rng = random.Random(seed)
    source = rng.choices(range(300), k=600)
    answer, inserted = list(source), 0
    for at in range(100 * edits, 0, -100):
        new = rng.choices(range(1000, 2000), k=rng.choice([0, 1, 3, 20]))
        answer[at : at + rng.choice([0, 1, 3, 40])] = new
        inserted += len(new)
    lookup = PromptLookup(source, len(source)) if in_prompt else PromptLookup(source)
    assert rounds(lookup, answer, source if in_prompt else None) <= 600 / 33 + 4 + inserted + 4 * edits
    assert (
        in_prompt
        or len(answer) - inserted - 3 * edits <= len(lookup.matched_positions) <= len(answer) - inserted + edits
    )


@given(st.lists(st.integers(0, 3), max_size=30), st.lists(st.integers(0, 3), max_size=60), st.booleans())
def test_lookup_drafts_only_source_tokens_with_valid_probabilities(source, answer, growing):
    lookup = PromptLookup(source, len(source) if growing else None)
    for token in answer:
        source += [token] * growing
        lookup.advance([token])
        tokens, chances = lookup.draft(8)
        assert len(tokens) == len(chances) <= 8 and set(tokens) <= set(source)
        assert all(0 < chance < 1 for chance in chances) and len(lookup.matched_positions) <= len(source)


def draft(source, token, *chances):
    return [DraftToken(token, chance, source) for chance in chances]


def test_a_confident_drafter_overrides_a_long_lookup_draft():
    copy = draft("prompt", 1, 0.7, *[0.95] * 31)
    assert merge_drafts(draft("drafter", 2, 0.97, 0.9, 0.9), copy)[0].source == "drafter"
    first = merge_drafts(draft("drafter", 2, 0.5, 0.9, 0.9), copy)[0]
    assert (first.source, first.probability) == ("prompt", pytest.approx(0.35 / 0.65))
    assert [guess.probability for guess in merge_drafts(draft("drafter", 1, 0.9), copy)] == [0.9, *[0.95] * 31]


@pytest.mark.parametrize(
    ("source", "chance", "winner"),
    [("prompt", 0.7, "drafter"), ("prompt", 0.97, "prompt"), ("prediction", 0.7, "prediction")],
)
def test_only_a_long_match_in_the_prompt_overrules_a_drafter_that_has_read_it(source, chance, winner):
    drafted, copy = draft("drafter", 2, 0.5, 0.9, 0.9), draft(source, 1, chance, *[0.95] * 31)
    assert merge_with_drafter(drafted, copy)[0].source == winner


def test_an_unlikely_draft_is_kept_where_there_is_no_other():
    unlikely = draft("drafter", 1, 0.05)
    assert merge_drafts([], unlikely) == merge_drafts(unlikely, []) == unlikely


@pytest.fixture(scope="module")
def alone(shared, tiny):
    """No drafter and no stated cap, on a target whose passes cost as a real one's do."""
    return shared.verifier(tiny, max_draft_tokens=None, fixed_depth=False, decoder=decoder_of(tiny, Paced(0.01)))


def test_a_prediction_is_drafted_deep_with_no_drafter_and_counted(plain, alone):
    reference = plain.client.generate(PROMPT, **TEXT)
    text = reference.text
    for prediction, missing, extra in ((text, 0, 0), (text[:40] + text[50:100] + "_" * 7 + text[100:], 10, 7)):
        answer = alone.client.generate(PROMPT, prediction=prediction, **TEXT)
        assert answer.token_ids == reference.token_ids
        assert answer.speculation.accepted > 100 and answer.speculation.accepted_length > 7
        assert answer.usage.accepted_prediction_tokens == pytest.approx(150 - missing, abs=2)
        assert answer.usage.rejected_prediction_tokens == pytest.approx(extra, abs=2)
    assert alone.metric("source_accepted_tokens_total", source="prediction") > 200


def test_the_prompt_is_looked_up_with_no_drafter(plain, alone):
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 1e6, "seed": 3}
    text = plain.client.generate([5] * 90, **options).token_ids  # at this temperature it depends on the position alone
    assert alone.client.generate([5] * 10 + text, **options).token_ids == text
    assert alone.metric("source_accepted_tokens_total", source="prompt") > 50


def test_a_useless_prediction_is_hardly_drafted(plain, alone):
    wrong = plain.client.generate(PROMPT, **TEXT | {"seed": 2}).text
    answer = alone.client.generate(PROMPT, prediction=wrong, **TEXT)
    assert answer.token_ids == plain.client.generate(PROMPT, **TEXT).token_ids
    assert answer.speculation.rounds < 30 and answer.usage.rejected_prediction_tokens > 120


def test_forced_tokens_are_drafted_with_no_drafter(plain, alone):
    options = {"regex": "[0-9]<<<<####====>>>>[0-9]<<<<####====>>>>[0-9]", "logprobs": 2, "cache_salt": "no history"}
    answer, reference = (each.client.generate(PROMPT, **options) for each in (alone, plain))
    assert (answer.token_ids, answer.logprobs) == (reference.token_ids, reference.logprobs)
    assert answer.speculation.accepted >= 28 and answer.speculation.rounds == 2 and not reference.speculation.drafted


def test_a_grammar_cuts_a_drafters_guess_and_adds_what_it_forces(servers, plain, tiny):
    options = {"regex": "[0-9]{3}<<<<####====>>>>[0-9]"}
    reference = plain.client.generate(PROMPT, **options).token_ids
    drafter = servers.add(ScriptedDrafter(oracle(PROMPT + reference, wrong_at=2)))
    verifier = servers.verifier(
        tiny, drafter, max_draft_tokens=None, fixed_depth=False, decoder=decoder_of(tiny, Paced(0.01))
    )
    first, second, *_ = pieces = list(verifier.client.stream(PROMPT, **options))
    assert [token for piece in pieces for token in piece.token_ids] == reference
    assert (len(first.token_ids), second.accepted_tokens) == (1, 2 + 16)


@pytest.mark.parametrize(
    ("server", "request_cap", "deepest"),
    [
        ({"max_draft_tokens": None, "fixed_depth": False}, None, 32),
        ({"max_draft_tokens": None, "fixed_depth": False}, 3, 3),
        ({"max_draft_tokens": None, "fixed_depth": False}, 0, 0),
        ({"max_draft_tokens": 5, "fixed_depth": False}, None, 5),
        ({"max_draft_tokens": None, "fixed_depth": True}, None, 6),
        ({"max_draft_tokens": None, "plan": {"mode": "disabled"}}, None, 0),
    ],
)
def test_lookup_drafts_up_to_32_tokens_unless_a_cap_is_stated(servers, plain, tiny, server, request_cap, deepest):
    """The answer repeats the end of its prompt, since a pick at this temperature hangs on the position alone."""
    options = {"max_tokens": 80, "ignore_eos": True, "temperature": 1e6, "seed": 3}
    text = plain.client.generate([5] * 90, **options).token_ids
    prompt = [5] * 10 + text
    drafter = None if "plan" in server else servers.add(ScriptedDrafter(lambda tokens, depth: [0] * depth))
    verifier = servers.verifier(tiny, drafter, decoder=decoder_of(tiny, Paced(0.005)), **server)
    cost = verifier.service.engine.drafting.cost
    cost.weight_read_seconds, cost.per_position, cost.observe = 0.1, 0.001, lambda *_: None
    pieces = list(verifier.client.stream(prompt, max_draft_tokens=request_cap, **options))
    assert [token for piece in pieces for token in piece.token_ids] == text
    if server.get("fixed_depth"):  # the drafter alone drafts, so that counts replay
        assert {each.depth for each in drafter.asks[:-6]} == {deepest} and pieces[-1].speculation.accepted == 0
    else:
        assert max(piece.accepted_tokens for piece in pieces) == deepest
        assert not deepest or len(drafter.asks) < 8
