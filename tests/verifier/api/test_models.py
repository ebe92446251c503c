"""Several models behind one address."""

import gc
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from draftwire import Client, DraftwireError
from draftwire.errors import Code
from draftwire.verify import Open
from draftwire_cli.services.config import VerifierConfig
from draftwire_cli.services.memory import BudgetFlags, DeviceMemory, ModelShares, host_memory
from draftwire_verifier.api import models as registry
from draftwire_verifier.limits import Limits
from support.models import write_model
from support.servers import engine_paused, eventually

PORTS = [f"--{name}=127.0.0.1:0" for name in ("listen", "http-listen", "metrics-listen")]
GIB = 1 << 30


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("zweites Modell ä"), seed=1)


@pytest.fixture(scope="module")
def third(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("third"), seed=2)


def room_for(count):
    """Return budgets with which so many models fit in this machine's memory, and no more."""
    return {"kv_budget": int(0.8 * host_memory() / (count + 0.5)), "prefix_budget": 0}


def loaded(server):
    return [card["loaded"] for card in server.http.get("/v1/models").json()["data"]]


def chat(server, model):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body)


def text(server, model):
    return chat(server, model).json()["choices"][0]["message"]["content"]


def test_each_model_loads_on_its_first_request_and_answers_by_name_as_it_would_alone(servers, plain, tiny, second):
    server = servers.verifier(tiny, other_model=[second], served_model_name=["first", "*"])
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["first", second]
    assert loaded(server) == [False, False]
    expected = text(servers.verifier(second), second)
    assert text(server, second) == expected != text(plain, tiny)  # a name wins over the first model's pattern
    assert loaded(server) == [False, True]
    assert text(server, "anything") == text(server, None) == text(plain, tiny)
    with Client(server.address, model=second) as client:
        assert client.generate("Hi", max_tokens=8).text == expected
        assert (client.info().target.model, client.info().models) == (second, ("first", second))
    assert server.client.info().target.model == tiny
    assert [server.metric("generation_tokens_total", model_name=name) for name in (tiny, second)] == [16, 16]
    assert server.metric("model_loaded") == 2


def test_an_unknown_name_loads_nothing_and_suggests_a_near_one(servers, plain, tiny, second):
    server = servers.verifier(tiny, other_model=[second])
    refused = chat(server, second + "x")
    assert refused.status_code == 404 and f"did you mean {second!r}" in refused.json()["error"]["message"]
    assert chat(server, 5).status_code == 400
    for each in (server, plain):
        with Client(each.address, model="nothing") as client, pytest.raises(DraftwireError) as caught:
            client.generate("Hi")
        assert caught.value.code is Code.NOT_FOUND
    assert loaded(server) == [False, False]


def test_the_least_recently_used_model_is_unloaded(servers, tiny, second, third):
    server = servers.verifier(tiny, other_model=[second, third], **room_for(2))
    answers = [text(server, name) for name in (tiny, second, tiny, third)]
    assert loaded(server) == [True, False, True]
    assert server.metric("generation_tokens_total", model_name=second) == 8
    assert text(server, second) == answers[1] and loaded(server) == [False, True, True]


def hold_on_a_thread(server):
    threading.Timer(0.5, id, [server.registry.models[0].verifier]).start()


def leave_a_stream(server):
    with server.http.stream("POST", "/v1/completions", json={"prompt": "Hi", "max_tokens": 200, "stream": True}) as got:
        next(got.iter_lines())


def leave_a_grpc_stream(server):
    pieces = server.client.stream("Hi", max_tokens=200, ignore_eos=True)
    next(pieces)
    pieces.close()


def leave_a_verify_row(server):
    with server.client.verify() as stream:
        stream.send(Open(1, [5, 6]))
        stream.receive(30)


def be_refused(server):
    assert server.http.post("/v1/completions", json={"prompt": [10**9]}).status_code == 400
    with pytest.raises(DraftwireError):
        server.client.generate([10**9])


def draft(server):
    eventually(lambda: server.client.info().drafters)
    assert server.client.generate("Hi", max_tokens=20).speculation.drafted > 0


@pytest.mark.parametrize(
    "last_use", [hold_on_a_thread, leave_a_stream, leave_a_grpc_stream, leave_a_verify_row, be_refused, draft]
)
def test_the_weights_of_an_unloaded_model_are_freed_before_the_next_model_loads(
    servers, tiny, tiny_draft, second, tmp_path, monkeypatch, last_use
):
    flags = room_for(1) | {"prefix_budget": 1 << 20, "checkpoint_dir": tmp_path}
    server = servers.verifier(tiny, servers.drafter(tiny_draft), other_model=[second], **flags)
    first, other = server.registry.models
    text(server, tiny)
    weights = weakref.ref(first.verifier.intake.model)
    load, was_freed = other.loader.load, []
    monkeypatch.setattr(other.loader, "load", lambda: (was_freed.append(weights() is None), load())[1])
    last_use(server)
    gc.disable()
    try:
        text(server, second)
    finally:
        gc.enable()
    assert was_freed == [True]


