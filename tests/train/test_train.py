"""`foredraft train` as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from engines import greedy, outcome
from safetensors.torch import load_file, save_file
from tiny import EOS_TOKEN_ID
from training import train, train_arguments

from foredraft import LLM, ForedraftError
from foredraft.cli import run
from foredraft.data.files import locked
from foredraft.data.prompts import read_examples
from foredraft.train.ablation.__main__ import compare
from foredraft.train.data import build_corpus
from foredraft.train.data.corpus import Corpus
from foredraft.train.settings import parse_duration
from foredraft.train.trainer import loop

SHORT = ("--method", "d2sd", "--epochs", 0.8)


def record(folder):
    return json.loads((folder / "config.json").read_text())["foredraft"]


def same_weights(one, other):
    return all(
        (one / name).read_bytes() == (other / name).read_bytes()
        for name in ("model.safetensors", "second/model.safetensors")
    )


@pytest.fixture(autouse=True)
def registering_nothing(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", "off")


@pytest.fixture(scope="module")
def unbroken(stranger, tmp_path_factory):
    """For a tiny Qwen3."""
    return train(stranger, tmp_path_factory.mktemp("unbroken") / "out", *SHORT)


def test_a_run_learns_and_says_how(target, trained):
    first, second = record(trained), record(trained / "second")
    assert (first["format"], first["target"]["name"], first["training"]["held_out"]) == (1, str(target), 8)
    assert second["training"]["tokens_per_step"] > first["training"]["tokens_per_step"] > 1.1
    losses = json.loads((trained / "history.json").read_text())["losses"]
    assert losses[-1][2] < 0.8 * losses[0][2]
    assert (trained / "model.safetensors").stat().st_mode == (trained / "config.json").stat().st_mode
    assert (trained / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_qwen3_drafter_loads_and_changes_no_text(stranger, unbroken):
    plain, drafted = (
        LLM(stranger, **settings).generate("a", greedy(40)) for settings in ({"method": "plain"}, {"draft": unbroken})
    )
    assert outcome(drafted[0]) == outcome(plain[0])


@pytest.mark.slow
def test_one_reply_can_be_learnt_by_heart(target, tmp_path):
    out = train(target, tmp_path / "out", "--epochs", 250, "--learning-rate", 0.004, prompts=2)
    [entry], _ = Corpus(out / "work/data").split()
    llm = LLM(target, method="dflash", draft=out, draft_tokens=5)
    [result] = llm.generate([entry.tokens()[: entry.reply_start].tolist()], greedy(entry.reply_length))
    assert result.stats.tokens_per_step > 4.5


@pytest.mark.slow
def test_a_kill_at_any_write_resumes_to_the_same_weights(stranger, unbroken, tmp_path, monkeypatch, capsys):
    """Every run gets one more file onto the disk, and dies with the next half written."""
    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(loop, "_EVALUATION_POINTS", ())
    replace, deaths = os.replace, 0

    def dying(partial, path):
        nonlocal allowed
        allowed -= bool(
            deaths < 3
            or "shard" in str(path)
            or str(path).endswith(("dflash.safetensors", "d2sd.safetensors", "out/config.json"))
        )
        if allowed < 0:
            os.truncate(partial, os.path.getsize(partial) // 2)
            raise KeyboardInterrupt
        replace(partial, path)

    monkeypatch.setattr(os, "replace", dying)
    for deaths in range(40):  # noqa: B007
        allowed = 1
        if run(train_arguments(stranger, tmp_path / "out", *SHORT)) == 0:
            break
    assert 8 < deaths < 39
    assert same_weights(tmp_path / "out", unbroken)
    assert "Disk needed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_kill_and_then_two_processes(stranger, tmp_path):
    """The processes meet through a file, since PyTorch's own meeting place listens on every interface."""
    arguments = train_arguments(stranger, tmp_path / "out", *SHORT)
    with subprocess.Popen([sys.executable, "-m", "foredraft", *arguments], stderr=subprocess.PIPE, text=True) as lone:
        assert any(line.startswith("Generating") for line in lone.stderr)
        lone.send_signal(signal.SIGKILL)

    script = f"""
import os, torch
from foredraft import cli
from foredraft.train import pipeline
torch.distributed.init_process_group("gloo", "file://{tmp_path}/meeting", rank=int(os.environ["RANK"]), world_size=2)
def fit(student, *rest, fit=pipeline.fit):
    history = fit(student, *rest)
    torch.save(student.state_dict(), "{tmp_path}/weights" + os.environ["RANK"])
    return history
pipeline.fit = fit
cli.main()
"""
    shared = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            env=shared | {"RANK": rank, "LOCAL_RANK": rank},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert ["tokens per step" in output for output in outputs] == [True, False]
    assert record(tmp_path / "out")["training"]["processes"] == 2
    assert [entry.number for entry in Corpus(tmp_path / "out/work/data").entries] == list(range(40))
    one, other = (torch.load(tmp_path / f"weights{rank}") for rank in "01")
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_init_carries_on_and_shares_the_data(target, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(build_corpus, "generate_replies", None)
    extra = ("--init", trained, "--data", trained / "work/data", "--epochs", 0.1, "--bits", 8, "--method", "d2sd")
    out = train(target, tmp_path / "out", *extra, prompts=80)
    for part in (".", "second"):
        before, after = (record(folder / part)["training"]["tokens_per_step"] for folder in (trained, out))
        assert after == pytest.approx(before, abs=0.06)
    assert load_file(out / "model.safetensors")["fc.weight"].dtype == torch.int8
    question = [{"role": "user", "content": "question 1"}]
    assert LLM(target, method="d2sd", draft=out, draft_tokens=5).chat(question, greedy(60))[0].stats.accepted


@pytest.mark.parametrize("regenerate", [False, True])
def test_a_file_may_bring_its_own_replies(target, tmp_path, regenerate):
    path = tmp_path / "own.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"q{i}", "response": "my reply"}) + "\n" for i in range(12)))
    out = train(target, tmp_path / "out", "--prompts", path, "--epochs", 1, *["--regenerate"] * regenerate)
    own = [
        [entry.tokens()[entry.reply_start :].tolist() == [*b"my reply", EOS_TOKEN_ID] for entry in entries]
        for entries in Corpus(out / "work/data").split()
    ]
    assert own == [[not regenerate] * 10, [False] * 2]


USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Hi", "input": "", "Output": "Hello"}, ([USER], "Hello")),
        ({"question": "Hi", "answer": "42"}, ([USER], None)),
        ({"prompt": "Hi", "completion": " "}, ([USER], None)),
        ({"prompt": "Hi", "reply": 4}, ([USER], "4")),
        ({"prompt": [USER], "completion": [REPLY]}, ([USER], "Hello")),
        ({"messages": [USER, REPLY, USER, REPLY]}, ([USER, REPLY, USER], "Hello")),
        ({"messages": [USER, REPLY, USER]}, ([USER, REPLY, USER], None)),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}, ([USER], "Hello")),
        ({"turns": ["Hi", "Again"]}, ([USER], None)),
    ],
)
def test_where_replies_are_found(tmp_path, record, expected):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert read_examples(tmp_path / "a.jsonl") == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("limit", [("--disk", 0.00001), ("--time", "0.001s")], ids=str)
def test_a_limit_ends_generation_early(target, tmp_path, limit):
    out = train(target, tmp_path / "out", "--epochs", 0.2, *limit, prompts=600)
    assert 1 < record(out)["training"]["replies"] < 150


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        (("--method", "chain"), "nothing to train"),
        (("--time", "5"), "with its unit"),
        (("--epochs", "nan"), "--epochs"),
        (("--bits", 4), "--bits"),
        (("--block-size", 1), "--block-size"),
        (("--init", "bundled"), "none is bundled"),
        (("--init", "x", "--layers", 3), "drop --layers"),
        (("--prompts", "missing.txt"), "missing.txt"),
        (("--max-context", 20), "raise --max-context"),
        (("--disk", 1e9), "are free"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_anything_is_written(target, tmp_path, capsys, extra, named):
    assert run(train_arguments(target, tmp_path / "out", *extra)) == 1
    assert named in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_folder_is_resumed_only_as_it_was_begun(target, stranger, unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "out")

    def error(model, folder, *extra, **sizes):
        assert run(train_arguments(model, folder, *SHORT, *extra, **sizes)) == 1
        return capsys.readouterr().err

    assert "seed = 0, not 1" in error(stranger, out, "--seed", 1)
    assert "max_tokens = 40, not 41" in error(stranger, out, "--max-tokens", 41)
    assert "prompts = " in error(stranger, out, prompts=41)
    assert "the model's" in error(target, out)
    assert "is not empty" in error(stranger, out / "second")
    (out / "mine/work").mkdir(parents=True)
    (out / "mine/config.json").write_text("{}")
    assert "is not empty" in error(stranger, out / "mine")
    with locked(out / "work"):
        assert "Another run" in error(stranger, out)
    assert same_weights(train(stranger, out, *SHORT), unbroken)

    (out / "second/config.json").unlink()
    (out / "work/d2sd.safetensors").write_text("torn")
    assert "d2sd.safetensors is damaged; delete it" in error(stranger, out)
    (out / "work/d2sd.safetensors").unlink()
    [shard] = (out / "work/data").glob("shard*")
    os.truncate(shard, 999)
    assert f"{shard.name} is damaged" in error(stranger, out)
    save_file({"stray": torch.zeros(1)}, shard)
    assert f"{shard.name} is damaged" in error(stranger, out)
    shard.unlink()
    assert same_weights(train(stranger, out, *SHORT), unbroken)
    os.truncate(out / "model.safetensors", 999)
    assert "model.safetensors is damaged" in error(stranger, out)
    (out / "work/run.json").write_text('{"format": 3}')
    assert "format 3" in error(stranger, out)


def test_durations():
    assert list(map(parse_duration, ["90s", "45 min", "1.5H", "1h30m", "2 hours"])) == [90, 2700, 5400, 5400, 7200]
    for text in ("", "0s", "-1h", "1x", "h"):
        with pytest.raises(ForedraftError, match="--time"):
            parse_duration(text)


def test_the_ablations_verify_equal_rows(target, trained, capsys):
    compare(str(target), trained.with_name("80-prompts.txt"), str(trained), 12, 40, 0.0, [8])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-6:]]
    chain, *others = (float(row[1]) for row in rows)
    assert [row[2] for row in rows] == ["5.0 |"] + ["8.0 |"] * 5
    assert max(others) > chain > 1


