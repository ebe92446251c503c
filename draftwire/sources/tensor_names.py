"""Compares the tensors that a checkpoint holds with those that its config implies."""

import re
from collections.abc import Collection, Iterable

from draftwire.errors import Code, DraftwireError, require
from draftwire.sources.blocks import DeltaNetSpec
from draftwire.sources.config import DecoderConfig

TEXT_MODEL_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "")
MULTIMODAL_TENSORS = r"(^|\.)(visual|(vision|audio)_(tower|embedder)|embed_(vision|audio)|multi_modal_projector)\."
# Prediction heads, TRL's value head, and buffers that old versions of transformers saved.
_OTHER_HARMLESS = r"(^|\.)(mtp|v_head)\.|rotary_emb\.inv_freq$|\.(attn|attention)\.(masked_)?bias$"


def refuse_unused(model: str, names: Iterable[str]) -> None:
    """Raise for any of these unread tensors, unless it is known to have no part in a text model's logits."""
    unused = sorted(name for name in names if not re.search(f"{MULTIMODAL_TENSORS}|{_OTHER_HARMLESS}", name))
    if unused:
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        problem = f"{model!r} holds the tensor {unused[0][:200]}{more}, which its config has no use for"
        raise DraftwireError(problem, Code.DATA_LOSS)


def check_biases(model: str, names: Collection[str], config: DecoderConfig, prefix: str, is_gguf: bool) -> None:
    """Raise for a bias that is missing, or that the config lacks. A GGUF file has those that any of its layers has."""
    biases = [
        (role, f"{prefix}layers.{layer}.{module.name}.bias", isinstance(block.mixer, DeltaNetSpec))
        for layer, block in enumerate(config.blocks)
        for role, projection in config.projections(block).items()
        for module in projection.modules
    ]
    roles = config.biased_roles
    if is_gguf:  # its config says that the output has a bias if the queries do, which need not be so
        roles = (roles - {"out"}) | {role for role, name, _ in biases if name in names}
    expected = {name for role, name, in_deltanet in biases if role in roles and not in_deltanet}
    missing = min(expected.difference(names), default=None)
    require(not missing, f"the checkpoint has no tensor {missing}", Code.DATA_LOSS)
    refuse_unused(model, (name for _, name, _ in biases if name in names and name not in expected))
