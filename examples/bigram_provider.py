"""A drafting method of your own: guess the token that has most often followed the last one.

PYTHONPATH=examples draftwire drafter --model bigram_provider:BigramProvider

An installed package can also name it in the entry-point group `draftwire.providers`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from draftwire.provider import HistoryProvider


class BigramProvider(HistoryProvider):
    def propose(self, tokens: Sequence[int], depth: int) -> Sequence[int]:
        followers: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for before, after in pairwise(tokens):
            followers[before][after] += 1

        guesses: list[int] = []
        last = tokens[-1]
        while len(guesses) < depth and followers[last]:
            last = followers[last].most_common(1)[0][0]
            guesses.append(last)
        return guesses  # a wrong guess costs a little time and nothing else
