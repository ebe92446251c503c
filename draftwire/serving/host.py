"""Runs a service through its life cycle: bind, load, serve, drain. Health is SERVING only while it serves."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from draftwire.errors import Code, DraftwireError
from draftwire.serving.grpc_guard import GrpcGuard
from draftwire.serving.http_guard import HttpGuard
from draftwire.serving.listeners import HttpListener, grpc_server, max_connections
from draftwire.serving.metrics import Metrics, process_registry
from draftwire.serving.request_log import RequestLog
from draftwire.serving.security import Security

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_RELOAD_SECONDS = 0.5
_MAX_HEALTH_MESSAGE_BYTES = 1024
_LAST_WRITE_SECONDS = 2.0  # for the errors of requests that the drain did not finish


class Service(ABC):
    """A loaded engine, as its host sees it."""

    metrics: Metrics

    @abstractmethod
    def problem(self, stall_seconds: float) -> str | None:
        """Return why the engine will do no more work, or None."""

    @abstractmethod
    def busy(self) -> bool:
        """Whether a drain has anything left to wait for."""

    @abstractmethod
    def abort(self, error: DraftwireError) -> None:
        """End every open stream with this error. This must not need the engine's thread."""

    @abstractmethod
    def close(self) -> None: ...

    def count_request(self, record: RequestLog) -> None:
        """Count a request that has ended, or was refused."""

    def expect_callers(self, names: Iterable[str]) -> None:
        """Create the callers' series, so that Prometheus sees their first requests as an increase."""


S = TypeVar("S", bound=Service)


@dataclass(frozen=True)
class HostSettings:
    listen: str
    metrics_listen: str | None = None
    http_listen: str | None = None
    security: Security = field(default_factory=Security)
    drain_seconds: float = 30.0
    stall_seconds: float = 120.0
    max_message_bytes: int = 4 << 20
    health_listen: str | None = None
    drain_delay_seconds: float = 0.0


