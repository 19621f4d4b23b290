"""Qwen3.5's MTP head and Gemma 4's assistant, against transformers."""

import numpy as np
import pytest
from eagles import record_nodes, runner_of
from engines import greedy, outcome
from logits import FP16_CACHE
from own_drafters import (
    add_mtp_head,
    assert_drafts_like,
    assistant_logits,
    mtp_logits,
    save_assistant,
    unquantise_drafters,
)
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError
from foredraft.drafters.state.mtp.shortlist import Shortlist
from foredraft.ops.rows import BLOCK_OUTPUTS


@pytest.fixture(autouse=True)
def unquantised(monkeypatch):
    unquantise_drafters(monkeypatch)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_mtp_head(tmp_path, family):
    target = add_mtp_head(save_tiny_model(tmp_path, family))
    assert_drafts_like(mtp_logits(target), target)


def test_auto_drafts_with_the_mtp_head_and_goes_without_one_that_was_not_saved(tmp_path, caplog):
    target = add_mtp_head(save_tiny_model(tmp_path, "qwen3_5_text"))
    llm = LLM(target, draft_tokens=2)
    nodes, [drafted] = record_nodes(llm), llm.generate("a", greedy(9))
    assert nodes
    path = target / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if not name.startswith("mtp.")}, path)
    assert outcome(LLM(target).generate("a", greedy(9))[0]) == outcome(drafted)
    assert "saved without that head" in caplog.text


def test_the_shortlist_follows_the_text_within_its_size():
    shortlist, rare = Shortlist(248_320), range(100_000, 240_000, BLOCK_OUTPUTS)
    shortlist.add([rare[0]])
    assert {0, rare[0] // BLOCK_OUTPUTS, 248_319 // BLOCK_OUTPUTS} < set(shortlist.blocks())
    shortlist.add(rare)
    assert len(shortlist.blocks()) == shortlist.most < 248_320 // BLOCK_OUTPUTS / 4
    assert [token // BLOCK_OUTPUTS in shortlist.blocks() for token in (rare[0], rare[-1])] == [False, True]


@pytest.mark.parametrize(("family", "clusters"), [("gemma4_text", 7), ("gemma4_unified_text", None)])
def test_the_assistant(tmp_path, family, clusters):
    target = save_tiny_model(tmp_path / "target", family)
    assistant = save_assistant(tmp_path / "assistant", target, clusters=clusters)
    assert_drafts_like(assistant_logits(target, assistant), target, draft=assistant)


def test_the_assistant_computes_only_the_clusters_that_it_chooses(tmp_path):
    size, chosen = 16 * BLOCK_OUTPUTS, 3
    target = save_tiny_model(tmp_path / "target", "gemma4_text", vocab_size=size, vocab_size_per_layer_input=size)
    assistant = save_assistant(tmp_path / "assistant", target, clusters=16, chosen=chosen, vocab_size=size)
    llm = LLM(target, method="tree", draft=assistant, draft_tokens=1)
    runner, rows = runner_of(llm), []
    read = runner.read
    runner.read = lambda *arguments: rows.append(read(*arguments)) or rows[-1]
    nodes = record_nodes(llm)
    llm.generate("the cat", greedy(6, logit_bias=dict.fromkeys(b"ab", 100)))
    expected = assistant_logits(target, assistant)
    assert len(nodes) == len(rows) > 2
    for (tokens, path, _), [row] in zip(nodes, rows, strict=True):
        theirs, computed = expected(tokens, path), np.isfinite(row)
        assert computed.sum() == chosen * BLOCK_OUTPUTS
        assert np.array_equal(computed, theirs > theirs.min())
        assert np.abs(row - theirs)[computed].max() < FP16_CACHE


def test_an_assistant_of_another_model_is_refused(tmp_path, target):
    assistant = save_assistant(tmp_path / "assistant", save_tiny_model(tmp_path / "own", "gemma4_text"))
    with pytest.raises(ForedraftError, match="needs a Gemma 4"):
        LLM(target, method="tree", draft=assistant)
    with pytest.raises(ForedraftError, match="heads do not suit"):
        LLM(save_tiny_model(tmp_path / "other", "gemma4_text", global_head_dim=32), method="tree", draft=assistant)
