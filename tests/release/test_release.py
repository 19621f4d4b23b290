"""Today's code keeps the public interface of every release, and opens and resumes what each release stored.

record.py made the folders beside this file. If a test here fails, change the code and leave the folder as it is.
"""

import json
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from browsing import needs_browser, open_browser
from playwright.sync_api import expect
from release.interface import PARTS, exists, json_fields, run_command
from release.record import chat, conversations, count_accepted, pin_dates
from safetensors import safe_open
from safetensors.torch import load_file
from serving import serving

from foredraft import LLM, SamplingParams, drafters
from foredraft.methods import METHODS, Method

GREEDY = SamplingParams(max_tokens=20, temperature=0)

# Defaults that have changed on purpose. CUDA graphs are now on unless switched off; they change only the speed.
NEW_DEFAULTS = {"LLM(cuda_graphs=False)": "LLM(cuda_graphs=True)"} | {
    f"{command} --cuda-graphs: switch, default False": f"{command} --cuda-graphs: switch, default None"
    for command in ("bench", "chat", "eval", "generate", "serve")
}
# A GPU now gives the same text unless that is switched off.
NEW_DEFAULTS["LLM(row_invariant=False)"] = "LLM(row_invariant=True)"
NEW_DEFAULTS |= {
    f"{command} --row-invariant: switch, default False": f"{command} --row-invariant: switch, default None"
    for command in ("bench", "chat", "eval", "generate", "serve")
}
# The batch is as large as before on a CPU, and larger on a GPU.
NEW_DEFAULTS["LLM(max_batch=16)"] = "LLM(max_batch=None)"
NEW_DEFAULTS |= {
    f"{command} --max-batch: value, default 16": f"{command} --max-batch: value, default None"
    for command in ("chat", "generate", "serve")
}
# One caller's text does not speed up another's request, and the text of a message stays text.
NEW_DEFAULTS["LLM(lookup_memory=True)"] = "LLM(lookup_memory=False)"
NEW_DEFAULTS |= {f"LLM.{name}(parse_special=True)": f"LLM.{name}(parse_special=False)" for name in ("chat", "stream")}
# A training step is as large as before on a CPU, and larger on a GPU.
NEW_DEFAULTS["train --batch: value, default 384"] = "train --batch: value, default None"
# Without --prompts, the model now writes its own.
NEW_DEFAULTS["train requires ['--model', '--out', '--prompts']"] = "train requires ['--model', '--out']"


RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"


def releases_with(sample):
    folders = [folder for folder in RELEASES if (folder / sample).exists()]
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name, indirect=True)


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    """Runs each test in a copy of a release's folder, and returns the release's version."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    monkeypatch.setenv("FOREDRAFT_ISA", "portable")
    monkeypatch.setenv("FOREDRAFT_CACHE", "off")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    pin_dates()
    return request.param.name


def read(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def rerun(folder, *options):
    """Runs the command that wrote `folder` again. Options that are given twice take the later value."""
    return run_command(*read("record.json")["commands"][folder].split(), "--out", folder, *options)


def assert_includes(new, old, path=""):
    """Every value in the old JSON document is in the new one, which may have more keys."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys(), path
        for key in old:
            assert_includes(new[key], old[key], f"{path}.{key}")
    elif isinstance(old, list):
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_includes(*pair, f"{path}[{index}]")
    else:
        assert new == pytest.approx(old), path


def plain_texts():
    with LLM("model", method="plain", device="cpu") as llm:
        return [result.token_ids for result in llm.chat(conversations(), GREEDY)]


@pytest.mark.slow_unless(part=PARTS.keys() - {"environment"})
@pytest.mark.parametrize("part", [part for part in PARTS if part != "drafter_api"])
def test_the_interface_has_lost_nothing(part):
    expected = {NEW_DEFAULTS.get(line, line) for line in read("interface.json")[part]}
    assert sorted(expected - set(PARTS[part](Path("model")))) == []


def test_a_name_for_drafter_authors_still_exists_or_has_an_upgrade_step():
    lost = [name.removeprefix("foredraft.") for name in read("interface.json")["drafter_api"] if not exists(name)]
    assert [name for name in lost if f"`{name}`" not in CHANGELOG.read_text()] == []


# The first release's example needs the changelog's upgrade steps.
@pytest.mark.parametrize("release", RELEASES[1:], ids=lambda folder: folder.name, indirect=True)
def test_the_example_drafter_runs_unchanged(monkeypatch):
    """It is added as the release's manual said: a file among the drafters, and a row in the table."""
    shutil.copy("pairs.py.txt", "released_pairs.py")
    monkeypatch.setattr(drafters, "__path__", [*drafters.__path__, str(Path.cwd())])
    monkeypatch.setitem(METHODS, "pairs", Method(name="pairs", drafter="foredraft.drafters.released_pairs:PairDrafter"))
    repetitive = SamplingParams(max_tokens=60, temperature=0, frequency_penalty=-2, ignore_eos=True)
    with LLM("model", method="pairs", draft_tokens=3) as llm, LLM("model", method="plain") as plain:
        [result], [expected] = llm.generate("a", repetitive), plain.generate("a", repetitive)
    del sys.modules["foredraft.drafters.released_pairs"]
    assert result.token_ids == expected.token_ids
    assert result.stats.accepted > 10


