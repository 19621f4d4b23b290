"""The block drafters that add convolutions, sliding windows and heads, against their oracle."""

import numpy as np
import pytest
from block_layouts import LAYOUTS, Oracle, record_scores, save_layout, score_errors
from engines import assert_idle, greedy

from foredraft import LLM


@pytest.mark.parametrize("name", ["dflash2", "speculators-dspark"])
def test_a_batch_of_blocks_has_the_oracles_scores(target, tmp_path, name):
    layout, devices = LAYOUTS[name], {"device": "cpu", "draft_device": "cuda", "cuda_graphs": True}
    llm = LLM(target, method="dflash", draft=save_layout(tmp_path, layout), draft_tokens=5, cache_tokens=256, **devices)
    blocks = record_scores(llm, 5)
    llm.generate(["a prompt that is longer than the sliding window", "short"], greedy(7))
    assert np.max(score_errors(Oracle(target, tmp_path, layout), blocks)) < 0.2  # bf16
    assert_idle(llm)
