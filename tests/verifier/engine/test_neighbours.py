"""One client against the rest. Everything is counted in passes and positions, never in seconds."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from draftwire import Code, DraftwireError
from draftwire.runtime.models.model import RowInput
from draftwire.verify import Commit, Open, Readback, Step
from draftwire_verifier.limits import Limits
from support.models import VOCAB, decoder_of
from support.scripted import ScriptedDrafter
from support.servers import engine_paused, eventually, send_to_paused_engine

PROMPT = [10, 20, 30, 40, 50]
LONG = [5 + at % 290 for at in range(400)]
CHUNK = 20


class Watched:
    """A verifier whose passes are recorded, and sliced as on a large model: 20 tokens beside a stream, 120 alone."""

    def __init__(self, servers, model, **settings):
        self.decoder, self.passes, self.before_pass = decoder_of(model), [], lambda rows: None
        self.server = servers.verifier(model, decoder=self.decoder, **settings)
        self.client, self.engine, self.extend = self.server.client, self.server.service.engine, self.decoder.extend
        cost = self.engine.drafting.cost
        cost.per_position, cost.per_pair, cost.observe = 0.25 / (CHUNK + 0.01), 0, lambda *_: None
        self.decoder.extend = self._extend

    def _extend(self, rows):
        self.before_pass(rows)
        self.passes.append([(row.cache.length, len(row.tokens), row.num_logits) for row in rows])
        return self.extend(rows)

    def positions(self):
        return [sum(count for _, count, _ in each) for each in self.passes]

    def choices(self, prompt, n, **fields):
        body = {"prompt": prompt, "n": n, "seed": 1, "temperature": 1, "ignore_eos": True, **fields}
        return self.server.http.post(f"{self.server.url}/v1/completions", json=body).json()["choices"]

    def together(self, *calls):
        """Their results. The engine finds them all in its mail, in this order."""
        with ThreadPoolExecutor(len(calls)) as pool:
            with engine_paused(self.engine):
                futures = []
                for call in calls:
                    before = self.engine.queue._inbox.qsize()
                    futures.append(pool.submit(call))
                    eventually(lambda before=before: self.engine.queue._inbox.qsize() > before)
            return [future.result() for future in futures]


def exchange(stream, *commands):
    stream.send(*commands)
    return [stream.receive(30) for _ in commands]


def test_a_long_verify_step_is_chunked_and_gives_the_same_logits(servers, plain, tiny):
    watched = Watched(servers, tiny)
    commands = Open(1, PROMPT), Step(1, LONG, Readback.HOST_LOGITS), Commit(1, 3), Step(1, LONG)
    with watched.client.verify() as stream, plain.client.verify() as whole:
        sliced, expected = exchange(stream, *commands), exchange(whole, *commands)
    assert np.array_equal(sliced[1].logits, expected[1].logits) and sliced[3] == expected[3]
    assert max(watched.positions()) <= 6 * CHUNK + 1 and sum(watched.positions()) == 805
    eventually(lambda: watched.server.metric("verify_commands_total", result="ok") == 4)
    assert watched.server.metric("verify_tokens_total") == 800


def test_many_short_verify_steps_share_one_chunk(servers, tiny):
    watched = Watched(servers, tiny)
    with watched.client.verify() as stream:
        exchange(stream, *(Open(row) for row in range(30)))
        assert not any(reply.error for reply in exchange(stream, *(Step(row, LONG[:20]) for row in range(30))))
    assert max(watched.positions()) <= CHUNK + 30


def test_verify_streams_share_their_limits_and_idle_rows_are_in_no_step(servers, tiny):
    verifier = servers.verifier(tiny, limits=Limits(max_verify_rows=600, max_verify_tokens=3010))
    scheduler, rows = verifier.service.engine.scheduler, range(200)
    with contextlib.ExitStack() as stack:
        *streams, last = (stack.enter_context(verifier.client.verify()) for _ in range(4))
        for stream in streams:
            replies = exchange(stream, *(Open(row, PROMPT[:4]) for row in rows), *(Step(row, [7]) for row in rows))
            assert not any(reply.error for reply in replies)
        (no_row,), (_, no_tokens) = exchange(last, Open(1)), exchange(streams[0], Commit(0, 1), Step(0, [7] * 11))
        assert no_row.error.code is no_tokens.error.code is Code.RESOURCE_EXHAUSTED
        assert "600 rows" in no_row.error.message and "3010 tokens" in no_tokens.error.message
        eventually(lambda: not scheduler._active)
        assert (verifier.metric("rows_active"), verifier.metric("verify_streams")) == (600, 4)
    verifier.wait_for_no_rows()
    with verifier.client.verify() as stream:
        assert not exchange(stream, Open(1, LONG))[0].error
    assert verifier.metric("verify_commands_total", result="refused") == 2


def test_streams_that_do_not_read_their_logits_share_one_bound(servers, tiny):
    block = 4 * VOCAB * len(LONG)
    verifier = servers.verifier(tiny, limits=Limits(max_logits_bytes=block))
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(verifier.client.verify()) for _ in range(8)]
        for stream in streams:
            exchange(stream, Open(1))
        with engine_paused(verifier.service.engine):
            for stream in streams:
                before = verifier.service.verify_bytes
                stream.send(Step(1, LONG, Readback.HOST_LOGITS))
                eventually(lambda before=before: verifier.service.verify_bytes > before)
            assert verifier.service.verify_bytes < 5 * block
        assert [bool(stream.receive(30).error) for stream in streams] == [False] * 4 + [True] * 4
    eventually(lambda: verifier.service.verify_bytes == 0)


def test_streams_share_one_bound_on_their_unanswered_commands(servers, tiny):
    verifier = servers.verifier(tiny)
    commands = [Commit(row, 1) for row in range(400)]
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(verifier.client.verify()) for _ in range(16)]
        eventually(lambda: verifier.metric("verify_streams") == 16)
        with engine_paused(verifier.service.engine):
            for stream in streams:
                send_to_paused_engine(verifier.service.engine, stream, *commands)
            assert verifier.service.verify_bytes == 4096 * (1024 + 40)  # what a command without tokens counts as
        for stream in streams:
            assert [stream.receive(30).row for _ in commands] == list(range(400))


def test_a_short_request_waits_neither_for_many_choices_nor_for_long_prompts(servers, tiny):
    watched = Watched(servers, tiny, limits=Limits(max_rows=8))
    watched.together(
        lambda: watched.choices(PROMPT, 32, max_tokens=10),
        lambda: watched.client.generate(LONG, max_tokens=1),
        lambda: watched.client.generate(LONG[::-1], max_tokens=1),
        lambda: watched.client.generate([9] * 7, max_tokens=1),
    )
    assert (0, 7, 1) in watched.passes[0]


def test_a_new_request_waits_for_one_row_of_each_client_and_not_for_all_of_them(servers, tiny):
    watched, asked = Watched(servers, tiny, limits=Limits(max_rows=2)), []
    commands = [each for row in range(8) for each in (Open(row, [5]), Step(row, [7]))]
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(1))

        def ask_once(rows):
            if not asked:
                asked.append(pool.submit(watched.client.generate, [9] * 7, max_tokens=1))
                eventually(watched.engine.queue._inbox.qsize)

        watched.before_pass = ask_once
        streams = [stack.enter_context(watched.client.verify()) for _ in range(6)]
        with engine_paused(watched.engine):
            for stream in streams:
                send_to_paused_engine(watched.engine, stream, *commands)
        assert not any(stream.receive(30).error for stream in streams for _ in commands)
        assert asked[0].result().token_ids
    assert len(watched.passes) > 24 and any((0, 7, 1) in each for each in watched.passes[:5])


@pytest.mark.parametrize("prefix_bytes", [0, 1 << 26])
def test_the_choices_of_a_request_prefill_their_prompt_once(servers, plain, tiny, prefix_bytes):
    watched = Watched(servers, tiny, prefix_budget=prefix_bytes, limits=Limits(max_rows=3 if prefix_bytes else 64))
    texts = [choice["text"] for choice in watched.choices(LONG, 5, max_tokens=8)]
    options = {"max_tokens": 8, "temperature": 1, "ignore_eos": True}
    assert texts == [plain.client.generate(LONG, seed=1 + index, **options).text for index in range(5)]
    assert sum(watched.positions()) == len(LONG) - 1 + 5 * 8


def test_prompt_logprobs_are_computed_chunk_by_chunk(servers, tiny, monkeypatch):
    monkeypatch.setattr("draftwire_verifier.engine.loop._CHUNK_LOGITS_BYTES", 4 * VOCAB * 16)
    watched = Watched(servers, tiny)
    watched.client.generate(LONG, max_tokens=1)  # what the prefix store now has comes with no logits
    answer = watched.client.generate(LONG, max_tokens=0, prompt_logprobs=1)
    whole = watched.extend([RowInput(watched.decoder.new_cache(), LONG, len(LONG))]).log_softmax(1)
    assert [each.picked.logprob for each in answer.prompt_logprobs[1:]] == pytest.approx(
        whole[range(len(LONG) - 1), LONG[1:]].tolist(), abs=1e-4
    )
    assert (answer.token_ids, answer.finish_reason) == ([], "length")
    assert max(logits for each in watched.passes for _, _, logits in each) <= 17


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    ],
)
def test_running_out_of_memory_preempts_or_fails_rows_and_never_the_process(servers, plain, tiny, drafter, error):
    watched = Watched(servers, tiny, drafter=drafter)

    def limit(rows):
        if len(rows) > 2 or any(row.cache.length + len(row.tokens) > 300 for row in rows):
            watched.extend([row._replace(tokens=[0] * len(row.tokens)) for row in rows])  # leaves rubbish behind
            raise error

    def too_long():
        with pytest.raises(DraftwireError, match="ran out of memory") as failure:
            watched.client.generate(LONG)
        return failure.value.code

    watched.before_pass, options = limit, {"max_tokens": 30, "ignore_eos": True}
    calls = [lambda first=first: watched.client.generate([first, *PROMPT], **options) for first in range(5, 9)]
    code, *answers = watched.together(too_long, *calls)
    assert code is Code.RESOURCE_EXHAUSTED and watched.server.metric("out_of_memory_total") > 1
    for first, answer in enumerate(answers, start=5):
        assert answer.token_ids == plain.client.generate([first, *PROMPT], **options).token_ids
        assert answer.speculation.accepted > 0


@pytest.mark.parametrize(("taps", "supports_taps"), [([1] * 100_000, True), ([1], False)])
def test_a_drafter_whose_taps_cannot_be_given_is_refused(servers, tiny, caplog, taps, supports_taps):
    drafter, decoder = servers.add(ScriptedDrafter(target_tap_layers=taps)), decoder_of(tiny)
    decoder.supports_taps = supports_taps
    verifier = servers.verifier(tiny, drafter, decoder=decoder, wait_for_drafter=False)
    eventually(lambda: f"no drafts from {drafter.address}" in caplog.text)
    assert len(verifier.client.generate(PROMPT, max_tokens=5, ignore_eos=True).token_ids) == 5
    assert not verifier.client.info().drafters and not drafter.opened
