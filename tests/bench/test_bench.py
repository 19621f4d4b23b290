"""The schedule, the results folder and the tables, with mock peers as contenders."""

import json
import threading

import pytest

from foredraft.bench.contender import Attempt, Reply, arrival_delays, play
from foredraft.bench.store import Case
from foredraft.data.files import locked
from foredraft.data.journal import Journal


def peers(**servers):
    return [word for name, server in servers.items() for word in ("--peer", f"{name}={server.url}")]


def last_message(body):
    return body["messages"][-1]["content"]


def test_contenders_take_turns_in_rotating_order_after_a_warm_up(serve, bench):
    heard = []

    def listener(name):
        return serve(before_reply=lambda body: heard.append((name, last_message(body).split()[0])))

    summary = bench.summary(*peers(a=listener("a"), b=listener("b")), "--repeats", 2)
    assert heard[4:14] == [
        *[("a", "Name"), ("b", "Name")],
        *[("a", "one"), ("b", "one")],
        *[("b", "red"), ("b", "blue"), ("a", "red"), ("a", "blue")],
        *[("a", "a"), ("b", "a")],
    ]
    assert ["".join(case["attempts"]) for case in bench.cases()] == ["ab", "ba"] * 3
    assert [(row["cases"], row["replies"], row["tokens"]) for row in summary["rows"]] == [(6, 8, 40)] * 2
    assert summary == json.loads((bench.folder / "results.json").read_text())


def test_groups_are_full_and_run_together(serve, bench):
    together = threading.Barrier(4, timeout=20)

    def meet(body):
        if body["max_tokens"] > 1 and len(body["messages"]) == 1:
            together.wait()

    server = serve(before_reply=meet)
    summary = bench.summary(*peers(a=server), "--concurrency", 4)
    assert [case["prompts"] for case in bench.cases()] == [[0, 1, 2, 0]]
    assert {body["seed"] for body in server.bodies[-5:]} == {0, 1, 2, 3}
    assert "copies" in bench.err
    assert "copies" in summary["notes"][0]


def test_every_contender_gets_the_same_arrivals(serve, bench, monkeypatch):
    heard = []

    def listen(ask, prompts, delays, sampling):
        heard.append(delays)
        return play(ask, prompts, delays, sampling)

    monkeypatch.setattr("foredraft.bench.peer.play", listen)
    lines = bench(*peers(a=serve(), b=serve()), "--rate", 500, "--seed", 7).out.splitlines()
    assert heard == [[0, 0, 0]] * 2 + [arrival_delays(3, 500, 7)] * 2  # the warm-up, and one case of all the prompts
    assert "Concurrency 3, arriving at 500 a second (cases: 1)" in lines
    assert "With so few replies (4), a p99 is about the slowest one." in lines


def test_a_timeline_needs_a_method(serve, bench):
    assert "cannot see inside a peer" in bench.error(*peers(a=serve()), "--timeline")


def test_the_table_shows_differences_and_keeps_names_as_text(serve, bench):
    contenders = peers(a=serve(), **{"[red]\x1b:cat:": serve(prefix="x")})
    lines = bench(*contenders, "--concurrency", "2,1").out.splitlines()
    assert next(line for line in lines if line.startswith("a ")).split()[-1] == "4/4"
    assert next(line for line in lines if line.startswith("[red]\\x1b:cat: ")).split()[-1] == "0/4"
    assert {"Concurrency 1 (cases: 3)", "Concurrency 2 (cases: 2)", "By category, concurrency 1"} <= set(lines)


def test_a_prompt_that_one_refuses_is_skipped_for_all(serve, bench):
    roomy = serve()
    summary = bench.summary(*peers(small=serve(most_words=10), roomy=roomy))
    assert [case["prompts"] for case in bench.cases()] == [[0], [1]]
    assert bench.err.index("skipping 1 of 3") < bench.err.index("case 1 of 2")
    assert "12 tokens exceed" in summary["notes"][0]
    assert not any(last_message(body).startswith("a b c") for body in roomy.bodies)


def test_a_later_turn_that_is_refused_costs_only_its_case(serve, bench):
    summary = bench.summary(*peers(a=serve(most_words=6)))
    assert summary["rows"][0]["cases"] == 1
    assert "8 tokens exceed" in summary["notes"][1]


def test_no_usable_prompt_is_an_error(serve, bench):
    assert "no prompt can be measured" in bench.error(*peers(a=serve(most_words=1)))


