"""What the two services' metrics have in common."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from draftwire.serving import logs

SECONDS = (
    *(50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0015, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.025, 0.05, 0.1, 0.15),
    *(0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120),
)
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class _LogCollector(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Log lines that were lost, since nothing read standard error."
        yield CounterMetricFamily("draftwire_log_lines_dropped", meaning, logs.handler.num_dropped)


process_registry = CollectorRegistry()
"""The series of the process itself, which every service shows beside its own."""
ProcessCollector(registry=process_registry)
process_registry.register(_LogCollector())


class Metrics:
    """A registry of series. Every label value is ours, and every series exists from the start."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()

    def counter(self, name: str, meaning: str, **labels: str) -> Counter:
        counter = Counter(f"draftwire_{name}", meaning, list(labels), registry=self.registry)
        return counter.labels(**labels) if labels else counter

    def counters(self, name: str, meaning: str, label: str, values: Iterable[str], **fixed: str) -> dict[str, Counter]:
        counter = Counter(f"draftwire_{name}", meaning, [*fixed, label], registry=self.registry)
        return {value: counter.labels(*fixed.values(), value) for value in values}

    def histogram(self, name: str, meaning: str, buckets: tuple[float, ...] = SECONDS, *labels: str) -> Histogram:
        return Histogram(f"draftwire_{name}", meaning, labels, buckets=buckets, registry=self.registry)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"draftwire_{name}", meaning, labels, registry=self.registry)

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a gauge that calls `read` when it is scraped, on another thread than the engine's."""
        self.gauge(name, meaning).set_function(read)
