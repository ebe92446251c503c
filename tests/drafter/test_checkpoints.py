"""The drafter's checkpoints."""

import stat
import threading

import numpy as np
import pytest

from draftwire import DrafterClient
from draftwire.draft import Advance, Close, Open, Path, Taps
from draftwire.runtime.prefix import disk_read
from draftwire.sources.files import ModelFiles
from draftwire_drafter.providers.spec import ProviderSpec
from support.families import write_family
from support.servers import eventually

LONG = [5 + i * 7 % 300 for i in range(400)]


def visit(drafter, model, tokens=LONG, salt=""):
    """Opens a row and drafts once. Returns the cached tokens and the draft."""
    with DrafterClient(drafter.address) as client, client.draft(ModelFiles.open(model).as_target()) as stream:
        stream.send(Open(1, tokens, cache_salt=salt), Advance(1, len(tokens), (), 8))
        ready, path = stream.receive(30), stream.receive(30)
    return ready.cached_tokens, (path.token_ids, path.confidences)


def test_a_checkpoint_survives_kill_9_and_drafts_as_cold(servers, tiny, tmp_path):
    folder = tmp_path / "state"
    first = servers.process("drafter", "--model", tiny, "--checkpoint-dir", folder).wait()
    cached, cold = visit(first, tiny, salt="a secret salt")
    assert cached == 0
    (file,) = eventually(lambda: list(folder.glob("*.safetensors")))
    first.process.kill()
    assert (stat.S_IMODE(folder.stat().st_mode), stat.S_IMODE(file.stat().st_mode)) == (0o700, 0o600)
    assert b"secret" not in file.read_bytes()
    second = servers.process("drafter", "--model", tiny, "--checkpoint-dir", folder).wait()
    assert visit(second, tiny, salt="a secret salt") == (len(LONG), cold)
    assert visit(second, tiny, salt="another") == (0, cold)
    assert [second.metric("checkpoint_restores_total", result=result) for result in ("hit", "miss")] == [1, 1]


@pytest.mark.parametrize("torn", [False, True])
@pytest.mark.parametrize("prefix", ["", "mtp+"])
def test_other_rows_draft_while_a_checkpoint_is_read(servers, headed, tmp_path, monkeypatch, prefix, torn):
    target, states = ModelFiles.open(headed).as_target(), np.random.RandomState(0).randn(399, 1, 72).astype("f4")

    def opening(row, tokens):
        taps = [Taps(row, 0, states[: len(tokens) - 1])] if prefix else []
        return Open(row, tokens), *taps, Advance(row, len(tokens), (), 4)

    first = servers.drafter(prefix + headed, checkpoint_dir=tmp_path / "state")
    with DrafterClient(first.address) as client, client.draft(target) as stream:
        stream.send(*opening(1, LONG))
        _, cold = stream.receive(30), stream.receive(30)
    first.stop()
    second, read, release = (
        servers.drafter(prefix + headed, checkpoint_dir=tmp_path / "state"),
        disk_read.read_state,
        threading.Event(),
    )
    monkeypatch.setattr(disk_read, "read_state", lambda *arguments: release.wait(30) and read(*arguments))
    if torn:
        for file in (tmp_path / "state").iterdir():
            file.write_bytes(file.read_bytes()[:-999])
    with DrafterClient(second.address) as client, client.draft(target) as stream:
        stream.send(*opening(1, LONG), *opening(2, LONG), Close(2), *opening(3, [7, 8]))
        assert [stream.receive(10).row for _ in range(2)] == [3, 3]
        release.set()
        ready, path = stream.receive(30), stream.receive(30)
        assert (ready.row, ready.cached_tokens) == (1, 0 if torn else len(LONG) - bool(prefix))
        assert isinstance(path, Path) and path.token_ids == cold.token_ids
    second.wait_for_no_rows()


def test_a_second_turn_prefills_only_what_is_new_on_both_services(servers, plain, tiny, tiny_draft):
    drafter = servers.drafter(tiny_draft)
    client = servers.verifier(tiny, drafter).client
    options = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1}
    first = client.generate(LONG, **options)
    drafter.wait_for_no_rows()
    history = LONG + first.token_ids + [11, 12, 13]
    warm, other = client.generate(history, **options), client.generate(history, cache_salt="tenant", **options)
    assert (first.usage.cached_tokens, warm.usage.cached_tokens, other.usage.cached_tokens) == (0, 429, 0)
    assert 427 <= drafter.metric("checkpoint_restored_tokens_total") <= 430
    assert warm.logprobs == other.logprobs == plain.client.generate(history, **options).logprobs
    assert warm.speculation == other.speculation and warm.speculation.accepted > 0
    assert client.generate(LONG[:77] + [6] * 5, **options).usage.cached_tokens == 77  # a template rewrote history


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma3_text"])
def test_recurrent_and_windowed_models_draft_and_resume_from_memory_and_disk(servers, tmp_path, family):
    model = write_family(tmp_path / "model", family)
    first = servers.drafter(model, quantization="none", checkpoint_dir=tmp_path / "state")
    client = servers.verifier(model, first, lookahead=True).client
    options = {"max_tokens": 100, "ignore_eos": True, "temperature": 1.0, "seed": 2}
    answer = client.generate(LONG[:200], **options)
    assert answer.token_ids == client.generate(LONG[:200], max_draft_tokens=0, **options).token_ids
    assert answer.speculation.accepted == answer.speculation.drafted > 70
    first.wait_for_no_rows()
    rewritten = [*LONG[:195], 7, 8]
    cached, draft = visit(first, model, rewritten)
    assert (cached, draft) == (195, visit(first, model, rewritten, salt="cold")[1])
    first.stop()
    provider = ProviderSpec.find(model).build(threads=1, quantization="none")
    extend, read = provider.model.extend, []
    provider.model.extend = lambda rows: (read.extend(len(row.tokens) for row in rows), extend(rows))[1]
    assert visit(servers.drafter(provider, checkpoint_dir=tmp_path / "state"), model, rewritten) == (197, draft)
    assert sum(read) == 8  # one token for each guess: nothing of the prompt but its last
