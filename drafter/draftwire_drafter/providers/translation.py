"""Translates tokens between a draft model and a target through text. All ids are the target's, or `UNMATCHED`."""

import bisect
import itertools
from collections.abc import Callable, Sequence

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line
from draftwire.inputs.tokens import common_prefix
from draftwire.provider import Draft

UNMATCHED = 1 << 30

_TAIL_TOKENS = 8  # tokens at the end of a row that new text may merge with
MAX_RETOKENIZED = _TAIL_TOKENS + 3  # back to the start of a character


def _as_bytes(tokenizer: Tokenizer, whose: str) -> tuple[LLTokenizer, list[bytes]]:
    """Return a tokenizer that takes any bytes and adds no leading space, and the bytes of each token."""
    try:
        opened = LLTokenizer(tokenizer.to_str(), eos_token=0, slices=[])
    except ValueError as error:
        message = f"the tokenizers differ, and {whose} tokens cannot be read as bytes: {first_line(error)}"
        raise DraftwireError(message, Code.FAILED_PRECONDITION) from None
    return opened, [opened.decode_bytes([token]) for token in range(opened.vocab_size)]


class Translator:
    def __init__(self, own: Tokenizer, target: Tokenizer) -> None:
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

    def _retokenize(self, tokens: list[int], encode: Callable[[bytes], list[int]]) -> list[int]:
        """Encode the tokens' text again, but keep them if both vocabularies have all tokens of both encodings.

        For example, two newlines before a word are two tokens to GPT-2, but would become one at the end of a text.
        """
        again = encode(self._text(tokens))
        same = common_prefix(tokens, again)
        return tokens if self._shared.issuperset(tokens[same:] + again[same:]) else again

    def append_target_tokens(self, own: list[int], new: Sequence[int]) -> tuple[int, list[int]]:
        """Return how many of the model's tokens stay when the target adds `new`, and the tokens that follow those."""
        if len(own) == len(self.start) and list(new[:1]) == self._target_start:
            new = new[1:]
        start = max(len(self.start), len(own) - _TAIL_TOKENS)
        for _ in range(MAX_RETOKENIZED - _TAIL_TOKENS):
            start -= len(self.start) < start and b"\x80" <= self._pieces[own[start]] < b"\xc0"
        tail = self._retokenize([*own[start:], *new], self._encode_own)
        same = common_prefix(own[start:], tail)
        return start + same, tail[same:]

    def rewind(self, own: Sequence[int], removed: Sequence[int]) -> list[int]:
        """Return the model's tokens as they were before the target added `removed`."""
        kept, excess = len(own), len(self._text(removed))
        while excess > 0 and kept > len(self.start):
            kept -= 1
            excess -= len(self._pieces.get(own[kept], b""))
        return [*own[:kept], *self._encode_own(self._text(own[kept : kept + 1])[: max(0, -excess)])]

    def to_model_tokens(self, tokens: Sequence[int]) -> list[int]:
        """Return the model's tokens for some of the target's, without their context."""
        return self._retokenize(list(tokens), self._encode_own)

    def draft(self, guessed: list[int], confidences: Sequence[float]) -> tuple[Draft, int]:
        """Return the target's tokens for the model's guesses, and how many of them no further guess could change."""
        tokens = self._retokenize(guessed, self._target.tokenize_bytes)
        if tokens != guessed:  # a token is as sure as all the guesses that start within it
            ends = list(itertools.accumulate(len(self._pieces[token]) for token in tokens))
            products, at = [1.0] * (len(tokens) + 1), 0
            for token, confidence in zip(guessed, confidences, strict=True):
                products[bisect.bisect_right(ends, at)] *= confidence
                at += len(self._pieces.get(token, b""))
            confidences = products[:-1]
        return Draft(tokens, confidences), len(tokens) - bool(tokens and self._may_grow(self._pieces[tokens[-1]]))

    def _may_grow(self, piece: bytes) -> bool:
        """Whether a longer token that only the target has starts with these bytes."""
        index = bisect.bisect_right(self._target_only, piece)
        return index < len(self._target_only) and self._target_only[index].startswith(piece)
