"""Converts the messages of the Verify stream."""

from collections.abc import Iterable, Iterator

from draftwire.errors import DraftwireError
from draftwire.v1 import verifier_pb2 as pb
from draftwire.verify import Close, Command, Commit, Open, Readback, Reply, Step
from draftwire.wire import common
from draftwire.wire.common import Malformed, TensorReader, read_error, read_fields, read_sampling


def _write_command(command: Command) -> pb.VerifyCommand:
    body = vars(command).copy()
    message = pb.VerifyCommand(row=body.pop("row"), tag=body.pop("tag"))
    match command:
        case Open():
            body["sampling"] = common.write_sampling(command.sampling)
            message.open.CopyFrom(pb.OpenRow(**body))
        case Step():
            body["readback"] = command.readback.value
            message.step.CopyFrom(pb.StepRow(**body))
        case Commit():
            message.commit.CopyFrom(pb.CommitRow(**body))
        case Close():
            message.close.SetInParent()
    return message


def write_commands(commands: Iterable[Command]) -> list[pb.VerifyRequest]:
    return [pb.VerifyRequest(commands=map(_write_command, commands))]


def read_command(message: pb.VerifyCommand) -> Command | Malformed:
    row, tag = message.row, message.tag
    match message.WhichOneof("command"):
        case "open":
            return read_fields(Open, message.open, row=row, tag=tag, sampling=read_sampling(message.open.sampling))
        case "step" if message.step.readback in [mode.value for mode in Readback]:
            return read_fields(Step, message.step, row=row, tag=tag, readback=Readback(message.step.readback))
        case "step":
            return Malformed(row, DraftwireError("the step names no known readback"), tag)
        case "commit":
            return Commit(row, message.commit.count, tag=tag)
        case "close":
            return Close(row, tag=tag)
    return Malformed(row, DraftwireError("the command is empty, or of a kind that this verifier does not know"), tag)


def write_reply(reply: Reply) -> Iterator[pb.VerifyResponse]:
    row, tag, position = reply.row, reply.tag, reply.position
    if reply.logits is not None:
        for piece in common.write_tensor(reply.logits):
            yield pb.VerifyResponse(row=row, tag=tag, position=position, logits=piece)
    elif reply.error:
        yield pb.VerifyResponse(row=row, tag=tag, position=position, error=common.write_error(reply.error))
    else:
        ids = pb.TokenIds(ids=reply.token_ids) if reply.token_ids else None
        yield pb.VerifyResponse(row=row, tag=tag, position=position, token_ids=ids)


class ReplyReader:
    """Turns a stream's responses into replies, joining the pieces of logits."""

    def __init__(self) -> None:
        self._tensor = TensorReader()

    def __call__(self, message: pb.VerifyResponse) -> Iterator[Reply]:
        logits = None
        if message.HasField("logits") and (logits := self._tensor.add(message.logits)) is None:
            return
        error = read_error(message.error) if message.HasField("error") else None
        yield Reply(message.row, message.tag, message.position, list(message.token_ids.ids), logits, error)
