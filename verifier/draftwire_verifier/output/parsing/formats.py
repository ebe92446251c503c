"""How model families write tool calls and reasoning. The grammar and the parser both follow these tables."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import regex


class Marker(str):
    """A delimiter. Where the vocabulary has a control token for it, only that token counts, not its spelling."""

    __slots__ = ()


Parts = tuple[str, ...]
"""Markers and regular expressions, one after another."""

ANY = r"(?s:.*)"
GAP = r"\n{0,2}"
QUOTE = Marker('<|"|>')
_ID = "[a-zA-Z0-9]{9}"


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opener lead call (between call)* closer`, and a call is `head NAME arguments_prefix ARGUMENTS tail`.

    A format with no `between` repeats the whole for each call.
    """

    name: str
    opener: Marker
    lead: str = ""  # tells a call from a mention of the opener, where that is not a token
    head: Parts = ()
    arguments_prefix: Parts = ()
    tail: Parts = ()
    between: str = ""
    closer: Parts = ()
    arguments: Literal["json", "xml", "gemma"] = "json"
    bare: bool = False  # one call, which is the whole answer and needs no opener
    end_of_turn: Parts = ()  # what the model may say before it ends its turn


class ReasoningFormat(NamedTuple):
    opener: Marker
    closer: Marker
    label: str = ""


_NAME, _ARGUMENTS, _MISTRAL = ('"name": "',), ('", "arguments": ',), Marker("[TOOL_CALLS]")


def _tagged_list(name: str, tag: str) -> ToolCallFormat:
    return ToolCallFormat(
        name, Marker(f"<{tag}>"), r"\[\{", _NAME, _ARGUMENTS, (r"\}",), r", \{", (r"\]", Marker(f"</{tag}>"))
    )


GENERIC = _tagged_list("generic", "tool_call")
FORMATS = (
    ToolCallFormat("hermes", GENERIC.opener, r"\n?\{", _NAME, _ARGUMENTS, (r"\}\n", Marker("</tool_call>"))),
    ToolCallFormat(
        "qwen-xml",
        GENERIC.opener,
        r"\n<function=",
        arguments_prefix=(r">\n",),
        tail=(r"<\/function>\n", Marker("</tool_call>")),
        arguments="xml",
    ),
    ToolCallFormat("mistral", _MISTRAL, arguments_prefix=(Marker("[ARGS]"),)),
    ToolCallFormat("mistral-v11", _MISTRAL, arguments_prefix=(Marker("[CALL_ID]"), _ID, Marker("[ARGS]"))),
    replace(
        GENERIC,
        name="mistral-v3",
        opener=_MISTRAL,
        lead=r" ?\[\{",
        tail=(rf'(?:, "id": "{_ID}")?\}}',),
        closer=(r"\]",),
    ),
    ToolCallFormat(
        "gemma4",
        Marker("<|tool_call>"),
        "call:",
        tail=(Marker("<tool_call|>"),),
        arguments="gemma",
        end_of_turn=(Marker("<|tool_response>"),),
    ),
    _tagged_list("nemotron", "TOOLCALL"),
    ToolCallFormat(
        "llama3",
        Marker("<|python_tag|>"),
        head=(r'\{(?:"type": "function", )?"name": "',),
        arguments_prefix=('", "parameters": ',),
        tail=(r"\}",),
        bare=True,
    ),
)
REASONING_FORMATS = (
    ReasoningFormat(Marker("<think>"), Marker("</think>")),
    ReasoningFormat(Marker("[THINK]"), Marker("[/THINK]")),
    ReasoningFormat(Marker("<|channel>"), Marker("<channel|>"), "thought"),
    ReasoningFormat(Marker("<seed:think>"), Marker("</seed:think>")),
)


def escape(text: str) -> str:
    """Return a regular expression for the text, which Python and llguidance read alike."""
    return regex.sub(r"[^\w<>=:,\" \x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)


class Markers:
    """The markers that are control tokens. The parser sees each as a lone surrogate, which no text can hold."""

    def __init__(self, control: Mapping[str, int]) -> None:
        parts = [
            part
            for each in FORMATS
            for part in (each.opener, *each.arguments_prefix, *each.tail, *each.closer, *each.end_of_turn)
        ]
        parts += [QUOTE, *(part for each in REASONING_FORMATS for part in each)]
        self.ids = {part: control[part] for part in parts if isinstance(part, Marker) and part in control}
        self.surrogates = {token: chr(0xD800 + at) for at, token in enumerate(self.ids.values())}

    def is_token(self, part: str) -> bool:
        return isinstance(part, Marker) and part in self.ids

    def pattern(self, parts: Iterable[str]) -> str:
        return "".join(self._marker_pattern(part) if isinstance(part, Marker) else part for part in parts)

    def _marker_pattern(self, marker: Marker) -> str:
        return self.surrogates[self.ids[marker]] if marker in self.ids else escape(marker)
