"""The drafter service: its stream, its groups and its providers."""

import json
import random
from dataclasses import replace

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftwire import Code, DrafterClient, DraftwireError, Sampling
from draftwire.channels import Endpoint
from draftwire.draft import Advance, Close, Failure, Open, Path, Ready
from draftwire.lookup import look_up
from draftwire.provider import HistoryProvider
from draftwire.sources.files import ModelFiles
from draftwire.v1 import common_pb2
from draftwire.v1 import drafter_pb2 as pb
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire_cli.conformance import run_checks
from draftwire_drafter.providers.spec import ProviderSpec
from support.models import VOCAB
from support.scripted import ScriptedDrafter, path
from support.servers import ROOT, engine_paused, one_line_error, run_draftwire, send_to_paused_engine

PROMPT = [10, 20, 30, 40, 50]


@pytest.fixture(scope="module")
def target(tiny):
    return ModelFiles.open(tiny).as_target()


@pytest.fixture(scope="module")
def itself(shared, tiny):
    """The target as its own drafter, unquantised, so that every guess must be right."""
    return shared.drafter(tiny, quantization="none")


def open_stream(servers, drafter, target):
    return servers.enter_context(servers.enter_context(DrafterClient(drafter.address)).draft(target))


@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_the_target_as_its_own_drafter_is_right_after_any_rejections_pauses_and_errors(plain, itself, target, seed):
    rng = random.Random(seed)
    sampling = {"temperature": rng.choice([0, 1.0]), "seed": seed}
    rows = {}
    with DrafterClient(itself.address) as client, client.draft(target) as stream:
        for _ in range(25):
            row, tokens = rng.randrange(3), rng.choices(range(VOCAB), k=rng.choice([1, 2, 70]))
            known, guess = rows.get(row, ([], []))
            kind = rng.choices(["open", "advance", "pause", "misplaced", "stray id", "close"], [3, 8, 2, 1, 1, 1])[0]
            new = guess[: rng.randint(0, 5)] + tokens[: rng.choice([0, 1, 70])]
            stream.send(
                {
                    "open": Open(row, tokens, Sampling(**sampling)),
                    "advance": Advance(row, len(known), new, 4, lookahead=rng.random() < 0.3),
                    "pause": Advance(row, len(known), new),
                    "misplaced": Advance(row, len(known) + 1, new, 4),
                    "stray id": Advance(row, len(known), [VOCAB], 4),
                    "close": Close(row),
                }[kind]
            )
            if kind == "open":
                expected = Code.ALREADY_EXISTS if known else Ready
            elif not known:
                expected = Code.NOT_FOUND
            else:
                expected = {
                    "advance": Path,
                    "misplaced": Code.FAILED_PRECONDITION,
                    "stray id": Code.INVALID_ARGUMENT,
                }.get(kind)
                rows[row] = (known + new, []) if kind in ("advance", "pause") else ([], [])
            if expected is None:
                continue
            while getattr(reply := stream.receive(30), "ahead", False):
                pass
            assert (reply.row, reply.error.code if isinstance(reply, Failure) else type(reply)) == (row, expected)
            if expected is Ready:
                rows[row] = (tokens, [])
            elif expected is Path:
                truth = plain.client.generate(known + new, max_tokens=4, ignore_eos=True, **sampling).token_ids
                assert (reply.position, list(reply.token_ids)) == (len(known + new), truth)
                rows[row] = (known + new, truth)
    itself.wait_for_no_rows()


@given(
    dtype=st.integers(0, 4),
    shape=st.lists(st.sampled_from([0, 1, 2, 2**31]), max_size=4),
    data=st.binary(max_size=9),
    offset=st.sampled_from([0, 0, 4, 2**63]),
)
def test_a_malformed_tensor_fails_only_its_own_row(itself, target, dtype, shape, data, offset):
    tensor = common_pb2.Tensor(dtype=dtype, shape=shape, data=data, offset=offset)
    commands = [
        pb.DraftCommand(row=1, open=pb.OpenDraftRow(token_ids=PROMPT)),
        pb.DraftCommand(row=2, open=pb.OpenDraftRow(token_ids=PROMPT)),
        pb.DraftCommand(row=2, taps=pb.TapStates(states=tensor)),
        pb.DraftCommand(row=1, advance=pb.AdvanceDraftRow(position=5, depth=3)),
    ]
    request = pb.DraftRequest(target=common_pb2.Target(**vars(target)), commands=commands)
    with grpc.insecure_channel(itself.address) as channel:
        replies = [
            reply for each in DrafterServiceStub(channel).Draft(iter([request]), timeout=30) for reply in each.replies
        ]
    size = len(shape) == 3 and shape[0] * shape[1] * shape[2] * {1: 4, 2: 2, 3: 2}.get(dtype, 0)
    well_formed = not offset and 0 < len(data) == size
    assert (replies[0].row, replies[0].error.code) == (
        2,
        Code.FAILED_PRECONDITION if well_formed else Code.INVALID_ARGUMENT,
    )
    assert len(replies[-1].draft.token_ids) == 3


