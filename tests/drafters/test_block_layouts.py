"""DSpark, DFlash2 and the other trainers' DFlash, from safetensors and GGUF, against an oracle in PyTorch."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from block_layouts import (
    LAYOUTS,
    MARKOV,
    RANK,
    Layout,
    MuseOracle,
    Oracle,
    convert_layout,
    extra_tensors,
    save_layout,
    score_errors,
    whole_blocks,
)
from block_rows import add_block
from blocks import Recorder
from engines import assert_idle, engine_of, greedy, outcome
from hypothesis import given
from hypothesis import strategies as st
from padding import FixedShapes, pad_like_a_gpu
from safetensors.torch import load_file, save_file
from tiny import save_tiny_model
from training import train_arguments

from foredraft import LLM, D2SDSettings, DFlashSettings, ForedraftError, SamplingParams, StructuredOutputsParams
from foredraft.cli import run
from foredraft.drafters.block.dflash import kind
from foredraft.drafters.block.dflash.windows import restrict
from foredraft.drafters.block.round import with_confidence
from foredraft.ops.arrays import Arrays
from foredraft.ops.row_arrays import to_arrays, to_lists
from foredraft.ops.rows import Rows, locate

QUESTIONS = [f"<|im_start|>user\nquestion {number}<|im_end|>\n<|im_start|>assistant\n" for number in range(3)]
PROMPTS = [*QUESTIONS[:2], "q"]  # The last one's context outgrows the window only as the reply goes on.


@pytest.mark.slow_unless(name=["speculators-dspark", "dflash2"])
@pytest.mark.parametrize(
    ("name", "form"),
    [*product(LAYOUTS, ["cpu", "gguf", "padded"]), ("speculators-dspark", "reference"), ("dflash2", "reference")],
)
def test_every_node_has_the_oracles_scores_and_its_best_children(target, tmp_path, monkeypatch, name, form):
    """The cache is so small that requests are preempted, and the second round reuses what is left of the first."""
    monkeypatch.setattr(kind, "draft_quantization", lambda _: None)
    layout, device = LAYOUTS[name], "reference" if form == "reference" else "cpu"
    expected = list(map(outcome, LLM(target, method="plain").generate(PROMPTS, greedy(30))))
    if form == "padded":
        pad_like_a_gpu(monkeypatch)
    folder = save_layout(tmp_path, layout)
    draft = convert_layout(folder, layout, target) if form == "gguf" else folder
    settings = {"draft_tokens": layout.depth, "draft_device": device, "cache_tokens": 128}
    llm = LLM(target, method=DFlashSettings(width=2, rows=16), draft=draft, **settings)
    recorder, oracle = Recorder(llm), Oracle(target, folder, layout)
    for _ in range(1 if form == "reference" else 2):
        results = llm.generate(PROMPTS, greedy(30))
    assert list(map(outcome, results)) == expected
    blocks = whole_blocks(recorder.first, layout.depth)
    assert engine_of(llm).scheduler.preemptions
    assert score_errors(oracle, blocks).max() < 0.02
    for block in blocks:
        for path, children in block.children.items():
            scores = block.logits_after(path)
            assert list(children) == oracle.vocabulary[np.argsort(-scores, kind="stable")[:2]].tolist()
            assert {(*path, token) for token in children} <= set(block.tree)
    depths = [list(map(len, block.children)) for block in blocks]
    assert max(map(max, depths)) == layout.depth - 1
    if layout.settings.get("markov_rank") or "selector_rank" in layout.settings:
        assert any(own.count(1) == 2 for own in depths)  # Two parents at one depth each had their own scores.
    assert_idle(llm)


def test_muse_glimmers_drafter_has_transformers_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(kind, "draft_quantization", lambda _: None)
    target = save_tiny_model(tmp_path / "target", "muse_glimmer_text")
    oracle = MuseOracle(target, tmp_path / "assistant")
    llm = LLM(target, method="dflash", draft=tmp_path / "assistant", draft_tokens=5)
    recorder = Recorder(llm)
    llm.generate(PROMPTS, greedy(30))
    assert score_errors(oracle, whole_blocks(recorder.first, 5)).max() < 0.02


@pytest.mark.parametrize("stored", [None, "Q8_0"])
@pytest.mark.parametrize("name", ["deepspec-dspark", "dflash2"])
def test_the_heads_and_convolutions_run_in_8_bits(target, tmp_path, name, stored):
    layout, folder = LAYOUTS[name], save_layout(tmp_path, LAYOUTS[name])
    draft = convert_layout(folder, layout, target, stored) if stored else folder
    llm = LLM(target, method="dflash", draft=draft, draft_tokens=layout.depth)
    recorder = Recorder(llm)
    llm.generate(PROMPTS[0], greedy(30))
    blocks = whole_blocks(recorder.first, layout.depth)
    assert np.median(score_errors(Oracle(target, folder, layout), blocks)) < 0.15


@pytest.mark.parametrize("name", ["deepspec-dspark", "specforge-dspark"])
def test_the_confidence_head_moves_the_probability_of_the_top_token(target, tmp_path, monkeypatch, name):
    monkeypatch.setattr(kind, "draft_quantization", lambda _: None)
    layout = LAYOUTS[name]
    llm = LLM(target, method="dflash", draft=save_layout(tmp_path, layout), draft_tokens=6)
    recorder, oracle = Recorder(llm), Oracle(target, tmp_path, layout)
    llm.generate(PROMPTS[0], greedy(8))
    block = recorder.blocks[0]
    for (path, children), hidden in zip(block.children.items(), oracle.hidden(block.tokens), strict=True):
        previous = (*block.tokens, *path)[-1]
        expected = (oracle.scores(hidden, previous).softmax(0).max().item() + oracle.confidence(hidden, previous)) / 2
        assert list(children.values()) == pytest.approx([expected], abs=0.005)


def test_siblings_make_room_for_a_confident_top_token():
    probs = with_confidence(Arrays(), np.array([[0.6, 0.4], [1.0, 0.0], [0.6, 0.4]]), np.array([1.0, 0.5, 0.2]))
    assert probs == pytest.approx(np.array([[0.8, 0.2], [0.75, 0.0], [0.4, 0.4]]))


@given(st.lists(st.integers(0, 90), min_size=1, max_size=3), st.integers(5, 70), st.booleans(), st.booleans())
def test_a_restricted_row_sees_exactly_its_window(lengths, window, causal, on_host):
    rows, expected = Rows(), []
    for number, length in enumerate(lengths):
        pages = [10 * number + page for page in (3, 0, 6, 1, 5, 2, 4)]
        rows.add_sequence(pages)
        for first, size in ((length, 5), (length + 5, 3)):  # D²SD drafts several blocks for one sequence.
            add_block(rows, [0] * size, length, first)
            for row in range(size):
                context = range(max(0, length + row - window + 1), length)
                seen = [*context, *range(first, first + (row + 1 if causal else size))]
                expected.append((locate(pages, first + row), sorted(locate(pages, slot) for slot in seen)))
    rows = to_lists(restrict(Arrays() if on_host else FixedShapes(), to_arrays(rows), window, causal=causal))
    for row, (written, seen) in enumerate(expected):
        pages = rows.tables[rows.sequences[row]]
        assert locate(pages, rows.slots[row]) == written
        assert sorted(locate(pages, slot) for slot in (*range(rows.prefixes[row]), *rows.ancestor_slots[row])) == seen


@pytest.fixture(params=[MARKOV, {"selector_rank": RANK, "selector_top_k": 16}], ids=["markov", "selector"])
def accurate(request, trained, tmp_path):
    """The trained drafter, with a head too faint to spoil it."""
    folder = shutil.copytree(trained, tmp_path / "accurate", ignore=shutil.ignore_patterns("work"))
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"] |= request.param
    (folder / "config.json").write_text(json.dumps(config))
    head = extra_tensors(Layout("dflash", request.param), gain=0.2)
    save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    "settings",
    [{"method": "auto"}, {"method": "tree", "draft_tokens": 5, "overlap": True}, {"method": "d2sd", "draft_tokens": 4}],
    ids=lambda settings: settings["method"],
)
def test_conditioned_trees_are_accepted_and_give_the_plain_text(target, accurate, settings):
    sampled = {"temperature": 0.4, "seed": 3, "max_tokens": 30}
    params = [
        greedy(30),
        SamplingParams(**sampled, top_p=0.9, repetition_penalty=1.1, ignore_eos=True),
        SamplingParams(**sampled, structured_outputs=StructuredOutputsParams(regex="[a-z]{8}: yes, [0-9]{8}")),
    ]
    llm = LLM(target, draft=accurate, **settings)
    results, expected = (each.generate(QUESTIONS, params) for each in (llm, LLM(target, method="plain")))
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert "draft_tokens" not in settings or all(result.stats.accepted for result in results)
    assert_idle(llm)


@pytest.mark.slow_unless(padded=[False])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_lone_drafter_is_its_own_second(target, tmp_path, monkeypatch, name, padded):
    """Each branch has the oracle's scores for the tokens that it was shown, from the first pass's KV cache."""
    monkeypatch.setattr(kind, "draft_quantization", lambda _: None)
    layout, folder = LAYOUTS[name], save_layout(tmp_path, LAYOUTS[name])
    expected = list(map(outcome, LLM(target, method="plain").generate(PROMPTS, greedy(12))))
    if padded:
        pad_like_a_gpu(monkeypatch)
    llm = LLM(target, method=D2SDSettings(rows=40), draft=folder, draft_tokens=layout.depth)
    drafter = engine_of(llm).speculation.drafter
    assert drafter.runner is drafter.second
    recorder = Recorder(llm)
    assert list(map(outcome, llm.generate(PROMPTS, greedy(12)))) == expected
    blocks = whole_blocks(recorder.second, layout.depth)
    assert score_errors(Oracle(target, folder, layout), blocks).max() < 0.02
    assert len({len(block.shown) for block in blocks}) >= 4
    for block in blocks:  # The branch replaces the first draft's token, and goes on to the block's end.
        assert sum(path[:-1] == block.shown for path in block.tree) == 2
        assert list(map(len, block.children)) == list(range(len(block.shown), layout.depth))
    assert_idle(llm)


def test_training_refuses_a_head_that_it_cannot_keep(target, accurate, tmp_path, capsys):
    assert run(train_arguments(target, tmp_path / "out", "--init", accurate))
    assert "which training cannot keep" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("metadata", "named"),
    [
        ({"dflash.attention.value_scale": 0.7}, "attention.value_scale"),
        ({"dflash.rope.scaling.type": "dynamic"}, "dynamic"),
        ({"dflash.rope.dimension_count": 12}, "rope.dimension_count"),
        ({"dflash.target_layers": [0, 1]}, "from 1 on"),
        ({"dflash.target_layers": [1, 3]}, "beyond the layers"),
        ({"dflash.attention.sliding_window_pattern": None}, "sliding_window_pattern"),
        ({"dflash.conv_kernel_size": None}, "attention_conv.base_kernel"),
        ({"dflash.vocab_size": 300}, "another vocab_size"),
        ({"tokenizer.ggml.mask_token_id": None}, "mask_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_variant_or_fault_is_refused_by_name(target, tmp_path, metadata, named):
    layout = LAYOUTS["dflash2"]
    with pytest.raises(ForedraftError, match=f"drafter.gguf.*{named}"):
        LLM(target, draft=convert_layout(save_layout(tmp_path, layout), layout, target, metadata=metadata))
