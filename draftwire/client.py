"""Python clients for both services. Every failure of a call is a `DraftwireError`."""

import json
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from draftwire import draft, verify
from draftwire.channels import TLS, Endpoint
from draftwire.errors import DraftwireError
from draftwire.generation import Completion, Info, Request
from draftwire.link.remote import describe, open_draft_call
from draftwire.provider import TargetView
from draftwire.streams import AsyncStream, Call, Stream
from draftwire.v1 import verifier_pb2, verifier_pb2_grpc
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire.wire import draft as draft_wire
from draftwire.wire import verify as verify_wire
from draftwire.wire.generate import read_completion, read_info, write_request

Prompt = str | Sequence[Mapping[str, str]] | Sequence[int]
"""What a user says, a list of chat messages, or token ids."""


class Options(TypedDict, total=False):
    """docs/requests.md describes each."""

    raw: bool
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    max_draft_tokens: int | None
    cache_salt: str
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    min_tokens: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    logprobs: int | None
    adapter: str
    resume_token_ids: Sequence[int]
    json_object: bool
    json_schema: str | Mapping[str, Any] | None
    regex: str | None
    choice: Sequence[str] | None


def _request(prompt: Prompt, options: Options) -> verifier_pb2.GenerateRequest:
    fields: dict[str, Any] = dict(options)
    raw = fields.pop("raw", False)
    if isinstance(prompt, str):
        fields["text" if raw else "prompt"] = prompt
    else:
        fields["messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids"] = prompt
    for name in ("stop", "choice"):
        if isinstance(fields.get(name), str):
            fields[name] = [fields[name]]
    if isinstance(fields.get("json_schema"), Mapping):
        fields["json_schema"] = json.dumps(fields["json_schema"])
    request = Request(**fields)
    try:
        return write_request(request)
    except (TypeError, ValueError) as error:
        raise DraftwireError(f"the request cannot be sent: {error}") from None


class _Connected:
    def __init__(self, address: str, token: str | None, tls: TLS | None) -> None:
        self._endpoint = Endpoint(address, token, tls)
        self._channel = self._endpoint.channel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client(_Connected):
    """A verifier's client. Threads may share one."""

    def __init__(self, address: str = "127.0.0.1:50051", *, token: str | None = None, tls: TLS | None = None) -> None:
        super().__init__(address, token, tls)
        self._stub = verifier_pb2_grpc.VerifierServiceStub(self._channel)

    def info(self, timeout: float | None = 10) -> Info:
        with self._endpoint.errors():
            request = verifier_pb2.GetInfoRequest()
            return read_info(self._stub.GetInfo(request, timeout=timeout, metadata=self._endpoint.metadata))

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """The answer, round by round. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, options), timeout=timeout, metadata=self._endpoint.metadata)
        try:
            with self._endpoint.errors():
                yield from map(read_completion, call)
        finally:
            call.cancel()

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        return Completion.join(list(self.stream(prompt, timeout=timeout, **options)))

    def verify(self) -> Stream[verify.Command, verify.Reply]:
        """A Verify stream, for the commands of `draftwire.verify`."""
        return Stream(Call(self._endpoint, self._stub.Verify), verify_wire.write_commands, verify_wire.ReplyReader())


class AsyncClient:
    """`Client` for asyncio. Create it inside the loop that will use it."""

    def __init__(self, address: str = "127.0.0.1:50051", *, token: str | None = None, tls: TLS | None = None) -> None:
        self._endpoint = Endpoint(address, token, tls)
        self._channel = self._endpoint.async_channel()
        self._stub: Any = verifier_pb2_grpc.VerifierServiceStub(self._channel)

    async def info(self, timeout: float | None = 10) -> Info:
        with self._endpoint.errors():
            request = verifier_pb2.GetInfoRequest()
            return read_info(await self._stub.GetInfo(request, timeout=timeout, metadata=self._endpoint.metadata))

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        call = self._stub.Generate(_request(prompt, options), timeout=timeout, metadata=self._endpoint.metadata)
        try:
            with self._endpoint.errors():
                async for message in call:
                    yield read_completion(message)
        finally:
            call.cancel()

    async def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        return Completion.join([piece async for piece in self.stream(prompt, timeout=timeout, **options)])

    def verify(self) -> AsyncStream[verify.Command, verify.Reply]:
        return AsyncStream(self._endpoint, self._stub.Verify, verify_wire.write_commands, verify_wire.ReplyReader())

    async def close(self) -> None:
        await self._channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class DrafterClient(_Connected):
    """A drafter's client, for those who run the target themselves."""

    def __init__(self, address: str = "127.0.0.1:50052", *, token: str | None = None, tls: TLS | None = None) -> None:
        super().__init__(address, token, tls)
        self._stub = DrafterServiceStub(self._channel)

    def describe(self, target: TargetView | None = None, timeout: float | None = 10) -> draft.DrafterInfo:
        """With a target, such as `Client.info().target`, it raises unless the drafter can draft for it."""
        return describe(self._endpoint, self._stub, target, timeout)

    def draft(self, target: TargetView) -> Stream[draft.Command, draft.Reply]:
        """A Draft stream, for the commands of `draftwire.draft`."""
        call = open_draft_call(self._endpoint, self._stub, target)
        return Stream(call, draft_wire.write_commands, draft_wire.read_replies)
