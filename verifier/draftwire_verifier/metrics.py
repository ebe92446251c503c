"""The verifier's metrics. docs/metrics.md lists them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from prometheus_client import Counter

from draftwire.generation import Speculation, Timings
from draftwire.inputs.tokens import MAX_DRAFT_TOKENS
from draftwire.link import Session
from draftwire.serving.metrics import ROWS, SECONDS, Metrics
from draftwire.verify import Readback

PLAIN_REASONS = (
    "disabled",
    "last_token",
    "not_worth_it",
    "no_drafter",
    "drafter_prefill",
    "drafter_late",
    "drafter_context",
    "drafter_error",
    "adapter",
    "missing_states",
    "empty_draft",
    "invalid_draft",
)
SOURCES = ("drafter", "prediction", "prompt", "history", "grammar")
FAULTS = ("out_of_range", "too_long", "stale", "unknown_row")
STAGES = ("drafter_queue", "transit", "verifier_queue")
OUTCOMES = ("stop", "length", "cancelled", "refused", "error")


@dataclass
class RoundRecord:
    """What one round of one row did. The metrics and the request's own counts are both taken from it."""

    reason: str  # why it was plain, if it verified no draft
    sources: Sequence[str]  # of each draft token that it verified
    accepted: int = 0
    drafter: "DrafterSeries | None" = None
    draft_seconds: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)  # the seconds of its handoff
    lookaheads: list[bool] = field(default_factory=list)  # whether each block that was drafted ahead was reused

    def add_to(self, counts: Speculation, timings: Timings) -> None:
        counts.rounds += bool(self.sources)
        counts.drafted += len(self.sources)
        counts.accepted += self.accepted
        counts.lookahead_drafted += len(self.lookaheads)
        counts.lookahead_reused += self.lookaheads.count(True)
        counts.lookahead_discarded += self.lookaheads.count(False)
        timings.draft_seconds += self.draft_seconds
        timings.handoff_seconds += sum(self.stages.values())
        timings.handoff_rounds += bool(self.stages)


