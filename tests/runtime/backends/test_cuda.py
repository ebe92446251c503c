"""The CUDA path. What does not need a GPU (the page pool, padded attention, replay) also runs on the CPU."""

import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.cuda.ops import CudaOps
from draftwire.runtime.backends.ops import Pick
from draftwire.runtime.backends.torch_ops import TorchOps
from draftwire.runtime.models.model import Extension
from draftwire.sampling import Sampling
from draftwire.verify import Readback
from draftwire_verifier.engine.readback import ReadbackRequest, read_back
from support.families import write_with_head
from support.models import VOCAB, decoder_of, write_model

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


def gpu(test):
    return needs_gpu[0](needs_gpu[1](test))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def ops(request):
    return TorchOps(torch.device("cpu")) if request.param == "cpu" else CudaOps(torch.device("cuda"))


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    windows = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
    return write_model(folder, "qwen3", dtype=torch.float32, head_dim=16, **windows)


def test_any_mix_of_rows_agrees_with_the_kernels(ops, windowed):
    models = [decoder_of(windowed, each, kv_dtype="float32") for each in (ops, NativeOps(1))]
    rows, rng = [[model.new_cache() for model in models] for _ in range(5)], random.Random(0)
    for step in range(120):
        if step == 40:
            models[0].reserve(1 << 24)  # the pool moves, with rows in it and graphs over it
        chosen = rng.sample(rows, rng.randint(1, 5))
        tokens = [rng.choices(range(VOCAB), k=rng.choice([1, 1, 1, 3, 4] * 4 + [70])) for _ in chosen]
        ours, expected = (
            model.extend([Extension(row[i], each, min(len(each), 4)) for row, each in zip(chosen, tokens, strict=True)])
            for i, model in enumerate(models)
        )
        torch.testing.assert_close(ours.cpu(), expected, atol=2e-3, rtol=0)
        row, source = rng.choice(rows), rng.choice(rows)
        length = rng.randint(0, min(source[0].length, 100))
        row[:] = [cache.fork(length) for cache in source]
    assert 0 < len(models[0]._replays[()]._graphs) < 60
    del rows, chosen, row, source
    pool = models[0].layout.pool
    assert len(pool._free) == len(pool.data) - 2


def test_a_row_of_nan_harms_no_other_then_or_later(ops, windowed):
    model = decoder_of(windowed, ops, kv_dtype="float32")
    expected = model.extend([Extension(model.new_cache(), [5, 6], 2)]).cpu()
    model.tables.embeddings.data[9] = torch.nan
    for _ in range(3):
        rows = [Extension(model.new_cache(), [9] * 41, 0), Extension(model.new_cache(), [5, 6], 2)]
        torch.testing.assert_close(model.extend(rows).cpu(), expected, atol=2e-3, rtol=0)
        rows.reverse()


def test_one_call_samples_rows_of_every_kind_as_the_kernels_do(ops):
    logits = 3 * torch.randn(48, VOCAB, generator=torch.Generator().manual_seed(0))
    kinds = [{}, {"top_k": 3}, {"temperature": 0.7}, {"temperature": 1, "top_p": 0.5}, {"temperature": 2, "min_p": 0.3}]
    picks = [Pick(Sampling(seed=i, **kinds[i % 5]), i, [int(logits[i].argmax())] * (i % 3)) for i in range(48)]
    ops.activate()
    tokens, confidences = ops.sample(ops.upload(logits), picks)
    expected = NativeOps(1).sample(logits, picks)
    assert tokens == expected[0]
    # The kernels leave out rivals that are far behind, so their confidence is a little higher.
    assert all(-1e-4 < theirs - ours < 0.06 for ours, theirs in zip(confidences, expected[1], strict=True))


@gpu
def test_a_round_waits_for_the_device_once(windowed, monkeypatch):
    model = decoder_of(windowed, CudaOps(torch.device("cuda")))
    caches, waits, wait = [model.new_cache() for _ in range(3)], [], torch.cuda.Event.synchronize
    picks = [Pick(Sampling(0.8, 5, 0.9, 0.1), 1, [2])] * 2

    def one_round():
        logits = model.extend([Extension(cache, [5, 6], 2) for cache in caches])
        return read_back(model.ops, logits, [ReadbackRequest(mode, picks) for mode in Readback])

    one_round()
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: (waits.append(event), wait(event))[1])
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as hidden:
            warnings.simplefilter("always")
            one_round()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) <= 1 and not [each for each in hidden if "synchronizing" in str(each.message)]


@gpu
@pytest.mark.parametrize("placement", ["target", "device", "remote", "embedded"])
def test_both_services_run_on_the_gpu(servers, tmp_path, placement):
    model = write_with_head(tmp_path, "llama", dtype=torch.float32)
    where = {"mode": placement} | ({"device": {"device": "cuda"}} if placement == "device" else {})
    if placement == "remote":
        where["addresses"] = [servers.drafter(model, device="cuda").address]
    plan = {"mode": "embedded"} if placement == "embedded" else {"mode": "external", "model": model, "placement": where}
    target = decoder_of(model, CudaOps(torch.device("cuda")), kv_dtype="float32")
    client = servers.verifier(model, plan=plan, decoder=target, device="cuda").client
    reference = servers.verifier(model, decoder=decoder_of(model, kv_dtype="float32")).client

    def compare(seed):
        options = {"max_tokens": 30, "ignore_eos": True, "temperature": 4.0, "seed": seed}
        answer = client.generate([5 + seed] * 40, **options)
        assert answer.token_ids == reference.generate([5 + seed] * 40, **options).token_ids
        return answer.speculation.accepted

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(compare, range(8)))
    assert (client.info().backend, client.info().exact) == ("torch-cuda", False)
