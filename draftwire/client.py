"""Python clients for both services. Every failure of a call is a `DraftwireError`."""

from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from draftwire import draft, verify
from draftwire.channels import TLS, Endpoint
from draftwire.errors import DraftwireError
from draftwire.generation import Completion, Info
from draftwire.link.handshake import handshake
from draftwire.link.remote import open_draft_call
from draftwire.provider import TargetView
from draftwire.request import Request, Tool
from draftwire.streams import AsyncStream, Call, Stream
from draftwire.v1 import verifier_pb2, verifier_pb2_grpc
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire.wire import draft as draft_wire
from draftwire.wire import verify as verify_wire
from draftwire.wire.failover import FailoverAttempts, VerifierList
from draftwire.wire.generate import read_completion, read_info, write_request

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
"""What a user says, a list of chat messages, or token ids."""

_GET_INFO = verifier_pb2.GetInfoRequest()


class Options(TypedDict, total=False):
    """The options of a request, for type checkers. `Request` has the defaults, and docs/requests.md the meanings."""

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
    strict: bool
    tools: Sequence[Tool | Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    allowed_tools: Sequence[str]
    parallel_tool_calls: bool
    reasoning_effort: str
    thinking_token_budget: int | None
    parse_special_tokens: bool
    chat_template_kwargs: Mapping[str, Any]
    continue_final_message: bool
    add_special_tokens: bool | None
    skip_special_tokens: bool
    return_progress: bool
    prediction: str
    suffix: str
    echo: bool
    prompt_logprobs: int | None
    resume_prompt_logprobs: int


def _request(prompt: Prompt, given: Options) -> verifier_pb2.GenerateRequest:
    options: dict[str, Any] = dict(given)
    raw = options.pop("raw", False) or options.get("suffix")
    if isinstance(prompt, str):
        options["text" if raw else "prompt"] = prompt
    else:
        options["messages" if len(prompt) and isinstance(prompt[0], Mapping) else "token_ids"] = prompt
    if unknown := options.keys() - Request.model_fields.keys():
        raise TypeError(f"there is no option {min(unknown)!r}")
    try:
        return write_request(Request.read(options))
    except (TypeError, ValueError) as error:
        raise DraftwireError(f"the request cannot be sent: {error}") from None


def _detokenize(token_ids: Sequence[int], skip_special_tokens: bool) -> verifier_pb2.DetokenizeRequest:
    checked = Request.read({"token_ids": token_ids}).token_ids
    return verifier_pb2.DetokenizeRequest(token_ids=checked, skip_special_tokens=skip_special_tokens)


class _ChannelOwner:
    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self._channels = [endpoint.channel() for endpoint in endpoints]

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Client(_ChannelOwner):
    """A verifier's client. Threads may share one.

    Given several addresses of the same model, it moves on when one is unavailable, in the middle of an answer too.
    `model` names one of a server's several models; the default is its first.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: TLS | None = None,
        model: str | None = None,
    ) -> None:
        self._verifiers = VerifierList(address, token, tls, model)
        super().__init__(self._verifiers.endpoints)
        self._stubs = [verifier_pb2_grpc.VerifierServiceStub(channel) for channel in self._channels]

    def _call_with_failover(self, method: str, request: object, timeout: float | None) -> Any:
        attempts = FailoverAttempts(self._verifiers, timeout)
        while True:
            with attempts.guard():
                return getattr(self._stubs[attempts.index], method)(request, **attempts.options)

    def info(self, timeout: float | None = 10) -> Info:
        return read_info(self._call_with_failover("GetInfo", _GET_INFO, timeout))

    def tokenize(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> list[int]:
        """Return the ids that `generate` would make of the same prompt and options."""
        request = verifier_pb2.TokenizeRequest(request=_request(prompt, options))
        return list((self._call_with_failover("Tokenize", request, timeout)).token_ids)

    def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        return str((self._call_with_failover("Detokenize", _detokenize(token_ids, skip_special_tokens), timeout)).text)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Generator[Completion, None, None]:
        """Yield the answer round by round. Closing the generator cancels the request."""
        request, attempts = _request(prompt, options), FailoverAttempts(self._verifiers, timeout)
        while not attempts.finished:
            call = self._stubs[attempts.index].Generate(request, **attempts.options)
            with attempts.guard(call):
                for message in call:
                    yield attempts.received(read_completion(message), request)

    def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        return Completion.join(list(self.stream(prompt, timeout=timeout, **options)))

    def verify(self) -> Stream[verify.Command, verify.Reply]:
        """Open a Verify stream, for the commands of `draftwire.verify`. It stays on the verifier that is in use now."""
        at = self._verifiers.current
        call = Call(self._verifiers.endpoints[at], self._stubs[at].Verify)
        return Stream(call, verify_wire.write_commands, verify_wire.ReplyReader())


class AsyncClient:
    """`Client` for asyncio. Create it inside the loop that will use it."""

    def __init__(
        self,
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        token: str | None = None,
        tls: TLS | None = None,
        model: str | None = None,
    ) -> None:
        self._verifiers = VerifierList(address, token, tls, model)
        self._channels = [endpoint.async_channel() for endpoint in self._verifiers.endpoints]
        self._stubs: list[Any] = [verifier_pb2_grpc.VerifierServiceStub(channel) for channel in self._channels]

    async def _call_with_failover(self, method: str, request: object, timeout: float | None) -> Any:
        attempts = FailoverAttempts(self._verifiers, timeout)
        while True:
            with attempts.guard():
                return await getattr(self._stubs[attempts.index], method)(request, **attempts.options)

    async def info(self, timeout: float | None = 10) -> Info:
        return read_info(await self._call_with_failover("GetInfo", _GET_INFO, timeout))

    async def tokenize(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> list[int]:
        request = verifier_pb2.TokenizeRequest(request=_request(prompt, options))
        return list((await self._call_with_failover("Tokenize", request, timeout)).token_ids)

    async def detokenize(
        self, token_ids: Sequence[int], *, skip_special_tokens: bool = False, timeout: float | None = None
    ) -> str:
        return str(
            (await self._call_with_failover("Detokenize", _detokenize(token_ids, skip_special_tokens), timeout)).text
        )

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncGenerator[Completion, None]:
        request, attempts = _request(prompt, options), FailoverAttempts(self._verifiers, timeout)
        while not attempts.finished:
            call = self._stubs[attempts.index].Generate(request, **attempts.options)
            with attempts.guard(call):
                async for message in call:
                    yield attempts.received(read_completion(message), request)

    async def generate(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Completion:
        return Completion.join([piece async for piece in self.stream(prompt, timeout=timeout, **options)])

    def verify(self) -> AsyncStream[verify.Command, verify.Reply]:
        at = self._verifiers.current
        endpoint, method = self._verifiers.endpoints[at], self._stubs[at].Verify
        return AsyncStream(endpoint, method, verify_wire.write_commands, verify_wire.ReplyReader())

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


class DrafterClient(_ChannelOwner):
    """A drafter's client, for programs that run the target themselves."""

    def __init__(self, address: str = "127.0.0.1:50052", *, token: str | None = None, tls: TLS | None = None) -> None:
        self._endpoint = Endpoint(address, token, tls)
        super().__init__([self._endpoint])
        self._stub = DrafterServiceStub(self._channels[0])

    def describe(self, target: TargetView | None = None, timeout: float | None = 10) -> draft.DrafterInfo:
        """Return the drafter's info. Given a target, such as `Client.info().target`, raise if it does not fit."""
        return handshake(self._endpoint, self._stub, target, timeout)

    def draft(self, target: TargetView) -> Stream[draft.Command, draft.Reply]:
        """Open a Draft stream, for the commands of `draftwire.draft`."""
        call = open_draft_call(self._endpoint, self._stub, target)
        return Stream(call, draft_wire.write_commands, draft_wire.read_replies)
