"""Plans, admission, placements and lookahead."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import DraftwireError, plan
from draftwire.draft import Path
from draftwire.link import admission
from draftwire.link.admission import Deployment, Mechanism
from draftwire.v1 import common_pb2
from draftwire.wire.common import read_plan, write_plan
from draftwire_verifier.speculation.policy import AdaptiveLookahead
from support.scripted import ScriptedDrafter
from support.servers import ROOT, eventually

ON_TARGET = {"mode": "target"}
ON_DEVICE = {"mode": "device", "device": {"backend": "torch", "device": "cpu"}}
REMOTE = {"mode": "remote", "addresses": ["drafter:50052"]}
LOOKAHEADS = [{}, {"lookahead": True}, {"lookahead": True, "adaptive_lookahead": True}]


def external(placement=ON_TARGET, model="m", **more):
    return {"mode": "external", "model": model, "placement": placement, **more}


@pytest.mark.parametrize(
    "data",
    [
        {"mode": "disabled"},
        {"mode": "embedded", "max_draft_tokens": 3},
        external(max_draft_tokens=32),
        external(ON_DEVICE, **LOOKAHEADS[2]),
        {"mode": "external", "placement": REMOTE},
    ],
)
def test_json_and_protobuf_say_the_same(data):
    parsed = plan.load(json.dumps(data))
    assert data.items() <= parsed.model_dump().items()
    assert read_plan(common_pb2.DraftingPlan.FromString(write_plan(parsed).SerializeToString())) == parsed


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "mode: Field required"),
        ({"mode": "turbo"}, "mode: must be one of"),
        ({"mode": "disabled", "lookahead": True}, "lookahead: unknown key"),
        (external(max_draft_tokens=0, lookahead="yes"), "max_draft_tokens: .*; lookahead: "),
        (external(max_draft_tokens=True), "max_draft_tokens: "),
        (external({"mode": "moon"}), "placement.mode: must be one of"),
        (external({"mode": "remote", "addresses": ["nowhere"]}), "placement.addresses: 'nowhere' is not an address"),
        (external({"mode": "device", "device": {"backend": "mlx", "device": "gpu"}}), "placement.device.backend: "),
        (external(model=None), "model is required"),
        (external(adaptive_lookahead=True), "adaptive_lookahead needs lookahead"),
    ],
)
def test_errors_name_the_field(data, message):
    with pytest.raises(DraftwireError, match=f"^plan: {message}"):
        plan.parse(data)


keys = st.sampled_from(["mode", "model", "placement", "addresses", "device", "max_draft_tokens", "lookahead"])
leaves = st.sampled_from([None, True, 3, 1.5, "", "external", "remote", "device", "target", "disabled", "a:1"])


@given(st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=4)))
def test_any_json_is_a_plan_or_a_clear_error(data):
    try:
        parsed = plan.parse(data)
    except DraftwireError as error:
        message = error.message
    else:
        message = "plan: "
        assert parsed.mode == data["mode"]
    assert message.startswith("plan: ") and "\n" not in message


def test_each_mechanism_is_required_when_it_should_be():
    def extra(data, **facts):
        always = admission.required(plan.Disabled(), Deployment({}))
        assert len(always) == 13
        return {
            mechanism.name
            for mechanism in admission.required(plan.parse(data), Deployment(**{"target_config": {}} | facts))
            if mechanism not in always
        }

    assert {
        f"MECHANISM{''.join(f'_{c}' if c.isupper() else c.upper() for c in m.name)}": m.value for m in Mechanism
    } == {name: value for name, value in common_pb2.Mechanism.items() if value}
    assert len(Mechanism) == 19
    assert extra(external()) == set()
    assert extra(external(ON_DEVICE)) == {"SameDeviceHandoff"}
    assert extra(external(ON_DEVICE), device="cuda") == extra(external(REMOTE)) == {"CrossDeviceTransfer"}
    assert extra(external(), taps=True) == extra({"mode": "embedded"}) == {"Observation"}
    assert extra(external(), draft_config={"num_experts": 8}) == {"GroupedNeuralOperations"}
    assert extra(external(), target_config={"hc_mult": 4}, processes=2) == {"HyperNeuralOperations", "Communication"}


@pytest.mark.parametrize("provider", ["model", "ngram", "ngram+model", "bigram_provider:BigramProvider"])
def test_every_placement_provider_and_lookahead_gives_the_same_ids(
    servers, plain, tiny, tiny_draft, provider, monkeypatch, caplog
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    name = provider.replace("model", tiny_draft)
    # The bias keeps the answer to a few tokens, so that it repeats itself and lookup has something to find.
    options = {"max_tokens": 120, "ignore_eos": True} | ({} if provider == "model" else {"logit_bias": {7: 40, 8: 37}})
    reference = plain.client.generate("Again.", **options)
    remote = {"mode": "remote", "addresses": [servers.drafter(name).address]}
    for lookahead in LOOKAHEADS:
        counts = []
        for placement in (ON_TARGET, ON_DEVICE, remote):
            verifier = servers.verifier(tiny, plan=external(placement, name, **lookahead), max_draft_tokens=2)
            answer = verifier.client.generate("Again.", **options)
            assert answer.token_ids == reference.token_ids
            counts.append(each := answer.speculation)
            assert each.accepted > 0
            assert (each.lookahead_reused > 0) == (bool(lookahead) and placement is not ON_TARGET)
            fates = [
                verifier.metric("lookahead_blocks_total", result=fate) for fate in ("drafted", "reused", "discarded")
            ]
            assert fates == [
                each.lookahead_reused + each.lookahead_discarded,
                each.lookahead_reused,
                each.lookahead_discarded,
            ]
            assert verifier.client.info().plan.placement.mode == placement["mode"]
        assert counts[1] == counts[2]  # counts replay, whatever the timing of the link
    assert "lookahead is off" in caplog.text


def test_a_reused_block_is_verified_without_waiting_for_an_answer(servers, tiny):
    verifier = servers.verifier(tiny, servers.drafter(tiny, quantization="none"), lookahead=True)
    counts = verifier.client.generate("Go on.", max_tokens=101, ignore_eos=True).speculation
    assert (counts.rounds, counts.accepted, counts.lookahead_reused, counts.lookahead_discarded) == (20, 80, 19, 0)
    assert verifier.metric("queue_handoff_stage_seconds_count", stage="transit") == 1


def test_adaptive_lookahead_pauses_for_a_drafter_that_is_never_right(servers, tiny):
    drafter = servers.add(ScriptedDrafter(lambda tokens, depth: [0] * depth))
    remote = {"mode": "remote", "addresses": [drafter.address]}
    drafted = [
        servers.verifier(tiny, plan=external(remote, None, **lookahead))
        .client.generate("No.", max_tokens=100, ignore_eos=True)
        .speculation.lookahead_drafted
        for lookahead in LOOKAHEADS[1:]
    ]
    assert drafted[0] > 90 and 0 < drafted[1] < 30


def test_adaptive_lookahead_backs_off_and_recovers():
    rule, asked = AdaptiveLookahead(), ""
    for reused in [False] * 24 + [True] * 20:
        asked += "x" if rule.next_round() else "."
        if asked[-1] == "x":
            rule.observe(reused)
    assert asked == "xxxx....xxxx........xxxx................xxxx"


def test_a_remote_drafter_must_be_the_model_that_the_plan_names(servers, tiny, drafter, caplog):
    verifier = servers.verifier(
        tiny, plan=external({"mode": "remote", "addresses": [drafter.address]}, "other"), wait_for_drafter=False
    )
    eventually(lambda: "the plan names the draft model 'other'" in caplog.text)
    assert not verifier.client.info().drafters


@pytest.mark.parametrize(
    ("position", "tokens", "expected"),
    [(4, [5, 6], [5, 6]), (2, [3, 4, 5], [5]), (2, [3, 4], []), (2, [3, 9, 5], []), (1, [2], []), (5, [6], [])],
)
def test_one_rule_serves_fresh_late_and_early_paths(position, tokens, expected):
    assert list(Path(1, position, tokens).remainder([1, 2, 3, 4])) == expected
