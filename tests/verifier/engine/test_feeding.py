"""Fed steps, with CPU ops that keep their picks hidden as a GPU does."""

from draftwire import Sampling
from draftwire.runtime.backends.cpu.ops import NativeOps
from draftwire.runtime.backends.ops import PendingSamples
from draftwire.verify import Commit, Open, Readback, Step
from support.models import decoder_of

MASKED = Readback.ARGMAX_MASKED


class Cell(int):
    token: int


class FeedingOps(NativeOps):
    """`log` has a "p" for each pick that is queued, and an "r" for each that is read."""

    keeps_tokens_on_device = True

    def __init__(self):
        super().__init__(1)
        self.log = ""

    def embed(self, table, tokens):
        return super().embed(table, [each.token if isinstance(each, Cell) else each for each in tokens])

    def start_sampling(self, logits, picks, ids=None):
        picked, cells = super().start_sampling(logits, picks, ids), [Cell(-64) for _ in picks]
        for cell, token in zip(cells, picked.cells, strict=True):
            cell.token = token
        self.log += "p"

        def read():
            self.log += "r"
            return picked.read()

        return PendingSamples(cells, read)


def test_a_fed_step_is_queued_before_the_last_is_read_unless_it_cannot_run(tiny, plain, servers):
    def fed(row, **more):
        return Step(row, **{"readback": MASKED, "fed": True} | more)

    commands = [Open(1, [5, 6], Sampling(2.0, seed=1)), Open(2, [7]), Step(1, [8, 9], MASKED), Step(2, [8], MASKED)]
    commands += [fed(row, banned_token_ids=[step]) for step in range(3) for row in (1, 2)]
    commands += [fed(1, banned_token_ids=[1, 2, 3]), fed(2), fed(1), Commit(2, 0), Step(2, [4], MASKED), fed(2), fed(1)]
    ops, replies = FeedingOps(), []
    for server in (plain, servers.verifier(tiny, decoder=decoder_of(tiny, ops))):
        with server.client.verify() as stream:
            stream.send(*commands)
            received = [stream.receive(30) for _ in commands]
        in_order = sorted(received, key=lambda reply: reply.row)
        replies.append([(reply.position, reply.token_ids, bool(reply.error)) for reply in in_order])
    assert replies[0] == replies[1] and sum(error for *_, error in replies[1]) == 1
    assert ops.log.startswith("pprprprpr")
