"""Random weights in every stored format."""

import gguf
import numpy as np
import torch

from draftwire.runtime.weights.formats import FORMATS, StoredMatrix


def randn(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def decoded_messages(name):
    try:
        StoredMatrix(FORMATS[name], torch.zeros(1, FORMATS[name].block_bytes, dtype=torch.uint8)).floats()
    except Exception:
        return False
    return True


QUANTISED = [name for name, kind in FORMATS.items() if kind.quantised and decoded_messages(name)]


def random_stored(name, rows, columns, seed=0):
    """Random bytes, so that every code and scale occurs. Only blocks whose weights are of a sane size are kept."""
    kind, rng, kept = FORMATS[name], np.random.default_rng(seed), []
    count = rows * columns // kind.block
    while sum(map(len, kept)) < count:
        blocks = rng.integers(0, 256, (4 * count + 16, kind.block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).max(axis=1)
        kept.append(blocks[(sizes > 0.01) & (sizes < 20)])
    return StoredMatrix(kind, torch.from_numpy(np.concatenate(kept)[:count]).reshape(rows, -1))
