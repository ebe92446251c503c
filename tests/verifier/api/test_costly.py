"""Costly input costs only its sender, and odd input gets a clear error. The benchmarks time the other clients."""

import contextlib
import gzip
import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest

from draftwire import Code, DraftwireError
from draftwire.inputs.address import Address
from draftwire_verifier.api import jobs
from draftwire_verifier.limits import Limits
from support.models import TEMPLATE, write_model
from support.servers import engine_paused, eventually

HI = [{"role": "user", "content": "Hi"}]
LINKS = {f"d{i}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{i + 1}"}}} for i in range(1000)}
CHAIN = {"$defs": LINKS | {"d1000": {"type": "string"}}, "type": "object", "properties": {"a": {"$ref": "#/$defs/d0"}}}
FORCED = {
    "type": "array",
    "prefixItems": [{"type": "boolean"}],
    "items": {"type": "string", "pattern": "^a{5000}$"},
    "minItems": 1000,
    "x-guidance": {"whitespace_flexible": False, "whitespace_pattern": None},
}
COSTLY_TEMPLATES = {
    "memory": "{{ 'a' * (1500000000 + messages | length) }}",
    "loop": "{% set all = range(99999) %}{% for a in all %}{% for b in all if b < 0 %}{% endfor %}{% endfor %}",
    "macro": "{% macro both(n) %}{{ both(n - 1) ~ both(n - 1) if n }}{% endmacro %}{{ both(60) }}",
}


def chat(verifier, **fields):
    return verifier.http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 8} | fields)


def message(response):
    return response.status_code, response.json()["error"]["message"]


def tool(schema, **fields):
    return {"type": "function", "function": {"name": "f", "parameters": schema, **fields}}


@contextlib.contextmanager
def upload(verifier, length, sent):
    with socket.create_connection(Address.parse(verifier.addresses["http"]), timeout=30) as connection:
        connection.sendall(f"POST /tokenize HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {length}\r\n\r\n".encode())
        connection.sendall(b" " * sent)
        yield connection


@pytest.fixture(scope="module")
def strict(shared, tmp_path_factory):
    """A verifier with low limits, whose template is costly for a message that names a case."""
    cases = (
        f"{{% if messages[0].content == '{name}' %}}{text}{{% endif %}}" for name, text in COSTLY_TEMPLATES.items()
    )
    (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text("".join(cases) + TEMPLATE)
    model = write_model(tmp_path_factory.mktemp("long"), max_position_embeddings=1 << 17)
    limits = Limits(max_prepare_seconds=2, max_compile_seconds=1, max_held_bytes=8 << 20, max_upload_seconds=2)
    return shared.verifier(model, chat_template=path, limits=limits, max_rows=4, max_waiting=20)


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": CHAIN}},
        {"tools": [tool(CHAIN, strict=True)]},
        {"structured_outputs": {"regex": "a?" * 100_000}},
        *({"messages": [{"role": "user", "content": name}]} for name in COSTLY_TEMPLATES),
    ],
    ids=["schema", "strict tool", "regex", *COSTLY_TEMPLATES],
)
def test_work_past_a_limit_ends_only_its_worker(strict, fields):
    status, text = message(chat(strict, **fields))
    assert status == 400 and ("too costly" in text or "too complex" in text)
    assert chat(strict).status_code == 200


def test_a_costly_schema_of_a_tool_that_is_not_strict_causes_no_refusal(strict):
    body = {"messages": HI, "tools": [tool(CHAIN)], "tool_choice": "required", "stream": True}
    with (
        engine_paused(strict.service.engine),
        strict.http.stream("POST", "/v1/chat/completions", json=body) as response,
    ):
        assert response.status_code == 200


@pytest.mark.parametrize("grammar", [{"json": FORCED}, {"regex": "a{100000}"}])
def test_a_grammar_that_forces_a_long_text_is_followed_a_little_at_a_time(plain, grammar):
    choices = chat(plain, structured_outputs=grammar, n=24, max_tokens=16).json()["choices"]
    assert len(choices) == 24 and all("aaaa" in each["message"]["content"] for each in choices)


def test_costly_requests_hold_up_no_cheap_one(strict):
    with ThreadPoolExecutor(4) as pool:
        costly = [pool.submit(chat, strict, messages=[{"role": "user", "content": "loop"}]) for _ in range(3)]
        eventually(lambda: len(strict.registry.held.holds) == 3)
        assert chat(strict, structured_outputs={"choice": ["a", "b"]}).status_code == 200
        assert not any(each.done() for each in costly)
    assert {each.result().status_code for each in costly} == {400}


def test_a_template_that_is_always_costly_is_refused_at_start(servers, tiny, tmp_path):
    (path := tmp_path / "chat.jinja").write_text(COSTLY_TEMPLATES["memory"] + TEMPLATE)
    with pytest.raises(DraftwireError, match="the chat template is too costly"):
        servers.verifier(tiny, chat_template=path)


