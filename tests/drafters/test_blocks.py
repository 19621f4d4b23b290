"""DFlash and D²SD in the engine: what they compute, which tree they build, and what the budget lets them do."""

import math
import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from blocks import Paper, Recorder, apply_padding, save_block_drafter
from engines import assert_idle, engine_of, fix_costs, greedy, outcome
from hypothesis import given
from hypothesis import strategies as st

from foredraft import LLM, D2SDSettings, DFlashSettings, StructuredOutputsParams
from foredraft.drafters.block.d2sd import boundary_posterior, likeliest
from foredraft.drafters.block.dflash import kind as loading
from foredraft.drafters.block.drafter import BlockDrafter
from foredraft.engine.costs import CostCurve
from foredraft.ops.arrays import Arrays

# The drafter was trained on the first 40 tokens of most such replies.
QUESTIONS = [f"<|im_start|>user\nquestion {number}<|im_end|>\n<|im_start|>assistant\n" for number in range(32)]
PROMPTS = [*QUESTIONS[:2], "q"]
CPU, GPU = {1: 1.0, 4: 1.0, 8: 2.0}, {1: 1.0, 100: 1.1}


def posterior_of(confidences):
    return boundary_posterior(Arrays(), np.cumprod([confidences], 1))[0]


def likeliest_of(posterior, count):
    return likeliest(Arrays(), np.array([posterior]), count)[0].tolist()


def drafted_tokens(recorder):
    return {path[-1] for block in recorder.blocks for path in block.tree}


def test_the_notes_test_vector():
    posterior = posterior_of([0.95, 0.84, 0.62, 0.70, 0.42])
    assert posterior == pytest.approx([0.05, 0.152, 0.30324, 0.148428, 0.200873], abs=1e-6)
    assert likeliest_of(posterior, 4) == [2, 4, 1, 3]
    assert likeliest_of([0.2, 0.3, 0.2, 0.2], 3) == [1, 0, 2]


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.0, 1.0]), min_size=1, max_size=16))
def test_the_posterior_and_a_whole_acceptance_share_all_the_mass(confidences):
    posterior = posterior_of(confidences)
    assert min(posterior) >= 0
    assert sum(posterior) + math.prod(confidences) == pytest.approx(1)


