"""The drafter's gRPC front."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any

from draftwire.draft import Failure, Reply
from draftwire.errors import Code, DraftwireError, require
from draftwire.provider import TargetView
from draftwire.serving.host import Host, Service, as_status, decoded_messages
from draftwire.serving.mailbox import Mailbox
from draftwire.v1 import drafter_pb2 as pb
from draftwire.v1 import drafter_pb2_grpc
from draftwire.wire.common import Malformed, read_fields, write_drafter_info
from draftwire.wire.draft import read_command, write_replies
from draftwire_drafter.groups import VerifierStream

if TYPE_CHECKING:
    from draftwire_drafter.engine import DraftEngine

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["DrafterService"].full_name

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

    async def Describe(self, request: pb.DescribeRequest, context: Any) -> pb.DescribeResponse:
        async with as_status(context):
            target = read_fields(TargetView, request.target) if request.HasField("target") else None
            engine = self._host.service().engine
            tokenizers = engine.tokenizers if request.can_send_tokenizer else None
            if (
                target and tokenizers and tokenizers.is_unknown(target.tokenizer_fingerprint)
            ):  # an upload has longer than this call
                return pb.DescribeResponse(needs_tokenizer=True)
            info = await asyncio.to_thread(engine.describe, target)
        return pb.DescribeResponse(info=write_drafter_info(info))

    async def AddTokenizer(
        self, requests: AsyncIterator[pb.AddTokenizerRequest], context: Any
    ) -> pb.AddTokenizerResponse:
        async with as_status(context), self._learning:
            if not (tokenizers := self._host.service().engine.tokenizers):
                raise DraftwireError("only a draft model drafts for another tokenizer", Code.FAILED_PRECONDITION)
            fingerprint, data = "", bytearray()
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for request in decoded_messages(requests):
                        fingerprint = fingerprint or request.tokenizer_fingerprint
                        data += request.data
                        require(len(data) <= _MAX_TOKENIZER_BYTES, "a tokenizer has at most 64 MiB")
            except TimeoutError:
                raise DraftwireError("the tokenizer took too long to arrive", Code.DEADLINE_EXCEEDED) from None
            require(fingerprint, "the tokenizer has no fingerprint")
            await asyncio.to_thread(tokenizers.learn, fingerprint, bytes(data))
        return pb.AddTokenizerResponse()

    async def Draft(self, requests: AsyncIterator[pb.DraftRequest], context: Any) -> None:
        async with as_status(context):
            drafter = self._host.service()
            requests = decoded_messages(requests)
            first = await anext(requests, None)
            if first is None:
                return
            require(first.HasField("target"), "the first message must name the target", Code.FAILED_PRECONDITION)
            mailbox: Mailbox[Sequence[Reply]] = Mailbox()
            stream = await asyncio.to_thread(drafter.engine.connect, read_fields(TargetView, first.target), mailbox.put)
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
    servicer: Any = _Servicer(host)

    def register(server: Any) -> None:
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(servicer, server)
        drafter_pb2_grpc.add_TokenizerServiceServicer_to_server(servicer, server)

    await host.run(SERVICE_NAME, register, lambda: DrafterService(load()))
