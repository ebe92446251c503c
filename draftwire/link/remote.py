"""The link to drafter services. It follows their names in DNS, and keeps trying each replica."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from draftwire.channels import Endpoint, keepalive
from draftwire.draft import DrafterInfo
from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.textfile import read_text
from draftwire.link import Connected, Disconnected, Event, Link, Replied, Session
from draftwire.link.admission import mismatches
from draftwire.link.discovery import replicas
from draftwire.link.handshake import handshake
from draftwire.provider import TargetView
from draftwire.streams import Call
from draftwire.v1 import common_pb2, drafter_pb2
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire.wire.draft import read_replies, write_commands

log = logging.getLogger(__name__)

# Together these bring a new handshake within three seconds of a drafter's return.
_RETRY_SECONDS = 0.25
_HANDSHAKE_SECONDS = 2.0
_KEEPALIVE = keepalive(1, 2)
_RESOLVE_SECONDS = 1.0


def open_draft_call(endpoint: Endpoint, stub: DrafterServiceStub, target: TargetView) -> Call:
    call = Call(endpoint, stub.Draft)
    call.write([drafter_pb2.DraftRequest(target=common_pb2.Target(**vars(target)))])
    return call


class RemoteLink(Link):
    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        expected_model: str | None = None,
        tokenizer: Callable[[], str] | None = None,
        token_file: Path | None = None,
        starts_later: bool = False,
    ) -> None:
        """Create a link. Each handshake reads the `token_file` and the certificates again.

        A drafter that `starts_later` is expected to be unavailable at first, so that is not logged.
        """
        self.token_file, self.starts_later = token_file, starts_later
        self._endpoints = [replace(endpoint, options=_KEEPALIVE) for endpoint in endpoints]
        self.expected_model, self.tokenizer = expected_model, tokenizer
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._resolved: dict[str, list[Endpoint]] = {}  # by name
        self._replicas: dict[str, _Replica] = {}
        for endpoint in self._endpoints:
            if endpoint.tls:
                endpoint.tls.read()  # a bad file stops start-up instead of failing every handshake

    def start(self, target: TargetView, deliver: Callable[[Event], None]) -> None:
        for endpoint in self._endpoints:
            threading.Thread(target=self._watch_dns, args=(endpoint, target, deliver), name="dns", daemon=True).start()

    def _watch_dns(self, endpoint: Endpoint, target: TargetView, deliver: Callable[[Event], None]) -> None:
        """Keep one `_Replica` for each address of a name. While it does not resolve, its last addresses are kept."""
        failing = False
        while not self._closed.is_set():
            try:
                found, failing = replicas(endpoint), False
            except OSError as error:
                if not failing:
                    log.warning("cannot resolve %s, and will keep trying: %s", endpoint.address, error.strerror)
                found, failing = self._resolved.get(endpoint.address, []), True
            with self._lock:
                self._resolved[endpoint.address] = found
                wanted = {each.address: each for resolved in self._resolved.values() for each in resolved}
                for address in self._replicas.keys() - wanted.keys():
                    self._replicas[address].stop()
                self._replicas = {address: each for address, each in self._replicas.items() if each.is_alive()}
                for address in () if self._closed.is_set() else wanted.keys() - self._replicas.keys():
                    self._replicas[address] = _Replica(wanted[address], self, target, deliver)
                    self._replicas[address].start()
            self._closed.wait(_RESOLVE_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for replica in self._replicas.values():
                replica.stop()


class _Replica(threading.Thread):
    def __init__(
        self, endpoint: Endpoint, link: RemoteLink, target: TargetView, deliver: Callable[[Event], None]
    ) -> None:
        super().__init__(name="link", daemon=True)
        self._endpoint, self._link, self._target, self._deliver = endpoint, link, target, deliver
        self._stopped = threading.Event()
        self._call: Call | None = None

    def run(self) -> None:
        endpoint = self._endpoint
        reported = Code.UNAVAILABLE if self._link.starts_later else None
        while not self._stopped.is_set():
            try:
                if file := self._link.token_file:
                    endpoint = replace(endpoint, token=read_text(file).strip())
                with endpoint.channel() as channel:  # a new channel has no reconnection back-off to wait for
                    stub = DrafterServiceStub(channel)
                    info = handshake(endpoint, stub, self._target, _HANDSHAKE_SECONDS, self._link.tokenizer)
                    problems = "; ".join(mismatches(info, self._target, self._link.expected_model))
                    require(not problems, problems, Code.FAILED_PRECONDITION)
                    log.info("drafting with %r at %s", info.model, endpoint.address)
                    reported = None
                    self._run_stream(info, open_draft_call(endpoint, stub, self._target))
            except DraftwireError as error:
                if error.code != reported and not self._stopped.is_set():
                    log.warning("no drafts from %s until it answers a handshake: %s", endpoint.address, error.message)
                reported = error.code
            self._stopped.wait(_RETRY_SECONDS)

    def _run_stream(self, info: DrafterInfo, call: Call) -> None:
        self._call = call
        if self._stopped.is_set():
            call.cancel()
        name = self._endpoint.address
        session = Session(name, info, lambda commands: call.write(write_commands(commands)), call.unsent_bytes)
        self._deliver(Connected(session))
        try:
            for response in call.responses():
                arrived = time.perf_counter()
                self._deliver(Replied(session, list(read_replies(response)), arrived))
        finally:
            self._deliver(Disconnected(session))

    def stop(self) -> None:
        self._stopped.set()
        if self._call:
            self._call.cancel()
