"""Prediction heads: their arithmetic, the embedded plan, and the taps that feed them in a drafter service."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.modeling_layers import MtpModel

from draftwire import Code, DrafterClient, DraftwireError
from draftwire.channels import Endpoint
from draftwire.draft import Advance, Failure, Open, Ready, Taps
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.cache.tap_log import TapLog
from draftwire.runtime.heads.loading import load_head
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire_cli.conformance import run_checks
from draftwire_drafter.providers.spec import ProviderSpec
from support.families import (
    EAGLE_IDS,
    EAGLE_VARIANTS,
    eagle_tensors,
    only_the_shards_with,
    write_eagle,
    write_family,
    write_with_head,
)
from support.gate import GatedOps
from support.models import VOCAB, decoder_of, write_model
from support.servers import engine_paused, eventually, run_draftwire

TOKENS = random.Random(0).choices(range(3, VOCAB), k=12)
EMBEDDED = {"mode": "embedded"}
# At this temperature the shared noise decides most picks, so even a random head is often right.
HOT = {"max_tokens": 30, "ignore_eos": True, "temperature": 4.0, "seed": 3}


def head_of(name, target=None):
    return load_head(ProviderSpec.find(name, target).source, NativeOps(1), kv_dtype="float32")[0]


def chain(head, states, tokens, pick):
    """The logits at every entry, and then at two more that are made of the head's own outputs."""
    cache = head.new_cache()
    outputs = head.extend([RowInput(cache, tokens[1:], len(states))], head.fuse(states))
    logits = [head.logits(outputs)]
    for _ in range(2):
        outputs = head.extend([RowInput(cache, [pick(logits[-1][-1])], 1)], outputs[-1:].contiguous())
        logits.append(head.logits(outputs))
    return torch.cat(logits)


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3", "glm4_moe"])
def any_headed(request, tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("headed"), request.param)


def test_head_logits_agree_with_transformers_own_mtp_model(any_headed):
    main = transformers.AutoModelForCausalLM.from_pretrained(any_headed, dtype=torch.float32)
    main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]  # it assumes the full-size layer count
    main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
    reference = MtpModel.from_pretrained(main)
    with torch.no_grad():
        states, tokens = main.model(torch.tensor([TOKENS[:-1]])).last_hidden_state, TOKENS[1:]
        for _ in range(3):
            positions, ids = torch.arange(len(tokens))[None], torch.tensor([tokens])
            outputs = reference.forward_layer(0, states, positions, None, input_ids=ids)
            expected = reference.shared_head(outputs)[0]
            states, tokens = torch.cat([states, outputs[:, -1:]], dim=1), [*tokens, int(expected[-1].argmax())]

    target = decoder_of(any_headed, kv_dtype="float32")
    cache = target.new_cache()
    cache.states = TapLog([2])
    target.extend([RowInput(cache, TOKENS[:-1], 0)])
    logits = chain(
        head_of(f"mtp+{any_headed}"), cache.states.read(0, cache.length), TOKENS, lambda row: int(row.argmax())
    )
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", EAGLE_VARIANTS)
def test_eagle3_logits_agree_with_those_recorded_from_speculators(tmp_path, tiny, variant):
    _, states, tokens = eagle_tensors(variant)
    head = head_of(write_eagle(tmp_path / "head", variant, tiny))
    logits = chain(head, states, tokens, lambda _: 0)  # as the reference pads its later steps
    expected = json.loads(Path(__file__).with_name("eagle3_logits.json").read_text())[variant]
    torch.testing.assert_close(logits[-3:], torch.tensor(expected), atol=1e-3, rtol=0)
    assert head.draft_vocab.tolist() == EAGLE_IDS


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_tapped_states_are_transformers_hidden_states(tmp_path, family):
    model = write_family(
        tmp_path,
        family,
        num_hidden_layers=3,
        layer_types=None if family == "qwen3" else ["conv", "full_attention", "conv"],
    )
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = torch.cat(reference(torch.tensor([TOKENS]), output_hidden_states=True).hidden_states).detach()
    target, wanted = decoder_of(model, kv_dtype="float32"), [(3, 0, 2), (1,), ()]
    caches = [target.new_cache() for _ in wanted]
    for cache, layers in zip(caches, wanted, strict=True):
        cache.states = TapLog(layers)
    for chunk in (TOKENS[:5], TOKENS[5:6], TOKENS[6:]):
        target.extend([RowInput(cache, [*chunk, 9, 9], 1) for cache in caches])
        for cache in caches:
            cache.truncate(cache.length - 2)
    for cache, layers in zip(caches[:2], wanted, strict=False):
        torch.testing.assert_close(
            cache.states.read(0, 12), expected[list(layers)].transpose(0, 1), atol=1e-3, rtol=1e-4
        )


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 9), st.booleans()), max_size=12))
def test_the_state_log_holds_the_latest_positions_within_its_budget(steps):
    log, known = TapLog([0], max_bytes=8 * 4), []
    for number, (count, back, forked) in enumerate(steps):
        known += [100 * number + i for i in range(count)]
        log.append(torch.tensor(known[-count:], dtype=torch.float32).view(-1, 1, 1))
        assert log.nbytes <= 8 * 4 and log.start <= len(known) - count
        original, log = log, log.fork() if forked else log
        original.truncate(0 if forked else len(known))
        del known[max(0, len(known) - back) :]
        log.truncate(len(known))
        assert log.end == len(known)
        for start in range(log.start, log.end):
            assert log.read(start, log.end).flatten().tolist() == known[start:]


