"""Drafts from earlier answers, as suffix decoding does: it continues the answer's end as those did most often."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from draftwire.lookup import MismatchStats, prior_mismatch_probability

_NGRAMS = (2, 6)  # the lengths that are indexed; the longer finds a match that many short ones would hide
_MAX_CANDIDATES = 8  # of the latest places that have an n-gram
_MAX_MATCH = 16
_MAX_ANSWER_TOKENS = 4096  # that are kept of one answer, since indexing them holds up the engine
_SEPARATOR = -1
_TOKEN_BYTES = 8 * (2 + 2 * len(_NGRAMS))


def _zeros(count: int) -> memoryview:
    return np.zeros(count, np.int64).data  # the OS gives the memory only as it is written


class AnswerHistory:
    """The latest answers' tokens in a ring, with hash chains from each n-gram to the places that follow it.

    A place counts all tokens that were ever added, from 1. It matches only for its owner, which stands for a salt.
    """

    def __init__(self, max_bytes: int) -> None:
        self._size = max(max_bytes // _TOKEN_BYTES, 2 * _MAX_MATCH)
        self._tokens, self._owners = _zeros(self._size), _zeros(self._size)
        self._latest = {length: _zeros(self._size) for length in _NGRAMS}  # by an n-gram's hash
        self._previous = {length: _zeros(self._size) for length in _NGRAMS}  # by place
        self._end = 1

    def _bucket(self, owner: int, ngram: Sequence[int]) -> int:
        return hash((owner, *ngram)) % self._size

    def token(self, owner: int, place: int) -> int:
        """Return the token at a place, or a separator if that is gone or is another owner's."""
        is_own = max(1, self._end - self._size) <= place < self._end and self._owners[place % self._size] == owner
        return int(self._tokens[place % self._size]) if is_own else _SEPARATOR

    def add(self, owner: int, tokens: Sequence[int], prompt_length: int) -> None:
        """Add a row's answer, with the end of its prompt, so that the next answer's opening can match too."""
        kept = [*tokens[max(0, prompt_length - _NGRAMS[-1]) : prompt_length + _MAX_ANSWER_TOKENS], _SEPARATOR]
        for at, token in enumerate(kept):
            slot = self._end % self._size
            self._tokens[slot], self._owners[slot] = token, owner
            for length in _NGRAMS:
                if length <= at < len(kept) - 1:
                    bucket = self._bucket(owner, kept[at - length : at])
                    self._previous[length][slot] = self._latest[length][bucket]
                    self._latest[length][bucket] = self._end
            self._end += 1

    def find(self, owner: int, tail: Sequence[int]) -> tuple[int, list[int]]:
        """Return the length of the longest match of the end of `tail`, and the places after such matches."""
        matches = {}
        for length in _NGRAMS:
            place = self._latest[length][self._bucket(owner, tail[-length:])]
            for _ in range(_MAX_CANDIDATES):
                if place < max(1, self._end - self._size):
                    break
                matches[place] = self._match_length(owner, tail, place)
                place = self._previous[length][place % self._size]
        longest = max(matches.values(), default=0)
        if longest < _NGRAMS[0]:
            return 0, []
        return longest, sorted((place for place in matches if matches[place] == longest), reverse=True)

    def _match_length(self, owner: int, tail: Sequence[int], place: int) -> int:
        length = 0
        while length < len(tail) and self.token(owner, place - 1 - length) == tail[-1 - length]:
            length += 1
        return length


class HistoryLookup:
    """Follows one answer through the earlier ones. It is used like a `PromptLookup`."""

    def __init__(self, history: AnswerHistory, owner: int, tokens: Sequence[int]) -> None:
        self._history, self._owner, self._tail = history, owner, list(tokens[-_MAX_MATCH:])
        self._match_length, self._places = history.find(owner, self._tail)
        self._stats = MismatchStats()

    def _vote(self, places: Sequence[int], match_length: int) -> tuple[int, float]:
        """Return the most common token at these places, and the prior probability that it is wrong."""
        votes = Counter(self._history.token(self._owner, place) for place in places)
        token, count = votes.most_common(1)[0]  # of equals, the latest
        wrong_if_agreed = prior_mismatch_probability(False, match_length) / count**0.5
        return token, 1 - (1 - wrong_if_agreed) * count / len(places)

    def _following(self, places: Sequence[int], token: int) -> list[int]:
        return [place + 1 for place in places if self._history.token(self._owner, place) == token]

    def draft(self, depth: int) -> tuple[Sequence[int], list[float]]:
        tokens: list[int] = []
        probabilities, assumed_right, places = [], 0.0, self._places
        while places and len(tokens) < depth:
            token, prior = self._vote(places, self._match_length + len(tokens))
            if token == _SEPARATOR:
                break
            tokens.append(token)
            probabilities.append(1 - self._stats.probability(prior, assumed_right))
            assumed_right += prior
            places = self._following(places, token)
        return tokens, probabilities

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self._places:
                expected, prior = self._vote(self._places, self._match_length)
                self._stats.observe(prior, expected != token)
            self._tail = [*self._tail[1 - _MAX_MATCH :], token]
            self._places = self._following(self._places, token)
            self._match_length += 1
            if not self._places:
                self._match_length, self._places = self._history.find(self._owner, self._tail)