class VerifierMetrics(Metrics):
    def __init__(self, model: str, depth: int = MAX_DRAFT_TOKENS) -> None:
        super().__init__()
        positions = [str(position) for position in range(depth)]
        self.drafts = self.counter("spec_decode_num_drafts", "Rounds of a row that verified a draft.", model_name=model)
        self.drafted = self.counter("spec_decode_num_draft_tokens", "Draft tokens verified.", model_name=model)
        self.accepted = self.counter("spec_decode_num_accepted_tokens", "Draft tokens accepted.", model_name=model)

        def by_position(name: str, verb: str) -> list[Counter]:
            meaning = f"Draft tokens {verb}, by position in the draft."
            return [*self.counters(name, meaning, "position", positions, model_name=model).values()]

        self.drafted_at = by_position("spec_decode_num_draft_tokens_per_pos", "verified")
        self.accepted_at = by_position("spec_decode_num_accepted_tokens_per_pos", "accepted")
        self.drafted_by = self.counters("source_draft_tokens", "Draft tokens verified, by source.", "source", SOURCES)
        self.accepted_by = self.counters("source_accepted_tokens", "Accepted tokens, by source.", "source", SOURCES)
        self.plain = self.counters("plain_rounds", "Rounds of a row with no draft.", "reason", PLAIN_REASONS)
        self.late = self.counter("late_drafts", "Drafts that came after the verifier had stopped waiting.")
        self.invalid = self.counters("invalid_drafts", "Replies that broke the protocol.", "fault", FAULTS)
        self.lookahead = self.counters(
            "lookahead_blocks", "Blocks drafted ahead, and their fate.", "result", ("drafted", "reused", "discarded")
        )
        self.drafter_info = self.gauge("drafter_info", "1 for each connected drafter.", "drafter", "model", "namespace")
        self.pool_rows = self.gauge("pool_rows", "Rows that are open on each drafter.", "drafter", "model")
        self.pool_counters = [
            Counter(f"draftwire_pool_{name}", meaning, ("drafter", "model"), registry=self.registry)
            for name, meaning in (
                ("drafts", "Rounds of a row that verified a draft, by drafter."),
                ("draft_tokens", "Draft tokens verified, by drafter."),
                ("accepted_tokens", "Draft tokens accepted, by drafter."),
                ("round_trips", "Requests for a draft that were answered, by drafter."),
                ("round_trip_seconds", "The time from those requests to their answers, by drafter."),
            )
        ]

        self.handoff = self.histogram("queue_handoff_seconds", "Time of a round in which neither model works on it.")
        stages = self.histogram("queue_handoff_stage_seconds", "The stages of the queue handoff.", SECONDS, "stage")
        self.stages = {stage: stages.labels(stage) for stage in STAGES}
        self.draft_seconds = self.histogram("draft_compute_seconds", "Drafting time, as the drafter reports it.")
        self.verify_seconds = self.histogram("verify_compute_seconds", "One pass of the target, with its readback.")
        self.pass_rows = self.histogram("pass_rows", "Rows in one pass of the target.", ROWS)
        modes = self.counters("readback", "Rows read back.", "mode", [mode.name.lower() for mode in Readback])
        self.readback = {mode: modes[mode.name.lower()] for mode in Readback}

        self.requests = self.counters("requests", "Generate requests that have ended.", "outcome", OUTCOMES)
        self.prompt_tokens = self.counter("prompt_tokens", "Prompt tokens of requests that reached a first token.")
        self.generated = self.counter("generation_tokens", "Tokens committed to answers.")
        self.queue_seconds = self.histogram("request_queue_time_seconds", "From a request's arrival to its first pass.")
        self.first_token = self.histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.per_token = self.histogram(
            "time_per_output_token_seconds", "A finished request's mean time per later token."
        )
        self.prefix = self.counters("prefix_lookups", "Searches of the prefix store.", "result", ("hit", "miss"))
        self.prefix_tokens = self.counter("prefix_hit_tokens", "Tokens that the prefix store spared from prefill.")
        self.preemptions = self.counter("preemptions", "Rows that gave up their KV state to another row.")
        self.out_of_memory = self.counter("out_of_memory", "Passes for which memory ran out.")
        self.verify_commands = self.counters(
            "verify_commands", "Verify commands answered.", "result", ("ok", "refused")
        )
        self.verify_tokens = self.counter("verify_tokens", "Tokens of the Verify steps that were answered.")

    def record(self, record: RoundRecord) -> None:
        (self.drafts if record.sources else self.plain[record.reason]).inc()
        self.drafted.inc(len(record.sources))
        self.accepted.inc(record.accepted)
        for position in range(len(record.sources)):
            self.drafted_at[position].inc()
        for position in range(record.accepted):
            self.accepted_at[position].inc()
        for source in set(record.sources):
            drafted, accepted = record.sources.count(source), record.sources[: record.accepted].count(source)
            self.drafted_by[source].inc(drafted)
            self.accepted_by[source].inc(accepted)
            if record.drafter and source == "drafter":
                record.drafter.count(drafted, accepted)
        for stage, seconds in record.stages.items():
            self.stages[stage].observe(seconds)
        if record.stages:
            self.handoff.observe(sum(record.stages.values()))
        for reused in record.lookaheads:
            self.lookahead["drafted"].inc()
            self.lookahead["reused" if reused else "discarded"].inc()


class DrafterSeries:
    """The series of one connected drafter. They are removed with it, so that changing replicas cannot pile up."""

    def __init__(self, metrics: VerifierMetrics, session: Session, rows: Callable[[], int]) -> None:
        self._metrics, self._labels = metrics, (session.name, session.info.model[:200])
        self._namespace = session.info.checkpoint_namespace[:200]
        metrics.drafter_info.labels(*self._labels, self._namespace).set(1)
        metrics.pool_rows.labels(*self._labels).set_function(rows)
        counters = (counter.labels(*self._labels) for counter in metrics.pool_counters)
        self._drafts, self._drafted, self._accepted, self._trips, self._trip_seconds = counters

    def count(self, drafted: int, accepted: int) -> None:
        self._drafts.inc()
        self._drafted.inc(drafted)
        self._accepted.inc(accepted)

    def on_answer(self, round_trip: float, compute_seconds: float, *, late: bool) -> None:
        self._trips.inc()
        self._trip_seconds.inc(round_trip)
        self._metrics.draft_seconds.observe(compute_seconds)
        self._metrics.late.inc(late)

    def remove(self) -> None:
        self._metrics.drafter_info.remove(*self._labels, self._namespace)
        for family in (self._metrics.pool_rows, *self._metrics.pool_counters):
            family.remove(*self._labels)
