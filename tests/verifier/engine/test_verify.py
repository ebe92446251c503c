"""The Verify stream and its readback modes."""

import asyncio
import importlib.util
import random

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from draftwire import AsyncClient, Code, Sampling
from draftwire.runtime.models.model import RowInput
from draftwire.v1 import verifier_pb2 as pb
from draftwire.v1.verifier_pb2_grpc import VerifierServiceStub
from draftwire.verify import Close, Commit, Open, Readback, Step
from draftwire_verifier.limits import Limits
from support.models import VOCAB, decoder_of, edited_copy, write_model
from support.servers import ROOT, submit_coroutine

PROMPT = [10, 20, 30, 40, 50]
MASKED, LOGITS = Readback.ARGMAX_MASKED, Readback.HOST_LOGITS


def exchange(stream, *commands):
    stream.send(*commands)
    return [stream.receive(30) for _ in commands]


@pytest.fixture(scope="module")
def tied(shared, tiny, tmp_path_factory):
    """A target whose every logit is shared by 15 tokens."""

    def tie(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"][:21].repeat(15, 1)

    return shared.verifier(edited_copy(tiny, tmp_path_factory.mktemp("tied") / "m", tie))


@given(
    tokens=st.lists(st.integers(0, VOCAB - 1), min_size=1, max_size=12), ranks=st.sets(st.integers(0, 3), max_size=2)
)
def test_masked_argmax_equals_a_host_repick(tied, tokens, ranks):
    with tied.client.verify() as stream:
        logits = exchange(stream, Open(1), Step(1, tokens, LOGITS), Commit(1, 0))[1].logits
        best = np.argsort(-logits[-1], kind="stable")
        assert logits[-1, best[0]] == logits[-1, best[3]]
        banned = [int(best[rank]) for rank in ranks]
        unmasked, _, masked = exchange(stream, Step(1, tokens), Commit(1, 0), Step(1, tokens, MASKED, banned))
    assert unmasked.token_ids == logits.argmax(1).tolist()
    logits[:, banned] = -np.inf
    assert masked.token_ids == logits.argmax(1).tolist()


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_k": 20, "seed": 3}])
def test_sixteen_fed_steps_sent_at_once_equal_sixteen_plain_steps(plain, sampling):
    with plain.client.verify() as stream:
        stream.send(Open(1, PROMPT[:-1], Sampling(**sampling)), Step(1, PROMPT[-1:], MASKED))
        for tag in range(16):
            stream.send(Step(1, readback=MASKED, fed=True, tag=tag))
        replies = [stream.receive(30) for _ in range(18)][1:]
    expected = plain.client.generate(PROMPT, max_tokens=17, ignore_eos=True, **sampling).token_ids
    assert [reply.token_ids[0] for reply in replies] == expected
    assert [(reply.tag, reply.position) for reply in replies[1:]] == [(tag, 5 + tag) for tag in range(16)]


def test_a_large_logits_block_arrives_whole_up_to_the_cap(servers, tmp_path):
    model = write_model(tmp_path, vocab_size=20000)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens([f"<{i}>" for i in range(20000 - VOCAB)])
    tokenizer.save(f"{model}/tokenizer.json")
    client = servers.verifier(model, limits=Limits(max_logits_bytes=400 * 20000 * 4)).client
    tokens, decoder = list(range(400)), decoder_of(model)
    with client.verify() as stream:
        replies = exchange(
            stream,
            Open(1),
            Step(1, [*tokens, 1], LOGITS),
            Step(1, tokens, LOGITS),
            Commit(1, 0),
            Step(1, tokens, LOGITS),
        )
    assert replies[1].error.code is Code.RESOURCE_EXHAUSTED
    assert replies[2].logits.nbytes > 7 * 4 << 20
    expected = decoder.extend([RowInput(decoder.new_cache(), tokens, 400)]).numpy()
    assert np.array_equal(replies[2].logits, expected) and np.array_equal(replies[4].logits, expected)


def test_idle_rows_expire_and_a_closed_stream_frees_its_rows(servers, tiny):
    verifier = servers.verifier(tiny, limits=Limits(idle_row_seconds=1, max_rows_per_stream=2))
    with verifier.client.verify() as stream:
        assert exchange(stream, Open(1, PROMPT), Open(2), Open(3))[2].error.code is Code.RESOURCE_EXHAUSTED
        assert {(reply.row, reply.error.code) for reply in (stream.receive(30), stream.receive(30))} == {
            (1, Code.DEADLINE_EXCEEDED),
            (2, Code.DEADLINE_EXCEEDED),
        }
        assert exchange(stream, Step(1, [5]))[0].error.code is Code.NOT_FOUND
        assert exchange(stream, Open(1, PROMPT), Step(1, [5]))[1].token_ids
    verifier.wait_for_no_rows()


def test_rows_that_lose_their_memory_give_the_same_picks(servers, plain, tiny):
    verifier = servers.verifier(tiny, kv_budget=4 * decoder_of(tiny).footprint.page_bytes, prefix_budget=0)
    opens = [Open(row, [row + 5] * 70) for row in range(4)]
    steps = [command for row in range(4) for command in (Step(row, [7, 8, 9]), Commit(row, 2))]
    results = []
    for client in (verifier.client, plain.client):
        with client.verify() as stream:
            replies = exchange(stream, *opens) + exchange(stream, *steps) + exchange(stream, *steps)
        results.append(sorted(replies, key=lambda reply: reply.row))
    assert results[0] == results[1]
    assert verifier.metric("preemptions_total") > 0


class Model:
    """What the protocol says one row's reply must be."""

    def __init__(self, decoder):
        self.decoder, self.tokens, self.pending, self.cell = decoder, None, [], None

    def apply(self, command):
        if isinstance(command, Open):
            if self.tokens is not None:
                return Code.ALREADY_EXISTS
            self.tokens, self.pending, self.cell = list(command.token_ids), [], None
        elif self.tokens is None:
            return Code.NOT_FOUND
        elif isinstance(command, Close):
            self.tokens = None
        elif isinstance(command, Commit):
            if not self.pending or command.count > len(self.pending):
                return Code.OUT_OF_RANGE if self.pending else Code.FAILED_PRECONDITION
            self.tokens, self.pending, self.cell = self.tokens + self.pending[: command.count], [], None
        elif command.fed == bool(command.token_ids) or VOCAB in command.token_ids:
            return Code.INVALID_ARGUMENT
        elif self.cell is None if command.fed else self.pending:
            return Code.FAILED_PRECONDITION
        else:
            self.tokens, self.pending = self.tokens + self.pending, list(command.token_ids) or [self.cell]
            everything = RowInput(self.decoder.new_cache(), self.tokens + self.pending, len(self.pending))
            picks = self.decoder.extend([everything]).argmax(1).tolist()
            self.cell = picks[-1] if command.readback is MASKED else None
            return picks
        return []


@settings(max_examples=40)
@given(seed=st.integers(0, 2**32))
def test_any_commands_get_their_own_status_and_harm_no_other_row(plain, tiny_decoder, seed):
    rng = random.Random(seed)
    commands = []
    for tag in range(60):
        row, mode, tokens = (
            rng.randrange(3),
            rng.choice([Readback.ARGMAX, MASKED]),
            rng.choices(range(VOCAB), k=rng.randint(0, 4)),
        )
        kinds = [
            Open(row, tokens, tag=tag),
            Close(row, tag=tag),
            Commit(row, rng.randint(0, 4), tag=tag),
            Step(row, tokens, mode, tag=tag),
            Step(row, (), mode, fed=True, tag=tag),
            Step(row, [*tokens, VOCAB], tag=tag),
        ]
        commands += rng.choices(kinds, [3, 1, 6, 6, 3, 1])
    with plain.client.verify() as stream:
        replies = {reply.tag: reply for reply in exchange(stream, *commands[:30]) + exchange(stream, *commands[30:])}
    models = [Model(tiny_decoder) for _ in range(3)]
    for command in commands:
        reply, model = replies[command.tag], models[command.row]
        assert (reply.error.code if reply.error else reply.token_ids) == model.apply(command)
        assert reply.position == len(model.tokens or [])


def test_unreadable_commands_are_refused_and_a_half_closed_stream_is_answered(plain):
    commands = [
        pb.VerifyCommand(row=1, open=pb.OpenRow()),
        pb.VerifyCommand(row=1),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5])),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5], readback=77)),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5], readback=1, banned_token_ids=[1])),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5], readback=2, banned_token_ids=[1, 2, 3])),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5] * 513, readback=1)),
        pb.VerifyCommand(row=1, step=pb.StepRow(token_ids=[5], readback=1)),
    ]
    with grpc.insecure_channel(plain.address) as channel:
        replies = list(VerifierServiceStub(channel).Verify(iter([pb.VerifyRequest(commands=commands)]), timeout=30))
    assert [reply.error.code for reply in replies] == [0, *[Code.INVALID_ARGUMENT] * 5, Code.OUT_OF_RANGE, 0]
    assert len(replies[-1].token_ids.ids) == 1


