"""A target that is sharded over two processes."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from draftwire import DraftwireError
from draftwire.inputs.address import Address
from draftwire.verify import Open, Readback, Step
from draftwire_cli.pair import reserve_address
from support.families import write_family
from support.gate import GatedDrafter
from support.models import decoder_of, edited_copy, write_model
from support.servers import ANY_PORT, DRAFTWIRE, engine_paused, eventually, run_draftwire

TOKENS = list(range(5, 45))
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def logits_of(verifier):
    with verifier.client.verify() as stream:
        stream.send(Open(1, TOKENS[:30]), Step(1, TOKENS[30:], Readback.HOST_LOGITS))
        return [stream.receive(60) for _ in range(2)][1].logits


def test_two_ranks_under_torchrun_give_the_same_bits_with_half_the_weights_each(servers, tmp_path):
    def spread(tensors):
        """Sizes too far apart for the compressed layout, in one rank's slice alone."""
        tensors["model.layers.0.self_attn.o_proj.weight"][:64] *= 2.0 ** -torch.arange(64).repeat(6)

    odd = write_model(tmp_path / "odd", "qwen2", hidden_size=384, intermediate_size=777)  # it has biases
    model = edited_copy(odd, tmp_path / "m", spread)
    whole, drafter = servers.verifier(model), servers.drafter(model)
    port = Address.parse(reserve_address()).port
    torchrun = [Path(DRAFTWIRE).with_name("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--master-port={port}", "--no-python"]
    flags = ["--model", model, "--drafter", drafter.address, "--fixed-depth", "--draft-timeout", "inf"]
    ports = ["--listen", ANY_PORT, "--metrics-listen", ANY_PORT, "--http-listen", "off"]
    sharded = servers.command(["verifier", *flags, *ports], LOOPBACK, launcher)
    servers.callback(sharded.process.wait, 60)
    servers.callback(sharded.process.terminate)  # killing torchrun would orphan its ranks
    sharded.wait().wait_for_drafters()

    assert np.array_equal(logits_of(sharded), logits_of(whole))
    options = {"max_tokens": 60, "ignore_eos": True, "temperature": 0.8, "seed": 1}
    answer, info = sharded.client.generate(TOKENS, **options), sharded.client.info()
    assert answer.token_ids == whole.client.generate(TOKENS, **options).token_ids and answer.speculation.accepted
    assert info.exact and info.backend.endswith("-x2") and "Communication" in info.mechanisms
    decoder = decoder_of(model)
    total = sum(
        m.data.nbytes for m in (decoder.tables.lm_head, *(m for each in decoder.blocks for m in each.matrices.values()))
    )
    held = [record["linear_bytes"] / total for record in sharded.log_records() if record["message"] == "sharded"]
    assert len(held) == 2 and all(0.5 <= share < 0.56 for share in held)

    ranks = psutil.Process(sharded.process.pid).children()
    with engine_paused(drafter.service.engine):  # the verifier waits for its first draft
        stream = sharded.client.stream(TOKENS, **options)
        pieces = [next(stream)]
        sharded.process.send_signal(signal.SIGTERM)
        eventually(lambda: any("drain" in record["message"] for record in sharded.log_records()))
    assert [token for piece in (*pieces, *stream) for token in piece.token_ids] == answer.token_ids  # it drains
    sharded.process.wait(60)
    assert len(ranks) == 2 and not any(rank.is_running() for rank in ranks)
    assert not [record for record in sharded.log_records() if record["level"] == "error"]


@pytest.mark.parametrize("busy", [False, True])
def test_a_lost_rank_ends_the_verifier_with_a_clear_error(servers, tiny, busy):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(Address.parse(reserve_address()).port), "WORLD_SIZE": "2"}
    gate = servers.add(GatedDrafter())
    flags = ["--model", tiny, *gate.flags]
    leader, follower = (servers.process("verifier", *flags, environment=LOOPBACK | place | {"RANK": n}) for n in "01")
    stream = leader.wait().wait_for_drafters().client.stream(TOKENS, max_tokens=450 if busy else 1, ignore_eos=True)
    next(stream)
    follower.stop()
    gate.open()
    if busy:
        with pytest.raises(DraftwireError, match="of the sharded target is lost"):
            list(stream)
    assert eventually(leader.process.poll) == 1
    assert "of the sharded target is lost" in leader.log_records()[-1]["message"]
    assert "Traceback" not in leader.log.read_text()


def test_a_target_that_transformers_runs_cannot_be_sharded(tmp_path):
    arguments = ["check", "--model", write_family(tmp_path, "olmo"), "--plan", json.dumps({"mode": "disabled"})]
    refused = run_draftwire(*arguments, environment={"WORLD_SIZE": "2"})
    assert refused.returncode == 1 and "lacks Communication" in refused.stdout
