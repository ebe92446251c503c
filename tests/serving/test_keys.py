"""Named keys: who may do what, what they share, and what the log says of them."""

import logging
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from draftwire import TLS, Client, DrafterClient, DraftwireError, draft, verify
from draftwire.fairness import scoped_salt
from draftwire.inputs.textfile import read_text
from draftwire.serving.keys import Caller, Keys
from draftwire.serving.security import Security
from draftwire.v1 import verifier_pb2, verifier_pb2_grpc
from draftwire_verifier.limits import Limits
from support.gate import GatedOps
from support.models import decoder_of
from support.servers import eventually

KEYS = "# The team.\nalice a-token\n\nbob\tb-token  # until May\nprometheus m-token metrics-only\n"
BODY = {"prompt": "private words", "max_tokens": 2}


@pytest.fixture(scope="module")
def team(shared, tiny, drafter):
    return shared.verifier(tiny, drafter, security=Security(KEYS))


@pytest.fixture
def lines(caplog):
    """Waits for the log's fields of the request with an id."""
    caplog.set_level(logging.INFO)

    def find(request_id, message="request"):
        records = (each for each in caplog.records if each.msg == message)
        return next((each.fields for each in records if each.fields["id"] == request_id), None)

    return lambda *arguments: eventually(lambda: find(*arguments))


def post(server, token, body=BODY, **headers):
    return server.http.post("/v1/completions", json=body, headers={"x-api-key": token, **headers})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_keys_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "keys").write_bytes(KEYS.replace("\n", newline).encode(encoding))
    keys = Keys(read_text(tmp_path / "keys"), "keys")
    found = [keys.find(token) for token in ("a-token", "b-token", "m-token", "alice", "")]
    assert found == [Caller("alice"), Caller("bob"), Caller("prometheus", True), None, None]


@pytest.mark.parametrize(("text", "token"), [("#secret\n", "#secret"), ("# ours\n a=b#c \n", "a=b#c")])
def test_one_token_has_no_name(text, token):
    assert Keys(text, "keys").find(token) == Caller()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (" \n# only a comment\n", "keys is empty"),
        ("alice secret\nsecret2", "keys:2: write NAME TOKEN"),
        ("alice secret\nbob secret", "keys:2: an earlier line has the same token"),
        ("alice secret metrics", "keys:1: write NAME TOKEN"),
        ("secret metrics-only", "keys:1: write NAME TOKEN"),
        ("alice: secret", "keys:1: a name has"),
        ('alice "secret"', "without quotes"),
        ("alice s\N{LATIN SMALL LETTER E WITH ACUTE}cret", "printable ASCII"),
    ],
)
def test_a_mistake_is_named_by_its_line_and_no_token_is_quoted(text, problem):
    with pytest.raises(DraftwireError, match=problem) as failure:
        Keys(text, "keys")
    assert "cret" not in failure.value.message


@given(st.sets(st.tuples(st.text("ab", max_size=2), st.text("ab\0", max_size=5)), min_size=40, max_size=80))
def test_no_salt_reaches_another_callers_prefixes(pairs):
    pairs |= {("", scoped_salt(*pair)) for pair in pairs}
    assert len({scoped_salt(*pair) for pair in pairs}) == len(pairs)
    assert scoped_salt("", "as before") == "as before"


def test_callers_share_no_prefix_on_either_service_and_are_counted_by_name(team, servers, tiny):
    prompt = list(range(10, 110))
    with Client(team.address, token="b-token") as bob, bob.verify() as stream:
        stream.send(verify.Open(1, prompt), verify.Step(1, [5]), verify.Close(1))
        assert [stream.receive(10).error for _ in range(3)] == [None] * 3
    body = {"prompt": prompt, "max_tokens": 9, "ignore_eos": True, "temperature": 0}
    answers = [post(team, token, body).json() for token in ("a-token", "a-token", "b-token")]
    assert [each["timings"]["cached_tokens"] for each in answers] == [0, 99, 99]
    assert all(each["speculation"]["drafted"] for each in answers)
    team.http.headers["x-api-key"] = "m-token"
    counts = {"prompt": 200, "cached": 99, "completion": 18, "verified": 0}
    eventually(
        lambda: counts == {kind: team.metric("caller_tokens_total", caller="alice", kind=kind) for kind in counts}
    )
    eventually(lambda: team.metric("caller_tokens_total", caller="bob", kind="verified") == 1)
    assert team.metric("caller_requests_total", caller="alice", outcome="ok") == 2
    del team.http.headers["x-api-key"]

    drafter, cached = servers.drafter(tiny, security=Security(KEYS)), []
    for token in ("a-token", "b-token", "a-token"):
        with DrafterClient(drafter.address, token=token) as client, client.draft(team.service.target) as stream:
            stream.send(draft.Open(1, prompt))
            cached.append(stream.receive(10).cached_tokens)
    assert cached[:2] == [0, 0] and cached[2] > 90


def test_refusals_are_logged_with_their_id_code_field_and_caller(team, lines):
    cases = [
        (post(team, "wrong-token"), {"status": 401, "code": "unauthenticated"}),
        (post(team, "m-token"), {"status": 403, "code": "permission_denied", "caller": "prometheus"}),
        (post(team, "b-token", origin="https://private.example"), {"status": 403, "field": "Origin"}),
        (post(team, "b-token", BODY | {"top_p": 7}), {"status": 400, "field": "top_p", "caller": "bob"}),
        (post(team, "b-token", BODY | {"model": "private"}), {"code": "not_found", "field": "model"}),
        (post(team, "b-token", {"prompt": "private " * 900}), {"code": "context_length_exceeded"}),
        (team.http.get(f"http://{team.addresses['metrics']}/metrics"), {"status": 401, "route": "/metrics"}),
    ]
    for response, expected in cases:
        fields = lines(response.headers["x-request-id"])
        assert expected.items() <= fields.items()
        assert "private" not in str(fields) and "-token" not in str(fields)
    with grpc.insecure_channel(team.address) as channel:
        for token, status in (("wrong", "UNAUTHENTICATED"), ("m-token", "PERMISSION_DENIED")):
            metadata = [("authorization", f"Bearer {token}"), ("x-request-id", status)]
            call = verifier_pb2_grpc.VerifierServiceStub(channel).Generate(
                verifier_pb2.GenerateRequest(), metadata=metadata
            )
            assert call.code().name == dict(call.initial_metadata())["x-request-id"] == lines(status)["status"]


