"""What only a real process shows: imports, signals, pipes, terminals and locales."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from tiny import save_tiny_model

FOREDRAFT = [sys.executable, "-m", "foredraft"]
ENDLESS = ["--method", "plain", "--ignore-eos", "--logit-bias", "122=100"]  # "zzz...", until the context is full
PATIENCE = 60


@contextmanager
def started(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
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
        (["models", "--help"], "packed"),
        (["pull", "--help"], "Download"),
        (["rm", "--help"], "Remove"),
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


@pytest.mark.slow
def test_a_killed_run_resumes_with_no_row_lost_or_doubled(cli_model, command, tmp_path):
    file, out = tmp_path / "prompts.txt", tmp_path / "answers.jsonl"
    file.write_text("".join(f"Hi {number}\n" for number in range(600)))
    arguments = ["generate", "--prompts", file, "--out", out, "--max-tokens", 30, "--model", cli_model, *ENDLESS]
    with started(*arguments) as process:
        while not (out.exists() and out.stat().st_size):
            assert process.poll() is None
            time.sleep(0.002)
    before = out.read_bytes().splitlines()[:-1]
    assert len(before) < 599
    assert command(*arguments).status == 0
    after = out.read_bytes().splitlines()
    assert after[: len(before)] == before
    assert [json.loads(line)["prompt"] for line in after] == list(range(600))


@pytest.mark.slow
def test_piped_text_goes_before_the_prompt_however_slow_it_is(cli_model):
    arguments = ["generate", "Hi", "--raw", "--json", "--max-tokens", 1, "--model", cli_model, *ENDLESS]
    with started(*arguments, stdin=subprocess.PIPE) as process:
        read_until(process.stderr, b"waiting for standard input")
        out, _ = process.communicate(b"A text.\n", timeout=PATIENCE)
    assert json.loads(out)["stats"]["prompt_tokens"] == len("A text.\n\nHi")


def test_a_traceback_or_a_stray_log_record_does_not_command_the_terminal():
    script = (
        "import logging; from foredraft.cli.terminal import configure_output; configure_output(); "
        "logging.getLogger('other').warning(chr(27)); raise ValueError(chr(27))"
    )
    err = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr
    assert (err.count("\\x1b"), "\x1b" in err) == (2, False)


def test_the_cache_is_sized_to_fit_under_ulimit(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=1 << 23)  # A full context would take 2 GB or more.
    script = (
        "import psutil, resource, sys; from foredraft import LLM, SamplingParams; "
        "resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 10**9] * 2); "
        "print(LLM(sys.argv[1], method='plain').generate('a', SamplingParams(max_tokens=1))[0].stats.prompt_tokens)"
    )
    done = subprocess.run([sys.executable, "-c", script, model], capture_output=True, text=True, check=False)
    assert done.stdout == "1\n", done.stderr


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
