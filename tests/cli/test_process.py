"""What only a real process shows: imports, signals, pipes, terminals and locales."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

FOREDRAFT = [sys.executable, "-m", "foredraft"]
ENDLESS = ["--method", "plain", "--ignore-eos", "--logit-bias", "122=100"]  # "zzz...", until the context is full
PATIENCE = 60


@contextmanager
def started(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FOREDRAFT, *map(str, arguments)], bufsize=0, **(pipes | options)) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(stream, ending):
    seen = b""
    while not seen.endswith(ending):
        byte = stream.read(1)
        assert byte, seen
        seen += byte
    return seen


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "generate"),
        (["--version"], "foredraft 0."),
        (["generate", "--help"], "Answer a prompt"),
        (["chat", "--help"], "/reset"),
        (["bench", "--help"], "Usage"),
        (["serve", "--help"], "--api-key"),
        (["train", "--help"], "Train a drafter"),
    ],
)
def test_help_needs_no_heavy_import(arguments, expected):
    traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*FOREDRAFT, *arguments], capture_output=True, text=True, env=traced, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert expected in done.stdout
    assert imported & {"typer", "torch", "transformers", "numpy"} == {"typer"}


def test_ctrl_c_while_the_engine_is_imported(cli_model):
    traced = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    with started("generate", "Hi", "--model", cli_model, *ENDLESS, env=traced) as process:
        read_until(process.stderr, b"numpy")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out, b"Traceback" in err) == (130, b"", False)


def test_ctrl_c_keeps_the_text_so_far(cli_model):
    with started("generate", "Hi", "--model", cli_model, *ENDLESS) as process:
        read_until(process.stdout, b"zzz")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out.lstrip(b"z"), err) == (130, b"\n", b"")


def test_ctrl_c_keeps_whole_results_of_a_file(cli_model, tmp_path):
    file = tmp_path / "prompts.txt"
    file.write_text("Hi\n" * 5000)
    with started(
        "generate", "--prompts", file, "--json", "--max-tokens", 50, "--model", cli_model, *ENDLESS
    ) as process:
        first = read_until(process.stdout, b"\n")
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=PATIENCE)
    numbers = [json.loads(line)["prompt"] for line in (first + out).splitlines()]
    assert (process.returncode, err) == (130, b"")
    assert numbers == list(range(len(numbers)))
    assert len(numbers) < 5000


def test_a_reader_that_leaves_ends_the_command_quietly(cli_model):
    with started("generate", "Hi", "--model", cli_model, *ENDLESS) as process:
        read_until(process.stdout, b"z")
        process.stdout.close()
        process.wait(PATIENCE)
        assert process.stderr.read() == b""


def test_text_passes_through_an_ascii_locale(cli_model):
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    with started(
        "generate", "é", "--choice", "你好", "--model", cli_model, "--method", "plain", env=ascii_only
    ) as process:
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, out) == (0, "你好\n".encode()), err


def test_ctrl_c_at_a_terminal_stops_a_reply_and_the_chat_remembers_it(cli_model, tmp_path):
    template = tmp_path / "template.jinja"  # It reports the history by refusing the second turn.
    template.write_text("{{ raise_exception('kept ' + messages[1].content[:3]) if messages[1:] else 'Hi' }}")
    keyboard, terminal = os.openpty()
    with started("chat", "--model", cli_model, "--chat-template", template, *ENDLESS, stdin=terminal) as process:
        os.write(keyboard, b"one\n")
        read_until(process.stdout, b"zzz")
        process.send_signal(signal.SIGINT)
        read_until(process.stderr, b"[stopped]\n")
        os.write(keyboard, b"two\n/exit\n")
        _, err = process.communicate(timeout=PATIENCE)
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert b"kept zzz" in err
