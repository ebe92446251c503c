"""The proposer, called as vLLM 0.32 calls it. benchmarks/with_vllm.py runs it in the real one."""

import random
import sys
import types
from types import SimpleNamespace

import numpy as np
import pytest

from draftwire import DraftwireError
from draftwire.link import sequences
from draftwire.vllm import Proposer
from support.models import VOCAB
from support.scripted import ScriptedDrafter, oracle, path
from support.servers import eventually

CONTEXT = 64


@pytest.fixture
def proposer_for(servers, tiny, monkeypatch):
    def create(address, timeout="30", ranks=1):
        monkeypatch.setenv("DRAFTWIRE_VLLM_DRAFTER", address)
        monkeypatch.setenv("DRAFTWIRE_VLLM_DRAFT_TIMEOUT", timeout)
        proposer = Proposer(
            SimpleNamespace(
                speculative_config=SimpleNamespace(num_speculative_tokens=3),
                model_config=SimpleNamespace(model=tiny, max_model_len=CONTEXT),
                parallel_config=SimpleNamespace(tensor_parallel_size=ranks),
            )
        )
        servers.callback(proposer.close)
        proposer.load_model(None)
        return proposer

    return create


def propose(proposer, batch, prefilling=()):
    table = np.full((8, CONTEXT), 99, np.int32)
    for slot, tokens in enumerate(batch):
        table[slot, : len(tokens)] = tokens
    sampled = [[] if slot in prefilling else tokens[-1:] for slot, tokens in enumerate(batch)]
    return proposer.propose(sampled, np.array([*map(len, batch), 0], np.int32), table, slot_mappings=None)


def test_rows_follow_their_requests_from_slot_to_slot_and_expire(servers, proposer_for, monkeypatch):
    rng = random.Random(0)
    truths = [[5, 6, 7 + number, *rng.choices(range(VOCAB), k=CONTEXT - 3)] for number in range(5)]
    drafter = servers.add(ScriptedDrafter(oracle(*truths)))
    proposer, lengths = proposer_for(drafter.address), dict.fromkeys(range(5), 4)
    eventually(lambda: all(propose(proposer, [truth[:4] for truth in truths])))
    while lengths:
        slots = rng.sample(sorted(lengths), len(lengths))
        drafts = propose(proposer, [truths[n][: lengths[n]] for n in slots] + [[9, 9]], prefilling=[len(slots)])
        assert drafts == [truths[n][lengths[n] : CONTEXT - 1][:3] for n in slots] + [[]]
        lengths = {n: new for n, length in lengths.items() if (new := length + rng.randint(1, 4)) <= CONTEXT}
    assert len(drafter.opened) == 5 and not any(each.sampling.temperature for each in drafter.opened)
    monkeypatch.setattr(sequences, "IDLE_SECONDS", 0.1)
    eventually(lambda: not drafter.rows)


def test_a_real_drafter_drafts_and_may_come_and_go(servers, plain, tiny, proposer_for):
    drafter, prompt = servers.drafter(tiny, quantization="none"), [5, 6, 7]
    truth, proposer = prompt + plain.client.generate(prompt, max_tokens=30).token_ids, proposer_for(drafter.address)
    eventually(lambda: propose(proposer, [truth[:4]]) == [truth[4:7]])
    drafter.stop()
    assert propose(proposer, [truth[:8]]) == [[]]
    servers.drafter(tiny, quantization="none", listen=drafter.address)
    eventually(lambda: propose(proposer, [truth[:9]]) == [truth[9:12]])


def test_an_unresponsive_or_invalid_drafter_neither_stalls_nor_fails_a_step(servers, proposer_for):
    drafter = servers.add(ScriptedDrafter(lambda tokens, depth: [8, VOCAB, 8]))
    proposer = proposer_for(drafter.address, timeout="auto")
    eventually(lambda: propose(proposer, [[5, 6]]) == [[8]])
    drafter.tamper = lambda reply: [path(reply.row, 0, [1] * 50), path(77, 3, [1])]
    assert propose(proposer, [[5, 6, 7]]) == [[]]
    drafter.tamper = lambda reply: []
    asked = len(drafter.asks)
    assert [propose(proposer, [[5, 6] + [7] * count]) for count in range(2, 30)] == [[[]]] * 28
    assert len(drafter.asks) <= asked + 1
    assert proposer.propose([[1]], None, None) == [[]]


def test_only_rank_0_drafts_and_every_rank_gets_its_drafts(servers, proposer_for, monkeypatch):
    drafter, module, sent = servers.add(ScriptedDrafter(lambda tokens, depth: [8] * depth)), types.ModuleType("m"), []
    monkeypatch.setitem(sys.modules, "vllm.distributed", module)
    proposers = []
    for rank in (0, 1):

        def broadcast(drafts, src, rank=rank):
            sent.extend([drafts] * (rank == src))
            return sent[-1]

        module.get_tp_group = lambda r=rank, b=broadcast: SimpleNamespace(rank_in_group=r, broadcast_object=b)
        proposers.append(proposer_for(drafter.address, ranks=2))
    eventually(lambda: [propose(each, [[5, 6]]) for each in proposers] == [[[8, 8, 8]]] * 2)
    assert len(drafter.opened) == 1


@pytest.mark.parametrize(("address", "timeout"), [("nowhere", "auto"), ("127.0.0.1:1", "soon"), ("127.0.0.1:1", "nan")])
def test_a_bad_setting_stops_the_start(proposer_for, address, timeout):
    with pytest.raises(DraftwireError, match=r"nowhere|DRAFTWIRE_VLLM_DRAFT_TIMEOUT"):
        proposer_for(address, timeout)
