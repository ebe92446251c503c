import jsonschema
import numpy as np
import pytest

from draftwire.errors import DraftwireError
from draftwire.generation import Completion
from draftwire_verifier.limits import Limits
from support.tool_calls import (
    ARGUMENTS,
    CALLS,
    SCHEMA,
    TOOLS,
    calls_of,
    either_vocabulary,
    every_format,
    harness,
    said,
    written,
)

OTHER_ENDINGS = ("</arg_value>", "</\uff5cDSML\uff5cparameter>")


@every_format
@either_vocabulary
def test_a_call_that_the_template_wrote_fits_the_grammar_and_parses_to_itself(name, tokens):
    model = harness(name, tokens)
    assert model.chat.tool_traits.format.name == name
    calls, content = (CALLS[:1], "") if name == "llama3" else (CALLS, "On it.")
    text = written(model, calls, content=content, reasoning="Hm.\n\nYes.")
    turn = model.turn(tools=TOOLS)
    assert model.allows(turn, text)
    answer = model.parse(turn, text)
    assert (answer.reasoning, answer.text, calls_of(answer)) == ("Hm.\n\nYes.", content, calls)
    assert answer.finish_reason == "tool_calls" and len({call.id for call in answer.tool_calls}) == len(calls)
    if not tokens:
        for cut in range(0, len(text), 7):
            parser, piece = turn.parser(0), Completion()
            parser.push(0, text[:cut], piece)
            parser.push(0, text[cut:], piece)
            parser.finish("stop", piece)
            assert (piece.reasoning, piece.text, piece.tool_calls) == (answer.reasoning, content, answer.tool_calls)


@every_format
@either_vocabulary
def test_a_call_that_is_cut_off_is_never_whole(name, tokens):
    model = harness(name, tokens)
    form = model.chat.tool_traits.format
    ids = model.encode(written(model, CALLS[2:]).lstrip().removesuffix("".join(form.closer + form.optional_tail)))
    turn = model.turn(tools=TOOLS, tool_choice="required")
    whole = model.parse(turn, ids).tool_calls[0]
    for cut in (at for at in range(1, len(ids)) if "\ufffd" not in model.tokenizer.decode(ids[:at])):
        answer = model.parse(turn, ids[:cut], "stop")  # as a stop string would
        assert answer.finish_reason == "length" and not answer.text
        assert all(not call.complete and whole.arguments.startswith(call.arguments) for call in answer.tool_calls)


@every_format
@either_vocabulary
def test_whatever_the_grammar_allows_parses_to_calls_that_fit_their_schemas(name, tokens):
    model, random = harness(name, tokens), np.random.default_rng(0)
    turn = model.turn(Limits(max_tool_calls=3), tools=TOOLS, tool_choice="required", allowed_tools=["plan"])
    start, finished = model.grammar(turn), 0
    plain = [len(model.tokenizer.token_bytes(token)) == 1 for token in range(model.tokenizer.vocab_size)]
    endings = [model.encode(each) for each in ("\n</parameter>", '<|"|>', '"', "</think>", *OTHER_ENDINGS)]
    for _ in range(6):
        grammar, ids, planned = start.fork(), [], []
        while len(ids) < 1500:
            allowed = grammar.allowed()
            if not planned and allowed.sum() > 100 and random.random() < 0.5:  # free text would go on for ever
                planned = [*endings[random.integers(len(endings))]]
            if not planned or not allowed[token := planned.pop(0)]:
                weights = allowed * np.where(plain, 1.0, 3.0)
                token, planned = int(random.choice(len(allowed), p=weights / weights.sum())), []
            if token == model.end:
                answer = model.parse(turn, ids)
                assert answer.finish_reason == "tool_calls" and 1 <= len(answer.tool_calls) <= 3 and not answer.text
                for tool, arguments in calls_of(answer):
                    assert tool == "plan"
                    jsonschema.validate(arguments, SCHEMA)
                finished += 1
                break
            grammar.advance(token)
            ids.append(token)
    assert finished >= 3


@every_format
@either_vocabulary
def test_the_grammar_follows_the_schema_and_the_choice(name, tokens):
    model = harness(name, tokens)
    good, other = (written(model, calls).lstrip() for calls in (CALLS[2:], CALLS[1:2]))
    faults = [
        {"days": 10},
        {"days": "x"},
        {"unit": "k"},
        {"code": "4/x"},
        {"note": "longer"},
        {"stops": [{}]},
        {"z": 1},
    ]
    wrong = [{key: each[key] for key in [*ARGUMENTS, "z"] if key in each} for each in (ARGUMENTS | f for f in faults)]
    bad = [written(model, [("plan", each)]) for each in [*wrong, {"text": "a"}]]
    both = written(model, CALLS[1:]) if name != "llama3" else None
    turn = model.turn(tools=TOOLS)
    assert model.allows(turn, "Hello.") and model.allows(turn, good)
    assert not any(model.allows(turn, each) for each in bad)
    turn = model.turn(tools=TOOLS, tool_choice="required")
    assert model.allows(turn, other) and not model.allows(turn, "Hello.")
    turn = model.turn(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "plan"}})
    assert model.allows(turn, good) and not model.allows(turn, other)
    assert not both or not model.allows(model.turn(tools=TOOLS, parallel_tool_calls=False), both)
    turn = model.turn(tools=TOOLS, json_object=True)
    assert model.allows(turn, '{"a": 1}') and not model.allows(turn, "Hello.")
    tagged = "<|python_tag|>" * (name == "llama3") + good
    assert model.allows(turn, tagged) and calls_of(model.parse(turn, tagged)) == CALLS[2:]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("generic", "Write <tool_call> and a list.\n"),
        ("generic", "It ends in <tool_ca"),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", 'Like so: {"name": "plan.b", "parameters": {}}'),
        ("hermes", "Later <think> is text."),
    ],
)
def test_text_that_looks_like_a_call_stays_text(name, text):
    model = harness(name, False)
    turn = model.turn(tools=TOOLS)
    answer = model.parse(turn, text)
    assert model.allows(turn, text)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == (text, [], "stop")


