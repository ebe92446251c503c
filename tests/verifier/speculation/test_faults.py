"""Losing the drafter never stops a request; losing the engine is never silent."""

import dataclasses
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftwire import Code, Completion, DraftwireError
from draftwire_cli.pair import reserve_address
from proxy import Proxy
from support.gate import GatedDrafter, GatedOps
from support.models import decoder_of, write_model
from support.paced import Paced
from support.scripted import ScriptedDrafter, oracle
from support.servers import eventually, run_draftwire

PROMPT = [10, 20, 30, 40, 50]
LONG = {"max_tokens": 60, "ignore_eos": True}


@pytest.mark.slow
def test_chaos_fails_no_stream_and_changes_no_token(servers, plain, tiny, tiny_draft, tmp_path):
    rng, address = random.Random(2026), reserve_address()
    requests = [
        (
            rng.choices(range(3, 300), k=rng.randint(1, 60)),
            {"temperature": rng.choice([0, 1.0]), "seed": i, "ignore_eos": True, "max_tokens": rng.randint(20, 120)},
        )
        for i in range(200)
    ]
    flags = ["--fixed-depth", "--draft-timeout=1"]  # on a busy machine, even a healthy drafter misses the usual 20 ms
    verifier = servers.process("verifier", "--model", tiny, "--drafter", address, *flags)
    stranger = write_model(tmp_path / "stranger", seed=9)
    with ThreadPoolExecutor(16) as pool:
        expected = list(pool.map(lambda request: plain.client.generate(request[0], **request[1]).token_ids, requests))
    verifier.wait()  # before any drafter exists

    def start(model):
        process = servers.process("drafter", "--model", model, "--listen", address).wait()
        eventually(lambda: [each.model for each in verifier.client.info().drafters] == [model])
        return process

    drafter, answers = start(tiny_draft), []
    events = ["stop", "resume", "kill", stranger, "stop", "kill", "ngram", "terminate", tiny_draft, "nothing"]
    with ThreadPoolExecutor(20) as pool:
        for wave, event in enumerate(events):
            streams = [
                verifier.client.stream(prompt, **options) for prompt, options in requests[20 * wave : 20 * wave + 20]
            ]
            before = verifier.metric("generation_tokens_total")
            futures = [pool.submit(lambda stream: Completion.join(list(stream)), stream) for stream in streams]
            moment = before + rng.randint(30, 300)
            eventually(lambda moment=moment: verifier.metric("generation_tokens_total") >= moment)
            signals = {
                "stop": signal.SIGSTOP,
                "resume": signal.SIGCONT,
                "kill": signal.SIGKILL,
                "terminate": signal.SIGTERM,
            }
            if event in signals:
                drafter.process.send_signal(signals[event])
            if event in ("kill", "terminate"):
                assert drafter.process.wait(30) == (0 if event == "terminate" else -signal.SIGKILL)
            elif event not in (*signals, "nothing"):
                drafter = start(event)
            answers += [future.result() for future in futures]
    assert [answer.token_ids for answer in answers] == expected
    accepted = [sum(answer.speculation.accepted for answer in wave) for wave in (answers[:20], answers[-20:])]
    assert all(accepted)
    assert (
        verifier.metric("plain_rounds_total", reason="no_drafter")
        > 0
        < verifier.metric("plain_rounds_total", reason="drafter_late")
    )
    verifier.wait_for_no_rows()
    drafter.wait_for_no_rows()


@pytest.mark.parametrize("fault", ["replaced", "cut off"])
def test_a_request_in_flight_rejoins_a_drafter_that_comes_back(servers, plain, tiny, tiny_draft, fault, caplog):
    first = servers.drafter(tiny_draft)
    proxy, gate = servers.add(Proxy(first.address)), GatedOps()
    verifier = servers.verifier(tiny, proxy, decoder=decoder_of(tiny, gate))
    gate.allow(5)
    stream = verifier.client.stream(PROMPT, max_tokens=200, ignore_eos=True)
    pieces = [next(stream)]
    gate.wait_until_blocked()
    if fault == "replaced":
        first.stop()
    proxy.cut = fault == "cut off"
    eventually(lambda: f"no drafts from {proxy.address}" in caplog.text)
    gate.allow(5)
    gate.wait_until_blocked()
    assert verifier.metric("plain_rounds_total", reason="no_drafter") > 0
    accepted = verifier.metric("spec_decode_num_accepted_tokens_total")
    if fault == "replaced":
        servers.drafter(tiny, listen=first.address)
    proxy.cut = False
    eventually(verifier.service.engine.queue._inbox.qsize)  # the news of the connection
    gate.open()
    answer = Completion.join([*pieces, *stream])
    assert answer.token_ids == plain.client.generate(PROMPT, max_tokens=200, ignore_eos=True).token_ids
    assert answer.speculation.accepted > accepted


