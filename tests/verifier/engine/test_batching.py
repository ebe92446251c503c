"""Many requests at once: batching, the KV budget, adapters, cancellation and limits."""

import itertools
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import peft
import pytest
import torch
import transformers

from draftwire import Code, DraftwireError
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire.verify import Open, Readback, Step
from draftwire_verifier.limits import Limits
from support.gate import GatedOps
from support.models import VOCAB, decoder_of
from support.scripted import ScriptedDrafter
from support.servers import engine_paused, eventually

PROMPT = [10, 20, 30, 40, 50]
ENDLESS = {"max_tokens": 500, "ignore_eos": True}
ADAPTERS = {
    "everywhere": {"r": 4, "lora_alpha": 4, "target_modules": "all-linear"},
    "patterned": {"r": 8, "target_modules": ["q_proj", "v_proj", "down_proj"], "use_rslora": True, "lora_alpha": 2}
    | {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.mlp.down_proj": 5}},
}


def write_adapter(model, folder, **settings):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    adapted = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = {name: str(tmp_path_factory.mktemp(name)) for name in ADAPTERS}
    return folders, {name: write_adapter(tiny, folders[name], **settings) for name, settings in ADAPTERS.items()}


def mixed_requests(count):
    rng = random.Random(0)
    features = [
        {},
        {"temperature": 0.9, "top_p": 0.8},
        {"temperature": 1.2, "min_p": 0.05, "logprobs": 5},
        {"repetition_penalty": 1.3, "logprobs": 1},
        {"regex": "[a-z ]{30,60}", "temperature": 1.0, "logprobs": 0},
        {"min_tokens": 20, "stop": ["e"]},
        {"adapter": "everywhere", "logprobs": 2},
        {"adapter": "patterned", "temperature": 0.7, "logprobs": 2},
    ]
    return [
        (rng.choices(range(3, VOCAB), k=rng.choice([1, 9, 60, 150])), {"max_tokens": 60, "seed": i} | features[i % 8])
        for i in range(count)
    ]


def wait_for_queued(verifier, count):
    """Wait until a paused engine has been sent this many requests."""
    eventually(lambda: verifier.service.engine.queue._inbox.qsize() >= count)


@pytest.mark.parametrize("pages", [1000, 12])
def test_sixteen_mixed_requests_each_equal_the_same_request_alone(
    servers, tiny, drafter, adapters, tiny_decoder, pages
):
    alone = servers.verifier(tiny, adapters=adapters[0], prefix_budget=0).client
    budget = pages * tiny_decoder.footprint.page_bytes
    decoder, kv_bytes = decoder_of(tiny), []
    settings = {"adapters": adapters[0], "kv_budget": budget, "prefix_budget": budget}
    verifier = servers.verifier(tiny, drafter, decoder=decoder, **settings)
    extend = decoder.extend

    def extend_and_sample(rows):
        logits = extend(rows)
        kv_bytes.append(sum(row.cache.nbytes for row in verifier.service.engine.scheduler.rows))
        return logits

    decoder.extend, requests = extend_and_sample, mixed_requests(16)
    expected = [alone.generate(prompt, **options) for prompt, options in requests]
    for warm in (False, True):
        with ThreadPoolExecutor(16) as pool, engine_paused(verifier.service.engine):
            futures = [pool.submit(verifier.client.generate, prompt, **options) for prompt, options in requests]
            wait_for_queued(verifier, 16)
        answers = [future.result() for future in futures]
        assert [(a.token_ids, a.text, a.logprobs) for a in answers] == [
            (a.token_ids, a.text, a.logprobs) for a in expected
        ]
        assert all(answer.speculation.drafted > 0 for answer in answers)
        assert (
            not warm
            or pages < 100
            or sum(answer.usage.cached_tokens for answer in answers) == sum(len(p) - 1 for p, _ in requests)
        )
    assert len(kv_bytes) == verifier.metric("pass_rows_count") and 0 < max(kv_bytes) <= budget
    assert (verifier.metric("preemptions_total") > 0) == (pages < 100)
    assert verifier.metric("pass_rows_sum") > 2 * verifier.metric("pass_rows_count")
    verifier.wait_for_no_rows()


def test_adapter_logits_agree_with_peft_in_one_mixed_pass(servers, tiny, adapters):
    folders, references = adapters
    verifier = servers.verifier(tiny, adapters=folders, decoder=decoder_of(tiny, kv_dtype="float32"))
    names, tokens = [*folders, ""], list(range(5, 45))
    with verifier.client.verify() as stream:
        stream.send(
            *(Open(row, tokens[:10], adapter=name) for row, name in enumerate(names)), Open(9, adapter="missing")
        )
        assert [stream.receive(30).error for _ in names] == [None] * 3 and stream.receive(
            30
        ).error.code is Code.NOT_FOUND
        stream.send(*(Step(row, tokens[10:], Readback.HOST_LOGITS) for row in range(3)))
        logits = {names[reply.row]: torch.from_numpy(reply.logits) for reply in (stream.receive(30) for _ in names)}
    assert verifier.metric("pass_rows_count") == 1
    for name, reference in references.items():
        expected = reference(torch.tensor([tokens])).logits[0, 10:]
        assert (logits[name] - expected).abs().max() < 1e-3 < 0.1 < (logits[""] - expected).abs().max()


def test_adapters_share_no_prefix_and_draft_only_if_the_drafter_supports_them(servers, tiny, adapters):
    drafter = servers.add(ScriptedDrafter(lambda tokens, depth: [5] * depth, supports_target_adapters=False))
    verifier = servers.verifier(tiny, drafter, adapters=adapters[0])
    base, adapted = (verifier.client.generate(PROMPT * 9, max_tokens=9, adapter=name) for name in ("", "everywhere"))
    assert (adapted.usage.cached_tokens, adapted.speculation.drafted) == (0, 0) and base.speculation.drafted > 0
    assert verifier.metric("plain_rounds_total", reason="adapter") == 7


@pytest.mark.parametrize(
    ("settings", "message"), [({"use_dora": True}, "use_dora"), ({"target_modules": ["q_proj", "lm_head"]}, "lm_head")]
)
def test_an_adapter_that_would_be_applied_wrongly_is_refused(servers, tiny, tmp_path, settings, message):
    write_adapter(tiny, tmp_path, **{"target_modules": ["q_proj"]} | settings)
    with pytest.raises(DraftwireError, match=message):
        servers.verifier(tiny, adapters={"a": str(tmp_path)})


def test_a_long_prompt_does_not_freeze_another_stream(servers, tiny):
    verifier = servers.verifier(tiny)
    cost = verifier.service.engine.drafting.cost
    cost.per_position, cost.observe = 0.025, lambda *_: None  # as if on a large model: ten tokens to a slice
    with ThreadPoolExecutor() as pool, engine_paused(verifier.service.engine):
        short = pool.submit(verifier.client.generate, PROMPT, max_tokens=60, ignore_eos=True)
        wait_for_queued(verifier, 1)
        long = pool.submit(verifier.client.generate, [7] * 400, max_tokens=1)
        wait_for_queued(verifier, 2)
    assert (len(short.result().token_ids), len(long.result().token_ids)) == (60, 1)
    assert verifier.metric("pass_rows_count") == 60  # the short answer got a token from every pass
    assert verifier.metric("pass_rows_sum") >= 60 + 30


@pytest.mark.parametrize("phase", ["queued", "prefill", "awaiting a draft", "streaming", "deadline"])
def test_cancelling_in_any_phase_frees_both_services(servers, tiny, tiny_draft, phase):
    drafter = servers.drafter(tiny_draft)
    gate, release = GatedOps(), threading.Event()
    verifier = servers.verifier(tiny, drafter, limits=Limits(max_rows=1), decoder=decoder_of(tiny, gate))
    if phase == "streaming":
        gate.allow(5)
    else:
        drafter.service.engine.queue.post(lambda: release.wait(30))  # so that no answer can finish
    if phase == "prefill":
        cost = verifier.service.engine.drafting.cost
        slices = itertools.count(1)
        cost.per_position, cost.observe = 1.0, lambda *_: next(slices) == 2 and release.wait(30)  # 16 of 20 tokens
    request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=PROMPT * 4), ignore_eos=True)
    with grpc.insecure_channel(verifier.address) as channel:
        stub = VerifierServiceStub(channel)
        calls = [
            stub.Generate(request, timeout=3 if phase == "deadline" else None) for _ in range(1 + (phase == "queued"))
        ]
        if phase == "queued":
            eventually(lambda: verifier.metric("rows_waiting") == 1)
        elif phase == "prefill":
            eventually(lambda: verifier.metric("pass_rows_count") == 2)
        else:
            next(calls[0])
        if phase == "deadline":
            assert calls[0].code() is grpc.StatusCode.DEADLINE_EXCEEDED
        for call in calls:
            call.cancel()
        eventually(lambda: verifier.metric("requests_total", outcome="cancelled") == len(calls))
    release.set()
    gate.open()
    verifier.wait_for_no_rows()
    eventually(lambda: drafter.metric("checkpoint_restores_total") >= 1)
    drafter.wait_for_no_rows()
    assert verifier.metric("generation_tokens_total") < 400


