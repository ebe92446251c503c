"""Joins the metrics of a server's models into one page."""

from collections.abc import Iterable, Sequence

from prometheus_client import Counter, Metric
from prometheus_client.registry import Collector

from draftwire.serving.metrics import Metrics


class ModelMetrics(Collector):
    """Where there are several models, each of their series has the label `model_name`."""

    def __init__(self, server: Metrics, names: Sequence[str]) -> None:
        self._has_several = len(names) > 1
        self._loaded: dict[str, Metrics] = {}
        self._last_counts: dict[str, list[Metric]] = {}  # of unloaded models, so that a later scrape still sees them
        self._is_loaded = server.gauge("model_loaded", "1 for a model that is in memory.", "model_name")
        self._failures = Counter(
            "draftwire_model_load_failures", "Loads that failed.", ["model_name"], registry=server.registry
        )
        for name in names:
            self._is_loaded.labels(name)
            self._failures.labels(name)
        server.registry.register(self)

    def add(self, name: str, metrics: Metrics) -> None:
        self._loaded[name] = metrics
        self._is_loaded.labels(name).set(1)

    def remove(self, name: str) -> None:
        families = self._loaded.pop(name).registry.collect()
        self._last_counts[name] = [family for family in families if family.type != "gauge"]
        self._is_loaded.labels(name).set(0)

    def count_failure(self, name: str) -> None:
        self._failures.labels(name).inc()

    def collect(self) -> Iterable[Metric]:
        current = {name: list(metrics.registry.collect()) for name, metrics in self._loaded.items()}
        joined: dict[str, Metric] = {}
        for name, families in (self._last_counts | current).items():
            label = {"model_name": name} if self._has_several else {}
            for family in families:
                whole = joined.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                whole.samples += [sample._replace(labels=sample.labels | label) for sample in family.samples]
        return joined.values()