def test_the_first_token_does_not_wait_for_the_drafter(servers, tiny):
    drafter, release = servers.drafter(tiny), threading.Event()
    verifier = servers.verifier(tiny, drafter)  # it would wait for a draft for ever
    drafter.service.engine.queue.post(lambda: release.wait(60))
    streams = [verifier.client.stream(PROMPT, timeout=30, **LONG) for _ in range(2)]
    assert [len(next(stream).token_ids) for stream in streams] == [1, 1]
    release.set()
    assert all(list(stream)[-1].speculation.accepted > 0 for stream in streams)


def test_a_drafter_that_keeps_missing_is_no_longer_waited_for(servers, plain, tiny):
    reference, release = plain.client.generate(PROMPT, **LONG).token_ids, threading.Event()
    script = oracle(PROMPT + reference)
    drafter = servers.add(ScriptedDrafter(lambda tokens, depth: release.wait(60) and script(tokens, depth)))
    verifier = servers.verifier(tiny, drafter, draft_timeout=0.5)
    (state,) = verifier.service.engine.drafting.drafters.connected.values()
    assert [verifier.client.generate(PROMPT, **LONG).token_ids for _ in range(6)] == [reference] * 6
    assert state.misses == 2  # of six requests and 354 rounds
    assert verifier.metric("drafters_late") == 1
    release.set()
    assert eventually(lambda: verifier.client.generate(PROMPT, **LONG).speculation.accepted)
    eventually(lambda: verifier.client.generate(PROMPT, **LONG) and verifier.metric("drafters_late") == 0)


def test_a_late_draft_is_used_for_what_is_left_of_it(servers, plain, tiny):
    reference = plain.client.generate(PROMPT, **LONG).token_ids
    drafter = servers.add(ScriptedDrafter(oracle(PROMPT + reference)))
    verifier = servers.verifier(
        tiny, drafter, draft_timeout=0, max_draft_tokens=8, decoder=decoder_of(tiny, Paced(0.03))
    )
    answer = verifier.client.generate(PROMPT, **LONG)
    assert answer.token_ids == reference
    assert 0 < answer.speculation.accepted == answer.speculation.drafted <= 7 * answer.speculation.rounds
    assert verifier.metric("late_drafts_total") > 0


def test_depth_follows_acceptance_and_a_row_that_will_not_draft_is_never_opened(servers, plain, tiny):
    reference = plain.client.generate(PROMPT, max_tokens=150, ignore_eos=True).token_ids
    drafter = servers.add(ScriptedDrafter(oracle(PROMPT + reference)))
    verifier = servers.verifier(
        tiny, drafter, fixed_depth=False, max_draft_tokens=8, history_budget="0", decoder=decoder_of(tiny, Paced(0.01))
    )
    good = verifier.client.generate(PROMPT, max_tokens=150, ignore_eos=True)
    assert good.token_ids == reference and good.speculation.accepted_length > 6

    drafter.script, drafter.delay = oracle(PROMPT + reference, wrong_at=0), 0.01
    useless = [verifier.client.generate(PROMPT, max_tokens=150, ignore_eos=True) for _ in range(2)][-1]
    assert useless.token_ids == reference and useless.speculation.rounds < 75
    assert verifier.metric("plain_rounds_total", reason="not_worth_it") > 75

    opened = len(drafter.opened)
    for options in ({"max_draft_tokens": 0, "max_tokens": 9}, {"max_tokens": 1}):
        verifier.client.generate(PROMPT, **options)
    assert len(drafter.opened) == opened


