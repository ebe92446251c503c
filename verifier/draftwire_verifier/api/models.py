"""Keeps the models of one server. It loads each when it is first asked for, and unloads idle ones to make room."""

import asyncio
import contextlib
import gc
import logging
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeVar

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.serving.host import Service
from draftwire.serving.metrics import Metrics
from draftwire.serving.request_log import RequestLog
from draftwire_verifier.api import jobs
from draftwire_verifier.api.dialects.parsing import Body, ModelNames, unknown_model
from draftwire_verifier.api.dialects.registry import DIALECTS
from draftwire_verifier.api.held_bytes import HeldBytes
from draftwire_verifier.api.model_metrics import ModelMetrics
from draftwire_verifier.api.usage import UsageMetrics
from draftwire_verifier.limits import Limits
from draftwire_verifier.workers.pool import WorkerPool

if TYPE_CHECKING:
    from draftwire.runtime.models.model import Model
    from draftwire_verifier.api.verifier import Verifier

T = TypeVar("T")
log = logging.getLogger(__name__)

_GENERATE_ROUTES = ("Generate", *(kind.PATH for kind in DIALECTS))
_RETRY_SECONDS = 5.0  # for so long, a failed load answers its model's requests, so that it cannot keep the CPU busy
_POLL_SECONDS = 0.05
_COLLECT_PAUSES = (0, 0.02, 0.1, 0.5, 1, 2, 4)  # seconds; a collection holds the GIL, so they grow


class ModelLoader(Protocol):
    """Loads one model. Its methods block."""

    name: str
    names: ModelNames

    def download(self) -> int:
        """Download the model if need be, and return the memory that it will take with its caches and its drafter."""

    def load(self) -> "Verifier": ...

    def release(self) -> None:
        """Release what `load` took outside the verifier, such as a drafter's process."""


@dataclass(eq=False)
class ServedModel:
    loader: ModelLoader
    verifier: "Verifier | None" = None
    loading: asyncio.Task[None] | None = None
    nbytes: int = 0
    num_requests: int = 0  # that it answers, or that wait for it to load
    last_used: float = 0.0
    failure: str = ""
    retry_at: float = 0.0


async def _wait_until_freed(weights: "weakref.WeakSet[Model]") -> None:
    """Collect garbage until the weights are gone.

    A verifier's parts refer to each other, and its threads hold them until they have ended.
    """
    for pause in _COLLECT_PAUSES:
        if weights:
            await asyncio.sleep(pause)
            gc.collect()
    if weights:
        log.warning("the memory of an unloaded model has not been freed")


