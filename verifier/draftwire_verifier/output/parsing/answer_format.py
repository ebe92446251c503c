"""What one answer may contain, and the grammar that enforces it."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from draftwire.errors import DraftwireError, FieldError
from draftwire_verifier.output.parsing.argument_rules import ArgumentRules
from draftwire_verifier.output.parsing.formats import ANY, GAP, Markers, ReasoningFormat, ToolCallFormat, escape
from draftwire_verifier.output.parsing.lark import TEXT, LarkBuilder
from draftwire_verifier.output.parsing.schemas import Schema

PrepareSchema = Callable[[Schema, bool], Schema]


class ToolSchema(NamedTuple):
    schema: Schema
    strict: bool


@dataclass(frozen=True)
class AnswerFormat:
    """An answer is reasoning, then content, then calls, and may lack any of them."""

    markers: Markers
    thinking: ReasoningFormat | None
    thinking_open: bool  # by the prompt
    format: ToolCallFormat
    tools: Mapping[str, ToolSchema]  # those that may be called
    required: bool
    max_calls: int
    constrained: bool  # the content has a grammar of its own, so the answer is that or calls

    def grammar(self, content: str | None, prepare: PrepareSchema) -> str | None:
        """Return the answer's grammar, given the source of the content's, or None if it needs none."""
        if not self.tools and not (content and self.thinking):
            return content
        lark = LarkBuilder(self.markers)
        options = [] if self.required else ["@content" if content else self._free_text(lark)]
        body = lark.either(options + ([self._calls(lark, prepare)] if self.tools else []))
        if self.thinking:
            thought = f"{lark.until(self.thinking.closer)} {lark.sequence(GAP)} {body}"
            body = thought if self.thinking_open else f"{lark.sequence(GAP, self.thinking.opener)} {thought} | {body}"
        grammars = [{"lark_grammar": lark.source(body)}]
        if content and not self.required:
            own = json.loads(content)["grammars"][0] if content.startswith("{") else {"lark_grammar": content}
            grammars.append(own | {"name": "content"})
        return json.dumps({"grammars": grammars})

    def _heads(self, name: str) -> tuple[str, ...]:
        return *self.format.head, name, *self.format.arguments_prefix

    def _free_text(self, lark: LarkBuilder) -> str:
        if not self.format.bare:
            return lark.rule(TEXT, "terminal")
        head = self.markers.pattern(self._heads(f"(?:{'|'.join(map(escape, self.tools))})"))
        return lark.rule(f"{TEXT} & ~/{head}{ANY}/", "terminal")

    def _calls(self, lark: LarkBuilder, prepare: PrepareSchema) -> str:
        form, each = self.format, []
        for name, (schema, strict) in self.tools.items():
            try:
                arguments = getattr(ArgumentRules(lark, prepare(schema, strict), strict), form.arguments)()
            except (DraftwireError, RecursionError) as error:
                raise FieldError("tools", f"{name}: {getattr(error, 'message', 'the schema is too deep')}") from None
            each.append(f"{lark.sequence(*self._heads(escape(name)))} {arguments}")
        call = f"{lark.either(each)} {lark.sequence(*form.tail)}"
        if form.bare:
            # Content that is JSON could not be told from a bare call.
            return (
                f"{lark.rule(lark.sequence(form.opener))}{'' if self.constrained and not self.required else '?'} {call}"
            )
        opening = lark.sequence(form.opener, form.lead)
        first = opening if self.required or self.constrained else lark.until(form.opener, lead=form.lead)
        if self.max_calls == 1:
            return f"{first} {call} {lark.sequence(*form.closer)}"
        again = lark.sequence(form.between) or lark.sequence(GAP, form.opener, form.lead)
        ending = lark.sequence(*form.closer) or lark.either(
            [lark.sequence(GAP), *filter(None, [lark.sequence(*form.end_of_turn)])]
        )
        return f"{first} {call} ({again} {call}){{0,{self.max_calls - 1}}} {ending}"
