"""Builds a grammar in llguidance's Lark syntax."""

import itertools
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from draftwire_verifier.output.parsing.markers import ANY, Markers, Parts

# With no choice of whitespace, everything between two values is forced, and so is drafted for certain.
_SPACING = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}
TEXT = f"/{ANY}/"
MAX_COUNTED_ITEMS = 64  # the bits of a rule's parameter


class GrammarSource(NamedTuple):
    """A grammar as Lark text. `start` may refer to a second one as `@content`."""

    start: str
    content: str = ""


class LarkBuilder:
    """Collects a grammar's rules. Its methods return expressions that refer to them."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def name(self) -> str:
        return f"r{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def rule(self, body: str, kind: str = "") -> str:
        """Define a rule and return its name. `kind` is "terminal", "lazy" or empty. Equal rules share a name."""
        if (body, kind) not in self._names:
            name = self._names[body, kind] = self.name().upper() if kind == "terminal" else self.name()
            self.define(name + "[lazy]" * (kind == "lazy"), body)
        return self._names[body, kind]

    def either(self, options: Iterable[str]) -> str:
        return self.rule(" | ".join(option or '""' for option in options))

    def sequence(self, *parts: str) -> str:
        """Match the parts in order. Text between two tokens is one lexeme, since the lexer never backtracks."""
        expressions = []
        for tokens, group in itertools.groupby(filter(None, parts), self.markers.is_token):
            if tokens:
                expressions += [f"<[{self.markers.ids[part]}]>" for part in group]
            else:
                expressions.append(f"/{self.markers.pattern(group)}/")
        return " ".join(expressions)

    def until(self, closer: Parts, body: str = TEXT) -> str:
        """Match text that fits the terminal `body`, and then the first closer."""
        *before, last = start = self.markers.through_token(closer)
        if self.markers.is_token(last):
            text = self.rule(f"({body}) {self.sequence(*before)}", "terminal")
            return f"{text} {self.sequence(last, *closer[len(start) :])}"
        end = self.markers.pattern(closer)
        if body == TEXT:
            return self.rule(f"/{ANY}{end}/", "lazy")
        return self.rule(f"({body} & ~/{ANY}{end}{ANY}/) /{end}/", "terminal")

    def any_order(self, required: Sequence[str], optional: Sequence[str], repeatable: str, separator: str) -> str:
        """Match items in any order: each required one once, each optional one at most once, and any repeatable ones.

        A rule's parameter has a bit for each item that has come. Items beyond those bits count as repeatable.
        """
        items = [*required, *optional]
        counted = items[:MAX_COUNTED_ITEMS]
        uncounted = [*items[MAX_COUNTED_ITEMS:], *filter(None, [repeatable])]
        if not counted:
            return f"({repeatable} ({separator} {repeatable})*)?" if repeatable else ""
        item, rest = self.name(), self.name()
        options = [f"{self.rule(each)} {rest}::set_bit({at}) %if bit_clear({at})" for at, each in enumerate(counted)]
        self.define(f"{item}::_", " | ".join(options + [f"{self.rule(each)} {rest}::_" for each in uncounted]))
        may_end = f"%if is_ones([0:{min(len(required), MAX_COUNTED_ITEMS)}])" if required else ""
        may_go_on = "" if uncounted else f"%if not(is_ones([0:{len(counted)}]))"
        self.define(f"{rest}::_", f'"" {may_end} | {separator} {item}::_ {may_go_on}')
        return self.rule(f"{item}::0x0") + ("" if required else "?")

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": schema.get("x-guidance", {}) | _SPACING}))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