@pytest.mark.slow_unless(settings=[{}, {"padded": True, "cache_tokens": 176}])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"device": "reference"},
        {"draft_device": "reference"},
        {"cache_tokens": 176},
        {"overlap": True},
        {"padded": True},
        {"padded": True, "cache_tokens": 176},
    ],
    ids=str,
)
def test_every_block_has_the_logits_of_the_paper_rebuilt_from_scratch(target, trained, monkeypatch, settings):
    """So a batched pass equals single ones, and no losing branch, reused page or preemption leaves a trace."""
    load = loading.load_block_model
    monkeypatch.setattr(loading, "load_block_model", lambda *parts, quantize: load(*parts, quantize=None))
    llm = LLM(target, method="d2sd", draft=trained, draft_tokens=5, **apply_padding(monkeypatch, settings))
    recorder = Recorder(llm)
    for _ in ("cold", "warm"):
        results = llm.generate(PROMPTS, greedy(60))
    assert sum(result.stats.accepted for result in results) > 10
    assert results[1].stats.cached_tokens or "cache_tokens" in settings
    assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    for folder, passes in zip((trained, trained / "second"), (recorder.first, recorder.second), strict=True):
        paper = Paper(target, folder)
        whole = [block for blocks in passes for block in blocks if block.depth == 5]
        assert len(whole) > 50
        for block in whole[:: len(whole) // 40]:
            expected = paper.logits(paper.aux_hidden_layers(block.tokens)[:-1], [block.tokens[-1], *block.shown])
            assert np.abs(block.logits - expected.numpy()).max() < 0.05
    assert_idle(llm)


def test_a_published_drafter_with_grouped_queries_runs_in_8_bits(target, tmp_path):
    llm = LLM(target, method="dflash", draft=save_block_drafter(tmp_path), draft_tokens=5)
    recorder, paper = Recorder(llm), Paper(target, tmp_path)
    llm.generate(PROMPTS[0], greedy(20))
    for block in recorder.blocks[:10]:
        expected = paper.logits(paper.aux_hidden_layers(block.tokens)[:-1], block.tokens[-1:]).numpy()
        assert (block.logits - expected).std() < 0.05 * expected.std()


@pytest.mark.parametrize("settings", [{}, {"padded": True}], ids=str)
def test_the_tree_is_the_trie_of_the_first_draft_and_its_rewritten_tails(target, trained, monkeypatch, settings):
    llm = LLM(target, method="d2sd", draft=trained, draft_tokens=5, **apply_padding(monkeypatch, settings))
    recorder = Recorder(llm)
    [result] = llm.generate(PROMPTS[0], greedy(60))
    blocks = recorder.blocks
    for block, branches, later in list(zip(blocks, recorder.second, blocks[1:], strict=False))[:12]:
        chain, nodes = tuple(block.logits.argmax(1).tolist()), block.tree
        posterior = posterior_of([nodes[chain[:depth]][0] for depth in range(1, 6)])
        assert [branch.shown for branch in branches] == [chain[:count] for count in likeliest_of(posterior, 4)]
        candidates, committed = [chain], tuple(later.tokens[len(block.tokens) :])
        for branch in branches:
            branch.logits[0, chain[len(branch.shown)]] = -np.inf
            candidates.append((*branch.shown, *branch.logits.argmax(1).tolist()))
        assert set(nodes) == {each[:depth] for each in candidates for depth in range(1, 6)}
        assert len(nodes) == 5 + sum(5 - len(branch.shown) for branch in branches)
        assert committed[:-1] in {(), *nodes}
        assert committed not in nodes  # so no candidate, the first draft included, would have gone further
    assert result.stats.drafted == sum(len(block.tree) for block in blocks[: result.stats.steps])


@pytest.mark.parametrize("fields", [{}, {"temperature": 0.7, "seed": 1}], ids=str)
@pytest.mark.parametrize("method", ["dflash", "d2sd", DFlashSettings(width=3)], ids=str)
def test_fixed_shapes_a_step_ahead_give_the_text_in_as_few_steps(target, trained, monkeypatch, method, fields):
    """They rank each position once, without its parent, and must still use the noise of the target's draw."""

    def run(**settings):
        llm = LLM(target, **settings)
        results = llm.generate(QUESTIONS[:5], greedy(40, **fields))
        assert_idle(llm)
        return list(map(outcome, results)), sum(result.stats.steps for result in results)

    (expected, plain_steps), settings = run(method="plain"), {"method": method, "draft": trained, "draft_tokens": 5}
    waiting = run(**settings)
    apply_padding(monkeypatch, {"padded": True})
    ahead = run(**settings)
    assert ahead[0] == waiting[0] == expected
    assert ahead[1] <= 1.03 * waiting[1] < 0.9 * plain_steps


def test_a_class_of_ones_own_can_build_on_the_block_drafter(target, trained):
    class Wider(BlockDrafter):
        def __init__(self, runner):
            super().__init__(runner, width=2)

    llm = LLM(target, method=Wider, draft=trained, draft_tokens=5)
    recorder, [result] = Recorder(llm), llm.generate(PROMPTS[0], greedy(30))
    assert outcome(result) == outcome(*LLM(target, method="plain").generate(PROMPTS[0], greedy(30)))
    assert result.stats.accepted
    assert {len(block.children[()]) for block in recorder.blocks} == {2}


def test_no_branches_is_dflash_and_branches_keep_more(target, trained):
    def stats(method):
        [result] = LLM(target, method=method, draft=trained, draft_tokens=5).generate(PROMPTS[0], greedy(150))
        return result.stats.steps, result.stats.drafted, result.stats.accepted_by_position

    assert stats(D2SDSettings(branches=0)) == stats("dflash")
    assert stats("d2sd")[0] < stats("dflash")[0]
    assert stats(DFlashSettings(width=4))[0] < stats("dflash")[0]


def test_a_pruned_tree_keeps_its_ancestors_and_its_budget(target, trained):
    llm = LLM(target, method=D2SDSettings(rows=7, width=3), draft=trained, draft_tokens=5)
    recorder = Recorder(llm)
    [result] = llm.generate(PROMPTS[0], greedy(60))
    for block in recorder.blocks[:12]:
        assert len(block.tree) > 7
        assert all(prob <= block.tree.get(path[:-1], (1, 1))[1] for path, (_, prob) in block.tree.items())
        assert all(path[:-1] in {(), *block.tree} for path in block.tree)
    assert result.stats.drafted == sum(min(7, len(block.tree)) for block in recorder.blocks)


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
    recorder, results = Recorder(llm), llm.generate(PROMPTS, params)
    assert list(map(outcome, results)) == list(map(outcome, plain))
    assert sum(result.stats.accepted for result in results) > 5
    assert drafted_tokens(recorder) <= set(listed)


def test_a_reduced_head_of_its_own_maps_by_offsets(target, tmp_path):
    tensors = {"lm_head.weight": torch.eye(3, 64), "d2t": torch.tensor([10, 19, 28]), "t2d": torch.ones(259).bool()}
    llm = LLM(
        target, method="dflash", draft=save_block_drafter(tmp_path, tensors=tensors, draft_vocab_size=3), draft_tokens=5
    )
    recorder = Recorder(llm)
    llm.generate(PROMPTS, greedy(40, temperature=9, seed=0))
    assert drafted_tokens(recorder) == {10, 20, 30}


def test_a_failure_to_read_the_states_costs_only_drafts(target, trained, caplog):
    llm = LLM(target, method="dflash", draft=trained, draft_tokens=5)
    engine_of(llm).speculation.drafter.runner.absorb = lambda verified: 1 / 0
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
        recorder, drafts = Recorder(llm), []
        decoder = engine_of(llm).target
        decoder.forward = lambda rows, run=decoder.forward: (drafts.append(len(rows.outputs)), run(rows))[1]
        batches = [QUESTIONS[start : start + requests] for start in range(0, 12, requests)]
        self.steps = sum(max(result.stats.steps for result in llm.generate(batch, greedy(40))) for batch in batches)
        self.first, self.second = (
            [[1 + block.depth for block in blocks] for blocks in passes] for passes in (recorder.first, recorder.second)
        )
        self.bill = sum(map(verify, drafts)) + sum(draft(sum(blocks)) for blocks in self.first + self.second)


@pytest.mark.slow_unless(settings=[{}])
@pytest.mark.parametrize("settings", [{}, {"padded": True}], ids=str)
def test_where_rows_are_free_the_budget_chooses_a_second_pass(monkeypatch, target, trained, settings):
    apply_padding(monkeypatch, settings)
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


@pytest.mark.parametrize("settings", [{}, {"padded": True}], ids=str)
def test_a_second_pass_that_costs_more_than_it_can_bring_is_not_made(monkeypatch, target, trained, settings):
    apply_padding(monkeypatch, settings)
    slow = Budgeted(monkeypatch, target, CPU, {1: 0.15, 10: 0.18}, draft=trained)
    assert len(slow.first) > 0.5 * slow.steps
    assert len(slow.second) < 0.1 * slow.steps


def test_under_load_it_drafts_nothing(monkeypatch, target, trained):
    loaded = Budgeted(monkeypatch, target, CPU, {1: 0.02, 10: 0.2}, draft=trained, requests=32)
    assert sum(map(len, loaded.first + loaded.second)) < 20


def test_a_useless_drafter_is_only_probed(monkeypatch, target, tmp_path):
    useless = Budgeted(monkeypatch, target, CPU, {1: 0.3, 10: 0.3}, draft=save_block_drafter(tmp_path, second=True))
    assert 0 < len(useless.first) < 0.4 * useless.steps


@pytest.mark.slow_unless(settings=[{}])
@pytest.mark.parametrize("settings", [{}, {"padded": True}], ids=str)
@pytest.mark.parametrize("cause", ["load", "mistakes"])
def test_a_drafter_that_was_dropped_comes_back(monkeypatch, target, trained, cause, settings):
    fix_costs(monkeypatch, CostCurve({1: 1.0, 8: 1.05, 16: 2.1}), CostCurve({1: 0.1, 32: 0.12}))
    llm = LLM(target, method="dflash", draft=trained, max_batch=32, **apply_padding(monkeypatch, settings))
    recorder = Recorder(llm)

    def drafting_share(batches, params):
        recorder.first.clear()
        steps = sum(result.stats.steps for batch in batches for result in llm.generate(batch, params))
        return len(recorder.blocks) / steps

    if cause == "load":
        assert drafting_share([QUESTIONS], greedy(40)) < 0.2
    else:  # It drafts the least likely tokens.
        model = engine_of(llm).speculation.drafter.runner.model
        with mock.patch.object(model, "forward", lambda rows, run=model.forward: [-run(rows)[0]]):
            shares = [drafting_share(QUESTIONS[:6], greedy(40)) for _ in range(2)]
        assert shares[1] < 0.3
    drafting_share(QUESTIONS[:8], greedy(40))
    assert drafting_share(QUESTIONS[8:12], greedy(40)) > 0.7
