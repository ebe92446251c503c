"""What the drafter owes a device that works behind the host's back, on ops that only act like one."""

import threading

import numpy as np
import pytest

from draftwire import DrafterClient, Sampling
from draftwire.draft import Advance, Open, Taps
from draftwire.runtime.backends import devices
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.ops import PendingSamples
from draftwire.runtime.cache.kv_layout import KVLayout
from draftwire.runtime.prefix import disk_tier
from draftwire.sources.files import ModelFiles
from support.models import edited_copy
from support.servers import eventually

PROMPTS = {1: [10, 20, 30, 40], 2: [7, 8, 9, 11]}


class Deferring(NativeOps):
    """Its tokens mean nothing until they are read, but to its own `embed`."""

    keeps_tokens_on_device = True

    def __init__(self):
        super().__init__(1)
        self.cells, self.calls = {}, []

    def start_sampling(self, logits, picks, ids=None):
        found, first = self.sample(logits, picks, ids), -2 - len(self.cells)
        self.cells |= (new := {first - row: max(token, 0) for row, token in enumerate(found[0])})
        self.calls.append("pick")
        return PendingSamples(list(new), lambda: (self.calls.append("read"), found)[1])

    def embed(self, table, tokens):
        return super().embed(table, [self.cells.get(token, token) for token in tokens])


@pytest.fixture
def ops(monkeypatch):
    made = Deferring()
    monkeypatch.setattr(devices, "open_ops", lambda *_: made)
    return made


def drafts(drafter, model, tapped):
    states = np.random.RandomState(0).randn(3, 1, 72).astype("f4")
    with DrafterClient(drafter.address) as client, client.draft(ModelFiles.open(model).as_target()) as stream:
        for row, tokens in PROMPTS.items():
            stream.send(Open(row, tokens, Sampling(0.8, seed=row)), *[Taps(row, 0, states)] * tapped)
            stream.receive(30)
        stream.send(Advance(1, 4, (), 5), Advance(2, 4, (), 3, forced_token_ids=[6]))
        return [(path.token_ids, path.confidences) for path in (stream.receive(30), stream.receive(30))]


@pytest.mark.parametrize("prefix", ["", "mtp+"])
def test_all_passes_of_a_draft_are_queued_before_any_is_read(servers, headed, request, prefix):
    expected = drafts(servers.drafter(prefix + headed), headed, bool(prefix))
    ops = request.getfixturevalue("ops")
    assert drafts(servers.drafter(prefix + headed), headed, bool(prefix)) == expected
    assert [len(tokens) for tokens, _ in expected] == [5, 3] and ops.calls == ["pick"] * 5 + ["read"] * 5


@pytest.mark.parametrize("fed", [False, True])
def test_unusable_logits_end_a_draft(nan_weights_load, servers, tiny, tmp_path, request, fed):
    if fed:
        request.getfixturevalue("ops")
    model = edited_copy(tiny, tmp_path / "nan", lambda tensors: tensors["model.embed_tokens.weight"][6].fill_(np.nan))
    first, second = drafts(servers.drafter(model, quantization="none"), model, False)
    assert (len(first[0]), second[0]) == (5, (6,))


def test_a_checkpoint_is_written_once_its_pages_are_computed(servers, tiny, tmp_path, monkeypatch):
    waiting, computed = threading.Event(), threading.Event()
    monkeypatch.setattr(disk_tier, "record_handoff", lambda: lambda: (waiting.set(), computed.wait(30)))
    drafts(servers.drafter(tiny, checkpoint_dir=tmp_path / "state"), tiny, False)
    assert waiting.wait(30) and not list((tmp_path / "state").iterdir())
    computed.set()
    eventually(lambda: list((tmp_path / "state").glob("*.safetensors")))


@pytest.mark.parametrize("prefix", ["", "mtp+"])
def test_pages_are_reserved_for_the_budgets(servers, headed, monkeypatch, prefix):
    reserved = []
    monkeypatch.setattr(KVLayout, "reserve", lambda layout, pages: reserved.append(pages * layout.page_bytes))
    servers.drafter(prefix + headed, kv_budget=3 << 20, prefix_budget="1MiB")
    (nbytes,) = reserved
    assert (1 if prefix else 3.9) * 2**20 < nbytes <= 4 << 20  # much of a head's budget is for the states that it reads
