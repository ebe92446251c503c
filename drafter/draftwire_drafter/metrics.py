"""The drafter's metrics. Their names differ from the verifier's wherever a sum over both would count twice."""

from draftwire.serving.metrics import ROWS, Metrics


class DrafterMetrics(Metrics):
    def __init__(self) -> None:
        super().__init__()
        self.restores = self.counters(
            "checkpoint_restores", "Rows opened, by whether a checkpoint was found.", "result", ("hit", "miss")
        )
        self.restored_tokens = self.counter("checkpoint_restored_tokens", "Tokens restored from checkpoints.")
        self.prefill_tokens = self.counter("drafter_prefill_tokens", "Tokens that prefill groups have read.")
        self.proposed = self.counter("drafter_proposed_tokens", "Tokens sent in answer to a request for a draft.")
        self.confirmed = self.counter("drafter_confirmed_tokens", "Proposed tokens that were then committed.")
        self.refusals = self.counter("drafter_row_errors", "Commands refused and rows failed.")
        self.queue_seconds = self.histogram("drafter_queue_seconds", "Time that a request waits before drafting.")
        self.compute_seconds = self.histogram("drafter_compute_seconds", "Time to draft one group.")
        self.group_size = self.histogram("drafter_group_rows", "Rows drafted together.", ROWS)
