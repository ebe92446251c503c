"""How model families write tool calls and reasoning. A format's grammar, parser and writer all follow its entry."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from draftwire_verifier.output.parsing.arguments.gemma_syntax import GemmaSyntax
from draftwire_verifier.output.parsing.arguments.json_syntax import JsonSyntax
from draftwire_verifier.output.parsing.arguments.syntax import ArgumentSyntax, to_json
from draftwire_verifier.output.parsing.arguments.tagged_syntax import TaggedSyntax
from draftwire_verifier.output.parsing.markers import Marker, Parts, Pattern

_JSON = JsonSyntax()


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are `opener call (between call)* closer`, and a call is `head NAME arguments_prefix ARGUMENTS tail`.

    A format with no `between` repeats the opener for each call.
    """

    name: str
    opener: Parts
    head: Parts = ()
    arguments_prefix: Parts = ()
    tail: Parts = ()
    between: Parts = ()
    closer: Parts = ()
    arguments: ArgumentSyntax = _JSON
    other_opener: Parts = ()  # what models sometimes write in place of the opener
    optional_tail: Parts = ()  # follows the tail, unless the model leaves it out
    bare: bool = False  # one call, which is the whole answer and needs no opener
    end_of_turn: Parts = ()  # what the model may say before it ends its turn
    needs_short_ids: bool = False  # its templates refuse a call whose id is not nine letters and digits
    write_result: Callable[[str], str] = str  # for a template that leaves the calls to us

    @property
    def openers(self) -> list[Parts]:
        return [parts for parts in (self.opener, self.other_opener) if parts]

    @property
    def markers(self) -> set[str]:
        """The markers that every call has."""
        parts = self.opener + self.head + self.arguments_prefix + self.tail + self.closer + self.optional_tail
        return {part for part in parts + self.arguments.delimiters if isinstance(part, Marker)}

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """Write calls, each with a `name` and an object of `arguments`, as the model would."""
        opener = "" if self.bare else "".join(self.opener)
        texts = [
            "".join([*self.head, call["name"], *self.arguments_prefix, self.arguments.write(call["arguments"])])
            + "".join(self.tail + self.optional_tail)
            for call in calls
        ]
        return opener + ("".join(self.between) or f"\n{opener}").join(texts) + "".join(self.closer)


class ReasoningFormat(NamedTuple):
    opener: Marker
    closer: Marker
    label: str = ""  # follows the opener
    may_follow_text: bool = False
    answer_tags: tuple[str, str] | None = None  # around the content that follows the reasoning


_OPEN, _CLOSE = Marker("<tool_call>"), Marker("</tool_call>")
_NAME, _ARGUMENTS = ('"name": "',), ('", "arguments": ',)
_LIST_START = Pattern("[{", r" ?\[\{")
_MISTRAL, _MISTRAL_ARGUMENTS, _MISTRAL_ID = Marker("[TOOL_CALLS]"), Marker("[ARGS]"), "[a-zA-Z0-9]{9}"
_DSML = Marker("\uff5cDSML\uff5c")


def _json_list(name: str, opener: Marker, *closer: Marker) -> ToolCallFormat:
    return ToolCallFormat(name, (opener, _LIST_START), _NAME, _ARGUMENTS, ("}",), (", {",), ("]", *closer))


def _json_result(text: str) -> str:
    """Put a result of plain text in a JSON object. Granite may not take bare text for a tool's result."""
    return text if text.lstrip().startswith(("{", "[")) else to_json({"result": text})


def _glm(name: str, newline: str) -> ToolCallFormat:
    key_close = (Marker("</arg_key>"), newline, Marker("<arg_value>"))
    arguments = TaggedSyntax((Marker("<arg_key>"),), key_close, (Marker("</arg_value>"),), newline)
    end_of_turn = (Marker("<|observation|>"),)
    return ToolCallFormat(name, (_OPEN,), (), (newline,), (_CLOSE,), arguments=arguments, end_of_turn=end_of_turn)


def _deepseek_marker(words: str) -> Marker:
    return Marker("<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>")


