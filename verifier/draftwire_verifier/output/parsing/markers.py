"""The parts that formats are made of. The grammar, the parser and the writer all read the same parts."""

from collections.abc import Iterable, Mapping
from typing import Self

import regex


class Marker(str):
    """A delimiter. Where the vocabulary has a control token for it, only that token counts, not its spelling."""

    __slots__ = ()


class Pattern(str):
    """Text that models spell in several ways, which `expression` matches. The string is the usual spelling."""

    expression: str

    def __new__(cls, usual: str, expression: str) -> Self:
        pattern = super().__new__(cls, usual)
        pattern.expression = expression
        return pattern

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return str(self), self.expression


Parts = tuple[str, ...]
"""Markers, patterns and literal text, one after another."""

ANY = r"(?s:.*)"
GAP = Pattern("\n", r"\n{0,2}")


def escape(text: str) -> str:
    """Return a regular expression for the text, which Python and llguidance read alike."""
    return regex.sub(r"[^\w<>=:,\" \x80-\U0010ffff]", lambda found: f"\\x{ord(found[0]):02x}", text)


class Markers:
    """The markers that are tokens of one vocabulary. The parser sees each as a lone surrogate, which no text holds."""

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self.surrogates = {token: chr(0xD800 + at) for at, token in enumerate(ids.values())}

    def is_token(self, part: str) -> bool:
        return isinstance(part, Marker) and part in self.ids

    def through_token(self, parts: Parts) -> Parts:
        """Return the parts up to and including the first token, or all of them if none is a token."""
        return next((parts[: at + 1] for at, part in enumerate(parts) if self.is_token(part)), parts)

    def pattern(self, parts: Iterable[str]) -> str:
        return "".join(map(self._part_pattern, parts))

    def _part_pattern(self, part: str) -> str:
        if self.is_token(part):
            return self.surrogates[self.ids[part]]
        return part.expression if isinstance(part, Pattern) else escape(part)
