"""Tool calls and reasoning from end to end, through the SDKs that agents use."""

import json

import anthropic
import jsonschema
import openai
import pytest
from tokenizers import Tokenizer

import tool_calls
from draftwire.serving.security import Security
from draftwire_cli.options import TARGET
from support.models import edited_copy, write_model, write_tokenizer
from support.tool_templates import template

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "São Paulo"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
FUNCTION = {"name": "weather", "description": "Forecast.", "parameters": SCHEMA}
ASK = [{"role": "user", "content": "Rain?"}]
TRAINED_FOR_TOOLS = ("HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct")
TOKEN = "a-token-of-some-length"
REASONING_FORMATS = template("qwen-xml", "{{ '' if enable_thinking is false else '<think>' }}")


@pytest.fixture(scope="module")
def server(shared, tmp_path_factory):
    """A model that reasons until a bias on its closer tells, and drafts for itself."""
    folder = tmp_path_factory.mktemp("agent")
    write_model(folder / "base", vocab_size=317, max_position_embeddings=2048)

    def favour_closer(tensors):
        tensors["lm_head.weight"][316] *= 4

    model = edited_copy(folder / "base", folder / "model", favour_closer)
    write_tokenizer(model, template=REASONING_FORMATS)
    tokenizer = Tokenizer.from_file(f"{model}/tokenizer.json")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(f"{model}/tokenizer.json")
    return shared.verifier(model, shared.drafter(model), security=Security(TOKEN))


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=TOKEN, max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key=TOKEN, max_retries=0) as made:
        yield made


@pytest.fixture(scope="module")
def model(client):
    return client.models.list().data[0].id


def chat(model, **more):
    tools, choice = [{"type": "function", "function": FUNCTION}], {"type": "function", "function": {"name": "weather"}}
    return {"model": model, "messages": ASK, "tools": tools, "tool_choice": choice, "temperature": 0} | more


@pytest.fixture(scope="module")
def expected(client, model):
    """The reasoning and the call of plain decoding."""
    answer = client.chat.completions.create(**chat(model), extra_body={"max_draft_tokens": 0})
    message = answer.choices[0].message
    assert answer.choices[0].finish_reason == "tool_calls" and answer.speculation["drafted"] == 0
    assert message.reasoning and message.content is None and answer.usage.completion_tokens_details.reasoning_tokens
    jsonschema.validate(json.loads(message.tool_calls[0].function.arguments), SCHEMA)
    return answer


def parts(answer):
    message = answer.choices[0].message
    return message.reasoning, [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]


def test_a_call_is_the_same_with_drafts_and_streamed(client, model, expected):
    drafted = client.chat.completions.create(**chat(model))
    assert parts(drafted) == parts(expected) and drafted.speculation["accepted"] > 20
    with client.chat.completions.stream(**chat(model)) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 1
        assert parts(stream.get_final_completion()) == parts(expected)


def test_sampled_parallel_calls_are_the_same_with_drafts(client, model):
    request = chat(model, tool_choice="required", temperature=1.5, seed=3, n=6, reasoning_effort="none")
    drafted, plain = (
        client.chat.completions.create(**request, max_tokens=500, extra_body={"max_draft_tokens": depth})
        for depth in (4, 0)
    )
    assert drafted.choices == plain.choices and drafted.speculation["accepted"]
    assert max(len(choice.message.tool_calls) for choice in plain.choices) > 1


def responses(model, **more):
    tools, choice = [{"type": "function", **FUNCTION}], {"type": "function", "name": "weather"}
    return {"model": model, "input": "Rain?", "tools": tools, "tool_choice": choice, "temperature": 0} | more


def test_responses_reason_call_and_take_their_output_back(client, model, expected):
    whole = client.responses.create(**responses(model))
    with client.responses.stream(**responses(model)) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (whole, streamed):
        thought, call = response.output
        assert (thought.content[0].text, [(call.call_id, call.name, call.arguments)]) == parts(expected)
        assert response.status == call.status == "completed"
        assert response.usage.total_tokens == expected.usage.total_tokens
    assert "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == call.arguments
    openai.types.responses.Response.model_validate(whole.to_dict())

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    more = {"tool_choice": "none", "reasoning": {"effort": "none"}, "max_output_tokens": 12}
    with client.responses.stream(**responses(model, input=[*ASK, *streamed.output, result], **more)) as stream:
        events = list(stream)
    history = [*ASK, expected.choices[0].message, {"role": "tool", "tool_call_id": call.call_id, "content": "Wet."}]
    same = client.chat.completions.create(
        **chat(model, messages=history, tool_choice="none"), reasoning_effort="none", max_tokens=12
    )
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == events[-1].response.output_text == same.choices[0].message.content != ""
    assert events[-1].response.usage.input_tokens == same.usage.prompt_tokens


