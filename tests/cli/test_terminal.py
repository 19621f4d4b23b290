import sys
from types import SimpleNamespace

import pytest

from foredraft.cli.chatting.markdown import show_markdown
from foredraft.cli.terminal import check_decoded, write
from foredraft.data.printable import printable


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


@pytest.mark.parametrize(
    "reply",
    [
        "<http://a.example/%1B[2J>",
        "| a |\n|---|\n| <http://a.example/%C2%9B2J> |",
        "![<http://a/%1B[2J>](b)",
        "\x1b[2J",
    ],
)
def test_markdown_decodes_no_control_character(capsys, reply):
    show_markdown((SimpleNamespace(text=text, result=None) for text in [reply]), [])
    out = capsys.readouterr().out
    assert "2J" in out
    assert out == printable(out)


@pytest.mark.parametrize(
    "text",
    [
        "x**2 + y**2 and (a+b)*(c+d)*(e)",
        r"C:\Users\_tmp\*.txt, **/*.py and src/*/*.c",
        r"__init__, *args, **kwargs, a[i](x), \(x_1\) and &lt;",
        "123\n+ 456\n>>> x\n[1]: https://example.com",
        "| P(A|B) | b |\n|---|---|\n| c|d|e | f |",
    ],
)
def test_markdown_loses_no_character_of_a_formula_or_a_path(capsys, text):
    show_markdown((SimpleNamespace(text=each, result=None) for each in [f"**Bold:** *so*\n\n{text}"]), [])
    assert capsys.readouterr().out.split() == ["Bold:", "so", *text.split()]


def test_utf8_survives_an_ascii_locale():
    assert check_decoded("the prompt", "你好".encode().decode("ascii", "surrogateescape")) == "你好"
