"""The block drafters that add convolutions, sliding windows and heads, against their oracle."""

import numpy as np
import pytest
from block_layouts import LAYOUTS, Oracle, save_layout, score_errors, whole_blocks
from blocks import Recorder
from engines import assert_idle, greedy

from foredraft import LLM, D2SDSettings, DFlashSettings

PROMPTS = ["a prompt that is longer than the sliding window", "short"]


@pytest.mark.parametrize("name", ["dflash2", "speculators-dspark"])
def test_a_batch_of_blocks_has_the_oracles_scores(target, tmp_path, name):
    layout, devices = LAYOUTS[name], {"device": "cpu", "draft_device": "cuda", "cuda_graphs": False}
    llm = LLM(target, method="dflash", draft=save_layout(tmp_path, layout), draft_tokens=5, cache_tokens=256, **devices)
    recorder = Recorder(llm)
    llm.generate(PROMPTS, greedy(7))
    assert np.max(score_errors(Oracle(target, tmp_path, layout), whole_blocks(recorder.first, 5))) < 0.2  # bf16
    assert_idle(llm)


@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("speculators-dflash", D2SDSettings(branches=2, width=2)),
        ("deepspec-dspark", D2SDSettings(branches=2)),
        ("dflash2", DFlashSettings(width=2)),
    ],
    ids=["no head", "markov", "selector"],
)
def test_graphs_draft_what_the_host_does(target, tmp_path, name, method):
    """The bias leaves two tokens, so that even a random drafter is often right."""
    draft, params = (
        save_layout(tmp_path, LAYOUTS[name]),
        greedy(8, temperature=4, seed=1, logit_bias={98: 100, 100: 100}),
    )
    settings = {"method": method, "draft": draft, "draft_tokens": 2, "cache_tokens": 1024}
    with LLM(target, device="cuda", cuda_graphs=True, **settings) as llm:
        ours = llm.generate(PROMPTS, params)
        assert_idle(llm)
    theirs = LLM(target, device="cpu", **settings).generate(PROMPTS, params)
    assert [(each.token_ids, each.stats.steps) for each in ours] == [
        (each.token_ids, each.stats.steps) for each in theirs
    ]
    assert name == "dflash2" or all(each.stats.accepted for each in ours)  # A selector may leave both tokens out.
