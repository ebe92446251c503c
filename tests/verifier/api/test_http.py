"""The OpenAI-compatible front, through the real openai client."""

import contextlib
import enum
import json
import socket
import threading
import tracemalloc
from pathlib import Path
from typing import Annotated, Literal

import openai
import pydantic
import pytest

from draftwire import Code, DraftwireError
from draftwire.inputs.address import Address
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.limits import Limits
from support.servers import LOOP, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions

HI = [{"role": "user", "content": "Hi"}]


def connect(server):
    client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=client)


def sent(server, body):
    """The connection of a client that has asked for a completion and reads nothing."""
    connection, text = socket.socket(), json.dumps(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(Address.parse(server.addresses["http"]))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()
    )
    return connection


@pytest.fixture(scope="module")
def api(pair):
    with connect(pair) as client:
        yield client


def test_models_and_health(api, pair, tiny):
    assert [model.id for model in api.models.list()] == [tiny]
    assert api.models.retrieve(tiny).id == tiny
    assert pair.http.get(f"{pair.url}/health").json() == {"status": "ok"}
    with pytest.raises(openai.NotFoundError, match="no model 'gpt-4'"):
        api.chat.completions.create(model="gpt-4", messages=HI)


def test_chat_equals_grpc_whole_and_streamed(api, plain, tiny):
    expected = [plain.client.generate("Hi", max_tokens=20, temperature=1, seed=5 + i, logprobs=2) for i in range(3)]
    options = {
        "model": tiny,
        "messages": HI,
        "max_completion_tokens": 20,
        "seed": 5,
        "n": 3,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = api.chat.completions.create(**options)
    assert [(c.index, c.message.role, c.message.content, c.finish_reason) for c in whole.choices] == [
        (index, "assistant", each.text, each.finish_reason) for index, each in enumerate(expected)
    ]
    assert [(t.logprob, bytes(t.bytes), len(t.top_logprobs)) for t in whole.choices[1].logprobs.content] == [
        (entry.picked.logprob, entry.picked.token, 2) for entry in expected[1].logprobs
    ]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        expected[0].usage.prompt_tokens,
        sum(len(each.token_ids) for each in expected),
    )
    assert set(whole.speculation) == {"rounds", "drafted", "accepted"} and whole.speculation["accepted"] > 0

    *chunks, last = api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for index, each in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content or "" for choice in own) == each.text
        assert [choice.delta.role for choice in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [each.finish_reason]
    assert (last.choices, last.usage.total_tokens, last.speculation) == (
        [],
        whole.usage.total_tokens,
        whole.speculation,
    )
    assert list(api.chat.completions.create(**options, stream=True))[-1].speculation == whole.speculation


def test_parts_developer_messages_nulls_and_harmless_fields(api, plain, tiny):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "name": None}]
    nulls = dict.fromkeys(["stop", "top_p", "n", "logit_bias", "tools", "response_format", "seed", "stream", "audio"])
    harmless = {"user": "u", "tool_choice": "none", "store": False, "max_draft_tokens": 0, "top_k": -1}
    answer = api.chat.completions.create(
        model=tiny, messages=messages, max_tokens=12, temperature=0, extra_body=nulls | harmless
    )
    plainly = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "One\ntwo"}]
    assert answer.choices[0].message.content == plain.client.generate(plainly, max_tokens=12).text
    assert answer.speculation == {"rounds": 0, "drafted": 0, "accepted": 0}
    api.chat.completions.create(model=tiny, messages=[*HI, answer.choices[0].message.model_dump(), *HI], max_tokens=1)


def test_an_unseeded_answer_replays_from_its_seed(api, tiny):
    first = api.chat.completions.create(model=tiny, messages=HI, max_tokens=12)
    assert api.chat.completions.create(model=tiny, messages=HI, max_tokens=12, seed=first.seed).choices == first.choices


def test_completions_take_every_form_of_prompt(api, plain, tiny):
    def texts(prompt, **options):
        return [
            choice.text
            for choice in api.completions.create(model=tiny, prompt=prompt, temperature=0, **options).choices
        ]

    once, ids = (
        plain.client.generate("Once", raw=True, max_tokens=16).text,
        plain.client.generate([5, 6], max_tokens=16).text,
    )
    assert texts("Once") == [once] and texts([5, 6]) == [ids]
    assert texts(["Once", "Once"], n=2) == [once] * 4 and texts([[5, 6], [5, 6]]) == [ids] * 2
    assert (
        "".join(
            c.choices[0].text for c in api.completions.create(model=tiny, prompt="Once", temperature=0, stream=True)
        )
        == once
    )
    logprobs = (
        api.completions.create(model=tiny, prompt="Once", max_tokens=3, logprobs=1, logit_bias={"259": 100})
        .choices[0]
        .logprobs
    )
    assert (logprobs.tokens, logprobs.text_offset) == (["ee"] * 3, [0, 2, 4])


