"""A client with several verifiers."""

import itertools
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from draftwire import AsyncClient, Client, Code, Completion, DraftwireError
from draftwire_cli.pair import reserve_address
from support.gate import GatedDrafter, GatedOps
from support.models import VOCAB, decoder_of, write_model, write_tokenizer
from support.servers import submit_coroutine
from support.tool_templates import template

LONG = {"max_tokens": 450, "ignore_eos": True}
REQUESTS = [
    LONG,
    LONG | {"temperature": 0.9, "top_p": 0.9, "seed": 7, "logprobs": 2},
    LONG | {"temperature": 1.0},  # the first verifier draws the seed
    LONG | {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "stop": ["e" * 40, "t\N{SNOWMAN}"], "min_tokens": 400},
    {"max_tokens": 450, "regex": "([a-f]{3}\N{GREEK SMALL LETTER ALPHA}-){70}", "temperature": 0.7, "seed": 2},
]


@pytest.mark.slow
def test_answers_go_on_unchanged_when_their_verifier_is_killed(servers, plain, pair, tiny):
    gate = servers.add(GatedDrafter())
    gate.open()
    gate.tamper = lambda reply: [reply] * (reply.draft.position < 60)  # so that each row stops there, and no other
    doomed = servers.process("verifier", "--model", tiny, *gate.flags).wait().wait_for_drafters()
    addresses, before = [doomed.address, pair.address], pair.metric("requests_total")
    begun = threading.Barrier(len(REQUESTS), action=doomed.stop)

    def ask(options):
        pieces = []
        for piece in client.stream("Go on.", **options):
            pieces.append(piece)
            if len(pieces) == 5:
                begun.wait(60)
        return Completion.join(pieces)

    with Client(addresses) as client, ThreadPoolExecutor(len(REQUESTS)) as pool:
        answers = list(pool.map(ask, REQUESTS))
        assert client.info().max_context == 512
    assert pair.metric("requests_total") - before == len(REQUESTS)
    for options, answer in zip(REQUESTS, answers, strict=True):
        whole = plain.client.generate("Go on.", **options | {"seed": answer.seed})
        assert (answer.text, answer.token_ids, answer.logprobs) == (whole.text, whole.token_ids, whole.logprobs)
        assert (answer.finish_reason, answer.usage.completion_tokens) == (whole.finish_reason, len(whole.token_ids))
        assert answer.speculation.drafted


def test_the_async_client_moves_on_from_a_verifier_that_shuts_down(servers, plain, pair, tiny):
    gate, options = GatedOps(), REQUESTS[1]
    leaving = servers.verifier(tiny, decoder=decoder_of(tiny, gate))
    gate.allow(5)

    async def ask():
        async with AsyncClient(f"{reserve_address()}, {leaving.address}, {pair.address}") as client:
            assert await client.detokenize(await client.tokenize("Go on.", raw=True)) == "Go on."
            pieces = []
            async for piece in client.stream("Go on.", **options):
                pieces.append(piece)
                leaving.service.abort(DraftwireError("the server is shutting down", Code.UNAVAILABLE))
            return Completion.join(pieces)

    answer = submit_coroutine(ask()).result(60)
    gate.open()
    assert answer.text == plain.client.generate("Go on.", **options).text
    assert answer.speculation.accepted > 0 and leaving.metric("generation_tokens_total")


def test_only_an_unavailable_verifier_is_left(plain):
    nowhere = [reserve_address(), reserve_address()]
    with Client(nowhere) as client, pytest.raises(DraftwireError, match=f"{nowhere[0]}.*{nowhere[1]}") as failure:
        client.generate("Anyone?")
    assert failure.value.code is Code.UNAVAILABLE
    with Client([plain.address, nowhere[0]]) as client, pytest.raises(DraftwireError, match="temperature") as failure:
        client.generate("Hot.", temperature=-1)
    assert failure.value.code is Code.INVALID_ARGUMENT
    with pytest.raises(DraftwireError, match="at least one address"):
        Client([])


