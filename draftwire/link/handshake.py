"""The verifier's side of the handshake, in which a drafter with another tokenizer can learn the target's."""

from collections.abc import Callable

from draftwire.channels import Endpoint
from draftwire.draft import DrafterInfo
from draftwire.errors import Code, require
from draftwire.provider import TargetView
from draftwire.v1 import common_pb2, drafter_pb2
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub, TokenizerServiceStub
from draftwire.wire.common import PIECE_BYTES, read_drafter_info

_LEARNING_SECONDS = 60


def handshake(
    endpoint: Endpoint,
    stub: DrafterServiceStub,
    target: TargetView | None,
    timeout: float | None,
    tokenizer: Callable[[], str] | None = None,
) -> DrafterInfo:
    """Describe the target, and return the drafter's info. `tokenizer` gives the tokenizer.json, if it is asked for."""
    view = common_pb2.Target(**vars(target)) if target else None
    request = drafter_pb2.DescribeRequest(target=view, can_send_tokenizer=tokenizer is not None)
    with endpoint.errors():
        response = stub.Describe(request, timeout=timeout, metadata=endpoint.metadata)
        if response.needs_tokenizer and target and tokenizer:
            data, fingerprint = tokenizer().encode(), target.tokenizer_fingerprint
            pieces = (
                drafter_pb2.AddTokenizerRequest(tokenizer_fingerprint=fingerprint, data=data[at : at + PIECE_BYTES])
                for at in range(0, len(data), PIECE_BYTES)
            )
            with endpoint.channel() as channel:
                TokenizerServiceStub(channel).AddTokenizer(
                    pieces, timeout=_LEARNING_SECONDS, metadata=endpoint.metadata
                )
            response = stub.Describe(request, timeout=timeout, metadata=endpoint.metadata)
    require(not response.needs_tokenizer, "the drafter has not learnt the target's tokenizer", Code.FAILED_PRECONDITION)
    return read_drafter_info(response.info)
