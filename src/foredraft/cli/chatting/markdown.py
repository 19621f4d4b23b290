"""Shows a reply as Markdown while it streams. Finished blocks are printed once, and only the last is redrawn."""

import time
from collections.abc import Generator
from contextlib import closing

from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from foredraft.cli.chatting.dialect import PARSER
from foredraft.data.printable import printable
from foredraft.results import Piece, Result

_REDRAW_SECONDS = 0.08


def show_markdown(pieces: Generator[Piece, None, None], shown: list[str]) -> Result | None:
    """Do what `show_stream` does, on a terminal."""
    console, unfinished, result, drawn = Console(), "", None, 0.0
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    try:
        with closing(pieces):
            for piece in pieces:
                shown.append(piece.text)
                unfinished, result = unfinished + printable(piece.text.replace("\r", "")), piece.result
                if time.monotonic() - drawn > _REDRAW_SECONDS:
                    live.start()
                    finished, unfinished = _split(unfinished)
                    # The cursor cannot go back above the screen, so only the end of a tall block is drawn.
                    lines = console.render_lines(_markdown(unfinished), pad=False)[2 - console.height :]
                    live.update(SegmentLines(lines, new_lines=True), refresh=not finished)
                    if finished:
                        console.print(_markdown(finished), "")
                    drawn = time.monotonic()
    finally:
        live.stop()
        if shown:
            console.print(_markdown(unfinished))
    return result


def _split(text: str) -> tuple[str, str]:
    """Split before the last block whose first line is whole. Half a line could still turn out to be a list's item."""
    lines = text.split("\n")
    starts = [token.map[0] for token in PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    cut = starts[-1] if starts else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


def _markdown(text: str) -> Markdown:
    """A single line break is kept, as a poem or an address needs."""
    markdown = Markdown("", code_theme="ansi_dark")
    markdown.parsed = PARSER.parse(text)
    for token in (child for block in markdown.parsed for child in block.children or ()):
        token.type = "hardbreak" if token.type == "softbreak" else token.type
    return markdown
