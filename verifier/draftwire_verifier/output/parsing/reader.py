"""Text that is still arriving. A step is a generator, which yields when it needs more."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], None]

_compile = functools.lru_cache(256)(regex.compile)


class CutError(Exception):
    """The answer ended, or left its format, inside a call."""


class Reader:
    """What a step returns depends on the text alone, never on how it was split."""

    def __init__(self) -> None:
        self.text, self.ended = "", False

    def accept(self, pattern: str) -> Step[regex.Match[str] | None]:
        """Takes the longest match at the start, if there is one."""
        while not self.ended and _compile(pattern).fullmatch(self.text, partial=True):
            yield
        if found := _compile(pattern).match(self.text):
            self.text = self.text[found.end() :]
        return found

    def expect(self, pattern: str) -> Step[regex.Match[str]]:
        if found := (yield from self.accept(pattern)):
            return found
        raise CutError

    def through(self, pattern: str, sink: Sink) -> Step[str]:
        """Passes on the text before the first match, which it takes and returns. A match must be short."""
        while True:
            found = _compile(pattern).search(self.text, partial=True)
            start = found.start() if found else len(self.text)
            sink(self.text[:start])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return found[0]
            self.text = self.text[start:]
            if self.ended:
                raise CutError
            yield

    def until(self, pattern: str, sink: Sink) -> Step[str | None]:
        """The same where the match need not come. Then what looked like its start is text after all."""
        try:
            return (yield from self.through(pattern, sink))
        except CutError:
            sink(self.text)
            self.text = ""
            return None