def test_too_many_waiting_requests_are_refused_at_once(servers, tiny):
    verifier = servers.verifier(tiny, limits=Limits(max_rows=1, max_waiting_requests=2))
    with ThreadPoolExecutor() as pool, engine_paused(verifier.service.engine):
        admitted = [pool.submit(verifier.client.generate, PROMPT, max_tokens=3) for _ in range(3)]
        wait_for_queued(verifier, 3)
        with pytest.raises(DraftwireError, match="too many") as refusal:
            verifier.client.generate(PROMPT)
        status = verifier.http.post(f"{verifier.url}/v1/completions", content=json.dumps({"prompt": "x"})).status_code
    assert (refusal.value.code, status) == (Code.RESOURCE_EXHAUSTED, 429)
    assert all(len(each.result().token_ids) == 3 for each in admitted)


def test_a_reader_that_stalls_is_cut_off_and_stalls_nobody(servers, tiny):
    verifier = servers.verifier(tiny, limits=Limits(max_unread_bytes=20_000))
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    with grpc.insecure_channel(verifier.address, small_window) as channel:
        request = pb.GenerateRequest(token_ids=pb.TokenIds(ids=PROMPT), logprobs=20, **ENDLESS)
        stalled = VerifierServiceStub(channel).Generate(request)
        next(stalled)
        assert len(verifier.client.generate(PROMPT, max_tokens=50, ignore_eos=True).token_ids) == 50
        verifier.wait_for_no_rows()
        with pytest.raises(grpc.RpcError) as failure:
            list(stalled)
    assert failure.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_small_budget_caps_the_context_so_that_every_request_fits(servers, tiny, tiny_decoder):
    client = servers.verifier(tiny, kv_budget=2 * tiny_decoder.footprint.page_bytes).client
    assert client.info().max_context == 64
    assert len(client.generate(PROMPT, **ENDLESS).token_ids) == 59
    with pytest.raises(DraftwireError, match="too small"):
        servers.verifier(tiny, kv_budget=100)


def test_a_chat_over_the_prefix_budget_still_reuses_its_start(servers, plain, tiny, tiny_decoder):
    budget, prompt = 5 * tiny_decoder.footprint.page_bytes, [5 + at % 290 for at in range(300)]
    verifier = servers.verifier(tiny, prefix_budget=budget)
    first, again = (verifier.client.generate(prompt, max_tokens=8) for _ in range(2))
    assert first.token_ids == again.token_ids == plain.client.generate(prompt, max_tokens=8).token_ids
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 4 * 32)
    assert verifier.metric("prefix_store_bytes") <= budget
