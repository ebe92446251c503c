"""The OpenAI-compatible front, through the real openai client."""

import json
import socket
import threading

import openai
import pydantic
import pytest

from draftwire import Code, DraftwireError
from draftwire.inputs.address import Address
from support.servers import LOOP, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of /v1/completions

HI = [{"role": "user", "content": "Hi"}]


def connect(server):
    client = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, http_client=client)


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
    body = json.dumps({"prompt": "x", "n": 2, "stream": stream, "temperature": 0})
    with socket.create_connection(Address.parse(held.addresses["http"])) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: held.metric("rows_active") == 2)
    held.await_no_rows()
    assert held.metric("requests_total", outcome="cancelled") == 2
