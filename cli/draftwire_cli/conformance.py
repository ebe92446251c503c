"""Checks a drafter against the rules of protos/README.md, each rule on a stream of its own."""

import contextlib
import math
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from draftwire.channels import Endpoint
from draftwire.draft import Advance, Close, Command, Failure, Open, Path, Ready, Reply, Taps
from draftwire.errors import Code, DraftwireError, require
from draftwire.link.handshake import handshake
from draftwire.link.remote import open_draft_call
from draftwire.provider import Sampling, TargetView
from draftwire.streams import Call, Stream
from draftwire.v1 import common_pb2, drafter_pb2
from draftwire.v1.drafter_pb2_grpc import DrafterServiceStub
from draftwire.wire.draft import read_replies, write_commands

_VOCAB_SIZE = 2**31  # the true size is not known here, so the checks use only small ids and one beyond this
_PROMPT = [5, 6, 7, 8, 9, 10] * 3 + [5, 6]


class _Probe:
    """One stream, on which every reply is checked against what was sent."""

    def __init__(
        self,
        endpoint: Endpoint,
        stub: DrafterServiceStub,
        target: TargetView,
        timeout: float,
        stack: contextlib.ExitStack,
    ) -> None:
        self.endpoint, self.stub, self.timeout, self._stack = endpoint, stub, timeout, stack
        self.info = handshake(endpoint, stub, target, timeout)
        self.depth = min(4, self.info.max_depth or 4)
        self.target = target
        self.call = open_draft_call(endpoint, stub, self.target)
        self.stream = self.over(self.call)

    def over(self, call: Call) -> Stream[Command, Reply]:
        return self._stack.enter_context(Stream(call, write_commands, read_replies))

    def another(self) -> "_Probe":
        return _Probe(self.endpoint, self.stub, self.target, self.timeout, self._stack)

    def send(self, *commands: Command) -> None:
        """Send well-formed commands, each followed by dummy hidden states if the drafter taps layers."""
        shape, whole = (len(self.info.target_tap_layers), self.target.hidden_size), []
        for command in commands:
            whole.append(command)
            if shape[0] and isinstance(command, Open | Advance) and command.token_ids:
                first = command.position - 1 if isinstance(command, Advance) else 0
                count = len(command.token_ids) - isinstance(command, Open)
                whole.append(Taps(command.row, first, np.ones((count, *shape), np.float32)))
        self.stream.send(*whole)

    def next(self) -> Reply:
        """Return the next reply that answers a command. Paths sent ahead are allowed at any time."""
        for _ in range(1000):
            reply = self.stream.receive(self.timeout)
            if not (isinstance(reply, Path) and reply.ahead):
                return reply
        raise DraftwireError("it sends paths ahead without end")

    def open(self, row: int, salt: str = "") -> Ready:
        self.send(Open(row, _PROMPT, Sampling(), salt))
        reply = self.next()
        if not isinstance(reply, Ready) or reply.row != row:
            raise DraftwireError(f"open of row {row} was answered by {reply}")
        require(reply.cached_tokens <= len(_PROMPT), "it claims more cached tokens than the row has")
        return reply

    def answers(self, *asks: Advance) -> dict[int, Path]:
        unanswered, paths = {ask.row: ask for ask in asks}, {}
        while unanswered:
            reply = self.next()
            if not isinstance(reply, Path) or reply.row not in unanswered:
                raise DraftwireError(f"expected a draft for row {min(unanswered)}, got {reply}")
            ask = unanswered.pop(reply.row)
            position = ask.position + len(ask.token_ids)
            require(reply.position == position, f"the draft starts at {reply.position}, not at {position}")
            require(len(reply.token_ids) <= ask.depth, f"{len(reply.token_ids)} tokens came for a depth of {ask.depth}")
            require(
                all(token < self.target.vocab_size for token in reply.token_ids),
                "a drafted id is outside the vocabulary",
            )
            require(len(reply.confidences) in (0, len(reply.token_ids)), "there is not one confidence for each token")
            require(all(0 <= value <= 1 for value in reply.confidences), "a confidence is outside [0, 1]")
            timings = (reply.queue_seconds, reply.compute_seconds)
            require(all(0 <= value < math.inf for value in timings), "a timing is negative or not finite")
            paths[reply.row] = reply
        return paths

    def ask(self, row: int, position: int = len(_PROMPT), tokens: tuple[int, ...] = ()) -> Path:
        ask = Advance(row, position, tokens, self.depth)
        self.send(ask)
        return self.answers(ask)[row]

    def refused(self, row: int, code: Code) -> None:
        reply = self.next()
        right = isinstance(reply, Failure) and (reply.row, reply.error.code) == (row, code)
        got = f"{reply.error.code.name} for row {reply.row}" if isinstance(reply, Failure) else reply
        require(right, f"expected {code.name} for row {row}, got {got}")


