"""Drafting through text: a model's tokens for a target's, and back. All ids are the target's, or `UNMATCHED`."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line
from draftwire.inputs.tokens import common_prefix
from draftwire.provider import Draft

UNMATCHED = 1 << 30

_TAIL = 8  # tokens at the end of a row that new text may merge with
MOST_RESPELLED = _TAIL + 3  # back to the start of a character


def _as_bytes(tokenizer: Tokenizer, whose: str) -> tuple[LLTokenizer, list[bytes]]:
    """A tokenizer of any bytes, even half a character, that adds no space in front; and the bytes of each token."""
    try:
        opened = LLTokenizer(tokenizer.to_str(), eos_token=0, slices=[])
    except ValueError as error:
        message = f"the tokenizers differ, and {whose} tokens cannot be read as bytes: {first_line(error)}"
        raise DraftwireError(message, Code.FAILED_PRECONDITION) from None
    return opened, [opened.decode_bytes([token]) for token in range(opened.vocab_size)]


class Translator:
    def __init__(self, own: Tokenizer, target: Tokenizer) -> None:
        for tokenizer in (own, target):
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._own, ours = _as_bytes(own, "the draft model's")
        self._target, theirs = _as_bytes(target, "the target's")
        # Of two tokens with the same bytes, the later is the usual one and the earlier a byte fallback.
        our_ids, their_ids = ({piece: token for token, piece in enumerate(each)} for each in (ours, theirs))
        self.ids = [
            their_ids[piece] if piece and piece in their_ids and our_ids[piece] == token else UNMATCHED + token
            for token, piece in enumerate(ours)
        ]
        self._pieces = dict(enumerate(theirs)) | dict(zip(self.ids, ours, strict=True))
        self._shared = frozenset(token for token in self.ids if token < UNMATCHED)
        self._target_only = sorted(their_ids.keys() - our_ids.keys())
        self.start = [self.ids[token] for token in own.encode("").ids[:1]]
        """The model's BOS, if it has one."""
        self._target_start = target.encode("").ids[:1]

    def _text(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self._pieces.get(token, b"") for token in tokens])

    def _encode_own(self, text: bytes) -> list[int]:
        return [self.ids[token] for token in self._own.tokenize_bytes(text)]

    def _respelled(self, tokens: list[int], encode: Callable[[bytes], list[int]]) -> list[int]:
        """Where both sides have all the tokens of both spellings, the given one is a choice, and stays.

        Two newlines before a word are two tokens to GPT-2, for one, but would become one at the end of a text.
        """
        again = encode(self._text(tokens))
        same = common_prefix(tokens, again)
        return tokens if self._shared.issuperset(tokens[same:] + again[same:]) else again

    def follow(self, own: list[int], new: Sequence[int]) -> tuple[int, list[int]]:
        """How many of the model's tokens stay when the target adds these, and what comes after them."""
        if len(own) == len(self.start) and list(new[:1]) == self._target_start:
            new = new[1:]
        start = max(len(self.start), len(own) - _TAIL)
        for _ in range(MOST_RESPELLED - _TAIL):
            start -= len(self.start) < start and b"\x80" <= self._pieces[own[start]] < b"\xc0"
        tail = self._respelled([*own[start:], *new], self._encode_own)
        same = common_prefix(own[start:], tail)
        return start + same, tail[same:]

    def rewind(self, own: Sequence[int], undone: Sequence[int]) -> list[int]:
        """The model's tokens as they were before the target added these."""
        kept, excess = len(own), len(self._text(undone))
        while excess > 0 and kept > len(self.start):
            kept -= 1
            excess -= len(self._pieces.get(own[kept], b""))
        return [*own[:kept], *self._encode_own(self._text(own[kept : kept + 1])[: max(0, -excess)])]

    def spell(self, tokens: Sequence[int]) -> list[int]:
        """The model's tokens for some of the target's, taken alone."""
        return self._respelled(list(tokens), self._encode_own)

    def draft(self, guessed: list[int], confidences: Sequence[float]) -> tuple[Draft, int]:
        """The target's tokens for the model's guesses, and how many of them no further guess could change."""
        tokens = self._respelled(guessed, self._target.tokenize_bytes)
        if tokens != guessed:  # a token is as sure as all the guesses that start within it
            ends = list(itertools.accumulate(len(self._pieces[token]) for token in tokens))
            products, at = [1.0] * (len(tokens) + 1), 0
            for token, confidence in zip(guessed, confidences, strict=True):
                products[bisect.bisect_right(ends, at)] *= confidence
                at += len(self._pieces.get(token, b""))
            confidences = products[:-1]
        return Draft(tokens, confidences), len(tokens) - bool(tokens and self._may_grow(self._pieces[tokens[-1]]))

    def _may_grow(self, piece: bytes) -> bool:
        """A longer token that the model has too, it would have picked."""
        index = bisect.bisect_right(self._target_only, piece)
        return index < len(self._target_only) and self._target_only[index].startswith(piece)
