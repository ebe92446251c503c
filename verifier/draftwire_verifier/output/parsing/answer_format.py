"""What one answer may contain, and the grammar that enforces it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from draftwire.errors import DraftwireError, FieldError
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema
from draftwire_verifier.output.parsing.formats import ReasoningFormat, ToolCallFormat
from draftwire_verifier.output.parsing.lark import TEXT, GrammarSource, LarkBuilder
from draftwire_verifier.output.parsing.markers import ANY, GAP, Markers, Parts, Pattern, escape

PrepareSchema = Callable[[Schema, bool], Schema]
PromptReasoning = Literal["none", "open", "closed"]
"""How the prompt leaves the reasoning of its last turn."""

_ANY_ARGUMENTS = ToolSchema({"type": "object"}, strict=False)


@dataclass(frozen=True)
class AnswerFormat:
    """An answer is reasoning, then content, then calls, and may lack any of them."""

    markers: Markers
    reasoning: ReasoningFormat | None
    prompt_reasoning: PromptReasoning
    format: ToolCallFormat
    tools: Mapping[str, ToolSchema]  # those that may be called
    required: bool
    max_calls: int
    constrained: bool  # the content has a grammar of its own, so the answer is that or calls

    def with_strict_schemas_only(self) -> Self:
        return replace(self, tools={name: tool if tool.strict else _ANY_ARGUMENTS for name, tool in self.tools.items()})

    def grammars(self, content: str | None, prepare: PrepareSchema) -> tuple[GrammarSource, ...]:
        """Return the answer's grammars, of which the first that works applies. `content` is the content's own.

        The second enforces only the strict tools' schemas, so that no other schema can cause a refusal.
        """
        if not self.tools and not (content and self.reasoning):
            return (GrammarSource(content),) if content else ()
        strict_only = self.with_strict_schemas_only().tools
        choices = [self.tools] if strict_only == self.tools else [self.tools, strict_only]
        return tuple(self._grammar(tools, content, prepare) for tools in choices)

    def _grammar(self, tools: Mapping[str, ToolSchema], content: str | None, prepare: PrepareSchema) -> GrammarSource:
        lark = LarkBuilder(self.markers)
        start = lark.source(self._start_rule(lark, tools, prepare))
        if content and not self.required:
            return GrammarSource(start, content)
        return GrammarSource(start)

    def _start_rule(self, lark: LarkBuilder, tools: Mapping[str, ToolSchema], prepare: PrepareSchema) -> str:
        calls = self._calls(lark, tools, prepare) if tools else ""
        options = [] if self.required else ["@content" if self.constrained else self._free_text(lark)]
        body = lark.either([*options, f"{self._opening(lark)} {calls}"] if calls else options)
        return self._with_reasoning(lark, self.reasoning, body, calls) if self.reasoning else body

    def _with_reasoning(self, lark: LarkBuilder, reasoning: ReasoningFormat, body: str, calls: str) -> str:
        """Put reasoning before the body. It ends at its closer, or where a call begins."""
        endings = [f"{lark.until((reasoning.closer,))} {lark.sequence(GAP)} {body}"]
        reserved: list[str] = [reasoning.closer]
        for opener in self.format.openers if calls else ():
            start, rest = self._split_opener(lark, opener)
            endings.append(f"{lark.until(start)} {rest} {calls}")
            # Models mention the opener's token while they reason, so where text follows it, only that shows a call.
            if start == opener or any(map(self.markers.is_token, opener[len(start) :])):
                reserved.append(start[-1])
        thought = f"{self._mentions(lark, reserved)} {lark.either(endings)}"
        if self.prompt_reasoning == "open":
            return thought
        gap = GAP if self.prompt_reasoning == "none" else ""
        return f"{lark.sequence(gap, reasoning.opener)} {thought} | {body}"

    def _split_opener(self, lark: LarkBuilder, opener: Parts) -> tuple[Parts, str]:
        """Return an opener's parts up to its token, and an expression for the rest, which free text cannot absorb."""
        start = self.markers.through_token(opener)
        rest = opener[len(start) :]
        is_text = rest and not any(map(self.markers.is_token, rest))
        return start, lark.rule(lark.sequence(*rest), "lazy") if is_text else lark.sequence(*rest)

    def _any_opener(self, lark: LarkBuilder, before: Callable[[Parts], str]) -> str:
        """Match any opener. `before` gives the expression for its first parts, with whatever comes before them."""
        openers = (self._split_opener(lark, opener) for opener in self.format.openers)
        return lark.either(f"{before(start)} {rest}" for start, rest in openers)

    def _mentions(self, lark: LarkBuilder, reserved: list[str]) -> str:
        """Match text that holds markers' tokens as ordinary words, apart from the reserved ones."""
        # One lexeme for each token, since llguidance follows only the first of two lexemes that share a token.
        tokens = " | ".join(f"<[{token}]>" for marker, token in self.markers.ids.items() if marker not in reserved)
        return lark.rule(f"({lark.rule(TEXT, 'terminal')} ({tokens}))*") if tokens else ""

    def _content_mentions(self, lark: LarkBuilder) -> str:
        return self._mentions(lark, [self.markers.through_token(opener)[-1] for opener in self.format.openers])

    def _heads(self, name: str) -> Parts:
        return *self.format.head, name, *self.format.arguments_prefix

    def _free_text(self, lark: LarkBuilder) -> str:
        if not self.format.bare:
            return f"{self._content_mentions(lark)} {lark.rule(TEXT, 'terminal')}"
        head = self.markers.pattern(self._heads(Pattern("name", f"(?:{'|'.join(map(escape, self.tools))})")))
        return lark.rule(f"{TEXT} & ~/{head}{ANY}/", "terminal")

    def _opening(self, lark: LarkBuilder) -> str:
        """Match all that comes before the first call."""
        if self.format.bare:
            needs_opener = self.constrained and not self.required  # JSON content could not be told from a bare call
            return lark.rule(lark.sequence(*self.format.opener)) + ("" if needs_opener else "?")
        if self.required or self.constrained:
            return self._any_opener(lark, lambda start: lark.sequence(*start))
        return f"{self._content_mentions(lark)} {self._any_opener(lark, lark.until)}"

    def _calls(self, lark: LarkBuilder, tools: Mapping[str, ToolSchema], prepare: PrepareSchema) -> str:
        """Match all that comes after the first opener."""
        form = self.format
        named = (
            f"{lark.sequence(*self._heads(name))} {self._arguments(lark, name, tool, prepare)}"
            for name, tool in tools.items()
        )
        call = f"{lark.either(named)} {lark.sequence(*form.tail)}"
        if form.bare:
            return call
        if form.optional_tail:
            call += f" ({lark.sequence(*form.optional_tail)})?"
        again = lark.sequence(*form.between) or self._any_opener(lark, lambda start: lark.sequence(GAP, *start))
        more = f"({again} {call}){{0,{self.max_calls - 1}}}" if self.max_calls > 1 else ""
        ending = lark.sequence(*form.closer) or lark.either([lark.sequence(GAP), lark.sequence(*form.end_of_turn)])
        return lark.rule(f"{call} {more} {ending}")

    def _arguments(self, lark: LarkBuilder, name: str, tool: ToolSchema, prepare: PrepareSchema) -> str:
        try:
            prepared = tool._replace(schema=prepare(tool.schema, True)) if tool.strict else tool
            return self.format.arguments.grammar(lark, prepared)
        except (DraftwireError, RecursionError) as error:
            if tool.strict:
                raise FieldError("tools", f"{name}: {getattr(error, 'message', 'the schema is too deep')}") from None
        return self.format.arguments.grammar(lark, _ANY_ARGUMENTS)
