"""The shipped nginx configuration, with real verifiers behind it."""

import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftwire import Client, Code, DraftwireError, verify
from support.nginx import start_nginx
from support.servers import ROOT, eventually

BODY = {"prompt": "Go on.", "max_tokens": 24, "temperature": 0, "ignore_eos": True}


@pytest.mark.slow
def test_a_key_rotation_and_an_upgrade_of_both_verifiers_lose_no_request(servers, plain, tiny, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("ci old-token\n" + "".join(f"user{number} token{number}\n" for number in range(4)))
    at = start_nginx(servers, tmp_path, (ROOT / "deploy/nginx.conf").read_text())

    def start(number):
        ports = ["--listen", at[f"5006{number}"], "--http-listen", at[f"800{number}"], "--metrics-listen", "off"]
        flags = ["--model", tiny, "--threads", "1", "--token-file", str(keys), "--drain-delay", "1"]
        return servers.command(["verifier", *ports, *flags])

    with Client(at["50050"]) as client, pytest.raises(DraftwireError) as failure:
        client.info()
    assert failure.value.code is Code.UNAVAILABLE
    verifiers = [each.wait() for each in (start(1), start(2))]
    expected = plain.client.generate("Go on.", raw=True, max_tokens=24, ignore_eos=True).text
    tokens = ["old-token", *(f"token{number}" for number in range(4))]
    answered, done = [], threading.Event()

    def over_grpc(token):
        with Client(at["50050"], token=token) as client:
            return client.generate("Go on.", raw=True, max_tokens=24, ignore_eos=True).text

    def over_http(token):
        response = plain.http.post(f"http://{at['8080']}/v1/completions", json=BODY, headers={"x-api-key": token})
        return response.raise_for_status().json()["choices"][0]["text"]

    def load(ask):
        for turn in itertools.count():
            if done.is_set():
                return
            answered.append(ask(tokens[turn % len(tokens)]))

    def let_run(count):
        wanted = len(answered) + count
        eventually(lambda: len(answered) >= wanted or any(each.done() for each in loads), 120)

    def status_everywhere(token):
        return {each.http.get("/v1/models", headers={"x-api-key": token}).status_code for each in verifiers}

    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(load, ask) for ask in (over_grpc, over_http) * 2]
        try:
            keys.write_text(keys.read_text() + "ci new-token\n")
            eventually(lambda: status_everywhere("new-token") == {200})
            tokens[0] = "new-token"
            let_run(100)
            keys.write_text(keys.read_text().replace("ci old-token\n", ""))
            eventually(lambda: status_everywhere("old-token") == {401})
            for number, old in enumerate(verifiers, start=1):
                old.process.send_signal(signal.SIGTERM)
                assert old.process.wait(60) == 0
                assert any(each.get("route") == "Generate" for each in old.log_records())
                start(number).wait()
                let_run(200)
        finally:
            done.set()
    for each in loads:
        each.result()
    print(f"{len(answered)} requests")
    assert len(answered) >= 500 and set(answered) == {expected}
    with Client(at["50050"], token="new-token") as client, client.verify() as stream:
        for row in (1, 2):
            stream.send(verify.Open(row, [5]))
            assert stream.receive(10).error is None
