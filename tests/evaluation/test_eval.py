"""`foredraft eval`, on local files and tiny models. The questions are made up."""

import csv
import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from gguf_files import convert
from scipy.stats import binomtest
from tiny import save_context_free_model, save_tiny_model

from foredraft import ForedraftError
from foredraft.cli import run
from foredraft.evaluation.documents import read_documents
from foredraft.evaluation.sandbox import runs_to_its_end
from foredraft.evaluation.scores import paired_difference, proportion
from foredraft.evaluation.settings import TASKS
from foredraft.runtime.core import Runtime

SUMS = [{"question": f"What is {number} + 1?", "answer": f"Count on.\n#### {number + 1}"} for number in range(4, 16)]
RULES = [
    {"key": 1, "prompt": "No commas.", "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]},
    {
        "key": 2,
        "prompt": "Say three words or more, with no comma.",
        "instruction_id_list": ["length_constraints:number_words", "punctuation:no_comma"],
        "kwargs": [{"relation": "at least", "num_words": 3}, {}],
    },
]
CODE = [
    {
        "prompt": f'def {name}(x):\n    """Do it."""\n',
        "entry_point": name,
        "test": f"def check(candidate):\n    assert candidate(3) == {value}\n",
    }
    for name, value in (("double", 6), ("square", 9))
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """With an untrained sentence splitter, so that NLTK downloads nothing."""
    folder = tmp_path_factory.mktemp("tasks")
    (punkt := folder / "tokenizers/punkt_tab/english").mkdir(parents=True)
    for name in ("collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab"):
        (punkt / name).touch()
    for name, records in {"gsm8k": SUMS, "ifeval": RULES, "humaneval": CODE}.items():
        (folder / name).write_text("".join(json.dumps(record) + "\n" for record in records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NLTK_DATA", str(folder))
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        yield folder


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A target that mostly says 7, and a drafter that mostly says 8."""
    chances = ([0] * ord("7") + [share, 1 - share] for share in (0.9, 0.2))
    return [save_context_free_model(tmp_path_factory.mktemp("digits"), each) for each in chances]


def exam(name, file, shots=0):
    from foredraft.evaluation.harness import Exam

    return Exam(name, file, None, shots)


def arguments(files, model, draft, out, *extra):
    task = [] if "--task" in extra else ["--task", f"gsm8k={files / 'gsm8k'}"]
    return list(map(str, ["eval", "-m", model, "--draft", draft, "--out", out, "--threads", 1, *task, *extra]))


def test_lm_evals_scorers_mark_the_replies(files):
    sums, rules, code = (exam(name, files / name) for name in TASKS)
    assert sums.questions[0].messages == [
        {"role": "user", "content": "Q: What is 4 + 1?\nA: Let's think step by step."}
    ]
    assert sums.grade(["4 + 1 = 5.", "6, or 7", "$7", *[""] * 9])[:4] == [True, False, True, False]
    assert rules.grade(["Yes, sir", "one two three"]) == [False, True]
    assert rules.grade(["Yes", "one two"]) == [True, False]
    assert code.questions[0].opening.endswith('"""Do it."""')
    assert code.grade(["    return 2 * x\n```\nThat is all."] * 2) == [True, False]


def test_worked_examples_come_as_earlier_turns(files):
    sums = exam("gsm8k", files / "gsm8k", shots=2)
    messages = sums.questions[0].messages
    assert [message["role"] for message in messages] == ["user", "assistant", "user", "assistant", "user"]
    assert messages[1]["content"].endswith("The answer is 6.")
    assert messages[-1]["content"] == "Q: What is 4 + 1?\nA:"
    assert sums.grade(["The answer is 5.", *[""] * 11])[:2] == [True, False]


@pytest.mark.slow
def test_accuracy_and_speed_side_by_side(files, digits, tmp_path, capsys):
    (tmp_path / "sevens").write_text(json.dumps([{"question": f"q{n}", "answer": "#### 777"} for n in range(60)]))
    papers = ["smc,particles=1,guard=0", "smc,particles=16,threshold=0.9,guard=0"]
    methods = ["plain", "chain", *papers, "smc,particles=1", f"plain,model={digits[1]},name=d"]
    options = ["--task", f"gsm8k={tmp_path / 'sevens'}", "--max-tokens", 3, "--temperature", 1, "--timed", 4]
    command = arguments(files, *digits, tmp_path / "out", *options, *(f"--method={each}" for each in methods))
    assert run([*command, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    plain, chain, one, many, guarded, drafter = scores["rows"]
    assert [row["exact"] for row in scores["rows"]] == [True, True, False, False, False, True]
    assert guarded["accuracy"][0] >= plain["accuracy"][0]  # Only a drafted 7 passes the guard.
    for row, expected in ((plain, 0.9**3), (one, 0.9 * 0.2**2), (drafter, 0.2**3)):
        assert row["accuracy"][1] < expected < row["accuracy"][2]
    assert (chain["accuracy"], chain["difference"][0], plain["difference"]) == (plain["accuracy"], 0, None)
    assert one["difference"][2] < 0
    assert one["accuracy"][0] < many["accuracy"][0]
    assert [row["effective_sample_size"] for row in (one, guarded, plain)] == [1, 1, None]
    assert all(row["tokens_per_second"][0] > 0 and row["timed"] == 4 for row in scores["rows"])
    assert json.loads((tmp_path / "out/scores.json").read_text()) == scores
    assert (tmp_path / "out/scores.png").read_bytes().startswith(b"\x89PNG")
    assert run(command) == 0
    assert "smc,particles=16" in capsys.readouterr().out


def test_replies_are_not_reused_under_another_default_guard(files, target, stranger, tmp_path, monkeypatch):
    command = arguments(files, target, stranger, tmp_path, "--max-tokens", 4, "--limit", 2)
    for guard, lines in ((0.5, 4), (0.8, 6), (0.5, 6)):
        monkeypatch.setattr("foredraft.params.DEFAULT_GUARD", guard)
        assert run(command) == 0
        assert (tmp_path / "replies.jsonl").read_text().count("\n") == lines


def test_replies_are_not_reused_for_a_replaced_gguf_file(files, tmp_path):
    command = ["eval", "-m", tmp_path / "m.gguf", "--method", "plain", "--task", f"gsm8k={files / 'gsm8k'}"]
    command += ["--max-tokens", 2, "--limit", 1, "--out", tmp_path / "out"]
    for seed, lines in ((0, 1), (1, 2), (0, 2)):
        convert(save_tiny_model(tmp_path / "model", seed=seed), tmp_path / "m.gguf", "F16")
        assert run(list(map(str, command))) == 0
        assert (tmp_path / "out/replies.jsonl").read_text().count("\n") == lines
    (tmp_path / "out/scores.json").write_text("{}")
    assert (run(list(map(str, command))), (tmp_path / "out/scores.json").read_text()) == (1, "{}")


@pytest.mark.parametrize("name", ["scores.json", "scores.png", "replies.jsonl"])
def test_a_file_of_someone_elses_is_left_as_it_is(files, target, stranger, tmp_path, capsys, name):
    (tmp_path / name).write_text('{"mine": 1}')
    assert run(arguments(files, target, stranger, tmp_path)) == 1
    assert name in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: '{"mine": 1}'}


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_replies(files, target, stranger, tmp_path, monkeypatch):
    def texts(out):
        replies = map(json.loads, (out / "replies.jsonl").read_text().splitlines())
        return sorted((reply["contender"], reply["question"], reply["text"]) for reply in replies)

    options, path = ["--max-tokens", 200, "--timed", 3, "--concurrency", 2], tmp_path / "killed/replies.jsonl"
    command = arguments(files, target, stranger, path.parent, *options)
    with subprocess.Popen([sys.executable, "-m", "foredraft", *command], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and path.read_bytes().count(b"\n") >= 8):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    kept = path.read_bytes().count(b"\n")
    assert 8 <= kept < 24
    with path.open("a") as file:
        file.write('{"format": 1, "ke')
    asked, generate = [], Runtime.generate
    monkeypatch.setattr(Runtime, "generate", lambda *parts: (asked.append(1), generate(*parts))[1])
    assert run(command) == 0
    assert len(asked) == 24 - kept
    assert run(arguments(files, target, stranger, tmp_path / "whole", *options)) == 0
    assert texts(path.parent) == texts(tmp_path / "whole")
    asked.clear()
    assert run([*command, "--seed", "99", "--limit", "2"]) == 0  # other settings never get the old replies
    assert len(asked) == 4


def test_all_three_tasks_run_from_the_command(files, target, stranger, tmp_path, capsys):
    tasks = [part for name in TASKS for part in ("--task", f"{name}={files / name}")]
    command = arguments(files, target, stranger, tmp_path, *tasks, "--max-tokens", 8, "--limit", 2)
    assert run(command) == 1
    assert "--allow-code-execution" in capsys.readouterr().err
    assert run([*command, "--allow-code-execution"]) == 0
    shown = capsys.readouterr().out
    assert all(f"{name}: 2 questions" in shown for name in TASKS)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--task", "mmlu"], "one of gsm8k, ifeval, humaneval"),
        (["--task", "gsm8k=missing.jsonl"], "missing.jsonl"),
        (["--task", "gsm8k={files}/ifeval"], "line 1: question is missing"),
        (["--method", "chain,particles=2"], "settings of smc, not of chain"),
        (["--method", "smc,power=high"], "power must be a finite number"),
        (["--method", "smc,max_lag=4"], "guard=0"),
        (["--baseline", "tree"], "not a contender"),
        (["--max-context", "20"], "plain, gsm8k question 1: The prompt has"),
    ],
)
def test_refusals(files, target, stranger, tmp_path, capsys, extra, words):
    assert run(arguments(files, target, stranger, tmp_path, *(each.format(files=files) for each in extra))) == 1
    assert words in " ".join(capsys.readouterr().err.split())


def test_a_rule_that_the_scorer_does_not_know_is_refused_before_any_answering(files, tmp_path):
    (tmp_path / "rules").write_text(json.dumps(RULES[0] | {"instruction_id_list": ["be:nice"]}))
    with pytest.raises(ForedraftError, match=r"cannot grade.*be:nice"):
        exam("ifeval", tmp_path / "rules")


def test_a_spreadsheets_file_reads_like_the_original(files, tmp_path):
    with (tmp_path / "rules.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, delimiter=";")
        writer.writerows([[name.title() for name in RULES[0]], *(record.values() for record in RULES)])
    fields = TASKS["ifeval"].fields
    assert read_documents(tmp_path / "rules.csv", fields) == read_documents(files / "ifeval", fields)
    (tmp_path / "floats").write_text((files / "ifeval").read_text().replace(": 3}", ": 3.0}"))
    assert repr(read_documents(tmp_path / "floats", fields)) == repr(read_documents(files / "ifeval", fields))
    with (tmp_path / "code.csv").open("w", newline="") as file:  # a cell loses its last line break
        csv.writer(file).writerows([CODE[0], CODE[0].values()])
    assert exam("humaneval", tmp_path / "code.csv").grade(["    return x + x"]) == [True]


@pytest.mark.parametrize(
    "program",
    [
        "assert 1 == 2",
        "import sys; sys.exit(0)",
        "import os; os._exit(0)",
        "while True: print('x' * 999)",
        "input()",
        "def (",
        "open('big', 'wb').write(bytes(20 << 20))",
        pytest.param("x = bytearray(2 << 30)", marks=pytest.mark.skipif(sys.platform == "darwin", reason="no limit")),
    ],
)
def test_a_program_that_fails_or_oversteps_does_not_pass(program):
    assert not runs_to_its_end(program, seconds=1)


def test_a_program_sees_no_secrets_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    program = f"""
import os, subprocess, sys
assert "HF_TOKEN" not in os.environ and not os.listdir()
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
open({str(tmp_path / "left")!r}, "w").write(f"{{child.pid}} {{os.getcwd()}}")
"""
    assert runs_to_its_end(program)
    pid, folder = (tmp_path / "left").read_text().split(" ", 1)
    assert not os.path.exists(folder)
    _, alive = psutil.wait_procs([each for each in psutil.process_iter() if each.pid == int(pid)], timeout=2)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (37, 100), (60, 60)])
def test_the_interval_is_wilsons(hits, count):
    assert proportion(hits, count)[1:] == pytest.approx(binomtest(hits, count).proportion_ci(method="wilson"), abs=1e-6)


def test_a_paired_difference_rests_on_the_disagreements():
    own, other = [True] * 45 + [False] * 55, [False] * 15 + [True] * 35 + [False] * 50
    assert paired_difference(own, other) == pytest.approx((0.1, 0.0121, 0.1840), abs=1e-4)
    assert paired_difference(own, own) == pytest.approx((0, -0.0192, 0.0192), abs=1e-4)
