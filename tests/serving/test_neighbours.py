"""Web pages and silent sockets, which reach a port without being its clients."""

import contextlib
import resource
import socket
from http.client import HTTPConnection

import httpx
import pytest

from draftwire import Client, DraftwireError
from draftwire.inputs.address import Address
from draftwire.serving import host
from draftwire.serving.security import Security
from support.servers import engine_paused

BODY = {"prompt": "x", "max_tokens": 2}
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key, content-type"}


def post(server, **headers):
    return server.http.post(f"{server.url}/v1/completions", json=BODY, headers=headers)


def test_a_page_from_elsewhere_is_refused_and_our_own_is_not(plain):
    port, before = Address.parse(plain.addresses["http"]).port, plain.metric("http_refusals_total", status="403")
    assert post(plain).status_code == post(plain, origin=plain.url).status_code == 200
    assert post(plain, origin=f"http://localhost:{port}", host=f"localhost:{port}").status_code == 200
    assert post(plain, origin="https://proxy.example", host="proxy.example").status_code == 200
    foreign = ["https://other.example", "null", "", f"http://127.0.0.1:{port + 1}", f"{plain.url}.other.example"]
    refusals = [post(plain, origin=origin) for origin in foreign]
    refusals.append(post(plain, origin=f"http://rebound.example:{port}", host=f"rebound.example:{port}"))
    refusals.append(plain.http.options(f"{plain.url}/v1/completions", headers={"origin": foreign[0], **PREFLIGHT}))
    for refusal in refusals:
        assert refusal.status_code == 403 and "--cors-origin" in refusal.json()["error"]["message"]
        assert "access-control-allow-origin" not in refusal.headers
    assert plain.metric("http_refusals_total", status="403") == before + len(refusals)


def test_an_allowed_origin_gets_a_preflight_without_the_token_and_nothing_else(servers, tiny):
    server, origin = (
        servers.verifier(tiny, security=Security("s3cret", None, ["HTTPS://App.example:443/"])),
        "https://app.example",
    )
    preflight = server.http.options(f"{server.url}/v1/completions", headers={"origin": origin, **PREFLIGHT})
    assert preflight.is_success and "x-api-key" in preflight.headers["access-control-allow-headers"]
    for headers, status in (({}, 401), ({"x-api-key": "wrong"}, 401), ({"x-api-key": "s3cret"}, 200)):
        answer = post(server, origin=origin, **headers)
        assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, origin)
    assert post(server, origin="https://other.example", authorization="Bearer s3cret").status_code == 403
    assert server.http.get(f"{server.url}/").status_code != 401
    assert server.http.get(f"http://{server.addresses['metrics']}/").status_code == 401


@pytest.mark.parametrize("origin", ["app.example", "https://app.example/chat", "https://*.example", ""])
def test_an_origin_that_no_browser_would_send_is_a_mistake(origin):
    with pytest.raises(DraftwireError, match="is not an origin"):
        Security(cors_origins=[origin])


@contextlib.contextmanager
def sockets(address, count, first_words=b""):
    with contextlib.ExitStack() as stack:
        opened = [stack.enter_context(socket.create_connection(Address.parse(address), 10)) for _ in range(count)]
        for each in opened:
            with contextlib.suppress(OSError):
                each.sendall(first_words)
        yield opened


def health(connection):
    connection.request("GET", "/health")
    answer = connection.getresponse()
    answer.read()
    return answer.status


def cut(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.fixture
def limit_of_eight(servers, tiny, monkeypatch):
    monkeypatch.setattr(host, "max_connections", lambda port: 8)
    return servers.verifier(tiny)


def test_the_oldest_silent_connection_is_dropped_and_never_one_that_is_being_answered(limit_of_eight):
    server = limit_of_eight
    with engine_paused(server.service.engine):
        waiting = httpx.Client(trust_env=False, base_url=server.url)
        answer = waiting.send(
            waiting.build_request("POST", "/v1/completions", json=BODY | {"stream": True}), stream=True
        )
        half = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n{"
        for first_words in (b"", b"GET /", half):
            with sockets(server.addresses["http"], 30, first_words) as silent:
                assert server.http.get(f"{server.url}/health").status_code == 200
                assert cut(silent[0])
    assert answer.read().endswith(b"data: [DONE]\n\n")
    waiting.close()


def test_silent_sockets_do_not_cost_a_client_its_connection_between_requests(limit_of_eight):
    address = limit_of_eight.addresses["http"]
    with contextlib.closing(HTTPConnection(address, timeout=10)) as client:
        assert health(client) == 200
        with sockets(address, 30) as silent:
            assert cut(silent[22])  # the server has seen all 30
            assert health(client) == 200


def test_idle_clients_do_not_displace_a_new_connection(limit_of_eight):
    address = limit_of_eight.addresses["http"]
    with contextlib.ExitStack() as stack:
        idle, new = (
            [stack.enter_context(contextlib.closing(HTTPConnection(address, timeout=10))) for _ in range(count)]
            for count in (8, 4)
        )
        assert [health(client) for client in idle] == [200] * 8
        for client in new:
            client.connect()
        assert cut(idle[3].sock)  # the server has seen all four
        assert [health(client) for client in new] == [200] * 4


@pytest.mark.slow
def test_every_port_answers_with_more_silent_sockets_than_open_files(servers, tiny):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    ports = [f"--{name}=127.0.0.1:0" for name in ("listen", "http-listen", "metrics-listen")]
    limited = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "sh"]
    server = servers.command(["verifier", "--model", tiny, "--threads=1", *ports], launcher=limited).wait()
    with sockets(server.addresses["http"], 1100), sockets(server.addresses["metrics"], 1100):
        with Client(server.address) as client:
            assert client.generate("x", max_tokens=2).token_ids
            with sockets(server.address, 1100):
                assert post(server).status_code == 200 and server.metric("requests_total") == 2
                assert client.generate("x", max_tokens=2).token_ids
        assert not [record for record in server.log_records() if record["level"] == "error"]
