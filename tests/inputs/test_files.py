"""Prompt and plan files as people save them."""

import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftwire import DraftwireError, plan
from draftwire_cli import options
from draftwire_cli.bench.prompts import DEFAULT_PROMPTS, read_prompts

CHAT = [{"role": "user", "content": "naïve 中"}]
SAVED = [
    (b"", "utf-8"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (b"", "utf-16-le"),
    (b"", "utf-16-be"),
]


@pytest.mark.parametrize(("mark", "encoding"), SAVED)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n\n"])
def test_every_way_of_saving_gives_the_same_result(tmp_path, mark, encoding, newline):
    def saved(*lines):
        (tmp_path / "file").write_bytes(mark + (newline + newline.join(lines)).encode(encoding))
        return tmp_path / "file"

    assert read_prompts(saved("naïve 中", "{braces} and\u2028more")) == ["naïve 中", "{braces} and\u2028more"]
    records = [{"prompt": "a"}, {"turns": ["b", "later"], "id": 4}, {"messages": CHAT, "prompt": None}]
    assert read_prompts(saved(*(json.dumps(record, ensure_ascii=False) for record in records))) == ["a", "b", CHAT]
    assert plan.load(str(saved("{", '"mode": "disabled"', "}"))) == plan.Disabled()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no prompts"),
        (b'{"prompt": "a"}\n\n{"prompt": }', "file:3: not valid JSON"),
        (b'{"prompt": "a"}\nplain', "file:2: not valid JSON"),
        (b'{"question": "a"}', "file:1: expected an object with exactly one of"),
        (b'{"prompt": "a", "turns": ["b"]}', "file:1: expected"),
        (b'{"prompt": "a", "prompt": "b"}', "file:1: the key 'prompt' appears twice"),
        (b'{"messages": [{"role": "user"}]}', "file:1: each message"),
        (b'[\n{"prompt": "a"}\n]', "file:1: this is a JSON array"),
        (b"fine\ncaf\xe9", "file:2: this is not UTF-8"),
        (b"fine\nand a NUL\0 in UTF-8.\n", "file:2: this holds a NUL byte"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\r", "file:1: this is not UTF-8"),
        (bytes(64), "file:1: this holds a NUL byte"),
    ],
)
def test_errors_give_the_file_and_line(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(DraftwireError, match=message):
        read_prompts(tmp_path / "file")


@given(
    st.lists(st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip), min_size=1, max_size=4),
    st.booleans(),
)
def test_any_text_survives_jsonl(tmp_path_factory, prompts, ascii_only):
    file = tmp_path_factory.getbasetemp() / "any.jsonl"
    file.write_text(
        "\n".join(json.dumps({"prompt": prompt}, ensure_ascii=ascii_only) for prompt in prompts), encoding="utf-8"
    )
    assert read_prompts(file) == prompts


def test_the_default_prompts_load():
    assert len(read_prompts(DEFAULT_PROMPTS)) == 8


def test_sizes_are_parsed_with_their_units():
    sizes = {"12": 12, "12b": 12, "1.5KiB": 1536, "2 GB": 2 * 10**9, "2g": 2 * 10**9, "512Mi": 512 << 20, " 0 ": 0}
    assert {text: options.parse_size("--x", text) for text in sizes} == sizes


@pytest.mark.parametrize("text", ["-1", "", "1,5GB", "1 000", "2GB each", "1e9", "4Gbit", "GiB", "9" * 400])
def test_an_invalid_size_is_refused(text):
    with pytest.raises(DraftwireError, match=r"--x: .* is not a size"):
        options.parse_size("--x", text)
