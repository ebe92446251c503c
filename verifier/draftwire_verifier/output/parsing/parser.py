"""Splits an answer into reasoning, content and tool calls while it is generated."""

import contextlib
import hashlib
from enum import Enum, auto

import regex

from draftwire.generation import Completion, FinishReason, ToolCall
from draftwire_verifier.output.parsing.answer_format import AnswerFormat
from draftwire_verifier.output.parsing.formats import ReasoningFormat
from draftwire_verifier.output.parsing.markers import GAP, Pattern, escape
from draftwire_verifier.output.parsing.reader import IncompleteCallError, ParseStep, TextStream

NAME = r"[\w.:/-]{1,128}"
_NEVER = "(?!)"


class Phase(Enum):
    START = auto()  # reasoning may still begin
    REASONING = auto()
    AFTER_REASONING = auto()  # the line ends after its closer
    ANSWER = auto()


class Parser:
    """A streaming parser of one answer. A call begins exactly where the answer's grammar starts to constrain it."""

    def __init__(self, answer_format: AnswerFormat, key: bytes) -> None:
        """Start a parser. Calls get their ids from `key`, so an answer that is replayed has the same ones."""
        self._format, self._key = answer_format, key
        self._reader, self._piece = TextStream(answer_format.markers), Completion()
        self._num_calls, self._in_call = 0, False
        self.phase, self.reasoning_tokens = Phase.START, 0
        markers, openers = answer_format.markers, answer_format.format.openers if answer_format.tools else []
        self._opener = f"(?:{'|'.join(map(markers.pattern, openers)) or _NEVER})"
        # In the content, an opener's token begins a call by itself.
        self._opener_start = "|".join(markers.pattern(markers.through_token(each)) for each in openers) or _NEVER
        self._steps = self._answer()
        next(self._steps)

    @property
    def may_reason(self) -> bool:
        """Whether any later token can be reasoning."""
        reasoning = self._format.reasoning
        return reasoning is not None and (self.phase in (Phase.START, Phase.REASONING) or reasoning.may_follow_text)

    def push(self, token: int, text: str, piece: Completion) -> None:
        self._reader.push(token, text)
        self._piece, before = piece, self.phase
        next(self._steps, None)
        self.reasoning_tokens += Phase.REASONING in (before, self.phase)

    def finish(self, reason: FinishReason, piece: Completion) -> FinishReason:
        self._reader.ended, self._piece = True, piece
        next(self._steps, None)
        if self._in_call:  # also if a stop string cut it, since "stop" would pass it off as whole
            return "length"
        return "tool_calls" if self._num_calls and reason == "stop" else reason

    def _add_content(self, text: str) -> None:
        self._piece.text += self._reader.spell(text)

    def _add_reasoning(self, text: str) -> None:
        self._piece.reasoning += self._reader.spell(text)

    def _delta(self) -> ToolCall:
        deltas = self._piece.tool_calls
        if not deltas or deltas[-1].index != self._num_calls:
            deltas.append(ToolCall(self._num_calls))
        return deltas[-1]

    def _add_arguments(self, text: str) -> None:
        if text:
            self._delta().arguments += self._reader.spell(text)

    def _answer(self) -> ParseStep[None]:
        answer_format, reader = self._format, self._reader
        if reasoning := answer_format.reasoning:
            opener = reader.pattern([GAP, reasoning.opener])
            if answer_format.prompt_reasoning == "open" or (yield from reader.accept(opener, longest=False)):
                yield from self._reasoning(reasoning)
        self.phase = Phase.ANSWER
        with contextlib.suppress(IncompleteCallError):
            if answer_format.tools and answer_format.format.bare:
                yield from self._bare_call()
            else:
                self._in_call |= answer_format.required
                if not self._in_call and not answer_format.constrained:
                    yield from self._content()
                yield from self._calls()
            yield from reader.until(_NEVER, (lambda text: None) if self._num_calls else self._add_content)

    def _reasoning(self, reasoning: ReasoningFormat) -> ParseStep[None]:
        """Read reasoning up to its closer, or up to a call that the model begins without one."""
        reader = self._reader
        self.phase = Phase.REASONING
        opener = reader.pattern([GAP, reasoning.opener])  # a model may repeat the one that its prompt has
        yield from reader.accept(f"(?:{opener})?(?:{reasoning.label})?{GAP.expression}")
        closer = reader.pattern([reasoning.closer])
        found = yield from reader.until(f"{GAP.expression}(?:{closer}|{self._opener})", self._add_reasoning)
        self.phase = Phase.AFTER_REASONING
        if found and not regex.search(closer, found):
            self._begin_call(found)
        else:
            repeated = _NEVER if self._format.constrained else closer  # small models write it twice
            yield from reader.accept(f"{GAP.expression}(?:{repeated}{GAP.expression})?")
            if reasoning.answer_tags:
                yield from reader.accept(escape(reasoning.answer_tags[0]))
        self.phase = Phase.ANSWER

    def _begin_call(self, opener: str) -> None:
        self._in_call = True
        self._reader.text = opener.lstrip(" \n") + self._reader.text

    def _content(self) -> ParseStep[None]:
        """Read free text up to a call or the end."""
        reader, reasoning = self._reader, self._format.reasoning
        thought = reader.pattern([reasoning.opener]) if reasoning and reasoning.may_follow_text else _NEVER
        tags = reasoning.answer_tags if reasoning and self.reasoning_tokens else None
        end_tag = escape(tags[1]) if tags else _NEVER
        call = rf"[ \n]{{0,2}}(?:{self._opener_start})" if self._format.tools else _NEVER
        ends = f"{call}|{thought}|{end_tag}"
        while not self._in_call and (found := (yield from reader.until(ends, self._add_content))):
            if reasoning and regex.fullmatch(thought, found):
                yield from self._reasoning(reasoning)
            elif not regex.fullmatch(end_tag, found):
                self._begin_call(found)

    def _calls(self) -> ParseStep[None]:
        reader, form = self._reader, self._format.format
        before = GAP.expression + self._opener
        while self._format.tools and (yield from reader.accept(before)):
            self._in_call = True
            yield from self._call()
            if form.optional_tail:
                yield from reader.accept(reader.pattern(form.optional_tail))
            before = reader.pattern(form.between) or before
        if self._in_call:
            raise IncompleteCallError

    def _bare_call(self) -> ParseStep[None]:
        has_opener = bool((yield from self._reader.accept(self._opener)))
        self._in_call = has_opener or self._format.required
        if self._in_call or not self._format.constrained:
            yield from self._call()

    def _call(self) -> ParseStep[None]:
        reader, form, tools = self._reader, self._format.format, self._format.tools
        name = Pattern("name", f"({NAME})")
        head = yield from reader.accept(reader.pattern([*form.head, name, *form.arguments_prefix]))
        if not head or head[1] not in tools:
            if self._in_call:
                raise IncompleteCallError
            reader.text = (head[0] if head else "") + reader.text  # JSON that names no tool is content
            return
        yield from self._call_arguments(head[1])

    def _call_arguments(self, name: str) -> ParseStep[None]:
        """Read the rest of a call, once its name is known."""
        reader, form = self._reader, self._format.format
        self._in_call, delta = True, self._delta()
        delta.id = "call_" + hashlib.sha256(b"%b %d" % (self._key, self._num_calls)).hexdigest()[:24]
        delta.name = name
        yield from form.arguments.parse(reader, self._add_arguments, self._format.tools[name].schema, form.tail)
        if form.tail:
            yield from reader.expect(reader.pattern(form.tail))
        self._delta().complete = True
        self._num_calls, self._in_call = self._num_calls + 1, False
