"""Checks a request against this server, cheapest checks first, and builds its rows. It runs off the compute thread."""

import asyncio
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from draftwire.errors import Code, ContextError, DraftwireError, require
from draftwire.inputs.tokens import check_token_ids
from draftwire.request import Request
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire_verifier.api.defaults import RequestDefaults
from draftwire_verifier.api.prompts import Prompt, PromptBuilder, text_bytes
from draftwire_verifier.api.settings import ChatSettings
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.grammar import Grammar, grammar_source, prepare_schema
from draftwire_verifier.engine.processors import LogitsProcessors, ThinkingBudget
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.answer import OutputProcessor, PromptEcho, RowOutput
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.text import TargetTokenizer

T = TypeVar("T")

_LONG_CHAT = 256  # messages; some templates take time as the square of their number


class PreparedRequest(NamedTuple):
    """What the choices of a request share, so that it is computed once."""

    request: Request
    prompt: Prompt
    grammar_sources: tuple[str, ...]  # each is looser than the one before
    prediction: Sequence[int]
    echo: PromptEcho | None
    turn_ends: Sequence[int]
    starts_text: bool  # the answer begins a turn, so SentencePiece's leading space is dropped


class Choice(NamedTuple):
    row: Generation
    answer: OutputProcessor


class RequestProcessor:
    def __init__(
        self,
        model: Model,
        tokenizer: TargetTokenizer,
        adapters: Mapping[str, LoraAdapter],
        max_context: int,
        limits: Limits,
        chat: ChatSettings,
    ) -> None:
        self.model, self.tokenizer, self.adapters = model, tokenizer, adapters
        self.max_context, self.limits, self.chat = max_context, limits, chat
        self._prompts = PromptBuilder(tokenizer, limits, chat.template_kwargs)
        self._long_chats = ThreadPoolExecutor(2, "long-chat")
        self.defaults = RequestDefaults(tokenizer.files, chat)

    def adapter(self, name: str) -> LoraAdapter | None:
        require(not name or name in self.adapters, f"there is no adapter named {name[:100]!r}", Code.NOT_FOUND)
        return self.adapters.get(name)

    def check_salt(self, salt: str) -> None:
        limit = self.limits.max_salt_bytes
        require(text_bytes("cache_salt", salt) <= limit, f"cache_salt is over {limit} bytes")

    async def _on_thread(self, work: Callable[[Request], T], request: Request) -> T:
        """Run work on a thread. Long chats have their own, so that no other request waits for their template."""
        threads = self._long_chats if len(request.messages or ()) > _LONG_CHAT else None
        return await asyncio.get_running_loop().run_in_executor(threads, work, request)

    async def tokenize(self, request: Request) -> list[int]:
        return await self._on_thread(self._tokenize, request)

    def _tokenize(self, request: Request) -> list[int]:
        limit = max(self.limits.max_tokenize_tokens, self.max_context)
        try:
            return self._prompts.read(self.defaults.with_messages(request), limit + 1).tokens
        except ContextError:
            raise DraftwireError(f"the prompt has over {limit} tokens") from None

    def detokenize(self, token_ids: Sequence[int], skip_special: bool) -> str:
        limit = self.limits.max_prompt_bytes
        check_token_ids("token_ids", token_ids, self.tokenizer.vocab_size)
        require(sum(map(len, map(self.tokenizer.token_bytes, token_ids))) <= limit, f"the text is over {limit} bytes")
        return self.tokenizer.decode(token_ids, skip_special=skip_special)

    async def prepare(self, request: Request) -> PreparedRequest:
        return await self._on_thread(self._prepare, request)

    def _prepare(self, request: Request) -> PreparedRequest:
        request = self.defaults.with_messages(request)
        self._check(request)
        source = grammar_source(request, self.limits)
        prompt = self._prompts.read(request, self.max_context)
        chat = request.text is None and request.token_ids is None and self.tokenizer.has_template
        starts_text = chat and not (source or request.continue_final_message or request.echo)
        sources: tuple[str, ...] = (source,) if source else ()
        if prompt.turn:
            sources = prompt.turn.answer_format.grammars(source, functools.partial(prepare_schema, self.limits))
        clash = sources and (request.min_tokens or request.ignore_eos)
        require(not clash, "a grammar decides where the answer ends, so it cannot go with min_tokens or ignore_eos")
        slices = self.tokenizer.encode_slices(request.prediction)
        prediction = [token for ids in slices for token in ids if token < self.tokenizer.vocab_size]
        echoed = request.echo or request.prompt_logprobs is not None
        echo = PromptEcho.from_tokens(self.tokenizer, prompt.tokens, request.text) if echoed else None
        turn_ends = () if self.model.footprint.croppable else self._prompts.turn_ends(request, prompt, self.max_context)
        return PreparedRequest(request, prompt, sources, prediction, echo, turn_ends, starts_text)

    def choice(self, prepared: PreparedRequest, seed: int, grammar: Grammar | None, aligned: bool) -> Choice:
        tokenizer, prompt = self.tokenizer, prepared.prompt
        request = prepared.request.model_copy(update={"seed": seed})
        model_ends = () if request.ignore_eos else (*tokenizer.eos_token_ids, *prompt.end_tokens)
        ends = sorted({*request.stop_token_ids, *model_ends})
        skip_special = request.skip_special_tokens
        options = DetokenizerOptions(
            request.stop, request.min_tokens, frozenset(ends), skip_special, prepared.starts_text
        )
        max_tokens = self.max_context if request.max_tokens is None else request.max_tokens
        new_parser = functools.partial(prompt.turn.parser, seed) if prompt.turn else lambda: None

        def new_detokenizer() -> Detokenizer:
            return Detokenizer(tokenizer, options, new_parser() if request.stop else None)

        row = Generation(
            request,
            prompt.tokens,
            self.model,
            self.adapter(request.adapter),
            max_length=min(self.max_context, len(prompt.tokens) + max_tokens),
            processors=LogitsProcessors(request, prompt.tokens, grammar and grammar.fork(), self._budget(prepared)),
            end_tokens=ends,
            suppressed_tokens=self.defaults.suppressed_tokens,
            stopped_by=new_detokenizer().stopped_by if request.stop else None,
            prediction=prepared.prediction,
        )
        row.turn_ends = prepared.turn_ends
        answer = OutputProcessor(tokenizer, new_detokenizer(), new_parser(), prepared.echo, request, aligned)
        if request.resume_token_ids:  # the client has these pieces
            answer.read(RowOutput(request.resume_token_ids, finish_reason=row.finish_reason))
        return Choice(row, answer)

    def _budget(self, prepared: PreparedRequest) -> ThinkingBudget | None:
        request, turn = prepared.request, prepared.prompt.turn
        limit = 0 if request.reasoning_effort == "none" else request.thinking_token_budget
        if limit is None or not turn or not (reasoning := turn.answer_format.reasoning):
            return None
        closer = self.tokenizer.encode(reasoning.closer, special=False)
        parser = turn.parser(seed=0)
        assert parser
        return ThinkingBudget(limit, closer, self.tokenizer, parser)

    def _check(self, request: Request) -> None:
        limits = self.limits
        for field in ("logprobs", "prompt_logprobs"):
            limit = limits.max_logprobs
            require((getattr(request, field) or 0) <= limit, f"{field} must be between 0 and {limit}")
        require(len(request.stop) <= limits.max_stop_strings, f"stop holds over {limits.max_stop_strings} strings")
        limit = limits.max_stop_bytes
        require(all(text_bytes("stop", stop) <= limit for stop in request.stop), f"a stop string is over {limit} bytes")
        limit = limits.max_stop_token_ids
        require(len(request.stop_token_ids) <= limit, f"stop_token_ids holds over {limit} ids")
        limit = limits.max_prediction_bytes
        require(text_bytes("prediction", request.prediction) <= limit, f"prediction is over {limit} bytes")
        for field in ("stop_token_ids", "logit_bias", "resume_token_ids"):
            check_token_ids(field, getattr(request, field), self.tokenizer.vocab_size)
        replayable = request.seed is not None or not request.temperature or not request.resume_token_ids
        require(replayable, "resume_token_ids needs the seed of the answer that it resumes")
        self.check_salt(request.cache_salt)
        self.adapter(request.adapter)