def test_rows_of_two_verifiers_share_a_pass(servers, tiny, target):
    drafter = servers.drafter(tiny)
    streams = [open_stream(servers, drafter, target) for _ in range(2)]
    for stream in streams:
        stream.send(Open(1, PROMPT), Open(2, PROMPT[::-1]))
        assert [type(stream.receive(30)) for _ in range(2)] == [Ready, Ready]
    engine = drafter.service.engine
    with engine_paused(engine):
        for stream in streams:
            send_to_paused_engine(engine, stream, Advance(1, 5, (), 3), Advance(2, 5, (), 3))
    first, second = ([stream.receive(30).token_ids for _ in range(2)] for stream in streams)
    assert first == second and first[0] != first[1]
    assert (drafter.metric("drafter_group_rows_count"), drafter.metric("drafter_group_rows_sum")) == (1, 4)


def test_a_long_prompt_is_prefilled_in_chunks_between_drafts(servers, tiny, target):
    stream = open_stream(servers, servers.drafter(tiny), target)
    stream.send(Open(1, PROMPT))
    stream.receive(30)
    stream.send(Open(2, [7] * 500), Advance(1, 5, (), 2))
    assert [(reply.row, type(reply)) for reply in (stream.receive(30), stream.receive(30))] == [(1, Path), (2, Ready)]


def test_a_row_larger_than_one_grpc_message_is_split(servers, target):
    stream = open_stream(servers, servers.drafter("ngram"), replace(target, vocab_size=2**31))
    tokens = [2**30 + i % 1000 for i in range(1_000_000)]
    stream.send(Open(1, tokens), Advance(1, len(tokens), (), 2))
    assert isinstance(stream.receive(60), Ready)
    assert stream.receive(60).token_ids == (2**30, 2**30 + 1)


def test_the_kv_budget_refuses_a_row_until_there_is_room(servers, tiny, target, tiny_decoder):
    stream = open_stream(servers, servers.drafter(tiny, kv_budget=2 * tiny_decoder.footprint.page_bytes), target)
    stream.send(Open(1, [7] * 40), Open(2, [7] * 40), Close(1), Open(2, [7] * 40))
    assert stream.receive(30).error.code is Code.RESOURCE_EXHAUSTED
    assert isinstance(stream.receive(30), Ready)


def test_drafts_start_with_forced_tokens_and_stop_at_low_confidence(servers, itself, plain, target):
    stream = open_stream(servers, itself, target)
    stream.send(Open(1, PROMPT), Advance(1, 5, (), 5, forced_token_ids=[7, 8]))
    stream.receive(30)
    assert list(stream.receive(30).token_ids) == [7, 8, *plain.client.generate([*PROMPT, 7, 8], max_tokens=3).token_ids]
    stream.send(Advance(1, 5, [9], 8, min_confidence=0.99))
    assert len(stream.receive(30).token_ids) == 1


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 9, 1, 2], [3, 4, 9]),
        ([1, 2, 3, 7, 5, 2, 3, 8, 1, 2, 3], [7, 5, 2]),  # the longest match, not the latest
        ([1, 2, 7, 1, 2, 8, 1, 2], [7, 1, 2]),  # the earliest of equals, which has the most after it
        ([4, 5, 4, 5], [4, 5, 4]),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_prompt_lookup(tokens, expected):
    assert look_up(tokens, 3, min_match=2) == expected


def test_the_combined_provider_looks_up_long_matches_and_asks_the_model_otherwise(servers, tiny, plain, target):
    stream = open_stream(servers, servers.drafter(f"ngram+{tiny}", quantization="none"), target)
    stream.send(Open(1, [*PROMPT, 60, 61, *PROMPT]), Advance(1, 12, (), 2))
    stream.receive(30)
    assert stream.receive(30).token_ids == (60, 61)
    stream.send(Advance(1, 12, [60, 99], 2))
    assert (
        list(stream.receive(30).token_ids)
        == plain.client.generate([*PROMPT, 60, 61, *PROMPT, 60, 99], max_tokens=2).token_ids
    )