def test_the_async_client_streams_and_verifies(plain):
    async def use():
        async with AsyncClient(plain.address) as client, client.verify() as stream:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(stream.receive(), 0.05)
            stream.send(Open(1, PROMPT[:-1]), Step(1, PROMPT[-1:], LOGITS))
            replies = [await stream.receive(), await stream.receive()]
            return await client.info(), await client.generate(PROMPT, max_tokens=8), replies[1].logits

    info, answer, logits = submit_coroutine(use()).result(30)
    assert info == plain.client.info()
    assert answer.token_ids == plain.client.generate(PROMPT, max_tokens=8).token_ids
    assert logits.argmax() == answer.token_ids[0]


def test_the_example_speculates_by_itself(plain):
    spec = importlib.util.spec_from_file_location("own_loop", ROOT / "examples/own_loop.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    reference = plain.client.generate(PROMPT, max_tokens=60).token_ids
    guesses = example.look_up
    example.look_up = lambda tokens, depth: (
        reference[len(tokens) - 5 :][:depth] if len(tokens) % 2 else guesses(tokens, depth)
    )
    answer, passes = example.generate(plain.client, PROMPT, 60)
    assert answer == reference
    assert passes < len(answer)


def test_generate_uses_the_cheapest_right_readback(servers, tiny):
    verifier = servers.verifier(tiny)
    cases = [
        ({}, [4, 0, 0]),
        ({"temperature": 1, "top_p": 0.5, "seed": 1}, [4, 0, 0]),
        ({"min_tokens": 3, "stop_token_ids": [0, 1]}, [1, 3, 0]),
        ({"min_tokens": 3, "stop_token_ids": [0, 1, 2]}, [1, 0, 3]),
        ({"logprobs": 0}, [0, 0, 4]),
        ({"frequency_penalty": 0.5}, [0, 0, 4]),
    ]
    total = np.zeros(3)
    for options, expected in cases:
        verifier.client.generate(PROMPT, max_tokens=4, ignore_eos=True, **options)
        total += expected
        assert [verifier.metric("readback_total", mode=mode.name.lower()) for mode in Readback] == total.tolist()
