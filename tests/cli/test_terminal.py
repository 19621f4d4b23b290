import sys

import pytest

from foredraft.cli.terminal import check_decoded, printable, write


def test_control_characters_are_spelled_out():
    assert printable("a\x1b]0;title\x07\x9b2J\r\tb\n[red]é") == "a\\x1b]0;title\\x07\\x9b2J\\x0d\tb\n[red]é"


@pytest.mark.parametrize(
    ("terminal", "environment", "expected"),
    [
        (True, {}, "\x1b[32mdraft\\x1b\x1b[0m own"),
        (True, {"NO_COLOR": "1"}, "draft\\x1b own"),
        (True, {"TERM": "dumb"}, "draft\\x1b own"),
        (False, {}, "draft\x1b own"),
    ],
)
def test_only_a_terminal_gets_colour_and_escaping(capsys, monkeypatch, terminal, environment, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | environment).items():
        monkeypatch.setenv(name, value)
    write("draft\x1b", from_draft=True)
    write(" own")
    assert capsys.readouterr().out == expected


def test_utf8_survives_an_ascii_locale():
    assert check_decoded("the prompt", "你好".encode().decode("ascii", "surrogateescape")) == "你好"
