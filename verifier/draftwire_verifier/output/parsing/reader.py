"""Matches patterns in text that is still arriving. A parse step is a generator, which yields when it needs more."""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex

from draftwire_verifier.output.parsing.markers import Markers

T = TypeVar("T")
ParseStep = Generator[None, None, T]
Sink = Callable[[str], None]

_compile = functools.lru_cache(256)(regex.compile)


class IncompleteCallError(Exception):
    """The answer ended, or left its format, inside a tool call."""


class TextStream:
    """The text that is not yet parsed. What a step returns depends on the text alone, never on how it was split."""

    def __init__(self, markers: Markers) -> None:
        self.text, self.ended = "", False
        self._markers = markers
        self._spellings: dict[int, str] = {}

    def push(self, token: int, text: str) -> None:
        if surrogate := self._markers.surrogates.get(token):
            self._spellings[ord(surrogate)] = text
        self.text += surrogate or text

    def pattern(self, parts: Iterable[str]) -> str:
        return self._markers.pattern(parts)

    def spell(self, text: str) -> str:
        """Spell out the markers in a text, where they have no meaning."""
        return text.translate(self._spellings)

    def accept(self, pattern: str, longest: bool = True) -> ParseStep[regex.Match[str] | None]:
        """Consume and return the match at the start, if there is one. Waiting for the `longest` takes more text."""
        while not self.ended and (whole := _compile(pattern).fullmatch(self.text, partial=True)):
            if not longest and not whole.partial:
                break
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

    def read_through(self, pattern: str) -> ParseStep[tuple[str, str]]:
        """Do as `through`, but return the text before the match as well as the match."""
        parts: list[str] = []
        found = yield from self.through(pattern, parts.append)
        return self.spell("".join(parts)), found

    def until(self, pattern: str, sink: Sink) -> ParseStep[str | None]:
        """Do as `through`, but if the text ends without a match, pass all of it to `sink` and return None."""
        try:
            return (yield from self.through(pattern, sink))
        except IncompleteCallError:
            sink(self.text)
            self.text = ""
            return None
