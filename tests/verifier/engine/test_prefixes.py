"""A prompt is read once: reuse from memory and from disk, budgets, and progress."""

import contextlib
import itertools
import json
import random
import shutil
import threading
import time

import pytest
from safetensors.torch import load_file, save_file

from draftwire import DraftwireError
from draftwire.runtime.prefix import disk_read
from draftwire_cli.services import memory
from support.families import write_family
from support.models import decoder_of
from support.servers import eventually

LONG = [5 + i * 7 % 290 for i in range(400)]
KINDS = {"dense": "qwen3", "windowed": "gemma3_text", "recurrent": "qwen3_5_text"}
FORGETFUL = ["windowed", "recurrent"]
SAMPLED = {"max_tokens": 12, "ignore_eos": True, "temperature": 1.0, "seed": 3, "logprobs": 3}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    return {kind: write_family(folder / kind, name, max_position_embeddings=4096) for kind, name in KINDS.items()}


def bits(answer):
    return answer.token_ids, answer.logprobs


@pytest.mark.parametrize(
    ("kind", "dtype"), [*itertools.product(KINDS, ["int16"]), ("windowed", "int8"), ("dense", "float16")]
)
def test_an_answer_has_the_same_bits_cold_from_memory_and_from_disk(servers, models, tmp_path, kind, dtype):
    drafter = servers.drafter(models[kind], quantization="none")
    cold = servers.verifier(models[kind], prefix_budget=0, kv_dtype=dtype).client
    assert cold.info().kv_dtype == dtype
    first = servers.verifier(models[kind], drafter, checkpoint_dir=tmp_path / "state", kv_dtype=dtype)
    history = LONG[:200] + first.client.generate(LONG[:200], **SAMPLED).token_ids + LONG[200:300]
    warm = first.client.generate(history, **SAMPLED)
    first.wait_for_no_rows()
    first.stop()
    second = servers.verifier(models[kind], drafter, checkpoint_dir=tmp_path / "state", kv_dtype=dtype)
    rewritten, longer = [*LONG[:195], 7, 8], history + warm.token_ids + [9, 9]
    restored = [second.client.generate(prompt, **SAMPLED) for prompt in (rewritten, longer)]
    for prompt, answer, cached in zip((history, rewritten, longer), (warm, *restored), (211, 195, 323), strict=True):
        assert (bits(answer), answer.usage.cached_tokens) == (bits(cold.generate(prompt, **SAMPLED)), cached)
        assert answer.speculation.accepted > 0
    reused = [second.metric("prefix_reused_tokens_total", tier=tier) for tier in ("memory", "disk")]
    assert reused == [195, 323] and second.metric("prefix_disk_bytes") > 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_kills_during_writes_never_change_an_answer(servers, models, tmp_path, kind):
    rng, folder, cold = random.Random(0), tmp_path / "state", servers.verifier(models[kind], prefix_budget=0).client
    sent, cached, torn = [], 0, 0
    for _ in range(4):
        verifier = servers.process("verifier", "--model", models[kind], "--checkpoint-dir", folder).wait()
        for prompt in sent[-6:]:
            answer = verifier.client.generate(prompt, **SAMPLED)
            assert bits(answer) == bits(cold.generate(prompt, **SAMPLED))
            cached += answer.usage.cached_tokens

        def kill_in_a_write(process=verifier.process):
            time.sleep(0.3)
            eventually(lambda: any(any(folder.glob("*partial")) for _ in range(1000)))
            process.kill()

        killer = threading.Thread(target=kill_in_a_write, daemon=True)
        killer.start()
        with contextlib.suppress(DraftwireError):
            while killer.is_alive():
                sent.append(LONG[:100] + rng.choices(range(5, 290), k=300))
                verifier.client.generate(sent[-1], max_tokens=1)
        killer.join()
        verifier.process.wait()
        torn += any(folder.glob("*partial"))
    assert cached > 3 * 399 and torn


