"""Arguments as a JSON object."""

from typing import Any

from draftwire_verifier.output.parsing.arguments.rules import ValueRules
from draftwire_verifier.output.parsing.arguments.schemas import Schema, ToolSchema, without_extra_properties
from draftwire_verifier.output.parsing.arguments.syntax import ArgumentSyntax, to_json
from draftwire_verifier.output.parsing.lark import LarkBuilder
from draftwire_verifier.output.parsing.markers import Parts
from draftwire_verifier.output.parsing.reader import ParseStep, Sink, TextStream


class JsonSyntax(ArgumentSyntax):
    def grammar(self, lark: LarkBuilder, tool: ToolSchema) -> str:
        if tool.strict:
            return lark.json({"type": "object"} | without_extra_properties(tool.schema))
        rules = ValueRules(lark, tool)
        return lark.either(map(rules.typed_value, rules.parameters()))

    def parse(self, reader: TextStream, sink: Sink, schema: Schema, tail: Parts) -> ParseStep[None]:
        sink((yield from reader.expect(r"\{"))[0])
        depth = 1
        while depth:
            sink(found := (yield from reader.through(r'[{}"]', sink)))
            depth += {"{": 1, "}": -1}.get(found, 0)
            in_string = found == '"'
            while in_string:
                sink(found := (yield from reader.through(r'\\.|"', sink)))
                in_string = found != '"'

    def write(self, arguments: dict[str, Any]) -> str:
        return to_json(arguments)
