"""A tiny model from end to end under each method, against the CPU back end."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from blocks import Recorder
from engines import assert_idle, engine_of, greedy
from flex import FlexPaper, save_family_pair
from own_drafters import add_mtp_head, save_assistant
from tiny import save_tiny_model

from benchmarks.random_gguf import RandomGguf, qwen3
from foredraft import LLM, D2SDSettings, FlexDraftSettings, SamplingParams, StructuredOutputsParams
from foredraft.cli import run
from foredraft.engine import costs
from foredraft.engine.trees import Trees
from foredraft.engine.worker_thread import WorkerThread

PROMPTS = ["question 1", "ababab"]
PARAMS = [greedy(8), SamplingParams(temperature=0.6, top_k=20, top_p=0.9, seed=3, max_tokens=8, ignore_eos=True)]


@pytest.fixture(autouse=True)
def short_measurements(monkeypatch):
    monkeypatch.setattr(costs, "_ACCELERATED_ROW_COUNTS", (1, 8))
    monkeypatch.setattr(costs, "_ACCELERATED_PROBE", (8, 32))
    monkeypatch.setattr(costs, "_ROUNDS", 2)


def on_gpu(model, **settings):
    return LLM(model, device="cuda", cache_tokens=1024, **settings)


def assert_plain_text(model, llm, params=PARAMS):
    with llm, LLM(model, method="plain", device="cpu") as plain:
        results = llm.generate(PROMPTS, params)
        assert [each.token_ids for each in results] == [each.token_ids for each in plain.generate(PROMPTS, params)]
        assert_idle(llm)
    return results


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "plain", "cuda_graphs": False},
        {"method": "lookup"},
        {"method": "chain", "draft_tokens": 3},
        {"method": "chain", "draft_tokens": 3, "draft_device": "cpu"},
        {"method": "tree", "draft_tokens": 2},
        {"method": "minedraft", "draft_tokens": 2},
        {"method": "auto"},
    ],
    ids=str,
)
def test_small_models_and_lookup_give_the_plain_text(target, settings):
    draft = None if settings["method"] in ("plain", "lookup") else target
    results = assert_plain_text(target, on_gpu(target, draft=draft, **settings))
    if "draft_tokens" in settings:  # the drafter shares the noise, so the sampled drafts are right as well
        assert all(result.stats.tokens_per_step > 2 for result in results)


@pytest.mark.parametrize(
    ("model", "drafter", "method"),
    [
        ("target", "calibrated", "dflash"),
        ("target", "trained", D2SDSettings(branches=1)),
        ("deep", "flexed", FlexDraftSettings(mode="parallel")),
        ("deep", "chained", FlexDraftSettings(mode="sequential")),
    ],
    ids=["calibrated dflash", "d2sd", "flexdraft, parallel", "flexdraft, sequential"],
)
def test_trained_drafters_have_the_references_logits_and_give_its_text(request, model, drafter, method):
    model, drafter = map(request.getfixturevalue, (model, drafter))
    settings, chat = {"method": method, "draft": drafter, "draft_tokens": 2}, [{"role": "user", "content": PROMPTS[0]}]

    def run(llm, *, records=True):
        recorder = records and Recorder(llm)
        with llm:
            [result] = llm.chat(chat, greedy(10))
            assert_idle(llm)
        assert result.stats.accepted
        return result.token_ids, {
            (stage, tuple(block.tokens), block.shown, block.depth, path): block.logits_after(path)
            for stage, passes in enumerate((recorder.first, recorder.second) if records else ())
            for block in itertools.chain(*passes)
            for path in block.children
        }

    expected, theirs = run(LLM(model, device="reference", **settings))
    tokens, ours = run(LLM(model, device="cuda", cache_tokens=1024, cuda_graphs=False, **settings))
    assert tokens == expected == run(on_gpu(model, **settings), records=False)[0]
    errors = [np.abs(logits - theirs[key]).max() / theirs[key].std() for key, logits in ours.items() if key in theirs]
    assert len(errors) >= 6
    assert max(errors) < 0.15  # bf16


@pytest.mark.parametrize(
    ("family", "mode"),
    [("qwen3_5_moe_text", "parallel"), ("qwen3_5_text", "sequential"), ("gemma4_text", "parallel")],
)
def test_flexdrafts_masks_have_transformers_logits_in_hybrid_and_sparse_layers(tmp_path, family, mode):
    model, draft = save_family_pair(tmp_path, family)
    method, params = FlexDraftSettings(mode=mode, rows=2), greedy(5, logit_bias={97: 100})
    with on_gpu(model, method=method, draft=draft, draft_tokens=2, cuda_graphs=False) as llm:
        recorder, paper = Recorder(llm), FlexPaper(model, draft)
        llm.generate("a page and a half", params)
        assert_idle(llm)
    assert any(block.was_kept for block in recorder.blocks) == (mode == "parallel")
    for block in recorder.blocks:
        expected = paper.logits(block.tokens, 3 if block.was_kept else 1 + block.depth)[: block.depth].numpy()
        assert np.abs(block.logits - expected).max() < 0.15 * expected.std()


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gpt_oss", "lfm2"])
def test_trees_on_hybrid_windowed_and_sparse_models_give_the_plain_text(tmp_path, family):
    draft = model = save_tiny_model(tmp_path / "target", family)
    if family == "qwen3_5_moe_text":
        add_mtp_head(model)
    elif family == "gemma4_text":
        draft = save_assistant(tmp_path / "assistant", model)
    prompt, params = "It ends beyond a window, a page", greedy(9, logit_bias=dict.fromkeys(b"ab", 100), logprobs=1)
    with on_gpu(model, method="tree", draft=draft, draft_tokens=2) as llm, on_gpu(model, method="plain") as plain:
        [result], [expected] = llm.generate(prompt, params), plain.generate(prompt, params)
        assert_idle(llm)
    assert result.stats.accepted
    assert result.logprobs == expected.logprobs
    assert result.token_ids == LLM(model, method="plain", device="cpu").generate(prompt, params)[0].token_ids


def test_the_command_runs_a_q4_k_m_file_with_its_drafter_and_every_pass_is_a_graph(tmp_path, capsys, captures):
    """These models go on with the next token of their vocabulary."""
    shape = qwen3(layers=1, hidden=256, inner=256, heads=2, kv_heads=1, vocabulary=320)
    RandomGguf(shape, "Q4_K_M").write(model := tmp_path / "tiny-Q4_K_M.gguf")
    with on_gpu(model, method="chain", draft=model, draft_tokens=2, kv_cache_dtype="int8") as llm:
        [result] = llm.generate([[300]], greedy(6))
        assert engine_of(llm).target.nbytes < 1.05 * model.stat().st_size
    assert (list(result.token_ids), result.stats.steps) == (list(range(301, 307)), 2)

    arguments = ["generate", "-m", str(model), "--raw", "--temperature", "0", "--max-tokens", "3", "Why?", "--device"]
    assert run([*arguments, "cpu"]) == 0
    expected = capsys.readouterr().out
    captures.clear()
    assert run([*arguments, "cuda"]) == 0
    assert capsys.readouterr().out == expected
    assert captures


def test_a_drafter_on_the_gpu_serves_a_target_on_the_cpu(target):
    llm = LLM(target, method="chain", draft=target, draft_tokens=3, device="cpu", draft_device="cuda")
    assert all(result.stats.tokens_per_step > 2 for result in assert_plain_text(target, llm))


def test_settings_that_need_the_host_give_the_plain_text(target):
    digits = StructuredOutputsParams(regex="[0-9]{9}")
    params = [
        replace(PARAMS[1], repetition_penalty=1.3, logprobs=2),
        replace(PARAMS[1], structured_outputs=digits, ignore_eos=False),
    ]
    assert_plain_text(target, on_gpu(target, method="chain", draft=target, draft_tokens=3), params)


def test_a_thinking_budget_needs_the_host_only_while_it_may_bind(target, monkeypatch):
    captured, take_off = [], Trees.take_off
    monkeypatch.setattr(Trees, "take_off", lambda trees: (captured.append(trees.can_capture), take_off(trees)))
    params = greedy(28, thinking_token_budget=14, logit_bias={97: 100})
    with on_gpu(target, method="chain", draft=target, draft_tokens=2) as llm:
        assert llm.generate("<think>", params)[0].text == "a" * 14 + "</think>" + "a" * 6
    assert [each for each, _ in itertools.groupby(captured)] == [True, False, True]


@pytest.mark.parametrize("settings", [{"method": "smc"}, {"method": "chain", "acceptance": "rejection"}], ids=str)
def test_particles_and_rejection_draw_what_they_draw_on_the_cpu(target, stranger, settings):
    params, settings = replace(PARAMS[1], top_k=0, top_p=1), settings | {"draft": stranger, "draft_tokens": 2}
    with on_gpu(target, **settings) as llm, LLM(target, device="cpu", draft_device="reference", **settings) as cpu:
        [result], [expected] = (each.generate(PROMPTS[1], params) for each in (llm, cpu))
        assert (result.token_ids, result.exact) == (expected.token_ids, settings["method"] != "smc")
        assert_idle(llm)


def test_a_tree_in_a_batch_gives_the_very_same_log_probabilities(target):
    params = replace(PARAMS[1], logprobs=3, max_tokens=6)
    with on_gpu(target, method="plain") as llm:
        [alone] = llm.generate(PROMPTS[0], params)
    with on_gpu(target, method="tree", draft=target, draft_tokens=2) as llm:
        _, batched = llm.generate(PROMPTS[::-1], params)
    assert batched.stats.accepted
    assert batched.logprobs == alone.logprobs


def test_drafts_may_be_larger_and_overlap_takes_no_thread(target, monkeypatch):
    with on_gpu(target, method="minedraft", draft=target) as llm:
        assert engine_of(llm).speculation.max_rows == 64
    monkeypatch.delattr(WorkerThread, "run")
    llm = on_gpu(target, method="minedraft", draft=target, draft_tokens=2)
    spans = llm._runtime.start_timeline()
    assert_plain_text(target, llm)
    assert {len(span.requests) for span in spans if span.name in ("draft", "verify")} == {1}


@pytest.mark.parametrize("flags", [[], ["--cuda-graphs", "--no-row-invariant"], ["--no-cuda-graphs"]], ids=str)
def test_the_command_takes_the_settings(target, capsys, captures, flags):
    arguments = ["generate", "-m", str(target), "--method", "plain", "--raw", "--max-tokens", "3", "--seed", "1", "hi"]
    assert run([*arguments, "--device", "cpu"]) == 0
    expected = capsys.readouterr().out
    assert run([*arguments, "--device", "cuda", *flags]) == 0
    assert capsys.readouterr().out == expected
    assert bool(captures) == ("--no-cuda-graphs" not in flags)
