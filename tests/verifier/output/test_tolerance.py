"""The grammar takes whatever valid call a model writes, in every format, and no ordinary schema is refused."""

import functools
import json
import random

import pytest

from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.parsing.content_grammar import prepare_schema
from draftwire_verifier.output.parsing.lark import GrammarSource
from support.tool_calls import ARGUMENTS, CALLS, SCHEMA, TOOLS, calls_of, either_vocabulary, every_format, harness
from support.tool_templates import Harness, byte_tokenizer, template

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
POINT = {"type": "object", "properties": {"x": NUMBER, "y": NUMBER}}
CHAIN = {f"d{at}": {"properties": {"next": {"$ref": f"#/$defs/d{at + 1}"}}} for at in range(1000)}


def of(**properties):
    return {"type": "object", "properties": properties}


VALID_CALLS = {
    "another order": (of(path=TEXT, limit=NUMBER, at=POINT), {"at": {"y": 1, "x": 2}, "limit": 5, "path": "a"}),
    "a look-ahead": (of(a=TEXT | {"pattern": r"^(?!\.)\S+$"}), {"a": "x.y"}),
    "a count that floats": (of(a=TEXT | {"pattern": r"\w+@\w+\.\w{2,63}"}), {"a": "to a@b.org or c@d.org now"}),
    "anchors in branches": (of(a=TEXT | {"pattern": "^a|b$"}), {"a": "axe"}),
    "a long maxLength": (of(a=TEXT | {"maxLength": 5000}, b={"maxItems": 10**6}), {"a": "x" * 300, "b": [1]}),
    "a reference to a property": (
        of(
            home=POINT,
            work={"$ref": "#/properties/home"},
            all={"items": {"$ref": "#/properties/home"}, "type": "array"},
        ),
        {"work": {"x": 1}, "all": [{"y": 2}]},
    ),
    "free keys": (
        of(tags={"type": "object", "additionalProperties": TEXT}),
        {"tags": {"a b": "c", "Oslo, Norway": "d", "http://é/": "e"}},
    ),
    "listed keys": (of(**{"a b": NUMBER, "dc:title": TEXT, "-n": NUMBER}), {"dc:title": "t", "a b": 1, "-n": 2}),
    "int64 bounds": (of(a=NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1}), {"a": 2**62}),
    "formats": (of(a=TEXT | {"format": "email"}, b=TEXT | {"format": "path"}), {"a": "é@example.org", "b": "/"}),
    "nullable": (of(a=NUMBER | {"nullable": True}), {"a": None}),
    "a tuple": (of(a={"type": "array", "prefixItems": [TEXT], "items": NUMBER}), {"a": ["x", 1]}),
    "keys by pattern": (of() | {"patternProperties": {"^x": NUMBER}, "additionalProperties": False}, {"x1": 1}),
    "a union beside properties": (
        of(a=NUMBER) | {"additionalProperties": False, "anyOf": [{"required": ["a"], "properties": {}}]},
        {"a": 1},
    ),
    "many properties": (of(**{f"p{at}": NUMBER for at in range(70)}), {"p69": 1, "p0": 2, "p63": 3}),
    "a broken part": (of(a={"$ref": "#/none"}, b={"type": "int"}, c={"enum": 3}), {"a": [1], "b": 2, "c": {}}),
    "a broken whole": ({"type": "dict", "properties": 3}, {"a": 1}),
    "a part that nothing fits": (of(a=NUMBER, b=NUMBER | {"minimum": 2, "maximum": 1}), {"a": 1}),
    "a long chain of references": (of(a={"$ref": "#/$defs/d0"}) | {"$defs": CHAIN}, {"a": {"next": {}}}),
    "a token that is a word": (of(a=TEXT), {"a": "<b>bold"}),
}


def assert_arrives(model, turn, text, calls):
    assert model.allows(turn, text), text
    answer = model.parse(turn, text)
    assert calls_of(answer) == calls and answer.finish_reason == "tool_calls"
    return answer


def write(model, calls):
    return model.chat.tool_traits.format.write([{"name": name, "arguments": each} for name, each in calls])


@every_format
@either_vocabulary
def test_a_valid_call_arrives_whatever_the_schema(name, tokens):
    model = harness(name, tokens)
    for schema, arguments in VALID_CALLS.values():
        turn = model.turn(tools=[{"name": "f", "parameters": schema}])
        assert_arrives(model, turn, write(model, [("f", arguments)]), [("f", arguments)])


@every_format
def test_properties_come_in_any_order_and_each_at_most_once(name):
    model, rng = harness(name), random.Random(0)
    turn = model.turn(tools=TOOLS)
    for _ in range(10):
        keys = rng.sample([*ARGUMENTS], rng.randint(1, len(ARGUMENTS)))
        calls = [("plan", {key: ARGUMENTS[key] for key in keys})]
        if set(SCHEMA["required"]) <= set(keys):
            assert_arrives(model, turn, write(model, calls), calls)
        else:
            assert not model.allows(turn, write(model, calls))
    twice = write(model, [("plan", {"text": "a", "days": 1, "TEXT": "b"})]).replace("TEXT", "text")
    assert not model.allows(turn, twice)


