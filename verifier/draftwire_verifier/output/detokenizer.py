"""Decodes tokens one at a time, up to a stop string."""

import codecs
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from draftwire.generation import Completion
from draftwire_verifier.output import stops
from draftwire_verifier.output.parsing.parser import Parser, Phase
from draftwire_verifier.output.text import TargetTokenizer


class DetokenizerOptions(NamedTuple):
    stop: Sequence[str] = ()
    min_tokens: int = 0  # before a stop string counts
    ends: Collection[int] = ()  # tokens that end the answer, and have no text
    skip_special: bool = True
    starts_text: bool = False  # rather than continue the prompt's


class _HeldText(NamedTuple):
    token: int
    text: str
    hidden: bool  # a special token that is spelled out only for the stop strings to see


class Detokenizer:
    """Decodes from the tokens' bytes, so the text depends neither on the prompt nor on how tokens are grouped.

    It holds back a character until it is whole, and text while it may be the start of a stop string.
    """

    def __init__(self, tokenizer: TargetTokenizer, options: DetokenizerOptions, parser: Parser | None = None) -> None:
        """Start decoding. `parser` gets the text before any is held back; no stop string counts in its reasoning."""
        self._tokenizer, self._options, self._parser = tokenizer, options, parser
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held: deque[_HeldText] = deque()
        self._undecided = ""  # the end of what is held
        self._cleared = 0  # the characters before that
        self._count = self._previous = 0
        self.decoded = 0
        """The characters that have been made, held ones included."""
        self.stop = ""
        """The stop string that ended the text."""

    def hides(self, token: int) -> bool:
        return token in self._options.ends or (self._options.skip_special and token in self._tokenizer.special)

    def stopped_by(self, token: int, last: bool) -> bool:
        self.push(token, last)
        return bool(self.stop)

    def push(self, token: int, last: bool = False) -> list[tuple[int, str]]:
        """Take a token, and return the text that is now final, by token. Only an added token never comes in parts."""
        tokenizer, options = self._tokenizer, self._options
        self._count += 1
        if self.hides(token):
            rest = self._utf8.decode(b"", last)
            spelling = tokenizer.special.get(token, "")
            new = [_HeldText(self._previous, rest, False)] if rest else []
            new.append(_HeldText(token, spelling if any(spelling in stop for stop in options.stop) else "", True))
        else:
            opening = self._count == 1 and options.starts_text and tokenizer.has_prefix_space(token)
            new = [_HeldText(token, self._utf8.decode(tokenizer.token_bytes(token)[opening:], last), False)]
            self._previous = token
        self._held += new
        self.decoded += sum(len(each.text) for each in new if not each.hidden)
        text = "".join(each.text for each in new)
        scan = stops.scan(
            self._undecided,
            text,
            () if self._is_reasoning(new) else options.stop,
            may_stop=self._count >= options.min_tokens,
        )
        self._undecided, self.stop = scan.held, scan.stop
        self._cleared += len(scan.released) + (len(scan.held) if last else 0)
        return self._release()

    def _is_reasoning(self, new: Sequence[_HeldText]) -> bool:
        if not self._parser or not (self._parser.may_reason or self._parser.phase is Phase.AFTER_REASONING):
            return False
        for token, text, hidden in new:
            self._parser.push(token, "" if hidden else text, Completion())
        return self._parser.phase in (Phase.REASONING, Phase.AFTER_REASONING)

    def _release(self) -> list[tuple[int, str]]:
        released = []
        while self._held and len(self._held[0].text) <= self._cleared:
            token, text, hidden = self._held.popleft()
            self._cleared -= len(text)
            released.append((token, "" if hidden else text))
        if self._cleared and (self.stop or self._held[0].token not in self._tokenizer.added_token_ids):
            token, text, hidden = self._held[0]
            released.append((token, "" if hidden else text[: self._cleared]))
            self._held[0], self._cleared = _HeldText(token, text[self._cleared :], hidden), 0
        return released