def test_providers_are_found_by_import_path_and_entry_point(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "examples")
    (metadata := tmp_path / "guesser-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: guesser\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[draftwire.providers]\nbigram = bigram_provider:BigramProvider\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("bigram_provider:BigramProvider", "bigram"):
        assert ProviderSpec.find(name).build().propose([1, 2, 1, 2, 1, 3, 1], 3) == [2, 1, 2]
    for name, message in (("nowhere:Thing", "cannot import"), ("json:JSONDecoder", "not a subclass")):
        with pytest.raises(DraftwireError, match=message):
            ProviderSpec.find(name)


class Wayward(HistoryProvider):
    supports_external_tokens = False

    def __init__(self):
        self.commits = []

    def open(self, *arguments):
        group = super().open(*arguments)
        commit = group.commit
        group.commit = lambda row, tokens: (self.commits.append(list(tokens)), commit(row, tokens))
        return group

    def propose(self, tokens, depth):
        return [len(tokens), 100 // (tokens[-1] - 13), -1, 5]


def test_a_row_is_reopened_for_tokens_that_its_provider_cannot_follow(servers, target):
    stream = open_stream(servers, servers.drafter(provider := Wayward()), target)
    stream.send(Open(1, PROMPT), Advance(1, 5, (), 4))
    stream.receive(30)
    assert stream.receive(30).token_ids == (5, 2)  # cut before the id that is out of range
    for position, tokens in ((5, [5, 63]), (7, [1, 2, 63]), (10, [63])):
        stream.send(Advance(1, position, tokens, 1))
        assert stream.receive(30).token_ids == (position + len(tokens),)
    assert provider.commits == [[5, 63], [63]]


def test_a_provider_that_raises_fails_rows_and_not_the_service(servers, target):
    stream = open_stream(servers, servers.drafter(Wayward()), target)
    for prompt, kind in (([13], Failure), ([14], Path)):
        stream.send(Open(1, prompt), Advance(1, 1, (), 1))
        assert [type(stream.receive(30)) for _ in range(2)] == [Ready, kind]


def test_a_ranked_vocabulary_limits_drafts_and_not_answers(servers, tiny, target, tmp_path):
    (corpus := tmp_path / "corpus.txt").write_text("zzzz zzzz qq\r\n", encoding="utf-16")
    ranked = json.loads(run_draftwire("rank-vocabulary", corpus, "--model", tiny, "--size", 200).stdout)
    assert (len(set(ranked)), ranked[:3]) == (200, [2, 92, 83])  # the end, z, q
    (file := tmp_path / "ids.json").write_text(json.dumps(ranked))
    drafter = servers.drafter(tiny, draft_vocabulary=file, quantization="none")
    verifier = servers.verifier(tiny, drafter, max_draft_tokens=1, kv_dtype="float16")  # as the drafter has it
    assert verifier.client.info().drafters[0].draft_vocabulary_size == 200
    options = {"max_tokens": 60, "ignore_eos": True, "temperature": 1, "seed": 5}
    pieces = list(verifier.client.stream(PROMPT, **options))
    assert [token for piece in pieces for token in piece.token_ids] == verifier.client.generate(
        PROMPT, max_draft_tokens=0, **options
    ).token_ids
    assert {(piece.token_ids[0] in ranked, piece.accepted_tokens) for piece in pieces[1:-1]} == {(True, 1), (False, 0)}
    for content, message in (("[1, 999]", "id 999"), ('["a"]', "list of token ids"), ("[1,\n]", "ids.json:2")):
        file.write_text(content)
        with pytest.raises(DraftwireError, match=message):
            servers.drafter(tiny, draft_vocabulary=file)


def test_our_drafters_conform(servers, drafter):
    for each in (drafter, servers.drafter("ngram")):
        result = run_draftwire("conform", each.address)
        assert result.returncode == 0, result.stdout
        assert result.stdout.count("ok ") == 18


def test_conform_lists_the_rules_that_a_faulty_drafter_breaks(servers):
    sloppy = servers.add(ScriptedDrafter(lambda tokens, depth: [5] * depth))
    failures = {rule for rule, failure in run_checks(Endpoint(sloppy.address), None, 0.2) if failure}
    assert "an unknown row is NOT_FOUND" in failures and "drafts follow accepted and rejected commits" not in failures
    sloppy.tamper = lambda reply: [path(reply.row, 0, [5])]
    result = run_draftwire("conform", sloppy.address, "--timeout", 0.2)
    assert "FAIL  drafts follow accepted and rejected commits: the draft starts at 0" in result.stdout
    assert "fails" in one_line_error(result)
