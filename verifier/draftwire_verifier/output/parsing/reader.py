"""Matches patterns in text that is still arriving. A parse step is a generator, which yields when it needs more."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
ParseStep = Generator[None, None, T]
Sink = Callable[[str], None]

_compile = functools.lru_cache(256)(regex.compile)


class IncompleteCallError(Exception):
    """The answer ended, or left its format, inside a tool call."""


class TextStream:
    """The text that is not yet parsed. What a step returns depends on the text alone, never on how it was split."""

    def __init__(self) -> None:
        self.text, self.ended = "", False

    def accept(self, pattern: str) -> ParseStep[regex.Match[str] | None]:
        """Consume and return the longest match at the start, if there is one."""
        while not self.ended and _compile(pattern).fullmatch(self.text, partial=True):
            yield
        if found := _compile(pattern).match(self.text):
            self.text = self.text[found.end() :]
        return found

    def expect(self, pattern: str) -> ParseStep[regex.Match[str]]:
        if found := (yield from self.accept(pattern)):
            return found
        raise IncompleteCallError

    def through(self, pattern: str, sink: Sink) -> ParseStep[str]:
        """Pass the text before the first match to `sink`, and consume and return the match, which must be short."""
        while True:
            found = _compile(pattern).search(self.text, partial=True)
            start = found.start() if found else len(self.text)
            sink(self.text[:start])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return found[0]
            self.text = self.text[start:]
            if self.ended:
                raise IncompleteCallError
            yield

    def until(self, pattern: str, sink: Sink) -> ParseStep[str | None]:
        """Do as `through`, but if the text ends without a match, pass all of it to `sink` and return None."""
        try:
            return (yield from self.through(pattern, sink))
        except IncompleteCallError:
            sink(self.text)
            self.text = ""
            return None
