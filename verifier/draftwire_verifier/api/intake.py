"""Has a worker prepare each request, and builds the request's rows. Nothing here runs on the compute thread."""

import asyncio
import functools
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from draftwire.runtime.models.lora import LoraAdapter
from draftwire.runtime.models.model import Model
from draftwire.sampling import new_seed
from draftwire_verifier.api import jobs
from draftwire_verifier.api.preparing import TOOLS, PreparedRequest, PrepareSettings, check_adapter, check_salt
from draftwire_verifier.api.settings import ChatSettings
from draftwire_verifier.engine.generation import Generation
from draftwire_verifier.engine.grammar import Grammar
from draftwire_verifier.engine.processors import LogitsProcessors, ThinkingBudget
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.answer import OutputProcessor, RowOutput
from draftwire_verifier.output.detokenizer import Detokenizer, DetokenizerOptions
from draftwire_verifier.output.text import TargetTokenizer
from draftwire_verifier.workers.child import WorkerContext
from draftwire_verifier.workers.handle import WorkerEndedError
from draftwire_verifier.workers.pool import Lane, WorkerPool

P = ParamSpec("P")
T = TypeVar("T")
log = logging.getLogger(__name__)

_CHEAP_SECONDS = 0.05  # to compile a grammar, and to copy it for each choice
_INLINE_SECONDS = 0.001  # less than a thread would cost
_COPIED_BYTES_PER_SECOND = 1e9
_RESUMED_TOKEN_SECONDS = 2e-5


class Choice(NamedTuple):
    row: Generation
    answer: OutputProcessor


class RequestProcessor:
    def __init__(
        self,
        model: Model,
        workers: jobs.ModelWorkers,
        adapters: Mapping[str, LoraAdapter],
        max_context: int,
        limits: Limits,
        chat: ChatSettings,
    ) -> None:
        self.model, self.adapters = model, adapters
        self.max_context, self.limits, self.chat = max_context, limits, chat
        self.defaults = workers.defaults
        self.tokenizer = TargetTokenizer(workers.tokenizer)
        self._workers = WorkerPool(workers.server)
        log.info("tool calls use %s", workers.server.setup_result)
        self._settings = PrepareSettings(max_context, not model.footprint.croppable, tuple(adapters))
        self._cheap_lane, self._costly_lane = Lane(2), Lane(1)

    def adapter(self, name: str) -> LoraAdapter | None:
        check_adapter(name, self._settings.adapters)
        return self.adapters.get(name)

    def check_salt(self, salt: str) -> None:
        check_salt(salt, self.limits)

    async def in_worker(
        self,
        size: int,
        caller: Hashable,
        job: Callable[Concatenate[WorkerContext, PrepareSettings, P], T],
        *arguments: P.args,
        **options: P.kwargs,
    ) -> T:
        """Run a job of `jobs` on an input of `size` bytes. A tool that is not strict never causes a refusal."""
        try:
            return await self._workers.run(size, caller, job, self._settings, *arguments, **options)
        except WorkerEndedError as error:
            if not error.message.startswith(TOOLS):
                raise
        settings = self._settings._replace(strict_schemas_only=True)
        return await self._workers.run(size, caller, job, settings, *arguments, **options)

    async def choices(self, prepared: Sequence[PreparedRequest], n: int, caller: str, aligned: bool) -> list[Choice]:
        """Build `n` rows for each prompt. A grammar cannot leave its worker, so it is compiled again here."""
        checked, num_resumed = prepared[0].grammar, len(prepared[0].request.resume_token_ids)
        copy_seconds = n * sum(each.nbytes(1) for each in prepared) / _COPIED_BYTES_PER_SECOND
        seconds = copy_seconds + (checked.seconds if checked else 0) + num_resumed * _RESUMED_TOKEN_SECONDS
        if seconds < _INLINE_SECONDS and not checked:
            return self._choices(prepared, n, caller, aligned)
        async with (self._cheap_lane if seconds < _CHEAP_SECONDS else self._costly_lane).enter(seconds):
            building = asyncio.create_task(asyncio.to_thread(self._choices, prepared, n, caller, aligned))
            try:
                return await asyncio.shield(building)
            finally:  # a client that leaves must not free the lane while its thread still works
                await asyncio.wait([building])

    def _choices(self, prepared: Sequence[PreparedRequest], n: int, caller: str, aligned: bool) -> list[Choice]:
        request, checked = prepared[0].request, prepared[0].grammar
        grammar = Grammar(self.tokenizer, *checked.sources) if checked else None
        seed = new_seed() if request.seed is None else request.seed
        seeds = [(seed + index) % 2**64 for index in range(n)]
        return [self._choice(each, seed, grammar, caller, aligned) for each in prepared for seed in seeds]

    def close(self) -> None:
        self._workers.close()

    def _choice(
        self, prepared: PreparedRequest, seed: int, grammar: Grammar | None, caller: str, aligned: bool
    ) -> Choice:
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
            caller=caller,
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
