"""DFlash and D²SD in the engine: what they compute, which tree they build, and what the budget lets them do."""

import math
import shutil

import numpy as np
import pytest
import torch
from blocks import Paper, save_block_drafter
from engines import assert_idle, engine_of, fix_costs, greedy, outcome
from hypothesis import given
from hypothesis import strategies as st

from foredraft import LLM, D2SDSettings, DFlashSettings, StructuredOutputsParams
from foredraft.drafters.block.d2sd import boundary_posterior, likeliest
from foredraft.drafters.block.dflash import kind as loading
from foredraft.engine.costs import CostCurve

# The drafter was trained on the first 40 tokens of most such replies.
QUESTIONS = [f"<|im_start|>user\nquestion {number}<|im_end|>\n<|im_start|>assistant\n" for number in range(32)]
PROMPTS = [*QUESTIONS[:2], "q"]
CPU, GPU = {1: 1.0, 4: 1.0, 8: 2.0}, {1: 1.0, 100: 1.1}


def proposers(llm):
    return engine_of(llm).speculation.drafter.proposers


def record_passes(proposer):
    """Each pass from now on, as a list of (committed tokens, tokens shown after them, logits)."""
    passes, fill = [], proposer.fill

    def recorded(blocks, budget):
        logits = fill(blocks, budget)
        passes.append([(b.context.tokens[:], b.anchor.path, each) for b, each in zip(blocks, logits, strict=True)])
        return logits

    proposer.fill = recorded
    return passes


def record_drafts(llm):
    """Each draft from now on, with the tokens that were committed after it."""
    drafter, drafts = engine_of(llm).speculation.drafter, []
    learn = drafter.learn
    drafter.learn = lambda draft, tokens: (drafts.append((draft, tokens)), learn(draft, tokens))
    return drafts


