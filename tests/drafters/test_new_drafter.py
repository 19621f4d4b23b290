"""docs/new-drafter.md, followed to the letter."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from engines import assert_idle, engine_of, greedy, outcome

from foredraft import LLM, ForedraftError, StructuredOutputsParams, drafters
from foredraft.cli import run
from foredraft.drafters.base import Drafter
from foredraft.drafters.blocks import DFlashProposer
from foredraft.drafters.small_model import DraftModelRunner
from foredraft.methods import METHODS, Method

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/pairs.py"
FILE, ROW = re.findall(r"```python\n(.*?)```", (ROOT / "docs/new-drafter.md").read_text(), re.DOTALL)

PROMPTS = ["a", "the cat and the dog and the cat and the", "0123456789" * 25]
# A random model repeats itself only when it is pushed to.
SETTINGS = [
    greedy(80, frequency_penalty=-1.0, logprobs=2),
    greedy(80, temperature=1, seed=1, logit_bias=dict.fromkeys(b"abc", 20)),
    greedy(60, ignore_eos=False, structured_outputs=StructuredOutputsParams(regex="(a[bc]d){15}")),
]
CASES = [prompt for prompt in PROMPTS for _ in SETTINGS], SETTINGS * len(PROMPTS)


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """The file among the drafters, and the page's row in the table."""
    shutil.copy(EXAMPLE, tmp_path)
    monkeypatch.setattr(drafters, "__path__", [*drafters.__path__, str(tmp_path)])
    row = eval(ROW, {"Method": Method})
    monkeypatch.setitem(METHODS, row.name, row)
    yield row.name
    sys.modules.pop(row.drafter.partition(":")[0], None)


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


def test_the_command_takes_it_and_the_engine_chooses_how_much_to_draft(target, pairs, plain, capsys):
    options = f"--method {pairs} --raw --json --max-tokens 80 --temperature 0 --frequency-penalty -1 --ignore-eos"
    assert run(["generate", "-m", str(target), *options.split(), PROMPTS[0]]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["token_ids"] == list(plain[0][1])
    assert result["stats"]["accepted"] > 5


def test_it_refuses_a_model_that_it_would_not_use(target, pairs):
    with pytest.raises(ForedraftError, match="uses no draft model"):
        LLM(target, method=pairs, draft=target)


class Keeper(Drafter):
    def __init__(self, model):
        self.model = model


@pytest.mark.parametrize(
    ("flag", "draft", "kind"), [("small_model", "target", DraftModelRunner), ("block_model", "trained", DFlashProposer)]
)
def test_a_row_that_asks_for_a_model_gets_it(target, request, monkeypatch, flag, draft, kind):
    monkeypatch.setattr(drafters, "Keeper", Keeper, raising=False)
    monkeypatch.setitem(METHODS, "own", Method(name="own", drafter="foredraft.drafters:Keeper", **{flag: True}))
    with LLM(target, method="own", draft=request.getfixturevalue(draft)) as llm:
        drafter = engine_of(llm).speculation.drafter
    assert (type(drafter), type(drafter.model)) == (Keeper, kind)
    with pytest.raises(ForedraftError, match="needs a sampled chain"):
        LLM(target, method="own", acceptance="rejection")
