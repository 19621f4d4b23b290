"""The drafters of docs/extending.md, followed to the letter."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from engines import assert_idle, engine_of, greedy, outcome

from foredraft import LLM, ForedraftError, StructuredOutputsParams
from foredraft.cli import run
from foredraft.drafters.base import Drafter
from foredraft.drafters.block.dflash.runner import DFlashRunner
from foredraft.drafters.block.drafter import BlockDrafter
from foredraft.drafters.small.drafter import TreeDrafter
from foredraft.drafters.small.runner import DraftModelRunner
from foredraft.methods import METHODS, Method

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/pairs.py"
PAGE = (ROOT / "docs/extending.md").read_text()
FILE, ROW = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

PROMPTS = ["a", "the cat and the dog and the cat and the", "0123456789" * 25]
# A random model repeats itself only when it is pushed to.
SETTINGS = [
    greedy(80, frequency_penalty=-1.0, logprobs=2),
    greedy(80, temperature=1, seed=1, logit_bias=dict.fromkeys(b"abc", 20)),
    greedy(60, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="(a[bc]d){15}")),
]
CASES = [prompt for prompt in PROMPTS for _ in SETTINGS], SETTINGS * len(PROMPTS)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A current folder that holds the example and is not on Python's path."""
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("pairs", None)


@pytest.fixture
def pairs():
    return f"{EXAMPLE}:PairDrafter"


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, method="plain") as llm:
        return list(map(outcome, llm.generate(*CASES)))


def test_the_page_shows_the_file():
    assert EXAMPLE.read_text() == FILE


@pytest.mark.parametrize(
    "settings",
    [{"draft_tokens": 4}, {"draft_tokens": 4, "overlap": True}, {"draft_tokens": 4, "cache_tokens": 400}],
    ids=["batched", "overlapped", "preempted"],
)
def test_its_drafts_are_kept_and_the_text_is_plain(target, pairs, plain, settings):
    with LLM(target, method=pairs, **settings) as llm:
        results = llm.generate(*CASES)
        assert type(engine_of(llm).speculation.drafter).__name__ == "PairDrafter"
        assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in settings)
        assert_idle(llm)
    assert list(map(outcome, results)) == plain
    assert all(result.stats.accepted > 5 for result in results)
    assert any(result.stats.accepted < result.stats.drafted for result in results)


def test_the_example_with_a_model_drafts_and_the_text_is_plain(target, plain):
    [method] = re.findall(r"--method (\S+:SureDrafter)", PAGE)
    with LLM(target, method=f"{ROOT}/{method}", draft=target, draft_tokens=4) as llm:
        results = llm.generate(*CASES)
        assert_idle(llm)
    assert list(map(outcome, results)) == plain
    assert all(result.stats.accepted > 5 for result in results)
    assert any(result.stats.accepted > result.stats.steps for result in results)


@pytest.mark.parametrize(("base", "draft"), [(TreeDrafter, "target"), (BlockDrafter, "trained")])
def test_a_class_derived_from_one_that_grows_arrays_drafts(target, plain, request, base, draft):
    class Wide(base):
        def __init__(self, model):
            super().__init__(model, width=2)

    with LLM(target, method=Wide, draft=request.getfixturevalue(draft), draft_tokens=2) as llm:
        results = llm.generate(*CASES)
    assert list(map(outcome, results)) == plain
    assert all(result.stats.drafted > result.stats.steps for result in results)


def test_the_command_takes_it_and_the_engine_chooses_how_much_to_draft(target, pairs, plain, capsys):
    options = f"--method {pairs} --raw --json --max-tokens 80 --temperature 0 --frequency-penalty -1 --ignore-eos"
    assert run(["generate", "-m", str(target), *options.split(), PROMPTS[0]]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["token_ids"] == list(plain[0][1])
    assert result["stats"]["accepted"] > 5


def test_it_refuses_a_model_that_it_would_not_use(target, pairs):
    with pytest.raises(ForedraftError, match="uses no draft model"):
        LLM(target, method=pairs, draft=target)


@pytest.mark.parametrize("form", ["module", "file", "class", "instance", "row"])
def test_every_way_to_name_it(target, plain, monkeypatch, form):
    own = runpy.run_path(str(EXAMPLE))["PairDrafter"]
    monkeypatch.setitem(METHODS, "pairs", eval(ROW, {"Method": Method}))
    ways = {"module": "pairs:PairDrafter", "file": "pairs.py:PairDrafter", "class": own, "instance": own()}
    with LLM(target, method=ways.get(form, "pairs"), draft_tokens=4) as llm:
        [result] = llm.generate(PROMPTS[0], SETTINGS[0])
        assert (engine_of(llm).speculation.drafter is ways["instance"]) == (form == "instance")
    assert outcome(result) == plain[0]
    assert result.stats.accepted > 5


HEADER = "from foredraft.drafters.base import Drafter\n"


@pytest.mark.parametrize(
    ("method", "code", "cause"),
    [
        ("pairs", "", "or a drafter of your own as module:Class"),
        ("pairs:", "", "module:Class or file.py:Class"),
        ("nowhere:Own", "", "no module 'nowhere'"),
        ("nowhere.py:Own", "", "no file nowhere.py"),
        ("pairs:Own", "", "pairs defines no Own"),
        ("pairs:Counter", "", "not a drafter"),
        (3, "", "not a drafter"),
        ("own.py:Own", "\nimport nowhere", "ModuleNotFoundError at .*own.py:2: No module named 'nowhere'"),
        ("own.py:Own", "class (", "SyntaxError.*own.py, line 1"),
        ("own.py:Own", HEADER + "class Own(Drafter):\n def __init__(self, size): ...", "Constructing Own.*'size'"),
    ],
)
def test_a_mistake_is_named_in_one_line(target, method, code, cause):
    Path("own.py").write_text(code)
    with pytest.raises(ForedraftError, match=cause) as caught:
        LLM(target, method=method)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("kind", "draft", "runner"), [("small_model", "target", DraftModelRunner), ("dflash", "trained", DFlashRunner)]
)
def test_a_class_that_asks_for_a_model_gets_it(target, request, kind, draft, runner):
    class Keeper(Drafter):
        draft_kind = kind

        def __init__(self, model):
            self.model = model

    with LLM(target, method=Keeper, draft=request.getfixturevalue(draft)) as llm:
        drafter = engine_of(llm).speculation.drafter
    assert (type(drafter), type(drafter.model)) == (Keeper, runner)
    with pytest.raises(ForedraftError, match="needs a sampled chain"):
        LLM(target, method=Keeper, acceptance="rejection")