def test_a_head_gives_the_same_ids_and_the_same_drafts_embedded_and_remote(servers, any_headed):
    prompts = [TOKENS, TOKENS[:1], TOKENS[::-1] * 3]
    embedded = servers.verifier(any_headed, plan=EMBEDDED, max_draft_tokens=3).client
    remote = servers.verifier(any_headed, servers.drafter(f"mtp+{any_headed}"), max_draft_tokens=3).client
    for prompt in prompts:
        expected = embedded.generate(prompt, max_draft_tokens=0, **HOT).token_ids
        here, there = ([piece.token_ids for piece in client.stream(prompt, **HOT)] for client in (embedded, remote))
        assert here == there and sum(here, []) == expected  # noqa: RUF017
        assert len(expected) / 4 < len(here) - 1 < len(expected) - 1  # rounds: some drafts were accepted, some not


def test_many_rows_share_the_passes_of_an_embedded_head(servers, headed):
    verifier = servers.verifier(headed, plan=EMBEDDED, prefix_budget=0)
    prompts = [TOKENS[: 2 + i] for i in range(8)]
    alone = [verifier.client.generate(prompt, **HOT) for prompt in prompts]
    with ThreadPoolExecutor(8) as pool, engine_paused(verifier.service.engine):
        futures = [pool.submit(verifier.client.generate, prompt, **HOT) for prompt in prompts]
        eventually(lambda: len(verifier.service.generations.requests) == 8)
    together = [future.result() for future in futures]
    assert [(each.token_ids, each.speculation) for each in together] == [(a.token_ids, a.speculation) for a in alone]
    assert all(each.speculation.accepted for each in together)
    registry = verifier.service._link._engine.metrics.registry
    rows, passes = (registry.get_sample_value(f"draftwire_drafter_group_rows_{part}") for part in ("sum", "count"))
    assert rows > passes
    verifier.wait_for_no_rows()


def test_an_eagle3_head_drafts_in_either_layout_and_placement(servers, plain, tiny, tmp_path):
    authors, packaged = write_eagle(tmp_path / "a", "plain"), write_eagle(tmp_path / "p", "normed", tiny)
    with pytest.raises(DraftwireError, match="does not name its target"):
        ProviderSpec.find(authors)
    local = {"mode": "external", "model": authors, "placement": {"mode": "target"}}
    options = HOT | {"max_tokens": 80}
    for verifier in (servers.verifier(tiny, plan=local), servers.verifier(tiny, servers.drafter(packaged))):
        answer = verifier.client.generate(TOKENS, **options)
        assert answer.token_ids == plain.client.generate(TOKENS, **options).token_ids
        assert answer.speculation.accepted
        (info,) = verifier.client.info().drafters
        assert (info.target_tap_layers, info.draft_vocabulary_size) == ((0, 1, 2), len(EAGLE_IDS))


def test_a_drafter_needs_only_the_head_and_the_tables_of_its_target(servers, headed, tmp_path):
    part = only_the_shards_with(headed, tmp_path / "part", lambda name: not name.startswith("model.layers"))
    drafter = servers.drafter(f"mtp+{part}")
    assert servers.verifier(headed, drafter).client.generate(TOKENS, **HOT).speculation.accepted


def test_admission_says_what_to_do_without_a_head_and_refuses_another_target(tiny, headed, tmp_path):
    refused = run_draftwire("check", "--model", tiny, "--plan", json.dumps(EMBEDDED))
    assert refused.returncode == 1 and "draftwire train-head" in refused.stdout
    assert "Observation" in run_draftwire("check", "--model", headed, "--plan", json.dumps(EMBEDDED)).stdout
    deeper = write_model(tmp_path / "deeper", num_hidden_layers=3)
    assert "is for 2 layers" in run_draftwire("check", "--model", deeper, "--draft-model", f"mtp+{headed}").stdout