def test_the_notes_test_vector():
    posterior = boundary_posterior([0.95, 0.84, 0.62, 0.70, 0.42])
    assert posterior == pytest.approx([0.05, 0.152, 0.30324, 0.148428, 0.200873], abs=1e-6)
    assert likeliest(posterior, 4) == [2, 4, 1, 3]
    assert likeliest([0.2, 0.3, 0.2, 0.2], 3) == [1, 0, 2]


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=16))
def test_the_posterior_and_a_whole_acceptance_share_all_the_mass(confidences):
    posterior = boundary_posterior(confidences)
    assert min(posterior) >= 0
    assert sum(posterior) + math.prod(confidences) == pytest.approx(1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"device": "reference"}, {"draft_device": "reference"}, {"cache_tokens": 176}, {"overlap": True}],
    ids=str,
)
def test_every_block_has_the_logits_of_the_paper_rebuilt_from_scratch(target, trained, monkeypatch, settings):
    """So a batched pass equals single ones, and no losing branch, reused page or preemption leaves a trace."""
    load = loading.load_block_model
    monkeypatch.setattr(loading, "load_block_model", lambda *parts, quantize: load(*parts, quantize=None))
    llm = LLM(target, method="d2sd", draft=trained, draft_tokens=5, **settings)
    records = [record_passes(proposer) for proposer in proposers(llm)]
    for _ in ("cold", "warm"):
        results = llm.generate(PROMPTS, greedy(60))
    assert sum(result.stats.accepted for result in results) > 10
    assert results[1].stats.cached_tokens or "cache_tokens" in settings
    assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    for folder, passes in zip((trained, trained / "second"), records, strict=True):
        paper = Paper(target, folder)
        whole = [block for blocks in passes for block in blocks if len(block[1]) + len(block[2]) == 5]
        assert len(whole) > 50
        for tokens, shown, logits in whole[:: len(whole) // 40]:
            expected = paper.logits(paper.aux_hidden_layers(tokens)[:-1], [tokens[-1], *shown])
            assert np.abs(logits - expected.numpy()).max() < 0.05
    assert_idle(llm)


def test_a_published_drafter_with_grouped_queries_runs_in_8_bits(target, tmp_path):
    llm = LLM(target, method="dflash", draft=save_block_drafter(tmp_path), draft_tokens=5)
    passes, paper = record_passes(proposers(llm)[0]), Paper(target, tmp_path)
    llm.generate(PROMPTS[0], greedy(20))
    for [(tokens, _, logits)] in passes[:10]:
        expected = paper.logits(paper.aux_hidden_layers(tokens)[:-1], tokens[-1:]).numpy()
        assert (logits - expected).std() < 0.05 * expected.std()


def test_the_tree_is_the_trie_of_the_first_draft_and_its_rewritten_tails(target, trained):
    llm = LLM(target, method="d2sd", draft=trained, draft_tokens=5)
    (first, second), drafts = map(record_passes, proposers(llm)), record_drafts(llm)
    llm.generate(PROMPTS[0], greedy(60))
    for [(_, _, logits)], branches, (draft, committed) in list(zip(first, second, drafts, strict=False))[:12]:
        chain = tuple(logits.argmax(1).tolist())
        nodes = {node.path: node for node in draft.draft_nodes}
        posterior = boundary_posterior([nodes[chain[:depth]].accept_prob for depth in range(1, 6)])
        assert [shown for _, shown, _ in branches] == [chain[:count] for count in likeliest(posterior, 4)]
        candidates = [chain]
        for _, shown, tail in branches:
            tail[0, chain[len(shown)]] = -np.inf
            candidates.append((*shown, *tail.argmax(1).tolist()))
        assert set(nodes) == {each[:depth] for each in candidates for depth in range(1, 6)}
        assert len(draft.best()) == len(nodes) == 5 + sum(5 - len(shown) for _, shown, _ in branches)
        assert tuple(committed[:-1]) in {(), *nodes}
        assert tuple(committed) not in nodes  # so no candidate, the first draft included, would have gone further


def test_no_branches_is_dflash_and_branches_keep_more(target, trained):
    def stats(method):
        [result] = LLM(target, method=method, draft=trained, draft_tokens=5).generate(PROMPTS[0], greedy(150))
        return result.stats.steps, result.stats.drafted, result.stats.accepted_by_position

    assert stats(D2SDSettings(branches=0)) == stats("dflash")
    assert stats("d2sd")[0] < stats("dflash")[0]
    assert stats(DFlashSettings(width=4))[0] < stats("dflash")[0]


def test_a_pruned_tree_keeps_its_ancestors_and_its_budget(target, trained):
    llm = LLM(target, method=D2SDSettings(rows=7, width=3), draft=trained, draft_tokens=5)
    drafts = record_drafts(llm)
    llm.generate(PROMPTS[0], greedy(60))
    for draft, _ in drafts[:12]:
        best = draft.best()
        assert len(draft.draft_nodes) > len(best) == 7
        assert all(node.parent in (draft.root, *best[:place]) for place, node in enumerate(best))


def test_a_stop_token_inside_a_branch_ends_the_reply_there(target, trained):
    llm = LLM(target, method="d2sd", draft=trained, draft_tokens=5)
    [whole] = LLM(target, method="plain").generate(PROMPTS[0], greedy(60))
    for token in set(whole.token_ids):
        [result] = llm.generate(PROMPTS[0], greedy(60, stop_token_ids=[token]))
        assert result.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
    assert_idle(llm)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.5, "seed": 1, "top_k": 9},
        {"logit_bias": {65: 3.0}, "min_tokens": 20, "presence_penalty": 0.5},
        {"structured_outputs": StructuredOutputsParams(regex=".{50}"), "ignore_eos": False},
    ],
    ids=["greedy", "sampled", "biased", "grammar"],
)
def test_a_draft_vocabulary_serves_every_sampling_setting(target, trained, tmp_path, fields):
    params = greedy(60, **fields)
    plain = LLM(target, method="plain").generate(PROMPTS, params)
    listed = sorted({token for result in plain for token in result.token_ids})[1:]
    folder = shutil.copytree(trained, tmp_path / "short", ignore=shutil.ignore_patterns("work"))
    (folder / "shortlist.json").write_text(f'{{"tokens": {listed}}}')
    llm = LLM(target, method=DFlashSettings(width=3), draft=folder, draft_tokens=3)
    drafts, results = record_drafts(llm), llm.generate(PROMPTS, params)
    assert list(map(outcome, results)) == list(map(outcome, plain))
    assert sum(result.stats.accepted for result in results) > 5
    assert {node.path[-1] for draft, _ in drafts for node in draft.draft_nodes} <= set(listed)


