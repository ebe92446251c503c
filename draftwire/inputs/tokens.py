"""Small functions on token ids."""

from collections.abc import Collection, Sequence

from draftwire.errors import DraftwireError

MAX_DRAFT_TOKENS = 32


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        stray = min(ids) if min(ids) < 0 else max(ids)
        message = f"{field} holds the id {stray}, but the vocabulary has ids 0 to {vocab_size - 1}"
        raise DraftwireError(message, field=field)


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    """Return how many tokens two sequences share from the start."""
    for i, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return i
    return min(len(a), len(b))
