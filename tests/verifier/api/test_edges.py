"""Text at the edges of tokenizers, stops and templates, and what evaluation harnesses and editors ask for."""

import json
import logging
from pathlib import Path

import pytest
import transformers

from draftwire import Completion, DraftwireError
from draftwire.client import Options
from draftwire.request import Request
from draftwire.wire.generate import read_request, write_request
from support.models import EOS, VOCAB, reference_logits, write_model, write_spm_model
from support.servers import eventually

HI = [{"role": "user", "content": "Hi"}]
LETTERS = {"logit_bias": dict.fromkeys(range(259, VOCAB), 50.0), "repetition_penalty": 5.0, "temperature": 0}


def post(server, route, **body):
    response = server.http.post(server.url + route, json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    *events, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return [*map(json.loads, events)]


def legacy(server, **body):
    """A completion's text and logprobs, which must be the same streamed and whole."""
    (whole,) = post(server, "/v1/completions", **body)["choices"]
    chunks = [chunk["choices"][0] for chunk in post(server, "/v1/completions", stream=True, **body)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks if chunk["logprobs"] for value in chunk["logprobs"][name]] == values
    return whole["text"], whole["logprobs"]


@pytest.fixture(scope="module")
def spm(shared, tmp_path_factory):
    return shared.verifier(write_spm_model(tmp_path_factory.mktemp("spm")))


@pytest.fixture(scope="module")
def configured(shared, tmp_path_factory):
    """`tiny`, published with a wrong end token, sampling defaults and infill tokens, and served with every flag."""
    folder = tmp_path_factory.mktemp("configured")
    write_model(folder, eos_token_id=0, vocab_size=VOCAB + 3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    published = {"eos_token_id": 0, "do_sample": True, "temperature": 0.8, "top_k": 5}
    Path(folder, "generation_config.json").write_text(json.dumps(published))
    template = folder / "other.txt"
    template.write_text("{{ mood }} {{ enable_thinking }}{% for m in messages %}[{{ m.content }}]{% endfor %}>")
    flags = {"chat_template": template, "chat_template_kwargs": '{"mood": "calm"}', "generation_config": True}
    return shared.verifier(str(folder), served_model_name=["small", "gpt-4"], **flags)


def test_every_field_crosses_the_wire():
    call = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "assistant", "content": "", "reasoning": "r", "name": "n", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": "c"},
    ]
    given = {
        "messages": messages,
        "tools": [{"name": "f", "description": "d", "parameters": "{}", "strict": True}],
        "tool_choice": "none",
        "reasoning_effort": "low",
        "chat_template_kwargs": {"a": [1]},
        "logit_bias": {3: 1.0},
        "add_special_tokens": False,
        "json_schema": "{}",
        "max_tokens": 5,
        "server_defaults": ["top_k"],
    }
    others = [{"prompt": "p", "regex": "r"}, {"text": "t", "choice": ["c"]}, {"token_ids": [1], "json_object": True}]
    for name, field in Request.model_fields.items():
        if name not in given and not any(name in other for other in others):
            default = field.default
            listed = [1] if name.endswith("_ids") else ["x"]
            given[name] = {bool: not default, float: 0.5, str: "x", list: listed}.get(type(default), 1)
    for fields in (given, *others):
        request = Request.read(fields)
        assert dict(read_request(write_request(request), 2, 1)) == dict(request)


def test_the_clients_type_hints_name_every_field():
    inputs = {"prompt", "messages", "token_ids", "text", "server_defaults"}
    assert Options.__annotations__.keys() - {"raw"} == Request.model_fields.keys() - inputs


def test_the_tokenizers_own_end_token_counts(configured):
    answer = configured.client.generate("Hi", logit_bias={EOS: 100}, max_tokens=5)
    assert (answer.token_ids, answer.finish_reason) == ([EOS], "stop")


def test_a_special_token_can_stop_or_show(pair):
    starts = {"logit_bias": {1: 100}, "max_tokens": 3}
    answer = pair.client.generate("Hi", stop="<|start|><|start|>", **starts)
    assert (answer.token_ids, answer.text, answer.stop_reason) == ([1, 1], "", "<|start|><|start|>")
    assert pair.client.generate("Hi", **starts).text == ""
    assert pair.client.generate("Hi", skip_special_tokens=False, **starts).text == "<|start|>" * 3


def test_sentencepiece_text_is_what_the_grammar_and_the_tokens_say(spm):
    party = "Party time 🎉\n"
    for prompt, raw in ((party, True), (party, False), (spm.client.tokenize(party, raw=True), False)):
        for text in (" A", '{"a": "é"}', "é A"):
            assert spm.client.generate(prompt, raw=raw, choice=[text]).text == text
    (word,) = spm.client.tokenize("A", raw=True, add_special_tokens=False)
    forced = {"logit_bias": {word: 100}, "max_tokens": 2}
    assert spm.client.generate([5, 6], **forced).text == spm.client.generate(party, raw=True, **forced).text == " A A"
    assert spm.client.generate("Hi", **forced).text == "A A"  # a turn opens no word with a space


def test_offsets_and_logprobs_agree_with_the_text_however_it_comes(plain, pair):
    body = {"prompt": [10, 20, 30], "max_tokens": 12, "logprobs": 0, **LETTERS}
    text, whole = legacy(plain, **body)
    assert whole["text_offset"] == list(range(0, 24, 2))
    before = pair.metric("spec_decode_num_draft_tokens_total")
    for server in (plain, pair):
        assert legacy(server, stop=[text[3:9] + "!"], **body) == (text, whole)
        assert legacy(server, stop=text[8:13], **body) == (text[:8], {name: each[:4] for name, each in whole.items()})
    assert pair.metric("spec_decode_num_draft_tokens_total") > before
    ended = {"logit_bias": {EOS: 100, 259: 90}, "min_tokens": 2}
    text, logprobs = legacy(pair, **body | ended | {"repetition_penalty": 1})
    assert "".join(logprobs["tokens"]) == text == "eeee"


@pytest.mark.parametrize("server", ["pair", "spm"])
def test_tokenize_and_detokenize(request, server):
    server, text = request.getfixturevalue(server), "Grüße, 世界 <|end|>"
    bare = {"prompt": text, "add_special_tokens": False}
    ids = server.client.tokenize(text, raw=True, add_special_tokens=False)
    assert post(server, "/tokenize", **bare) == {"tokens": ids, "count": len(ids), "max_model_len": 512}
    assert server.client.detokenize(ids) == post(server, "/detokenize", tokens=ids)["prompt"] == text
    assert server.client.detokenize(ids, skip_special_tokens=True) == "Grüße, 世界 "
    chat = post(server, "/tokenize", messages=HI)["tokens"]
    assert (
        chat == server.client.tokenize("Hi")
        and len(chat) == server.client.generate("Hi", max_tokens=1).usage.prompt_tokens
    )
    assert len(server.client.tokenize("x" * 2000, raw=True)) >= 2000
    with pytest.raises(DraftwireError, match=f"id {VOCAB}"):
        server.client.detokenize([VOCAB])
    with pytest.raises(DraftwireError, match="over 262144 tokens"):
        server.client.tokenize("x " * 200_000, raw=True)


def test_the_operators_template_variables_and_a_requests_own(configured):
    def prompt(messages=HI, **options):
        return configured.client.detokenize(configured.client.tokenize(messages, **options))

    assert prompt() == "calm [Hi]>"
    assert prompt(reasoning_effort="none") == "calm False[Hi]>"
    assert prompt(reasoning_effort="high", chat_template_kwargs={"mood": "wild"}) == "wild True[Hi]>"
    assert prompt([*HI, {"role": "assistant", "content": "So"}], continue_final_message=True) == "calm [Hi][So"


def test_the_publishers_sampling_fills_only_what_is_unset(configured):
    def text(**options):
        answer = configured.client.generate("Hi", seed=3, max_tokens=12, **options).text
        body = post(configured, "/v1/chat/completions", messages=HI, seed=3, max_tokens=12, **options)
        assert body["choices"][0]["message"]["content"] == answer
        return answer

    assert text() == text(temperature=0.8, top_k=5) != text(temperature=0)
    assert text(top_k=0) == text(temperature=0.8, top_k=-1) != text()


def test_served_names(configured):
    assert [each["id"] for each in configured.http.get(f"{configured.url}/v1/models").json()["data"]] == [
        "small",
        "gpt-4",
    ]
    own = configured.client.info().target.model
    for asked, stated in ((None, "small"), ("gpt-4", "gpt-4"), (own, own)):
        assert post(configured, "/v1/completions", model=asked, prompt="x", max_tokens=1)["model"] == stated


def test_a_suffix_uses_the_models_infill_tokens(configured, plain):
    ids = configured.client.tokenize("def f(", suffix="):")
    assert configured.client.detokenize(ids) == "<|fim_prefix|>def f(<|fim_suffix|>):<|fim_middle|>"
    answer = post(configured, "/v1/completions", prompt="def f(", suffix="):", temperature=0, max_tokens=6)
    assert answer["choices"][0]["text"] == configured.client.generate(ids, temperature=0, max_tokens=6).text
    with pytest.raises(DraftwireError, match="suffix: this model has no fill-in-the-middle tokens"):
        plain.client.generate("def f(", suffix="):")


def test_a_request_has_an_id_a_line_in_the_log_and_a_count(plain, caplog):
    def counts():
        return plain.metric("requests_total", outcome="refused"), plain.metric("http_refusals_total")

    before = counts()
    with caplog.at_level(logging.INFO, "draftwire.requests"):
        plain.client.generate("secret", max_tokens=2)
        bodies = [
            {"prompt": "secret", "max_tokens": 2, "ignore_eos": True},
            {"prompt": "secret", "unheard_of": "secret"},
            {"prompt": "secret" * 200},
        ]
        good, bad, long = (plain.http.post(f"{plain.url}/v1/completions", json=body) for body in bodies)
        lost = plain.http.get(f"{plain.url}/secret")
        eventually(lambda: len(caplog.records) == 5)
    lines = {record.fields["id"]: record.fields for record in caplog.records}
    line = lines[good.headers["x-request-id"]]
    assert good.json()["id"] == f"cmpl-{line['id']}" and good.json()["system_fingerprint"].startswith("fp_")
    assert {
        "route": "/v1/completions",
        "status": 200,
        "outcome": "length",
        "completion_tokens": 2,
    }.items() <= line.items()
    assert [lines[each.headers["x-request-id"]]["status"] for each in (bad, long, lost)] == [400, 400, 404]
    assert lines[bad.headers["x-request-id"]]["field"] == "unheard_of"
    assert len(lines) == 5 and "secret" not in str(lines)
    assert counts() == (before[0] + 2, before[1] + 3)
    assert long.json()["error"]["code"] == "context_length_exceeded"
    assert "POST /v1/chat/completions" in lost.json()["error"]["message"]


def test_prompt_logprobs_are_the_models_and_resume(plain, pair, tiny):
    prompt = [3 + at * 7 % 300 for at in range(300)]
    pieces = list(pair.client.stream(prompt, prompt_logprobs=2, max_tokens=0))
    answer, expected = Completion.join(pieces), reference_logits(tiny, prompt).log_softmax(1)
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([], "", "length")
    assert [entry.picked.token_id for entry in answer.prompt_logprobs] == prompt
    for entry, row in zip(answer.prompt_logprobs[1:], expected, strict=False):
        assert entry.picked.logprob == pytest.approx(row[entry.picked.token_id].item(), abs=0.02)
        assert [other.logprob for other in entry.top] == pytest.approx(row.topk(2).values.tolist(), abs=0.02)
    for server in (plain, pair):  # the second has the prompt in its prefix store by now
        longer = server.client.generate(prompt, prompt_logprobs=2, max_tokens=9)
        assert longer.prompt_logprobs == answer.prompt_logprobs
        assert longer.token_ids == plain.client.generate(prompt, max_tokens=9).token_ids
    had = len(pieces[0].prompt_logprobs)
    rest = plain.client.generate(prompt, prompt_logprobs=2, max_tokens=0, resume_prompt_logprobs=had)
    assert 0 < had < 300 and rest.prompt_logprobs == answer.prompt_logprobs[had:]


@pytest.mark.parametrize("server", ["pair", "spm"])
def test_echo_returns_the_prompts_logprobs_for_evaluation_harnesses(request, server):
    server, prompt = request.getfixturevalue(server), "A test é"
    ids = server.client.tokenize(prompt, raw=True)
    text, logprobs = legacy(server, prompt=prompt, echo=True, logprobs=1, max_tokens=1, logit_bias={EOS: 100})
    assert text == prompt and len(logprobs["tokens"]) == len(ids) + 1
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["text_offset"][-3:] == [7, 7, 8]
    scored = server.client.generate(ids, prompt_logprobs=0, max_tokens=0).prompt_logprobs
    assert logprobs["token_logprobs"][1:-1] == [entry.picked.logprob for entry in scored[1:]]
    (ranked,) = post(server, "/v1/completions", prompt=ids, prompt_logprobs=1, max_tokens=0)["choices"]
    assert ranked["prompt_logprobs"][0] is None and ranked["text"] == ""
    assert ranked["prompt_logprobs"][1][str(ids[1])]["logprob"] == scored[1].picked.logprob


def test_an_empty_template_file_is_refused(servers, tiny, tmp_path):
    (path := tmp_path / "template.jinja").write_text("\n")
    with pytest.raises(DraftwireError, match="is empty"):
        servers.verifier(tiny, chat_template=path)
