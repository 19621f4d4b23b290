"""`foredraft train` with only a model and a folder: its own prompts, its warning, and its verdict."""

import json
import shutil
from dataclasses import replace

import pytest
from engines import greedy, outcome
from tiny import save_tiny_model
from training import train_arguments

from foredraft import LLM, SamplingParams
from foredraft.cli import run
from foredraft.drafters.loading.registered import register
from foredraft.train import verdict
from foredraft.train.data import generate, own_prompts
from foredraft.train.data.corpus import Corpus

OPENING = "<|im_start|>user\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def default_drafter(model, **settings):
    with LLM(model, **settings) as llm:
        return llm._runtime.describe()["draft"]


def without_prompts(model, out, *extra):
    arguments = train_arguments(model, out, "--epochs", 0.2, *extra)
    at = arguments.index("--prompts")
    return arguments[:at] + arguments[at + 2 :]


@pytest.mark.slow
def test_the_model_writes_its_own_prompts_and_a_killed_run_keeps_them(target, tmp_path, monkeypatch, capsys):
    out, add = tmp_path / "out", own_prompts.Journal.add
    monkeypatch.setattr(own_prompts, "_MOST_BATCHES", 2)

    def add_and_interrupt(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(own_prompts.Journal, "add", add_and_interrupt)
        assert run(without_prompts(target, out)) == 130
    first_line = (path := out / "work/data/prompts.jsonl").read_text()
    assert run(without_prompts(target, out)) == 0
    assert path.read_text().startswith(first_line)

    batches = [json.loads(line)["prompts"] for line in path.read_text().splitlines()]
    plain = LLM(target, method="plain")
    continuations = plain.generate(OPENING, SamplingParams(n=64, max_tokens=40, temperature=1, seed=1))
    assert batches[1] == [result.text.strip() for result in continuations if result.text.strip()]
    written = {tuple(plain._runtime.encode([{"role": "user", "content": each}])) for each in batches[0] + batches[1]}
    answered = {tuple(entry.tokens()[: entry.reply_start].tolist()) for entry in Corpus(path.parent).entries}
    assert answered == written

    monkeypatch.setattr(own_prompts, "_MOST_BATCHES", 3)
    assert run(without_prompts(target, out)) == 0
    assert len(path.read_text().splitlines()) == 2


def test_a_larger_batch_writes_the_same_prompts_in_fewer_rounds(target, tmp_path, monkeypatch):
    lines = []
    for batch, rounds in ((64, 2), (128, 1)):
        monkeypatch.setattr(generate, "CPU_BATCH", batch)
        monkeypatch.setattr(own_prompts, "_MOST_BATCHES", rounds)
        assert run(without_prompts(target, tmp_path / str(batch), "--max-tokens", 6)) == 0
        text = (tmp_path / str(batch) / "work/data/prompts.jsonl").read_text()
        lines.append([json.loads(line)["prompts"] for line in text.splitlines()])
    assert lines[1] == [lines[0][0] + lines[0][1]]


def test_data_from_prompt_files_needs_those_files(target, trained, tmp_path, capsys):
    assert run(without_prompts(target, tmp_path / "out", "--data", trained / "work/data")) == 1
    assert "give the same --prompts" in capsys.readouterr().err


def test_the_warning_names_the_time_that_would_do():
    """Three quarters of the time train at 586 blocks a second."""
    assert "--time 8m" in verdict.time_warning(180, 79_000)
    assert verdict.time_warning(8 * 60, 211_000) is None


def test_a_short_run_is_warned_before_it_generates(target, tmp_path, capsys):
    run(train_arguments(target, tmp_path / "out", "--time", "0.2s"))
    assert capsys.readouterr().err.index("too short to help") < 40


@pytest.mark.parametrize(("after", "helps"), [(1.5, True), (1.22, False)])
def test_auto_chooses_a_drafter_only_if_it_helped(target, trained, tmp_path, monkeypatch, capsys, after, helps):
    out, timed = shutil.copytree(trained, tmp_path / "out"), []
    register(out)  # An earlier verdict must not stand, nor make the drafter its own baseline.

    def time(config, prompts, max_tokens, time=verdict._time):
        timed.append(timing := time(config, prompts, max_tokens))
        return replace(timing, speedup=after if config.draft else 1.2)

    monkeypatch.setattr(verdict, "_time", time)
    options = ["--method", "d2sd", "--epochs", 8, "--learning-rate", 0.004]
    assert run(train_arguments(target, out, *options, prompts=80)) == 0
    said = capsys.readouterr().out
    assert [timing.drafter for timing in timed] == [None, str(out)]
    assert f"{after:.2f}x plain's speed with this drafter, and at 1.20x with lookup alone" in said
    assert "on 8 of the held-out replies" in said
    assert "for 6 held-out replies of up to 40 tokens, one at a time, on cpu" in said
    assert ("Use it with" in said, "does not help" in said) == (helps, not helps)
    assert default_drafter(target) == (str(out) if helps else None)


def test_the_verdict_names_the_drafter_that_auto_had(target, trained, tmp_path, capsys):
    register(rival := shutil.copytree(trained, tmp_path / "rival", ignore=shutil.ignore_patterns("work")))
    options = ["--data", trained / "work/data", "--epochs", 0.1]
    assert run(train_arguments(target, tmp_path / "out", *options, prompts=80)) == 0
    assert f"x with its default drafter, {rival}." in capsys.readouterr().out


def test_a_registered_drafter_serves_only_its_own_weights_and_methods(target, trained, tmp_path, cache, caplog):
    register(folder := shutil.copytree(trained, tmp_path / "drafter", ignore=shutil.ignore_patterns("work")))
    (cache / "drafters/damaged.json").write_text("{")
    [drafted], [plain] = (LLM(target, method=method).generate("a", greedy(20)) for method in ("d2sd", "plain"))
    assert outcome(drafted) == outcome(plain)
    assert default_drafter(target) == str(folder)
    assert default_drafter(target, method="lookup") is None
    assert default_drafter(save_tiny_model(tmp_path / "tuned", seed=5)) is None
    shutil.rmtree(folder)
    assert default_drafter(target) is None
    assert not caplog.records
