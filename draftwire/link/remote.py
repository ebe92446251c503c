"""The link to drafter services. It keeps trying each address for as long as it lives."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from draftwire.admission import mismatches
from draftwire.channels import Endpoint, keepalive
from draftwire.draft import DrafterInfo
from draftwire.errors import Code, DraftwireError, require
from draftwire.link import Connected, Disconnected, Event, Link, Replied, Session
from draftwire.provider import TargetView
from draftwire.streams import Call
from draftwire.v1 import common_pb2, drafter_pb2
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire.wire.common import read_drafter_info
from draftwire.wire.draft import read_replies, write_commands

log = logging.getLogger(__name__)

# Together these bring a new handshake within three seconds of a drafter's return.
_RETRY_SECONDS = 0.25
_HANDSHAKE_SECONDS = 2.0
_KEEPALIVE = keepalive(1, 2)


def describe(
    endpoint: Endpoint, stub: DrafterServiceStub, target: TargetView | None, timeout: float | None
) -> DrafterInfo:
    request = drafter_pb2.DescribeRequest(target=common_pb2.Target(**vars(target)) if target else None)
    with endpoint.errors():
        return read_drafter_info(stub.Describe(request, timeout=timeout, metadata=endpoint.metadata).info)


def open_draft_call(endpoint: Endpoint, stub: DrafterServiceStub, target: TargetView) -> Call:
    call = Call(endpoint, stub.Draft)
    call.write([drafter_pb2.DraftRequest(target=common_pb2.Target(**vars(target)))])
    return call


class RemoteLink(Link):
    def __init__(self, endpoints: Sequence[Endpoint], expected_model: str | None = None) -> None:
        self._endpoints = [replace(endpoint, options=_KEEPALIVE) for endpoint in endpoints]
        self._expected_model = expected_model
        self._closed = threading.Event()
        self._calls: dict[str, Call] = {}
        for endpoint in self._endpoints:
            if endpoint.tls:
                endpoint.tls.read()  # a bad file stops start-up instead of failing every handshake

    def start(self, target: TargetView, deliver: Callable[[Event], None]) -> None:
        for endpoint in self._endpoints:
            threading.Thread(target=self._keep, args=(endpoint, target, deliver), name="link", daemon=True).start()

    def _keep(self, endpoint: Endpoint, target: TargetView, deliver: Callable[[Event], None]) -> None:
        reported = None
        while not self._closed.is_set():
            try:
                # A new channel for each attempt has no back-off to sit out, and reads DNS again.
                with endpoint.channel() as channel:
                    stub = DrafterServiceStub(channel)
                    info = describe(endpoint, stub, target, _HANDSHAKE_SECONDS)
                    problems = "; ".join(mismatches(info, target, self._expected_model))
                    require(not problems, problems, Code.FAILED_PRECONDITION)
                    log.info("drafting with %r at %s", info.model, endpoint.address)
                    reported = None
                    self._carry(endpoint.address, info, open_draft_call(endpoint, stub, target), deliver)
            except DraftwireError as error:
                if error.code != reported and not self._closed.is_set():
                    log.warning("no drafts from %s until it answers a handshake: %s", endpoint.address, error.message)
                reported = error.code
            self._closed.wait(_RETRY_SECONDS)

    def _carry(self, address: str, info: DrafterInfo, call: Call, deliver: Callable[[Event], None]) -> None:
        self._calls[address] = call
        if self._closed.is_set():
            call.cancel()
        session = Session(address, info, lambda commands: call.write(write_commands(commands)))
        deliver(Connected(session))
        try:
            for response in call.responses():
                arrived = time.perf_counter()
                deliver(Replied(session, list(read_replies(response)), arrived))
        finally:
            deliver(Disconnected(session))

    def close(self) -> None:
        self._closed.set()
        for call in list(self._calls.values()):
            call.cancel()
