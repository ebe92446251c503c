"""Tries a model's arithmetic on the device that it is on, since only that can show whether a GPU is exact."""

import random

import torch

from draftwire.runtime.backends.ops import Pick
from draftwire.runtime.models.model import Extension, Model
from draftwire.sampling import Sampling

_PROMPT = 150  # tokens: several splits of attention, and more than any tile of a product
_BLOCKS = (1, 1, 5, 12, 40, 100)  # one for each tile. The second of a size replays the graph that the first recorded


def same_bits(model: Model) -> bool:
    """Whether a position has the same logits alone, in a batch, inside a verify pass and inside its prompt.

    It also runs every kernel that a request will, so that they are compiled before the first one.
    """
    length = min(_PROMPT, model.max_context // 2)
    tokens = random.Random(0).choices(range(model.vocab_size), k=length + min(max(_BLOCKS), length))
    prompt = model.new_cache()
    model.extend([Extension(prompt, tokens[:length], 0)])

    def block(count: int) -> Extension:
        return Extension(prompt.fork(length), own := tokens[length : length + count], len(own))

    found = [model.extend([block(count)])[0].clone() for count in _BLOCKS]
    found.append(model.extend([Extension(model.new_cache(), tokens[:3], 1), block(2), block(1)])[-1].clone())
    found.append(model.extend([Extension(model.new_cache(), tokens[: length + 1], 1)])[0])
    logits = torch.stack(found)
    picked, _ = model.ops.sample(logits, [Pick(Sampling(1.0, 40, 0.9), length)] * len(logits))
    bits = torch.cat([logits, model.ops.logsumexp(logits)[:, None]], dim=1).view(torch.int32)
    return len(set(picked)) == 1 and bool((bits == bits[0]).all())
