"""The server's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from foredraft.engine.step import Engine
from foredraft.results import Result

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_OUTCOMES = ("completed", "dropped", "refused", "failed")


class Metrics:
    """The metrics of one replica. Each series is labelled with it, since on a cluster a scrape reaches only one."""

    def __init__(self, engine: Engine, alive: Callable[[], bool], model: str, replica: str) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        names, values = ("model_name", "replica"), (model, replica)

        def gauge(name: str, meaning: str, read: Callable[[], float]) -> None:
            Gauge(f"foredraft_{name}", meaning, names, registry=registry).labels(*values).set_function(read)

        def counters(name: str, meaning: str, *more: str) -> Callable[..., Counter]:
            family = Counter(f"foredraft_{name}", meaning, (*names, *more), registry=registry)
            return lambda *own: family.labels(*values, *own)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"foredraft_{name}", meaning, names, registry=registry, buckets=_SECONDS).labels(*values)

        scheduler = engine.scheduler
        gauge("engine_up", "1 while the engine takes requests", alive)
        gauge("samples_running", "Samples in the batch", lambda: len(scheduler.running))
        gauge("samples_waiting", "Samples in the queue", lambda: sum(not r.done for r in scheduler.waiting))
        gauge("cache_pages", "Pages in the KV cache", lambda: scheduler.pool.size)
        gauge("cache_pages_used", "Pages that samples hold", lambda: scheduler.pool.size - scheduler.pool.available)
        gauge("preemptions", "Times that a sample gave up its pages", lambda: scheduler.preemptions)
        gauge("drafter_failures", "Drafting jobs that failed or were late", lambda: engine.drafting.failures.count)

        requests = counters("requests", "Requests for a completion, by how they ended", "outcome")
        self._requests = {outcome: requests(outcome) for outcome in _OUTCOMES}
        self._generated = counters("generated_tokens", "Tokens of replies")()
        self._prompt = counters("prompt_tokens", "Prompt tokens of finished samples")()
        self._cached = counters("cached_tokens", "Prompt tokens that the prefix cache supplied")()
        self._steps = counters("steps", "Decoding steps, counted for each finished sample")()
        self._drafted = counters("drafted_tokens", "Draft tokens that were verified")()
        self._accepted = counters("accepted_tokens", "Draft tokens that were accepted")()
        self._drafted_at = counters("drafted_by_position", "Steps whose draft was this deep", "position")
        self._accepted_at = counters("accepted_by_position", "Steps that accepted this many draft tokens", "position")
        self._queue = histogram("queue_seconds", "From a request's arrival to a sample's first pass")
        self._first_token = histogram("first_token_seconds", "From a request's arrival to a sample's first token")
        self._per_token = histogram("seconds_per_token", "A sample's mean time per token, after its first")
        self._whole = histogram("sample_seconds", "From a request's arrival to a sample's last token")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, outcome: str) -> None:
        self._requests[outcome].inc()

    def count_tokens(self, count: int) -> None:
        self._generated.inc(count)

    def count_sample(self, result: Result, *, first_token: float, last_token: float) -> None:
        stats = result.stats
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        self._steps.inc(stats.steps)
        self._drafted.inc(stats.drafted)
        self._accepted.inc(stats.accepted)
        for position, count in enumerate(stats.drafted_by_position):
            self._drafted_at(position + 1).inc(count)
            self._accepted_at(position + 1).inc(stats.accepted_by_position[position])
        self._queue.observe(max(0, first_token - stats.prefill_seconds))
        self._first_token.observe(first_token)
        self._whole.observe(last_token)
        if len(result.token_ids) > 1:
            self._per_token.observe(stats.decode_seconds / (len(result.token_ids) - 1))
