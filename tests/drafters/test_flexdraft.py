"""FlexDraft in the engine: what its masks compute, that they disturb nothing, and which mode runs them."""

import itertools

import numpy as np
import pytest
import torch
from block_rows import add_block
from blocks import Recorder, apply_padding
from engines import assert_idle, engine_of, fix_costs, greedy, outcome
from flex import FlexPaper, save_family_pair, save_flex_drafter
from tiny import FAMILIES, VOCAB_SIZE

from foredraft import LLM, FlexDraftSettings, SamplingParams, StructuredOutputsParams
from foredraft.drafters.block.flexdraft import kind as loading
from foredraft.drafters.block.flexdraft.parallel import MaskCost
from foredraft.engine.costs import CostCurve
from foredraft.engine.verify import TargetPass
from foredraft.ops.reference.backend import ReferenceBackend
from foredraft.ops.rows import Rows
from foredraft.runtime import torch_devices as hardware

QUESTIONS = [f"<|im_start|>user\nquestion {number}<|im_end|>\n<|im_start|>assistant\n" for number in range(16)]
PROMPTS = [QUESTIONS[0], "q", QUESTIONS[11], "a longer prompt, " * 20]
MODES = ["parallel", "sequential", "alternating"]


@pytest.fixture
def load(monkeypatch):
    """An LLM in one of `MODES`. The third changes mode every other step."""

    def make(target, draft, mode, draft_tokens=4, *, rows=None, width=None, threshold=0.0, **settings):
        turns = itertools.cycle([True, True, False, False])
        monkeypatch.setattr(MaskCost, "parallel_is_faster", lambda *_: next(turns))
        mode = "auto" if mode == "alternating" else mode
        method = FlexDraftSettings(mode=mode, rows=rows, width=width, threshold=threshold)
        return LLM(
            target, method=method, draft=draft, draft_tokens=draft_tokens, **apply_padding(monkeypatch, settings)
        )

    return make


@pytest.fixture
def exactly(monkeypatch):
    """Drafters keep their checkpoint's precision, and the reference back end has an fp32 cache."""
    load = loading.load_flex_model
    monkeypatch.setattr(loading, "load_flex_model", lambda *parts, quantize: load(*parts, quantize=None))
    monkeypatch.setattr(hardware, "ReferenceBackend", lambda **_: ReferenceBackend(torch.float32))


def model_of(llm):
    return engine_of(llm).speculation.drafter.runner.model


def record_passes(monkeypatch):
    """Each target pass from now on: how many requests are in it, and how many of them have masks."""
    passes, launch = [], TargetPass.launch

    def recorded(self, parts, extension=None):
        requests = sum(len(part.requests) for part in parts)
        passes.append((requests, requests if extension else 0))
        return launch(self, parts, extension)

    monkeypatch.setattr(TargetPass, "launch", recorded)
    return passes


@pytest.mark.slow_unless(mode=["alternating"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.7, "seed": 3, "top_p": 0.9, "logprobs": 2},
        {"logit_bias": {65: 3.0}, "min_tokens": 20, "presence_penalty": 0.5, "ignore_eos": False},
        {"structured_outputs": StructuredOutputsParams(regex=".{30}"), "ignore_eos": False},
    ],
    ids=["greedy", "sampled", "biased", "grammar"],
)
def test_a_ragged_batch_has_the_text_of_plain_decoding(deep, flexed, load, mode, fields):
    params = [greedy(length, **fields) for length in (60, 33, 47, 21)]
    expected = list(map(outcome, LLM(deep, method="plain").generate(PROMPTS, params)))
    for settings in ({}, {"width": 3, "rows": 9}, {"draft_tokens": None}, {"threshold": 0.3}):
        llm = load(deep, flexed, mode, **settings)
        recorder, results = Recorder(llm), llm.generate(PROMPTS, params)
        assert list(map(outcome, results)) == expected
        if not settings:
            assert sum(result.stats.accepted for result in results) > 3
            in_pass = {block.was_kept for block in recorder.blocks if len(block.tokens) > 2}
            assert in_pass == {"parallel": {True}, "sequential": {False}, "alternating": {True, False}}[mode]
        assert_idle(llm)


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_authors_layout_drafts_as_the_paper_says(tmp_path, load, exactly, family):
    """Qwen3 has head norms of its own, and Qwen2 biases. Random drafters leave the text alone too."""
    target, draft = save_family_pair(tmp_path, family)
    paper, plain = FlexPaper(target, draft), LLM(target, method="plain").generate(PROMPTS[:2], greedy(12))
    for mode in MODES[:2]:
        llm = load(target, draft, mode, width=2)
        recorder, results = Recorder(llm), llm.generate(PROMPTS[:2], greedy(12))
        assert list(map(outcome, results)) == list(map(outcome, plain))
        assert {block.was_kept for block in recorder.blocks[2:8]} == {mode == "parallel"}
        for block in recorder.blocks[:8]:
            assert np.abs(block.logits - paper.logits(block.tokens, 5).numpy()).max() < 0.05
        assert_idle(llm)


