"""A drafter that speaks the protocol by hand and says whatever its script tells it to."""

import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from draftwire.v1 import common_pb2, drafter_pb2_grpc
from draftwire.v1 import drafter_pb2 as pb
from support.models import VOCAB


def oracle(*sequences, wrong_at=None):
    """A script that knows whole sequences, prompt and answer. It can be wrong at one offset of each draft."""

    def script(tokens, depth):
        known = next((each for each in sequences if each[: len(tokens)] == tokens), [])
        draft = (known[len(tokens) :] + [7] * depth)[:depth]
        if wrong_at is not None and wrong_at < depth:
            draft[wrong_at] = (draft[wrong_at] + 1) % VOCAB
        return draft

    return script


def path(row, position, tokens, **more):
    return pb.DraftReply(row=row, draft=pb.DraftPath(position=position, token_ids=tokens, **more))


class ScriptedDrafter:
    """`script(tokens, depth)` returns a draft. `tamper(reply)` returns the replies to send in its place."""

    def __init__(self, script=None, **info):
        self.script, self.tamper, self.delay = script, lambda reply: [reply], 0
        self.info = common_pb2.DrafterInfo(**{"model": "scripted", "supports_target_adapters": True} | info)
        self.rows, self.opened, self.asks = {}, [], []
        self.server = grpc.server(ThreadPoolExecutor(8))
        drafter_pb2_grpc.add_DrafterServiceServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Describe(self, request, context):
        return pb.DescribeResponse(info=self.info)

    def Draft(self, requests, context):
        for request in requests:
            replies = [reply for command in request.commands for reply in self._apply(command)]
            if replies:
                time.sleep(self.delay)
                yield pb.DraftResponse(replies=replies)

    def _apply(self, command):
        if command.HasField("open"):
            self.rows[command.row] = list(command.open.token_ids)
            self.opened.append(command.open)
            yield pb.DraftReply(row=command.row, ready=pb.DraftRowReady())
        elif command.HasField("close"):
            self.rows.pop(command.row, None)
        elif command.row in self.rows:
            tokens = self.rows[command.row]
            tokens += command.advance.token_ids
            if command.advance.depth:
                self.asks.append(command.advance)
                yield from self.tamper(path(command.row, len(tokens), self.script(tokens, command.advance.depth)))

    def stop(self):
        self.server.stop(0)
