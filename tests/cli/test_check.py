"""What is decided before any weights load: admission, the choice of a drafter, and whether a model fits."""

import json
import shutil

import pytest

from draftwire import DraftwireError, plan
from draftwire.sources.files import ModelFiles
from draftwire_cli.check import check
from draftwire_cli.options import DRAFTER
from draftwire_cli.services import auto, fit, planning
from draftwire_cli.services.memory import DeviceMemory
from support.families import native_family
from support.gguf_files import write_gguf
from support.models import decoder_of, write_tokenizer
from support.servers import run_draftwire
from support.tool_templates import template


def described(model, folder, **changes):
    """A copy with no weights."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


@pytest.mark.slow
def test_check_names_the_three_pairings_and_every_problem_with_no_weights(tiny, tmp_path):
    target, same, near, foreign = (described(tiny, tmp_path / name) for name in ("target", "same", "near", "foreign"))
    (near / "tokenizer.json").write_text((near / "tokenizer.json").read_text().replace("<|pad|>", "<|think|>"))
    write_tokenizer(foreign, swap=True)
    for draft, said in ((same, "are the same"), (near, "only in added tokens"), (foreign, "through text")):
        result = run_draftwire(
            "check", "--model", target, "--draft-model", draft, environment={"PYTHONPROFILEIMPORTTIME": "1"}
        )
        assert result.returncode == 0 and said in result.stdout and "CrossDeviceTransfer" in result.stdout
        assert " torch\n" not in result.stderr and " tokenizers\n" in result.stderr

    target = described(tiny, tmp_path / "homemade", model_type="homemade")
    draft = described(tiny, tmp_path / "rounded", quantization_config={"bits": 4})
    refused = run_draftwire("check", "--model", target, "--draft-model", draft)
    assert refused.returncode == 1
    assert [line.count("problem: ") for line in refused.stdout.splitlines()] == [1, 1]
    assert all(reason in refused.stdout for reason in ("'homemade'", "quantised"))


def test_what_is_available_follows_the_backend_and_the_model(tiny, tmp_path):
    def problems(model, device):
        placement = {"mode": "device", "device": {"device": device}}
        chosen = plan.parse({"mode": "external", "model": "ngram", "placement": placement})
        return "; ".join(planning.review(str(model), chosen, device).problems)

    assert problems(tiny, "cpu") == problems(tiny, "cuda:1") == ""
    assert problems(tiny, "xpu").endswith("the backend for 'xpu' lacks SameDeviceHandoff")
    hyper = described(tiny, tmp_path / "hyper", hc_mult=4)
    assert problems(hyper, "cpu").endswith("the native decoder lacks HyperNeuralOperations")


def test_a_head_is_refused_for_a_target_that_turns_out_not_to_be_tappable(servers, headed):
    decoder = decoder_of(headed)
    assert "Observation" in servers.verifier(headed, decoder=decoder).client.info().mechanisms
    decoder = decoder_of(headed)
    decoder.supports_taps = False
    with pytest.raises(DraftwireError, match=r"reads the target's hidden states, but .* lacks Observation"):
        servers.verifier(headed, plan={"mode": "embedded"}, decoder=decoder)
    assert "Observation" not in servers.verifier(headed, decoder=decoder).client.info().mechanisms


@pytest.mark.parametrize(
    ("model_type", "vocab_size", "gigabytes", "expected"),
    [
        ("qwen3", 151936, 16, ["Qwen/Qwen3-0.6B", "Qwen/Qwen2.5-0.5B-Instruct", DRAFTER]),
        ("qwen2", 152064, 4.7, ["Qwen/Qwen2.5-0.5B-Instruct", DRAFTER]),
        ("llama", 128256, 16, ["meta-llama/Llama-3.2-1B-Instruct", DRAFTER]),
        ("llama", 128256, 2.5, [DRAFTER]),
        ("llama", 49152, 0.7, [DRAFTER]),
        ("llama", 49152, 0.27, []),
        ("mistral", 32768, 14, [DRAFTER]),
        ("qwen3", 151936, 0.4, []),
    ],
)
def test_auto_chooses_only_a_drafter_that_is_much_smaller(tiny, tmp_path, model_type, vocab_size, gigabytes, expected):
    folder = described(tiny, tmp_path / "target", model_type=model_type, vocab_size=vocab_size)
    with (folder / "model.safetensors").open("wb") as sparse:
        sparse.truncate(int(gigabytes * 1e9))
    assert [choice.name for choice in auto.choices(ModelFiles.open(folder))] == expected


def test_auto_takes_a_head_first_and_skips_what_it_cannot_use(tiny, tiny_draft, headed, tmp_path, monkeypatch):
    def chosen(target):
        said = []
        return auto.choose(ModelFiles.open(target), lambda spec: spec.name, said.append), said

    assert chosen(headed)[0] == f"mtp+{headed}"
    assert chosen(tiny)[0] == "ngram"
    write_tokenizer(stranger := described(tiny, tmp_path / "stranger"), swap=True)
    names = [str(tmp_path / "absent.gguf"), str(stranger), tiny_draft]
    monkeypatch.setattr(auto, "SIBLINGS", [auto.SmallModel(name, 1, (315,)) for name in names])
    name, said = chosen(tiny)
    assert name == tiny_draft
    assert [line.split(": ", 1)[1] for line in said] == [
        f"there is no file {names[0]!r}",
        "its tokenizer is another",
        "it is a small model of the target's family",
    ]


def test_auto_prefers_a_head_to_a_sibling(headed, tiny_draft, monkeypatch):
    monkeypatch.setattr(auto, "SIBLINGS", [auto.SmallModel(tiny_draft, 1, (315,))])
    assert [choice.name for choice in auto.choices(ModelFiles.open(headed))] == [f"mtp+{headed}", tiny_draft]


@pytest.mark.parametrize(
    ("name", "memory", "advice"),
    [
        ("org/8B", 21e9, None),
        ("org/8B", 20e9, "try --quantization q8_0, or --draft-model none"),
        ("org/8B", 13.4e9, "try --quantization q8_0$"),
        ("org/8B", 10e9, r"ORG/REPO:Q4_K_M, which is about 4\.8 GB"),
        ("org/8B", 4e9, r"at most 3 billion parameters"),
        ("org/8B:BF16", 13e9, "try org/8B:Q8_0"),
    ],
)
def test_a_model_that_cannot_fit_is_refused_with_one_that_can(monkeypatch, name, memory, advice):
    monkeypatch.setattr(fit, "weight_bytes", lambda name: 16e9)
    monkeypatch.setattr(fit, "smaller_quantizations", lambda name, most: ["org/8B:Q8_0"] * (":" in name))
    if advice is None:
        fit.check_fit(name, DeviceMemory(int(memory), 0), with_drafter=True)
    else:
        with pytest.raises(DraftwireError, match=rf"are 16\.0 GB, and there are .*{advice}"):
            fit.check_fit(name, DeviceMemory(int(memory), 0), with_drafter=True)


@pytest.mark.parametrize("name", ["org/safetensors", "org/gguf:Q8_0"])
def test_check_describes_a_model_on_the_hub_and_downloads_no_weights(hub, tmp_path, capsys, name):
    model = native_family("phi4-mini", tmp_path / "model")
    write_tokenizer(model, template=template("hermes"))
    hub.push("org/safetensors", model)
    (tmp_path / "gguf").mkdir()
    write_gguf(model, tmp_path / "gguf/phi-Q8_0.gguf", split=9)
    hub.push("org/gguf", tmp_path / "gguf")
    check(name)
    assert capsys.readouterr().out.splitlines()[1:6] == [
        "runs: natively",
        "context: 512 tokens, or 4,096 with --max-context",
        "memory: 0.00 GB of weights, and 0.00 GB for a request of 4,096 tokens",
        "tool calls: the hermes format, which the chat template writes",
        f"admitted: {name}, drafted by ngram",
    ]
    assert not [file for file in hub.downloads if file.endswith((".gguf", ".safetensors"))]


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_the_estimate_of_a_requests_memory_is_near_what_it_takes(tmp_path, family):
    decoder = decoder_of(native_family(family, tmp_path, head_dim=128))
    assert decoder.config.state_bytes(16_000) == pytest.approx(decoder.footprint.nbytes(16_000), rel=0.05)