@pytest.mark.slow_unless(family=["qwen3_5_text"])
@pytest.mark.parametrize("settings", [{"device": "reference"}, {"padded": True, "cache_tokens": 384}], ids=str)
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text"])
def test_branches_in_trees_go_on_from_their_own_states_and_windows(tmp_path, load, exactly, family, settings):
    """The replies cross page borders, at which states are saved, and the mode changes every other step."""
    target, draft = save_family_pair(tmp_path, family)
    params = greedy(36, temperature=2, seed=0, logit_bias=dict.fromkeys(b"abc", 100))
    llm, paper = load(target, draft, "alternating", width=2, rows=6, **settings), FlexPaper(target, draft)
    prompts = QUESTIONS[: 1 if "device" in settings else 3]
    recorder, results = Recorder(llm), llm.generate(prompts, params)
    plain = LLM(target, method="plain", device=settings.get("device", "cpu")).generate(prompts, params)
    assert list(map(outcome, results)) == list(map(outcome, plain))
    assert_idle(llm)
    assert sum(result.stats.accepted for result in results) > 8
    whole = [block for block in recorder.blocks if block.depth == 4]
    assert {block.was_kept for block in whole} == {True, False}
    for block in whole[:: len(prompts)]:
        error = np.abs(block.logits - paper.logits(block.tokens, 5).numpy()).max()
        assert error < (1e-3 if "device" in settings else 0.05)


