"""Checks at start-up that a model's logits are batch-invariant, which on a GPU only a run on the device can show."""

import random

import torch

from draftwire.runtime.backends.ops import SampleRequest
from draftwire.runtime.models.model import Model, RowInput
from draftwire.sampling import Sampling

_PROMPT_TOKENS = 150  # enough for several splits of attention, and more than any tile of a matrix product
_BLOCK_SIZES = (1, 1, 5, 12, 40, 100)  # one for each tile; a repeated size replays its CUDA graph


def check_batch_invariance(model: Model) -> bool:
    """Whether a position has the same logits alone, in a batch, inside a verify pass and inside its prompt.

    It also runs every kernel that a request will, so that they are compiled before the first one.
    """
    length = min(_PROMPT_TOKENS, model.max_context // 2)
    tokens = random.Random(0).choices(range(model.vocab_size), k=length + min(max(_BLOCK_SIZES), length))
    prompt = model.new_cache()
    model.extend([RowInput(prompt, tokens[:length], 0)])

    def block(count: int) -> RowInput:
        block_tokens = tokens[length : length + count]
        return RowInput(prompt.fork(length), block_tokens, len(block_tokens))

    found = [model.extend([block(count)])[0].clone() for count in _BLOCK_SIZES]
    found.append(model.extend([RowInput(model.new_cache(), tokens[:3], 1), block(2), block(1)])[-1].clone())
    found.append(model.extend([RowInput(model.new_cache(), tokens[: length + 1], 1)])[0])
    logits = torch.stack(found)
    picked, _ = model.ops.sample(logits, [SampleRequest(Sampling(1.0, 40, 0.9), length)] * len(logits))
    bits = torch.cat([logits, model.ops.logsumexp(logits)[:, None]], dim=1).view(torch.int32)
    return len(set(picked)) == 1 and bool((bits == bits[0]).all())
