"""`MtpSpeculative`, and `train-head`."""

import gc
import json
import random
import signal
import subprocess
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from draftwire import DraftwireError, mtp
from draftwire.mtp import MtpSpeculative
from support.models import VOCAB, edited_copy, reference_logits, write_model
from support.servers import DRAFTWIRE, eventually, one_line_error, run_draftwire

PROMPTS = {0: [5, 6, 7, 8], 7: [9], 3: list(range(20, 50))}


@pytest.fixture(scope="module")
def tame(tmp_path_factory):
    """Small weights leave a token's successor mostly to the token itself, which a head can learn in seconds."""
    folder = tmp_path_factory.mktemp("tame")
    flat = write_model(folder / "flat", initializer_range=0.02)
    return edited_copy(flat, folder / "sure", lambda tensors: tensors["model.norm.weight"].mul_(12))


@pytest.fixture(scope="module")
def training(tame, tmp_path_factory):
    prompts, rng = tmp_path_factory.mktemp("training") / "prompts.txt", random.Random(0)
    prompts.write_text("\n".join("".join(rng.choices("etaoin shrd", k=9)) for _ in range(200)))
    return ["train-head", "--model", tame, "--prompts", prompts, "--max-tokens", 24, "--epochs", 8, "--threads", 1]


@pytest.fixture(scope="module")
def trained(training, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "model"
    result = run_draftwire(*training, "--output", output, "--json")
    assert result.returncode == 0, result.stderr
    return str(output), json.loads(result.stdout)


def generate(speculative, prompts, count):
    """Greedy decoding of all sequences together. Returns the answers and every round's (draft, accepted)."""
    for seq, prompt in prompts.items():
        speculative.begin(prompt, seq)
    answers, drafts, rounds = {seq: [] for seq in prompts}, {}, []
    inputs = prompts
    while min(map(len, answers.values())) < count:
        batch = speculative.decode(inputs)
        speculative.process(batch)
        for seq, logits in batch.logits.items():
            picks, draft = logits.argmax(dim=1).tolist(), drafts.get(seq, [])
            accepted = next((i for i, token in enumerate(draft) if token != picks[i]), len(draft))
            answers[seq] += picks[: accepted + 1]
            rounds.append((draft, accepted))
            if draft:
                speculative.accept(accepted, seq)
        drafts = speculative.draft_many({s: (len(prompts[s]) + len(a) - 1, a[-1]) for s, a in answers.items()})
        inputs = {seq: [answers[seq][-1], *draft] for seq, draft in drafts.items()}
    return {seq: answer[:count] for seq, answer in answers.items()}, rounds


def test_an_own_loop_over_many_sequences_gives_the_plain_answers(servers, tame, trained):
    plain = servers.verifier(tame)
    expected = {seq: plain.client.generate(p, max_tokens=40, ignore_eos=True).token_ids for seq, p in PROMPTS.items()}
    lengths = []
    for parameters in ({"n_max": 4}, {"n_max": 4, "p_min": 0.1}, {"n_max": 4, "p_min": 0.1, "n_min": 2}):
        with MtpSpeculative(trained[0], threads=1, **parameters) as speculative:
            answers, rounds = generate(speculative, PROMPTS, 40)
        assert answers == expected and any(accepted for _, accepted in rounds)
        lengths.append({len(draft) for draft, _ in rounds[len(PROMPTS) :]})
    assert lengths[0] == {4} and {0, 1, 2} <= lengths[1] and {0, 2} <= lengths[2] and 1 not in lengths[2]


def test_drafts_depend_only_on_the_committed_tokens(headed):
    with MtpSpeculative(headed, threads=1) as speculative:
        speculative.begin([5, 6, 7, 8])
        for chunk in ([5], [6, 7, 8]):
            speculative.process(speculative.decode(chunk))
        draft = speculative.draft(4, 9)
        speculative.process(speculative.decode([9, *draft]))
        speculative.accept(1)
        speculative.begin([5, 6, 7, 8, 9, draft[0]], seq=1)
        speculative.process(speculative.decode({1: [5, 6, 7, 8, 9, draft[0]]}))
        assert speculative.draft(6, 11) == speculative.draft(6, 11, seq=1) != []


@pytest.mark.parametrize(
    "parameters",
    [{"n_max": 0}, {"n_max": 33}, {"n_max": 2.0}, {"n_min": 4}, {"n_min": -1}, {"p_min": 1.1}, {"p_min": float("nan")}],
)
def test_bad_parameters_are_refused_before_anything_loads(parameters):
    with pytest.raises(mtp.InvalidParameters):
        MtpSpeculative("no/such-model", **parameters)


def test_each_call_out_of_order_raises_its_own_error_and_changes_nothing(headed):
    def refused(error, call, *arguments):
        with pytest.raises(error):
            call(*arguments)

    with MtpSpeculative(headed, threads=1) as speculative:
        refused(mtp.OutOfOrder, speculative.draft, 0, 5)
        refused(mtp.InvalidParameters, speculative.begin, [])
        refused(mtp.InvalidParameters, speculative.begin, [VOCAB])
        speculative.begin([5, 6])
        refused(mtp.OutOfOrder, speculative.draft, 0, 5)
        refused(mtp.OutOfOrder, speculative.decode, [5, 7])
        batch = speculative.decode([5, 6])
        refused(mtp.OutOfOrder, speculative.draft, 2, 7)
        speculative.process(batch)
        refused(mtp.OutOfOrder, speculative.process, batch)
        refused(mtp.NoDraft, speculative.accept, 0)
        refused(mtp.OutOfOrder, speculative.draft, 3, 7)
        draft = speculative.draft(2, 7)
        refused(mtp.DraftPending, speculative.draft, 2, 7)
        refused(mtp.OutOfOrder, speculative.accept, 1)
        refused(mtp.OutOfOrder, speculative.decode, [7])
        batch = speculative.decode([7, *draft])
        speculative.process(batch)
        refused(mtp.DraftPending, speculative.decode, [7])
        refused(mtp.AcceptOutOfRange, speculative.accept, 4)
        refused(mtp.AcceptOutOfRange, speculative.accept, -1)
        speculative.accept(3)
        refused(mtp.NoDraft, speculative.accept, 0)
        torch.testing.assert_close(batch.logits[0], reference_logits(headed, [5, 6, 7, *draft])[2:], atol=0.05, rtol=0)
        state = speculative._sequences[0]
        held = [weakref.ref(each) for each in (*speculative._models, state.target, state.head.cache)]
        del state
    gc.collect()
    assert [each() for each in held] == [None] * 4
    for call, *arguments in (
        (speculative.begin, [5]),
        (speculative.decode, [5]),
        (speculative.process, batch),
        (speculative.draft, 6, 5),
        (speculative.accept, 0),
        (speculative.__enter__,),
    ):
        refused(mtp.Closed, call, *arguments)


def test_a_trained_head_has_learned_and_its_folder_opens_everywhere(servers, tame, trained):
    (folder, outcome), plain = trained, servers.verifier(tame)
    assert outcome["held_out_prompts"] == 20 and outcome["held_out_acceptance"] > 0.15  # chance is 0.003
    assert torch.equal(reference_logits(folder, [5, 6, 7]), reference_logits(tame, [5, 6, 7]))
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    embedded = servers.verifier(folder, plan={"mode": "embedded"}, max_draft_tokens=1).client
    remote = servers.verifier(tame, servers.drafter(f"mtp+{folder}"), max_draft_tokens=1).client
    drafted = accepted = 0
    for prompt in ("a new one", "and another", "nor this", "the last"):
        here, there, expected = (each.generate(prompt, max_tokens=24) for each in (embedded, remote, plain.client))
        assert here.token_ids == there.token_ids == expected.token_ids and here.speculation == there.speculation
        drafted, accepted = drafted + here.speculation.drafted, accepted + here.speculation.accepted
    assert accepted / drafted > 0.1


@pytest.mark.slow
def test_a_killed_training_resumes_to_the_same_head(training, trained, tmp_path):
    output = tmp_path / "model"
    with subprocess.Popen([DRAFTWIRE, *map(str, training), "--output", output], stderr=subprocess.DEVNULL) as first:
        eventually(lambda: list(output.glob("*/trainer.safetensors")), 120)
        first.send_signal(signal.SIGKILL)
    assert not (output / "config.json").exists()
    next(output.glob("*/answers-0.safetensors")).write_bytes(b"torn")
    assert "differs in seed" in one_line_error(run_draftwire(*training, "--output", output, "--seed", 1))
    resumed = run_draftwire(*training, "--output", output)
    assert "resuming" in resumed.stderr and "epoch 1 of" not in resumed.stderr and "epoch 8 of" in resumed.stderr
    expected = load_file(f"{trained[0]}/model-mtp.safetensors")
    head = load_file(output / "model-mtp.safetensors")
    assert head.keys() == expected.keys() and all(torch.equal(head[name], expected[name]) for name in head)
    assert [path for path in output.iterdir() if path.is_dir()] == []

    with safe_open(output / "model-mtp.safetensors", "pt") as shard:
        metadata = shard.metadata()
    assert (metadata["draftwire_format"], metadata["draftwire_version"]) == ("draftwire-head", "1")
    save_file(expected, output / "model-mtp.safetensors", metadata | {"draftwire_version": "2"})
    with pytest.raises(DraftwireError, match="format version '2'"):
        MtpSpeculative(str(output), threads=1)


@pytest.mark.slow
def test_training_overwrites_nothing(training, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "not an empty folder" in one_line_error(run_draftwire(*training, "--output", tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_the_model_may_be_given_as_a_path(trained):
    with MtpSpeculative(trained[0]) as by_name, MtpSpeculative(Path(trained[0])) as by_path:
        assert generate(by_path, PROMPTS, 8) == generate(by_name, PROMPTS, 8)
