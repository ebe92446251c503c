"""Turns a row's outputs into the pieces that a client reads. None of this runs on the compute thread."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftwire.generation import Completion, FinishReason, Logprob, PositionLogprobs
from draftwire.request import Request
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.parsing.parser import Parser
from draftwire_verifier.output.text import TargetTokenizer


class TokenScores(NamedTuple):
    """The logprobs at one position: of the token that stands there, then of the best ones."""

    ids: NDArray[np.int64]
    logprobs: NDArray[np.float32]


class RowOutput(NamedTuple):
    """The tokens that a round committed, or the scores of a slice of the prompt."""

    token_ids: Sequence[int] = ()
    accepted: int = 0  # of those, from the start, were drafts
    scores: Sequence[TokenScores] = ()
    prompt_scores: Sequence[TokenScores] = ()
    finish_reason: FinishReason | None = None

    @property
    def nbytes(self) -> int:
        """The memory that it holds, with Python's overheads."""
        scores = (*self.scores, *self.prompt_scores)
        return 400 + 40 * len(self.token_ids) + sum(320 + 12 * len(each.ids) for each in scores)


class PromptEcho(NamedTuple):
    """A prompt's text, and where each of its tokens starts in it."""

    text: str
    offsets: Sequence[int]

    @classmethod
    def from_tokens(cls, tokenizer: TargetTokenizer, tokens: Sequence[int], given: str | None) -> "PromptEcho":
        detokenizer = Detokenizer(tokenizer, DetokenizerOptions(skip_special=False, starts_text=True))
        offsets, parts = [], []
        for token in tokens:
            offsets.append(detokenizer.decoded)
            parts += [text for _, text in detokenizer.push(token, len(offsets) == len(tokens))]
        if given is None:
            return cls("".join(parts), offsets)
        added = max(0, "".join(parts).find(given))  # by the tokenizer, such as BOS
        return cls(given, [min(max(0, offset - added), len(given)) for offset in offsets])


class OutputProcessor:
    """Builds an answer's pieces token by token, so that they join to the same whole wherever the rounds ended.

    With `align_logprobs`, a token's logprob comes with its text, and never if the text lacks it. Otherwise there is one
    for each id.
    """

    def __init__(
        self,
        tokenizer: TargetTokenizer,
        detokenizer: Detokenizer,
        parser: Parser | None,
        prompt: PromptEcho | None,
        request: Request,
        align_logprobs: bool,
    ) -> None:
        self._tokenizer, self._detokenizer, self._parser = tokenizer, detokenizer, parser
        self._prompt, self._scored = prompt, request.resume_prompt_logprobs
        self._unechoed = prompt.text if prompt and request.echo else ""
        self._start = self._released = len(self._unechoed)
        # Harnesses that score a prompt count on its answer's one entry, even if that is an end token's.
        self._aligned = align_logprobs and not request.echo
        self._waiting: deque[PositionLogprobs] = deque()
        self._finish_reason: FinishReason | None = None

    def read(self, output: RowOutput) -> Completion:
        piece = Completion(token_ids=list(output.token_ids), accepted_tokens=output.accepted)
        if self._prompt and output.prompt_scores:
            start, self._scored = self._scored, self._scored + len(output.prompt_scores)
            offsets = self._prompt.offsets[start : self._scored]
            piece.prompt_logprobs = [*map(self._entry, output.prompt_scores, offsets)]
            return piece
        piece.text, self._unechoed = self._unechoed, ""
        for at, token in enumerate(output.token_ids):
            if output.scores and not (self._aligned and self._detokenizer.hides(token)):
                self._waiting.append(self._entry(output.scores[at], self._start + self._detokenizer.decoded))
            self._push(token, bool(output.finish_reason) and at == len(output.token_ids) - 1, piece)
            if at + 1 == output.accepted:
                piece.accepted_chars, piece.accepted_reasoning_chars = len(piece.text), len(piece.reasoning)
        while self._waiting and (not self._aligned or self._waiting[0].text_offset < self._released):
            piece.logprobs.append(self._waiting.popleft())
        if reason := output.finish_reason:
            # An answer that was resumed at its very end has finished already.
            if not self._finish_reason:
                self._finish_reason = self._parser.finish(reason, piece) if self._parser else reason
            piece.finish_reason, piece.stop_reason = self._finish_reason, self._detokenizer.stop
        return piece

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens if self._parser else 0

    def _push(self, token: int, last: bool, piece: Completion) -> None:
        for source, text in self._detokenizer.push(token, last):
            self._released += len(text)
            if self._parser:
                self._parser.push(source, text, piece)
            else:
                piece.text += text

    def _entry(self, scores: TokenScores, offset: int) -> PositionLogprobs:
        pairs = zip(scores.ids.tolist(), scores.logprobs.tolist(), strict=True)
        picked, *top = (Logprob(token, logprob, self._tokenizer.token_bytes(token)) for token, logprob in pairs)
        return PositionLogprobs(picked, top, offset)
