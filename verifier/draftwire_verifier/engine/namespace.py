"""The namespace of the verifier's checkpoints on disk."""

import hashlib
import json

from draftwire.runtime.models.decoder import Decoder
from draftwire.runtime.models.model import RowInput

ARITHMETIC_VERSION = 1
"""Raise this with any change to the bits that a model computes."""

_PROBE_TOKENS = 4


def target_namespace(model: Decoder, files_digest: str) -> str:
    """Return a name that is equal only where a prompt's state has the same bits.

    It covers the logits of a few tokens too. They differ with the quantisation, and with another compiler or torch.
    """
    tokens = [at % model.vocab_size for at in range(min(_PROBE_TOKENS, model.max_context))]
    logits = model.extend([RowInput(model.new_cache(), tokens, 1)]).cpu()
    probe = hashlib.sha256(logits.numpy().tobytes()).hexdigest()
    identity = [files_digest, model.backend, str(model.footprint.dtype), ARITHMETIC_VERSION, probe]
    return f"target-v1:{hashlib.sha256(json.dumps(identity).encode()).hexdigest()}"