def test_a_run_resumes_after_its_peer_dies(serve, bench):
    server = serve(before_reply=lambda body: last_message(body).startswith("blue"))
    assert "does not answer" in bench.error(*peers(a=server))
    [first] = bench.cases()
    del server.before_reply
    bench(*peers(a=server))
    assert bench.cases()[0] == first
    assert [case["prompts"] for case in bench.cases()] == [[0], [1], [2]]


@pytest.mark.parametrize("lost", [1, 30, 10**6])
def test_a_torn_last_line_is_measured_again(serve, bench, lost):
    contenders = peers(a=serve())
    bench(*contenders)
    path = bench.folder / "cases.jsonl"
    path.write_bytes(path.read_bytes()[:-lost])
    bench(*contenders)
    assert [case["prompts"] for case in bench.cases()] == [[0], [1], [2]]


def test_a_finished_run_is_reported_again_without_its_contenders(serve, bench):
    a, b = serve(), serve()
    bench(*peers(a=a, b=b))
    a.key = b.key = "no more requests"
    summary = bench.summary(*peers(a=a, b=b), "--baseline", "b")
    assert summary["rows"][1]["decode"]["ratio"] == {"value": 1, "spread": 0}


def test_another_runs_folder_is_refused_and_left_alone(serve, bench, prompt_file):
    server = serve()
    contenders = peers(a=server)
    bench(*contenders)
    (bench.folder / "cases.jsonl").write_text(json.dumps(bench.cases()[0]) + "\n")
    before = {path: path.read_bytes() for path in bench.folder.iterdir()}
    assert "max_tokens was 128, is now 5" in bench.error(*contenders, "--max-tokens", 5)
    server.models = ("another",)
    assert "model was 'mock-model', is now 'another'" in bench.error(*contenders)
    prompt_file.write_text("other prompts")
    assert "prompts" in bench.error(*contenders)
    assert {path: path.read_bytes() for path in bench.folder.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("run.json", lambda text: text.replace('"format": 1', '"format": 2'), "format 2"),
        ("run.json", lambda text: text[:50], "damaged"),
        ("cases.jsonl", lambda text: text.replace("sent", "lost", 1), "line 1 is damaged"),
        ("cases.jsonl", lambda text: text.replace('"a":', '"b":', 1), "cases.jsonl, line 1 is damaged"),
    ],
)
def test_a_damaged_folder_is_refused(serve, bench, name, edit, message):
    contenders = peers(a=serve())
    bench(*contenders)
    (bench.folder / name).write_text(edit((bench.folder / name).read_text()))
    assert message in bench.error(*contenders)


def test_half_a_surrogate_pair_from_a_peer_can_be_read_back(tmp_path):
    attempt = Attempt([[Reply(sent=0, arrivals=[1], text="\ud83d", prompt_tokens=1)]])
    case = Case(concurrency=1, repeat=0, prompts=[0], attempts={"a": attempt})
    Journal(tmp_path / "cases.jsonl", Case).add(case)
    assert Journal(tmp_path / "cases.jsonl", Case).records == [case]


def test_a_folder_in_use_or_with_other_results_is_refused(serve, bench):
    server = serve()
    with locked(bench.folder):
        assert "Another run is using" in bench.error(*peers(a=server))
    (bench.folder / "results.json").write_text("mine")
    assert "already has a results.json" in bench.error(*peers(a=server))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "fastest"], "no method 'fastest'"),
        (["--method", "chain,depth=3"], "no setting 'depth'"),
        (["--method", "chain,draft_tokens=many"], "draft_tokens must be an integer"),
        (["--method", "chain,rows=3"], "settings of tree"),
        (["--method", "plain", "--method", "auto,name=plain"], "two contenders"),
        (["--peer", "a=127.0.0.1"], "a name and a URL"),
        (["--peer", "a=http://127.0.0.1:port"], "a name and a URL"),
        (["--peer", "a=http://me:secret@127.0.0.1"], "no password"),
        (["--baseline", "nobody"], "not a contender"),
        (["--concurrency", "1,0"], "--concurrency must be"),
        (["--method", "chain,overlap=maybe"], "overlap must be true or false"),
        (["--method", "minedraft,overlap=off"], "cannot be switched off"),
        (["--rate", "0"], "--rate must be"),
        (["--rate", "nan"], "--rate must be"),
        (["--rate", "2", "--concurrency", "1"], "raise --concurrency"),
        (["--limit", "0"], "--limit must be"),
        (["--repeats", "0"], "--repeats must be"),
        (["--temperature", "nan"], "temperature must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(bench, arguments, message):
    assert message in bench.error("--model", "absent", *arguments)
    assert not bench.folder.exists()
