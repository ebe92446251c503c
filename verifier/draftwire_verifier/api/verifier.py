"""Builds the verifier of one loaded model from its parts. The gRPC and HTTP fronts use it from the event loop."""

import asyncio
import functools
import hashlib
import logging
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from draftwire.errors import Code, DraftwireError, require
from draftwire.generation import Info
from draftwire.link import Link
from draftwire.link.admission import Mechanism
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.lora import load_adapter
from draftwire.runtime.models.model import Model
from draftwire.runtime.prefix.disk_read import StateSource
from draftwire.runtime.prefix.store import PrefixStore
from draftwire.serving.mailbox import Mailbox
from draftwire.sources.files import ModelFiles
from draftwire_verifier.api.generations import GenerationRunner
from draftwire_verifier.api.intake import RequestProcessor
from draftwire_verifier.api.jobs import ModelWorkers
from draftwire_verifier.api.settings import VerifierSettings
from draftwire_verifier.engine.loop import Engine
from draftwire_verifier.engine.namespace import arithmetic_fingerprint, target_namespace
from draftwire_verifier.engine.prefixes import PrefixCache
from draftwire_verifier.engine.scheduler import Scheduler
from draftwire_verifier.engine.verify_stream import VerifyStreams
from draftwire_verifier.engine.warm_up import warm_up
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.speculation.drafters import Drafters
from draftwire_verifier.speculation.drafting import Drafting
from draftwire_verifier.speculation.settings import resolve_lookahead

log = logging.getLogger(__name__)


def _state_source(model: Model, settings: VerifierSettings, arithmetic: str) -> StateSource | None:
    if not settings.caches.folder:
        return None
    if not isinstance(model, Decoder):
        log.warning("the target's state is not kept in --checkpoint-dir, since transformers runs this model")
        return None
    return StateSource(target_namespace(model, settings.files_digest, arithmetic), model.layout)


