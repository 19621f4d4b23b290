"""EAGLE-3, an MTP head and an assistant, with the host a step ahead."""

import numpy as np
import pytest
from eagles import Paper, record_nodes, run_ahead, save_eagle_drafter
from engines import assert_idle, greedy
from own_drafters import add_mtp_head, assistant_logits, mtp_logits, save_assistant
from tiny import save_tiny_model

from foredraft import LLM

PROMPTS, PARAMS = ["q", "It ends beyond a page"], greedy(5, logit_bias=dict.fromkeys(b"ai", 100))


@pytest.fixture(params=["eagle3", "mtp", "assistant"])
def models(request, tmp_path):
    """The target, the draft model, and an independent function from tokens and a path to its logits."""
    if request.param == "eagle3":
        target, ids = save_tiny_model(tmp_path / "target"), {"eagle_aux_hidden_state_layer_ids": [1, 1, 2]}
        draft = save_eagle_drafter(tmp_path, "angelslim", layer_types=["sliding_attention"], sliding_window=9, **ids)
        return target, draft, Paper(target, draft, [1, 1, 2], window=9).logits
    if request.param == "mtp":
        target = add_mtp_head(save_tiny_model(tmp_path, "qwen3_5_text"))
        return target, target, mtp_logits(target)
    target = save_tiny_model(tmp_path / "target", "gemma4_text")
    draft = save_assistant(tmp_path / "assistant", target)
    return target, draft, assistant_logits(target, draft)


@pytest.mark.parametrize("graphs", [False, True])
def test_it_gives_the_plain_text_and_the_references_logits(models, graphs):
    """A graph cannot show its logits, so there the drafts must be accepted."""
    target, draft, expected = models
    settings = {"device": "cuda", "cache_tokens": 1024, "cuda_graphs": graphs}
    with run_ahead(LLM(target, method="tree", draft=draft, draft_tokens=2, **settings)) as llm:
        nodes = [] if graphs else record_nodes(llm)
        results = llm.generate(PROMPTS, PARAMS)
        llm.reset_prefix_cache()
        assert_idle(llm)
    plain = LLM(target, method="plain", device="cpu").generate(PROMPTS, PARAMS)
    assert [each.token_ids for each in results] == [each.token_ids for each in plain]
    assert any(each.stats.accepted for each in results)
    assert graphs or any(path for _, path, _ in nodes)
    for tokens, path, logits in nodes:
        theirs = expected(tokens, path)
        assert np.abs(logits - theirs).max() < 0.15 * theirs.std()  # bf16