def test_the_ablations_reuse_a_drafter_that_has_no_second(target, trained, tmp_path, capsys):
    alone = shutil.copytree(trained, tmp_path / "alone", ignore=shutil.ignore_patterns("second", "work"))
    compare(str(target), trained.with_name("80-prompts.txt"), str(alone), 4, 20, 0.0, [8])
    rows = {cells[0]: cells[1:] for line in capsys.readouterr().out.splitlines() if (cells := line[2:-2].split(" | "))}
    assert rows["D²SD"] == rows["First drafter as the second"]


def test_flexdrafts_ablations_trade_rows_for_tokens(deep, flexed, capsys):
    prompts = flexed.with_name("80-prompts.txt")
    compare(str(deep), prompts, str(flexed), 12, 40, 0.0, [8], "flexdraft", [str(flexed)])
    rows = {cells[0]: cells[1:] for line in capsys.readouterr().out.splitlines() if (cells := line[2:-2].split(" | "))}
    chain, selective, tree = (list(map(float, rows[name])) for name in ("Chain", "Chain, threshold 0.1", "Tree of 8"))
    assert selective[1] < chain[1] < tree[1] == 8
    assert 1 < selective[0] <= chain[0] < tree[0]
    assert rows[str(flexed)] == rows["Chain"]
