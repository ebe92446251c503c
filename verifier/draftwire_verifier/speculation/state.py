"""One request's speculation: the drafts that it could verify now, and how good each source has been for it."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from draftwire.generation import Speculation, Timings, Usage
from draftwire.inputs.tokens import common_prefix
from draftwire.link.pool import Binding
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.sampling import Sampling
from draftwire_verifier.speculation.copies import Copier
from draftwire_verifier.speculation.estimates import Rate
from draftwire_verifier.speculation.planner import expected_tokens
from draftwire_verifier.speculation.policy import AdaptiveLookahead

if TYPE_CHECKING:
    from draftwire_verifier.speculation.drafters import KnownDrafter

_ROW_MEMORY = 30  # tokens, about a sentence: acceptance changes with the passage
_KEPT_WHEN_PLAIN = 0.98  # of a row's evidence after a round with no draft, so that it tries again
_FORCED_CHANCE = 0.98  # the text is certain, but the target may cut it into other tokens
_LEAST_COPY = 0.5  # expected tokens; below it a match is mostly chance, and not worth the planner's time
_USUAL_PRICE = 0.2  # about the chance to count at which a draft token pays for its place in a pass
_UNBACKED = 5  # the power that lowers a copy's chance: a long match keeps most of it, and a short one little


class Draftable(Protocol):
    """What speculation needs of the engine's row."""

    tokens: list[int]
    cache: Cache
    adapter: LoraAdapter | None
    tenant: tuple[str, LoraAdapter | None]
    restored: int | None
    sampling: Sampling
    prompt_length: int
    max_length: int
    prediction: Sequence[int]
    speculation: Speculation
    timings: Timings
    usage: Usage

    def forced(self, draft: Sequence[int] = ()) -> tuple[int, list[int]]:
        """How many leading tokens of `draft` the row's grammar allows, and what it forces after those."""


class Guess(NamedTuple):
    """One token of a draft."""

    token: int
    chance: float  # that it is right if those before it are
    source: str
    confidence: float | None = None  # as a drafter stated it


def worth(draft: Sequence[Guess]) -> float:
    return expected_tokens([guess.chance for guess in draft])


def _net_worth(draft: Sequence[Guess]) -> float:
    """Less the cost of verifying it, or a long and unlikely draft would beat a short and sure one."""
    survivals = itertools.accumulate((guess.chance for guess in draft), operator.mul)
    return sum(max(0.0, survival - _USUAL_PRICE) for survival in survivals)


def doubted(copy: list[Guess], drafted: Sequence[Guess]) -> list[Guess]:
    """A drafter has read the prompt too. So a copy of it seldom goes on where the drafter leaves it, or stops."""
    at = common_prefix([guess.token for guess in copy], [guess.token for guess in drafted])
    if at == len(copy) or copy[at].source != "prompt":
        return copy
    return [*copy[:at], copy[at]._replace(chance=copy[at].chance ** _UNBACKED), *copy[at + 1 :]]


def merged(first: list[Guess], second: list[Guess]) -> list[Guess]:
    """Where two drafts agree, a token has the better of its two chances. Where they part, the better rest goes on."""
    shared = []
    for one, other in zip(first, second, strict=False):
        if one.token != other.token:
            break
        shared.append(one._replace(chance=max(one.chance, other.chance)))
    first, second = first[len(shared) :], second[len(shared) :]
    if not (first and second):
        return shared + first + second
    return shared + max(_disputed(first, second[0].chance), _disputed(second, first[0].chance), key=_net_worth)


def _disputed(draft: list[Guess], rival: float) -> list[Guess]:
    """The draft, given that its first token and a rival with this chance cannot both be right."""
    own = draft[0].chance
    return [draft[0]._replace(chance=own * (1 - rival) / max(1 - own * rival, 1e-9)), *draft[1:]]