def _raises(code: Code, action: Callable[[], object]) -> None:
    try:
        action()
    except DraftwireError as error:
        require(error.code is code, f"expected {code.name}, got {error.code.name}")
    else:
        raise DraftwireError(f"expected {code.name}, but it was accepted")


def _describes(probe: _Probe) -> None:
    require(probe.info.model, "the model is empty")
    schema, _, digest = probe.info.checkpoint_namespace.partition(":")
    require(not schema or ("-v" in schema and digest), "the namespace is not <schema>-v<N>:<digest>")
    again = handshake(probe.endpoint, probe.stub, probe.target, probe.timeout)
    require(again.checkpoint_namespace == probe.info.checkpoint_namespace, "the namespace changed between two calls")


def _refuses_other_tokenizers(probe: _Probe) -> None:
    if probe.info.tokenizer_fingerprint:
        other = replace(probe.target, tokenizer_fingerprint="0" * 64)
        _raises(Code.FAILED_PRECONDITION, lambda: handshake(probe.endpoint, probe.stub, other, probe.timeout))
        stream = probe.over(open_draft_call(probe.endpoint, probe.stub, other))
        _raises(Code.FAILED_PRECONDITION, lambda: stream.receive(probe.timeout))


def _needs_a_target(probe: _Probe) -> None:
    stream = probe.over(Call(probe.endpoint, probe.stub.Draft))
    stream.send(Open(1, _PROMPT))
    _raises(Code.FAILED_PRECONDITION, lambda: stream.receive(probe.timeout))


def _follows_commits(probe: _Probe) -> None:
    probe.open(1)
    path = probe.ask(1)
    for accepted in (probe.depth, 0, 1):
        path = probe.ask(1, path.position, (*path.token_ids[:accepted], 11))


def _commits_silently(probe: _Probe) -> None:
    probe.open(1)
    probe.send(Advance(1, len(_PROMPT), (11, 12, 13)))
    probe.ask(1, len(_PROMPT) + 3, (14,))


def _serves_groups(probe: _Probe) -> None:
    rows = [0, 7, 2**64 - 1]
    for row in rows:
        probe.open(row)
    asks = [Advance(row, len(_PROMPT), (11,) * index, min(index + 1, probe.depth)) for index, row in enumerate(rows)]
    probe.send(*asks)
    probe.answers(*asks)


def _takes_an_early_request(probe: _Probe) -> None:
    ask = Advance(1, len(_PROMPT), (11,), probe.depth)
    probe.send(Open(1, _PROMPT), ask)
    require(isinstance(probe.next(), Ready), "ready did not come first")
    probe.answers(ask)


def _looks_ahead(probe: _Probe) -> None:
    probe.open(1)
    ask = Advance(1, len(_PROMPT), (), probe.depth, lookahead=True, branches=4)
    probe.stream.send(ask)
    probe.answers(ask)
    probe.stream.send(Close(2))  # its error marks the end of what was sent ahead
    while isinstance(reply := probe.stream.receive(probe.timeout), Path):
        require(reply.ahead, "a second answer came")
        require(reply.position <= len(_PROMPT), "a path starts beyond the committed tokens")
        require(len(reply.token_ids) <= 2 * probe.depth + 1, "a path is longer than two blocks and a token")


def _frees_rows(probe: _Probe) -> None:
    probe.open(1)
    probe.stream.send(Close(1), Advance(1, len(_PROMPT), (), 1))
    probe.refused(1, Code.NOT_FOUND)
    probe.open(1)