@pytest.mark.parametrize("name", ["hermes", "qwen-xml", "gemma4"])
def test_a_strict_tool_is_enforced_through_a_reference_to_a_property(name):
    model, schema = harness(name), of(home=POINT, work=of(at={"$ref": "#/properties/home"}))
    turn = model.turn(tools=[{"name": "f", "parameters": schema, "strict": True}])
    calls = [("f", {"work": {"at": {"x": 1}}})]
    assert_arrives(model, turn, write(model, calls), calls)
    assert not model.allows(turn, write(model, [("f", {"work": {"at": {"x": "1"}}})]))


def test_a_grammar_that_does_not_compile_gives_way_to_one_without_the_schemas():
    model = harness("hermes")
    turn = model.turn(tools=TOOLS, tool_choice="required")
    _, without_schemas = turn.answer_format.grammars(None, functools.partial(prepare_schema, Limits()))
    grammar = Grammar(model.tokenizer, GrammarSource("start: missing"), without_schemas)
    tokens = model.encode(write(model, [("plan", {"other": 1})]))
    assert grammar.continuation(tokens)[0] == len(tokens)


def test_a_grammar_that_fails_in_the_middle_of_an_answer_gives_way_there():
    model = harness("hermes")
    grammar = Grammar(model.tokenizer, GrammarSource('start: "ab" "c"'), GrammarSource('start: "ab" "d" /[0-9]/'))
    for token in model.encode("abd"):  # llguidance is left in an error, as when its lexer runs out of states
        grammar.advance(token)
    assert grammar.allowed().sum() == 10


@every_format
@either_vocabulary
@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_a_call_ends_reasoning_that_was_not_closed(name, tokens, opening):
    model = harness(name, tokens, opening)
    call = "<|python_tag|>" * (name == "llama3") + write(model, CALLS[2:])
    text = f"{'' if opening else '<think>'}I will plan.\n{call}"
    for choice in ("auto", "required"):
        answer = assert_arrives(model, model.turn(tools=TOOLS, tool_choice=choice), text, CALLS[2:])
        assert (answer.reasoning, answer.text) == ("I will plan.", "")


@either_vocabulary
@pytest.mark.parametrize("ending", ["", "\n</tool_call>"])
def test_a_qwen_call_with_no_opener_is_a_call(tokens, ending):
    model = harness("qwen-xml", tokens)
    call = write(model, CALLS[2:]).removeprefix("<tool_call>\n").removesuffix("\n</tool_call>") + ending
    answer = assert_arrives(model, model.turn(tools=TOOLS), f"On it.\n\n{call}\n{call}", CALLS[2:] * 2)
    assert answer.text == "On it."


@either_vocabulary
@pytest.mark.parametrize("opening", ["", "<think>\n", "<think>\n\n</think>\n\n"])
def test_the_models_own_opener_begins_reasoning_however_the_prompt_ends(tokens, opening):
    model, thought = harness("hermes", tokens, opening), "<think>\nHm.\n</think>\n\n"
    answer = assert_arrives(model, model.turn(tools=TOOLS), thought + write(model, CALLS[2:]), CALLS[2:])
    assert answer.reasoning == "Hm."
    turn = model.turn(json_object=True)
    answer = model.parse(turn, thought + "{}")
    assert model.allows(turn, thought + "{}") and (answer.reasoning, answer.text) == ("Hm.", "{}")


@either_vocabulary
def test_a_repeated_closer_is_not_content(tokens):
    model, thought = harness("hermes", tokens), "<think>\nHm.\n</think>\n\n</think>\n"
    answer = assert_arrives(model, model.turn(tools=TOOLS), thought + write(model, CALLS[2:]), CALLS[2:])
    assert (answer.reasoning, answer.text) == ("Hm.", "")
    assert model.parse(model.turn(), thought + "Write </think> last.").text == "Write </think> last."


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_gemmas_thought_may_follow_text(tools):
    source = template("gemma4").replace("<think>", "<|channel>thought").replace("</think>", "<channel|>")
    backend = type(byte_tokenizer(True)).from_str(byte_tokenizer(True).to_str().replace("think>", "unused>"))
    backend.add_special_tokens(["<|channel>", "<channel|>"])
    model, text = Harness(source, backend), "First. <|channel>thought\nHm.\n<channel|>Second."
    turn = model.turn(tools=tools)
    answer = model.parse(turn, text)
    assert (answer.text, answer.reasoning) == ("First. Second.", "Hm.") and (not tools or model.allows(turn, text))


def test_granites_response_tags_are_not_content():
    asking = "{% if thinking %}Use <think></think> and <response></response>.{% endif %}"
    model = Harness(asking + template("granite"), byte_tokenizer(False))
    answer = model.parse(model.turn(), "<think>Hm.</think><response>Yes.</response>")
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


def test_gemmas_quoted_keys_arrive():
    model = harness("gemma4")
    turn = model.turn(tools=[{"name": "f", "parameters": {"type": "object"}}])
    text = '<|tool_call>call:f{<|"|>a:1,{<|"|>:2}<tool_call|>'
    assert_arrives(model, turn, text, [("f", json.loads('{"a:1,{": 2}'))])