@pytest.mark.slow_unless(mode=["alternating"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "settings",
    [{"device": "reference"}, {"cache_tokens": 176}, {"padded": True}, {"padded": True, "cache_tokens": 176}],
    ids=str,
)
def test_every_branch_is_the_one_rebuilt_from_the_committed_text(deep, flexed, load, exactly, mode, settings):
    """So a branch sees neither the draft tokens after its own, nor other branches, nor what a preemption left."""
    llm, paper = load(deep, flexed, mode, width=2, rows=30, **settings), FlexPaper(deep, flexed)
    recorder = Recorder(llm)
    few = dict.fromkeys(b"abc", 100)  # so that whole blocks are accepted too
    for _ in ("cold", "warm"):
        results = llm.generate(QUESTIONS[:4], greedy(40, temperature=2, seed=0, logit_bias=few))
    accepted = np.sum([result.stats.accepted_by_position[:4] for result in results], 0)
    assert sum(result.stats.steps for result in results) > accepted[0] > accepted[3] > 0  # none, some and all
    assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    whole = [(block.tokens, block.logits) for block in recorder.blocks if block.depth == 4]
    assert len(whole) > 60
    for tokens, logits in whole[:: len(whole) // 30]:
        error = np.abs(logits - paper.logits(tokens, 5).numpy()).max()
        assert error < (1e-4 if "device" in settings else 0.05)
    assert_idle(llm)


@pytest.mark.slow_unless(mode=["alternating"])
@pytest.mark.parametrize("mode", MODES)
def test_calibrating_by_the_previous_token_keeps_the_text_and_more_drafts(deep, flexed, chained, load, mode):
    params = [greedy(40), greedy(31, temperature=0.7, seed=3), greedy(9), greedy(40, frequency_penalty=0.5)] * 4
    expected, steps = list(map(outcome, LLM(deep, method="plain").generate(QUESTIONS, params))), []
    for draft, settings in ((flexed, {}), (chained, {}), (chained, {"width": 3, "cache_tokens": 400})):
        results = (llm := load(deep, draft, mode, **settings)).generate(QUESTIONS, params)
        assert list(map(outcome, results)) == expected
        steps.append(sum(result.stats.steps for result in results))
        assert_idle(llm)
    assert steps[1] < steps[0]
    for llm in (load(deep, chained, mode, None), LLM(deep, draft=chained)):
        assert [outcome(*llm.generate(*pair)) for pair in zip(QUESTIONS[:4], params, strict=False)] == expected[:4]
        assert_idle(llm)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("settings", [{"device": "reference"}, {"padded": True}], ids=str)
def test_then_each_draft_token_is_the_best_for_its_slot_given_its_parent(deep, chained, load, exactly, mode, settings):
    llm, paper = load(deep, chained, mode, width=2, rows=12, **settings), FlexPaper(deep, chained)
    recorder = Recorder(llm)
    llm.generate([list(range(9))], greedy(20))
    for block in recorder.blocks[:4]:
        assert max(map(len, block.children)) > 0
        for path, children in block.children.items():
            logits = paper.logits(block.tokens, 5, [*block.tokens, *path][-1])[len(path)]
            assert list(children) == logits.topk(2).indices.tolist()


def test_masks_change_no_bit_of_the_targets_logits_or_cache(deep, tmp_path, instruction_set, monkeypatch):
    monkeypatch.setenv("FOREDRAFT_ISA", instruction_set)

    def two_passes(seed):
        draft = save_flex_drafter(tmp_path / str(seed), deep, seed=seed or 0)
        llm = LLM(deep, method="flexdraft", draft=draft, draft_tokens=4)
        first, second = Rows(outputs=[3, 19], aux_rows=Rows()), Rows(outputs=[0])
        first.add_sequence([0, 1], range(20))
        first.aux_rows.add_sequence([0, 1])
        add_block(first.aux_rows, range(5), 20, 20)
        add_block(first.aux_rows, range(5), 7, 25)
        first.aux_rows.outputs = [1, 2, 3, 4, 6, 7, 8, 9]
        second.add_sequence([0, 1], [9], 20)
        target = engine_of(llm).target
        logits, *states = (target.forward if seed is None else model_of(llm).run_with_target)(first)
        return np.concatenate([logits, target.run(second)]), states

    (alone, _), (one, masks), (other, other_masks) = map(two_passes, (None, 0, 1))
    assert np.array_equal(alone, one)
    assert np.array_equal(alone, other)
    assert not np.allclose(masks, other_masks)


@pytest.mark.parametrize("draft_tokens", [2, 4])
def test_both_modes_draft_the_same_bits(deep, flexed, load, draft_tokens):
    parallel, sequential = (load(deep, flexed, mode, draft_tokens) for mode in MODES[:2])
    records = [Recorder(llm) for llm in (parallel, sequential)]
    for llm in (parallel, sequential):
        llm.generate(PROMPTS[0], greedy(60))
    for one, other in zip(records[0].blocks[:15], records[1].blocks[:15], strict=True):
        assert one.tokens == other.tokens
        assert np.array_equal(one.logits, other.logits)


def test_the_frozen_weights_are_the_targets_own(deep, flexed):
    llm = LLM(deep, method="flexdraft", draft=flexed)
    own, theirs = model_of(llm).weights, engine_of(llm).target.weights
    for tuned, frozen in zip(own.layers, theirs.layers[1:], strict=True):
        assert all(getattr(tuned, name) is getattr(frozen, name) for name in ("ffn", "mlp_norm"))
        assert tuned.attention.qkv[0] is not frozen.attention.qkv[0]
    assert own.embedding is theirs.embedding
    assert llm._runtime.page_bytes == LLM(deep, method="plain")._runtime.page_bytes


@pytest.mark.slow_unless(mode=["alternating"])
@pytest.mark.parametrize("mode", MODES)
def test_the_cache_holds_all_but_the_bonus_up_to_any_stop_or_limit(deep, flexed, load, mode):
    llm = load(deep, flexed, mode, max_context=96)
    engine, [whole] = engine_of(llm), LLM(deep, method="plain", max_context=96).generate(PROMPTS[0], greedy(None))

    def checked(step=engine.step):
        step()
        assert all(request.table.num_computed_tokens == len(request.tokens) - 1 for request in engine.scheduler.running)
        engine.scheduler.pool.audit(request.table for request in engine.scheduler.running)

    engine.step = checked
    for token in set(whole.token_ids):
        [result] = llm.generate(PROMPTS[0], greedy(None, stop_token_ids=[token]))
        assert result.token_ids == whole.token_ids[: whole.token_ids.index(token) + 1]
    for length in (*range(1, 12), None):
        assert llm.generate(PROMPTS[0], greedy(length))[0].token_ids == whole.token_ids[:length]
    assert_idle(llm)


def test_a_calibration_that_ends_in_zeros_changes_no_draft(deep, tmp_path, load):
    names = [f"anchor_bias_mlp.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]
    zeros = {names[2]: torch.zeros(VOCAB_SIZE, 24), names[3]: torch.zeros(VOCAB_SIZE)}
    without = {"tensors": dict.fromkeys(names), "flex": {"enable_anchor_bias_logits": False}}
    logits = []
    for name, changes in {"zeros": {"tensors": zeros}, "without": without, "with": {}}.items():
        recorder = Recorder(llm := load(deep, save_flex_drafter(tmp_path / name, deep, **changes), "parallel"))
        llm.generate(PROMPTS[0], greedy(9))
        logits.append(recorder.blocks[0].logits)
    assert np.array_equal(logits[0], logits[1])
    assert not np.allclose(logits[0], logits[2], atol=0.1)


def test_samples_follow_the_targets_distribution(deep, flexed, load):
    allowed, count = [97, 98, 99], 1500
    params = SamplingParams(n=100, max_tokens=4, temperature=4, logit_bias=dict.fromkeys(allowed, 100))
    llm, model = load(deep, flexed, "alternating", width=2), FlexPaper(deep, flexed).target
    results = llm.generate([[5, 6]] * (count // 100), [SamplingParams(**vars(params) | {"seed": s}) for s in range(15)])
    assert sum(result.stats.accepted for result in results) > count / 2
    texts = torch.tensor([[5, 6, *each] for each in itertools.product(allowed, repeat=3)])
    steps = (model(texts).logits[:, 1:-1, allowed] / 4).softmax(-1).gather(2, texts[:, 2:, None] - allowed[0])
    expected = count * steps.prod(1).flatten().numpy()
    seen = np.array([sum(result.token_ids[:3] == text[2:] for result in results) for text in texts.tolist()])
    assert ((seen - expected) ** 2 / expected).sum() < 54.05  # chi-square with 26 degrees of freedom, at 0.001


def test_confidence_sets_each_requests_verification_length(deep, flexed, load):
    def stats(threshold):
        results = load(deep, flexed, "parallel", threshold=threshold).generate(PROMPTS, greedy(40))
        return [result.stats.drafted / result.stats.steps for result in results], sum(r.stats.accepted for r in results)

    (whole, accepted), (selective, still_accepted), (none, _) = map(stats, (0, 0.15, 1))
    assert min(whole) > 3.5
    assert np.mean(selective) < 0.7 * np.mean(whole)
    assert max(selective) > min(selective) + 0.3
    assert still_accepted / np.mean(selective) > 2 * accepted / np.mean(whole)
    assert max(none) == 0


def with_costs(monkeypatch, deep, flexed, free_rows, mode="auto", **settings):
    """A device on which a pass of up to `free_rows` costs what one row does."""

    def curve(seconds):
        return CostCurve({1: seconds, free_rows: 1.05 * seconds})

    models = [] if settings.get("draft_tokens") else [curve(1.0), curve(0.2)]  # A fixed depth times only the masks.
    fix_costs(monkeypatch, *models, curve(0.15))
    return LLM(deep, method=FlexDraftSettings(mode=mode), draft=flexed, **settings)


@pytest.mark.parametrize("draft_tokens", [None, 4])
def test_on_a_gpu_it_switches_both_ways_as_the_batch_grows_and_shrinks(deep, flexed, monkeypatch, draft_tokens):
    llm, passes = with_costs(monkeypatch, deep, flexed, 160, draft_tokens=draft_tokens), record_passes(monkeypatch)
    easy = {"temperature": 3, "seed": 0, "logit_bias": dict.fromkeys(b"abcdef", 100)}  # so that drafting always pays
    stream = llm.stream(PROMPTS[0], greedy(400, **easy))
    tokens = [token for piece in itertools.islice(stream, 20) for token in piece.token_ids]
    before = len(passes)
    llm.generate(QUESTIONS[1:], greedy(40, **easy))
    after = len(passes)
    tokens += [token for piece in stream for token in piece.token_ids]
    assert np.mean([masks > 0 for _, masks in passes[1:before]]) > 0.9
    crowded = [masks for requests, masks in passes[before:after] if requests == 16]
    assert len(crowded) > 2
    assert not any(crowded)
    assert np.mean([masks > 0 for _, masks in passes[after:]]) > 0.9
    assert tokens == LLM(deep, method="plain").generate(PROMPTS[0], greedy(400, **easy))[0].token_ids


def test_where_rows_are_dear_parallel_mode_must_be_forced_and_verifies_fewer_tokens(deep, flexed, monkeypatch):
    passes, drafted, parallel_share = record_passes(monkeypatch), {}, {}
    for mode in ("auto", "parallel"):
        passes.clear()
        llm = with_costs(monkeypatch, deep, flexed, 6, mode)
        stats = [llm.generate(question, greedy(40))[0].stats for question in QUESTIONS[:6]]
        drafted[mode] = sum(each.drafted for each in stats) / sum(each.steps for each in stats)
        parallel_share[mode] = np.mean([masks for _, masks in passes])
    assert parallel_share["auto"] < 0.2
    assert parallel_share["parallel"] == 1
    assert drafted["parallel"] < 0.8 * drafted["auto"]


def test_a_useless_drafter_leaves_the_targets_pass(deep, tmp_path, monkeypatch):
    llm, passes = with_costs(monkeypatch, deep, save_flex_drafter(tmp_path, deep), 6), record_passes(monkeypatch)
    llm.generate(PROMPTS[0], greedy(400))
    assert np.mean([masks for _, masks in passes[200:]]) < 0.1


def test_a_request_can_do_without_and_auto_can_use_it(deep, flexed, load):
    params, llm, with_masks = [greedy(30), greedy(30, speculate=False)], load(deep, flexed, "parallel"), []
    run = model_of(llm).run_with_target
    model_of(llm).run_with_target = lambda rows: (with_masks.append(len(set(rows.aux_rows.sequences))), run(rows))[1]
    drafted, plain = llm.generate([PROMPTS[0]] * 2, params)
    assert (drafted.token_ids, plain.stats.drafted) == (plain.token_ids, 0)
    assert set(with_masks) == {1}
    llm = LLM(deep, draft=flexed, draft_tokens=8)
    [merged] = llm.generate(PROMPTS[0], params[0])
    assert merged.token_ids == plain.token_ids
    assert merged.stats.steps < plain.stats.steps
    assert_idle(llm)