class Verifier:
    def __init__(
        self, files: ModelFiles, model: Model, settings: VerifierSettings, link: Link | None, workers: ModelWorkers
    ) -> None:
        self.target, self.limits = files.as_target(), settings.limits
        self.cache_bytes = settings.caches.total_bytes
        self._model, self._settings, self._link = model, settings, link
        drafter_depth = settings.drafting.max_drafter_tokens
        refusal = f"{model.speculation_problem}; serve it without a drafter"
        require(not (drafter_depth and model.speculation_problem), refusal, Code.FAILED_PRECONDITION)
        speculation = replace(settings.drafting, max_draft_tokens=0) if model.speculation_problem else settings.drafting
        max_depth = speculation.max_tokens_from_any_source
        self.metrics = metrics = VerifierMetrics(files.name, max_depth)
        self.mailboxes: set[Mailbox[Any]] = set()
        self.verify_calls = self.verify_bytes = 0  # that are open, and of the replies that they are owed
        self.verify_turn = asyncio.Lock()

        max_context = min(model.max_context, settings.max_context or model.max_context)
        context = min(max_context, model.footprint.longest(settings.caches.kv_bytes) - drafter_depth)
        require(context > 1, f"the KV budget is too small: a token takes {model.footprint.token_bytes} bytes")
        model.reserve(settings.caches.reserved_bytes)
        if context < max_context:
            log.warning("the KV budget caps the context at %d tokens; the model allows %d", context, max_context)
        adapters = {}
        for name, source in settings.adapters.items():
            if not isinstance(model, Decoder):
                raise DraftwireError("LoRA adapters need a target that runs natively", Code.UNIMPLEMENTED)
            adapters[name] = load_adapter(name, source, model.config, model.ops)
        self._arithmetic = arithmetic_fingerprint(model)
        self.intake = RequestProcessor(model, workers, adapters, context, settings.limits, settings.chat)
        self._store = PrefixStore(settings.caches, _state_source(model, settings, self._arithmetic), metrics)
        prefixes, limits = PrefixCache(self._store, model.footprint, metrics), settings.limits
        scheduler = Scheduler(model.footprint, settings.caches.kv_bytes, max_depth, limits.max_rows, prefixes, metrics)
        drafters = Drafters(self.target, model.supports_taps, speculation, metrics)
        drafting = Drafting(speculation, drafters, warm_up(model, self.target.hidden_size))
        streams = VerifyStreams(model, self.intake, context, limits, scheduler.add)
        self.engine = engine = Engine(model, scheduler, drafting, streams, link, metrics)
        self.generations = GenerationRunner(
            self.intake, engine, metrics, self.mailboxes, self._model_fingerprint(files)
        )

        metrics.watch(
            "rows_active",
            "Rows that are open, waiting ones too.",
            lambda: sum(not row.done for row in {*scheduler.rows, *streams.rows}),
        )
        metrics.watch("verify_streams", "Verify streams that are open.", lambda: self.verify_calls)
        metrics.watch("rows_waiting", "Rows that wait for a place in the batch.", lambda: scheduler.waiting)
        metrics.watch("kv_bytes", "The state of open rows.", lambda: sum(row.cache.nbytes for row in scheduler.rows))
        metrics.watch("engine_step_age_seconds", "How long the present step has lasted.", engine.queue.busy_seconds)
        metrics.watch("drafters_connected", "Drafters that have passed the handshake.", lambda: len(drafters.connected))
        metrics.watch(
            "drafters_late",
            "Connected drafters that keep missing their deadline, and are no longer waited for.",
            lambda: sum(drafter.late for drafter in list(drafters.connected.values())),
        )
        metrics.watch("max_draft_tokens", "The plan's cap on a draft; 0 with speculation off.", lambda: drafter_depth)
        if link:
            link.start(self.target, lambda event: engine.queue.post(lambda: drafters.handle(event)))
        engine.queue.start()

    def _model_fingerprint(self, files: ModelFiles) -> str:
        """Return what decides an answer beside its request. The model's name and place are no part of it."""
        ends, suppressed = sorted(self.intake.tokenizer.eos_token_ids), self.intake.defaults.suppressed_tokens
        return repr((self._arithmetic, files.tokenizer_fingerprint, ends, suppressed))

    def info(self) -> Info:
        drafting, drafters = self._settings.drafting, self.engine.drafting.drafters
        shares_compute = all(drafter.shares_compute for drafter in list(drafters.connected.values()))
        return Info(
            version=version("draftwire"),
            target=self.target,
            max_context=self.intake.max_context,
            eos_token_ids=sorted(self.intake.tokenizer.eos_token_ids),
            exact=self._model.exact,
            backend=self._model.backend,
            kv_dtype=str(self._model.footprint.dtype).removeprefix("torch."),
            plan=resolve_lookahead(drafting.plan, drafting.lookahead, shares_compute),
            drafters=[session.info for session in list(drafters.connected)],
            mechanisms=[mechanism.name for mechanism in Mechanism if mechanism in self._settings.mechanisms],
            adapters=list(self.intake.adapters),
            limits=asdict(self.limits),
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        """OpenAI's `system_fingerprint`: equal where the same request and seed give the same answer."""
        info, chat = self.info(), self.intake.chat
        facts = (info.version, info.target, info.backend, self._arithmetic, chat.template, chat.template_kwargs)
        return "fp_" + hashlib.sha256(repr((*facts, self.intake.defaults.http_sampling)).encode()).hexdigest()[:12]

    def problem(self, stall_seconds: float) -> str | None:
        return self._model.ops.problem() or self.engine.queue.problem(stall_seconds)

    def abort(self, error: DraftwireError) -> None:
        for mailbox in self.mailboxes:
            mailbox.put(error)

    def close(self) -> None:
        self.engine.queue.post(self._model.ops.close)
        self.engine.queue.stop()
        self._store.close()
        self.intake.close()
        if self._link:
            self._link.close()
