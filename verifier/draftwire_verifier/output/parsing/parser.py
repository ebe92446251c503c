"""Sorts an answer into reasoning, content and calls while it is made."""

import contextlib
import hashlib

from draftwire.generation import Completion, FinishReason, ToolCall
from draftwire_verifier.output.parsing.arguments import Arguments
from draftwire_verifier.output.parsing.formats import GAP
from draftwire_verifier.output.parsing.layout import Layout
from draftwire_verifier.output.parsing.reader import CutError, Reader, Step

NAME = r"[\w.:/-]{1,128}"


class Parser:
    """A call begins exactly where `Layout.grammar` starts to hold it to its schema."""

    def __init__(self, layout: Layout, key: bytes) -> None:
        """Calls get their ids from `key`, so an answer that is replayed has the same ones."""
        self._layout, self._key, self._pattern = layout, key, layout.markers.pattern
        self._reader, self._piece = Reader(), Completion()
        self._spellings: dict[int, str] = {}  # of markers, for where they mean nothing
        self._calls, self._in_call, self._reasoning = 0, False, False
        self.reasoning_tokens = 0
        self._steps = self._answer()
        next(self._steps)

    def push(self, token: int, text: str, piece: Completion) -> None:
        if sign := self._layout.markers.signs.get(token):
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

    def _thought(self, text: str) -> None:
        self._piece.reasoning += text.translate(self._spellings)

    def _delta(self) -> ToolCall:
        deltas = self._piece.tool_calls
        if not deltas or deltas[-1].index != self._calls:
            deltas.append(ToolCall(self._calls))
        return deltas[-1]

    def _argument(self, text: str) -> None:
        if text:
            self._delta().arguments += text.translate(self._spellings)

    def _answer(self) -> Step[None]:
        yield from self._think()
        with contextlib.suppress(CutError):
            if self._layout.tools:
                yield from self._content_and_calls()
            yield from self._reader.until("(?!)", (lambda text: None) if self._calls else self._content)

    def _think(self) -> Step[None]:
        reader, thinking = self._reader, self._layout.thinking
        if thinking is None:
            return
        if not self._layout.thinking_open:
            if not (yield from reader.accept(self._pattern([GAP, thinking.opener]))):
                return
            self.reasoning_tokens += 1  # the opener, which was judged only with the token after it
        self._reasoning = True
        yield from reader.accept(f"(?:{thinking.label})?{GAP}")
        yield from reader.until(self._pattern([GAP, thinking.closer]), self._thought)
        self._reasoning = False
        yield from reader.accept(GAP)

    def _content_and_calls(self) -> Step[None]:
        layout, reader, form = self._layout, self._reader, self._layout.format
        opening = self._pattern([form.opener, form.lead])
        if form.bare:
            tagged = yield from reader.accept(opening)
            if tagged or layout.required or not layout.constrained:
                self._in_call = bool(tagged) or layout.required
                yield from self._call()
            return
        if layout.constrained or layout.required:
            self._in_call = layout.required
            found = bool((yield from reader.accept(GAP + opening)))
        else:
            # An opener that is a token begins a call by itself.
            alone = layout.markers.is_token(form.opener)
            start = self._pattern([form.opener]) if alone else opening
            found = self._in_call = bool((yield from reader.until(rf"[ \n]{{0,2}}{start}", self._content)))
            if found and alone:
                yield from reader.expect(form.lead)
        while found:
            self._in_call = True
            yield from self._call()
            found = bool((yield from reader.accept(form.between or GAP + opening)))
        if self._in_call:
            raise CutError

    def _call(self) -> Step[None]:
        reader, form, tools = self._reader, self._layout.format, self._layout.tools
        head = yield from reader.accept(self._pattern([*form.head, f"({NAME})", *form.neck]))
        if not head or head[1] not in tools:
            if self._in_call:
                raise CutError
            reader.text = (head[0] if head else "") + reader.text  # JSON that names no tool is content
            return
        self._in_call, delta = True, self._delta()
        delta.id = "call_" + hashlib.sha256(b"%b %d" % (self._key, self._calls)).hexdigest()[:24]
        delta.name = head[1]
        yield from getattr(Arguments(reader, self._argument, tools[head[1]].schema, self._pattern), form.arguments)()
        if form.tail:
            yield from reader.expect(self._pattern(form.tail))
        self._delta().complete = True
        self._calls, self._in_call = self._calls + 1, False