def test_a_tapped_row_reuses_a_checkpoint_only_under_its_own_target(servers, headed, tmp_path):
    drafter = servers.drafter(f"mtp+{headed}", checkpoint_dir=tmp_path / "kept")
    verifier, prompt = servers.verifier(headed, drafter), TOKENS * 4
    cold, warm = (verifier.client.generate(prompt, **HOT) for _ in range(2))
    assert (warm.token_ids, warm.speculation) == (cold.token_ids, cold.speculation) and warm.usage.cached_tokens
    assert drafter.metric("checkpoint_restored_tokens_total") == len(prompt) - 1
    servers.verifier(str(shutil.copytree(headed, tmp_path / "renamed")), drafter).client.generate(prompt, **HOT)
    assert drafter.metric("checkpoint_restores_total", result="miss") == 2

    drafter.stop()
    restarted = servers.drafter(f"mtp+{headed}", checkpoint_dir=tmp_path / "kept", listen=drafter.address)
    eventually(lambda: restarted.metric("drafter_streams") == 2 and verifier.client.info().drafters)
    assert verifier.client.generate(prompt, **HOT).speculation == cold.speculation
    assert restarted.metric("checkpoint_restores_total", result="hit") == 1


@pytest.mark.parametrize(("tap_bytes", "resumes"), [(1 << 20, True), (2000, False)])
def test_a_row_that_loses_its_drafter_resumes_from_its_buffer_or_stays_plain(servers, headed, tap_bytes, resumes):
    first, spare = (servers.drafter(f"mtp+{headed}") for _ in range(2))
    gate, addresses = GatedOps(), f"{first.address},{spare.address}"
    verifier = servers.verifier(headed, addresses, tap_buffer=tap_bytes, decoder=decoder_of(headed, gate))
    verifier.wait_for_drafters(2)
    options = HOT | {"max_tokens": 400}
    expected = verifier.client.generate(TOKENS, max_draft_tokens=0, **options).token_ids
    gate.allow(40)
    stream = verifier.client.stream(TOKENS, **options)
    received = next(stream).token_ids
    gate.wait_until_blocked()
    used, other = sorted((first, spare), key=lambda each: -each.service.engine._rows)
    used.stop()
    gate.open()
    assert received + [token for piece in stream for token in piece.token_ids] == expected
    assert verifier.metric("spec_decode_num_accepted_tokens_total")
    assert bool(other.metric("drafter_proposed_tokens_total")) == resumes
    assert bool(verifier.metric("plain_rounds_total", reason="missing_states")) != resumes


def test_states_out_of_place_get_a_specific_status(servers, headed):
    drafter, target = servers.drafter(f"mtp+{headed}"), ModelFiles.open(headed).as_target()
    assert [rule for rule, failure in run_checks(Endpoint(drafter.address), target, 10) if failure] == []
    with pytest.raises(DraftwireError, match="name its own with --model"):
        list(run_checks(Endpoint(drafter.address), None, 10))

    def states(count, width=72):
        return np.random.RandomState(0).randn(count, 1, width).astype(np.float32)

    with DrafterClient(drafter.address) as client, client.draft(target) as stream:
        for row, position, sent, code in (
            (1, 2, states(3), Code.DATA_LOSS),
            (2, 0, states(13), Code.OUT_OF_RANGE),
            (3, 0, states(3, 71), Code.INVALID_ARGUMENT),
        ):
            stream.send(Open(row, TOKENS, cache_salt=str(row)), Taps(row, position, sent))
            reply = stream.receive(30)
            assert isinstance(reply, Failure) and (reply.row, reply.error.code) == (row, code)
        whole, drafts = states(11), []
        for row, pieces in ((4, [(0, 11)]), (5, [(0, 4), (2, 9), (1, 3), (9, 11)])):
            stream.send(Open(row, TOKENS, cache_salt=str(row)), Advance(row, 12, (), 4))
            for start, end in pieces:
                stream.send(Taps(row, start, whole[start:end]))
            assert isinstance(stream.receive(30), Ready)
            drafts.append(stream.receive(30).token_ids)
        assert drafts[0] == drafts[1] and len(drafts[0]) == 4


def test_states_far_over_a_message_limit_arrive(servers, tmp_path):
    model = write_with_head(tmp_path, "llama", hidden_size=1536, head_dim=4, max_position_embeddings=4096)
    verifier = servers.verifier(model, servers.drafter(f"mtp+{model}"))
    options = HOT | {"max_tokens": 6}
    prompt = random.Random(2).choices(range(VOCAB), k=3000)  # 9 MB of states
    cold = verifier.client.generate(prompt, **options)
    warm = verifier.client.generate(prompt, **options)  # all of them at once, from the prefix store
    assert warm.usage.cached_tokens == 2999 and warm.speculation == cold.speculation and cold.speculation.drafted
