"""Prompt lookup: drafts that continue a match in the prompt, or in a client's predicted output."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from draftwire.provider import HistoryProvider

_MATCH_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # the n-gram sizes that are searched for
_TRUSTED_MATCH = 6  # after a mismatch, the search starts where the last match of this length ended
_NEAR_TOKENS = 12  # the most tokens that an ordinary edit removes or inserts
_NEAR_BONUS = 4  # a match near the last trusted one counts as this much longer
_SHORT_MATCH = 3  # shorter matches are mostly coincidence, so each such length has statistics of its own
_PRIOR_MISMATCHES = 1.5  # the weight of the prior against the mismatches seen in this answer
_DECAY = 0.99  # of the statistics at each token, so that they follow the current passage
_MAX_MISMATCH_PROBABILITY = 0.98


def _as_text(tokens: Sequence[int]) -> str:
    """Encode each token as one character, so that `str.find` can search them."""
    codes = np.asarray(tokens, np.int64) % sys.maxunicode
    return codes.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Prediction(NamedTuple):
    """A client's predicted output, indexed once for all of a request's choices."""

    tokens: Sequence[int] = ()
    text: str = ""  # one character for each token
    num_tokens: int = 0  # with those beyond the context, which are not kept

    @classmethod
    def of(cls, tokens: Sequence[int], max_context: int) -> "Prediction":
        return cls(tokens[:max_context], _as_text(tokens[:max_context]), len(tokens))


def prior_mismatch_probability(near: bool, match_length: int) -> float:
    """Return the usual probability that a match ends at the next token. It falls as the match grows."""
    return 1 / (match_length + 1.5) if near else 3.5 / (match_length + 3)


@dataclass
class MismatchStats:
    """How often this answer's matches have ended, and how often the prior expected them to."""

    observed: float = 0.0
    expected: float = 0.0

    def probability(self, prior: float, assumed_right: float) -> float:
        """Correct a prior. `assumed_right` is the sum of the priors of the draft tokens before this one."""
        ratio = (self.observed + _PRIOR_MISMATCHES) / (self.expected + assumed_right + _PRIOR_MISMATCHES)
        return min(_MAX_MISMATCH_PROBABILITY, prior * ratio)

    def observe(self, prior: float, mismatched: bool) -> None:
        self.observed = _DECAY * self.observed + mismatched
        self.expected = _DECAY * self.expected + prior


class PromptLookup:
    """Tracks an answer's position in a source text, and finds it again after an insertion or a deletion.

    With `num_known_tokens`, the source is the row's own token list, which grows with the answer. Without it, the source
    is a prediction, which the answer is expected to match from its start. `text` is its `Prediction.text`.
    """

    def __init__(self, source: Sequence[int], num_known_tokens: int | None = None, text: str = "") -> None:
        self._source_grows = grows = num_known_tokens is not None
        self._source = source
        self._text = text or _as_text(source[:num_known_tokens])
        self._answer_tail = self._text[-_MATCH_LENGTHS[-1] :] if grows else ""
        self._cursor: int | None = None if grows else 0  # the index of the token that is expected next
        self.match_length = 0
        self._is_near = not grows
        self._trusted_end = 0  # where the last trusted match ended
        self._tokens_since_trusted = _NEAR_TOKENS + 1 if grows else 0
        self._stats = defaultdict[tuple[bool, int] | None, MismatchStats](MismatchStats)
        self.matched_positions: set[int] = set()  # of a prediction

    def _stats_for(self, match_length: int) -> MismatchStats:
        return self._stats[(self._is_near, match_length) if match_length < _SHORT_MATCH else None]

    def draft(self, depth: int) -> tuple[Sequence[int], list[float]]:
        """Return the tokens after the match, and each one's acceptance probability if those before it are accepted."""
        tokens = () if self._cursor is None else self._source[self._cursor : self._cursor + depth]
        probabilities, assumed_right = [], 0.0
        for length in range(self.match_length, self.match_length + len(tokens)):
            prior = prior_mismatch_probability(self._is_near, length)
            probabilities.append(1 - self._stats_for(length).probability(prior, assumed_right))
            assumed_right += prior * (length >= _SHORT_MATCH)
        return tokens, probabilities

    def advance(self, tokens: Sequence[int]) -> None:
        """Take the answer's next committed tokens, drafted or not, and learn from them how well it matches."""
        for character in _as_text(tokens):
            self._answer_tail = self._answer_tail[1 - _MATCH_LENGTHS[-1] :] + character
            self._tokens_since_trusted += 1
            expected = "" if self._cursor is None else self._text[self._cursor : self._cursor + 1]
            if expected:
                prior = prior_mismatch_probability(self._is_near, self.match_length)
                self._stats_for(self.match_length).observe(prior, expected != character)
            if self._cursor is not None and expected == character:
                self._cursor += 1
                self.match_length += 1
                if not self._source_grows and (self.match_length > 1 or self._is_near):
                    start = max(0, self._cursor - min(self.match_length, _TRUSTED_MATCH))
                    self.matched_positions.update(range(start, self._cursor))
                if self.match_length >= _TRUSTED_MATCH:
                    self._trusted_end, self._tokens_since_trusted = self._cursor, 0
            else:
                self._search()
            self._text += character if self._source_grows else ""

    def _search(self) -> None:
        """Move to the longest match of the answer's end. Of equal ones, take the first after the last trusted match."""
        text, trusted_end = self._text, self._trusted_end
        self._cursor, self.match_length, self._is_near, best_score = None, 0, False, 0
        if self._tokens_since_trusted == 1 and trusted_end:  # most edits replace one token with another
            self._cursor, self._is_near, best_score = trusted_end + 1, True, _NEAR_BONUS - 1
        for length in (each for each in _MATCH_LENGTHS if each <= len(self._answer_tail)):
            ngram, start = self._answer_tail[-length:], max(0, trusted_end - length + 1)
            if (at := text.find(ngram, start)) < 0 and (at := text.rfind(ngram, 0, trusted_end)) < 0:
                break
            near = self._tokens_since_trusted <= _NEAR_TOKENS and 0 < at + length - trusted_end <= _NEAR_TOKENS
            if (score := length + _NEAR_BONUS * near) > best_score:
                self._cursor, self.match_length, self._is_near, best_score = at + length, length, near, score


def look_up(tokens: Sequence[int], depth: int, min_match: int) -> Sequence[int]:
    """Return up to `depth` tokens that followed the end of `tokens` earlier, if at least `min_match` tokens match."""
    lookup = PromptLookup(tokens, len(tokens) - 1)
    lookup.advance(tokens[-1:])
    following = lookup.draft(depth)[0] if lookup.match_length >= min_match else []
    return list(itertools.islice(itertools.cycle(following), depth))  # a match that reaches the end is a repetition


class NgramProvider(HistoryProvider):
    """Prompt lookup as a drafter, for clients such as vLLM. The verifier does the same by itself."""

    def propose(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        return look_up(tokens, depth, min_match=2)
