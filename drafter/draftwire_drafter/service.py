"""The drafter's gRPC front."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any

from draftwire.draft import Failure, Reply
from draftwire.errors import Code, DraftwireError, require
from draftwire.provider import TargetView
from draftwire.serving.grpc_guard import admit, while_admitted
from draftwire.serving.host import Host, Service
from draftwire.serving.mailbox import Mailbox
from draftwire.serving.methods import RawRequests, add_methods, first_request
from draftwire.serving.request_log import RequestLog
from draftwire.v1 import drafter_pb2 as pb
from draftwire.wire.common import Malformed, parse_message, read_fields, write_drafter_info
from draftwire.wire.draft import read_command, write_replies
from draftwire_drafter.groups import VerifierStream

if TYPE_CHECKING:
    from draftwire_drafter.engine import DraftEngine

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["DrafterService"].full_name
_TOKENIZER_SERVICE_NAME = pb.DESCRIPTOR.services_by_name["TokenizerService"].full_name

_MAX_BACKLOG = 64  # messages in either direction; past it the stream is not read, and flow control does the rest
_MAX_TOKENIZER_BYTES = 64 << 20  # twice Gemma's
_UPLOAD_SECONDS = 30


class DrafterService(Service):
    def __init__(self, engine: "DraftEngine") -> None:
        self.engine, self.metrics = engine, engine.metrics
        self.streams: set[Mailbox[Sequence[Reply]]] = set()
        self.metrics.watch("drafter_streams", "Connected verifiers.", lambda: len(self.streams))
        engine.queue.start()

    def problem(self, stall_seconds: float) -> str | None:
        return self.engine.queue.problem(stall_seconds)

    def busy(self) -> bool:
        return False  # rows are a cache: their verifiers rebuild them elsewhere or go on without

    def abort(self, error: DraftwireError) -> None:
        for mailbox in self.streams:
            mailbox.put(error)

    def close(self) -> None:
        self.engine.close()


class _Servicer:
    def __init__(self, host: Host[DrafterService]) -> None:
        self._host = host
        self._learning = asyncio.Lock()  # one tokenizer at a time bounds the memory

    async def Describe(self, requests: RawRequests, context: Any) -> None:
        request = parse_message(pb.DescribeRequest, await first_request(requests))
        target = read_fields(TargetView, request.target) if request.HasField("target") else None
        engine = self._host.service().engine
        tokenizers = engine.tokenizers if request.can_send_tokenizer else None
        if target and tokenizers and tokenizers.is_unknown(target.tokenizer_fingerprint):
            await context.write(pb.DescribeResponse(needs_tokenizer=True))  # an upload has longer than this call
        else:
            info = await asyncio.to_thread(engine.describe, target)
            await context.write(pb.DescribeResponse(info=write_drafter_info(info)))

    async def AddTokenizer(self, requests: RawRequests, context: Any) -> None:
        async with self._learning:
            if not (tokenizers := self._host.service().engine.tokenizers):
                raise DraftwireError("only a draft model drafts for another tokenizer", Code.FAILED_PRECONDITION)
            fingerprint, data = "", bytearray()
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for message in requests:
                        request = parse_message(pb.AddTokenizerRequest, message)
                        fingerprint = fingerprint or request.tokenizer_fingerprint
                        data += request.data
                        require(len(data) <= _MAX_TOKENIZER_BYTES, "a tokenizer has at most 64 MiB")
            except TimeoutError:
                raise DraftwireError("the tokenizer took too long to arrive", Code.DEADLINE_EXCEEDED) from None
            require(fingerprint, "the tokenizer has no fingerprint")
            await asyncio.to_thread(tokenizers.learn, fingerprint, bytes(data))
        await context.write(pb.AddTokenizerResponse())

    async def Draft(self, messages: RawRequests, context: Any) -> None:
        record = RequestLog("Draft")
        security, metadata = self._host.settings.security, context.invocation_metadata()
        admit(security, metadata, record)
        drafter = self._host.service()
        admitted = while_admitted(messages, security, metadata)
        requests = (parse_message(pb.DraftRequest, message) async for message in admitted)
        first = await anext(requests, None)
        if first is None:
            return
        require(first.HasField("target"), "the first message must name the target", Code.FAILED_PRECONDITION)
        mailbox: Mailbox[Sequence[Reply]] = Mailbox()
        target = read_fields(TargetView, first.target)
        stream = await asyncio.to_thread(drafter.engine.connect, target, mailbox.put, record.caller)
        drafter.streams.add(mailbox)
        reader = asyncio.create_task(_read(drafter.engine, stream, first, requests, mailbox))
        try:
            while replies := await mailbox.get():
                for response in write_replies(replies):
                    await context.write(response)
        finally:
            reader.cancel()
            drafter.streams.discard(mailbox)
            drafter.engine.disconnect(stream)


async def _read(
    engine: "DraftEngine",
    stream: VerifierStream,
    request: pb.DraftRequest | None,
    requests: AsyncIterator[pb.DraftRequest],
    mailbox: Mailbox[Sequence[Reply]],
) -> None:
    try:
        while request is not None:
            commands = map(read_command, request.commands)
            engine.submit(stream, [Failure(c.row, c.error) if isinstance(c, Malformed) else c for c in commands])
            while stream.submitted - stream.applied + stream.deferred + len(mailbox) > _MAX_BACKLOG:  # noqa: ASYNC110 (rare, and cheap)
                await asyncio.sleep(0.005)
            request = await anext(requests, None)
    except DraftwireError as error:
        mailbox.put(error)
    else:
        engine.finish(stream)


async def serve(host: Host[DrafterService], load: Callable[[], "DraftEngine"]) -> None:
    servicer = _Servicer(host)

    def register(server: Any) -> None:
        add_methods(server, SERVICE_NAME, {"Describe": servicer.Describe, "Draft": servicer.Draft})
        add_methods(server, _TOKENIZER_SERVICE_NAME, {"AddTokenizer": servicer.AddTokenizer})

    await host.run(SERVICE_NAME, register, lambda: DrafterService(load()))
