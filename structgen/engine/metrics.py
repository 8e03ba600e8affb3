"""What one engine counts, as Prometheus metrics. The server adds the prefix."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from structgen.engine.inflight.sample import Sample
from structgen.engine.ipc.messages import CoreStats

_SECONDS = [float(f"{digits}e{power}") for power in range(-4, 3) for digits in (1, 2.5, 5)]


class EngineMetrics:
    """Samples are counted when they end, so a token costs nothing here."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._first_token = self._histogram("time_to_first_token_seconds", "From arrival to a sample's first token.")
        self._per_token = self._histogram("time_per_output_token_seconds", "A sample's mean time for a later token.")
        self._latency = self._histogram("e2e_request_latency_seconds", "From arrival to a sample's end.")
        self.compile_seconds = self._histogram("grammar_compile_seconds", "Compiles, whatever their outcome.")
        self.grammar_hits = self._counter("grammar_cache_hits", "Grammars that were ready at once.")
        self.invalid = self._counter(
            "invalid_replies", "Constrained replies whose text fails the constraint.", "outcome"
        )
        self._samples = self._counter("num_requests", "Samples by how they ended.", "outcome")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens.")
        self._cached_tokens = self._counter("cached_tokens", "Prompt tokens that the prefix cache supplied.")
        self._output_tokens = self._counter("generation_tokens", "Output tokens.")
        self._forced_tokens = self._counter("forced_tokens", "Output tokens that needed no sampling step.")
        self._drafted_tokens = self._counter("drafted_tokens", "Output tokens that a draft had guessed.")
        self._truncated = self._counter("truncated_replies", "Replies that the token limit cut short.")
        for outcome in ("stop", "length", "abort"):
            self.invalid.labels(outcome)
        for outcome in ("stop", "length", "abort", "disconnect", "error"):
            self._samples.labels(outcome)

    def count_samples(self, samples: list[Sample], outcome: str) -> None:
        """Count samples that were prepared and have now ended."""
        self._samples.labels(outcome).inc(len(samples))
        for sample in samples:
            self._count_tokens(sample, outcome)

    def _count_tokens(self, sample: Sample, outcome: str) -> None:
        if sample.first_token_at is None or sample.prepared is None:
            return
        tokens, _, forced, _ = sample.mark()
        self._prompt_tokens.inc(len(sample.prepared.prompt_ids))
        self._cached_tokens.inc(sample.output.cached_tokens if sample.output else 0)
        self._output_tokens.inc(tokens)
        self._forced_tokens.inc(forced)
        self._drafted_tokens.inc(sample.output.drafted_tokens if sample.output else 0)
        self._first_token.observe(sample.first_token_at - sample.arrived_at)
        if tokens > 1:
            self._per_token.observe((sample.finished_at - sample.first_token_at) / (tokens - 1))
        if outcome in ("stop", "length"):
            self._latency.observe(sample.finished_at - sample.arrived_at)
        if outcome == "length":
            self._truncated.inc()

    def collect(self, stats: CoreStats, in_flight: int) -> list[Metric]:
        """Every metric, as data that can be pickled."""
        return [*self._registry.collect(), *_core_metrics(stats, in_flight)]

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(name, text, buckets=_SECONDS, registry=self._registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(name, text, labels, registry=self._registry)


def _core_metrics(stats: CoreStats, in_flight: int) -> Iterator[Metric]:
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    yield gauge("num_running_reqs", "Samples being decoded.", stats.running)
    yield gauge(
        "num_queue_reqs", "Samples that wait for a grammar, a slot or pages.", max(0, in_flight - stats.running)
    )
    yield gauge("num_free_slots", "Slots that no sample holds.", stats.free_slots)
    yield gauge("token_usage", "Share of the KV cache in use.", stats.used_pages / max(1, stats.total_pages))
    yield gauge("kv_pages", "Pages of the KV cache.", stats.total_pages)
    yield gauge("kv_used_pages", "Pages that running samples hold.", stats.used_pages)
    yield gauge("kv_cached_pages", "Pages that only the prefix cache holds.", stats.cached_pages)
    yield counter("steps", "Forward passes.", stats.steps)
    yield counter("graph_steps", "Forward passes that replayed a CUDA graph.", stats.graph_steps)
    yield counter("step_seconds", "Time spent in steps.", stats.step_seconds)
    yield counter("model_tokens", "Tokens that went through the model.", stats.model_tokens)
    yield counter("draft_guesses", "Tokens that drafts guessed, rightly or not.", stats.guesses)
    yield counter("preemptions", "Samples that gave up their pages and were recomputed.", stats.preemptions)
    yield counter("grammar_masks", "Token masks filled.", stats.masks)
    yield counter("grammar_mask_seconds", "Time spent filling masks.", stats.mask_seconds)
