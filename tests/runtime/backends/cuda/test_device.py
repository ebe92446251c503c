"""What only a GPU can show: the same bits in any pass, and streams that wait for each other and not for the host."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton

from draftwire.runtime.backends.ops import Pick
from draftwire.runtime.models.model import Extension
from draftwire.runtime.weights.formats import FORMATS, Stored
from draftwire.runtime.weights.layouts import LAYOUTS
from draftwire.sampling import Sampling
from support.families import NATIVE, native_family, write_with_head
from support.models import VOCAB, decoder_of
from support.quantised import randn, random_stored

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["F32", "F16", "BF16", *LAYOUTS, "IQ3_S"])
def test_a_product_has_the_same_bits_for_1_to_2048_positions(ops, name):
    kind = FORMATS[name]
    part = random_stored(name, 208, 1024) if kind.quantised else Stored.of(randn(0, 208, 1024).to(kind.dtype))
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
    expected = [model.extend([Extension(model.new_cache(), text, len(text))]) for text in texts]
    caches = [model.new_cache() for _ in texts]
    while unfinished := [row for row, cache in enumerate(caches) if cache.length < len(texts[row])]:
        chosen = rng.sample(unfinished, rng.randint(1, len(unfinished)))
        spans = [slice(caches[row].length, caches[row].length + rng.choice([1, 1, 2, 5, 9, 40, 150])) for row in chosen]
        parts = [texts[row][span] for row, span in zip(chosen, spans, strict=True)]
        rejected = [rng.choices(range(VOCAB), k=rng.choice([0, 3])) for _ in chosen]
        rows = [Extension(caches[r], a + b, len(a + b)) for r, a, b in zip(chosen, parts, rejected, strict=True)]
        logits = model.extend(rows).split_with_sizes([row.logits for row in rows])
        for row, span, part, ours in zip(chosen, spans, parts, logits, strict=True):
            assert torch.equal(ours[: len(part)], expected[row][span])
            caches[row].truncate(span.start + len(part))


def test_the_self_check_sees_a_product_that_depends_on_the_batch(ops, tiny, monkeypatch, caplog):
    linear = ops.linear
    monkeypatch.setattr(ops, "linear", lambda x, *rest: linear(x, *rest) * (1 + 2**-23 * (len(x) == 40)))
    assert not decoder_of(tiny, ops).exact and "depend on the batch" in caplog.text


def test_a_chain_of_fed_passes_waits_for_the_device_once(ops, tiny):
    model, pick = decoder_of(tiny, ops), [Pick(Sampling(0.8, 5, 0.9, 0.1), 1, [2])]

    def chain(feed):
        cache, picked = model.new_cache(), []
        for _ in range(5):
            picked.append(ops.pick(model.extend([Extension(cache, feed(picked[-1]) if picked else [5], 1)]), pick))
        return picked

    expected = [each.read() for each in chain(lambda picked: picked.read()[0])]
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    with warnings.catch_warnings(action="error"):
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