class Host(Generic[S]):
    def __init__(self, settings: HostSettings, on_serving: Callable[[], None] = lambda: None) -> None:
        self.settings, self._on_serving = settings, on_serving
        self.addresses: dict[str, str] = {}
        self.stopping = asyncio.Event()
        self._service: S | None = None
        self._refusal: str | None = "the model is still loading"
        self._health_problem: str | None = self._refusal
        self._drain_deadline: float | None = None
        self._health = health.aio.HealthServicer()

    def service(self) -> S:
        """Return the service, or raise UNAVAILABLE if it takes no new work."""
        if self._refusal or self._service is None:
            raise DraftwireError(str(self._refusal), Code.UNAVAILABLE)
        return self._service

    async def health_route(self, request: Request) -> Response:
        return JSONResponse({"status": self._health_problem or "ok"}, 503 if self._health_problem else 200)

    async def _metrics_route(self, request: Request) -> Response:
        registries = [process_registry, self._service.metrics.registry] if self._service else []
        return Response(b"".join(map(generate_latest, registries)), media_type=CONTENT_TYPE_LATEST)

    def finish_request(self, record: RequestLog) -> None:
        record.write()
        if self._service:
            self._service.count_request(record)

    async def _set_health(self, name: str, problem: str | None, *, takes_work: bool = False) -> None:
        self._health_problem = problem
        self._refusal = None if takes_work else problem
        statuses = health_pb2.HealthCheckResponse
        for each in ("", name):
            await self._health.set(each, statuses.NOT_SERVING if problem else statuses.SERVING)

    async def run(
        self,
        name: str,
        register: Callable[[grpc.aio.Server], None],
        load: Callable[[], S],
        app: Starlette | None = None,
    ) -> None:
        """Serve the gRPC service of this name until `stopping` is set. Raise if it cannot start or go on."""
        async with contextlib.AsyncExitStack() as stack:
            await self._set_health(name, self._refusal)
            self._start_http(stack, app)
            await self._start_grpc(stack, name, register)
            stack.callback(asyncio.create_task(self._follow_files()).cancel)
            if service := await self._load(load):
                self._service = service
                service.expect_callers(self.settings.security.caller_names)
                await self._set_health(name, None)
                log.info("serving", extra={"fields": self.addresses})
                self._on_serving()
                await self._serve(name, service)

    def _start_http(self, stack: contextlib.AsyncExitStack, app: Starlette | None) -> None:
        settings = self.settings
        metrics = Starlette(routes=[Route("/metrics", self._metrics_route), Route("/health", self.health_route)])
        for kind, text, each in (("http", settings.http_listen, app), ("metrics", settings.metrics_listen, metrics)):
            if text and each:
                guarded = HttpGuard(each, settings.security, self.finish_request, is_metrics=each is metrics)
                listener = HttpListener(text, f"--{kind}-listen", guarded, settings.security, max_connections(kind))
                self.addresses[kind] = str(listener.address)
                stack.push_async_callback(self._stop_listener, listener)

    async def _start_grpc(
        self, stack: contextlib.AsyncExitStack, name: str, register: Callable[[grpc.aio.Server], None]
    ) -> None:
        settings = self.settings
        credentials, guard = settings.security.grpc_credentials(), GrpcGuard(settings.security, self.finish_request)
        ports = {"grpc": grpc_server(settings.listen, "--listen", settings.max_message_bytes, credentials, [guard])}
        if settings.health_listen:
            ports["health"] = grpc_server(settings.health_listen, "--health-listen", _MAX_HEALTH_MESSAGE_BYTES)
        register(ports["grpc"][0])
        services = descriptor_pool.Default().FindServiceByName(name).file.services_by_name.values()
        names = [*(each.full_name for each in services), health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, ports["grpc"][0])
        for kind, (server, address) in ports.items():
            self.addresses[kind] = str(address)
            health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
            await server.start()
            stack.push_async_callback(server.stop, 1.0)

    async def _follow_files(self) -> None:
        security = self.settings.security
        while security.has_keys or security.tls:
            await asyncio.sleep(_RELOAD_SECONDS)
            if await asyncio.to_thread(security.reload) and self._service:
                self._service.expect_callers(security.caller_names)

    async def _stop_listener(self, listener: HttpListener) -> None:
        """Stop an HTTP port. What is left of the drain goes to the ends of answers that are still in its buffers."""
        await listener.stop(max(_LAST_WRITE_SECONDS, (self._drain_deadline or 0) - time.monotonic()))

    async def _load(self, load: Callable[[], S]) -> S | None:
        """Load the service on a thread, and return None if a signal comes first."""
        loading = asyncio.get_running_loop().run_in_executor(ThreadPoolExecutor(1, "load"), load)
        stopping = asyncio.create_task(self.stopping.wait())
        either: list[asyncio.Future[Any]] = [loading, stopping]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        return loading.result() if loading.done() else None

    async def _serve(self, name: str, service: S) -> None:
        suspect = False
        while True:
            # A stall must be seen twice: a process that was itself frozen looks stalled as it wakes.
            problem = service.problem(self.settings.stall_seconds)
            if problem and suspect:
                await self._set_health(name, problem)
                service.abort(DraftwireError(problem, Code.UNAVAILABLE))
                raise DraftwireError(problem, Code.INTERNAL)
            suspect = bool(problem)
            if self.stopping.is_set() and self._drain_deadline is None:
                log.info("draining")
                await self._set_health(name, "the server is shutting down", takes_work=True)
                await asyncio.sleep(self.settings.drain_delay_seconds)
                await self._set_health(name, "the server is shutting down")
                self._drain_deadline = time.monotonic() + self.settings.drain_seconds
            if (
                self._drain_deadline
                and not suspect
                and (not service.busy() or time.monotonic() >= self._drain_deadline)
            ):
                break
            await asyncio.sleep(_WATCH_SECONDS * (10 if suspect else 1))
        service.abort(DraftwireError("the server is shutting down", Code.UNAVAILABLE))
        await asyncio.to_thread(service.close)
