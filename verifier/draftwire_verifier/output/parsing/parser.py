"""Splits an answer into reasoning, content and tool calls while it is generated."""

import contextlib
import hashlib

from draftwire.generation import Completion, FinishReason, ToolCall
from draftwire_verifier.output.parsing.answer_format import AnswerFormat
from draftwire_verifier.output.parsing.arguments import ArgumentsParser
from draftwire_verifier.output.parsing.formats import GAP
from draftwire_verifier.output.parsing.reader import IncompleteCallError, ParseStep, TextStream

NAME = r"[\w.:/-]{1,128}"


class Parser:
    """A streaming parser of one answer. A call begins exactly where `AnswerFormat.grammar` starts to constrain it."""

    def __init__(self, answer_format: AnswerFormat, key: bytes) -> None:
        """Start a parser. Calls get their ids from `key`, so an answer that is replayed has the same ones."""
        self._format, self._key, self._pattern = answer_format, key, answer_format.markers.pattern
        self._reader, self._piece = TextStream(), Completion()
        self._spellings: dict[int, str] = {}  # of markers, for where they mean nothing
        self._calls, self._in_call, self._reasoning = 0, False, False
        self.reasoning_tokens = 0
        self._steps = self._answer()
        next(self._steps)

    def push(self, token: int, text: str, piece: Completion) -> None:
        if sign := self._format.markers.surrogates.get(token):
            self._spellings[ord(sign)], text = text, sign
        self._reader.text += text
        self._piece, was_reasoning = piece, self._reasoning
        next(self._steps, None)
        self.reasoning_tokens += was_reasoning or self._reasoning

    def finish(self, reason: FinishReason, piece: Completion) -> FinishReason:
        self._reader.ended, self._piece = True, piece
        next(self._steps, None)
        if self._in_call:  # also if a stop string cut it, since "stop" would pass it off as whole
            return "length"
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _content(self, text: str) -> None:
        self._piece.text += text.translate(self._spellings)

    def _reasoning_text(self, text: str) -> None:
        self._piece.reasoning += text.translate(self._spellings)

    def _delta(self) -> ToolCall:
        deltas = self._piece.tool_calls
        if not deltas or deltas[-1].index != self._calls:
            deltas.append(ToolCall(self._calls))
        return deltas[-1]

    def _argument(self, text: str) -> None:
        if text:
            self._delta().arguments += text.translate(self._spellings)

    def _answer(self) -> ParseStep[None]:
        yield from self._reasoning_step()
        with contextlib.suppress(IncompleteCallError):
            if self._format.tools:
                yield from self._content_and_calls()
            yield from self._reader.until("(?!)", (lambda text: None) if self._calls else self._content)

    def _reasoning_step(self) -> ParseStep[None]:
        reader, thinking = self._reader, self._format.thinking
        if thinking is None:
            return
        if not self._format.thinking_open:
            if not (yield from reader.accept(self._pattern([GAP, thinking.opener]))):
                return
            self.reasoning_tokens += 1  # the opener, which was judged only with the token after it
        self._reasoning = True
        yield from reader.accept(f"(?:{thinking.label})?{GAP}")
        yield from reader.until(self._pattern([GAP, thinking.closer]), self._reasoning_text)
        self._reasoning = False
        yield from reader.accept(GAP)

    def _content_and_calls(self) -> ParseStep[None]:
        answer_format, reader, tool_format = self._format, self._reader, self._format.format
        opening = self._pattern([tool_format.opener, tool_format.lead])
        if tool_format.bare:
            tagged = yield from reader.accept(opening)
            if tagged or answer_format.required or not answer_format.constrained:
                self._in_call = bool(tagged) or answer_format.required
                yield from self._call()
            return
        if answer_format.constrained or answer_format.required:
            self._in_call = answer_format.required
            found = bool((yield from reader.accept(GAP + opening)))
        else:
            # An opener that is a token begins a call by itself.
            alone = answer_format.markers.is_token(tool_format.opener)
            start = self._pattern([tool_format.opener]) if alone else opening
            found = self._in_call = bool((yield from reader.until(rf"[ \n]{{0,2}}{start}", self._content)))
            if found and alone:
                yield from reader.expect(tool_format.lead)
        while found:
            self._in_call = True
            yield from self._call()
            found = bool((yield from reader.accept(tool_format.between or GAP + opening)))
        if self._in_call:
            raise IncompleteCallError

    def _call(self) -> ParseStep[None]:
        reader, tool_format, tools = self._reader, self._format.format, self._format.tools
        head = yield from reader.accept(self._pattern([*tool_format.head, f"({NAME})", *tool_format.arguments_prefix]))
        if not head or head[1] not in tools:
            if self._in_call:
                raise IncompleteCallError
            reader.text = (head[0] if head else "") + reader.text  # JSON that names no tool is content
            return
        self._in_call, delta = True, self._delta()
        delta.id = "call_" + hashlib.sha256(b"%b %d" % (self._key, self._calls)).hexdigest()[:24]
        delta.name = head[1]
        yield from getattr(
            ArgumentsParser(reader, self._argument, tools[head[1]].schema, self._pattern), tool_format.arguments
        )()
        if tool_format.tail:
            yield from reader.expect(self._pattern(tool_format.tail))
        self._delta().complete = True
        self._calls, self._in_call = self._calls + 1, False
