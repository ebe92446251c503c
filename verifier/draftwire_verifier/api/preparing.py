"""Checks a request against this server, cheapest checks first, and renders its prompt. This runs in a worker."""

import functools
import hashlib
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from draftwire.errors import Code, ContextError, DraftwireError, FieldError, require
from draftwire.inputs.tokens import check_token_ids
from draftwire.lookup import Prediction
from draftwire.request import GENERATION_CONFIG_FIELDS, Request
from draftwire_verifier.api.defaults import RequestDefaults
from draftwire_verifier.api.prompts import Prompt, PromptBuilder, text_bytes
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.answer import PromptEcho
from draftwire_verifier.output.parsing.content_grammar import content_grammar, prepare_schema
from draftwire_verifier.output.parsing.lark import GrammarSource
from draftwire_verifier.output.text import TargetTokenizer
from draftwire_verifier.workers.child import WorkerContext, allocated_bytes

TOOLS = "the grammar of the tools"
_INPUT_FIELDS = ("prompt", "messages", "token_ids", "text", "suffix", "prediction", "tools", "chat_template_kwargs")
_DEFAULTED_FIELDS = (*GENERATION_CONFIG_FIELDS, "stop", "presence_penalty", "frequency_penalty")
_BYTES_PER_TOKEN = 40  # a Python integer in a list; each further list of the same integers takes 8 bytes for each


class PrepareSettings(NamedTuple):
    """What preparing needs to know of the loaded model."""

    max_context: int
    needs_turn_ends: bool
    adapters: tuple[str, ...]
    strict_schemas_only: bool = False  # on a second try, after the tools' schemas were too costly


class CheckedGrammar(NamedTuple):
    """A grammar that a worker has compiled within the limits, and what that took."""

    sources: tuple[GrammarSource, ...]  # each is looser than the one before
    seconds: float
    nbytes: int


class PreparedRequest(NamedTuple):
    """What the choices of a request share. Its `request` has none of the input left, which `prompt` replaces."""

    request: Request
    prompt: Prompt
    grammar: CheckedGrammar | None
    prediction: Prediction
    echo: PromptEcho | None
    turn_ends: Sequence[int]
    digest: bytes  # of what this server's template and defaults have made of the request
    starts_text: bool  # the answer begins a turn, so SentencePiece's leading space is dropped

    def nbytes(self, n: int) -> int:
        """Estimate the memory that it takes with `n` choices, outside the KV cache."""
        request, num_tokens = self.request, len(self.prompt.tokens)
        shared = num_tokens * (2 if self.echo else 1) + len(self.prediction.tokens) + 3 * len(request.logit_bias)
        each = 8 * num_tokens + 12 * len(request.logit_bias) + (self.grammar.nbytes if self.grammar else 0)
        return _BYTES_PER_TOKEN * shared + n * each


def _digest(request: Request, prompt: Prompt, grammar: CheckedGrammar | None) -> bytes:
    options = [getattr(request, name) for name in _DEFAULTED_FIELDS]
    facts = (options, prompt.tokens, sorted(prompt.end_tokens), grammar and [*map(tuple, grammar.sources)])
    return hashlib.sha256(repr(facts).encode()).digest()


def check_salt(salt: str, limits: Limits) -> None:
    require(
        text_bytes("cache_salt", salt) <= limits.max_salt_bytes,
        f"cache_salt is over {limits.max_salt_bytes} bytes",
        field="cache_salt",
    )


def check_adapter(name: str, known: Sequence[str]) -> None:
    require(not name or name in known, f"there is no adapter named {name[:100]!r}", Code.NOT_FOUND, field="adapter")


