"""Shows a reply as Markdown while it streams. Finished blocks are printed once, and only the last is redrawn."""

import time
from collections.abc import Generator
from contextlib import closing

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import SegmentLines

from foredraft.data.printable import printable
from foredraft.results import Piece, Result

_REDRAW_SECONDS = 0.08
# Rich would hide HTML, and with it a model's <think> section, so HTML is left as text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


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
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
    cut = starts[-1] if starts else 0
    return "\n".join(lines[:cut]), "\n".join(lines[cut:])


def _markdown(text: str) -> Markdown:
    """A single line break is kept, as a poem or an address needs."""
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _PARSER.parse(text)
    _prepare(markdown.parsed)
    return markdown


def _prepare(tokens: list[Token]) -> None:
    """The parser decodes entities and the escapes of an address, which can bring control characters back."""
    for token in tokens:
        token.type = "hardbreak" if token.type == "softbreak" else token.type
        token.content = printable(token.content)
        token.attrs = {name: printable(each) if isinstance(each, str) else each for name, each in token.attrs.items()}
        _prepare(token.children or [])
