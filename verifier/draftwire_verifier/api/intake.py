"""Checks a request, cheapest checks first, and turns it into a row. It runs off the compute thread."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from draftwire.errors import Code, DraftwireError, require
from draftwire.generation import Request
from draftwire.inputs.tokens import check_token_ids
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire.sampling import Sampling, new_seed
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.engine.processors import Processors
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.text import TargetTokenizer

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def _size(field: str, texts: Iterable[str]) -> int:
    try:
        return sum(len(text.encode()) for text in texts)
    except UnicodeEncodeError:
        raise DraftwireError(f"{field} holds half of a surrogate pair, which is not text") from None


@dataclass(frozen=True)
class Intake:
    model: Model
    tokenizer: TargetTokenizer
    adapters: Mapping[str, LoraAdapter]
    max_context: int
    limits: Limits

    def adapter(self, name: str) -> LoraAdapter | None:
        require(not name or name in self.adapters, f"there is no adapter named {name[:100]!r}", Code.NOT_FOUND)
        return self.adapters.get(name)

    def check_salt(self, salt: str) -> None:
        most = self.limits.max_salt_bytes
        require(_size("cache_salt", [salt]) <= most, f"cache_salt is over {most} bytes")

    def admit(self, request: Request) -> Generation:
        seed = new_seed() if request.seed is None else request.seed
        sampling = Sampling(request.temperature, request.top_k, request.top_p, request.min_p, seed)
        sampling.check()
        self._check_fields(request)
        adapter = self.adapter(request.adapter)
        prompt = self._prompt(request)
        grammar = Grammar.of(request, self.tokenizer, self.limits)
        clash = grammar and (request.min_tokens or request.ignore_eos)
        require(not clash, "a grammar decides where the answer ends, so it cannot go with min_tokens or ignore_eos")
        if request.logprobs is not None:
            self.tokenizer.prepare_bytes()
        max_length = min(self.max_context, len(prompt) + (request.max_tokens or self.max_context))
        processors = Processors(request, prompt, grammar)
        return Generation(request, prompt, sampling, max_length, processors, adapter, self.model, self.tokenizer)

    def _check_fields(self, request: Request) -> None:
        limits = self.limits
        require(request.max_tokens != 0, "max_tokens must be at least 1")
        require(0 <= request.min_tokens <= (request.max_tokens or 2**32), "min_tokens must be between 0 and max_tokens")
        require((request.max_draft_tokens or 0) >= 0, "max_draft_tokens must not be negative")
        require(
            0 <= (request.logprobs or 0) <= limits.max_logprobs, f"logprobs must be between 0 and {limits.max_logprobs}"
        )
        require(0.01 <= request.repetition_penalty <= 100, "repetition_penalty must be between 0.01 and 100")
        require(-2 <= request.presence_penalty <= 2, "presence_penalty must be between -2 and 2")
        require(-2 <= request.frequency_penalty <= 2, "frequency_penalty must be between -2 and 2")
        biases = request.logit_bias.values()
        require(all(-100 <= bias <= 100 for bias in biases), "logit_bias values must be between -100 and 100")
        require(len(request.stop) <= limits.max_stop_strings, f"stop holds over {limits.max_stop_strings} strings")
        for stop in request.stop:
            require(
                0 < _size("stop", [stop]) <= limits.max_stop_bytes,
                f"a stop string needs 1 to {limits.max_stop_bytes} bytes",
            )
        most = limits.max_stop_token_ids
        require(len(request.stop_token_ids) <= most, f"stop_token_ids holds over {most} ids")
        for field in ("stop_token_ids", "logit_bias", "resume_token_ids"):
            check_token_ids(field, getattr(request, field), self.tokenizer.vocab_size)
        replayable = request.seed is not None or not request.temperature or not request.resume_token_ids
        require(replayable, "resume_token_ids needs the seed of the answer that it resumes")
        self.check_salt(request.cache_salt)

    def _prompt(self, request: Request) -> list[int]:
        limits, tokenizer = self.limits, self.tokenizer
        inputs = [request.prompt, request.messages, request.token_ids, request.text]
        require(sum(each is not None for each in inputs) == 1, "give exactly one of prompt, chat, token_ids and text")
        require(any(inputs), "the prompt is empty")
        messages = request.messages or []
        require(len(messages) <= limits.max_messages, f"the chat has over {limits.max_messages} messages")
        texts = [
            request.prompt or request.text or "",
            *(text for message in messages for text in map(str, message.values())),
        ]
        require(
            _size("the prompt", texts) <= limits.max_prompt_bytes, f"the prompt is over {limits.max_prompt_bytes} bytes"
        )
        for index, message in enumerate(messages):
            require(message["role"] in _ROLES, f"messages[{index}].role must be one of {', '.join(_ROLES)}")

        if request.token_ids is not None:
            tokens = list(request.token_ids)
        elif messages:
            tokens = tokenizer.encode_chat([{**message, "role": _ROLES[message["role"]]} for message in messages])
        elif request.prompt:
            tokens = tokenizer.encode_prompt(request.prompt)
        else:
            tokens = tokenizer.encode(texts[0])
        require(tokens, "the prompt has no tokens")
        too_long = f"the prompt has {len(tokens)} tokens, but the context holds {self.max_context} with the answer"
        require(len(tokens) < self.max_context, too_long)
        check_token_ids("the prompt", tokens, tokenizer.vocab_size)
        return tokens
