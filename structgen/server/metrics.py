"""The text of /metrics."""

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Metric, generate_latest


class HttpMetrics:
    """Counts replies by route and status, and writes them out with the backend's metrics."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._replies = Counter("http_requests", "HTTP requests.", ("route", "status"), registry=self._registry)

    def count(self, route: str, status: int) -> None:
        """`route` is a route's pattern, never the caller's own path, so the labels stay few."""
        self._replies.labels(route, status).inc()

    def render(self, backend_metrics: Iterable[Metric], prefix: str) -> bytes:
        """Prometheus text, with the prefix on every name."""
        families = [_prefixed(family, f"{prefix}:") for family in (*self._registry.collect(), *backend_metrics)]
        return generate_latest(_Collected(families))  # type: ignore[arg-type]


class _Collected:
    def __init__(self, families: list[Metric]) -> None:
        self.collect = lambda: families


def _prefixed(family: Metric, prefix: str) -> Metric:
    renamed = Metric(prefix + family.name, family.documentation, family.type)
    renamed.samples = [s._replace(name=prefix + s.name) for s in family.samples if not s.name.endswith("_created")]
    return renamed