def test_response_formats(api, tiny):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(
        api.chat.completions.parse(model=tiny, messages=HI, response_format=Verdict, seed=1).choices[0].message.parsed,
        Verdict,
    )
    closing = {"response_format": {"type": "json_object"}, "logit_bias": {"95": 100}}
    assert (
        json.loads(api.chat.completions.create(model=tiny, messages=HI, seed=1, **closing).choices[0].message.content)
        == {}
    )
    chosen = api.completions.create(
        model=tiny, prompt="x", extra_body={"structured_outputs": {"choice": ["yes", "no"]}}
    )
    assert chosen.choices[0].text in ("yes", "no")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"audio": {"voice": "x"}}, "audio"),
        ({"token_ids": [5]}, "token_ids"),
        ({"echo": True}, "echo"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages.0.function_call"),
        ({"best_of": 2}, "best_of"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
            "messages.0.content.*image_url",
        ),
        ({"messages": [{"role": "pirate", "content": "x"}]}, "messages.0.role"),
        ({"messages": []}, "empty"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 1000}, "128 choices"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_field_that_cannot_be_honoured_is_named(api, tiny, fields, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as refusal:
        api.chat.completions.create(model=tiny, messages=HI, stream=stream, extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": "x", "stop": "\\ud800"}', 400),
        (b'{"prompt": "x", "\\ud800": 1}', 400),
        (b'{"prompt": "x", "temperature": NaN}', 400),
        pytest.param(b"[" * 100000, 400, id="deep"),
        pytest.param(b" " * (9 << 20), 413, id="large"),
        pytest.param(iter([b" " * (1 << 20)] * 9), 413, id="large and chunked"),
    ],
)
def test_a_bad_body_gets_openais_error_shape(pair, body, status):
    response = pair.http.post(f"{pair.url}/v1/completions", content=body)
    assert response.status_code == status
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}


@pytest.fixture
def held(servers, tiny):
    """A pair whose answers stop after their first token, until the test ends."""
    drafter, release = servers.drafter("ngram"), threading.Event()
    verifier = servers.verifier(tiny, drafter)
    drafter.service.engine.queue.post(lambda: release.wait(30))
    yield verifier
    release.set()