def test_state_is_restored_only_under_the_same_weights_dtype_and_arithmetic(servers, tiny, tmp_path, monkeypatch):
    def cached(model=tiny, **flags):
        verifier = servers.verifier(model, checkpoint_dir=tmp_path / "state", **flags)
        answer = verifier.client.generate(LONG, max_tokens=1)
        verifier.wait_for_no_rows()
        verifier.stop()
        return answer.usage.cached_tokens

    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert (cached(), cached(copy)) == (0, 399)
    weights = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][LONG[1], 0] += 0.5
    save_file(weights, copy / "model.safetensors")
    assert [cached(copy), cached(kv_dtype="float32"), cached(quantization="q8_0")] == [0, 0, 0]
    with monkeypatch.context() as patched:
        patched.setenv("DRAFTWIRE_CPU_LEVEL", "portable")
        assert cached() == 0
    assert cached() == 399


def test_other_requests_run_while_a_prompt_is_read_from_disk(servers, tiny, tmp_path, monkeypatch):
    first = servers.verifier(tiny, checkpoint_dir=tmp_path / "state")
    first.client.generate(LONG, max_tokens=2)
    first.stop()
    read, reading, release = disk_read.read_state, threading.Event(), threading.Event()
    monkeypatch.setattr(disk_read, "read_state", lambda *given: reading.set() or (release.wait(30) and read(*given)))
    second = servers.verifier(tiny, checkpoint_dir=tmp_path / "state")
    body, replies = {"prompt": LONG, "max_tokens": 2, "n": 3}, []
    asking = threading.Thread(target=lambda: replies.append(second.http.post("/v1/completions", json=body).json()))
    asking.start()
    assert reading.wait(30) and len(second.client.generate([7, 8], max_tokens=5, ignore_eos=True).token_ids) == 5
    release.set()
    asking.join()
    assert replies[0]["usage"]["prompt_tokens_details"]["cached_tokens"] == 399
    assert second.metric("prefix_reused_tokens_total", tier="disk") == 399


@pytest.mark.parametrize("kind", FORGETFUL)
def test_a_turn_that_drops_earlier_reasoning_reuses_all_before_it(servers, models, kind):
    client, history = servers.verifier(models[kind]).client, LONG[:150]
    for step in range(15):
        history = history + client.generate(history, max_tokens=10, ignore_eos=True).token_ids + [20 + step] * 10
    rewritten = [*LONG[:148], *[6] * 200]  # the template's own opening of the reasoning goes too
    assert client.generate(rewritten, max_tokens=1).usage.cached_tokens == 148


@pytest.mark.parametrize("kind", FORGETFUL)
def test_a_second_conversation_reuses_the_system_prompt(servers, models, kind):
    client, system = servers.verifier(models[kind]).client, {"role": "system", "content": "Keep to the rules. " * 12}
    first, second = ([system, {"role": "user", "content": question * 12}] for question in ("Why not? ", "List one. "))
    client.generate(first, max_tokens=1)
    pairs = zip(client.tokenize(first), client.tokenize(second), strict=False)
    shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    answer = client.generate(second, **SAMPLED)
    assert answer.usage.cached_tokens == shared > 64
    assert bits(answer) == bits(client.generate(second, cache_salt="cold", **SAMPLED))


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_over_the_budget_keeps_its_start_and_so_does_another(servers, models, kind):
    budget = decoder_of(models[kind]).footprint.nbytes(1500)
    verifier, small, large = servers.verifier(models[kind], prefix_budget=budget), [6] * 40, LONG * 5
    cached = [verifier.client.generate(each, max_tokens=1).usage.cached_tokens for each in (small, large, small, large)]
    assert cached[2] == 39 and 64 <= cached[3] < 1500 and verifier.metric("prefix_store_bytes") <= budget


