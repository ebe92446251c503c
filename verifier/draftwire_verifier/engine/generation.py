"""One Generate request: its tokens, its text, and when it ends."""

import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from draftwire.errors import DraftwireError, require
from draftwire.generation import (
    Completion,
    FinishReason,
    Logprob,
    PositionLogprobs,
    Request,
    Speculation,
    Timings,
    Usage,
)
from draftwire.runtime.backends.ops import Pick
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire.sampling import Sampling
from draftwire.verify import Readback
from draftwire_verifier.engine.processors import Processors, best_tokens
from draftwire_verifier.engine.readback import MAX_BANNED, ReadbackRequest, Result, checked
from draftwire_verifier.engine.row import Row
from draftwire_verifier.output import stops
from draftwire_verifier.output.text import Detokenizer, TargetTokenizer

_TEXT_CONTEXT = 4  # prompt tokens that tell the detokenizer whether an answer starts a word


class Generation(Row):
    """Tokens are taken one at a time, so a block of accepted drafts behaves exactly like so many plain steps."""

    def __init__(
        self,
        request: Request,
        prompt: list[int],
        sampling: Sampling,
        max_length: int,
        processors: Processors,
        adapter: LoraAdapter | None,
        model: Model,
        tokenizer: TargetTokenizer,
    ) -> None:
        super().__init__(list(prompt), model.new_cache(), request.cache_salt, adapter)
        self.wanted = 1
        self.request, self.sampling, self.processors = request, sampling, processors
        self.prompt_length, self.max_length = len(prompt), max_length
        self.speculation, self.timings = Speculation(), Timings()
        self.arrived = time.perf_counter()
        self.first_token_at: float | None = None
        self.finish_reason: FinishReason | None = None
        self.deliver: Callable[[Completion | DraftwireError], None]
        self._ops, self._tokenizer = model.ops, tokenizer
        self._ends = sorted({*request.stop_token_ids, *(() if request.ignore_eos else tokenizer.eos_token_ids)})
        self._detokenizer = Detokenizer(tokenizer, prompt[-_TEXT_CONTEXT:] if request.text is not None else ())
        self._held = ""
        self._piece = Completion()
        for token in request.resume_token_ids:
            require(not self.finish_reason, "resume_token_ids goes on past the end of the answer")
            self.commit(token, accepted=False)
        self._piece = Completion(seed=sampling.seed)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def decoding(self) -> bool:
        """Whether it has had its first token, which never waits for a draft."""
        return self.first_token_at is not None

    def _banned(self, position: int) -> Sequence[int]:
        return self._ends if position - self.prompt_length < self.request.min_tokens else ()

    def reading(self, positions: int) -> ReadbackRequest:
        """The cheapest readback that is right."""
        first = len(self.tokens)
        picks = [Pick(self.sampling, at, self._banned(at)) for at in range(first, first + positions)]
        if self.processors.active or self.request.logprobs is not None or len(picks[0].banned) > MAX_BANNED:
            return ReadbackRequest(Readback.HOST_LOGITS, picks)
        return ReadbackRequest(Readback.ARGMAX_MASKED if picks[0].banned else Readback.ARGMAX, picks)

    def picks(self, result: Result) -> Iterator[int]:
        """The target's token at each position. Lazy: each must be committed before the next is asked for."""
        return map(checked, result) if isinstance(result, list) else map(self._pick_on_host, result)

    def _pick_on_host(self, raw: NDArray[np.float32]) -> int:
        position = len(self.tokens)
        logits = torch.from_numpy(self.processors.apply(raw, self._banned(position)))
        token = checked(self._ops.sample(logits[None], [Pick(self.sampling, position)])[0][0])
        if self.request.logprobs is not None:
            total = np.float32(self._ops.logsumexp(torch.from_numpy(raw)[None]).item())
            ids = [token, *best_tokens(raw, self.request.logprobs)]
            picked, *top = (Logprob(each, float(raw[each] - total), self._tokenizer.token_bytes(each)) for each in ids)
            self._piece.logprobs.append(PositionLogprobs(picked, top))
        return token

    def commit(self, token: int, accepted: bool) -> None:
        self.tokens.append(token)
        ended = token in self._ends
        if not ended:
            self.processors.advance(token)
        last = ended or len(self.tokens) >= self.max_length
        new = ("" if ended else self._detokenizer.push(token)) + (self._detokenizer.flush() if last else "")
        may_stop = self.generated >= self.request.min_tokens
        text, self._held, stopped = stops.scan(self._held, new, self.request.stop, may_stop=may_stop)
        if last or stopped:
            self.finish_reason = "stop" if ended or stopped else "length"
            text += self._held
        piece = self._piece
        piece.token_ids.append(token)
        piece.text += text
        if accepted:
            piece.accepted_tokens, piece.accepted_chars = len(piece.token_ids), len(piece.text)

    def publish(self, now: float) -> None:
        """Sends what was committed since the last time."""
        piece, self._piece = self._piece, Completion()
        if self.first_token_at is None:
            self.first_token_at = now
            self.timings.first_token_seconds = now - self.arrived
        if self.finish_reason:
            self.done = True
            self.timings.decode_seconds = now - self.first_token_at
            piece.finish_reason, piece.speculation, piece.timings = self.finish_reason, self.speculation, self.timings
            piece.usage = Usage(self.prompt_length, self.generated, min(self.restored or 0, self.prompt_length))
        self.deliver(piece)

    def fail(self, error: DraftwireError) -> None:
        self.done = True
        self.deliver(error)