def test_a_failure_in_mid_stream_is_an_error_event(held, tiny):
    with connect(held) as client:
        chunks = client.chat.completions.create(model=tiny, messages=HI, stream=True, temperature=0)
        assert next(chunks).choices[0].finish_reason is None
        LOOP.call_soon_threadsafe(held.service.abort, DraftwireError("it broke", Code.INTERNAL))
        with pytest.raises(openai.APIError, match="it broke"):
            assert not any(chunk.choices[0].finish_reason for chunk in chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_request(held, stream):
    with sent(held, {"prompt": "x", "n": 2, "stream": stream, "temperature": 0}):
        eventually(lambda: held.metric("rows_active") == 2)
    held.wait_for_no_rows()
    assert held.metric("requests_total", outcome="cancelled") == 2


def test_the_sdks_stream_helper_adds_up_to_the_whole(api, tiny):
    options = {"model": tiny, "messages": HI, "n": 2, "logprobs": True, "max_tokens": 6, "seed": 2}
    options["logit_bias"] = {"259": 8, "260": 8}
    with api.chat.completions.stream(**options) as stream:
        chunks = [event.chunk.choices[0] for event in stream if event.type == "chunk"]
        streamed = stream.current_completion_snapshot
    whole = api.chat.completions.create(**options)
    assert [(c.message.content, c.logprobs) for c in streamed.choices] == [
        (c.message.content, c.logprobs) for c in whole.choices
    ]
    first, *_, last = (chunk for chunk in chunks if chunk.index == 1)
    assert (first.delta.to_dict(), first.logprobs) == ({"role": "assistant", "content": ""}, None)
    assert (last.delta.to_dict(), last.logprobs, last.finish_reason) == ({}, None, "length")


def test_spellings_from_clients_of_other_servers_are_accepted(api, tiny):
    def ask(**fields):
        return api.chat.completions.create(model=tiny, messages=HI, extra_body={"max_tokens": 8, "seed": 1} | fields)

    assert ask(seed=-1).seed != ask(seed=-1).seed
    assert ask(top_p=0).choices == ask(temperature=0).choices != ask().choices
    assert ask(stop="", top_k=40.0, keep_alive="5m").choices == ask(top_k=40).choices
    endless = api.completions.create(model=tiny, prompt=[5] * 480, max_tokens=-1, extra_body={"ignore_eos": True})
    assert endless.usage.total_tokens == 512


def test_a_conversation_goes_on_after_parse(api, tiny):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    message = api.chat.completions.parse(model=tiny, messages=HI, response_format=Verdict, seed=1).choices[0].message
    for turn in (message, message.model_dump() | {"provider_specific_fields": {}, "cache_control": {"type": "x"}}):
        assert api.chat.completions.create(model=tiny, messages=[*HI, turn, *HI], max_tokens=1).choices


class Colour(enum.StrEnum):
    red = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    "kind", [set[str], Path, bytes, dict[Colour, int], Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]]
)
def test_pydantic_schemas_are_served_unless_strict(api, tiny, kind):
    schema = pydantic.create_model("Shape", field=(kind, ...)).model_json_schema()
    shape = {"type": "json_schema", "json_schema": {"name": "Shape", "schema": schema}}
    options = {"model": tiny, "messages": HI, "response_format": shape, "temperature": 0}
    closing = {"logit_bias": {"4": 30, "63": 30, "95": 30}, "frequency_penalty": 2, "max_tokens": 60}  # " ] }
    assert "field" in json.loads(api.chat.completions.create(**options, **closing).choices[0].message.content)
    if kind == set[str]:
        shape["json_schema"]["strict"] = True
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            api.chat.completions.create(**options)


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("completions", {"prompt": [1] * 200_000 + [None]}, 400, "prompt: must be"),
        ("completions", {"prompt": [None] * 200_000}, 400, "prompt: must be"),
        ("completions", {"prompt": ["x"] * 200_000}, 400, "at most 128 choices"),
        ("completions", {"prompt": [1] * 2_000_000}, 413, "over 1048576 values"),
        ("completions", {"prompt": "x", "stop": [0] * 200_000}, 400, "stop.0"),
        ("completions", {"prompt": "x", **{f"k{at}": 1 for at in range(100_000)}}, 400, "k0: not supported"),
        ("completions", {"prompt": "x", "logit_bias": {f"k{at}": 1 for at in range(100_000)}}, 400, "logit_bias.k0"),
        ("completions", {"prompt": '{[,\\"{' * 300_000}, 400, "maximum context length is 512"),
        ("chat/completions", {"messages": HI * 20_000}, 400, "over 4096 messages"),
    ],
    ids=range(9),
)
def test_a_huge_request_is_refused_in_little_memory(pair, route, body, status, message):
    content = json.dumps(body).encode()
    tracemalloc.start()
    try:
        response = pair.http.post(f"{pair.url}/v1/{route}", content=content)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status_code, message in response.json()["error"]["message"]) == (status, True)
    assert peak < 25 * len(content)


def test_a_grammar_is_compiled_once_and_not_for_a_client_that_has_left(plain, monkeypatch):
    compiled, release, compile_grammar = [], threading.Event(), Grammar.__init__

    def slowly(self, tokenizer, source):
        compiled.append(source)
        release.wait(30)
        compile_grammar(self, tokenizer, source)

    monkeypatch.setattr(Grammar, "__init__", slowly)
    generations = plain.service.generations
    body = {"prompt": ["x", "y"], "n": 8, "structured_outputs": {"choice": ["a", "b"]}}
    with contextlib.ExitStack() as clients:
        for _ in range(8):
            clients.enter_context(sent(plain, body))
        eventually(lambda: len(generations.requests) == 8 and len(compiled) == 2)
        assert plain.client.generate("No grammar", max_tokens=2, timeout=20).token_ids
    eventually(lambda: len(generations.requests) == 2)
    release.set()
    eventually(lambda: not generations.requests)
    assert len(plain.http.post(f"{plain.url}/v1/completions", json=body).json()["choices"]) == 16
    assert len(compiled) == 3


@pytest.mark.slow
def test_a_client_that_stops_reading_is_cancelled(servers, tiny):
    verifier = servers.verifier(tiny, limits=Limits(max_unread_seconds=1, max_whole_logprobs=100))
    body = {"prompt": "x", "n": 48, "logprobs": 20, "max_tokens": 500, "ignore_eos": True}
    with sent(verifier, body | {"stream": True}):
        eventually(lambda: verifier.metric("generation_tokens_total"))
        eventually(lambda: not verifier.service.generations.requests, 60)
        verifier.wait_for_no_rows()
    assert "stream it" in verifier.http.post(f"{verifier.url}/v1/completions", json=body).json()["error"]["message"]