def test_responses_hold_text_to_a_format_after_reasoning(client, model):
    shape = {"format": {"type": "json_schema", "name": "w", "schema": SCHEMA | {"additionalProperties": False}}}
    response = client.responses.create(model=model, input="Rain?", text=shape, temperature=0)
    jsonschema.validate(json.loads(response.output_text), SCHEMA)
    assert [item.type for item in response.output] == ["reasoning", "message"]


def messages(model, **more):
    tools = [
        {"name": "weather", "description": "Forecast.", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}
    ]
    return {"model": model, "messages": ASK, "tools": tools, "tool_choice": {"type": "tool", "name": "weather"}} | more


GREEDY = {"extra_body": {"temperature": 0}}


def test_messages_reason_call_and_take_their_content_back(claude, client, model, expected):
    whole = claude.messages.create(**messages(model), max_tokens=900, **GREEDY)
    with claude.messages.stream(**messages(model), max_tokens=900, **GREEDY) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, call = message.content
        assert (thought.thinking, [(call.id, call.name, json.dumps(call.input, ensure_ascii=False))]) == parts(expected)
        assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", expected.usage.completion_tokens)
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == expected.usage.prompt_tokens
    assert claude.messages.count_tokens(**messages(model)).input_tokens == expected.usage.prompt_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Wet."}]}
    history = [*ASK, {"role": "assistant", "content": streamed.content}, {"role": "user", "content": [result]}]
    more = messages(model, messages=history, tool_choice={"type": "none"}, thinking={"type": "disabled"}, system="Hi.")
    answer = claude.messages.create(**more, max_tokens=12, **GREEDY)
    history = [expected.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Wet."}]
    request = chat(model, messages=[{"role": "system", "content": "Hi."}, *ASK, *history], tool_choice="none")
    same = client.chat.completions.create(**request, reasoning_effort="none", max_tokens=12).choices[0].message.content
    assert [block.text for block in answer.content] == [same]
    stopped = claude.messages.create(**more, max_tokens=12, stop_sequences=[same[-2:]], **GREEDY)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", same[-2:])


def test_no_dialect_reports_a_cut_call_as_whole(client, claude, model, expected):
    most = expected.usage.completion_tokens - 30
    choice = client.chat.completions.create(**chat(model), max_tokens=most).choices[0]
    assert choice.finish_reason == "length" and choice.message.tool_calls
    events = list(client.responses.create(**responses(model), max_output_tokens=most, stream=True))
    assert events[-1].type == "response.incomplete" and events[-1].response.output[-1].status == "incomplete"
    assert "response.function_call_arguments.done" not in {event.type for event in events}
    message = claude.messages.create(**messages(model), max_tokens=most, **GREEDY)
    assert (message.stop_reason, message.content[-1].input) == ("max_tokens", {})


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this server stores nothing"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "only function tools"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input.0"),
        ({"include": ["message.output_text.logprobs"]}, "include: logprobs"),
    ],
)
def test_responses_refuse_by_name(client, model, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**responses(model, **fields))


def test_messages_refuse_in_anthropics_shape(claude, model):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        claude.messages.create(model=model, messages=[{"role": "user", "content": "x" * 3000}], max_tokens=1)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(anthropic.BadRequestError, match="image"):
        claude.messages.count_tokens(model=model, messages=[{"role": "user", "content": [{"type": "image"}]}])
    with pytest.raises(anthropic.NotFoundError):
        claude.messages.create(model="other", messages=ASK, max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError):
        claude.with_options(api_key="wrong").messages.create(model=model, messages=ASK, max_tokens=1)


@pytest.mark.slow
@pytest.mark.models(TARGET)
def test_the_default_model_calls_a_tool_once_and_then_answers(servers):
    city = {"additionalProperties": False, "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"name": "get_temperature", "description": "The current temperature in a city."}
    options = {"tools": [tool | {"parameters": city | {"type": "object"}}], "max_tokens": 50}
    client = servers.verifier(TARGET, max_draft_tokens=None, fixed_depth=False, threads=2).client
    chat = [{"role": "user", "content": "What is the temperature in Oslo? Use the tool."}]
    first = client.generate(chat, **options)
    (call,) = first.tool_calls
    assert json.loads(call.arguments) == {"city": "Oslo"} and first.speculation.accepted
    chat += first.message, {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees Celsius in Oslo."}
    second = client.generate(chat, **options)
    assert "17" in second.text and not second.tool_calls


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", [pytest.param(each, marks=pytest.mark.models(each)) for each in TRAINED_FOR_TOOLS])
def test_a_model_that_was_trained_for_tools_calls_them_and_uses_their_results(servers, name):
    verifier = servers.verifier(name, max_draft_tokens=None, fixed_depth=False, threads=2)
    coding_cases = tool_calls.CASES[8:11]
    assert [tool_calls.failure(verifier.http, case) for case in coding_cases] == [None] * 3
    assert verifier.metric("spec_decode_num_accepted_tokens_total") > 0
