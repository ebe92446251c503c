"""The part of a long row that a draft model reads: its start and its latest tokens."""

from dataclasses import dataclass

from draftwire.errors import require
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.provider import Provider
from draftwire_drafter.groups import DrafterRow
from draftwire_drafter.providers.draft_model import DraftModelProvider

_START_TOKENS = 64
_DEFAULT_SIZE = 256
_STEP = 2  # times the size


@dataclass(frozen=True)
class Window:
    """Keeps between `size` and three times as many of a row's last tokens. A size of 0 keeps all.

    It moves in large steps, at fixed lengths. So the next turn of a chat often finds the last one's checkpoint.
    """

    size: int

    @classmethod
    def of(cls, provider: Provider, asked: int | None) -> "Window":
        if not isinstance(provider, DraftModelProvider):
            require(not asked, "--window is for a draft model")
            return cls(0)
        largest = max(0, provider.max_context - _START_TOKENS - 2 * MAX_DRAFT_TOKENS - 1) // (1 + _STEP)
        if asked is None:
            return cls(0 if provider.with_lookup else min(_DEFAULT_SIZE, largest))  # lookup needs the whole row
        require(asked <= largest, f"--window: this model's context has room for at most {largest}")
        return cls(asked)

    @property
    def max_tokens(self) -> int:
        return self.size and _START_TOKENS + (1 + _STEP) * self.size

    def num_skipped(self, length: int) -> int:
        """Return how many tokens are left out of a row of this length."""
        step = _STEP * self.size
        return step and max(0, length - _START_TOKENS - self.size) // step * step

    def slide(self, row: DrafterRow) -> bool:
        """Drop the tokens that a row's window has left behind, and return whether there were any."""
        count = self.num_skipped(row.length) - row.constraints.num_skipped_tokens
        del row.tokens[_START_TOKENS : _START_TOKENS + count]
        row.constraints.num_skipped_tokens += count
        return count > 0

    def position_after(self, row: DrafterRow, count: int) -> int:
        """Return the position in the whole row that follows the first `count` tokens which it holds."""
        return count + row.constraints.num_skipped_tokens if count > _START_TOKENS else count
