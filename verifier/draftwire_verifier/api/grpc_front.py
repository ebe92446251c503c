"""The verifier's gRPC front."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from draftwire.errors import DraftwireError
from draftwire.request import Request
from draftwire.serving.host import Host, as_status
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.generate import read_request, write_completion, write_info
from draftwire_verifier.api.grpc_verify import VerifyCall
from draftwire_verifier.api.request_log import ID_HEADER, RequestLog, log_request

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier


class Servicer:
    def __init__(self, host: "Host[Verifier]") -> None:
        self._host = host

    @contextlib.asynccontextmanager
    async def _call(self, method: str, context: Any) -> AsyncIterator[tuple["Verifier", RequestLog]]:
        async with as_status(context):
            with log_request() as record:
                record.fields["route"] = method
                await context.send_initial_metadata([(ID_HEADER, record.id)])
                try:
                    yield self._host.service(), record
                except DraftwireError as error:
                    record.fields["status"] = error.code.name
                    raise

    async def GetInfo(self, request: pb.GetInfoRequest, context: Any) -> pb.GetInfoResponse:
        async with as_status(context):
            info = self._host.service().info()
        return write_info(info)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with self._call("Generate", context) as (verifier, record):
            try:
                read = await _read(verifier, request)
            except DraftwireError:
                verifier.metrics.requests["refused"].inc()
                raise
            async with verifier.generations.generate([read], record) as answers:
                async for _, piece in answers:
                    async with answers.writing():
                        await context.write(write_completion(piece))

    async def Verify(self, requests: AsyncIterator[pb.VerifyRequest], context: Any) -> None:
        async with self._call("Verify", context) as (verifier, _):
            await VerifyCall(verifier).run(requests, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with self._call("Tokenize", context) as (verifier, _):
            ids = await verifier.intake.tokenize(await _read(verifier, request.request))
        return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        async with self._call("Detokenize", context) as (verifier, _):
            text = await asyncio.to_thread(verifier.intake.detokenize, request.token_ids, request.skip_special_tokens)
        return pb.DetokenizeResponse(text=text)


async def _read(verifier: "Verifier", request: pb.GenerateRequest) -> Request:
    read = await asyncio.to_thread(read_request, request, verifier.limits.max_messages, verifier.limits.max_tools)
    return verifier.intake.defaults.for_grpc(read)
