"""The text of /metrics."""

from types import SimpleNamespace

from prometheus_client import Metric, generate_latest


def metrics_text(families: list[Metric], prefix: str) -> bytes:
    """Prometheus text, with the prefix on every name."""
    return generate_latest(SimpleNamespace(collect=lambda: [_prefixed(family, f"{prefix}:") for family in families]))


def _prefixed(family: Metric, prefix: str) -> Metric:
    renamed = Metric(prefix + family.name, family.documentation, family.type)
    renamed.samples = [s._replace(name=prefix + s.name) for s in family.samples if not s.name.endswith("_created")]
    return renamed
