"""Services on the networks and in the environments that deployments have."""

import contextlib
import shutil
import socket
import subprocess

import pytest
import trustme

from draftwire import TLS, Client, DrafterClient, DraftwireError
from draftwire.serving.listeners import _bind
from draftwire.serving.origins import Origins
from draftwire.serving.security import Security
from draftwire_cli.pair import reserve_address
from draftwire_cli.services.variables import check_variables
from support.servers import ANY_PORT, eventually

KUBERNETES = {
    "DRAFTWIRE_PORT": "tcp://10.0.0.7:50051",
    "DRAFTWIRE_SERVICE_PORT_GRPC": "50051",
    "DRAFTWIRE_VERIFIER_PORT": "tcp://10.0.0.8:50051",
    "DRAFTWIRE_VERIFIER_PORT_50051_TCP_ADDR": "10.0.0.8",
    "DRAFTWIRE_VERIFIER_SERVICE_HOST": "10.0.0.8",
    "DRAFTWIRE_DRAFTER_SERVICE_PORT": "50052",
}
FREE_PORTS = [f"--{port}={ANY_PORT}" for port in ("listen", "http-listen", "metrics-listen")]


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("VERIFIER_TOKEN", "", "set but empty"),
        ("VERIFIER_TOKEN_FILE", "", "set but empty"),
        ("VERIFIER_TLS_CLIENT_CA", " ", "set but empty"),
        ("VERIFIER_API_KEY", "secret", r"DRAFTWIRE_VERIFIER_TOKEN\?"),
        ("VERIFIER_KV_BUGDET", "1GB", r"DRAFTWIRE_VERIFIER_KV_BUDGET\?"),
        ("VERIFIER_MAX_MODEL_LEN", "9", r"DRAFTWIRE_VERIFIER_MAX_CONTEXT\?"),
        ("VERIFIER_PORT", "8080", r"DRAFTWIRE_VERIFIER_HTTP_LISTEN\?"),
    ],
)
def test_a_variable_that_would_be_ignored_stops_the_start(name, value, problem):
    with pytest.raises(DraftwireError, match=f"DRAFTWIRE_{name} is .*{problem}"):
        check_variables({f"DRAFTWIRE_{name}": value}, ["verifier"])


def test_other_variables_are_named_and_those_of_kubernetes_pass(caplog):
    check_variables(KUBERNETES | {"DRAFTWIRE_TOKEN": "", "DRAFTWIRE_DRAFTER_KV_BUDGET": "1"}, ["verifier", "drafter"])
    assert not caplog.text
    check_variables({"DRAFTWIRE_API_KEY": "secret"}, ["verifier"])
    assert "did you mean DRAFTWIRE_VERIFIER_TOKEN?" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("origin", "host", "has_keys", "is_admitted"),
    [
        ("http://rebound.example:8000", "rebound.example:8000", False, False),
        ("http://rebound.example:8080", "127.0.0.1:8000", False, False),
        ("http://localhost.example", "localhost.example", False, False),
        ("http://llm.example:8080", "127.0.0.1:8000", True, True),
        ("https://llm.example", "draftwire", False, True),
        ("http://localhost:8080", "127.0.0.1:8000", False, True),
        ("http://192.168.1.9:8000", "192.168.1.9:8000", False, True),
        ("http://workstation:8000", "workstation:8000", False, True),
        ("http://workstation.local", "workstation.local", False, True),
    ],
)
def test_our_page_works_behind_a_proxy_and_a_rebound_name_nowhere(origin, host, has_keys, is_admitted):
    headers = {"origin": origin, "host": host, "x-requested-with": "draftwire"}
    with contextlib.nullcontext() if is_admitted else pytest.raises(DraftwireError, match="--cors-origin"):
        Origins([], has_keys).check(headers)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_a_port_on_all_addresses_answers_ipv4_too():
    with _bind("[::]:0", "--listen") as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), 5).close()


def test_a_client_trusts_the_roots_that_openssl_does(servers, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "leaf")
    drafter = servers.drafter("ngram", security=Security(None, TLS(None, tmp_path / "leaf", tmp_path / "leaf")))
    monkeypatch.delenv("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", raising=False)
    with DrafterClient(drafter.address, tls=TLS()) as client, pytest.raises(DraftwireError, match="unavailable"):
        client.describe()
    for variable, file in (("SSL_CERT_FILE", "ca.pem"), ("SSL_CERT_DIR", "0123abcd.0")):
        authority.cert_pem.write_to_path(tmp_path / file)
        with monkeypatch.context() as patch:
            patch.setenv(variable, str(tmp_path / file if variable.endswith("FILE") else tmp_path))
            with DrafterClient(drafter.address, tls=TLS()) as client:
                assert client.describe().model == "ngram"


@pytest.mark.slow
def test_serve_keeps_its_drafter_for_its_verifier_and_needs_no_writable_folder(servers, tiny, tiny_draft, tmp_path):
    mounts = "for mount in $(findmnt -rno TARGET); do mount -o remount,bind,ro $mount 2>/dev/null; done"
    launcher = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        f'{mounts}; ! mktemp 2>/dev/null && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*launcher, "true"]).returncode:
        pytest.skip("this user cannot have a read-only view of the file system")
    (tmp_path / "keys").write_text("alice a-token\nprometheus m-token metrics-only")
    link, metrics = reserve_address(), reserve_address()
    variables = KUBERNETES | {"DRAFTWIRE_DRAFTER_LISTEN": link, "DRAFTWIRE_DRAFTER_METRICS_LISTEN": metrics}
    flags = ["--draft-model", tiny_draft, "--fixed-depth", "--token-file", str(tmp_path / "keys"), *FREE_PORTS]
    server = servers.command(["serve", tiny, *flags], variables, launcher).wait()
    with Client(server.address, token="a-token") as client:
        eventually(
            lambda: (
                client.generate("x", max_tokens=20, regex="[a-z]{99}").speculation.drafted and client.info().drafters
            )
        )
    for token in (None, "a-token", "m-token"):
        with DrafterClient(link, token=token) as client, pytest.raises(DraftwireError, match="bearer token"):
            client.describe()
    assert server.http.get(f"http://{metrics}/metrics").status_code == 401
    assert server.http.get(f"http://{metrics}/metrics", headers={"x-api-key": "m-token"}).status_code == 200
