"""`--draft-model auto`: the best drafter for a target that can be had."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from draftwire.errors import DraftwireError, require
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import find_mtp
from draftwire.sources.locating import weight_bytes
from draftwire_cli.options import DRAFTER
from draftwire_drafter.providers.pairing import Pairing
from draftwire_drafter.providers.spec import HEAD_OF, ProviderSpec

T = TypeVar("T")


class Small(NamedTuple):
    name: str
    parameters: float  # and so about the bytes that it is held in
    table_sizes: tuple[int, ...]  # of its family's embeddings: a hint, which its tokenizer then confirms
    model_type: str = ""  # the start of the target's, where two generations share a vocabulary


DEFAULT = Small(DRAFTER, 135e6, (49152,))
DEFAULT_FINGERPRINT = "caf0a7d6e05ebc74476affa031dcd0a954796b0f7891210dcbaa53623b64a846"
SIBLINGS = (
    DEFAULT,
    Small("Qwen/Qwen3-0.6B", 600e6, (151936,), "qwen3"),
    Small("Qwen/Qwen2.5-0.5B-Instruct", 494e6, (151936, 152064)),
    Small("Qwen/Qwen3.5-0.8B", 800e6, (248320,)),
    Small("meta-llama/Llama-3.2-1B-Instruct", 1240e6, (128256,)),
    Small("google/gemma-3-270m-it", 270e6, (262144, 262208), "gemma3"),
    Small("distilbert/distilgpt2", 82e6, (50257,)),
)

# A pass costs about the bytes that it reads. A target must read this many times its drafter's for drafts to pay,
# and more if the two were not trained alike, since fewer drafts are then right.
_OVER_SIBLING = 3
_OVER_STRANGER = 7


class Choice(NamedTuple):
    name: str
    reason: str
    same_ids: bool = False


def choices(target: ModelFiles) -> Iterator[Choice]:
    """Best first."""
    has_default_tokenizer = target.tokenizer_fingerprint == DEFAULT_FINGERPRINT
    if has_default_tokenizer:
        yield Choice(DEFAULT.name, "it has the target's tokenizer")
    with contextlib.suppress(DraftwireError):
        find_mtp(target)
        yield Choice(HEAD_OF + target.name, "the checkpoint has a prediction head of its own")
    view, config = target.as_target(), target.text_config
    size = weight_bytes(target.name) or 24 * view.num_layers * view.hidden_size**2  # 12 squares a layer, in 16 bits
    for small in () if has_default_tokenizer else SIBLINGS:
        related = config.get("vocab_size") in small.table_sizes and str(config.get("model_type")).startswith(
            small.model_type
        )
        if related and size >= _OVER_SIBLING * small.parameters:
            yield Choice(small.name, "it is a small model of the target's family", same_ids=True)
    if not has_default_tokenizer and size >= _OVER_STRANGER * DEFAULT.parameters:
        yield Choice(DEFAULT.name, "the target has no head or small sibling to use, and is much larger than it")


def choose(target: ModelFiles, attempt: Callable[[ProviderSpec], T], say: Callable[[str], None]) -> T:
    """The first choice that can be fetched and that `attempt` takes, or else lookup."""
    for choice in choices(target):
        try:
            spec = ProviderSpec.find(choice.name, target)
            require(not choice.same_ids or spec.pairing(target) is not Pairing.TEXT, "its tokenizer is another")
            say(f"auto chose {choice.name}: {choice.reason}")
            return attempt(spec)
        except DraftwireError as error:
            say(f"auto passes over {choice.name}: {error.message}")
    say("auto chose prompt lookup (ngram): the target has no head, and no much smaller model can be had")
    return attempt(ProviderSpec.find("ngram"))