def _deepseek(name: str, head: Parts, arguments_prefix: Parts, tail: Parts, between: str) -> ToolCallFormat:
    begin, end = _deepseek_marker("tool call begin"), _deepseek_marker("tool call end")
    opener, closer = (_deepseek_marker("tool calls begin"), begin), (_deepseek_marker("tool calls end"),)
    return ToolCallFormat(name, opener, head, arguments_prefix, (*tail, end), (between, begin), closer)


def _deepseek_dsml(name: str, tag: str) -> ToolCallFormat:
    key_open, value_close = ("<", _DSML, 'parameter name="'), ("</", _DSML, "parameter>")
    arguments = TaggedSyntax(key_open, ('" string="true">',), value_close, "\n", json_key_close=('" string="false">',))
    opener, closer = ("<", _DSML, f"{tag}>\n<", _DSML), ("</", _DSML, f"{tag}>")
    tail = ("</", _DSML, "invoke>\n")
    return ToolCallFormat(name, opener, ('invoke name="',), ('">\n',), tail, ("<", _DSML), closer, arguments)


GENERIC = _json_list("generic", _OPEN, _CLOSE)
FORMATS = (
    ToolCallFormat(
        "hermes",
        (_OPEN, Pattern("\n{", r"\n?\{")),
        _NAME,
        _ARGUMENTS,
        (Pattern("}\n", r"\}\n?"), _CLOSE),
        write_result="<tool_response>\n{}\n</tool_response>".format,
    ),
    ToolCallFormat(
        "qwen-xml",
        (_OPEN, "\n<function="),
        arguments_prefix=(">\n",),
        tail=("</function>",),
        arguments=TaggedSyntax(("<parameter=",), (">\n",), ("\n</parameter>",), "\n"),
        other_opener=("<function=",),
        optional_tail=("\n", _CLOSE),
    ),
    _glm("glm", "\n"),
    _glm("glm-4.7", ""),
    _deepseek("deepseek-v3.1", (), (_deepseek_marker("tool sep"),), (), ""),
    _deepseek("deepseek-v3", ("function", _deepseek_marker("tool sep")), ("\n```json\n",), ("\n```",), "\n"),
    _deepseek_dsml("deepseek-v3.2", "function_calls"),
    _deepseek_dsml("deepseek-v4", "tool_calls"),
    replace(_json_list("granite", Marker("<|tool_call|>")), other_opener=GENERIC.opener, write_result=_json_result),
    ToolCallFormat("mistral", (_MISTRAL,), arguments_prefix=(_MISTRAL_ARGUMENTS,), needs_short_ids=True),
    ToolCallFormat(
        "mistral-v11",
        (_MISTRAL,),
        arguments_prefix=(Marker("[CALL_ID]"), Pattern("c00000000", _MISTRAL_ID), _MISTRAL_ARGUMENTS),
        needs_short_ids=True,
    ),
    replace(
        _json_list("mistral-v3", _MISTRAL),
        tail=(Pattern("}", rf'(?:, "id": "{_MISTRAL_ID}")?\}}'),),
        needs_short_ids=True,
    ),
    ToolCallFormat(
        "gemma4",
        (Marker("<|tool_call>"), "call:"),
        tail=(Marker("<tool_call|>"),),
        arguments=GemmaSyntax(),
        end_of_turn=(Marker("<|tool_response>"),),
    ),
    _json_list("nemotron", Marker("<TOOLCALL>"), Marker("</TOOLCALL>")),
    ToolCallFormat(
        "llama3",
        (Marker("<|python_tag|>"),),
        head=(Pattern('{"name": "', r'\{(?:"type": "function", )?"name": "'),),
        arguments_prefix=('", "parameters": ',),
        tail=("}",),
        bare=True,
    ),
)
REASONING_FORMATS = (
    ReasoningFormat(Marker("<think>"), Marker("</think>"), answer_tags=("<response>", "</response>")),  # Granite 3.3
    ReasoningFormat(Marker("<think>"), Marker("</think>")),
    ReasoningFormat(Marker("[THINK]"), Marker("[/THINK]")),
    ReasoningFormat(Marker("<|channel>"), Marker("<channel|>"), "thought", may_follow_text=True),
    ReasoningFormat(Marker("<seed:think>"), Marker("</seed:think>")),
)
ALL_MARKERS = frozenset[str]().union(
    *(each.markers.union(each.end_of_turn) for each in FORMATS),
    *((each.opener, each.closer) for each in REASONING_FORMATS),
)
