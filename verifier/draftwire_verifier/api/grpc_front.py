"""The verifier's gRPC front."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from draftwire.channels import MODEL_HEADER
from draftwire.errors import Code, DraftwireError, require
from draftwire.serving.grpc_guard import admit, new_record, note_status, while_admitted
from draftwire.serving.host import Host
from draftwire.serving.methods import Method, RawRequests, first_request
from draftwire.serving.request_log import ID_HEADER, RequestLog
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.common import parse_message
from draftwire.wire.generate import write_completion, write_info
from draftwire_verifier.api import jobs
from draftwire_verifier.api.answers import write_deadline
from draftwire_verifier.api.grpc_verify import VerifyCall
from draftwire_verifier.api.held_bytes import Hold
from draftwire_verifier.api.models import ModelRegistry
from draftwire_verifier.limits import Limits

if TYPE_CHECKING:
    from draftwire_verifier.api.verifier import Verifier

_SLOW_UPLOAD_SECONDS = 0.25


class _Unary(NamedTuple):
    """A call's one request, and the model that it is for."""

    verifier: "Verifier"
    data: bytes
    hold: Hold


class Servicer:
    def __init__(self, host: Host[ModelRegistry]) -> None:
        self._host = host

    def methods(self) -> dict[str, Method]:
        return {
            "GetInfo": self._get_info,
            "Generate": self._generate,
            "Verify": self._verify,
            "Tokenize": self._tokenize,
            "Detokenize": self._detokenize,
        }

    @contextlib.asynccontextmanager
    async def _call(self, method: str, context: Any) -> AsyncIterator[RequestLog]:
        record = new_record(method, context.invocation_metadata())
        try:
            await context.send_initial_metadata([(ID_HEADER, record.id)])
            admit(self._host.settings.security, context.invocation_metadata(), record)
            yield record
        except DraftwireError as error:
            note_status(record, error)
            raise
        finally:
            self._host.finish_request(record)

    @contextlib.asynccontextmanager
    async def _model(self, context: Any, record: RequestLog) -> AsyncIterator["Verifier"]:
        """Load the model that a call names, and keep it loaded until the block ends."""
        registry = self._host.service()
        name = unquote(dict(context.invocation_metadata() or ()).get(MODEL_HEADER, ""))
        is_adapter = name in registry.find(name).loader.names.adapters
        require(not is_adapter, f"{name!r} is an adapter; name it in the request's `adapter` field")
        async with registry.use(name, record) as verifier:
            yield verifier

    @contextlib.asynccontextmanager
    async def _unary(self, requests: RawRequests, context: Any, record: RequestLog) -> AsyncIterator[_Unary]:
        registry = self._host.service()
        async with registry.held.hold() as hold:
            data = await _read(requests, hold, registry.limits)
            async with self._model(context, record) as verifier:
                yield _Unary(verifier, data, hold)

    async def _get_info(self, requests: RawRequests, context: Any) -> None:
        record = new_record("GetInfo", context.invocation_metadata())
        models = [model.loader.names.listed[0] for model in self._host.service().models]
        async with self._unary(requests, context, record) as (verifier, data, _):
            parse_message(pb.GetInfoRequest, data)
            info = replace(verifier.info(), models=models)
        await context.write(write_info(info))

    async def _generate(self, requests: RawRequests, context: Any) -> None:
        async with self._call("Generate", context) as record, self._unary(requests, context, record) as unary:
            verifier, data, hold = unary
            prepared = await verifier.intake.in_worker(len(data), record.caller, jobs.prepare_grpc, data)
            async with verifier.generations.generate(prepared, record, hold) as answers:
                fingerprint = verifier.generations.fingerprint(prepared[0])
                async for _, piece in answers:
                    piece.fingerprint = fingerprint if piece.seed is not None else ""
                    async with write_deadline(verifier.limits):
                        await context.write(write_completion(piece))

    async def _verify(self, requests: RawRequests, context: Any) -> None:
        async with self._call("Verify", context) as record, self._model(context, record) as verifier:
            admitted = while_admitted(requests, self._host.settings.security, context.invocation_metadata())
            await VerifyCall(verifier, record).run(admitted, context)

    async def _tokenize(self, requests: RawRequests, context: Any) -> None:
        async with self._call("Tokenize", context) as record, self._unary(requests, context, record) as unary:
            verifier, data, hold = unary
            ids = await verifier.intake.in_worker(len(data), record.caller, jobs.tokenize_grpc, data)
            await _write(context, pb.TokenizeResponse(token_ids=ids), hold, verifier.limits)

    async def _detokenize(self, requests: RawRequests, context: Any) -> None:
        async with self._call("Detokenize", context) as record, self._unary(requests, context, record) as unary:
            verifier, data, hold = unary
            text = await verifier.intake.in_worker(len(data), record.caller, jobs.detokenize_grpc, data)
            await _write(context, pb.DetokenizeResponse(text=text), hold, verifier.limits)


async def _read(requests: RawRequests, hold: Hold, limits: Limits) -> bytes:
    """Read a call's one request. gRPC does not say how much has come, so a slow one counts as the largest."""
    bytes_before = hold.nbytes
    timer = asyncio.get_running_loop().call_later(_SLOW_UPLOAD_SECONDS, hold.grow, limits.max_grpc_message_bytes)
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            data = await first_request(requests)
    except TimeoutError:
        message = f"the request did not arrive in {limits.max_upload_seconds} s"
        raise DraftwireError(message, Code.DEADLINE_EXCEEDED) from None
    finally:
        timer.cancel()
    hold.grow(bytes_before + len(data) - hold.nbytes)
    return data


async def _write(context: Any, reply: pb.TokenizeResponse | pb.DetokenizeResponse, hold: Hold, limits: Limits) -> None:
    hold.grow(2 * reply.ByteSize())  # the message and its bytes
    async with write_deadline(limits):
        await context.write(reply)