class ModelRegistry(Service):
    """The service that the fronts call. A single model is loaded at once, and is never unloaded."""

    def __init__(self, loaders: Sequence[ModelLoader], limits: Limits, memory_bytes: int) -> None:
        self.models = [ServedModel(loader) for loader in loaders]
        self.limits, self._memory_bytes = limits, memory_bytes
        self.held = HeldBytes(limits.max_held_bytes)
        self.upload_turn = asyncio.Lock()
        self.metrics = Metrics()
        self.metrics.watch("held_bytes", "Memory of uploads, prompts and unread answers.", lambda: self.held.nbytes)
        self._model_metrics = ModelMetrics(self.metrics, [loader.name for loader in loaders])
        self._usage = UsageMetrics(self.metrics)
        self._threads = ThreadPoolExecutor(len(loaders), "load")
        self._load_turn = asyncio.Lock()
        self._name_readers = WorkerPool(jobs.name_server(limits)) if len(loaders) > 1 else None
        if len(loaders) == 1:
            self._add(self.models[0], loaders[0].load())

    @property
    def listed_names(self) -> list[str]:
        return [name for model in self.models for name in model.loader.names.listed]

    @property
    def _verifiers(self) -> list["Verifier"]:
        return [model.verifier for model in self.models if model.verifier]

    def find(self, name: str) -> ServedModel:
        """Return the model of this name, or the first for no name. A name wins over a pattern."""
        named = [model for model in self.models if not name or name in model.loader.names.all]
        matching = named or [model for model in self.models if model.loader.names.matches(name)]
        if not matching:
            raise unknown_model(name, self.listed_names)
        return matching[0]

    async def name_in(self, body: Body, caller: str) -> str:
        """Return the model that an HTTP request names. A single model needs no second parse, and checks it itself."""
        if self._name_readers is None:
            return ""
        return await self._name_readers.run(len(body.data), caller, jobs.read_model_name, body)

    @contextlib.asynccontextmanager
    async def use(self, name: str, record: RequestLog) -> AsyncIterator["Verifier"]:
        """Load a model if need be, and keep it loaded until the block ends."""
        model = self.find(name)
        if len(self.models) > 1:
            record.fields["model"] = model.loader.name
        model.num_requests += 1
        try:
            while model.verifier is None:
                require(time.monotonic() >= model.retry_at, model.failure, Code.UNAVAILABLE)
                model.loading = model.loading or asyncio.create_task(self._load(model))
                await asyncio.shield(model.loading)  # other requests may wait for it too
            yield model.verifier
        finally:
            model.num_requests -= 1
            model.last_used = time.monotonic()

    async def _load(self, model: ServedModel) -> None:
        """Load a model, or note in it why that failed."""
        started, name = time.monotonic(), model.loader.name
        model.failure = ""
        try:
            model.nbytes = await self._on_thread(model.loader.download)
            if await self._load_when_there_is_room(model):
                log.info("loaded", extra={"fields": {"model": name, "seconds": round(time.monotonic() - started, 2)}})
        except Exception as error:
            is_expected = isinstance(error, DraftwireError)
            reason = error.message if isinstance(error, DraftwireError) else first_line(error)
            model.failure = f"the model {model.loader.names.listed[0]!r} could not be loaded: {reason}"
            log.error(model.failure, exc_info=not is_expected)
            self._model_metrics.count_failure(name)
        if model.verifier is None:
            gc.collect()
            await self._on_thread(model.loader.release)
        model.retry_at = time.monotonic() + _RETRY_SECONDS if model.failure else 0
        model.loading = None

    async def _load_when_there_is_room(self, model: ServedModel) -> bool:
        """Return whether the model was loaded. It is not, if every request for it leaves while it waits."""
        deadline = time.monotonic() + self.limits.max_memory_wait_seconds
        while model.num_requests:
            async with self._load_turn:
                if (unwanted := self._idle_models_to_unload(model.nbytes)) is not None:
                    await self._unload(unwanted)
                    self._add(model, await self._on_thread(model.loader.load))
                    return True
            require(time.monotonic() < deadline, "memory is short, and the models that hold it are still answering")
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def _idle_models_to_unload(self, nbytes: int) -> list[ServedModel] | None:
        """Return the least recently used idle models that make room, or None if all of them would not."""
        staying = [model for model in self.models if model.verifier]
        idle = sorted((model for model in staying if not model.num_requests), key=lambda model: model.last_used)
        leaving: list[ServedModel] = []
        while staying and nbytes + sum(model.nbytes for model in staying) > self._memory_bytes:
            if not idle:
                return None
            leaving.append(idle.pop(0))
            staying.remove(leaving[-1])
        return leaving

    def _add(self, model: ServedModel, verifier: "Verifier") -> None:
        model.verifier, model.last_used = verifier, time.monotonic()
        self._model_metrics.add(model.loader.name, verifier.metrics)

    async def _unload(self, models: Sequence[ServedModel]) -> None:
        verifiers = [model.verifier for model in models if model.verifier]
        weights = weakref.WeakSet(verifier.intake.model for verifier in verifiers)
        for model in models:  # all at once, so that no request can start on one that is about to close
            model.verifier = None
            self._model_metrics.remove(model.loader.name)
        while verifiers:
            await self._on_thread(verifiers.pop().close)
        await _wait_until_freed(weights)
        for model in models:
            await self._on_thread(model.loader.release)
            log.info("unloaded", extra={"fields": {"model": model.loader.name}})

    async def _on_thread(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function)

    def expect_callers(self, names: Iterable[str]) -> None:
        self._usage.expect_callers(names)

    def count_request(self, record: RequestLog) -> None:
        self._usage.count(record)
        fields = record.fields
        was_admitted = fields.get("code") not in ("unauthenticated", "permission_denied")
        is_refusal = record.route in _GENERATE_ROUTES and "code" in fields and "outcome" not in fields
        if was_admitted and is_refusal and (verifier := self.find(fields.get("model", "")).verifier):
            verifier.metrics.requests["refused"].inc()

    def problem(self, stall_seconds: float) -> str | None:
        return next(filter(None, (verifier.problem(stall_seconds) for verifier in self._verifiers)), None)

    def busy(self) -> bool:
        return bool(self.held.holds) or any(verifier.engine.streams.is_in_use() for verifier in self._verifiers)

    def abort(self, error: DraftwireError) -> None:
        for verifier in self._verifiers:
            verifier.abort(error)

    def close(self) -> None:
        for verifier in self._verifiers:
            verifier.close()
        if self._name_readers:
            self._name_readers.close()
        self._threads.shutdown(wait=False)
