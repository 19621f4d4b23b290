"""Reads a person's entries from a terminal. A paste is one entry, however many lines it has."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from foredraft.checkpoints.packed import cache_folder
from foredraft.cli.terminal import notify

_QUOTES = '"""'


def typed_entries() -> Iterator[str]:
    """The prompt is drawn on standard error, so that redirected replies stay clean."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    keys.add("enter", filter=~is_searching)(_enter)
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation="  ",
        history=_history(),
        key_bindings=keys,
        output=create_output(sys.stderr),
    )
    notify("[/help lists the commands, Ctrl-C stops a reply, and Ctrl-D leaves]")
    while True:
        try:
            text = session.prompt()
        except KeyboardInterrupt:
            if not session.default_buffer.text:
                notify("[Ctrl-D or /exit leaves]")
            continue
        except EOFError:
            return
        yield text.rstrip()[len(_QUOTES) : -len(_QUOTES)].strip("\n") if _is_quoted(text) else text


def _enter(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.text.startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
        buffer.newline(copy_margin=False)
    elif buffer.document.text_before_cursor.endswith("\\"):
        buffer.delete_before_cursor()
        buffer.newline(copy_margin=False)
    else:
        buffer.validate_and_handle()


def _is_quoted(text: str) -> bool:
    return text.startswith(_QUOTES) and text.rstrip().endswith(_QUOTES) and text.count(_QUOTES) == 2


def _history() -> History:
    """Entries are kept across runs in a file that only their author can read, unless the cache is off or read-only."""
    if folder := cache_folder("chat"):
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "history").touch(mode=0o600)
            (folder / "history").chmod(0o600)
            return FileHistory(folder / "history")
    return InMemoryHistory()
