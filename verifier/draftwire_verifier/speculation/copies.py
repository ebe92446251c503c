"""Drafts that need no model: an answer that copies a client's prediction, or its own prompt."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # that are searched for; a longer match is as good as unique
_TRUSTED = 6  # tokens in a row, after which the place is worth coming back to
_NEAR = 12  # tokens that an ordinary edit replaces, or replaces them by
_NEAR_BONUS = 4  # a match near the place that was lost is as telling as a far one this much longer
_SHORT = 3  # matches under this length are mostly chance, so each length is judged by itself
_PRIOR_BREAKS = 1.5  # that the usual risk counts for, beside those that this answer has shown
_KEPT = 0.99  # of the evidence at each token, so that it follows the passage
_MOST_RISK = 0.98


def _text(tokens: Sequence[int]) -> str:
    """A character for each token, since `str.find` is the fastest search at hand."""
    return "".join([chr(token % sys.maxunicode) for token in tokens])


def _usual_risk(near: bool, matched: int) -> float:
    """That a copy breaks off at the next token. The longer it has gone on, the likelier it goes on."""
    return 1 / (matched + 1.5) if near else 3.5 / (matched + 3)


@dataclass
class _Record:
    """How often this answer's copies have broken off, and how often usual ones would have."""

    breaks: float = 0.0
    usual: float = 0.0

    def risk(self, usual: float, survived: float) -> float:
        """`survived` is the usual risk of the draft tokens before this one, which are taken to be right."""
        return min(_MOST_RISK, usual * (self.breaks + _PRIOR_BREAKS) / (self.usual + survived + _PRIOR_BREAKS))

    def observe(self, usual: float, broke: bool) -> None:
        self.breaks, self.usual = _KEPT * self.breaks + broke, _KEPT * self.usual + usual


class Copier:
    """Follows an answer through a source text, and finds its place again after an insertion or a deletion.

    It sees every committed token, drafted or not, so it learns how well this answer copies at no cost in passes.
    """

    def __init__(self, source: Sequence[int], known: int | None = None) -> None:
        """A source of which only so many tokens are `known` is the row's own, and grows with the answer.

        Any other is expected from its start.
        """
        self._growing = growing = known is not None
        self._source, self._text = source, _text(source[:known])
        self._tail = self._text[-_MATCH_LENGTHS[-1] :] if growing else ""
        self._cursor: int | None = None if growing else 0  # of the token that is expected next
        self._matched, self._near = 0, not growing
        self._anchor, self._since_anchor = 0, _NEAR + 1 if growing else 0  # where the last trusted match ended
        self._long, self._short = _Record(), defaultdict[tuple[bool, int], _Record](_Record)
        self._appeared: set[int] = set()

    @property
    def appeared(self) -> int:
        """How many tokens of a fixed source the answer has had."""
        return len(self._appeared)

    def _record(self, matched: int) -> _Record:
        return self._short[self._near, matched] if matched < _SHORT else self._long

    def draft(self, depth: int) -> tuple[Sequence[int], list[float]]:
        """What comes next if the copy goes on, and each token's chance if those before it are right."""
        tokens = () if self._cursor is None else self._source[self._cursor : self._cursor + depth]
        chances, survived = [], 0.0
        for matched in range(self._matched, self._matched + len(tokens)):
            usual = _usual_risk(self._near, matched)
            chances.append(1 - self._record(matched).risk(usual, survived))
            survived += usual * (matched >= _SHORT)
        return tokens, chances

    def follow(self, tokens: Sequence[int]) -> None:
        for character in _text(tokens):
            self._tail = self._tail[1 - _MATCH_LENGTHS[-1] :] + character
            self._since_anchor += 1
            expected = "" if self._cursor is None else self._text[self._cursor : self._cursor + 1]
            if expected:
                self._record(self._matched).observe(_usual_risk(self._near, self._matched), expected != character)
            if self._cursor is not None and expected == character:
                self._cursor, self._matched = self._cursor + 1, self._matched + 1
                if not self._growing and (self._matched > 1 or self._near):  # one token far away is chance
                    self._appeared.update(range(max(0, self._cursor - min(self._matched, _TRUSTED)), self._cursor))
                if self._matched >= _TRUSTED:
                    self._anchor, self._since_anchor = self._cursor, 0
            else:
                self._relocate()
            self._text += character if self._growing else ""

    def _relocate(self) -> None:
        """Goes to the longest match of the answer's end. Of equals, it takes the first from the anchor on."""
        recent, text = self._since_anchor <= _NEAR, self._text
        self._cursor, self._matched, self._near, best = None, 0, False, 0
        if self._since_anchor == 1 and self._anchor:  # most edits swap one token for another
            self._cursor, self._near, best = self._anchor + 1, True, _NEAR_BONUS - 1
        for length in (each for each in _MATCH_LENGTHS if each <= len(self._tail)):
            needle, start = self._tail[-length:], max(0, self._anchor - length + 1)
            if (at := text.find(needle, start)) < 0 and (at := text.rfind(needle, 0, self._anchor)) < 0:
                break
            near = recent and 0 < at + length - self._anchor <= _NEAR
            if (score := length + _NEAR_BONUS * near) > best:
                self._cursor, self._matched, self._near, best = at + length, length, near, score
