"""One request's speculation state: the drafts that it has now, and how good each source has been for it."""

import functools
from collections.abc import Sequence
from typing import Protocol

from draftwire.generation import Speculation, Timings, Usage
from draftwire.link.pool import Binding
from draftwire.lookup import Prediction, PromptLookup
from draftwire.runtime.cache.state import Cache
from draftwire.runtime.models.lora import LoraAdapter
from draftwire.sampling import Sampling
from draftwire_verifier.speculation.connected_drafter import ConnectedDrafter
from draftwire_verifier.speculation.estimates import AcceptanceRate
from draftwire_verifier.speculation.history import AnswerHistory, HistoryLookup
from draftwire_verifier.speculation.planner import DraftToken, merge_drafts, merge_lookups, merge_with_drafter
from draftwire_verifier.speculation.policy import AdaptiveLookahead

_ROW_WINDOW_TOKENS = 30  # about a sentence, since acceptance changes with the passage
_PLAIN_ROUND_DECAY = 0.98  # of a row's acceptance statistics after a round with no draft, so that it tries again
_FORCED_PROBABILITY = 0.98  # the text is certain, but the target may split it into other tokens


class Draftable(Protocol):
    """What speculation needs of the engine's row."""

    tokens: list[int]
    cache: Cache
    adapter: LoraAdapter | None
    tenant: tuple[str, LoraAdapter | None]
    request_id: str
    num_cached_tokens: int | None
    sampling: Sampling
    prompt_length: int
    max_length: int
    prediction: Prediction
    speculation: Speculation
    timings: Timings
    usage: Usage

    @property
    def prefix_key(self) -> str: ...

    def forced(self, draft: Sequence[int] = ()) -> tuple[int, list[int]]:
        """Return how many leading tokens of `draft` the row's grammar allows, and what it forces after those."""