def test_stored_drafters_know_their_target_and_draft_as_well_as_they_did(caplog):
    expected = plain_texts()
    for folder, recorded in read("record.json")["accepted"].items():
        accepted, texts = count_accepted(folder, Path(folder).name.split("-")[0])
        assert texts == expected
        assert accepted == pytest.approx(recorded, rel=0.05), folder
    assert not caplog.records


@pytest.mark.parametrize("method", ["dflash", "flexdraft"])
def test_a_saved_training_state_exports_the_drafter_that_it_did(method):
    rerun(f"training/{method}", "--epochs", 1)
    new, old = Path("training", method), Path("drafters", method)
    torch.testing.assert_close(load_file(new / "model.safetensors"), load_file(old / "model.safetensors"))
    assert read(new / "shortlist.json") == read(old / "shortlist.json")
    config = read(old / "config.json")
    for varying in ("foredraft", "tokens_per_step"):
        del config["foredraft"]["training"][varying]
    assert_includes(read(new / "config.json"), config)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash", "flexdraft"])
def test_half_done_training_resumes_where_it_stopped(method):
    data = {path: path.read_bytes() for path in Path("training/flexdraft/work/data").iterdir()}
    with safe_open(f"training/{method}/work/{method}.safetensors", "pt") as state:
        before = json.loads(state.metadata()["history"])
    rerun(f"training/{method}")
    after = read(f"training/{method}/history.json")
    assert after.keys() >= before.keys()
    assert after["steps"] > before["steps"]
    assert after["losses"][: len(before["losses"])] == before["losses"]
    assert after["loss"] < before["loss"]
    assert {path: path.read_bytes() for path in data} == data


def test_a_finished_benchmark_reports_the_same_figures():
    folder = Path("bench/finished")
    reports = {path: read(path) for path in [folder / "results.json", *folder.glob("timeline-*.json")]}
    cases = (folder / "cases.jsonl").read_bytes()
    for path in reports:
        path.unlink()
    assert_includes(json.loads(rerun("bench/finished")), reports[folder / "results.json"])
    for path, report in reports.items():
        assert_includes(read(path), report)
    assert (folder / "cases.jsonl").read_bytes() == cases


@pytest.mark.slow
def test_a_half_done_benchmark_resumes():
    """Cases are added only on the machine that began the run, so the stored run is given this machine's name."""
    rerun("bench/half-done", "--out", "fresh")
    run, [stored] = read("bench/half-done/run.json"), read_lines("bench/half-done/cases.jsonl")
    Path("bench/half-done/run.json").write_text(json.dumps(run | {"machine": read("fresh/run.json")["machine"]}))
    rerun("bench/half-done")
    kept, added = read_lines("bench/half-done/cases.jsonl")
    assert kept == stored
    assert added["prompts"] == [1]
    assert set(json_fields(added)) >= set(json_fields(stored))


def test_a_half_done_evaluation_resumes(release):
    stored, scores = read_lines("eval/replies.jsonl"), read("eval/scores.json")
    Path("eval/replies.jsonl").write_text("".join(f"{json.dumps(reply)}\n" for reply in stored[:-1]))
    assert set(json_fields(json.loads(rerun("eval")))) >= set(json_fields(scores))
    replies = read_lines("eval/replies.jsonl")
    assert replies[: len(stored) - 1] == stored[:-1]
    assert replies[-1].keys() >= stored[-1].keys()
    if release == version("foredraft"):  # Replies are filed by release, so a later one answers again.
        assert [reply["key"] for reply in replies[len(stored) - 1 :] if not reply["timed_on"]] == [stored[-1]["key"]]


@releases_with("answers.jsonl")
def test_a_half_done_file_of_answers_resumes():
    stored = Path("answers.jsonl").read_text().splitlines(keepends=True)
    Path("answers.jsonl").write_text("".join(stored[:-3]))
    rerun("answers.jsonl")
    resumed = Path("answers.jsonl").read_text().splitlines(keepends=True)
    assert (len(resumed), resumed[:-4]) == (len(stored), stored[:-4])
    assert set(json_fields(json.loads(resumed[-1]))) >= set(json_fields(json.loads(stored[-1])))


@releases_with("chat.json")
def test_a_saved_chat_goes_on():
    chat("/load chat.json", "And then?", "/save longer.json")
    *earlier, question, _ = read("longer.json")["messages"]
    assert (earlier, question["content"]) == (read("chat.json")["messages"], "And then?")


@releases_with("cache/drafters")
def test_a_registered_drafter_is_chosen(monkeypatch):
    monkeypatch.setenv("FOREDRAFT_CACHE", "cache")
    assert count_accepted(None, "dflash") == count_accepted("drafters/dflash", "dflash")


@needs_browser
@releases_with("page.json")
def test_the_page_shows_a_stored_conversation():
    stored = read("page.json")
    with serving(LLM("model", method="lookup", device="cpu")) as server, open_browser() as browser:
        (page := browser.new_page()).add_init_script(f"Object.assign(localStorage, {json.dumps(stored['storage'])})")
        page.goto(server.url)
        expect(page.locator(".turn")).to_have_text(stored["turns"])
        expect(page.get_by_label("Message")).to_have_value("Unsent")
