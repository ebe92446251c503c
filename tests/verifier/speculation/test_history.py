"""Drafts from the answers of earlier requests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire_verifier.speculation.history import AnswerHistory, HistoryLookup

OPTIONS = {"max_tokens": 60, "ignore_eos": True, "temperature": 100.0, "seed": 1}  # the noise decides the answer


@pytest.mark.parametrize(
    ("flags", "salt", "is_reused"),
    [({}, "a", True), ({}, "b", False), ({"history_budget": "0"}, "a", False), ({"prefix_budget": 0}, "a", False)],
)
def test_an_answer_is_drafted_from_an_earlier_one_only_within_its_salt(servers, plain, tiny, flags, salt, is_reused):
    verifier = servers.verifier(tiny, max_draft_tokens=8, **flags)
    verifier.client.generate([10, 11, 12], cache_salt="a", **OPTIONS)
    answer = verifier.client.generate([20, 21, 22], cache_salt=salt, **OPTIONS)
    assert answer.token_ids == plain.client.generate([20, 21, 22], **OPTIONS).token_ids
    drafted, accepted = (verifier.metric(f"source_{n}_tokens_total", source="history") for n in ("draft", "accepted"))
    assert accepted > 30 if is_reused else drafted == 0


def test_the_most_common_continuation_wins_and_agreement_makes_it_likelier():
    history = AnswerHistory(1 << 16)
    for answer in ([1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 5, 6], [7, 8, 9]):
        history.add(0, answer, 0)
    assert HistoryLookup(history, 0, [0, 1, 2]).draft(8)[0] == [3, 4]
    before = HistoryLookup(history, 0, [7, 8]).draft(1)[1]
    history.add(0, [7, 8, 9], 0)
    assert HistoryLookup(history, 0, [7, 8]).draft(1)[1] > before


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=20)


@given(
    steps=st.lists(st.tuples(st.integers(0, 1), TOKENS, TOKENS), max_size=12), max_bytes=st.sampled_from([1, 1 << 16])
)
def test_a_draft_always_continues_an_earlier_answer_of_the_same_owner(steps, max_bytes):
    history, answers = AnswerHistory(max_bytes), {0: [], 1: []}
    for owner, prompt, answer in steps:
        lookup, tokens = HistoryLookup(history, owner, prompt), list(prompt)
        for token in answer:
            draft, probabilities = lookup.draft(5)
            assert len(draft) == len(probabilities) and all(0 < each < 1 for each in probabilities)
            assert not draft or any(bytes([*tokens[-2:], *draft]) in each for each in answers[owner])
            tokens.append(token)
            lookup.advance([token])
        history.add(owner, tokens, len(prompt))
        answers[owner].append(bytes(tokens))
