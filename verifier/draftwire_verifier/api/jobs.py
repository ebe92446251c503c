"""The jobs that the fronts run in workers. Each takes a request as it arrived, so that parsing it is bounded too."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from draftwire.request import Request
from draftwire.sampling import new_seed
from draftwire.v1 import verifier_pb2 as pb
from draftwire.wire.common import parse_message
from draftwire.wire.generate import read_request
from draftwire_verifier.api.defaults import RequestDefaults
from draftwire_verifier.api.dialects import anthropic, openai
from draftwire_verifier.api.dialects.dialect import Dialect, ResponseInfo
from draftwire_verifier.api.dialects.parsing import Body, ModelNames, checked_model_name
from draftwire_verifier.api.preparing import PreparedRequest, PrepareSettings, RequestPreparer
from draftwire_verifier.api.root_worker import root_server
from draftwire_verifier.limits import Limits
from draftwire_verifier.output.text import TargetTokenizer, TokenizerSpec
from draftwire_verifier.workers.child import WorkerContext
from draftwire_verifier.workers.handle import ForkServer

if TYPE_CHECKING:
    from draftwire.sources.files import ModelFiles
    from draftwire_verifier.api.settings import ChatSettings

P = ParamSpec("P")
T = TypeVar("T")


def _load_tokenizer(worker: WorkerContext, spec: TokenizerSpec, limits: Limits, defaults: RequestDefaults) -> str:
    """Give the worker its `RequestPreparer`, and return the description of the model's format for tool calls."""
    tokenizer = TargetTokenizer(spec, fast_masks=False)
    with worker.limited("the chat template", limits.max_prepare_seconds, limits.max_prepare_bytes):
        preparer = worker.state = RequestPreparer(worker, tokenizer, limits, defaults)
    return preparer.prompts.tool_format


class ModelWorkers:
    """The server of one model's workers. It needs no weights, and sets itself up in the background while they load."""

    def __init__(self, files: "ModelFiles", chat: "ChatSettings", limits: Limits) -> None:
        self.defaults = RequestDefaults(files, chat)
        self.tokenizer = TokenizerSpec.of(files, chat.template)
        self.server = ForkServer(root_server.fork, _load_tokenizer, self.tokenizer, limits, self.defaults)
        self.server.prepare_in_background()


def _keep_limits(worker: WorkerContext, limits: Limits) -> None:
    worker.state = limits


def name_server(limits: Limits) -> ForkServer:
    """Return the server of the workers that run `read_model_name`. They have no tokenizer."""
    return ForkServer(root_server.fork, _keep_limits, limits)


def read_model_name(worker: WorkerContext, body: Body) -> str:
    limits = worker.state
    with worker.limited("the request", limits.max_prepare_seconds, limits.max_prepare_bytes):
        return checked_model_name(body.parse(limits).get("model"))


def _job(function: Callable[Concatenate[RequestPreparer, P], T]) -> Callable[Concatenate[WorkerContext, P], T]:
    """Run a function with the worker's preparer, under the limits of a request."""

    @functools.wraps(function)
    def run(worker: WorkerContext, /, *arguments: P.args, **options: P.kwargs) -> T:
        limits = worker.state.limits
        with worker.limited("the request", limits.max_prepare_seconds, limits.max_prepare_bytes):
            return function(worker.state, *arguments, **options)

    return run


@_job
def prepare_http(
    preparer: RequestPreparer,
    settings: PrepareSettings,
    body: Body,
    names: ModelNames,
    kind: type[Dialect],
    info: ResponseInfo,
) -> tuple[Dialect, list[PreparedRequest]]:
    fields = body.parse(preparer.limits)
    model = names.resolve(fields.get("model"))
    dialect = kind(fields, replace(info, model=model))
    requests = [*map(preparer.defaults.for_http, dialect.requests)]
    seed = new_seed() if requests[0].seed is None else requests[0].seed
    update = {"adapter": model if model in settings.adapters else "", "seed": seed}
    prepared = preparer.prepare([each.model_copy(update=update) for each in requests], dialect.n, settings)
    dialect.requests = [each.request for each in prepared]
    return dialect, prepared


@_job
def tokenize_http(
    preparer: RequestPreparer, settings: PrepareSettings, body: Body, names: ModelNames, is_anthropic: bool
) -> list[int]:
    fields = body.parse(preparer.limits)
    names.resolve(fields.get("model"))
    request = anthropic.read_request(fields) if is_anthropic else openai.read_tokenize(fields)
    return [] if request.text == "" else preparer.tokenize(request, settings)


@_job
def detokenize_http(preparer: RequestPreparer, settings: PrepareSettings, body: Body, names: ModelNames) -> str:
    fields = body.parse(preparer.limits)
    names.resolve(fields.get("model"))
    read = openai.Detokenize.read(fields)
    return preparer.detokenize(read.tokens, read.skip_special_tokens, settings)


def _read_grpc(preparer: RequestPreparer, message: pb.GenerateRequest) -> Request:
    request = read_request(message, preparer.limits.max_messages, preparer.limits.max_tools)
    return preparer.defaults.for_grpc(request)


@_job
def prepare_grpc(preparer: RequestPreparer, settings: PrepareSettings, data: bytes) -> list[PreparedRequest]:
    return preparer.prepare([_read_grpc(preparer, parse_message(pb.GenerateRequest, data))], 1, settings)


@_job
def tokenize_grpc(preparer: RequestPreparer, settings: PrepareSettings, data: bytes) -> list[int]:
    return preparer.tokenize(_read_grpc(preparer, parse_message(pb.TokenizeRequest, data).request), settings)


@_job
def detokenize_grpc(preparer: RequestPreparer, settings: PrepareSettings, data: bytes) -> str:
    request = parse_message(pb.DetokenizeRequest, data)
    return preparer.detokenize(request.token_ids, request.skip_special_tokens, settings)
