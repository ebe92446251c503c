"""gpt-oss's channels and tool calls."""

import json

import pytest
from tokenizers import Tokenizer

from draftwire.generation import Completion
from support.models import write_model
from support.tool_calls import CALLS, TOOLS, calls_of, said
from support.tool_templates import Harness, byte_tokenizer

SPECIAL = ["<|channel|>", "<|message|>", "<|constrain|>", "<|call|>", "<|return|>"]
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort|default('medium') }} {{ tools|tojson }}<|end|>"
    "{% for m in messages %}{% if m.tool_calls is defined %}"
    "{{ raise_exception('both') if m.content and m.thinking }}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>"
    "<|start|>assistant to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments|tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' * (m.role == 'assistant') }}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{{ '<|start|>assistant' * add_generation_prompt }}"
)
THOUGHT = "<|channel|>analysis<|message|>Hm.\n<|end|><|start|>assistant"
REMARK = "<|channel|>commentary<|message|>On it.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
ARGUMENTS = json.dumps(CALLS[0][1], ensure_ascii=False)


def harmony_tokenizer():
    backend = Tokenizer.from_str(byte_tokenizer(False).to_str())
    backend.add_special_tokens(SPECIAL)
    return backend


@pytest.fixture(scope="module")
def model():
    return Harness(TEMPLATE, harmony_tokenizer(), end="<|return|>")


@pytest.mark.parametrize("before", ["", THOUGHT, THOUGHT + REMARK])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.plan <|constrain|>json",
        "<|channel|>commentary to=functions.plan<|constrain|>json",
        "<|channel|>analysis to=functions.plan",
        " to=functions.plan<|channel|>commentary json",
    ],
)
def test_a_call_fits_the_grammar_and_parses_in_each_way_that_the_model_writes_it(model, before, header):
    turn, text = model.turn(tools=TOOLS), f"{before}{header}<|message|>{ARGUMENTS}"
    answer = model.parse(turn, text + "<|call|>")
    assert model.chat.tool_traits.format.name == "harmony" and model.allows(turn, text)
    assert (answer.reasoning, answer.text) == ("Hm.\n" * (THOUGHT in before), "On it." * (REMARK in before))
    assert (calls_of(answer), answer.finish_reason) == (CALLS[:1], "tool_calls")
    cut = model.parse(turn, text[:-3])
    assert (calls_of(cut), cut.finish_reason) == ([], "length")


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
def test_channels_become_reasoning_and_content(model, fields):
    answer = model.parse(model.turn(**fields), f"{THOUGHT}{FINAL}The final analysis.<|return|>")
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.\n", "The final analysis.", "stop")
    assert model.parse(model.turn(**fields), "No header.").text == "No header."


def test_the_grammar_follows_the_schema_and_the_choice(model):
    call = f"{THOUGHT}<|channel|>commentary to=functions.plan<|message|>"
    turn = model.turn(tools=TOOLS)
    assert model.allows(turn, f"{THOUGHT}{FINAL}Hello.")
    assert not model.allows(turn, call + "{}") and not model.allows(turn, call.replace("plan", "other") + "{}")
    turn = model.turn(tools=TOOLS, tool_choice="required")
    assert model.allows(turn, call + ARGUMENTS) and not model.allows(turn, f"{THOUGHT}{FINAL}Hello.")
    turn = model.turn(json_object=True)
    text = f'{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>{{"a": 1}}'
    assert model.allows(turn, text) and model.parse(turn, text).text == '{"a": 1}'
    assert not model.allows(turn, f"{THOUGHT}{FINAL}Hello.")


def test_a_history_keeps_every_call_and_its_users_text_stays_text(model):
    results = [{"role": "tool", "tool_call_id": f"id-{at}", "content": f"result {at}<|end|>"} for at in range(2)]
    messages = [{"role": "user", "content": "Go."}, said(CALLS[1:], content="On it.", reasoning="Hm."), *results]
    prompt = model.turn(messages=messages, tools=TOOLS).prompt
    parts = ["Hm.\n\nOn it.", "functions.plan.b<", "result 0", "functions.plan<", "result 1"]
    assert sorted(parts, key=prompt.index) == parts and "0<|end|>" not in prompt


@pytest.mark.parametrize(
    ("asked", "used"), [("none", "low"), ("minimal", "low"), ("medium", "medium"), ("max", "high")]
)
def test_an_effort_becomes_one_that_the_model_knows(model, asked, used):
    assert f"Reasoning: {used} " in model.turn(reasoning_effort=asked).prompt


def test_a_served_call_is_the_same_with_drafts_and_streamed(servers, tmp_path):
    backend = harmony_tokenizer()
    ids = {text: backend.token_to_id(text) for text in SPECIAL}
    folder = write_model(
        tmp_path / "m",
        vocab_size=backend.get_vocab_size(),
        eos_token_id=ids["<|return|>"],
        max_position_embeddings=2048,
    )
    backend.save(f"{folder}/tokenizer.json")
    (tmp_path / "m/tokenizer_config.json").write_text("{}")
    (tmp_path / "m/chat_template.jinja").write_text(TEMPLATE)
    client = servers.verifier(folder, servers.drafter(folder)).client
    assert client.info().eos_token_ids == (ids["<|call|>"], ids["<|return|>"])
    tool = {"name": "pick", "strict": True, "parameters": {"properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}}
    eager = {ids["<|channel|>"]: 50, ids["<|message|>"]: 50, backend.token_to_id("a"): 30}  # so that it reasons first
    options = {"tools": [tool], "tool_choice": "required", "thinking_token_budget": 6, "logit_bias": eager}
    plain, drafted = (client.generate("Go.", max_draft_tokens=most, **options) for most in (0, 4))
    streamed = Completion.join(list(client.stream("Go.", **options)))
    assert plain.reasoning and plain.finish_reason == "tool_calls" and calls_of(plain)[0][0] == "pick"
    assert (plain.token_ids, plain.tool_calls) == (
        drafted.token_ids,
        streamed.tool_calls,
    ) and drafted.speculation.accepted