@pytest.mark.parametrize("stage", ["transit", "drafter_queue"])
def test_a_delay_shows_in_its_own_stage(servers, tiny, stage):
    drafter = servers.drafter("ngram")
    proxy = servers.add(Proxy(drafter.address, delay=0.1 * (stage == "transit")))
    verifier = servers.verifier(tiny, proxy)
    if stage == "drafter_queue":
        engine = drafter.service.engine
        submit = engine.submit
        engine.submit = lambda *arguments: (engine.queue.post(lambda: time.sleep(0.2)), submit(*arguments))
    answer = verifier.client.generate([7] * 9, max_tokens=16, logit_bias={7: 100})
    sums = {
        name: verifier.metric("queue_handoff_stage_seconds_sum", stage=name)
        for name in ("drafter_queue", "transit", "verifier_queue")
    }
    assert answer.speculation.rounds == 3
    assert (
        sum(sums.values())
        == pytest.approx(answer.timings.handoff_seconds)
        == verifier.metric("queue_handoff_seconds_sum")
    )
    assert sums[stage] > 3 * 0.18  # the delay that was added
    assert sum(sums.values()) <= answer.timings.decode_seconds  # so no other stage counts it too


def test_rows_spread_over_drafters_stay_with_their_checkpoints_and_move_when_one_leaves(
    servers, plain, tiny, tiny_draft
):
    drafters = [servers.drafter(tiny_draft) for _ in range(2)]
    verifier = servers.verifier(tiny, ",".join(each.address for each in drafters)).wait_for_drafters(2)
    for first in (5, 6, 5, 5, 6, 6):
        assert verifier.client.generate([first] * 40, **LONG).speculation.accepted > 0
    assert [each.metric("checkpoint_restores_total", result="hit") for each in drafters] == [2, 2]
    drafters[0].stop()
    verifier.wait_for_drafters(1)
    for first in (5, 6):
        answer = verifier.client.generate([first] * 40, **LONG)
        assert (
            answer.token_ids == plain.client.generate([first] * 40, **LONG).token_ids
            and answer.speculation.accepted > 0
        )


def test_sigterm_turns_health_off_drains_and_exits_0(servers, plain, tiny):
    gate = servers.add(GatedDrafter())
    verifier = servers.process("verifier", "--model", tiny, *gate.flags).wait().wait_for_drafters()
    stream = verifier.client.stream(PROMPT, **LONG)
    first = next(stream)
    verifier.process.terminate()
    eventually(lambda: verifier.http.get(f"{verifier.url}/health").status_code == 503)
    assert "NOT_SERVING" in run_draftwire("health", verifier.address).stderr
    with pytest.raises(DraftwireError, match="shutting down") as refusal:
        verifier.client.generate(PROMPT)
    assert refusal.value.code is Code.UNAVAILABLE
    gate.open()
    assert Completion.join([first, *stream]).token_ids == plain.client.generate(PROMPT, **LONG).token_ids
    assert verifier.process.wait(30) == 0


@pytest.mark.parametrize("fault", ["hangs", "raises"])
def test_a_broken_engine_ends_its_streams_in_an_error(servers, tiny, fault):
    ops, release = Paced(), threading.Event()
    verifier = servers.verifier(tiny, stall_seconds=0.5, decoder=decoder_of(tiny, ops))
    ops.before_pass = lambda: release.wait(60) if fault == "hangs" else 1 / 0
    with pytest.raises(DraftwireError, match="engine") as failure:
        verifier.client.generate(PROMPT, timeout=30)
    release.set()
    assert failure.value.code is Code.UNAVAILABLE
    assert "engine" in verifier.ended.exception(30).message
    with pytest.raises(DraftwireError, match="engine"):
        verifier.host.service()


def test_a_hung_engine_ends_its_process_non_zero(servers, plain, tiny, tmp_path):
    source = "import time\nfrom draftwire.provider import HistoryProvider\n"
    (tmp_path / "hung.py").write_text(
        f"{source}class Hung(HistoryProvider):\n    def propose(self, *_): time.sleep(600)\n"
    )
    drafter = servers.process(
        "drafter", "--model", "hung:Hung", "--stall-seconds", 0.5, environment={"PYTHONPATH": str(tmp_path)}
    ).wait()
    answer = servers.verifier(tiny, drafter).client.generate(PROMPT, **LONG)
    assert dataclasses.astuple(answer)[:2] == dataclasses.astuple(plain.client.generate(PROMPT, **LONG))[:2]
    assert drafter.process.wait(30) == 1
    assert "in one step for over 0.5 s" in drafter.log_records()[-1]["message"]