def test_cached_prefixes_share_the_machines_memory_and_give_way(servers, tiny, tiny_decoder, monkeypatch):
    page, spare = tiny_decoder.footprint.page_bytes, [1 << 40]
    monkeypatch.setattr(memory.DeviceMemory, "for_verifier_caches", lambda *_: 20 * page)
    monkeypatch.setattr(memory, "_spare_host_bytes", lambda: spare[0])
    verifier = servers.verifier(tiny)

    def cached(prompt):
        return verifier.client.generate(prompt, max_tokens=1).usage.cached_tokens

    assert [cached(LONG), cached(LONG)] == [0, 399]  # 13 pages, which its row and the store share
    assert verifier.metric("prefix_evictions_total") == 0
    assert cached([6] * 400) == 0 and 0 < cached(LONG) <= 7 * 32
    assert verifier.metric("prefix_evictions_total", tier="memory") > 0 == verifier.metric("preemptions_total")
    spare[0] = -20 * page
    cached([7])
    assert verifier.metric("prefix_store_bytes") < 2 * page


CGROUPS = {
    "v2": ("0::/", {"memory.max": 1 << 20}),
    "v2 on a host": ("0::/a/b", {"a/memory.max": 1 << 20, "a/b/memory.max": "max", "c/memory.max": 5}),
    "v1": ("5:cpu:/x\n4:memory:/docker/id\n0::/", {"memory/memory.limit_in_bytes": 1 << 20}),
}


@pytest.mark.parametrize("version", CGROUPS)
def test_a_containers_limit_counts_as_its_memory(tmp_path, version):
    assert memory.host_memory(tmp_path) > 1 << 20
    membership, limits = CGROUPS[version]
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.host_memory(tmp_path) == 1 << 20


@pytest.mark.parametrize(
    ("kv", "prefix", "expected"),
    [(None, None, (100, 100, 100)), (30, None, (30, 100, 100)), (None, 300, (300, 300, 300)), (30, 20, (30, 20, 50))],
)
def test_a_budget_that_is_given_is_kept(kv, prefix, expected):
    settings = memory.BudgetFlags(kv, prefix, None, 0).settings(100, is_gpu=True)
    assert (settings.kv_bytes, settings.prefix_bytes, settings.total_bytes) == expected


@pytest.fixture
def slow_reader(servers, tiny):
    verifier = servers.verifier(tiny)
    cost = verifier.service.engine.drafting.cost
    cost.per_position, cost.per_pair, cost.observe = 0.03, 0.0, lambda *_: None  # 50 tokens to a pass
    return verifier


def test_progress_counts_what_was_read_and_reused_and_changes_no_answer(slow_reader):
    client = slow_reader.client
    client.generate(LONG[:200], max_tokens=1)
    pieces = list(client.stream(LONG, return_progress=True, **SAMPLED))
    reports = [piece.prompt_progress for piece in pieces[:4]]
    assert [(each.total, each.cache, each.processed) for each in reports] == [
        (400, 200, n) for n in range(200, 400, 50)
    ]
    assert [round(each.time_left_ms, -2) for each in reports] == [6000, 4500, 3000, 1500]
    plain = list(client.stream(LONG, **SAMPLED))
    assert [*map(bits, pieces[4:])] == [*map(bits, plain)] and not any(each.prompt_progress for each in plain)


@pytest.mark.parametrize("path", ["completions", "chat/completions", "responses", "messages"])
def test_every_http_api_streams_progress_on_request(slow_reader, path):
    text = "Tell me more. " * 20
    inputs = {"completions": {"prompt": text}, "responses": {"input": text}}
    body = inputs.get(path, {"messages": [{"role": "user", "content": text}]})
    body |= {"max_output_tokens" if path == "responses" else "max_tokens": 2, "return_progress": True}
    lines = slow_reader.http.post(f"/v1/{path}", json=body | {"stream": True}).text.splitlines()
    reports = [json.loads(line[6:])["prompt_progress"] for line in lines if "prompt_progress" in line]
    assert [each["processed"] for each in reports[:2]] == [0, 50]
    whole = slow_reader.http.post(f"/v1/{path}", json=body)
    assert whole.status_code == 200 and "prompt_progress" not in whole.text
