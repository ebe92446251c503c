"""The verifier's gRPC front."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from draftwire.serving.host import Host, as_status
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.generate import read_request, write_completion, write_info
from draftwire_verifier.api.grpc_verify import VerifyCall

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier


class Servicer:
    def __init__(self, host: "Host[Verifier]") -> None:
        self._host = host

    async def GetInfo(self, request: pb.GetInfoRequest, context: Any) -> pb.GetInfoResponse:
        async with as_status(context):
            info = self._host.service().info()
        return write_info(info)

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> None:
        async with (
            as_status(context),
            self._host.service().generations.generate([read_request(request, 4096, 512)]) as answers,
        ):
            async for _, piece in answers:
                await context.write(write_completion(piece))

    async def Verify(self, requests: AsyncIterator[pb.VerifyRequest], context: Any) -> None:
        async with as_status(context):
            await VerifyCall(self._host.service()).run(requests, context)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Any) -> pb.TokenizeResponse:
        async with as_status(context):
            ids = await asyncio.to_thread(self._host.service().intake._prompt, read_request(request.request, 4096, 512))
        return pb.TokenizeResponse(token_ids=ids)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Any) -> pb.DetokenizeResponse:
        async with as_status(context):
            text = await asyncio.to_thread(self._host.service().intake.tokenizer.decode, list(request.token_ids))
        return pb.DetokenizeResponse(text=text)
