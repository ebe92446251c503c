"""Follows a grammar token by token on llguidance, at a bounded cost to the engine's thread."""

import contextlib
import copy
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from draftwire.errors import DraftwireError, require
from draftwire_verifier.output.parsing.lark import GrammarSource
from draftwire_verifier.output.text import TargetTokenizer

# llguidance would find all the text that a grammar forces in one call, which can take minutes. We look only so far.
_NO_FORCING = '%llguidance {"no_forcing": true}\n'
_FORCED_BYTES = 48
_MAX_FORCED_CANDIDATES = 64  # where more tokens than this are allowed, the text is taken to be free
_MAX_FORCED_DRAFT_TOKENS = 16
_ROUND_SECONDS = 0.1
_MAX_STEP_SECONDS = 0.5
_USAGE_DECAY = 0.9  # for each round


class GrammarBudget:
    """The CPU time that the grammars of all rows may take in one part of a round: its drafts, or its tokens."""

    def __init__(self) -> None:
        self.spent_seconds = 0.0
        self.num_refills = 0

    def refill(self) -> None:
        self.spent_seconds = 0.0
        self.num_refills += 1

    @property
    def is_spent(self) -> bool:
        return self.spent_seconds > _ROUND_SECONDS


@dataclass
class _Usage:
    """The recent CPU time of a request's grammar, which its choices share."""

    seconds: float = 0.0
    num_refills: int = 0


def _unusable(reason: str) -> DraftwireError:
    if reason.startswith("panic:"):  # one of llguidance's tables has overflowed
        reason = "it is too complex"
    reason = reason.partition("Stack backtrace")[0]  # with RUST_BACKTRACE set
    return DraftwireError(f"the grammar cannot be used: {' '.join(reason.split())[:400]}")


class Grammar:
    """One row's position in a grammar. It sees only committed tokens, so it never has to roll back.

    Where llguidance fails on one source, at the start or in the middle of an answer, the next, looser one takes over.
    Where the grammar forces text, only the token that the tokenizer would choose for it is allowed.
    """

    def __init__(self, tokenizer: TargetTokenizer, *sources: GrammarSource) -> None:
        self._vocab_size, self._ll = tokenizer.vocab_size, tokenizer.grammar_tokenizer
        self._matcher, *self._looser = map(self._compile, sources)
        self._tokens: list[int] = []
        self._forced, self._forced_is_whole = b"", False  # what is known of the text that must come next
        self._usage = _Usage()
        self.budget = GrammarBudget()
        self._next_mask()  # an empty language shows only here

    def _compile(self, source: GrammarSource) -> LLMatcher:
        grammars = [{"lark_grammar": _NO_FORCING + source.start}]
        if source.content:
            grammars.append({"lark_grammar": source.content, "name": "content"})
        try:
            limits = LLParserLimits(verbose_errors=False)
            return LLMatcher(self._ll, json.dumps({"grammars": grammars}), log_level=0, limits=limits)
        except ValueError as error:
            raise _unusable(str(error)) from None

    def fork(self) -> "Grammar":
        """Return a copy for another row, which is much cheaper than compiling again."""
        other = copy.copy(self)
        other._matcher, other._tokens = self._matcher.deep_copy(), [*self._tokens]
        return other

    @property
    def recent_seconds(self) -> float:
        return self._usage.seconds * _USAGE_DECAY ** (self.budget.num_refills - self._usage.num_refills)

    @contextlib.contextmanager
    def _charged(self, may_fail: bool = True) -> Iterator[None]:
        started = time.thread_time()
        yield
        seconds = time.thread_time() - started
        self.budget.spent_seconds += seconds
        self._usage.seconds, self._usage.num_refills = self.recent_seconds + seconds, self.budget.num_refills
        is_allowed = seconds <= _MAX_STEP_SECONDS or not may_fail
        require(is_allowed, f"the grammar is too costly: one token took it over {_MAX_STEP_SECONDS:g} s")

    def allowed(self) -> NDArray[np.bool_]:
        with self._charged():
            mask = self._next_mask()
            if not self._forced or (len(self._forced) < _FORCED_BYTES and not self._forced_is_whole):
                self._forced = self._find_forced_text(self._matcher, mask)
                self._forced_is_whole = len(self._forced) < 2 * _FORCED_BYTES
            if tokens := self._tokenize(self._forced[:_FORCED_BYTES], self._tokens):
                return np.arange(len(mask)) == tokens[0] if mask[tokens[0]] else mask
            return mask

    def _next_mask(self) -> NDArray[np.bool_]:
        mask = self._mask(self._matcher)
        while self._matcher.is_error():
            self._loosen()
            mask = self._mask(self._matcher)
        return mask

    def _mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def _find_forced_text(self, start: LLMatcher, mask: NDArray[np.bool_]) -> bytes:
        """Return the text that must come next, by stepping a copy of the matcher while only one byte can follow."""
        text, matcher = b"", start
        while len(text) < 2 * _FORCED_BYTES and 0 < np.count_nonzero(mask) <= _MAX_FORCED_CANDIDATES:
            tokens = np.flatnonzero(mask).tolist()
            spellings = {self._ll.decode_bytes([token]): token for token in tokens}
            shortest = min(spellings, key=len)
            is_forced = len(shortest) == 1 and all(spelling.startswith(shortest) for spelling in spellings)
            if not is_forced or any(map(self._ll.is_special_token, tokens)) or matcher.is_accepting():
                break
            matcher = start.deep_copy() if matcher is start else matcher
            matcher.consume_token(spellings[shortest])
            text += shortest
            mask = self._mask(matcher)
        return text

    def _tokenize(self, text: bytes, before: Sequence[int]) -> list[int]:
        """Return the tokens of forced text, without those at its end that could merge with what follows."""
        return self._ll.tokenize_partial(text, list(before[-1:]))[0] if text else []

    def advance(self, token: int) -> None:
        with self._charged():
            self._tokens.append(token)
            spelling = self._ll.decode_bytes([token])
            self._forced = self._forced[len(spelling) :] if self._forced.startswith(spelling) else b""
            self._matcher.consume_token(token)
            while self._matcher.is_error():
                self._loosen()

    def _loosen(self) -> None:
        if not self._looser:
            raise _unusable(self._matcher.get_error())
        self._matcher, self._looser = self._looser[0].deep_copy(), self._looser[1:]
        self._forced = b""
        self._matcher.consume_tokens(self._tokens)

    def continuation(self, draft: Sequence[int]) -> tuple[int, list[int]]:
        """Return how much of a draft is allowed, and the tokens that are likely to be forced after that much."""
        if self.budget.is_spent:
            return 0, []
        with self._charged(may_fail=False):
            matcher = self._matcher.deep_copy()  # drafts must not change the masks
            num_allowed = matcher.try_consume_tokens(list(draft))
            before = [*self._tokens[-1:], *draft[:num_allowed]]
            forced: list[int] = []
            while len(forced) < _MAX_FORCED_DRAFT_TOKENS and (tokens := self._forced_tokens(matcher, before + forced)):
                forced += tokens
                matcher.consume_tokens(tokens)
            return num_allowed, forced

    def _forced_tokens(self, matcher: LLMatcher, before: Sequence[int]) -> list[int]:
        mask = self._mask(matcher)
        if matcher.is_stopped() or matcher.is_accepting():
            return []
        if np.count_nonzero(mask) == 1:
            return [int(mask.argmax())]
        return self._tokenize(self._find_forced_text(matcher, mask), before)
