"""The row of one answer. It samples token ids and decides when they end; text is made elsewhere."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.errors import Code, DraftwireError, require
from draftwire.generation import FinishReason, PromptProgress, Speculation, Timings, Usage
from draftwire.lookup import Prediction
from draftwire.request import Request
from draftwire.runtime.backends.ops import SampleRequest
from draftwire.runtime.cache.native import PROMPT_END_ROLLBACK
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire.verify import Readback
from draftwire_verifier.engine.processors import LogitsProcessors, best_tokens
from draftwire_verifier.engine.readback import MAX_BANNED, ReadbackRequest, ReadbackResult, checked
from draftwire_verifier.engine.row import Row
from draftwire_verifier.output.answer import RowOutput, TokenScores

_PROMPT_SCORES_PER_OUTPUT = 256  # which keeps a reply small and the event loop free


class Generation(Row):
    """Commits tokens one at a time, so a block of accepted drafts behaves exactly like that many plain steps."""

    def __init__(
        self,
        request: Request,
        prompt: Sequence[int],
        model: Model,
        adapter: LoraAdapter | None,
        *,
        caller: str,
        max_length: int,
        processors: LogitsProcessors,
        end_tokens: Sequence[int],
        suppressed_tokens: Sequence[int],
        stopped_by: Callable[[int, bool], bool] | None,
        prediction: Prediction,
    ) -> None:
        """Create a row. `stopped_by(token, is_last)` gets each token, and returns whether a stop string is complete."""
        super().__init__(list(prompt), model.new_cache(), caller, request.cache_salt, adapter)
        self.num_logits = 1
        self.request, self.sampling = request, request.sampling
        self.processors, self.prediction = processors, prediction
        self.prompt_length, self.max_length = len(prompt), max_length
        self.usage, self.speculation, self.timings = Usage(len(prompt)), Speculation(), Timings()
        self.request_id, self.arrived = "", time.perf_counter()
        self.first_token_at: float | None = None
        self.finish_reason: FinishReason | None = None
        self.deliver: Callable[[RowOutput | PromptProgress | DraftwireError], None]
        self._ops, self._end_tokens, self._stopped_by = model.ops, end_tokens, stopped_by
        self._suppressed_tokens = suppressed_tokens
        for token in request.resume_token_ids:
            require(not self.finish_reason and len(self.tokens) < max_length, "resume_token_ids goes on past the end")
            self.commit(token)
        self._published = len(self.tokens)
        self.num_accepted_tokens = 0
        """Of the round that is not yet published."""
        self._scores: list[TokenScores] = []
        self._prompt_scores: list[TokenScores] = []
        if request.prompt_logprobs is not None and not request.resume_token_ids:
            if not request.resume_prompt_logprobs:  # the first token follows nothing
                self._prompt_scores.append(TokenScores(np.array(prompt[:1]), np.zeros(1, np.float32)))
            self._set_next_scored(max(0, request.resume_prompt_logprobs - 1))

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether it has had its first token, which never waits for a draft."""
        return self.first_token_at is not None

    @property
    def min_rollback_length(self) -> int:
        return super().min_rollback_length - (0 if self.generated else PROMPT_END_ROLLBACK)

    @property
    def is_over_budget(self) -> bool:
        return self.processors.grammar is not None and self.processors.grammar.budget.is_spent

    def report_progress(self, seconds_left: float) -> None:
        """Tell the client how much of the prompt has been read."""
        now = time.perf_counter()
        cached = min(self.num_cached_tokens or 0, self.prompt_length)
        processed = min(self.cache.length, self.prompt_length)
        times = (round(1000 * seconds) for seconds in (now - self.arrived, seconds_left))
        self.deliver(PromptProgress(self.prompt_length, cached, processed, *times))

    def forced(self, draft: Sequence[int] = ()) -> tuple[int, list[int]]:
        """Return how much of the draft the grammar allows, and the tokens that it forces after that much."""
        return self.processors.grammar.continuation(draft) if self.processors.grammar else (len(draft), [])

    def _banned(self, position: int) -> Sequence[int]:
        may_end = position - self.prompt_length >= self.request.min_tokens
        return self._suppressed_tokens if may_end else [*self._suppressed_tokens, *self._end_tokens]

    def readback_request(self, positions: int) -> ReadbackRequest:
        """Return the cheapest readback that gives the right tokens."""
        first = len(self.tokens)
        picks = [SampleRequest(self.sampling, at, self._banned(at)) for at in range(first, first + positions)]
        needs_logits = self.processors.may_change(positions) or self.request.logprobs is not None
        if needs_logits or len(picks[0].banned) > MAX_BANNED:
            return ReadbackRequest(Readback.HOST_LOGITS, picks)
        return ReadbackRequest(Readback.ARGMAX_MASKED if picks[0].banned else Readback.ARGMAX, picks)

    def picks(self, result: ReadbackResult) -> Iterator[int]:
        """Yield the target's token at each position. Each must be committed before the next is taken."""
        if self.max_length == self.prompt_length:
            self.finish_reason = "length"
            return iter(())
        return map(checked, result) if isinstance(result, list) else map(self._pick_on_host, result)

    def _pick_on_host(self, raw: NDArray[np.float32]) -> int:
        position = len(self.tokens)
        logits = torch.from_numpy(self.processors.apply(raw, self._banned(position)))
        token = checked(self._ops.sample(logits[None], [SampleRequest(self.sampling, position)])[0][0])
        if self.request.logprobs is not None:
            self._scores.append(self._score(raw, token, self.request.logprobs))
        return token

    def _score(self, raw: NDArray[np.float32], token: int, best: int) -> TokenScores:
        total = np.float32(self._ops.logsumexp(torch.from_numpy(raw)[None]).item())
        require(np.isfinite(total), "the target's logits are NaN or infinite", Code.INTERNAL)
        ids = np.array([token, *best_tokens(raw, best)])
        return TokenScores(ids, raw[ids] - total)

    def score(self, start: int, logits: NDArray[np.float32]) -> None:
        """Compute the prompt logprobs that are still missing from the logits of the positions from `start` on."""
        while self.next_scored_position is not None and start <= self.next_scored_position < start + len(logits):
            raw, token = logits[self.next_scored_position - start], self.tokens[self.next_scored_position + 1]
            self._prompt_scores.append(self._score(raw, token, self.request.prompt_logprobs or 0))
            self._set_next_scored(self.next_scored_position + 1)
            if len(self._prompt_scores) == _PROMPT_SCORES_PER_OUTPUT:
                self._publish_prompt()

    def _set_next_scored(self, position: int) -> None:
        self.next_scored_position = position if position < self.prompt_length - 1 else None

    def _publish_prompt(self) -> None:
        scores, self._prompt_scores = self._prompt_scores, []
        self.deliver(RowOutput(prompt_scores=scores))

    def commit(self, token: int) -> None:
        self.tokens.append(token)
        ended = token in self._end_tokens
        if not ended:
            self.processors.advance(token)
        last = ended or len(self.tokens) >= self.max_length
        if ended or (self._stopped_by and self._stopped_by(token, last)):
            self.finish_reason = "stop"
        elif last:
            self.finish_reason = "length"

    def publish(self, now: float) -> None:
        """Deliver what was committed since the last call."""
        if self._prompt_scores:
            self._publish_prompt()
        if self.first_token_at is None:
            self.first_token_at = now
            self.timings.first_token_seconds = now - self.arrived
            self.usage.cached_tokens = min(self.num_cached_tokens or 0, self.prompt_length)
            self.timings.cached_tokens = self.usage.cached_tokens
        self.timings.decode_seconds, self.usage.completion_tokens = now - self.first_token_at, self.generated
        if self.finish_reason:
            self.done = True
        new_tokens = self.tokens[self._published :]
        self.deliver(RowOutput(new_tokens, self.num_accepted_tokens, self._scores, (), self.finish_reason))
        self._published, self.num_accepted_tokens, self._scores = len(self.tokens), 0, []

    def fail(self, error: DraftwireError) -> None:
        self.done = True
        self.deliver(error)
