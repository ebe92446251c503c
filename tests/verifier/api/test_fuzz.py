"""Random schemas, regexes, tools and bodies get an answer or a 4xx. `FUZZ_EXAMPLES` makes the run longer."""

import copy
import json
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.models import write_model

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "40")), suppress_health_check=list(HealthCheck))

COUNTS = st.sampled_from([-1, 0, 1, 2, 7, 999, 100_000, 2**31, 2**64, 1e308, 0.5])
TEXTS = st.text(max_size=8) | st.sampled_from(["\ud83d", "\0", "<|end|>", "{{", "text", "function", "user", "a" * 5000])
SCALARS = st.none() | st.booleans() | COUNTS | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))
ATOMS = st.sampled_from(["a", ".", "[^a]", r"\w", r"\p{L}", "\U0001f600", "^", "$", "(", "\\", "(?=a)", "/", "\n"])
REGEXES = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("({}|{})".format, inner, inner)
        | st.builds("{}{}".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["*", "+", "?", "{3}", "{0,50}", "{5000}", "{99999,}"]))
    ),
    max_leaves=8,
)
BOUNDS = ("minLength", "maxLength", "minItems", "maxItems", "minimum", "maximum", "multipleOf", "minProperties")
LEAVES = st.fixed_dictionaries(
    {"type": st.sampled_from(["string", "integer", "number", "array", "object", "null", ["string", "null"]])},
    optional={"pattern": REGEXES, "format": st.sampled_from(["date", "email", "other"])},
) | st.one_of(
    st.dictionaries(st.sampled_from(BOUNDS), COUNTS, max_size=3),
    st.dictionaries(st.sampled_from(["enum", "const", "required", "type", "x-guidance"]), VALUES, max_size=1),
    st.fixed_dictionaries({"$ref": st.sampled_from(["#", "#/$defs/a", "#/properties/a", "#/missing"])}),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.builds(
        lambda first, second: first | second,
        inner,
        st.dictionaries(st.sampled_from(["anyOf", "oneOf", "allOf", "prefixItems"]), st.lists(inner, max_size=3))
        | st.dictionaries(st.sampled_from(["items", "additionalProperties", "not"]), inner)
        | st.dictionaries(st.sampled_from(["properties", "$defs"]), st.dictionaries(st.just("a") | TEXTS, inner)),
    ),
    max_leaves=8,
)

HI = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
OBJECT = {"type": "object", "properties": {"a": {"type": "string"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
COMMON = {"model": "", "stream": False, "temperature": 1, "top_p": 1, "seed": 1, "chat_template_kwargs": {"a": 1}}
BODIES = {
    "chat/completions": {
        "messages": [*HI, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "1"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": OBJECT}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": OBJECT}},
        "logit_bias": {"5": 1},
        "stop": ["x"],
        "n": 1,
        "max_tokens": 4,
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            *HI,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {"a": "1"}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "1"}]},
        ],
        "tools": [{"name": "f", "input_schema": OBJECT}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "disabled"},
        "max_tokens": 4,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": OBJECT}],
        "text": {"format": {"type": "json_schema", "name": "s", "schema": OBJECT}},
        "reasoning": {"effort": "low"},
        "max_output_tokens": 4,
    },
}


@pytest.fixture(scope="module")
def verifier(shared, tmp_path_factory):
    return shared.verifier(write_model(tmp_path_factory.mktemp("fuzz"), max_position_embeddings=1024))


def post(verifier, route, body):
    response = verifier.http.post(f"/v1/{route}", content=json.dumps(body), timeout=30)
    assert response.status_code in (200, 400, 404, 413), response.text
    assert "internal error" not in response.text
    assert response.status_code == 200 or len(response.json()["error"]["message"]) < 1000
    return response


def places(value):
    """Yield each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@fuzz
@given(schema=SCHEMAS, strict=st.booleans())
def test_schemas(verifier, schema, strict):
    form = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
    post(verifier, "chat/completions", {"messages": HI, "response_format": form, "max_tokens": 12, "seed": 1})


@fuzz
@given(regex=REGEXES)
def test_regexes(verifier, regex):
    post(verifier, "completions", {"prompt": "x", "structured_outputs": {"regex": regex}, "n": 2, "seed": 1})


@fuzz
@given(name=st.just("f") | TEXTS, schema=SCHEMAS, strict=st.booleans())
def test_tools(verifier, name, schema, strict):
    function = {"name": name, "parameters": {"type": "object", "properties": {"a": schema}}, "strict": strict}
    body = {"messages": HI, "tools": [{"function": function}], "tool_choice": "required", "max_tokens": 48, "seed": 1}
    post(verifier, "chat/completions", body)


@pytest.mark.parametrize("route", BODIES)
def test_the_bodies_are_valid_before_they_are_changed(verifier, route):
    assert post(verifier, route, COMMON | BODIES[route]).status_code == 200


def test_an_unknown_type_is_not_quoted_whole(verifier):
    refused = post(verifier, "responses", {"input": [{"type": "a" * 5000}]})
    assert refused.status_code == 400 and "must be one of" in refused.text


@pytest.mark.parametrize("route", BODIES)
@fuzz
@given(changes=st.lists(st.tuples(st.integers(0, 999), st.just(...) | VALUES), min_size=1, max_size=2))
def test_bodies(verifier, route, changes):
    body = copy.deepcopy(COMMON | BODIES[route])
    for index, value in changes:
        everywhere = list(places(body))
        container, key = everywhere[index % len(everywhere)]
        if value is ...:
            del container[key]
        else:
            container[key] = copy.deepcopy(value)
    post(verifier, route, body)
