"""Names what a loaded target computes, for its checkpoints on disk and for clients that fail over."""

import hashlib
import json

from draftwire.runtime.models.model import Model, RowInput

ARITHMETIC_VERSION = 1
"""Raise this with any change to the bits that a model computes."""

_PROBE_TOKENS = 4


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def arithmetic_fingerprint(model: Model) -> str:
    """Hash the logits of a few tokens. They differ with the weights, their quantisation and the kernels."""
    tokens = [at % model.vocab_size for at in range(min(_PROBE_TOKENS, model.max_context))]
    logits = model.extend([RowInput(model.new_cache(), tokens, 1)]).cpu().float()
    probe = hashlib.sha256(logits.numpy().tobytes()).hexdigest()
    return _digest(str(model.footprint.dtype), ARITHMETIC_VERSION, probe)


def target_namespace(model: Model, files_digest: str, arithmetic: str) -> str:
    """Return a name that is equal only where a prompt's state has the same bits."""
    return f"target-v1:{_digest(files_digest, model.backend, arithmetic)}"
