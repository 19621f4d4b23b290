"""Formats figures as table cells, for the terminal and for Markdown. A figure that is absent is an empty cell."""

from collections.abc import Iterable, Sequence

from foredraft.bench.summary import Latency, Row, Speed


def number(value: float | None, style: str = ".2f", unit: str = "") -> str:
    return "" if value is None else f"{value:{style}}{unit}"


def speed(figure: Speed | None, *, spread: bool = True) -> str:
    if figure is None:
        return ""
    rate = figure.tokens_per_second
    style = ".0f" if rate.value >= 100 else ".1f"
    return f"{rate.value:{style}}" + (f" ±{rate.spread:{style}}" if spread and rate.spread else "")


def ratio(figure: Speed | None, *, spread: bool = True) -> str:
    if figure is None or figure.ratio is None:
        return ""
    return f"{figure.ratio.value:.2f}x" + (f" ±{figure.ratio.spread:.2f}" if spread and figure.ratio.spread else "")


def percentiles(latency: Latency | None, style: str = ".3f", scale: float = 1) -> list[str]:
    """Return the two cells for p50 and p99."""
    return [format(scale * seconds, style) for seconds in (latency.p50, latency.p99)] if latency else ["", ""]


def same_text(*rows: Row) -> str:
    return f"{sum(row.same_text for row in rows)}/{sum(row.replies for row in rows)}"


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *rows))