def test_a_clients_id_reaches_both_logs_with_the_times(team, lines):
    body = BODY | {"max_tokens": 9, "ignore_eos": True}
    first, second = (post(team, "b-token", body, **{"x-request-id": "trace-7"}) for _ in range(2))
    assert first.headers["x-request-id"] == "trace-7" and first.json()["id"] != second.json()["id"]
    timings, fields = first.json()["timings"], lines("trace-7")
    assert 0 < timings["queue_seconds"] < timings["first_token_seconds"]
    for name in ("queue_seconds", "first_token_seconds", "cached_tokens"):
        assert fields[name] == round(timings[name], 3)
    assert lines("trace-7", "row")["tokens"] > 9
    assert len(post(team, "b-token", **{"x-request-id": 'a "b"'}).headers["x-request-id"]) == 32


def test_another_key_starts_at_once_behind_200_queued_requests(servers, tiny):
    gate, limits = GatedOps(), Limits(max_rows=8, max_waiting_requests=192)
    server = servers.verifier(tiny, decoder=decoder_of(tiny, gate), security=Security(KEYS), limits=limits)
    gate.allow(0)
    with Client(server.address, token="a-token") as alice, ThreadPoolExecutor(201) as pool:
        for number in range(200):
            pool.submit(alice.generate, [10 + number] * 30, max_tokens=400, ignore_eos=True)
        eventually(lambda: len(server.service.generations.requests) == 200)
        refused = post(server, "a-token")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        other = pool.submit(post, server, "b-token", {"prompt": [7] * 40, "max_tokens": 1})
        eventually(lambda: server.service.engine.queue._inbox.qsize() > 200 - len(server.service.engine.scheduler.rows))
        eventually(lambda: len(server.service.generations.requests) == 201)
        gate.allow(4)
        try:
            assert other.result(30).status_code == 200
        finally:
            alice.close()
            gate.open()


def test_keys_and_certificates_follow_their_files_and_broken_ones_change_nothing(servers, tiny, tmp_path, caplog):
    def issue(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "leaf")

    def works(ca, token):
        results = []
        with Client(server.address, token=token, tls=TLS(tmp_path / ca)) as client:
            try:
                results.append(bool(client.info()))
            except DraftwireError:
                results.append(False)
        with httpx.Client(verify=ssl.create_default_context(cafile=tmp_path / ca), trust_env=False) as http:
            try:
                results.append(
                    http.get(f"https://{server.addresses['http']}/v1/models", headers={"x-api-key": token}).is_success
                )
            except httpx.ConnectError:
                results.append(False)
        return results

    issue("old")
    (tmp_path / "keys").write_text("alice old-token")
    server = servers.verifier(
        tiny, security=Security(tmp_path / "keys", TLS(None, tmp_path / "leaf", tmp_path / "leaf"))
    )
    assert works("old", "old-token") == [True, True]
    (tmp_path / "keys").unlink()
    (tmp_path / "leaf").write_text((tmp_path / "leaf").read_text()[:300])
    eventually(lambda: "keeping the old keys" in caplog.text and "keeping the old certificates" in caplog.text)
    assert works("old", "old-token") == [True, True]
    issue("new")
    (tmp_path / "keys").write_text("alice new-token")
    eventually(lambda: works("new", "new-token") == [True, True])
    assert works("old", "new-token") == works("new", "old-token") == [False, False]


def test_a_verifier_reads_its_drafters_token_again_for_each_handshake(servers, tiny, tmp_path):
    (tmp_path / "token").write_text("stale")
    drafter = servers.drafter("ngram", security=Security("fresh"))
    verifier = servers.verifier(tiny, drafter, drafter_token_file=tmp_path / "token", wait_for_drafter=False)
    assert not verifier.client.info().drafters
    (tmp_path / "token").write_text("fresh\n")
    verifier.wait_for_drafters()


def test_a_removed_key_ends_its_open_streams_and_no_others(servers, tiny, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text(KEYS)
    verifier, drafter = (
        servers.verifier(tiny, security=Security(keys)),
        servers.drafter("ngram", security=Security(keys)),
    )

    def streams_of(token):
        client = servers.enter_context(Client(verifier.address, token=token))
        drafts = servers.enter_context(DrafterClient(drafter.address, token=token)).draft(client.info().target)
        return [(servers.enter_context(client.verify()), verify.Open), (servers.enter_context(drafts), draft.Open)]

    def opens_row(stream, command, row):
        stream.send(command(row, [5, 6]))
        return stream.receive(30).row == row

    removed, kept = streams_of("a-token"), streams_of("b-token")
    assert all(opens_row(*each, 1) for each in removed + kept)
    keys.write_text("bob b-token")
    eventually(lambda: all(each.host.settings.security.caller_names == {"bob"} for each in (verifier, drafter)))
    for each in removed:
        with pytest.raises(DraftwireError) as caught:
            opens_row(*each, 2)
        assert caught.value.code.name == "UNAUTHENTICATED"
    assert all(opens_row(*each, 2) for each in kept)
