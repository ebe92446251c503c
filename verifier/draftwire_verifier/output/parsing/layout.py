"""What one answer may hold, and the grammar that says so."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from draftwire.errors import DraftwireError, FieldError
from draftwire_verifier.output.parsing.argument_rules import ArgumentRules
from draftwire_verifier.output.parsing.formats import ANY, GAP, Markers, Thinking, ToolCallFormat, escape
from draftwire_verifier.output.parsing.lark import TEXT, Lark
from draftwire_verifier.output.parsing.schemas import Schema

Prepare = Callable[[Schema, bool], Schema]


class Signature(NamedTuple):
    schema: Schema
    strict: bool


@dataclass(frozen=True)
class Layout:
    """An answer is reasoning, then content, then calls, and may lack any of them."""

    markers: Markers
    thinking: Thinking | None
    thinking_open: bool  # by the prompt
    format: ToolCallFormat
    tools: Mapping[str, Signature]  # those that may be called
    required: bool
    most_calls: int
    constrained: bool  # the content has a grammar of its own, so the answer is that or calls

    def grammar(self, content: str | None, prepare: Prepare) -> str | None:
        """`content` is the source of the content's grammar."""
        if not self.tools and not (content and self.thinking):
            return content
        lark = Lark(self.markers)
        options = [] if self.required else ["@content" if content else self._free_text(lark)]
        body = lark.either(options + ([self._calls(lark, prepare)] if self.tools else []))
        if self.thinking:
            thought = f"{lark.until(self.thinking.closer)} {lark.say(GAP)} {body}"
            body = thought if self.thinking_open else f"{lark.say(GAP, self.thinking.opener)} {thought} | {body}"
        grammars = [{"lark_grammar": lark.source(body)}]
        if content and not self.required:
            own = json.loads(content)["grammars"][0] if content.startswith("{") else {"lark_grammar": content}
            grammars.append(own | {"name": "content"})
        return json.dumps({"grammars": grammars})

    def _heads(self, name: str) -> tuple[str, ...]:
        return *self.format.head, name, *self.format.neck

    def _free_text(self, lark: Lark) -> str:
        if not self.format.bare:
            return lark.rule(TEXT, "terminal")
        head = self.markers.pattern(self._heads(f"(?:{'|'.join(map(escape, self.tools))})"))
        return lark.rule(f"{TEXT} & ~/{head}{ANY}/", "terminal")

    def _calls(self, lark: Lark, prepare: Prepare) -> str:
        form, each = self.format, []
        for name, (schema, strict) in self.tools.items():
            try:
                arguments = getattr(ArgumentRules(lark, prepare(schema, strict), strict), form.arguments)()
            except (DraftwireError, RecursionError) as error:
                raise FieldError("tools", f"{name}: {getattr(error, 'message', 'the schema is too deep')}") from None
            each.append(f"{lark.say(*self._heads(escape(name)))} {arguments}")
        call = f"{lark.either(each)} {lark.say(*form.tail)}"
        if form.bare:
            # Content that is JSON could not be told from a bare call.
            return f"{lark.rule(lark.say(form.opener))}{'' if self.constrained and not self.required else '?'} {call}"
        opening = lark.say(form.opener, form.lead)
        first = opening if self.required or self.constrained else lark.until(form.opener, lead=form.lead)
        if self.most_calls == 1:
            return f"{first} {call} {lark.say(*form.closer)}"
        again = lark.say(form.between) or lark.say(GAP, form.opener, form.lead)
        ending = lark.say(*form.closer) or lark.either([lark.say(GAP), *filter(None, [lark.say(*form.farewell)])])
        return f"{first} {call} ({again} {call}){{0,{self.most_calls - 1}}} {ending}"