def test_a_model_that_is_answering_is_not_unloaded(servers, plain, tiny, second):
    server = servers.verifier(tiny, other_model=[second], **room_for(1))
    text(server, tiny)
    first, other = server.registry.models
    with ThreadPoolExecutor() as pool:
        with engine_paused(first.verifier.engine):
            running = pool.submit(text, server, tiny)
            eventually(lambda: first.num_requests)
            waiting = pool.submit(chat, server, second)
            eventually(lambda: other.nbytes)
            assert loaded(server) == [True, False] and not waiting.done()
        assert running.result() == text(plain, tiny) and waiting.result().status_code == 200
    assert loaded(server) == [False, True]


def test_a_wait_for_memory_ends_with_a_refusal(servers, tiny, second):
    server = servers.verifier(tiny, other_model=[second], limits=Limits(max_memory_wait_seconds=0), **room_for(1))
    with server.client.verify() as stream:
        stream.send(Open(1, [5, 6]))
        stream.receive(30)
        refused = chat(server, second)
    assert refused.status_code == 503 and "memory is short" in refused.text and loaded(server) == [True, False]


@pytest.mark.parametrize("lost", ["config.json", "model.safetensors"])
def test_a_model_that_fails_to_load_costs_only_its_own_requests(servers, tiny, second, tmp_path, monkeypatch, lost):
    monkeypatch.setattr(registry, "_RETRY_SECONDS", 0.5)
    broken = shutil.copytree(second, tmp_path / "broken")
    (broken / lost).write_text("{")
    server = servers.verifier(tiny, other_model=[str(broken)])
    refused = chat(server, str(broken))
    assert refused.status_code == 503 and lost in refused.json()["error"]["message"]
    assert chat(server, tiny).status_code == server.http.get("/health").status_code == 200
    assert server.metric("model_load_failures_total") == 1
    shutil.copy(f"{second}/{lost}", broken)
    eventually(lambda: chat(server, str(broken)).status_code == 200)


def test_two_models_cannot_share_a_name(servers, tiny, second):
    with pytest.raises(DraftwireError, match="two models have the name"):
        servers.verifier(tiny, other_model=[second], served_model_name=[second])


@pytest.mark.parametrize(
    ("weights", "shares"), [([1, 3], [7.5, 9.5]), ([5, 5, 5], [8.5, 8.5, 8.5]), ([10, 3, 1], [17, 17 / 3, 17 / 5])]
)
def test_models_share_the_memory_without_exceeding_it(weights, shares):
    divided = ModelShares(DeviceMemory(0, 0))
    divided.capacity = 17 * GIB
    for index, size in enumerate(weights):
        divided.add(str(index), size * GIB, False, BudgetFlags.parse(VerifierConfig(model="")))
    assert [divided.total_bytes(str(index)) / GIB for index in range(len(weights))] == pytest.approx(shares)
    assert all(divided.cache_bytes(str(index)) >= 2 * GIB for index in range(len(weights)))


@pytest.mark.slow
def test_serve_starts_and_stops_each_models_drafter_with_it(servers, plain, tiny, tiny_draft, second):
    budgets = [f"--{name.replace('_', '-')}={size}" for name, size in room_for(1).items()]
    flags = ["--draft-model", tiny_draft, "--fixed-depth", "--draft-timeout=inf", *PORTS, *budgets]
    served = servers.command(["serve", tiny, second, *flags]).wait()

    def drafter_targets():
        arguments = [
            argument for child in psutil.Process(served.process.pid).children() for argument in child.cmdline()
        ]
        return [each.removeprefix("--target=") for each in arguments if each.startswith("--target=")]

    assert drafter_targets() == []
    for name in (tiny, second, tiny):
        with Client(served.address, model=name) as client:
            eventually(lambda: client.info(timeout=60).drafters, 60)
            answer = client.generate("Hi", max_tokens=30)
        assert answer.speculation.drafted > 0
        assert "no drafts" not in served.log.read_text()  # a drafter that has yet to start is no cause for a warning
        eventually(lambda name=name: drafter_targets() == [name])
    assert answer.token_ids == plain.client.generate("Hi", max_tokens=30).token_ids
    served.disconnect()
    served.process.terminate()
    assert served.process.wait(60) == 0


def test_the_ports_are_bound_before_torch_is_imported():
    check = (
        "import sys, draftwire_cli.services.loaders, draftwire_verifier.api.service; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
