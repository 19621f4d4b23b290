"""A contender's spans in Chrome's Trace Event Format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Iterator, Sequence

from foredraft.bench.store import Case
from foredraft.bench.timeline import batches_of, steps_of
from foredraft.engine.timeline import Span

_THREADS = {"target": 1, "drafter": 2}
_PROCESS_STRIDE = 10  # Perfetto takes thread ids to be unique across processes.


def chrome_trace(cases: Sequence[Case], contender: str) -> bytes:
    """Each case is a process, with a thread for the target and one for the drafter."""
    events: list[dict[str, object]] = []
    for number, case in enumerate(cases, 1):
        if attempt := case.attempts.get(contender):
            title = f"{contender}, case {number}, concurrency {case.concurrency}"
            events += _events(number * _PROCESS_STRIDE, title, attempt.spans)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()


def _events(pid: int, title: str, spans: Sequence[Span]) -> Iterator[dict[str, object]]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
    for lane, thread in _THREADS.items():
        yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": pid + thread, "args": {"name": lane}}
    for span, batch in batches_of(steps_of(spans)).items():
        start, end = round(span.start * 1e6), round(span.end * 1e6)
        yield {
            "ph": "X",
            "name": f"{span.name} {batch}",  # Viewers colour by name.
            "cat": span.name,
            "pid": pid,
            "tid": pid + _THREADS[span.lane],
            "ts": start,
            "dur": end - start,
            "args": {"step": span.step, "requests": span.requests},
        }