def test_a_marker_counts_only_as_its_token_and_only_where_a_call_may_come():
    model = harness("hermes")
    text = written(model, CALLS[1:2])
    spelled = [token for letter in text for token in model.encode(letter)]
    assert model.parse(model.turn(tools=TOOLS), spelled).text == text
    turn = model.turn(tools=TOOLS, tool_choice="none")
    assert "plan" not in turn.prompt and model.parse(turn, text).text == text
    mention = "I answer within <tool_call></tool_call> tags."
    turn = model.turn(tools=TOOLS)
    assert model.allows(turn, f"<think>{mention}</think>Hi")
    assert model.parse(turn, f"<think>{mention}</think>Hi").reasoning == mention


@either_vocabulary
def test_a_response_format_applies_after_reasoning(tokens):
    opened = harness("hermes", tokens, "<think>\n")
    turn = opened.turn(choice=[" A", "B"])
    assert opened.allows(turn, "Not {json}.\n</think>\n\n A") and not opened.allows(turn, "Hm.</think>C")
    answer = opened.parse(turn, "Not {json}.\n</think>\n\n A")
    assert (answer.reasoning, answer.text) == ("Not {json}.", " A")
    assert opened.parse(turn, "Cut of", "length").reasoning == "Cut of"
    off = opened.turn(reasoning_effort="none")
    assert off.prompt.endswith("</think>\n\n") and opened.parse(off, "Hi").text == "Hi"
    free = harness("hermes", tokens)
    turn = free.turn(json_object=True)
    assert free.allows(turn, "<think>Hm.</think>\n{}") and free.allows(turn, "{}") and not free.allows(turn, "Hm.")


def test_only_the_last_turn_can_leave_reasoning_open():
    model, question = harness("hermes"), {"role": "user", "content": "What is <think>"}
    assert model.parse(model.turn(messages=[question]), "A tag.").text == "A tag."
    begun = [question, {"role": "assistant", "content": "<think>So"}]
    answer = model.parse(model.turn(messages=begun, continue_final_message=True), " then</think>Yes")
    assert (answer.reasoning, answer.text) == (" then", "Yes")
    begun[1]["content"] = "It is"
    assert model.turn(messages=begun, continue_final_message=True).parser(0) is None


@every_format
def test_results_reach_the_prompt_after_their_calls(name):
    results = [{"role": "tool", "tool_call_id": f"id-{at}", "content": f"result {at}"} for at in range(2)]
    prompt = harness(name).turn(messages=[{"role": "user", "content": "Go."}, said(CALLS[1:]), *results]).prompt
    assert prompt.index("plan.b") < prompt.index("result 0") < prompt.index("result 1")
    assert (prompt.index("days") > prompt.index("result 0")) == (name == "llama3")


def strict(schema):
    return {"tools": [{"name": "t", "strict": True, "parameters": schema}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tools": [{"name": f"t{at}"} for at in range(513)]}, "tools: there are over 512"),
        ({"tools": [{"name": "t", "description": "x" * 2**20}]}, "tools: they are over"),
        ({"tools": [{"name": 'a"b'}]}, "tools.0.name"),
        ({"tools": [{"name": "t"}] * 2}, "two tools named 't'"),
        ({"tools": [{"name": "t", "parameters": "{"}]}, "tools.0.parameters: not valid JSON"),
        (strict({"properties": 3}), "t: properties in a tool's schema"),
        (strict({"properties": {"a": {"$ref": "#/b"}}}), "refers to '#/b'"),
        (strict({"properties": {"a": {"$ref": "#/properties/a"}}}), "unfolds to over"),
        (strict({"properties": {"a": {"anyOf": []}}}), "no value fits"),
        ({"tools": [{"name": "t", "strict": True, "parameters": {"not": {}}}]}, "cannot enforce not"),
        ({"tools": TOOLS, "allowed_tools": ["x"]}, "tool_choice: there is no tool named 'x'"),
        ({"tool_choice": "required"}, "tool_choice: needs tools"),
        ({"messages": [{"role": "tool", "tool_call_id": "x"}]}, "messages.0.tool_call_id"),
    ],
)
def test_bad_tools_are_refused_by_name(fields, message):
    model = harness("gemma4")
    with pytest.raises(DraftwireError, match=message):
        model.grammar(model.turn(**fields))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_as_many_tools_as_the_limit_compile(name):
    model = harness(name)
    schemas = [SCHEMA | {"properties": SCHEMA["properties"] | {f"p{at}": {"type": "integer"}}} for at in range(511)]
    text = written(model, CALLS[2:])
    tools = [{"name": f"tool_{at}", "parameters": each} for at, each in enumerate(schemas)]
    assert model.allows(model.turn(tools=[*tools, TOOLS[0]]), text)
