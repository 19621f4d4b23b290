"""`generate` with a file of prompts: columns, templates and the file of results."""

import json

import pytest

from foredraft import SamplingParams

TABLE = "id,Review text,language\n7,good,French\n8,bad {x},German\n9,fine,Dutch\n"


@pytest.fixture
def batch(command, cli_model, tmp_path):
    (tmp_path / "in.csv").write_text(TABLE)
    common = ["--model", cli_model, "--method", "plain", "--max-context", 512, "--temperature", 0, "--max-tokens", 6]
    return lambda *arguments: command("generate", *common, "--prompts", tmp_path / "in.csv", *arguments)


def answers(text):
    return [(each["prompt"], each["index"], each["text"]) for each in map(json.loads, text.splitlines())]


@pytest.mark.parametrize(
    ("options", "second"),
    [
        (["--column", "review_text"], "bad {x}"),
        (
            ["--prompt-template", 'In {language}, as {"a": 1}, {{b}}: {Review text}'],
            'In German, as {"a": 1}, {b}: bad {x}',
        ),
    ],
)
def test_the_prompt_is_made_from_columns_and_the_row_is_carried(batch, library, options, second):
    record = json.loads(batch("--json", "--raw", *options).out.splitlines()[1])
    (expected,) = library.generate(second, SamplingParams(temperature=0, max_tokens=6))
    assert (record["token_ids"], record["stats"]["prompt_tokens"]) == (expected.token_ids, len(second))
    assert record["input"] == {"id": "8", "Review text": "bad {x}", "language": "German"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--prompt-template", "{id} {tongue}"], "line 2: there is no column 'tongue' among ['id', 'review_text'"),
        (["--prompt-template", "none"], "names no column"),
        (["--column", "tongue"], "'tongue'"),
        (["--column", "id", "--out", "a.csv"], "name it a.jsonl"),
    ],
)
def test_a_mistake_is_named(batch, options, message):
    status, out, err = batch(*options)
    assert (status, out) == (1, "")
    assert message in err


def test_a_run_resumes_from_wherever_it_was_cut(batch, tmp_path):
    out = tmp_path / "out.jsonl"
    options = ["--column", "language", "--out", out, "-n", 2]
    assert batch(*options)[:2] == (0, "")
    whole = out.read_text()
    assert [answer[:2] for answer in answers(whole)] == [(prompt, index) for prompt in range(3) for index in range(2)]
    ends = [len(whole) - len(whole.split("\n", lines)[-1]) for lines in range(4)]
    for cut in (*ends, *(end + 5 for end in ends), len(whole) - 1):
        out.write_text(whole[:cut])
        assert batch(*options).status == 0
        assert answers(out.read_text()) == answers(whole)
    assert "answered already" in batch(*options).err


def test_a_file_of_other_results_is_left_as_it_is(batch, tmp_path):
    out = tmp_path / "out.jsonl"
    batch("--column", "language", "--out", out)
    before = out.read_bytes()
    assert "another prompt or other settings" in batch("--column", "id", "--out", out).err
    assert "another prompt or other settings" in batch("--column", "language", "--out", out, "--seed", 1).err
    assert "other settings" in batch("--column", "language", "--out", out, "--kv-cache-dtype", "int8").err
    assert "answered already" in batch("--column", "language", "--out", out, "--kv-cache-dtype", "fp16").err
    assert out.read_bytes() == before
    out.write_text("my notes")
    assert "was not written by this command" in batch("--column", "id", "--out", out).err
    assert out.read_text() == "my notes"
