"""Loads the verifier's target: whole, or under torchrun this rank's part of it."""

import logging
import signal

from draftwire.compute import Ranks
from draftwire.runtime.backends.devices import open_ops
from draftwire.runtime.backends.sharded import ShardedOps
from draftwire.runtime.models.loading import load_model
from draftwire.runtime.models.model import Model
from draftwire.sources.files import ModelFiles

log = logging.getLogger(__name__)


def load_target(files: ModelFiles, ranks: Ranks, device: str, threads: int, kv_dtype: str) -> Model:
    ops = open_ops(device, threads)
    if ranks.count == 1:
        return load_model(files, ops, kv_dtype=kv_dtype, progress=True)
    sharded = ShardedOps(ops, ranks, files.config_digest[:16])
    model = load_model(files, sharded, kv_dtype=kv_dtype)
    sharded.join()
    held = sum(matrix.data.nbytes for matrix in sharded.slices)
    log.info("sharded", extra={"fields": {"rank": ranks.rank, "ranks": ranks.count, "linear_bytes": held}})
    return model


def follow(files: ModelFiles, ranks: Ranks, device: str, threads: int) -> None:
    """All that a rank other than 0 does."""
    ops = load_target(files, ranks, device, threads, "float16").ops
    assert isinstance(ops, ShardedOps)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # torchrun signals every rank, and rank 0 needs the others to drain
    ops.follow()
