"""A loaded verifier, as the gRPC and HTTP fronts use it from the event loop."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from typing import Any

from draftwire.errors import Code, DraftwireError, require
from draftwire.generation import Info
from draftwire.link import Link
from draftwire.link.admission import Mechanism
from draftwire.runtime.cache.prefix_store import PrefixStore
from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.lora import load_adapter
from draftwire.runtime.models.model import Model
from draftwire.serving.host import Service
from draftwire.serving.mailbox import Mailbox
from draftwire.sources.files import ModelFiles
from draftwire.verify import Reply
from draftwire_verifier.api.generations import Generations
from draftwire_verifier.api.intake import Intake
from draftwire_verifier.api.settings import ChatSettings
from draftwire_verifier.engine.loop import Engine
from draftwire_verifier.engine.pending import PendingCommand
from draftwire_verifier.engine.scheduler import Budget, Scheduler
from draftwire_verifier.engine.verify_stream import VerifyStream
from draftwire_verifier.limits import Limits
from draftwire_verifier.metrics import VerifierMetrics
from draftwire_verifier.output.text import TargetTokenizer
from draftwire_verifier.speculation.drafting import DraftSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    drafting: DraftSettings
    kv_bytes: int = 4 << 30
    prefix_bytes: int = 1 << 30
    max_context: int | None = None
    adapters: Mapping[str, str] = field(default_factory=dict)  # name to folder or Hub name
    limits: Limits = field(default_factory=Limits)
    chat: ChatSettings = field(default_factory=ChatSettings)
    mechanisms: frozenset[Mechanism] = frozenset()  # what admission found this backend and model to have


class Verifier(Service):
    metrics: VerifierMetrics

    def __init__(self, files: ModelFiles, model: Model, settings: Settings, link: Link | None) -> None:
        self.target, self.limits = files.as_target(), settings.limits
        self._model, self._settings, self._link = model, settings, link
        self.metrics = metrics = VerifierMetrics(files.name, settings.drafting.depth)
        self.mailboxes: set[Mailbox[Any]] = set()

        budget, slack = Budget.of(settings.kv_bytes, model.footprint), settings.drafting.depth
        refusal = f"{model.speculation_problem}; serve it without a drafter"
        require(not (slack and model.speculation_problem), refusal, Code.FAILED_PRECONDITION)
        wanted = min(model.max_context, settings.max_context or model.max_context)
        context = min(wanted, budget.longest_row - slack)
        require(context > 1, f"the KV budget is too small: a token takes {model.footprint.token_bytes} bytes")
        model.reserve(settings.kv_bytes + settings.prefix_bytes)
        if context < wanted:
            log.warning("the KV budget caps the context at %d tokens; the model allows %d", context, wanted)
        adapters = {}
        for name, source in settings.adapters.items():
            if not isinstance(model, Decoder):
                raise DraftwireError("LoRA adapters need a target that runs natively", Code.UNIMPLEMENTED)
            adapters[name] = load_adapter(name, source, model.config, model.ops)
        tokenizer = TargetTokenizer(files, settings.chat.template)
        self.intake = Intake(model, tokenizer, adapters, context, settings.limits, settings.chat)
        store = PrefixStore(settings.prefix_bytes)
        scheduler = Scheduler(budget, slack, settings.limits.max_rows, store, metrics)
        self.engine = engine = Engine(model, scheduler, settings.drafting, link, metrics)
        self.generations = Generations(self.intake, engine, metrics, self.mailboxes)

        drafters = engine.drafting.drafters
        metrics.watch(
            "rows_active", "Rows that are open, waiting ones too.", lambda: sum(not r.done for r in scheduler.rows)
        )
        metrics.watch("rows_waiting", "Rows that wait for a place in the batch.", lambda: scheduler.waiting)
        metrics.watch("kv_bytes", "The state of open rows.", lambda: sum(row.cache.nbytes for row in scheduler.rows))
        metrics.watch("kv_budget_bytes", "The most state that open rows may hold.", lambda: settings.kv_bytes)
        metrics.watch("prefix_store_bytes", "Checkpoints in memory.", lambda: store.nbytes)
        metrics.watch("engine_step_age_seconds", "How long the present step has lasted.", engine.queue.busy_seconds)
        metrics.watch("drafters_connected", "Drafters that have passed the handshake.", lambda: len(drafters.connected))
        metrics.watch("max_draft_tokens", "The plan's cap on a draft; 0 with speculation off.", lambda: slack)
        if link:
            link.start(self.target, lambda event: engine.queue.post(lambda: drafters.handle(event)))
        engine.queue.start()

    def info(self) -> Info:
        drafting, drafters = self._settings.drafting, self.engine.drafting.drafters
        plan, mechanisms = drafting.plan, self._settings.mechanisms
        if drafting.lookahead_if_free and not any(map(drafting.looks_ahead, list(drafters.connected.values()))):
            plan = plan.model_copy(update={"lookahead": False, "adaptive_lookahead": False})
        return Info(
            version=version("draftwire"),
            target=self.target,
            max_context=self.intake.max_context,
            eos_token_ids=sorted(self.intake.tokenizer.eos_token_ids),
            exact=self._model.exact,
            backend=self._model.backend,
            kv_dtype=str(self._model.footprint.dtype).removeprefix("torch."),
            plan=plan,
            drafters=drafters.infos(),
            mechanisms=[mechanism.name for mechanism in Mechanism if mechanism in mechanisms],
            adapters=list(self.intake.adapters),
            limits=asdict(self.limits),
        )

    def open_stream(self, expired: Callable[[Reply], None]) -> VerifyStream:
        stream = VerifyStream(self.intake, self.engine.scheduler.add, expired)
        self.engine.queue.post(lambda: self.engine.streams.add(stream))
        return stream

    def submit(self, stream: VerifyStream, orders: Sequence[PendingCommand]) -> None:
        self.engine.queue.post(lambda: stream.submit(orders))

    def close_stream(self, stream: VerifyStream) -> None:
        self.engine.queue.post(stream.close)
        self.engine.queue.post(lambda: self.engine.streams.discard(stream))

    def refused(self, status: int = 401) -> None:
        self.metrics.http_refusals[status].inc()

    def problem(self, stall_seconds: float) -> str | None:
        return self._model.ops.problem() or self.engine.queue.problem(stall_seconds)

    def busy(self) -> bool:
        return self.generations.admitted > 0 or any(not row.done for row in self.engine.scheduler.rows)

    def abort(self, error: DraftwireError) -> None:
        for mailbox in self.mailboxes:
            mailbox.put(error)

    def close(self) -> None:
        self.engine.queue.post(self._model.ops.close)
        self.engine.queue.stop()
        if self._link:
            self._link.close()
