"""Several drafters behind one verifier, and several verifiers on one drafter."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from draftwire import TLS, Code, DrafterClient
from draftwire.draft import Advance, Failure, Open, Path, Ready
from draftwire.inputs.address import Address
from draftwire.serving.security import Security
from draftwire.sources.files import ModelFiles
from draftwire_cli.pair import reserve_address
from draftwire_drafter.engine import MAX_GROUP_ROWS
from support.servers import engine_paused, eventually, send_to_paused_engine

NAME = "drafters.test"


@pytest.fixture
def dns(monkeypatch):
    """The loopback addresses that NAME has. No other name is touched."""
    hosts, real = [], socket.getaddrinfo

    def resolve(host, port, *arguments, **named):
        if host != NAME:
            return real(host, port, *arguments, **named)
        if not hosts:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (each, port)) for each in hosts]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return hosts


def connected(verifier):
    return {
        s.labels["drafter"].partition(":")[0] for s in verifier.metric_samples() if s.name == "draftwire_drafter_info"
    }


def test_three_verifiers_lose_nothing_while_both_drafters_are_replaced(servers, plain, tiny, tiny_draft, dns):
    port = Address.parse(reserve_address()).port

    def start(host):
        drafter = servers.drafter(tiny_draft, listen=f"{host}:{port}")
        dns.append(host)
        return drafter

    drafters = {host: start(host) for host in ("127.0.0.2", "127.0.0.3")}
    verifiers = [servers.verifier(tiny, f"{NAME}:{port}").wait_for_drafters(2) for _ in range(3)]
    requests = [
        {"max_tokens": 60, "ignore_eos": True, "temperature": seed % 2 * 0.8, "seed": seed} for seed in range(8)
    ]
    expected = [plain.client.generate([9, 10 + options["seed"]], **options).token_ids for options in requests]
    done = threading.Event()

    def load(worker):
        count = 0
        while not done.is_set():
            count += 1
            seed = (worker + count) % len(requests)
            assert verifiers[worker % 3].client.generate([9, 10 + seed], **requests[seed]).token_ids == expected[seed]
        return count

    def all_draft_for_all():
        for verifier in verifiers:
            eventually(lambda verifier=verifier: connected(verifier) == set(dns))
            for host in dns:
                eventually(lambda v=verifier, h=host: v.metric("pool_accepted_tokens_total", drafter=f"{h}:{port}"))

    with ThreadPoolExecutor(6) as pool:
        workers = [pool.submit(load, worker) for worker in range(6)]
        try:
            for old, new in (("127.0.0.2", "127.0.0.4"), ("127.0.0.3", "127.0.0.5")):
                all_draft_for_all()
                drafters[new] = start(new)
                dns.remove(old)
                drafters.pop(old).stop()
            all_draft_for_all()
        finally:
            done.set()
        assert min(worker.result() for worker in workers) > 1
    for service in (*verifiers, *drafters.values()):
        service.wait_for_no_rows()


def test_a_name_is_followed_and_certificates_are_checked_against_it(servers, tiny, tiny_draft, dns, tmp_path, caplog):
    authority, port = trustme.CA(), Address.parse(reserve_address()).port
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert(NAME).private_key_and_cert_chain_pem.write_to_path(tmp_path / "leaf")
    security = Security(None, TLS(None, tmp_path / "leaf", tmp_path / "leaf"))
    for host in ("127.0.0.2", "127.0.0.3"):
        servers.drafter(tiny_draft, listen=f"{host}:{port}", security=security)
    verifier = servers.verifier(tiny, f"{NAME}:{port}", drafter_tls=TLS(tmp_path / "ca"), wait_for_drafter=False)
    eventually(lambda: "cannot resolve" in caplog.text)
    for hosts in (["127.0.0.2", "127.0.0.3"], ["127.0.0.3"]):  # the one that leaves is still running
        dns[:] = hosts
        eventually(lambda hosts=hosts: connected(verifier) == set(hosts))
    dns.clear()
    eventually(lambda: caplog.text.count("cannot resolve") == 2)
    assert verifier.client.generate("Still there?", max_tokens=20).speculation.accepted


def test_conversations_keep_their_drafter_and_each_drafter_has_its_own_counts(servers, tiny, tiny_draft):
    old, new = servers.drafter(tiny_draft), servers.drafter(tiny)
    verifier = servers.verifier(tiny, f"{old.address},{new.address}").wait_for_drafters(2)
    chats, accepted = [[10 + number] * 40 for number in range(4)], 0
    for order in (range(4), (0, 2, 3, 1)):
        for number in order:
            answer = verifier.client.generate(chats[number], max_tokens=30, ignore_eos=True)
            chats[number] += [*answer.token_ids, 5]
            accepted += answer.speculation.accepted
    for drafter in (old, new):
        assert [drafter.metric("checkpoint_restores_total", result=each) for each in ("miss", "hit")] == [2, 2]
    counts = [
        [verifier.metric(f"pool_{kind}_tokens_total", drafter=d.address, model=m) for kind in ("accepted", "draft")]
        for d, m in ((old, tiny_draft), (new, tiny))
    ]
    assert counts[0][0] + counts[1][0] == accepted
    assert 0 < counts[0][0] / counts[0][1] < counts[1][0] / counts[1][1]
    eventually(lambda: verifier.metric("pool_rows") == 0)


def two_streams(servers, drafter, tiny):
    client, target = servers.enter_context(DrafterClient(drafter.address)), ModelFiles.open(tiny).as_target()
    return [servers.enter_context(client.draft(target)) for _ in range(2)]


def test_a_verifier_that_holds_all_the_memory_gives_up_half(servers, tiny, tiny_decoder):
    drafter = servers.drafter(tiny, kv_budget=80 * tiny_decoder.footprint.token_bytes)
    greedy, modest = two_streams(servers, drafter, tiny)
    greedy.send(*(Open(row, [5] * 10) for row in range(8)))
    assert [type(greedy.receive(30)) for _ in range(8)] == [Ready] * 8
    replies = []
    for row in range(6):
        modest.send(Open(row, [6] * 10))
        replies.append(modest.receive(30))
    assert [type(reply) for reply in replies] == [Ready] * 4 + [Failure] * 2
    evicted = [greedy.receive(30) for _ in range(4)]
    assert [(reply.row, reply.error.code) for reply in evicted] == [
        (row, Code.RESOURCE_EXHAUSTED) for row in (7, 6, 5, 4)
    ]


def test_a_verifier_with_many_rows_holds_another_up_for_one_pass_at_most(servers, tiny):
    drafter, many = servers.drafter("ngram"), 4 * MAX_GROUP_ROWS
    crowded, lone = two_streams(servers, drafter, tiny)
    for stream, rows in ((crowded, many), (lone, 1)):
        stream.send(*(Open(row, [5, 6, 5, 6]) for row in range(rows)))
        assert all(isinstance(stream.receive(30), Ready) for _ in range(rows))
    engine, order = drafter.service.engine, []
    for each in engine._streams:
        each.deliver = lambda replies, send=each.deliver: (order.append(len(replies)), send(replies))
    with engine_paused(engine):
        for stream, rows in ((crowded, many), (lone, 1)):
            send_to_paused_engine(engine, stream, *(Advance(row, 4, (), 2) for row in range(rows)))
    assert all(isinstance(reply, Path) for reply in [lone.receive(30), *(crowded.receive(30) for _ in range(many))])
    assert sorted(order[:2]) == [1, MAX_GROUP_ROWS - 1]
