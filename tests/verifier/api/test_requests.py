"""The request surface. Each feature must be right, and the same with speculation as without."""

import json
import re
from collections import Counter

import jsonschema
import pytest
import torch

from draftwire import Code, Completion, DraftwireError
from draftwire.runtime.models.model import RowInput
from draftwire.sources.files import ModelFiles
from draftwire_verifier.output.text import TargetTokenizer, TokenizerSpec
from support.models import EOS, VOCAB, reference_logits, write_model, write_tokenizer
from support.scripted import oracle

PROMPT = [10, 20, 30, 40, 50]
LONG = {"max_tokens": 30, "ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "a_rather_long_name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "grün"]}, "maxItems": 2},
    },
    "required": ["a_rather_long_name", "age", "tags"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return TargetTokenizer(TokenizerSpec.of(ModelFiles.open(tiny)))


@pytest.fixture
def at_every_offset(plain, scripted):
    """Runs a request with a drafter that is wrong at each offset in turn, and returns the one answer."""
    drafter, verifier = scripted

    def generate(**options):
        reference = plain.client.generate(PROMPT, **options)
        unstopped = plain.client.generate(PROMPT, **options | {"stop": []})
        for offset in range(5):
            drafter.script = oracle(PROMPT + unstopped.token_ids, wrong_at=offset)
            answer = verifier.client.generate(PROMPT, **options)
            for field in ("token_ids", "text", "finish_reason", "logprobs"):
                assert getattr(answer, field) == getattr(reference, field)
            assert answer.usage.completion_tokens == len(answer.token_ids)
            assert answer.speculation.drafted > 0 and (answer.speculation.accepted > 0) == (offset > 0)
        return reference

    return generate


def test_penalties_and_bias_follow_their_formulas(at_every_offset, tiny_decoder):
    bias = {7: 4.0, 8: 3.5, 306: -100.0}
    answer = at_every_offset(
        repetition_penalty=1.1, presence_penalty=-0.8, frequency_penalty=0.6, logit_bias=bias, **LONG
    )
    tokens = PROMPT + answer.token_ids
    assert max(Counter(answer.token_ids).values()) > 1
    for at, logits in enumerate(tiny_decoder.extend([RowInput(tiny_decoder.new_cache(), tokens[:-1], 30)]), start=5):
        for token in set(tokens[:at]):
            logits[token] *= 1 / 1.1 if logits[token] > 0 else 1.1
        for token, count in Counter(tokens[5:at]).items():
            logits[token] -= 0.6 * count - 0.8
        for token, value in bias.items():
            logits[token] += value
        assert tokens[at] == logits.argmax()


def test_logprobs_are_those_of_the_raw_logits(at_every_offset, tiny, tokenizer):
    answer = at_every_offset(logprobs=3, temperature=1.5, top_k=10, seed=1, logit_bias={7: 3.0}, **LONG)
    expected = reference_logits(tiny, PROMPT + answer.token_ids)[4:-1].log_softmax(1)
    assert [entry.picked.token_id for entry in answer.logprobs] == answer.token_ids
    for entry, row in zip(answer.logprobs, expected, strict=True):
        assert entry.picked.logprob == pytest.approx(row[entry.picked.token_id].item(), abs=0.02)
        assert [other.logprob for other in entry.top] == pytest.approx(row.topk(3).values.tolist(), abs=0.02)
    assert b"".join(entry.picked.token for entry in answer.logprobs).decode(errors="replace") == answer.text


@pytest.mark.parametrize("others", [[], [0], [0, 1, 3]])
def test_min_tokens_delays_every_stop(at_every_offset, plain, others):
    third = plain.client.generate(PROMPT, **LONG).token_ids[2]
    assert len(plain.client.generate(PROMPT, stop_token_ids=[third], max_tokens=30).token_ids) == 3
    assert third not in at_every_offset(stop_token_ids=[third, *others], min_tokens=9, max_tokens=12).token_ids[:9]
    answer = at_every_offset(logit_bias={EOS: 100}, stop_token_ids=others, min_tokens=7)
    assert (answer.token_ids.index(EOS), answer.finish_reason) == (7, "stop")


def test_the_earliest_stop_string_wins_and_everything_ends_with_it(at_every_offset, plain, tokenizer):
    letters = {"logit_bias": dict.fromkeys(range(259, VOCAB), 50.0), "logprobs": 1, "repetition_penalty": 5.0, **LONG}
    whole = plain.client.generate(PROMPT, **letters)
    assert len(whole.text) == 60  # two letters to a token
    for start in range(7, 16, 2):
        early, late = whole.text[start : start + 5], whole.text[start + 2 : start + 5]
        for order in ([early, late, "zz"], ["zz", late, early]):
            answer = at_every_offset(stop=order, **letters)
            cut = min(whole.text.find(stop) for stop in (early, late))
            assert (answer.text, answer.finish_reason) == (whole.text[:cut], "stop")
            assert len(answer.logprobs) == len(answer.token_ids) <= (start + 6) // 2
            assert any(stop in tokenizer.decode(answer.token_ids) for stop in order)
            assert not any(stop in tokenizer.decode(answer.token_ids[:-1]) for stop in order)
    pieces = list(plain.client.stream(PROMPT, stop=[whole.text[-5:] + "never"], **letters))
    assert (Completion.join(pieces).text, pieces[-1].text, pieces[-1].finish_reason) == (
        whole.text,
        whole.text[-5:],
        "length",
    )


GRAMMARS = [
    ({"json_schema": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"regex": r"[0-9]{3}-(ab|cd){4}é"}, lambda text: re.fullmatch(r"[0-9]{3}-(ab|cd){4}é", text)),
    (
        {"choice": ['a "quoted" one', "x|y.* \\ 😀", "line\nbreak"]},
        lambda text: text in ('a "quoted" one', "x|y.* \\ 😀", "line\nbreak"),
    ),
    ({"json_object": True, "logit_bias": {4: 14, 95: 9}}, lambda text: isinstance(json.loads(text), dict)),
]


@pytest.mark.parametrize(("grammar", "valid"), GRAMMARS)
def test_constrained_output_is_valid_under_any_drafter(plain, pair, scripted, grammar, valid):
    junk, verifier = scripted
    junk.script = lambda tokens, depth: [(len(tokens) * 31 + i) % VOCAB for i in range(depth)]
    for seed in range(4):
        options = {"temperature": 1.0, "seed": seed, **grammar}
        reference = plain.client.generate(PROMPT, **options)
        assert reference.finish_reason == "stop" and valid(reference.text)
        for server in (verifier, pair):
            answer = server.client.generate(PROMPT, **options)
            assert answer.token_ids == reference.token_ids
            assert answer.speculation.drafted > 0


def test_forced_text_reaches_the_drafter_and_is_accepted(servers, tiny):
    client = servers.verifier(tiny, servers.drafter("ngram")).client
    answer = client.generate(PROMPT, regex="XYZ0123456789ABCDEFG")
    assert answer.text == "XYZ0123456789ABCDEFG"
    assert answer.speculation.accepted >= 14


def test_a_resumed_answer_goes_on_as_if_never_cut(plain, pair):
    options = {"temperature": 1.0, "seed": 3, "frequency_penalty": 1.0, "json_schema": SCHEMA, "stop": ["ager"]}
    pieces = list(plain.client.stream(PROMPT, **options))
    whole = Completion.join(pieces)
    for cut in range(1, len(pieces) + 1, 4):
        head = Completion.join(pieces[:cut])
        rest = pair.client.generate(PROMPT, resume_token_ids=head.token_ids, **options)
        assert (head.token_ids + rest.token_ids, head.text + rest.text) == (whole.token_ids, whole.text)
        assert rest.finish_reason == "stop" and (cut > 1 or rest.speculation.accepted > 0)


def test_every_input_form_reaches_the_same_tokens(servers, plain, tokenizer, tmp_path):
    rendered = "<|start|>user\nHi<|end|>\n<|start|>assistant\n"
    expected = plain.client.generate(tokenizer.encode(rendered), max_tokens=8).token_ids
    assert plain.client.generate("Hi", max_tokens=8).token_ids == expected
    assert plain.client.generate([{"role": "user", "content": "Hi"}], max_tokens=8).token_ids == expected
    assert plain.client.generate(rendered, raw=True, max_tokens=8).token_ids == expected
    write_model(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    write_tokenizer(tmp_path, template=None)
    base = servers.verifier(str(tmp_path)).client
    assert base.generate(rendered, max_tokens=8).token_ids == expected
    with pytest.raises(DraftwireError, match="no chat template"):
        base.generate([{"role": "user", "content": "Hi"}])


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([VOCAB], {}, f"id {VOCAB}"),
        ([5] * 512, {}, "maximum context length is 512 tokens. However, your messages resulted in 512"),
        pytest.param("x" * (3 << 20), {}, "over 2097152 bytes", id="huge"),
        ([{"role": "pirate", "content": "x"}], {}, "messages.0.role"),
        ("x", {"temperature": float("nan")}, "temperature"),
        ("x", {"temperature": -1}, "temperature"),
        ("x", {"top_p": -0.1}, "top_p"),
        ("x", {"min_p": 2}, "min_p"),
        ("x", {"seed": -2}, "seed"),
        ("x", {"max_tokens": -2}, "max_tokens"),
        ("x", {"max_tokens": 3, "min_tokens": 4}, "min_tokens"),
        ("x", {"repetition_penalty": 0}, "repetition_penalty"),
        ("x", {"presence_penalty": float("nan")}, "presence_penalty"),
        ("x", {"logit_bias": {VOCAB: 1}}, "logit_bias holds the id"),
        ("x", {"logit_bias": {1: float("inf")}}, "logit_bias"),
        ("x", {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ("x", {"resume_token_ids": [VOCAB]}, "resume_token_ids"),
        ("x", {"resume_token_ids": [EOS, 5]}, "past the end"),
        ("x", {"stop": ["x"] * 65}, "over 64"),
        ("x", {"logprobs": 21}, "logprobs"),
        ("x", {"cache_salt": "s" * 2000}, "cache_salt"),
        ("x", {"regex": "("}, "grammar cannot be used"),
        ("x", {"regex": "a", "choice": ["a"]}, "one grammar"),
        ("x", {"regex": "a", "ignore_eos": True}, "cannot go with"),
        ("x", {"choice": []}, "at least one"),
        ("x", {"json_schema": "{"}, "json_schema:1: not valid JSON"),
        ("x", {"json_schema": "[" * 100000}, "nested too deeply"),
        ("x", {"json_schema": nested(70)}, "over 64 deep"),
        ("x", {"json_schema": {"description": "d" * 300000}}, "grammar is over"),
        ("x", {"json_schema": {"$ref": "other.json"}}, "grammar cannot be used"),
        ("x", {"json_schema": {"type": "array", "uniqueItems": True}, "strict": True}, "uniqueItems"),
    ],
)
def test_bad_input_gets_a_clear_refusal(pair, prompt, options, message):
    with pytest.raises(DraftwireError, match=message) as refusal:
        pair.client.generate(prompt, **options)
    assert refusal.value.code is Code.INVALID_ARGUMENT


def test_a_tiny_temperature_is_greedy_and_huge_caps_are_harmless(plain, pair):
    answer = pair.client.generate(
        PROMPT, temperature=5e-324, top_p=0.9, top_k=2**32 - 1, max_draft_tokens=2**32 - 1, **LONG
    )
    assert answer.token_ids == plain.client.generate(PROMPT, **LONG).token_ids
    assert torch.isfinite(torch.tensor(list(vars(answer.timings).values()))).all()


def test_a_schema_that_overflows_the_compiler_is_refused_without_its_backtrace(plain):
    def branch(name):
        return {"type": "object", "properties": {f"{name}{at}": {"type": "string"} for at in range(3)}}

    schema = {"allOf": [{"anyOf": [branch(f"a{at}"), branch(f"b{at}")]} for at in range(9)]}
    with pytest.raises(DraftwireError, match=r"^the grammar cannot be used: it is too complex$"):
        plain.client.generate("x", json_schema=schema)