class RequestPreparer:
    def __init__(
        self, worker: WorkerContext, tokenizer: TargetTokenizer, limits: Limits, defaults: RequestDefaults
    ) -> None:
        self._worker, self.tokenizer, self.limits, self.defaults = worker, tokenizer, limits, defaults
        self.prompts = PromptBuilder(tokenizer, limits, defaults.template_kwargs)

    def tokenize(self, request: Request, settings: PrepareSettings) -> list[int]:
        limit = max(self.limits.max_tokenize_tokens, settings.max_context)
        try:
            return self.prompts.read(self.defaults.with_messages(request), limit + 1).tokens
        except ContextError:
            raise DraftwireError(f"the prompt has over {limit} tokens") from None

    def detokenize(self, token_ids: Sequence[int], skip_special: bool, settings: PrepareSettings) -> str:
        limit = max(self.limits.max_tokenize_tokens, settings.max_context)
        require(len(token_ids) <= limit, f"there are over {limit} tokens")
        check_token_ids("token_ids", token_ids, self.tokenizer.vocab_size)
        limit = self.limits.max_prompt_bytes
        require(sum(map(len, map(self.tokenizer.token_bytes, token_ids))) <= limit, f"the text is over {limit} bytes")
        return self.tokenizer.decode(token_ids, skip_special=skip_special)

    def prepare(self, requests: Sequence[Request], n: int, settings: PrepareSettings) -> list[PreparedRequest]:
        """Prepare the prompts of one request, which have the same options, for `n` choices each."""
        limits = self.limits
        most = min(limits.max_choices, limits.max_rows + limits.max_waiting_requests)
        if n * len(requests) > most:
            raise FieldError("n", f"a request makes at most {most} choices")
        self._check(requests[0], settings)
        prepared: list[PreparedRequest] = []
        for request in requests:
            prepared.append(self._prepare(request, settings, prepared[0].grammar if prepared else None))
        if sum(each.nbytes(n) for each in prepared) > limits.max_held_bytes:
            raise FieldError("n", f"so many choices of this request would take over {limits.max_held_bytes >> 20} MiB")
        return prepared

    def _prepare(self, request: Request, settings: PrepareSettings, grammar: CheckedGrammar | None) -> PreparedRequest:
        request = self.defaults.with_messages(request)
        content = content_grammar(request, self.limits)
        prompt = self.prompts.read(request, settings.max_context)
        grammar = grammar or self._checked_grammar(content, prompt, settings)
        clash = grammar and (request.min_tokens or request.ignore_eos)
        require(not clash, "a grammar decides where the answer ends, so it cannot go with min_tokens or ignore_eos")
        chat = request.text is None and request.token_ids is None and self.tokenizer.has_template
        starts_text = chat and not (content or request.continue_final_message or request.echo)
        slices = self.tokenizer.encode_slices(request.prediction)
        predicted = [token for ids in slices for token in ids if token < self.tokenizer.vocab_size]
        echoed = request.echo or request.prompt_logprobs is not None
        echo = PromptEcho.from_tokens(self.tokenizer, prompt.tokens, request.text) if echoed else None
        turn_ends = self.prompts.turn_ends(request, prompt, settings.max_context) if settings.needs_turn_ends else ()
        request = request.model_copy(update={name: Request.model_fields[name].default for name in _INPUT_FIELDS})
        if prompt.turn:
            prompt = prompt._replace(turn=replace(prompt.turn, prompt=""))
        prediction = Prediction.of(predicted, settings.max_context)
        digest = _digest(request, prompt, grammar)
        return PreparedRequest(request, prompt, grammar, prediction, echo, turn_ends, digest, starts_text)

    def _checked_grammar(self, content: str | None, prompt: Prompt, settings: PrepareSettings) -> CheckedGrammar | None:
        answer_format, limits = prompt.turn.answer_format if prompt.turn else None, self.limits
        if not content and not (answer_format and answer_format.tools):
            return None
        what = TOOLS if answer_format and answer_format.tools else "the grammar"
        with self._worker.limited(what, limits.max_compile_seconds, limits.max_compile_bytes):
            sources: tuple[GrammarSource, ...] = (GrammarSource(content or ""),)
            if answer_format:
                answer_format = (
                    answer_format.with_strict_schemas_only() if settings.strict_schemas_only else answer_format
                )
                sources = answer_format.grammars(content, functools.partial(prepare_schema, limits))
            started, bytes_before = time.process_time(), allocated_bytes()
            compiled = Grammar(self.tokenizer, *sources)
            nbytes = max(allocated_bytes() - bytes_before, sum(len(each.start) + len(each.content) for each in sources))
            del compiled
            return CheckedGrammar(sources, time.process_time() - started, nbytes)

    def _check(self, request: Request, settings: PrepareSettings) -> None:
        limits = self.limits
        for field in ("logprobs", "prompt_logprobs"):
            limit = limits.max_logprobs
            require((getattr(request, field) or 0) <= limit, f"{field} must be between 0 and {limit}", field=field)
        longest_stop = max((text_bytes("stop", each) for each in request.stop), default=0)
        predicted = text_bytes("prediction", request.prediction)
        sizes = (
            ("stop", len(request.stop), limits.max_stop_strings, "stop holds over {} strings"),
            ("stop", longest_stop, limits.max_stop_bytes, "a stop string is over {} bytes"),
            ("stop_token_ids", len(request.stop_token_ids), limits.max_stop_token_ids, "there are over {} stop ids"),
            ("prediction", predicted, limits.max_prediction_bytes, "prediction is over {} bytes"),
        )
        for field, size, limit, message in sizes:
            require(size <= limit, message.format(limit), field=field)
        for field in ("stop_token_ids", "logit_bias", "resume_token_ids"):
            check_token_ids(field, getattr(request, field), self.tokenizer.vocab_size)
        replayable = request.seed is not None or not request.temperature or not request.resume_token_ids
        require(replayable, "resume_token_ids needs the seed of the answer that it resumes")
        check_salt(request.cache_salt, limits)
        check_adapter(request.adapter, settings.adapters)
        is_short = len(request.resume_token_ids) <= settings.max_context
        require(is_short, "resume_token_ids goes on past the end")
