"""Splits an answer into content blocks, which is how the Responses API and Anthropic's present it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from draftwire.generation import Completion, ToolCall


@dataclass
class ContentBlock:
    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall = field(default_factory=ToolCall)  # its first delta
    parts: list[str] = field(default_factory=list)
    truncated: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)


BlockEvent = tuple[Literal["start", "delta", "stop"], ContentBlock]


class ContentBlocks:
    """One block is open at a time. Reasoning comes before text, and text before calls."""

    def __init__(self) -> None:
        self.all: list[ContentBlock] = []

    def add(self, piece: Completion) -> Iterator[BlockEvent]:
        """Yield the events of a piece. A delta's text is the last of its block's parts."""
        if piece.reasoning:
            yield from self._extend(ContentBlock(len(self.all), "reasoning"), piece.reasoning)
        if piece.text:
            yield from self._extend(ContentBlock(len(self.all), "text"), piece.text)
        for call in piece.tool_calls:
            yield from self._extend(ContentBlock(len(self.all), "call", call), call.arguments)
            self.all[-1].truncated = not call.complete
        if piece.finish_reason and self.all:
            self.all[-1].truncated |= piece.finish_reason == "length" and self.all[-1].kind != "call"
            yield "stop", self.all[-1]

    def _extend(self, block: ContentBlock, text: str) -> Iterator[BlockEvent]:
        if not self.all or (self.all[-1].kind, self.all[-1].call.index) != (block.kind, block.call.index):
            if self.all:
                yield "stop", self.all[-1]
            self.all.append(block)
            yield "start", block
        if text:
            self.all[-1].parts.append(text)
            yield "delta", self.all[-1]

    @classmethod
    def of(cls, answer: Completion) -> list[ContentBlock]:
        blocks = cls()
        return [block for change, block in blocks.add(answer) if change == "stop"]
