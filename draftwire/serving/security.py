"""A service's keys and certificates, which are the same for gRPC and HTTP and follow their files."""

import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import grpc

from draftwire.channels import TLS
from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.inputs.textfile import read_text
from draftwire.serving.keys import Caller, Keys
from draftwire.serving.origins import Origins
from draftwire.serving.reloading import Reloading


class _Certificates(NamedTuple):
    for_grpc: grpc.ServerCertificateConfiguration
    for_http: ssl.SSLContext


def _read_certificates(tls: TLS) -> _Certificates:
    if not tls.cert:
        raise DraftwireError("a service that checks client certificates needs a certificate of its own")
    ca, key, cert = tls.read()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.num_tickets = 0  # a resumed session would outlast a change of the clients' CA
    try:
        context.load_cert_chain(tls.cert, tls.key, password="")
        if tls.ca:
            context.load_verify_locations(tls.ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise DraftwireError(f"cannot use {tls.cert}: {first_line(error)}") from None
    return _Certificates(grpc.ssl_server_certificate_configuration([(key or b"", cert or b"")], ca), context)


class Security:
    def __init__(
        self,
        keys: str | Path | None = None,
        tls: TLS | None = None,
        cors_origins: Sequence[str] = (),
        pair_token: str | None = None,
    ) -> None:
        """Read the keys from their text or their file. With a CA in `tls`, clients need a certificate that it signed.

        A `pair_token` is the only one that the gRPC port takes, so that a drafter serves its own verifier alone.
        """
        self.tls, self.has_keys = tls, keys is not None
        self.origins = Origins(cors_origins, self.has_keys)
        self._pair_keys = Keys(pair_token, "the pair's token") if pair_token else None
        self._keys: Reloading[Keys] | None = None
        if isinstance(keys, Path):
            self._keys = Reloading("keys", [keys], lambda: Keys(read_text(keys), str(keys)))
        elif keys is not None:
            self._keys = Reloading("keys", [], lambda: Keys(keys, "the token"))
        files = [Path(path) for path in (tls.ca, tls.cert, tls.key) if path] if tls else []
        self._certificates = Reloading("certificates", files, lambda: _read_certificates(tls)) if tls else None

    def reload(self) -> bool:
        """Follow any change of the files, and return whether the keys are new."""
        if self._certificates:
            self._certificates.poll()
        return self._keys is not None and self._keys.poll()

    @property
    def caller_names(self) -> set[str]:
        return self._keys.value.names if self._keys else {""}

    def authenticate(self, authorization: str, api_key: str = "", *, is_grpc: bool = False) -> Caller:
        """Return who is calling, from the values of the two headers, or raise UNAUTHENTICATED."""
        keys = self._keys.value if self._keys else None
        if is_grpc and self._pair_keys:
            keys = self._pair_keys
        if keys is None:
            return Caller()
        scheme, _, token = authorization.partition(" ")
        bearer = token if scheme.lower() == "bearer" else ""
        if (caller := keys.find(bearer.strip()) or keys.find(api_key.strip())) is None:
            raise DraftwireError("a valid bearer token is required", Code.UNAUTHENTICATED)
        return caller

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not (certificates := self._certificates):
            return None
        needs_client_certificate = bool(self.tls and self.tls.ca)
        return grpc.dynamic_ssl_server_credentials(
            certificates.value.for_grpc, lambda: certificates.value.for_grpc, needs_client_certificate
        )

    def ssl_context(self) -> ssl.SSLContext | None:
        """Return a context that hands each new connection to the newest one."""
        if not (certificates := self._certificates):
            return None
        context = certificates.value.for_http
        context.sni_callback = lambda connection, *_: setattr(connection, "context", certificates.value.for_http)
        return context


def require_model_access(caller: Caller) -> None:
    require(not caller.reads_only_metrics, "this key may read only metrics", Code.PERMISSION_DENIED)
