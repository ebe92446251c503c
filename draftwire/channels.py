"""Client channels: their options, credentials and errors."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.inputs.address import Address

Options = Sequence[tuple[str, Any]]

MODEL_HEADER = "draftwire-model"

_OPTIONS: Options = (
    ("grpc.enable_http_proxy", 0),  # an http_proxy variable would capture traffic between the services
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel does not inherit an old one's back-off
    ("grpc.http2.max_pings_without_data", 0),
)


def keepalive(seconds: float, timeout: float) -> Options:
    """Return the channel options that detect a frozen or unreachable peer."""
    return (
        ("grpc.keepalive_time_ms", int(seconds * 1000)),
        ("grpc.keepalive_timeout_ms", int(timeout * 1000)),
        ("grpc.http2.ping_timeout_ms", int(timeout * 1000)),
    )


def read_secret(path: "str | os.PathLike[str]") -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise DraftwireError(f"cannot read {path}: {error.strerror}", Code.NOT_FOUND) from None


def _system_roots() -> bytes | None:
    """Return the CAs that OpenSSL trusts, which SSL_CERT_FILE and SSL_CERT_DIR can name. None means grpcio's own."""
    if "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH" in os.environ:
        return None
    paths = ssl.get_default_verify_paths()
    files = [os.environ.get("SSL_CERT_FILE") or paths.cafile]
    if paths.capath:
        files += [str(file) for file in Path(paths.capath).glob("*.[0-9]") if os.access(file, os.R_OK)]
    return b"\n".join(read_secret(file) for file in files if file) or None


def check_token(token: str) -> None:
    require(token and all("!" <= char <= "~" for char in token), "a token must be printable ASCII with no spaces")


@dataclass(frozen=True)
class TLS:
    """PEM files. Without `ca` the system's roots are trusted; `cert` and `key` are for mutual TLS."""

    ca: "str | os.PathLike[str] | None" = None
    cert: "str | os.PathLike[str] | None" = None
    key: "str | os.PathLike[str] | None" = None

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Return the CA, key and certificate. They are validated here, since gRPC would fail later and vaguely."""
        require(bool(self.cert) == bool(self.key), "a TLS certificate and its key go together")
        ca, key, cert = (read_secret(path) if path else None for path in (self.ca, self.key, self.cert))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            files = ", ".join(str(path) for path in (self.ca, self.cert, self.key) if path)
            raise DraftwireError(f"cannot use the TLS files {files}: {first_line(error)}") from None
        return ca, key, cert


@dataclass(frozen=True)
class Endpoint:
    """A service's address and the credentials for it."""

    address: str
    token: str | None = field(default=None, repr=False)
    tls: TLS | None = None
    options: Options = field(default_factory=lambda: keepalive(20, 20))
    model: str | None = None  # of a verifier that has several

    def __post_init__(self) -> None:
        Address.parse(self.address)
        if self.token is not None:
            check_token(self.token)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        token = (("authorization", f"Bearer {self.token}"),) if self.token else ()
        model = ((MODEL_HEADER, quote(self.model, safe="/:@", errors="replace")),) if self.model else ()
        return (*token, *model)

    def _open(self, module: Any) -> Any:
        target, options = f"dns:///{Address.parse(self.address)}", [*_OPTIONS, *self.options]
        if self.tls is None:
            return module.insecure_channel(target, options)
        ca, key, cert = self.tls.read()
        return module.secure_channel(target, grpc.ssl_channel_credentials(ca or _system_roots(), key, cert), options)

    def channel(self) -> grpc.Channel:
        channel: grpc.Channel = self._open(grpc)
        return channel

    def async_channel(self) -> grpc.aio.Channel:
        channel: grpc.aio.Channel = self._open(grpc.aio)
        return channel

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise gRPC's errors as `DraftwireError`."""
        try:
            yield
        except grpc.RpcError as error:
            code, details = Code[error.code().name], error.details() or error.code().name
            if code is Code.UNAVAILABLE:
                details = f"{self.address} is unavailable: {details.rpartition('last error: ')[2]}"
            elif code is Code.DEADLINE_EXCEEDED:
                details = f"{self.address} did not answer in time"
            raise DraftwireError(details, code) from None