def test_workers_that_were_killed_are_replaced(plain):
    assert chat(plain).status_code == 200
    root = jobs.root_server.prepare()._process
    workers = [root, *root.children(recursive=True)]
    for worker in workers:
        worker.kill()
    eventually(lambda: not any(map(is_running, workers)))
    assert chat(plain).status_code == 200


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_a_worker_imports_neither_torch_nor_grpc():
    program = "import sys, draftwire_verifier.api.jobs; print({'torch', 'transformers', 'grpc'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


def test_uploads_share_one_total_and_have_a_deadline(strict):
    with upload(strict, 8 << 20, 5 << 20) as large:
        eventually(lambda: strict.metric("held_bytes") > 5 << 20)
        with upload(strict, 8 << 20, 4 << 20) as smaller:
            assert large.recv(12) == b"HTTP/1.1 429"
            assert chat(strict).status_code == 200
            assert smaller.recv(12) == b"HTTP/1.1 408"
    eventually(lambda: strict.metric("held_bytes") == 0)


def test_a_grpc_call_that_sends_no_request_ends(plain, strict):
    with grpc.insecure_channel(strict.address) as channel, ThreadPoolExecutor(1) as pool:
        call = channel.stream_unary("/draftwire.v1.VerifierService/Tokenize")
        ended = pool.submit(eventually, lambda: strict.registry.held.holds)
        with pytest.raises(grpc.RpcError) as caught:
            call(iter(lambda: ended.result() and eventually(lambda: not strict.registry.held.holds), True), timeout=20)
    assert "holds the most" in caught.value.details()


def test_requests_with_many_choices_leave_the_queue_open_to_others(strict):
    with ThreadPoolExecutor() as pool, engine_paused(strict.service.engine):
        many = pool.submit(chat, strict, n=24)
        eventually(lambda: strict.service.generations.requests)
        assert message(chat(strict, n=2)) == (429, "too many choices are waiting; try again later")
        assert message(chat(strict, n=25)) == (400, "n: a request makes at most 24 choices")
        single = pool.submit(chat, strict)
        eventually(lambda: len(strict.service.generations.requests) == 2)
        pool.shutdown(wait=False)
    assert many.result().status_code == single.result().status_code == 200


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (r'{"messages": [{"role": "user", "content": [{"type": "\ud83d"}]}]}', "content"),
        ('{"model": ' + "[" * 975 + "]" * 975 + "}", "nested too deeply"),
        ('{"%s": 1, "%s": 2}' % (("é" * 1_000_000,) * 2), "appears twice"),
    ],
    ids=["surrogate", "deep", "repeated key"],
)
@pytest.mark.parametrize("route", ["chat/completions", "messages"])
def test_odd_json_gets_a_short_clear_error(plain, route, body, expected):
    body = '{"max_tokens": 1, ' + body[1:]
    status, text = message(plain.http.post(f"/v1/{route}", content=body))
    assert status == 400 and expected in text and len(text) < 300


def test_a_gzip_body_is_read_and_other_encodings_are_named(plain):
    def post(content, encoding):
        return plain.http.post("/tokenize", content=content, headers={"Content-Encoding": encoding})

    body = json.dumps({"prompt": "a test"}).encode()
    assert post(gzip.compress(body), "gzip").json() == post(body, "identity").json()
    assert message(post(body, "br")) == (415, "the Content-Encoding 'br' is not supported; send gzip or none")
    assert "not valid gzip" in message(post(body, "gzip"))[1]
    assert post(gzip.compress(b" " * (9 << 20)), "gzip").status_code == 413


@pytest.mark.parametrize("method", ["GetInfo", "Generate", "Verify", "Tokenize", "Detokenize", "Describe", "Draft"])
def test_bad_protobuf_is_an_invalid_argument(plain, drafter, method):
    service, name = (drafter, "Drafter") if method in ("Describe", "Draft") else (plain, "Verifier")
    with grpc.insecure_channel(service.address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream(f"/draftwire.v1.{name}Service/{method}")(b"\xff\xff\xff", timeout=20))
    assert (caught.value.code().name, caught.value.details()) == ("INVALID_ARGUMENT", "a message is not valid protobuf")


def test_a_grpc_request_within_every_limit_is_read(plain):
    tools = [{"name": "f", "description": "x" * 1_000_000}]
    with pytest.raises(DraftwireError, match="maximum context length") as caught:
        plain.client.generate("x" * 2_000_000, tools=tools, prediction="x" * 1_000_000, regex="x" * 250_000)
    assert caught.value.code is Code.INVALID_ARGUMENT


def test_detokenize_keeps_its_limit(plain):
    limit = Limits.max_tokenize_tokens
    assert plain.http.post("/detokenize", json={"tokens": [70] * limit}).status_code == 200
    response = plain.http.post("/detokenize", json={"tokens": [70] * (limit + 1)})
    assert message(response) == (400, f"there are over {limit} tokens")
