"""Builds a grammar in llguidance's Lark syntax."""

import itertools
import json
from collections.abc import Iterable

from draftwire_verifier.output.parsing.formats import ANY, Marker, Markers
from draftwire_verifier.output.parsing.schemas import Schema

# With no choice of whitespace, everything between two values is forced, and so is drafted for certain.
_SPACING = {"whitespace_flexible": False, "whitespace_pattern": None, "item_separator": ", ", "key_separator": ": "}
TEXT = f"/{ANY}/"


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
        return self.rule(" | ".join(options))

    def sequence(self, *parts: str) -> str:
        """Match the parts in order. Text between two tokens is one lexeme, since the lexer never backtracks."""
        expressions = []
        for tokens, group in itertools.groupby(filter(None, parts), self.markers.is_token):
            if tokens:
                expressions += [f"<[{self.markers.ids[Marker(part)]}]>" for part in group]
            else:
                expressions.append(f"/{self.markers.pattern(group)}/")
        return " ".join(expressions)

    def until(self, closer: Marker, body: str = TEXT, lead: str = "") -> str:
        """Match text that fits the terminal `body`, up to the first closer that `lead` follows."""
        if self.markers.is_token(closer):
            return f"{self.rule(body, 'terminal')} {self.sequence(closer, lead)}"
        end = self.markers.pattern([closer, lead])
        if body == TEXT:
            return self.rule(f"/{ANY}{end}/", "lazy")
        return self.rule(f"({body} & ~/{ANY}{end}{ANY}/) /{end}/", "terminal")

    def json(self, schema: Schema) -> str:
        return self.rule("%json " + json.dumps(schema | {"x-guidance": schema.get("x-guidance", {}) | _SPACING}))

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
