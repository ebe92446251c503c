"""Counts requests and tokens by caller, and refusals by status, from the records that go to the log."""

from collections.abc import Iterable

from prometheus_client import Counter

from draftwire.serving.metrics import Metrics
from draftwire.serving.request_log import RequestLog

_HTTP_REFUSALS = (400, 401, 403, 404, 405, 408, 413, 415, 429, 431, 503)
_OUTCOMES = ("ok", "invalid", "refused", "error")
_OUTCOME_OF_CODE = {"unauthenticated": "refused", "permission_denied": "refused", "resource_exhausted": "refused"}
_OUTCOME_OF_CODE |= {"unavailable": "refused", "internal": "error", "unknown": "error", "data_loss": "error"}
_TOKEN_KINDS = ("prompt", "cached", "completion", "verified")


class UsageMetrics:
    def __init__(self, metrics: Metrics) -> None:
        statuses = map(str, _HTTP_REFUSALS)
        self._http_refusals = metrics.counters("http_refusals", "HTTP requests that were refused.", "status", statuses)
        self._requests, self._tokens = (
            Counter(f"draftwire_caller_{name}", meaning, ("caller", label), registry=metrics.registry)
            for name, meaning, label in (
                ("requests", "Requests of any kind that have ended, by the name of their key.", "outcome"),
                ("tokens", "Tokens of the requests that have ended, by the name of their key.", "kind"),
            )
        )

    def expect_callers(self, names: Iterable[str]) -> None:
        for name in {"", *names}:
            for outcome in _OUTCOMES:
                self._requests.labels(name, outcome)
            for kind in _TOKEN_KINDS:
                self._tokens.labels(name, kind)

    def count(self, record: RequestLog) -> None:
        fields = record.fields
        if refusals := self._http_refusals.get(str(fields.get("status"))):
            refusals.inc()
        outcome = _OUTCOME_OF_CODE.get(fields["code"], "invalid") if "code" in fields else "ok"
        self._requests.labels(record.caller, outcome).inc()
        if "choices" in fields or "verified_tokens" in fields:  # it reached the model
            for kind in _TOKEN_KINDS:
                self._tokens.labels(record.caller, kind).inc(fields.get(f"{kind}_tokens", 0))
