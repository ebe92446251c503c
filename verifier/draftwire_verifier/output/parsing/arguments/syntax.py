"""The interface of a syntax for a call's arguments."""

import json
from abc import ABC, abstractmethod
from typing import Any

from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema
from draftwire_verifier.output.parsing.lark import LarkBuilder
from draftwire_verifier.output.parsing.markers import Parts
from draftwire_verifier.output.parsing.reader import ParseStep, Sink, TextStream


class ArgumentSyntax(ABC):
    @property
    def delimiters(self) -> Parts:
        """The parts of the syntax that may be markers."""
        return ()

    @abstractmethod
    def grammar(self, lark: LarkBuilder, tool: ToolSchema) -> str:
        """Return an expression for the arguments that a tool takes."""

    @abstractmethod
    def parse(self, reader: TextStream, sink: Sink, schema: Schema, tail: Parts) -> ParseStep[None]:
        """Read the arguments that `tail` follows, and pass them to `sink` as JSON while they arrive."""

    @abstractmethod
    def write(self, arguments: dict[str, Any]) -> str:
        """Write arguments as the model would."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_raw_string(reader: TextStream, sink: Sink, closer: Parts) -> ParseStep[None]:
    """Read a string that has no escapes, and its closer. Pass it to `sink` as a JSON string."""
    sink('"')
    yield from reader.through(reader.pattern(closer), lambda text: sink(to_json(reader.spell(text))[1:-1]))
    sink('"')
