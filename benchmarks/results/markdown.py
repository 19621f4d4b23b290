"""Figures and prose as Markdown."""

import textwrap
from collections.abc import Iterable, Sequence

from foredraft.bench.summary import Speed
from foredraft.methods import METHODS


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def paragraph(text: str) -> str:
    return _fill(text, "", "")


def bullets(items: Iterable[str]) -> str:
    return "\n".join(_fill(item, "- ", "  ") for item in items)


def listing(words: Iterable[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


def contender(name: str) -> str:
    return f"`{name}`" if name in METHODS else name


def sampling(temperature: float) -> str:
    return f"Temperature {temperature:g}" if temperature else "Greedy"


def number(value: float) -> str:
    return f"{value:,.{1 if value < 100 else 0}f}"


def speed(figure: Speed | None) -> str:
    return number(figure.tokens_per_second.value) if figure else ""


def ratio(figure: Speed | None, *, spread: bool = True) -> str:
    if not (figure and figure.ratio):
        return ""
    return f"{figure.ratio.value:.2f}x" + (f" ±{figure.ratio.spread:.2f}" if spread and figure.ratio.spread else "")


def _fill(text: str, first: str, others: str) -> str:
    words = " ".join(text.split())
    return textwrap.fill(
        words, 120, initial_indent=first, subsequent_indent=others, break_long_words=False, break_on_hyphens=False
    )