class DraftState:
    def __init__(self, row: Draftable, cap: int, drafter_cap: int, copies_prompt: bool, now: float) -> None:
        self.row, self._cap, self.drafter_cap = row, cap, drafter_cap
        self.free_at = now  # when its last pass ended
        self.planned_at = -1  # the length at which this round was planned
        self.reason = "no_drafter"  # why this round is plain, should it be
        self.binding: Binding[KnownDrafter] = Binding()
        self.states_sent = 0  # positions whose tapped states the drafter has, or is hoped to have in a checkpoint
        self.ahead_of: list[int] = []  # positions of lookaheads whose fate is open
        self.lookahead = AdaptiveLookahead()
        self.acceptance = Rate(_ROW_MEMORY)  # of its drafter
        self.verifying: list[Guess] = []
        self._copies_prompt, self._followed = copies_prompt and cap > 0, len(row.tokens)
        self._drafts: tuple[list[Guess], list[Guess]] | None = None  # of this round: forced, and the best at hand

    @functools.cached_property
    def _copiers(self) -> dict[str, Copier]:
        """They are made late, so that a waiting row holds no second copy of its prompt."""
        row, copiers = self.row, {}
        if row.prediction:
            copiers["prediction"] = Copier(row.prediction)
            copiers["prediction"].follow(row.tokens[row.prompt_length : self._followed])  # of a resumed answer
        if self._copies_prompt:
            copiers["prompt"] = Copier(row.tokens, self._followed)
        return copiers

    @property
    def room(self) -> int:
        """The most drafts that could be of use. The round's last token is always the target's own."""
        return min(self._cap, self.row.max_length - len(self.row.tokens) - 1)

    @property
    def drafter_room(self) -> int:
        """Forced tokens cost a drafter no passes, so they come on top of its own cap."""
        return min(self.room, self.drafter_cap + len(self.forced)) if self.drafter_cap else 0

    @property
    def forced(self) -> list[int]:
        return [guess.token for guess in self._own()[0]]

    def _own(self) -> tuple[list[Guess], list[Guess]]:
        if self._drafts is None:
            forced, copied = self._within_grammar([]), list[Guess]()
            for source, copier in self._copiers.items():
                tokens, chances = copier.draft(self.room)
                if expected_tokens(chances) >= _LEAST_COPY:
                    copied = merged(copied, [Guess(*each, source) for each in zip(tokens, chances, strict=True)])
            self._drafts = forced, self._within_grammar(merged(forced, copied)) if copied else forced
        return self._drafts

    def at_hand(self) -> list[Guess]:
        """The best draft that takes no drafter."""
        return self._own()[1]

    def _within_grammar(self, draft: list[Guess]) -> list[Guess]:
        """As much of a draft as the grammar allows, and then what the grammar forces."""
        allowed, forced = self.row.forced([guess.token for guess in draft]) if self.room > 0 else (0, [])
        return (draft[:allowed] + [Guess(token, _FORCED_CHANCE, "grammar") for token in forced])[: self.room]

    def best_draft(self) -> list[Guess]:
        """The best of all that has come."""
        tokens, confidences = self.binding.longest(self.row.tokens)
        if not tokens or not self.binding.drafter:
            return self.at_hand()
        estimate, room = self.binding.drafter.estimate, self.drafter_room
        if confidences:
            stated = zip(tokens[:room], confidences, strict=False)
            drafted = [Guess(token, estimate.calibrated(each), "drafter", each) for token, each in stated]
        else:
            drafted = [Guess(token, self.acceptance.estimate(estimate.chance), "drafter") for token in tokens[:room]]
        drafted = self._within_grammar(merged(self._own()[0], drafted))  # forced tokens say nothing about the drafter
        return merged(drafted, doubted(self.at_hand(), drafted))

    def settle(self, accepted: int, now: float) -> None:
        """Learns from a round whose tokens are committed."""
        row, drafter = self.row, self.binding.drafter
        judged = enumerate(self.verifying[: accepted + 1])  # the tokens after a wrong one say nothing
        trials = [(guess.confidence, index < accepted) for index, guess in judged if guess.source == "drafter"]
        for confidence, right in trials:
            self.acceptance.observe(right)
            if drafter:
                drafter.estimate.observe_token(confidence, right)
        if not trials:
            self.acceptance.fade(_KEPT_WHEN_PLAIN)
        for copier in self._copiers.values():
            copier.follow(row.tokens[self._followed :])
        if row.prediction:
            row.usage.accepted_prediction_tokens = appeared = self._copiers["prediction"].appeared
            row.usage.rejected_prediction_tokens = len(row.prediction) - appeared
        self.verifying, self.free_at, self._followed, self._drafts = [], now, len(row.tokens), None
