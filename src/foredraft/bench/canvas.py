"""The Matplotlib style of all plots, in which a name with a dollar sign is not parsed as a formula."""

import io
import textwrap
import warnings
from collections.abc import Callable

from matplotlib import rc_context
from matplotlib.figure import Figure

_STYLE = {"text.parse_math": False, "text.usetex": False, "axes.spines.top": False, "axes.spines.right": False}


def render(paint: Callable[[Figure], None], *, width: float, height: float) -> bytes:
    """Have `paint` draw on a new figure, and return it as a PNG. Sizes are in inches."""
    with rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        paint(figure)
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110)
    return png.getvalue()


def label(text: str) -> str:
    """Make a user's text fit to be a label: printable, and at most two lines."""
    return textwrap.fill("".join(letter if letter.isprintable() else " " for letter in text[:88]), 44)
