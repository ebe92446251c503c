"""Drafting ahead for several outcomes, and knowing when that is free."""

import pytest

from draftwire import DrafterClient, Sampling
from draftwire.compute import Compute
from draftwire.draft import Advance, Open
from proxy import Proxy
from support.scripted import ScriptedDrafter
from support.servers import ALL_CORES

ELSEWHERE = Compute("another machine", (0,), 1)
PROMPT = [10, 20, 30, 40, 50]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_p": 0.9, "seed": 4}])
def test_branches_hit_more_rounds_and_change_neither_ids_nor_drafts(servers, plain, tiny, drafter, sampling):
    options = {"max_tokens": 150, "ignore_eos": True, **sampling}
    slow = servers.add(Proxy(drafter.address, delay=0.003))
    none, one, many, far = answers = [
        servers.verifier(tiny, link, lookahead=lookahead, compute=compute).client.generate(PROMPT, **options)
        for link, lookahead, compute in (
            (drafter, False, ELSEWHERE),
            (drafter, True, ALL_CORES),
            (drafter, True, ELSEWHERE),
            (slow, True, ELSEWHERE),
        )
    ]
    assert all(answer.token_ids == plain.client.generate(PROMPT, **options).token_ids for answer in answers)
    assert all(answer.speculation.summary() == none.speculation.summary() for answer in answers)
    assert none.speculation.accepted > 0 == none.speculation.lookahead_drafted
    assert (
        0
        < one.speculation.lookahead_reused
        < 0.7 * many.speculation.lookahead_drafted
        < many.speculation.lookahead_reused
    )
    assert far.speculation == many.speculation


def test_each_branch_is_what_the_drafter_would_draft_after_that_outcome(drafter, plain):
    with DrafterClient(drafter.address) as client, client.draft(plain.client.info().target) as stream:
        sampling = Sampling(1.0, seed=2)
        stream.send(Open(0, PROMPT, sampling), Advance(0, 5, (), 3, lookahead=True, branches=9))
        _, answer, *branches = (stream.receive(30) for _ in range(11))
        assert len({branch.token_ids[:-3] for branch in branches}) == 9
        for row, branch in enumerate(branches, start=1):
            outcome = branch.token_ids[:-3]
            assert branch.ahead and outcome[:-1] == answer.token_ids[: len(outcome) - 1]
            stream.send(Open(row, [*PROMPT, *outcome], sampling), Advance(row, 5 + len(outcome), (), 3))
            assert [stream.receive(30) for _ in range(2)][1].token_ids == branch.token_ids[-3:]


@pytest.mark.parametrize(
    ("drafter", "competes"),
    [
        (Compute("m", (0, 1, 2, 3), 4), True),
        (Compute("m", (0, 1, 2, 3), 2), False),  # there are cores enough for both
        (Compute("m", (4, 5), 2), False),
        (Compute("other", (0, 1, 2, 3), 4), False),
        (Compute(), False),
    ],
)
def test_which_drafters_share_compute_with_a_target_on_two_of_four_cores(drafter, competes):
    assert drafter.competes_with(Compute("m", (0, 1, 2, 3), 2)) == competes


def test_lookahead_is_on_by_default_only_for_a_drafter_with_compute_of_its_own(servers, tiny):
    crowding = servers.process("drafter", "--model", "ngram", "--threads", 1024)
    elsewhere = servers.add(ScriptedDrafter(lambda tokens, depth: [5] * depth))
    flags = ["--model", tiny, "--fixed-depth", "--draft-timeout", "inf", "--drafter"]
    verifiers = [servers.process("verifier", *flags, each.address) for each in (elsewhere, crowding.wait())]
    for verifier, free in zip(verifiers, (True, False), strict=True):
        client = verifier.wait().wait_for_drafters().client
        assert (client.generate(PROMPT, max_tokens=30).speculation.lookahead_drafted > 0) == free
        assert client.info().plan.lookahead == free
    assert elsewhere.asks[0].branches > 1
