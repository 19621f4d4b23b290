"""`chat` in a pseudo-terminal, whose screen is drawn by a terminal emulator."""

import io
import json
import os
import sys
import time

import pexpect
import pyte
import pytest

from foredraft.cli.chatting import markdown
from foredraft.results import Piece

ALT_ENTER, UP, CTRL_C, CTRL_D = "\x1b\r", "\x1b[A", "\x03", "\x04"


class Terminal:
    def __init__(self, model, cache, *options):
        self.screen = pyte.Screen(120, 200)
        self._stream = pyte.Stream(self.screen)
        arguments = ["-m", "foredraft", "chat", "--model", model, "--method", "plain", "--logit-bias", "122=100"]
        self.child = pexpect.spawn(
            sys.executable,
            [*map(str, arguments), *options],
            env=os.environ | {"TERM": "xterm", "FOREDRAFT_CACHE": str(cache)},
            dimensions=(self.screen.lines, self.screen.columns),
            encoding="utf-8",
        )
        self.screen.write_process_input = self.child.send
        self.type("", until="Ctrl-D leaves]\n>")

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).rstrip()

    def type(self, keys, *, until):
        """Type, and wait until the screen ends as `until` does."""
        self.child.send(keys)
        deadline = time.monotonic() + 60
        while not self.text.endswith(until):
            assert time.monotonic() < deadline, self.text
            self.child.expect([r"(?s).+", pexpect.TIMEOUT], timeout=1)
            self._stream.feed("" if self.child.after is pexpect.TIMEOUT else self.child.after)

    def saved(self, path):
        self.type(f"/save {path}\r", until=f"{path.name}]\n>")
        return [message["content"] for message in json.loads(path.read_text())["messages"]]

    def leave(self):
        self.child.send(CTRL_D)
        self.child.expect(pexpect.EOF)
        return self.child.wait()


@pytest.fixture
def start(cli_model, tmp_path):
    terminals = []
    yield lambda *options: terminals.append(Terminal(cli_model, tmp_path, *options)) or terminals[-1]
    for terminal in terminals:
        terminal.child.close(force=True)


@pytest.mark.slow
def test_typing_pasting_and_history(start, tmp_path):
    terminal = start("--max-tokens", "3")
    for keys, shown in [
        ("\x1b[200~one\r\r/exit\x1b[201~", "/exit"),
        (f"two{ALT_ENTER}2", "  2"),
        ("three\\\r3", "  3"),
        ('"""four\r4"""', '  4"""'),
    ]:
        terminal.type(keys, until=shown)
        terminal.type("\r", until="]\n>")
    terminal.type("half a line", until="half a line")
    terminal.type(CTRL_C, until="\n>")
    terminal.type("/nonsense\r", until="sends it as a message]\n>")
    turns = ["one\n\n/exit", "two\n2", "three\n3", "four\n4"]
    assert terminal.saved(tmp_path / "a.json") == [text for turn in turns for text in (turn, "zzz")]
    assert terminal.leave() == 0

    start().type(UP * 2, until="> /nonsense")
    assert (tmp_path / "chat/history").stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_a_reply_and_the_chat_remembers_it(start, tmp_path):
    terminal = start("--ignore-eos", "--no-markdown")
    terminal.type("x" * 100 + "\r", until="zzz")
    terminal.type(CTRL_C, until="[stopped]\n>")
    question, reply = terminal.saved(tmp_path / "a.json")
    assert (question, set(reply)) == ("x" * 100, {"z"})


def on_screen(monkeypatch, pieces):
    output, screen = io.StringIO(), pyte.HistoryScreen(60, 8)
    console = markdown.Console(file=output, force_terminal=True, force_interactive=True, width=60, height=8)
    monkeypatch.setattr(markdown, "Console", lambda: console)
    monkeypatch.setattr(markdown, "_REDRAW_SECONDS", -1)
    markdown.show_markdown((Piece(index=0, text=text, token_ids=[], from_draft=False) for text in pieces), [])
    monkeypatch.undo()
    pyte.Stream(screen).feed(output.getvalue().replace("\n", "\r\n"))
    above = ["".join(line[column].data for column in range(60)) for line in screen.history.top]
    return [line.rstrip() for line in [*above, *screen.display] if line.strip()]


def test_markdown_looks_the_same_however_it_arrives(monkeypatch):
    code = "".join(f"x = {number}\n" for number in range(12))
    text = f"<think>\nHm.\n</think>\n\nA **bold** [red]word\x1b[2J\nline\n\n1. one\n\n2. two\n\n```\n{code}\n```\nEnd."
    whole = on_screen(monkeypatch, [text])
    assert on_screen(monkeypatch, text) == whole
    assert whole[:3] == ["<think>", "Hm.", "</think>"]
    assert whole[3].startswith("A bold [red]word")
    assert sum("x = " in line for line in whole) == 12
