"""Qwen3.5's MTP head and Gemma 4's assistant, against transformers."""

import numpy as np
import pytest
from eagles import record_nodes, run_ahead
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
from padding import pad_like_a_gpu
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model

from foredraft import LLM, ForedraftError
from foredraft.drafters.state.mtp.shortlist import Shortlist
from foredraft.ops.arrays import Arrays
from foredraft.ops.rows import BLOCK_OUTPUTS


@pytest.fixture(autouse=True)
def unquantised(monkeypatch):
    unquantise_drafters(monkeypatch)


@pytest.fixture(params=["in turn", "ahead", "padded"])
def ahead(request, monkeypatch):
    if request.param == "padded":
        pad_like_a_gpu(monkeypatch)
    return request.param != "in turn"


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_mtp_head(tmp_path, family, ahead):
    target = add_mtp_head(save_tiny_model(tmp_path, family))
    assert_drafts_like(mtp_logits(target), target, ahead)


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
    shortlist, rare = Shortlist(Arrays(), 248_321), np.arange(100_000, 240_000, BLOCK_OUTPUTS)
    fixed = set(shortlist.listed()[1].tolist())
    assert (min(fixed - {-1}), max(fixed)) == (0, 248_320)
    shortlist.add(rare[:1])
    assert set(shortlist.listed()[1].tolist()) - fixed == set(range(rare[0], rare[1]))
    shortlist.add(rare)
    shortlist.add(rare[1:2])
    blocks, tokens = shortlist.listed()
    assert len(blocks) == shortlist.most < 248_320 // BLOCK_OUTPUTS / 4
    assert np.array_equal(tokens[::BLOCK_OUTPUTS], blocks * BLOCK_OUTPUTS)
    assert [token in tokens for token in rare[[0, 1, 2, -1]]] == [False, True, False, True]
    shortlist.forget()
    assert set(shortlist.listed()[1].tolist()) == fixed


def test_the_mtp_head_computes_the_tokens_of_recent_text_until_it_forgets_them(tmp_path, monkeypatch, ahead):
    monkeypatch.setattr("foredraft.drafters.state.mtp.shortlist._FIRST", 1)
    monkeypatch.setattr("foredraft.drafters.state.mtp.shortlist._LAST", 1)
    target = add_mtp_head(save_tiny_model(tmp_path, "qwen3_5_text"))
    llm, expected = LLM(target, method="tree", draft_tokens=2), mtp_logits(target)
    nodes = record_nodes(run_ahead(llm) if ahead else llm, whole=True)
    for own, other in ((100, 200), (200, 100)):
        llm.generate([[1, own, 2]], greedy(5, logit_bias={3: 100}))
        assert nodes
        for tokens, path, logits in nodes:
            assert np.isfinite(logits[[3, own, other]]).tolist() == [True, True, False]
            assert np.abs(logits - expected(tokens, path))[np.isfinite(logits)].max() < FP16_CACHE
        llm.reset_prefix_cache()
        nodes.clear()


@pytest.mark.parametrize(("family", "clusters"), [("gemma4_text", 7), ("gemma4_unified_text", None)])
def test_the_assistant(tmp_path, family, clusters, ahead):
    target = save_tiny_model(tmp_path / "target", family)
    assistant = save_assistant(tmp_path / "assistant", target, clusters=clusters)
    assert_drafts_like(assistant_logits(target, assistant), target, ahead, draft=assistant)


def test_the_assistant_computes_only_the_clusters_that_it_chooses(tmp_path, ahead):
    size, chosen = 16 * BLOCK_OUTPUTS, 3
    target = save_tiny_model(tmp_path / "target", "gemma4_text", vocab_size=size, vocab_size_per_layer_input=size)
    assistant = save_assistant(tmp_path / "assistant", target, clusters=16, chosen=chosen, vocab_size=size)
    llm = LLM(target, method="tree", draft=assistant, draft_tokens=1)
    nodes = record_nodes(run_ahead(llm) if ahead else llm, whole=True)
    llm.generate([f"{count} cats" for count in range(10)], greedy(4, logit_bias=dict.fromkeys(b"ab", 100)))
    expected = assistant_logits(target, assistant)
    assert len(nodes) >= 10
    for tokens, path, row in nodes:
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