def _keeps_streams_apart(probe: _Probe) -> None:
    other = probe.another()
    probe.open(1)
    other.open(1)
    other.stream.close()
    probe.ask(1)


def _keeps_salts_apart(probe: _Probe) -> None:
    for row in (1, 2):
        require(not probe.open(row, secrets.token_hex(8)).cached_tokens, "a row with a new salt had cached tokens")
        probe.stream.send(Close(row))


def _refusal(code: Code, row: int, command: Command | drafter_pb2.DraftCommand) -> Callable[[_Probe], None]:
    """Return a check that opens rows 1 and 2, and that the command is refused for its own row while row 1 goes on."""

    def check(probe: _Probe) -> None:
        probe.open(1)
        probe.open(2)
        if isinstance(command, drafter_pb2.DraftCommand):
            probe.call.write([drafter_pb2.DraftRequest(commands=[command])])
        else:
            probe.stream.send(command)
        probe.refused(row, code)
        probe.ask(1)

    return check


_MALFORMED_TAPS = drafter_pb2.TapStates(
    states=common_pb2.Tensor(dtype=common_pb2.DATA_TYPE_FLOAT32, shape=[1, 1, 1], data=b"12345")
)
_CHECKS: dict[str, Callable[[_Probe], None]] = {
    "Describe names the model and a stable namespace": _describes,
    "another tokenizer is refused": _refuses_other_tokenizers,
    "a stream must start with its target": _needs_a_target,
    "drafts follow accepted and rejected commits": _follows_commits,
    "a depth of 0 commits and is not answered": _commits_silently,
    "one message serves several rows": _serves_groups,
    "a request may come before ready": _takes_an_early_request,
    "paths sent ahead are well formed": _looks_ahead,
    "a closed row is gone and its id is free": _frees_rows,
    "streams have their own rows": _keeps_streams_apart,
    "salts share no checkpoints": _keeps_salts_apart,
    "an unknown row is NOT_FOUND": _refusal(Code.NOT_FOUND, 3, Advance(3, 0, (), 1)),
    "a repeated open is ALREADY_EXISTS and spares the row": _refusal(Code.ALREADY_EXISTS, 1, Open(1, _PROMPT)),
    "a wrong position is FAILED_PRECONDITION": _refusal(Code.FAILED_PRECONDITION, 2, Advance(2, 3, (), 1)),
    "an empty open is INVALID_ARGUMENT": _refusal(Code.INVALID_ARGUMENT, 3, Open(3, ())),
    "an id outside the vocabulary is INVALID_ARGUMENT": _refusal(Code.INVALID_ARGUMENT, 3, Open(3, (_VOCAB_SIZE,))),
    "an empty command is INVALID_ARGUMENT": _refusal(Code.INVALID_ARGUMENT, 2, drafter_pb2.DraftCommand(row=2)),
    "a malformed tensor is INVALID_ARGUMENT": _refusal(
        Code.INVALID_ARGUMENT, 2, drafter_pb2.DraftCommand(row=2, taps=_MALFORMED_TAPS)
    ),
}


def run_checks(endpoint: Endpoint, target: TargetView | None, timeout: float) -> Iterator[tuple[str, str | None]]:
    """Yield each rule, with how the drafter broke it if it did. Raise if there is no drafter to check."""
    with endpoint.channel() as channel:
        stub = DrafterServiceStub(channel)
        fingerprint = handshake(endpoint, stub, target, timeout).tokenizer_fingerprint
        if target is None:
            target = TargetView("conformance", "conformance", fingerprint, _VOCAB_SIZE, 1, 1)
            try:
                handshake(endpoint, stub, target, timeout)
            except DraftwireError as error:
                raise DraftwireError(f"it refuses a made-up target, so name its own with --model: {error}") from None
        for rule, check in _CHECKS.items():
            failure = None
            with contextlib.ExitStack() as stack:
                try:
                    check(_Probe(endpoint, stub, target, timeout, stack))
                except DraftwireError as error:
                    failure = error.message
            yield rule, failure
