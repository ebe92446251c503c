"""Tokens to text, with a byte-level and a SentencePiece-style tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import DraftwireError
from draftwire.errors import ContextError
from draftwire.sources.files import ModelFiles
from draftwire_verifier.output import stops
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.template import ChatTemplate
from draftwire_verifier.output.text import TargetTokenizer, TokenizerSpec
from support.models import VOCAB, write_spm_model


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def tokenizer(request, tiny, tmp_path_factory):
    folder = tiny if request.param == "bytes" else write_spm_model(tmp_path_factory.mktemp("spm"))
    return TargetTokenizer(TokenizerSpec.of(ModelFiles.open(folder)))


def streamed(tokenizer, ids, **rules):
    detokenizer, parts = Detokenizer(tokenizer, DetokenizerOptions(starts_text=True, **rules)), []
    for count, token in enumerate(ids, 1):
        parts += detokenizer.push(token, count == len(ids))
        if detokenizer.stop:
            break
    return "".join(text for _, text in parts), detokenizer.stop


@given(
    chunks=st.lists(st.text("ab", max_size=3), max_size=10),
    strings=st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_stop_scanning_never_leaks_or_loses_text(chunks, strings):
    released = held = seen = ""
    for chunk in chunks:
        text, held, stop = stops.scan(held, chunk, strings)
        released, seen = released + text, seen + chunk
        found = [seen.find(each) for each in strings if each in seen]
        assert bool(stop) == bool(found)
        if stop:
            assert released == seen[: min(found)] and seen.startswith(released + stop)
            break
        assert released + held == seen
        assert not held or any(each.startswith(held) for each in strings)


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=20))
def test_streamed_text_is_what_the_tokenizer_decodes(tokenizer, text):
    ids = tokenizer.encode(text, special=False)
    assert streamed(tokenizer, ids)[0] == tokenizer.decode(ids) == tokenizer.backend.decode(ids)


@given(junk=st.lists(st.integers(3, VOCAB - 1), max_size=20))
def test_any_tokens_stream_as_they_decode_whole(tokenizer, junk):
    assert streamed(tokenizer, junk, stop=["e\ufffdnever"])[0] == tokenizer.decode(junk)


@pytest.mark.parametrize(
    ("stop", "skip", "expected"),
    [
        ("<|start|>", True, "one"),
        ("ne<|start|>", True, "o"),
        ("<|start|>other", True, "onetwo"),
        ("<|start|>other", False, "one<|start|>two"),
        ("et", True, "on"),  # in the text that the client sees
    ],
)
def test_a_stop_may_hold_a_special_token(tokenizer, stop, skip, expected):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(VOCAB)}
    ids = [by_bytes[piece.encode()] for piece in (*"one", "<|start|>", *"two")]
    assert streamed(tokenizer, ids, stop=[stop], skip_special=skip) == (expected, "" if "other" in stop else stop)


def test_a_text_far_past_the_context_is_refused_with_its_length(tokenizer):
    with pytest.raises(ContextError) as refusal:
        tokenizer.encode("no end " * 30_000, context=512)
    assert refusal.value.tokens == len(tokenizer.encode("no end " * 30_000))
    assert tokenizer.encode("no end " * 9000, context=63_003) == tokenizer.encode("no end " * 9000)


TURNS = "{% for m in messages if m.role != 'system' %}[{{ m.content }}]{% endfor %}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{{ m.role[0] }}[{{ m.content }}]{% endfor %}", "s[A]s[B]u[C]s[D]"),
        ("{% if messages[0].role == 'system' %}({{ messages[0].content }}){% endif %}" + TURNS, "(A\n\nB\n\nD)[C]"),
        (TURNS, "[A\n\nB\n\nD\n\nC]"),
        ("{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TURNS, "[A\n\nB\n\nD\n\nC]"),
    ],
)
def test_every_system_and_developer_message_reaches_the_prompt(source, expected):
    roles = ("system", "developer", "user", "developer")
    messages = [{"role": role, "content": text} for role, text in zip(roles, "ABCD", strict=True)]
    assert ChatTemplate(source, {}).render(messages) == expected


@pytest.mark.parametrize(("content", "expected"), [("m.content", "<Hi><So "), ("m.content | trim", "<Hi><So")])
def test_the_last_message_can_be_continued(content, expected):
    source = "{% for m in messages %}<{{ CONTENT }}>{% endfor %}{{ '<' if add_generation_prompt }}"
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So "}]
    assert ChatTemplate(source.replace("CONTENT", content), {}).render(messages, True) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__mro__ }}",
        "{{ messages.clear() }}",
        "{% include 'config.json' %}",
        "{% for _ in range(99999) %}{{ 'x' * 99999 }}{% endfor %}",
        "{% if %}",
    ],
)
def test_a_template_stays_in_its_sandbox(source):
    with pytest.raises(DraftwireError, match="chat template"):
        ChatTemplate(source, {}).render([{"role": "user", "content": "Hi"}])
