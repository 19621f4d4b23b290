"""`generate` with a file of prompts: columns, templates and the file of results."""

import json
import shutil
from pathlib import Path

import pytest
from tiny import save_tiny_model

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
    for foreign in ("my notes", '{"format": "csv"}', '{"format": 1, "messages": []}', '{"format": 2'):
        out.write_text(foreign)
        assert "was not written by this command" in batch("--column", "id", "--out", out).err
        assert out.read_text() == foreign


@pytest.mark.parametrize("row", ["Total,,", "3,,French"])
def test_a_row_without_a_prompt_is_refused_under_a_template(batch, tmp_path, row):
    (tmp_path / "in.csv").write_text(f"{TABLE}{row}\n")
    assert "line 5: the prompt is empty" in batch("--prompt-template", "{id}: {review text}").err
    assert batch("--prompt-template", "{id}: {review text|}").status == 0


def test_a_run_is_known_by_all_that_can_change_a_line(batch, cli_model, tmp_path):
    model, out = shutil.copytree(cli_model, tmp_path / "model"), tmp_path / "out.jsonl"
    options = ["--column", "id", "--out", out, "--model", model, "--temperature", 1]
    smc = ["--method", "smc", "--draft", cli_model]
    assert batch(*options, *smc).status == 0
    assert "answered already" in batch(*options, *smc, "--threads", 1).err
    for other in ([], [*smc, "--draft-tokens", 2], [*smc, "--draft", save_tiny_model(tmp_path / "other", seed=5)]):
        assert "has other settings" in batch(*options, *other).err
    out.unlink()
    batch(*options)
    (model / "model.safetensors").touch()
    assert "answered already" in batch(*options, "--method", "lookup").err
    for other in (smc, ["--max-context", 256], ["--device", "reference"]):
        assert "has other settings" in batch(*options, *other).err
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-2] + bytes([weights[-2] ^ 1]) + weights[-1:])
    assert "has other settings" in batch(*options).err


def test_a_file_of_an_earlier_release_goes_on_as_it_began(command, tmp_path, monkeypatch):
    release = Path(__file__).parents[1] / "release/0.1.0+c4563d1"
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(release / "model")
    arguments = json.loads((release / "record.json").read_text())["commands"]["answers.jsonl"].split()
    arguments += ["--prompts", release / "prompts.txt", "--out", out := tmp_path / "out.jsonl"]
    stored = (release / "answers.jsonl").read_text().splitlines(keepends=True)
    out.write_text("".join(stored[:4]).replace('"exact": true', '"exact": false'))
    assert "has other settings" in command(*arguments).err
    out.write_text("".join(stored[:4]))
    assert "has other settings" in command(*arguments, "--method", "smc", "--draft", "model").err
    assert "an earlier release began" in command(*arguments).err
    assert answers(out.read_text()) == answers("".join(stored))
    assert "has other settings" in command(*arguments, "--max-context", 99).err