def test_reasoning_calls_and_logprobs_go_on_from_any_piece(servers, tmp_path):
    model = write_model(tmp_path, vocab_size=VOCAB + 2, max_position_embeddings=2048)
    write_tokenizer(model, template=template("hermes", "<think>"))
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(f"{model}/tokenizer.json")
    first, second = servers.verifier(model), servers.verifier(model, servers.drafter("ngram"))
    schema = {"properties": {"city": {"enum": ["São Paulo"]}}, "required": ["city"], "additionalProperties": False}
    question = "Will it rain tomorrow? " * 6
    options = {
        "tools": [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", **schema}}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "logit_bias": {VOCAB + 1: 3.0},
        "temperature": 1.0,
        "seed": 1,
        "logprobs": 1,
        "prompt_logprobs": 0,
    }

    def parts(pieces):
        whole = Completion.join(pieces)
        said = (whole.text, whole.reasoning, whole.tool_calls, whole.logprobs, whole.prompt_logprobs)
        return (*said, whole.finish_reason, whole.usage.reasoning_tokens)

    pieces = list(first.client.stream(question, max_draft_tokens=0, **options))
    whole = Completion.join(pieces)
    assert whole.reasoning and whole.finish_reason == "tool_calls"
    assert [json.loads(call.arguments) for call in whole.tool_calls] == [{"city": "São Paulo"}]
    start = first.service.engine.start

    def failing_after(count):
        def start_doomed(row):
            deliver, sent = row.deliver, itertools.count()
            gone = DraftwireError("it is gone", Code.UNAVAILABLE)
            row.deliver = lambda item: deliver(item if next(sent) < count else gone)
            start(row)

        return start_doomed

    accepted = 0
    for cut in (1, *range(len(pieces) - 1, 1, -11)):  # the first is while the prompt is still being scored
        first.service.engine.start = failing_after(cut)
        with Client([first.address, second.address]) as client:
            moved = list(client.stream(question, **options))
        assert parts(moved) == parts(pieces)
        accepted += moved[-1].speculation.accepted
    assert accepted > 20 and len(pieces[0].prompt_logprobs) < whole.usage.prompt_tokens
    reply = [{"role": "user", "content": "Rain?"}, whole.message, {"role": "tool", "content": "Dry all week"}]
    prompt = second.client.detokenize(second.client.tokenize(reply, tools=options["tools"]))
    assert "São Paulo" in prompt.split("Rain?")[1] and "Dry all week" in prompt


@pytest.mark.parametrize("difference", ["weights", "template", "defaults", "kv_dtype"])
def test_an_answer_is_never_joined_to_that_of_a_verifier_which_would_differ(
    servers, plain, tiny, tiny_draft, tmp_path, difference
):
    (tmp_path / "template").write_text("Say: {{ messages[-1].content }}")
    flags = {"template": {"chat_template": tmp_path / "template"}, "defaults": {"top_k": 2}}
    flags |= {"weights": {}, "kv_dtype": {"kv_dtype": "float32"}}
    other = servers.verifier(tiny_draft if difference == "weights" else tiny, **flags[difference])
    first = servers.verifier(shutil.copytree(tiny, tmp_path / "copy"))
    start = first.service.engine.start

    def start_doomed(row):
        deliver, sent = row.deliver, itertools.count()
        row.deliver = lambda item: deliver(item if next(sent) < 5 else DraftwireError("gone", Code.UNAVAILABLE))
        start(row)

    first.service.engine.start = start_doomed
    options = {"max_tokens": 20, "ignore_eos": True, "return_progress": True, "server_defaults": ["top_k"]}
    pieces = []
    with (
        Client([first.address, other.address]) as client,
        pytest.raises(DraftwireError, match="same answer") as failure,
    ):
        pieces.extend(client.stream("Go on.", **options))
    assert failure.value.code is Code.FAILED_PRECONDITION
    expected, received = plain.client.generate("Go on.", **options).token_ids, Completion.join(pieces).token_ids
    assert received and received == expected[: len(received)] and len(received) <= 5
    with Client([first.address, other.address, plain.address]) as client:
        assert client.generate("Go on.", **options).token_ids == expected
