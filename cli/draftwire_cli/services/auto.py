"""Chooses a drafter for `--draft-model auto`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from draftwire.errors import DraftwireError, require
from draftwire.sources.files import ModelFiles
from draftwire.sources.heads import find_mtp
from draftwire.sources.locating import heads_beside, weight_bytes
from draftwire_cli.options import DRAFTER
from draftwire_drafter.providers.pairing import Pairing
from draftwire_drafter.providers.spec import MTP_PREFIX, ProviderSpec

T = TypeVar("T")


class SmallModel(NamedTuple):
    name: str
    parameters: float  # and so about the bytes that it takes as a drafter
    vocab_sizes: tuple[int, ...]  # of its family's configs: a hint, which its tokenizer then confirms
    model_type: str = ""  # a prefix of the target's, where two generations share a vocabulary


DEFAULT = SmallModel(DRAFTER, 135e6, (49152,))
SIBLINGS = (
    DEFAULT,
    SmallModel("Qwen/Qwen3-0.6B", 600e6, (151936,), "qwen3"),
    SmallModel("Qwen/Qwen2.5-0.5B-Instruct", 494e6, (151936, 152064)),
    SmallModel("Qwen/Qwen3.5-0.8B", 800e6, (248320,)),
    SmallModel("meta-llama/Llama-3.2-1B-Instruct", 1240e6, (128256,)),
    SmallModel("google/gemma-3-270m-it", 270e6, (262144, 262208), "gemma3"),
    SmallModel("distilbert/distilgpt2", 82e6, (50257,)),
)

# A pass costs about the bytes that it reads. A target must read this many times its drafter's for drafts to pay,
# and more if the two were not trained alike, since fewer drafts are then right.
_MIN_SIZE_OVER_SIBLING = 3
_MIN_SIZE_OVER_UNRELATED = 7


class DrafterChoice(NamedTuple):
    name: str
    reason: str
    same_ids: bool = False


LOOKUP_NOTE = "auto chose prompt lookup: the target has no head, and no much smaller model can be had"


def choices(target: ModelFiles) -> Iterator[DrafterChoice]:
    """Yield the drafters that suit a target, best first. Without any, the verifier's own prompt lookup drafts."""
    with contextlib.suppress(DraftwireError):
        find_mtp(target)
        yield DrafterChoice(MTP_PREFIX + target.name, "the checkpoint has a prediction head of its own")
    for head in heads_beside(target.name):
        yield DrafterChoice(head, "it is a prediction head that is published beside the target", same_ids=True)
    view, config = target.as_target(), target.text_config
    size = weight_bytes(target.name) or 24 * view.num_layers * view.hidden_size**2  # 12 squares a layer, in 16 bits
    for small in SIBLINGS:
        same_type = str(config.get("model_type")).startswith(small.model_type)
        if (
            same_type
            and config.get("vocab_size") in small.vocab_sizes
            and size >= _MIN_SIZE_OVER_SIBLING * small.parameters
        ):
            yield DrafterChoice(small.name, "it is a small model of the target's family", same_ids=True)
    if size >= _MIN_SIZE_OVER_UNRELATED * DEFAULT.parameters:
        yield DrafterChoice(DEFAULT.name, "the target has no head or small sibling to use, and is much larger than it")


def choose(
    target: ModelFiles, attempt: Callable[[ProviderSpec], T], say: Callable[[str], None], headers_only: bool = False
) -> T:
    """Return what `attempt` makes of the first choice that can be fetched and loaded, or else of prompt lookup."""
    for choice in choices(target):
        try:
            spec = ProviderSpec.find(choice.name, target, headers_only)
            require(not choice.same_ids or spec.pairing(target) is not Pairing.TEXT, "its tokenizer is another")
            say(f"auto chose {choice.name}: {choice.reason}")
            return attempt(spec)
        except DraftwireError as error:
            say(f"auto passes over {choice.name}: {error.message}")
    say(LOOKUP_NOTE)
    return attempt(ProviderSpec.find("ngram"))
