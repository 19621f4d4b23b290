"""The files that a finished run derives from its cases."""

import re
from collections.abc import Iterator, Sequence

from foredraft.bench.codec import to_json
from foredraft.bench.lanes import draw_lanes
from foredraft.bench.plot import draw
from foredraft.bench.settings import Settings
from foredraft.bench.store import LANES, PLOT, RESULTS, Case
from foredraft.bench.summary import Summary
from foredraft.bench.trace import chrome_trace


def report_files(settings: Settings, cases: Sequence[Case], summary: Summary) -> Iterator[tuple[str, bytes]]:
    """Yields each file's name and content."""
    yield RESULTS, to_json(summary, indent=1).encode()
    yield PLOT, draw(summary)
    if settings.timeline:
        methods = [method.name for method in settings.methods]
        for number, name in enumerate(methods, 1):
            safe = re.sub(r"\W+", "-", name[:40], flags=re.ASCII)
            yield f"timeline-{number}-{safe}.json", chrome_trace(cases, name)
        yield LANES, draw_lanes(cases, methods)
