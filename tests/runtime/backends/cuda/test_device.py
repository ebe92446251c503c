"""What only a GPU can show: the same bits in any pass, and streams that wait for each other and not for the host."""

import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from draftwire import DraftwireError
from draftwire.runtime.backends.devices import device_identity
from draftwire.runtime.backends.handoff import record_handoff
from draftwire.runtime.backends.ops import SampleRequest
from draftwire.runtime.models.model import RowInput
from draftwire.runtime.weights.formats import FORMATS, StoredMatrix
from draftwire.runtime.weights.layouts import LAYOUTS
from draftwire.sampling import Sampling
from draftwire.verify import Open, Readback, Step
from support.families import NATIVE, native_family, write_with_head
from support.models import VOCAB, decoder_of
from support.quantised import randn, random_stored

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *LAYOUTS, "IQ3_S"])
def test_a_product_has_the_same_bits_for_1_to_2048_positions(ops, name):
    kind = FORMATS[name]
    part = random_stored(name, 208, 1024) if kind.quantised else StoredMatrix.of(randn(0, 208, 1024).to(kind.dtype))
    matrix, x = ops.pack([part], randn(1, 208)), ops.upload(randn(2, 2048, 1024))
    whole = ops.linear(x, matrix)
    for count in (1, 2, 8, 9, 16, 17, 64, 65, 128, 129, 700):
        assert torch.equal(ops.linear(x[-count:], matrix), whole[-count:]), count


@pytest.mark.parametrize(("name", "quantization"), [*((name, None) for name in NATIVE), ("qwen3-moe", "Q4_0")])
def test_logits_have_the_same_bits_however_rows_are_chunked_and_batched(ops, tmp_path, monkeypatch, name, quantization):
    folder = native_family(name, tmp_path, max_position_embeddings=2048)
    model, rng = decoder_of(folder, ops, quantization=FORMATS.get(quantization)), random.Random(0)
    assert model.exact
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **it: pytest.fail(it["repr"]))
    texts = [rng.choices(range(VOCAB), k=length) for length in (2048, 300, 90, 33)]
    expected = [model.extend([RowInput(model.new_cache(), text, len(text))]) for text in texts]
    caches = [model.new_cache() for _ in texts]
    while unfinished := [row for row, cache in enumerate(caches) if cache.length < len(texts[row])]:
        chosen = rng.sample(unfinished, rng.randint(1, len(unfinished)))
        spans = [slice(caches[row].length, caches[row].length + rng.choice([1, 1, 2, 5, 9, 40, 150])) for row in chosen]
        parts = [texts[row][span] for row, span in zip(chosen, spans, strict=True)]
        rejected = [rng.choices(range(VOCAB), k=rng.choice([0, 3])) for _ in chosen]
        rows = [RowInput(caches[r], a + b, len(a + b)) for r, a, b in zip(chosen, parts, rejected, strict=True)]
        logits = model.extend(rows).split_with_sizes([row.logits for row in rows])
        for row, span, part, ours in zip(chosen, spans, parts, logits, strict=True):
            assert torch.equal(ours[: len(part)], expected[row][span])
            caches[row].truncate(span.start + len(part))


def test_a_chain_of_fed_passes_waits_for_the_device_once(ops, tiny):
    model, pick = decoder_of(tiny, ops), [SampleRequest(Sampling(0.8, 5, 0.9, 0.1), 1, [2])]

    def chain(feed):
        cache, picked = model.new_cache(), []
        for _ in range(5):
            picked.append(
                ops.start_sampling(model.extend([RowInput(cache, feed(picked[-1]) if picked else [5], 1)]), pick)
            )
        return picked

    expected = [each.read() for each in chain(lambda picked: picked.read()[0])]
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    queued = chain(lambda picked: picked.cells)
    assert not slept.query()
    assert [each.read() for each in queued] == expected


@pytest.mark.parametrize("placement", ["target", "device", "remote", "embedded"])
def test_speculation_changes_no_answer(servers, tmp_path, placement):
    model = write_with_head(tmp_path, "llama")
    where = {"mode": placement} | ({"device": {"device": "cuda"}} if placement == "device" else {})
    if placement == "remote":
        where["addresses"] = [servers.drafter(model, device="cuda").address]
    plan = {"mode": "embedded"} if placement == "embedded" else {"mode": "external", "model": model, "placement": where}
    client = servers.verifier(model, plan=plan, device="cuda").client
    plain = servers.verifier(model, device="cuda").client

    def ask(client, seed):
        options = {"max_tokens": 60, "ignore_eos": True, "temperature": 4.0, "top_p": 0.95, "logprobs": 2}
        return client.generate([5 + seed] * 40, seed=seed, **options if seed % 2 else options | {"logprobs": None})

    expected = [ask(plain, seed) for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda seed: ask(client, seed), range(8)))
    assert [(each.token_ids, each.logprobs) for each in answers] == [(e.token_ids, e.logprobs) for e in expected]
    assert all(each.speculation.accepted for each in answers)
    assert (client.info().backend, client.info().exact) == ("triton-cuda", True)


def test_fed_steps_give_the_plain_answer(servers, tiny):
    client = servers.verifier(tiny, device="cuda").client
    with client.verify() as stream:
        steps = [Step(1, readback=Readback.ARGMAX_MASKED, fed=True)] * 40
        stream.send(Open(1, [5, 6], Sampling(2.0, seed=3)), Step(1, [7], Readback.ARGMAX_MASKED), *steps)
        tokens = [token for _ in range(42) for token in stream.receive(30).token_ids]
    assert tokens == client.generate([5, 6, 7], max_tokens=41, ignore_eos=True, temperature=2.0, seed=3).token_ids


def test_a_handoff_orders_two_streams_without_blocking_either_thread(ops):
    def read(receive):
        with torch.cuda.stream(torch.cuda.Stream()):
            receive()
            return values.sum().item()

    values = torch.ones(8, device=ops.device)
    assert read(record_handoff()) == 8
    values.fill_(1)  # loading a kernel waits for the device, so each is loaded before the sleep
    torch.cuda._sleep(2_000_000_000)
    values.fill_(2)
    receive = record_handoff([values])
    with ThreadPoolExecutor(1) as other:
        assert other.submit(read, lambda: None).result() == 8
        assert other.submit(read, receive).result() == 16


def test_memory_that_runs_out_in_a_pass_fails_that_request_alone(ops, servers, tiny, monkeypatch):
    def hungry(table, tokens):
        return torch.empty(1 << 42, device=ops.device) if 9 in tokens else embed(table, tokens)

    embed, client = ops.embed, servers.verifier(tiny, decoder=decoder_of(tiny, ops)).client
    expected = client.generate([5, 6], max_tokens=1, temperature=0).token_ids
    monkeypatch.setattr(ops, "embed", hungry)
    with pytest.raises(DraftwireError, match="ran out of memory"):
        client.generate([5, 9], max_tokens=1)
    assert client.generate([5, 6], max_tokens=1, temperature=0).token_ids == expected


def test_a_gpu_is_known_by_its_uuid():
    assert device_identity("cuda") == device_identity("cuda:0") == str(uuid.UUID(device_identity("cuda")))
