"""Tokens and TLS on every route, and users' text kept out of logs and labels."""

import json
import logging
import shutil
import ssl

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from draftwire import TLS, Client, Code, DrafterClient, DraftwireError, draft, verify
from draftwire.channels import Endpoint
from draftwire.serving.logs import _Formatter
from draftwire.serving.security import Security
from draftwire.sources.files import ModelFiles
from support.servers import eventually, one_line_error, run_draftwire

BODY = {"messages": [{"role": "user", "content": "x"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """Files that one CA signed, and the same from a stranger."""
    found = []
    for _ in range(2):
        folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
        leaf = authority.issue_cert("127.0.0.1")
        for name, pem in (("ca", authority.cert_pem), ("cert", leaf.cert_chain_pems[0]), ("key", leaf.private_key_pem)):
            pem.write_to_path(folder / name)
        found.append(TLS(folder / "ca", folder / "cert", folder / "key"))
    return found


def outcomes(verifier, drafter, target, token, tls):
    """What becomes of a call to each RPC and route."""

    def stream(opened, command):
        with opened:
            opened.send(command)
            opened.receive(10)

    def generic(address, call):
        endpoint = Endpoint(address, token, tls)
        with endpoint.channel() as channel, endpoint.errors():
            call(channel, endpoint.metadata)

    def reflect(channel, metadata):
        request = reflection_pb2.ServerReflectionRequest(list_services="")
        list(reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(iter([request]), metadata=metadata))

    def check(channel, metadata):
        health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), metadata=metadata)

    def fetch(address, route, body=None):
        context = ssl.create_default_context(cafile=tls and tls.ca)
        if tls and tls.cert:
            context.load_cert_chain(tls.cert, tls.key)
        with httpx.Client(
            verify=context, trust_env=False, headers={"Authorization": f"Bearer {token}"} if token else {}
        ) as http:
            try:
                status = http.request(
                    "POST" if body else "GET", f"http{'s' * bool(tls)}://{address}{route}", json=body
                ).status_code
            except (httpx.TransportError, ssl.SSLError):
                raise DraftwireError("no connection", Code.UNAVAILABLE) from None
        if status != 200:
            raise DraftwireError(str(status), Code.UNAUTHENTICATED if status == 401 else Code.UNKNOWN)

    results = {}
    with (
        Client(verifier.address, token=token, tls=tls) as client,
        DrafterClient(drafter.address, token=token, tls=tls) as other,
    ):
        front = verifier.addresses["http"]
        calls = {
            "GetInfo": client.info,
            "Generate": lambda: client.generate("x", max_tokens=1),
            "Verify": lambda: stream(client.verify(), verify.Open(1)),
            "Describe": other.describe,
            "Draft": lambda: stream(other.draft(target), draft.Open(1, [5])),
            "chat": lambda: fetch(front, "/v1/chat/completions", BODY),
            "completions": lambda: fetch(front, "/v1/completions", {"prompt": "x"}),
            "models": lambda: fetch(front, "/v1/models"),
            "HTTP health": lambda: fetch(front, "/health"),
        }
        for name, server in (("verifier", verifier), ("drafter", drafter)):
            calls[f"{name} reflection"] = lambda server=server: generic(server.address, reflect)
            calls[f"{name} metrics"] = lambda server=server: fetch(server.addresses["metrics"], "/metrics")
            calls[f"{name} health"] = lambda server=server: generic(server.address, check)
        for name, call in calls.items():
            try:
                call()
                results[name] = "ok"
            except DraftwireError as error:
                results[name] = error.code.name
    return results


@pytest.mark.parametrize("mode", ["plaintext", "tls", "mutual"])
def test_only_health_answers_without_the_token_and_nothing_without_trust(servers, tiny, certificates, mode):
    ours, strangers = certificates
    served = {"plaintext": None, "tls": TLS(None, ours.cert, ours.key), "mutual": ours}[mode]
    trusted = {"plaintext": None, "tls": TLS(ours.ca), "mutual": ours}[mode]
    security, target = Security("open-sesame", served), ModelFiles.open(tiny).as_target()
    drafter = servers.drafter(tiny, security=security)
    verifier = servers.verifier(tiny, drafter, security=security, drafter_token="open-sesame", drafter_tls=trusted)
    with Client(verifier.address, token="open-sesame", tls=trusted) as client:
        assert client.generate("x", max_tokens=9, ignore_eos=True).speculation.accepted > 0
    assert set(outcomes(verifier, drafter, target, "open-sesame", trusted).values()) == {"ok"}
    for token in (None, "open-sesam", "open-sesame2"):
        for name, outcome in outcomes(verifier, drafter, target, token, trusted).items():
            assert outcome == ("ok" if "health" in name else "UNAUTHENTICATED"), name
    untrusted = [None, TLS(strangers.ca, ours.cert, ours.key)] * bool(served)
    untrusted += [TLS(ours.ca), TLS(ours.ca, strangers.cert, strangers.key)] * (mode == "mutual")
    for tls in untrusted:
        assert set(outcomes(verifier, drafter, target, "open-sesame", tls).values()) == {"UNAVAILABLE"}


def test_secrets_come_from_files_and_variables_and_no_text_reaches_logs_or_labels(
    servers, tiny, certificates, tmp_path
):
    ours = certificates[0]
    (tmp_path / "token").write_text("front-secret\r\n")
    files = ["--tls-cert", ours.cert, "--tls-key", ours.key]
    drafter = servers.process(
        "drafter",
        "--model",
        "ngram",
        "--log-level",
        "debug",
        *files,
        "--tls-client-ca",
        ours.ca,
        environment={"DRAFTWIRE_DRAFTER_TOKEN": "link-secret"},
    ).wait()
    link = [
        "--drafter",
        drafter.address,
        "--drafter-tls-ca",
        ours.ca,
        "--drafter-tls-cert",
        ours.cert,
        "--drafter-tls-key",
        ours.key,
    ]
    flags = ["--model", tiny, "--log-level", "debug", "--token-file", tmp_path / "token", *files, *link]
    verifier = servers.process(
        "verifier", *flags, environment={"DRAFTWIRE_VERIFIER_DRAFTER_TOKEN": "link-secret"}
    ).wait()
    with Client(verifier.address, token="front-secret", tls=TLS(ours.ca)) as client:
        eventually(lambda: client.info().drafters)
        client.generate("a private prompt", max_tokens=9, cache_salt="private salt", stop=["private stop"])
        for options in ({"regex": "private("}, {"adapter": "private"}):
            with pytest.raises(DraftwireError):
                client.generate("private", **options)
    asked = ["generate", "private", "--address", verifier.address, "--tls-ca", ours.ca, "--max-tokens", 2]
    assert run_draftwire(*asked, environment={"DRAFTWIRE_TOKEN": "front-secret"}).returncode == 0
    assert "bearer token" in one_line_error(run_draftwire(*asked))
    assert run_draftwire("health", verifier.address, "--tls-ca", ours.ca).returncode == 0
    metrics = verifier.http.get(
        f"https://{verifier.addresses['metrics']}/metrics", headers={"Authorization": "Bearer front-secret"}
    ).text
    assert "draftwire_drafter_info{" in metrics
    for text in (metrics, verifier.log.read_text(), drafter.log.read_text()):
        assert not any(word in text for word in ("private", "front-secret", "link-secret"))
    (settings,) = (record for record in verifier.log_records() if record["message"] == "settings")
    assert (settings["token"], settings["exact"], settings["max_draft_tokens"]) == (True, True, 6)


def test_a_bad_certificate_stops_start_up_with_one_line(certificates):
    result = run_draftwire(
        "drafter", "--model", "ngram", "--tls-cert", certificates[0].cert, "--tls-key", certificates[1].key
    )
    assert "cannot use the TLS files" in one_line_error(result)


def test_no_code_from_a_model_folder_runs(servers, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "m")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name, entry in (
        ("config", {"AutoConfig": "custom.C"}),
        ("tokenizer_config", {"AutoTokenizer": ["custom.T", "custom.T"]}),
    ):
        file = folder / f"{name}.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": entry}))
    assert servers.verifier(str(folder)).client.generate("x", max_tokens=1).token_ids
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("as_json", [False, True])
def test_a_peers_text_cannot_forge_a_log_line(as_json):
    record = logging.LogRecord("draftwire", logging.WARNING, "", 0, "refused: %s", ("a\n2026 info \x1b[2J",), None)
    line = _Formatter("verifier", as_json).format(record)
    assert line.isprintable() and "2026 info" in line


def test_an_unreadable_message_ends_only_its_own_call(pair, drafter):
    for server, method in ((pair, "VerifierService/Verify"), (drafter, "DrafterService/Draft")):
        with grpc.insecure_channel(server.address) as channel, pytest.raises(grpc.RpcError) as failure:
            list(channel.stream_stream(f"/draftwire.v1.{method}")(iter([b"\xff\xff\xff"]), timeout=10))
        assert failure.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert pair.client.generate("x", max_tokens=9, ignore_eos=True).speculation.drafted > 0
