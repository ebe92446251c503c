"""The promise: whatever a drafter says, the answer is the one that plain decoding gives."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftwire import Code, DrafterClient, DraftwireError
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.models.model import RowInput
from draftwire.v1 import common_pb2
from draftwire.v1 import drafter_pb2 as pb
from support.models import EOS, SMOL_135M, SMOL_360M, VOCAB, decoder_of, edited_copy, write_model, write_tokenizer
from support.scripted import ScriptedDrafter, oracle, path
from support.statistics import passes_chi_square

PROMPT = [10, 20, 30, 40, 50]
LONG = {"max_tokens": 40, "ignore_eos": True}
SAMPLINGS = [
    {},
    {"temperature": 0.8, "seed": 0},
    {"temperature": 1.2, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "seed": 7},
]


def same(answer, reference):
    fields = ("token_ids", "text", "finish_reason", "logprobs")
    return [getattr(answer, name) for name in fields] == [getattr(reference, name) for name in fields]


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("depth", range(1, 9))
def test_ids_equal_plain_at_every_depth(plain, pair, depth, sampling):
    answer = pair.client.generate("Tell me a story.", max_draft_tokens=depth, **LONG, **sampling)
    assert same(answer, plain.client.generate("Tell me a story.", **LONG, **sampling))
    counts = answer.speculation
    assert 0 < counts.accepted < counts.drafted <= depth * counts.rounds
    assert counts.drafted > (depth - 1) * counts.rounds / 2


@pytest.mark.models(SMOL_135M, SMOL_360M)
def test_real_models_agree_with_plain_and_accept_drafts(servers):
    client = servers.verifier(SMOL_360M, servers.drafter(SMOL_135M)).client
    for sampling in SAMPLINGS[:2]:
        answer = client.generate("What is the capital of France?", max_tokens=24, **sampling)
        assert same(
            answer, client.generate("What is the capital of France?", max_tokens=24, max_draft_tokens=0, **sampling)
        )
        assert "Paris" in answer.text
        assert answer.speculation.accepted > 0


def test_a_wrong_guess_at_any_offset_is_replaced(plain, scripted):
    drafter, verifier = scripted
    reference = plain.client.generate(PROMPT, **LONG)
    for offset in range(5):
        drafter.script = oracle(PROMPT + reference.token_ids, wrong_at=offset)
        pieces = list(verifier.client.stream(PROMPT, **LONG))
        assert [token for piece in pieces for token in piece.token_ids] == reference.token_ids
        assert {(piece.accepted_tokens, len(piece.token_ids)) for piece in pieces[1:-1]} == {(offset, offset + 1)}
        assert pieces[-1].speculation.drafted > 0


def test_counters_are_exact_and_sum_the_requests(plain, scripted):
    drafter, verifier = scripted
    options = {"max_tokens": 50, "ignore_eos": True, "presence_penalty": 2, "repetition_penalty": 50}  # no repeats
    reference = plain.client.generate(PROMPT, **options).token_ids
    drafter.script = oracle(PROMPT + reference, wrong_at=2)
    # The 31st token ends the tenth round, and the cap is far enough off to leave every draft whole.
    assert reference[30] not in reference[:30]
    for requests in (1, 2):
        answer = verifier.client.generate(PROMPT, **options, stop_token_ids=[reference[30]])
        assert answer.token_ids == reference[:31]
        assert answer.speculation.summary() == {"rounds": 10, "drafted": 40, "accepted": 20}
        names = ("drafts", "draft_tokens", "accepted_tokens")
        assert [verifier.metric(f"spec_decode_num_{name}_total") / requests for name in names] == [10, 40, 20]
        for kind, expected in (("accepted", [10, 10, 0, 0]), ("draft", [10, 10, 10, 10])):
            name = f"spec_decode_num_{kind}_tokens_per_pos_total"
            assert [verifier.metric(name, position=str(at)) / requests for at in range(4)] == expected
        assert verifier.metric("queue_handoff_seconds_count") == 10 * requests
        assert verifier.metric("plain_rounds_total") == 0
        assert verifier.metric("generation_tokens_total") == 31 * requests
        assert verifier.metric("requests_total", outcome="stop") == requests


def test_max_tokens_is_exact_wherever_it_falls_in_a_block(plain, scripted):
    drafter, verifier = scripted
    reference = plain.client.generate(PROMPT, **LONG).token_ids
    drafter.script = oracle(PROMPT + reference)
    for count in range(1, 11):
        answer = verifier.client.generate(PROMPT, max_tokens=count, ignore_eos=True)
        assert (answer.token_ids, answer.finish_reason) == (reference[:count], "length")
        assert answer.usage.completion_tokens == count
        assert (answer.speculation.accepted > 0) == (count > 2)


def test_every_eos_id_ends_an_accepted_block_at_once(servers, plain, tiny, tmp_path):
    reference = plain.client.generate(PROMPT, **LONG).token_ids
    drafter = servers.add(ScriptedDrafter(oracle(PROMPT + reference)))
    for at in range(1, 6):
        assert reference[at] not in reference[:at]
        folder = shutil.copytree(tiny, tmp_path / str(at))
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, reference[at]]}))
        client = servers.verifier(str(folder), drafter).client
        for cap, reason in ((40, "stop"), (at + 1, "stop"), (at, "length")):
            answer = client.generate(PROMPT, max_tokens=cap)
            assert (answer.token_ids, answer.finish_reason) == (reference[: min(cap, at + 1)], reason)
        assert client.generate(PROMPT, max_tokens=40).speculation.accepted_length == at  # the tokens after the first


@pytest.mark.parametrize("script", [lambda tokens, depth: [EOS] * depth, lambda tokens, depth: [5] * (len(tokens) % 3)])
def test_a_drafted_eos_or_an_empty_draft_has_no_effect(plain, scripted, script):
    drafter, verifier = scripted
    drafter.script = lambda tokens, depth: script(tokens, depth)[:depth]
    answer = verifier.client.generate(PROMPT, max_tokens=20)
    assert same(answer, plain.client.generate(PROMPT, max_tokens=20))
    assert answer.speculation.drafted > 0


RUBBISH = {
    "out_of_range": lambda r: [path(r.row, r.draft.position, [VOCAB, *r.draft.token_ids[1:]])],
    "too_long": lambda r: [path(r.row, r.draft.position, [*r.draft.token_ids, *[5] * 100])],
    "stale": lambda r: [path(r.row, r.draft.position - 1, r.draft.token_ids)],
    "unknown_row": lambda r: [path(r.row + 1000, r.draft.position, r.draft.token_ids), r],
}


@pytest.mark.parametrize("fault", RUBBISH)
def test_invalid_replies_are_counted_and_change_nothing(plain, scripted, fault):
    drafter, verifier = scripted
    reference = plain.client.generate(PROMPT, **LONG)
    drafter.script = oracle(PROMPT + reference.token_ids, wrong_at=2)
    drafter.tamper = lambda reply: RUBBISH[fault](reply) if len(drafter.asks) % 2 else [reply]
    answer = verifier.client.generate(PROMPT, **LONG)
    assert same(answer, reference)
    assert answer.speculation.accepted > 0
    assert verifier.metric("invalid_drafts_total", fault=fault) == (len(drafter.asks) + 1) // 2


def test_invalid_confidences_and_timings_corrupt_no_metric(servers, plain, tiny):
    reference = plain.client.generate(PROMPT, **LONG)
    drafter = servers.add(ScriptedDrafter(oracle(PROMPT + reference.token_ids)))
    timings = pb.DraftTimings(queue_seconds=float("nan"), compute_seconds=float("inf"))
    drafter.tamper = lambda r: [
        path(r.row, r.draft.position, r.draft.token_ids, confidences=[float("nan")] * 4, timings=timings)
    ]
    verifier = servers.verifier(tiny, drafter, fixed_depth=False)
    answer = verifier.client.generate(PROMPT, **LONG)
    assert same(answer, reference)
    assert answer.speculation.accepted > 0
    assert all(0 <= sample.value < float("inf") for sample in verifier.metric_samples())


def test_a_refused_row_decodes_without_drafts_and_retries(plain, scripted):
    drafter, verifier = scripted
    reference = plain.client.generate(PROMPT, max_tokens=60, ignore_eos=True)
    drafter.script = oracle(PROMPT + reference.token_ids)
    drafter.tamper = lambda r: [
        r if len(drafter.asks) > 1 else pb.DraftReply(row=r.row, error=common_pb2.RowError(code=99))
    ]
    answer = verifier.client.generate(PROMPT, max_tokens=60, ignore_eos=True)
    assert same(answer, reference)
    assert answer.speculation.accepted > 0
    assert verifier.metric("plain_rounds_total", reason="drafter_error") == 32


@pytest.mark.slow
def test_sampled_positions_fit_the_targets_probabilities(pair, tiny):
    decoder, options = decoder_of(tiny), {"temperature": 3.0, "top_k": 4, "max_tokens": 4, "ignore_eos": True}

    def spread(tokens):
        top = decoder.extend([RowInput(decoder.new_cache(), tokens, 1)])[0].topk(4)
        return zip(top.indices.tolist(), (top.values / 3).softmax(0).tolist(), strict=True)

    paths = {(): 1.0}
    for _ in range(3):
        paths = {(*head, token): p * q for head, p in paths.items() for token, q in spread([*PROMPT, *head])}
    with ThreadPoolExecutor(32) as pool:
        answers = list(pool.map(lambda seed: pair.client.generate(PROMPT, seed=seed, **options), range(2000)))
    assert passes_chi_square(Counter(tuple(answer.token_ids[:3]) for answer in answers), paths)
    assert sum(answer.speculation.accepted for answer in answers) > 1000


def test_unseeded_answers_differ_and_replay_from_their_stated_seed(plain, pair):
    answers = [pair.client.generate(PROMPT, temperature=1.5, max_tokens=16, ignore_eos=True) for _ in range(20)]
    assert len({tuple(answer.token_ids) for answer in answers}) == 20
    assert sum(answer.speculation.accepted for answer in answers) > 0
    for answer in answers:
        assert same(
            answer, plain.client.generate(PROMPT, temperature=1.5, max_tokens=16, ignore_eos=True, seed=answer.seed)
        )


def test_zeroes_are_values_and_not_unset(pair):
    first, second = (pair.client.generate(PROMPT, temperature=1, seed=0, max_draft_tokens=0, **LONG) for _ in range(2))
    assert (first.seed, first.speculation.drafted) == (0, 0)
    assert same(first, second)


def test_a_prompt_near_the_context_limit_ends_cleanly(plain, pair):
    prompt = [5 + i % 200 for i in range(502)]
    answer = pair.client.generate(prompt, **LONG)
    assert same(answer, plain.client.generate(prompt, **LONG))
    assert (len(answer.token_ids), answer.finish_reason) == (10, "length")
    assert answer.speculation.drafted > 0


def test_only_the_row_beyond_the_drafters_context_loses_its_drafts(servers, plain, tiny, tmp_path):
    drafter = servers.drafter(write_model(tmp_path / "short", max_position_embeddings=60))
    verifier = servers.verifier(tiny, drafter)
    prompts = [PROMPT, PROMPT * 10, PROMPT * 20]
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: verifier.client.generate(prompt, **LONG), prompts))
    assert all(
        same(answer, plain.client.generate(prompt, **LONG)) for answer, prompt in zip(answers, prompts, strict=True)
    )
    assert answers[0].speculation.accepted > answers[1].speculation.accepted > answers[2].speculation.drafted == 0
    assert verifier.metric("plain_rounds_total", reason="drafter_context") > 60
    assert drafter.metric("drafter_row_errors_total") == 0


def test_padded_embeddings_work_both_ways_and_never_come_out(servers, plain, tiny, tmp_path):
    def pad(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], 5 * tensors[name][:69]])  # rows that would win if they counted

    padded = edited_copy(tiny, tmp_path / "padded", pad)
    config = tmp_path / "padded/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": VOCAB + 69}))
    for target, draft in ((padded, tiny), (tiny, padded)):
        answer = servers.verifier(target, servers.drafter(draft)).client.generate(PROMPT, **LONG, **SAMPLINGS[1])
        assert same(answer, plain.client.generate(PROMPT, **LONG, **SAMPLINGS[1]))
        assert answer.speculation.accepted > 20


def test_two_swapped_tokens_are_refused_as_ids_and_drafted_through_text(servers, plain, tiny, tmp_path):
    write_tokenizer(swapped := shutil.copytree(tiny, tmp_path / "swapped"), swap=True)
    drafter = servers.drafter(str(swapped))
    with DrafterClient(drafter.address) as client, pytest.raises(DraftwireError, match="different ids") as refusal:
        client.describe(plain.client.info().target)
    assert refusal.value.code is Code.FAILED_PRECONDITION
    answer = servers.verifier(tiny, drafter).client.generate(PROMPT, **LONG)
    assert same(answer, plain.client.generate(PROMPT, **LONG))
    assert answer.speculation.drafted > 0


def test_nan_fails_its_own_request_alone(servers, plain, tiny, drafter, tmp_path, nan_weights_load):
    reference = plain.client.generate(PROMPT, **LONG)
    poison = next(token for token in range(60, VOCAB) if token not in reference.token_ids)
    model = edited_copy(
        tiny, tmp_path / "m", lambda tensors: tensors["model.embed_tokens.weight"][poison].fill_(torch.nan)
    )
    verifier = servers.verifier(model, drafter)
    with ThreadPoolExecutor() as pool:
        good = pool.submit(verifier.client.generate, PROMPT, **LONG)
        for options in ({}, {"logprobs": 2}, {"temperature": 1, "top_p": 0.5}):
            with pytest.raises(DraftwireError, match="NaN") as failure:
                verifier.client.generate([*PROMPT, poison], **LONG, **options)
            assert failure.value.code is Code.INTERNAL
    assert same(good.result(), reference)
    assert good.result().speculation.accepted > 0
    assert verifier.metric("requests_total", outcome="error") == 3


def test_rejections_inside_a_sliding_window(servers, tmp_path):
    model = write_model(tmp_path / "m", "mistral", sliding_window=4)
    drafter = servers.add(ScriptedDrafter())
    client = servers.verifier(model, drafter).client
    reference = client.generate(PROMPT, max_draft_tokens=0, **LONG)
    for offset in range(4):
        drafter.script = oracle(PROMPT + reference.token_ids, wrong_at=offset)
        answer = client.generate(PROMPT, **LONG)
        assert same(answer, reference)
        assert answer.speculation.drafted > 0


def test_the_torch_ops_speculate_too_and_do_not_claim_exactness(servers, tiny, drafter):
    client = servers.verifier(
        tiny, drafter, decoder=decoder_of(tiny, TorchOps(torch.device("cpu")), kv_dtype="float32")
    ).client
    answer = client.generate(PROMPT, **LONG, **SAMPLINGS[2])
    assert same(answer, client.generate(PROMPT, max_draft_tokens=0, **LONG, **SAMPLINGS[2]))
    assert answer.speculation.accepted > 0
    assert (client.info().exact, client.info().backend) == (False, "torch-cpu")


def test_a_reply_and_the_metrics_agree_on_accepted_length_and_handoff(servers, plain, tiny):
    server = servers.verifier(tiny, servers.drafter(tiny), max_draft_tokens=8)
    reference = plain.client.generate("Stop soon.", max_tokens=9, ignore_eos=True).token_ids
    stop = next(token for at, token in enumerate(reference) if at > 1 and token not in reference[:at])
    answer = server.client.generate("Stop soon.", stop_token_ids=[stop], ignore_eos=True)
    assert answer.finish_reason == "stop" and answer.speculation.accepted > 0
    assert answer.speculation.accepted_length * answer.speculation.rounds == len(answer.token_ids) - 1
    assert server.metric("spec_decode_num_accepted_tokens_total") == answer.speculation.accepted
    forced = server.client.generate("Say it.", choice=["a long and certain answer"])
    looked_up = servers.verifier(tiny, max_draft_tokens=8).client.generate("Say it.", choice=["a certain answer"])
    assert looked_up.speculation.rounds and not looked_up.timings.handoff_rounds
    for part, name in (("handoff_rounds", "count"), ("handoff_seconds", "sum")):
        total = getattr(answer.timings, part) + getattr(forced.timings, part)
        assert server.metric(f"queue_handoff_seconds_{name}") == pytest.approx(total)
