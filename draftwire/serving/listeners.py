"""The ports of a service. They are bound before a model loads, so that a clash shows at once."""

import asyncio
import contextlib
import math
import resource
import socket
from collections.abc import Iterator, Sequence

import grpc
import uvicorn
from starlette.types import ASGIApp

from draftwire.channels import keepalive
from draftwire.errors import Code, DraftwireError
from draftwire.inputs.address import Address
from draftwire.serving.connection_limit import ConnectionLimiter
from draftwire.serving.security import Security

_MAX_FILES = 1 << 15
_GRPC_OPTIONS = (
    ("grpc.server_handshake_timeout_ms", 10_000),  # a connection that says nothing gives its place up
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 250),  # under every keepalive of our clients
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    *keepalive(20, 20),
)


def max_connections(port: str) -> int:
    """Return a port's share of the process's open files. An eighth is left for everything else."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(_MAX_FILES, files if files > 0 else _MAX_FILES) // {"http": 2, "grpc": 4, "metrics": 8}[port]


def _bind(text: str, flag: str) -> socket.socket:
    address = Address.parse(text)
    try:
        family, _, _, _, where = min(socket.getaddrinfo(*address, type=socket.SOCK_STREAM))  # IPv4 first
        listener = socket.create_server(where, family=family, backlog=2048, dualstack_ipv6=where[0] == "::")
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise DraftwireError(
            f"cannot listen on {address}: {reason}; choose another with {flag}", Code.UNAVAILABLE
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _bound_address(listener: socket.socket) -> Address:
    return Address(*listener.getsockname()[:2])


def grpc_server(
    text: str,
    flag: str,
    max_message_bytes: int,
    credentials: grpc.ServerCredentials | None = None,
    guards: Sequence[grpc.aio.ServerInterceptor] = (),
) -> tuple[grpc.aio.Server, Address]:
    with _bind(text, flag) as probe:  # gRPC's own error does not say why it could not bind
        address = _bound_address(probe)
    options = [*_GRPC_OPTIONS, ("grpc.max_allowed_incoming_connections", max_connections("grpc"))]
    options.append(("grpc.max_receive_message_length", max_message_bytes))
    server = grpc.aio.server(interceptors=guards, options=options)
    wanted = str(address._replace(port=Address.parse(text).port))
    try:
        port = server.add_secure_port(wanted, credentials) if credentials else server.add_insecure_port(wanted)
    except RuntimeError:
        raise DraftwireError(f"cannot listen on {wanted}; choose another with {flag}", Code.UNAVAILABLE) from None
    return server, address._replace(port=port)


class HttpListener(uvicorn.Server):
    def __init__(self, text: str, flag: str, app: ASGIApp, security: Security, max_connections: int) -> None:
        limiter = ConnectionLimiter(_bind(text, flag), max_connections)
        self.address = _bound_address(limiter)
        config = uvicorn.Config(
            limiter.track(app),
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,  # the limiter identifies a connection by its true peer
            lifespan="off",
            ws="none",
        )
        config.load()
        config.ssl = security.ssl_context()
        super().__init__(config)
        self._task = asyncio.create_task(self.serve([limiter]))

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the service handles signals

    async def stop(self, seconds: float) -> None:
        self.config.timeout_graceful_shutdown = math.ceil(seconds)
        self.should_exit = True
        await self._task
