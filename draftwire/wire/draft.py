"""Converts the messages of the Draft stream."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from draftwire.draft import Advance, Close, Command, Failure, Open, Path, Ready, Reply, Taps
from draftwire.errors import DraftwireError, require
from draftwire.v1 import drafter_pb2 as pb
from draftwire.wire import common
from draftwire.wire.common import PIECE_BYTES, Malformed, TensorReader, read_error, read_fields, read_sampling

_PIECE_TOKENS = PIECE_BYTES // 5  # an id takes at most five bytes

Item = TypeVar("Item", pb.DraftCommand, pb.DraftReply)


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += item.ByteSize()
        if size >= PIECE_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(commands: Iterable[Command]) -> Iterator[Command]:
    """Split long runs of tokens or states into several commands. The request for a draft stays with the last."""
    for command in commands:
        if isinstance(command, Open) and len(command.token_ids) > _PIECE_TOKENS:
            yield replace(command, token_ids=command.token_ids[:_PIECE_TOKENS])
            command = Advance(command.row, _PIECE_TOKENS, command.token_ids[_PIECE_TOKENS:])
        while isinstance(command, Advance) and len(command.token_ids) > _PIECE_TOKENS:
            yield Advance(command.row, command.position, command.token_ids[:_PIECE_TOKENS])
            rest = command.token_ids[_PIECE_TOKENS:]
            command = replace(command, position=command.position + _PIECE_TOKENS, token_ids=rest)
        while isinstance(command, Taps) and command.states.nbytes > PIECE_BYTES and len(command.states) > 1:
            count = max(1, PIECE_BYTES // command.states[0].nbytes)
            yield replace(command, states=command.states[:count])
            command = Taps(command.row, command.position + count, command.states[count:])
        yield command


def _write_command(command: Command) -> pb.DraftCommand:
    body = vars(command).copy()
    row = body.pop("row")
    match command:
        case Open():
            body["sampling"] = common.write_sampling(command.sampling)
            return pb.DraftCommand(row=row, open=pb.OpenDraftRow(**body))
        case Advance():
            return pb.DraftCommand(row=row, advance=pb.AdvanceDraftRow(**body))
        case Taps():
            body["states"] = common.write_small_tensor(np.asarray(command.states))
            return pb.DraftCommand(row=row, taps=pb.TapStates(**body))
        case Close():
            return pb.DraftCommand(row=row, close=pb.CloseDraftRow())


def write_commands(commands: Iterable[Command]) -> list[pb.DraftRequest]:
    return [pb.DraftRequest(commands=batch) for batch in _batches(map(_write_command, _pieces(commands)))]


def read_command(message: pb.DraftCommand) -> Command | Malformed:
    try:
        match message.WhichOneof("command"):
            case "open":
                return read_fields(Open, message.open, row=message.row, sampling=read_sampling(message.open.sampling))
            case "advance":
                return read_fields(Advance, message.advance, row=message.row)
            case "close":
                return Close(message.row)
            case "taps":
                require(len(message.taps.states.shape) == 3, "tap states must be [positions, layers, hidden size]")
                if (states := TensorReader().add(message.taps.states)) is None:
                    raise DraftwireError("tap states must come in one piece")
                return Taps(message.row, message.taps.position, states)
        raise DraftwireError("the command is empty, or of a kind that this drafter does not know")
    except DraftwireError as error:
        return Malformed(message.row, error)


def _write_reply(reply: Reply) -> pb.DraftReply:
    match reply:
        case Ready():
            return pb.DraftReply(row=reply.row, ready=pb.DraftRowReady(cached_tokens=reply.cached_tokens))
        case Failure():
            return pb.DraftReply(row=reply.row, error=common.write_error(reply.error))
        case Path():
            path = pb.DraftPath(
                position=reply.position,
                token_ids=reply.token_ids,
                confidences=reply.confidences,
                ahead=reply.ahead,
                timings=pb.DraftTimings(queue_seconds=reply.queue_seconds, compute_seconds=reply.compute_seconds),
            )
            return pb.DraftReply(row=reply.row, draft=path)


def write_replies(replies: Iterable[Reply]) -> list[pb.DraftResponse]:
    return [pb.DraftResponse(replies=batch) for batch in _batches(map(_write_reply, replies))]


def read_replies(response: pb.DraftResponse) -> Iterator[Reply]:
    """Yield a response's replies, skipping kinds that a later protocol may add."""
    for message in response.replies:
        match message.WhichOneof("reply"):
            case "ready":
                yield Ready(message.row, message.ready.cached_tokens)
            case "error":
                yield Failure(message.row, read_error(message.error))
            case "draft":
                timings = message.draft.timings
                seconds = {"queue_seconds": timings.queue_seconds, "compute_seconds": timings.compute_seconds}
                yield read_fields(Path, message.draft, row=message.row, **seconds)