def test_a_reduced_head_of_its_own_maps_by_offsets(target, tmp_path):
    tensors = {"lm_head.weight": torch.eye(3, 64), "d2t": torch.tensor([10, 19, 28]), "t2d": torch.ones(259).bool()}
    llm = LLM(
        target, method="dflash", draft=save_block_drafter(tmp_path, tensors=tensors, draft_vocab_size=3), draft_tokens=5
    )
    drafts = record_drafts(llm)
    llm.generate(PROMPTS, greedy(40, temperature=9, seed=0))
    assert {node.path[-1] for draft, _ in drafts for node in draft.draft_nodes} == {10, 20, 30}


def test_a_failure_to_read_the_states_costs_only_drafts(target, trained, caplog):
    llm = LLM(target, method="dflash", draft=trained, draft_tokens=5)
    proposers(llm)[0].observe = lambda all_verified: 1 / 0
    expected = LLM(target, method="plain").generate(PROMPTS, greedy(30))
    assert list(map(outcome, llm.generate(PROMPTS, greedy(30)))) == list(map(outcome, expected))
    assert "ZeroDivisionError" in caplog.text
    assert_idle(llm, drafter_failed=True)


class Budgeted:
    """Some replies under given costs: the blocks of each drafter's passes, the target's steps, and the whole bill."""

    def __init__(self, monkeypatch, target, verifying, drafting, *, requests=1, **settings):
        verify, draft = CostCurve(verifying), CostCurve(drafting)
        fix_costs(monkeypatch, verify, draft)
        llm = LLM(target, max_batch=32, **{"method": "d2sd"} | settings)
        records, drafts = [record_passes(proposer) for proposer in proposers(llm)], []
        decoder = engine_of(llm).target
        decoder.forward = lambda rows, run=decoder.forward: (drafts.append(len(rows.outputs)), run(rows))[1]
        batches = [QUESTIONS[start : start + requests] for start in range(0, 12, requests)]
        self.steps = sum(max(result.stats.steps for result in llm.generate(batch, greedy(40))) for batch in batches)
        sizes = [[[1 + len(shown) + len(row) for _, shown, row in each] for each in passes] for passes in records]
        self.first, self.second = sizes[0], sizes[1] if sizes[1:] else []
        self.bill = sum(map(verify, drafts)) + sum(draft(sum(blocks)) for blocks in self.first + self.second)


def test_where_rows_are_free_the_budget_chooses_a_second_pass(monkeypatch, target, trained):
    both, alone = (  # Siblings would mend most of the same mistakes, and leave a gain within the noise.
        Budgeted(monkeypatch, target, GPU, {1: 0.03, 100: 0.033}, draft=trained, method=method)
        for method in (D2SDSettings(width=1), DFlashSettings(width=1))
    )
    assert len(both.second) > 0.5 * both.steps
    assert max(map(len, both.second)) > 1
    assert both.bill < 0.98 * alone.bill


def test_where_rows_are_dear_it_spares_them(monkeypatch, target, trained):
    chosen, alone, papers = (
        Budgeted(monkeypatch, target, CPU, {1: 0.04, 10: 0.4}, draft=trained, **settings)
        for settings in ({}, {"method": "dflash"}, {"draft_tokens": 5})
    )
    assert len(chosen.first) > 0.5 * chosen.steps
    assert np.median(chosen.first) < 6
    assert chosen.bill < min(1.03 * alone.bill, 0.5 * papers.bill)


def test_a_second_pass_that_costs_more_than_it_can_bring_is_not_made(monkeypatch, target, trained):
    slow = Budgeted(monkeypatch, target, CPU, {1: 0.25, 10: 0.3}, draft=trained)
    assert len(slow.first) > 0.5 * slow.steps
    assert len(slow.second) < 0.1 * slow.steps


def test_under_load_it_drafts_nothing(monkeypatch, target, trained):
    loaded = Budgeted(monkeypatch, target, CPU, {1: 0.02, 10: 0.2}, draft=trained, requests=32)
    assert sum(map(len, loaded.first + loaded.second)) < 20


def test_a_useless_drafter_is_only_probed(monkeypatch, target, tmp_path):
    useless = Budgeted(monkeypatch, target, CPU, {1: 0.3, 10: 0.3}, draft=save_block_drafter(tmp_path, second=True))
    assert 0 < len(useless.first) < 0.4 * useless.steps
