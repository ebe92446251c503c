"""gpt-oss's Harmony format: an answer is a run of messages, whose headers say which are reasoning, content or a call.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>CONTENT
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS
"""

import contextlib
from collections.abc import Mapping

import regex

from draftwire_verifier.output.parsing.answer_format import AnswerFormat, PrepareSchema
from draftwire_verifier.output.parsing.arguments.schemas import ToolSchema
from draftwire_verifier.output.parsing.formats import ReasoningFormat, ToolCallFormat
from draftwire_verifier.output.parsing.lark import TEXT, LarkBuilder
from draftwire_verifier.output.parsing.markers import Marker, Pattern
from draftwire_verifier.output.parsing.parser import NAME, Parser, Phase
from draftwire_verifier.output.parsing.reader import IncompleteCallError, ParseStep

_START, _END, _CHANNEL, _CONSTRAIN, _MESSAGE = (
    Marker(f"<|{name}|>") for name in ("start", "end", "channel", "constrain", "message")
)
MARKERS = frozenset({_START, _END, _CHANNEL, _CONSTRAIN, _MESSAGE})
EFFORTS = ["low", "medium", "high"]

_RECIPIENT = " to=functions."
_CALL_CHANNEL = Pattern("commentary", "(?:commentary|analysis)")
FORMAT = ToolCallFormat(
    "harmony", (_RECIPIENT,), (), (_CHANNEL, Pattern("commentary json", "commentary json"), _MESSAGE)
)
REASONING = ReasoningFormat(_CHANNEL, _END, "analysis", may_follow_text=True)


class HarmonyFormat(AnswerFormat):
    """An answer is reasoning, a remark to the user, and then the content or one call. It may lack the first two."""

    def _start_rule(self, lark: LarkBuilder, tools: Mapping[str, ToolSchema], prepare: PrepareSchema) -> str:
        text = lark.rule(TEXT, "terminal")

        def earlier_message(channel: str) -> str:
            return f"({lark.sequence(_CHANNEL, channel, _MESSAGE)} {text} {lark.sequence(_END, _START, 'assistant')})?"

        last = [
            f"{_call_header(lark, name)} {self._arguments(lark, name, tool, prepare)}" for name, tool in tools.items()
        ]
        if not self.required:
            last.append(f"{_header(lark, _CHANNEL, 'final')} {'@content' if self.constrained else text}")
        remark = "" if self.required or self.constrained else earlier_message("commentary")
        return f"{earlier_message('analysis')} {remark} {lark.either(last)}"


def _header(lark: LarkBuilder, *start: str) -> str:
    """Match a header that begins so, with or without the type of its message."""
    space, json_type = Pattern(" ", " ?"), Pattern("json", "(?:json|JSON)")
    endings = (_MESSAGE,), (" ", json_type, _MESSAGE), (space, _CONSTRAIN, json_type, _MESSAGE)
    return lark.either(lark.sequence(*start, *ending) for ending in endings)


def _call_header(lark: LarkBuilder, name: str) -> str:
    """Match a call's header. The template puts the recipient before the channel, and the model mostly after it."""
    orders = (_RECIPIENT, name, _CHANNEL, _CALL_CHANNEL), (_CHANNEL, _CALL_CHANNEL, _RECIPIENT, name)
    return lark.either(_header(lark, *parts) for parts in orders)


class HarmonyParser(Parser):
    def _answer(self) -> ParseStep[None]:
        reader = self._reader
        channel, message, end = (reader.pattern([marker]) for marker in (_CHANNEL, _MESSAGE, _END))
        self.phase = Phase.AFTER_REASONING  # as in every header, where no stop string counts
        opening = yield from reader.accept(f" to=|{channel}", longest=False)
        if not opening:
            self.phase = Phase.ANSWER
            yield from reader.until(end, self._add_content)
        header = [opening[0]] if opening else []
        while True:
            self.phase = Phase.AFTER_REASONING
            self._in_call = self._format.required
            has_body = yield from reader.until(message, header.append)
            recipient = regex.search(f"{_RECIPIENT}({NAME})", "".join(header))
            is_call = bool(recipient and self._format.tools)
            self._in_call |= is_call
            if not has_body:
                return
            if recipient and is_call and recipient[1] in self._format.tools:
                self.phase = Phase.ANSWER
                with contextlib.suppress(IncompleteCallError):
                    yield from self._call_arguments(recipient[1])
                return
            is_reasoning = bool(regex.search(f"{channel}analysis", "".join(header)))
            self.phase = Phase.REASONING if is_reasoning else Phase.ANSWER
            if not (yield from reader.until(end, self._add_reasoning if is_reasoning else self._add_content)):
                return
            header = []