class DraftState:
    def __init__(
        self,
        row: Draftable,
        max_tokens: int,
        max_drafter_tokens: int,
        uses_lookup: bool,
        history: AnswerHistory | None,
        now: float,
    ) -> None:
        self.row = row
        self._max_tokens = max_tokens
        self.max_drafter_tokens = max_drafter_tokens
        self.last_pass_ended = now
        self.planned_length = -1  # the row's length when this round was planned
        self.plain_reason = "no_drafter"  # is reported if this round verifies no draft
        self.binding: Binding[ConnectedDrafter] = Binding()
        self.num_sent_states = 0  # positions whose hidden states the drafter has, or may have in a checkpoint
        self.pending_lookaheads: list[int] = []  # the positions of those that are neither reused nor discarded yet
        self.lookahead = AdaptiveLookahead()
        self.acceptance = AcceptanceRate(_ROW_WINDOW_TOKENS)  # of its drafter
        self.verifying: list[DraftToken] = []
        self._looks_up_prompt = uses_lookup and max_tokens > 0
        self._history = history if self._looks_up_prompt else None
        self._lookup_length = len(row.tokens)  # the tokens that the lookups have seen
        self._model_free: tuple[list[DraftToken], list[DraftToken]] | None = None

    @functools.cached_property
    def _lookups(self) -> dict[str, PromptLookup | HistoryLookup]:
        """The lookups by source. They are made on first use, so that a waiting row holds no copy of its prompt."""
        row = self.row
        lookups: dict[str, PromptLookup | HistoryLookup] = {}
        if row.prediction.tokens:
            lookups["prediction"] = PromptLookup(row.prediction.tokens, text=row.prediction.text)
            lookups["prediction"].advance(row.tokens[row.prompt_length : self._lookup_length])  # of a resumed answer
        if self._looks_up_prompt:
            lookups["prompt"] = PromptLookup(row.tokens, self._lookup_length)
        if self._history:
            tail = row.tokens[: self._lookup_length]
            lookups["history"] = HistoryLookup(self._history, hash(row.prefix_key), tail)
        return lookups

    def remember_answer(self) -> None:
        """Let later requests with the same salt draft from this row's answer."""
        row = self.row
        if self._history and len(row.tokens) > row.prompt_length:
            self._history.add(hash(row.prefix_key), row.tokens, row.prompt_length)

    @property
    def needs_plan(self) -> bool:
        return self.planned_length != len(self.row.tokens) and not self.binding.request

    @property
    def max_depth(self) -> int:
        """The most draft tokens that could be of use. The round's last token is always the target's own."""
        return min(self._max_tokens, self.row.max_length - len(self.row.tokens) - 1)

    @property
    def max_drafter_depth(self) -> int:
        """The most tokens to ask the drafter for. Forced tokens cost it no passes, so they are added to its cap."""
        return min(self.max_depth, self.max_drafter_tokens + len(self.forced)) if self.max_drafter_tokens else 0

    @property
    def forced(self) -> list[int]:
        return [each.token for each in self.model_free_drafts()[0]]

    def model_free_drafts(self) -> tuple[list[DraftToken], list[DraftToken]]:
        """Return the tokens that the grammar forces in this round, and the best draft that needs no drafter."""
        if self._model_free is None:
            forced = self._constrain([])
            found = merge_lookups(
                [DraftToken(*each, source) for each in zip(*lookup.draft(self.max_depth), strict=True)]
                for source, lookup in self._lookups.items()
            )
            self._model_free = forced, self._constrain(merge_drafts(forced, found)) if found else forced
        return self._model_free

    def _constrain(self, draft: list[DraftToken]) -> list[DraftToken]:
        """Cut a draft where the grammar forbids it, and add what the grammar forces after that."""
        allowed, forced = self.row.forced([each.token for each in draft]) if self.max_depth > 0 else (0, [])
        draft = draft[:allowed] + [DraftToken(token, _FORCED_PROBABILITY, "grammar") for token in forced]
        return draft[: self.max_depth]

    def best_draft(self) -> list[DraftToken]:
        """Merge the drafter's draft, if one has arrived, with the model-free ones."""
        forced, model_free = self.model_free_drafts()
        tokens, confidences = self.binding.longest_match(self.row.tokens)
        if not tokens or not self.binding.drafter:
            return model_free
        estimate, tokens = self.binding.drafter.estimate, tokens[: self.max_drafter_depth]
        if confidences:
            stated = zip(tokens, confidences, strict=False)
            drafted = [DraftToken(token, estimate.calibrate(each), "drafter", each) for token, each in stated]
        else:
            probability = self.acceptance.estimate(estimate.acceptance_rate)
            drafted = [DraftToken(token, probability, "drafter") for token in tokens]
        # Forced tokens come first, and so keep their source: they say nothing about the drafter.
        drafted = self._constrain(merge_drafts(forced, drafted))
        has_read_all = self.binding.drafter.num_read_tokens(len(self.row.tokens)) == len(self.row.tokens)
        return merge_with_drafter(drafted, model_free) if has_read_all else merge_drafts(drafted, model_free)

    def finish_round(self, accepted: int, now: float) -> None:
        """Update the estimates and the lookups from a round whose tokens are committed."""
        row, drafter = self.row, self.binding.drafter
        judged = enumerate(self.verifying[: accepted + 1])  # the tokens after a rejected one say nothing
        trials = [(each.confidence, index < accepted) for index, each in judged if each.source == "drafter"]
        for confidence, was_accepted in trials:
            self.acceptance.observe(was_accepted)
            if drafter:
                drafter.estimate.observe_token(confidence, was_accepted)
        if not trials:
            self.acceptance.decay(_PLAIN_ROUND_DECAY)
        for lookup in self._lookups.values():
            lookup.advance(row.tokens[self._lookup_length :])
        if isinstance(prediction := self._lookups.get("prediction"), PromptLookup):
            row.usage.accepted_prediction_tokens = len(prediction.matched_positions)
            row.usage.rejected_prediction_tokens = row.prediction.num_tokens - row.usage.accepted_prediction_tokens
        self.verifying, self._model_free = [], None
        self.last_pass_ended, self._lookup_length = now, len(row.tokens)
