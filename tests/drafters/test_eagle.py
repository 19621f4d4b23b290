"""EAGLE-3: what each layout computes, which hidden states it reads, and what is refused."""

import json
from pathlib import Path

import numpy as np
import pytest
from eagles import (
    DEPTH,
    DRAFT_VOCAB,
    LAYOUTS,
    Paper,
    drafter_of,
    record_nodes,
    run_ahead,
    save_eagle_drafter,
    save_eagle_gguf,
    stored_case,
)
from engines import assert_idle, engine_of, greedy, outcome
from gguf_files import convert
from padding import pad_like_a_gpu
from tiny import save_tiny_model

from foredraft import LLM, Eagle3Settings, ForedraftError, StructuredOutputsParams
from foredraft.drafters.state.drafter import StateDrafter
from foredraft.drafters.state.eagle import kind
from foredraft.ops.row_arrays import to_arrays
from foredraft.ops.rows import Rows

# For each layout, the first 16 logits at three depths, as its authors' code computed them from `random_tensors` and
# `stored_case`. The docstring of `eagle.kind` says which code that was.
AUTHORS_LOGITS = json.loads(Path(__file__).with_name("eagle_logits.json").read_text())
GGUF_LAYOUTS = ["original", "narrow original", "speculators"]
# With so few likely tokens, even a random drafter has some of its drafts accepted.
FEW = dict.fromkeys(DRAFT_VOCAB[12:15].tolist(), 100)
PAGES = "0123456789abcdef" * 2


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("target"), num_hidden_layers=DEPTH, intermediate_size=96)


@pytest.fixture
def unquantised(monkeypatch):
    monkeypatch.setattr(kind, "draft_quantization", lambda backend: None)


def stored_case_logits(llm, layout):
    """[3, 16], as in `AUTHORS_LOGITS`."""
    (tokens, states, path), model = stored_case(layout), drafter_of(llm).model
    committed, logits = Rows(input_embeds=states), []
    committed.add_sequence([3, 1], tokens[1:])
    committed.want_logits()
    states = model.absorb(to_arrays(committed))
    for depth, token in enumerate([tokens[-1], *path]):
        rows = Rows(input_embeds=states)
        rows.add_sequence([3, 1])
        rows.add_node(token, len(tokens), range(len(tokens), len(tokens) + depth))
        own, vocabulary, states = model.predict(model.own_rows(to_arrays(rows)))
        assert vocabulary is None if layout == "deepspec" else np.array_equal(vocabulary, DRAFT_VOCAB)
        logits.append(own[0, :16])
    return np.array(logits)


def assert_papers_logits(paper, nodes, samples):
    assert len(nodes) >= samples
    for tokens, path, logits in nodes[:: len(nodes) // samples]:
        assert np.abs(logits - paper.logits(tokens, path)).max() < 0.03


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_has_its_authors_logits(target, tmp_path, unquantised, layout, device):
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path, layout), draft_tokens=3, device=device)
    assert np.abs(stored_case_logits(llm, layout) - AUTHORS_LOGITS[layout]).max() < 0.01


@pytest.mark.parametrize(("dtype", "tolerance"), [("F32", 0.01), ("Q8_0", 0.2)])
@pytest.mark.parametrize("layout", GGUF_LAYOUTS)
def test_a_gguf_file_has_the_logits_of_its_original(
    target, tmp_path, monkeypatch, unquantised, layout, dtype, tolerance
):
    monkeypatch.setenv("FOREDRAFT_ISA", "portable")  # Rounding in 8 bits differs between instruction sets.
    llm = LLM(target, method="eagle3", draft=save_eagle_gguf(tmp_path / "e.gguf", layout, dtype), draft_tokens=3)
    assert np.abs(stored_case_logits(llm, layout) - AUTHORS_LOGITS[layout]).max() < tolerance


def test_it_runs_in_8_bits_by_default(target, tmp_path):
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=3)
    assert 0.005 < np.abs(stored_case_logits(llm, "original") - AUTHORS_LOGITS["original"]).max() < 0.2


@pytest.mark.parametrize(
    ("layout", "form"),
    [*((layout, "folder") for layout in ("original", "specforge", "deepspec")), ("specforge", "gguf")],
)
def test_each_layout_reads_the_hidden_states_that_it_was_trained_on(target, tmp_path, unquantised, layout, form):
    folder = save_eagle_drafter(tmp_path, layout)
    draft = save_eagle_gguf(tmp_path / "e.gguf", layout) if form == "gguf" else folder
    llm = LLM(target, method="eagle3", draft=draft, draft_tokens=3)
    nodes = record_nodes(llm)
    llm.generate("the cat", greedy(6))
    assert_papers_logits(Paper(target, folder, LAYOUTS[layout][1]), nodes, 5)


def test_top_level_layer_ids_name_the_inputs_of_layers(target, tmp_path, unquantised):
    folder = save_eagle_drafter(tmp_path, "angelslim", eagle_aux_hidden_state_layer_ids=[1, 4, 8])
    llm = LLM(target, method="eagle3", draft=folder, draft_tokens=3)
    nodes = record_nodes(llm)
    llm.generate("the cat", greedy(6))
    assert_papers_logits(Paper(target, folder, [1, 4, 8]), nodes, 5)


@pytest.mark.slow_unless(settings=[{"cache_tokens": 128}])
@pytest.mark.parametrize("pace", ["in turn", "ahead", "padded"])
@pytest.mark.parametrize("settings", [{}, {"cache_tokens": 128}, {"overlap": True}], ids=str)
def test_every_node_of_a_tree_has_the_logits_of_the_paper_rebuilt_from_scratch(
    target, tmp_path, monkeypatch, unquantised, settings, pace
):
    """So no sibling, rejected node, other request, reused page or preemption leaves a trace."""
    folder = save_eagle_drafter(tmp_path, tensors={"embed_tokens.weight": None})
    if pace == "padded":
        pad_like_a_gpu(monkeypatch)
    llm = LLM(target, method=Eagle3Settings(width=2, rows=8), draft=folder, draft_tokens=4, **settings)
    nodes = record_nodes(run_ahead(llm) if pace == "ahead" else llm)
    for _ in ("cold", "warm"):
        results = llm.generate(["q", PAGES + "x", PAGES + "xyz"], greedy(40, logit_bias=FEW))
    assert max(len(result.stats.accepted_by_position) for result in results) >= 3
    assert sum(result.stats.accepted for result in results) > 20
    assert results[2].stats.cached_tokens == len(PAGES)
    assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in settings)
    assert_papers_logits(Paper(target, folder, LAYOUTS["original"][1]), nodes, 40)
    assert_idle(llm)


def test_a_page_is_reused_only_if_the_token_after_it_matches(target, tmp_path, unquantised):
    """The drafter's last key in a page is made from that token."""
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=2)
    nodes = record_nodes(llm)
    results = [llm.generate(PAGES + ending, greedy(4))[0] for ending in ("x", "y", "x", "yz")]
    assert [result.stats.cached_tokens for result in results] == [0, 16, 32, 32]
    assert_papers_logits(Paper(target, tmp_path, LAYOUTS["original"][1]), nodes, len(nodes))


def test_samples_copy_the_drafters_part_of_a_prompts_tail(target, tmp_path, unquantised):
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=2)
    nodes = record_nodes(llm)
    results = llm.generate(PAGES + "0123456789", greedy(4, n=3))
    assert [result.stats.cached_tokens for result in results] == [0, 41, 41]
    assert_papers_logits(Paper(target, tmp_path, LAYOUTS["original"][1]), nodes, len(nodes))


def test_a_request_that_does_not_speculate_leaves_pages_that_the_drafter_can_use(target, tmp_path, unquantised):
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=2)
    nodes = record_nodes(llm)
    [first] = llm.generate([list(b"once")], greedy(40, speculate=False))
    [second] = llm.generate([[*b"once", *first.token_ids]], greedy(4))
    assert second.stats.cached_tokens == 32
    assert_papers_logits(Paper(target, tmp_path, LAYOUTS["original"][1]), nodes, len(nodes))


def test_a_request_that_resumes_from_cached_pages_waits_for_a_hidden_state(target, tmp_path, unquantised):
    """It is preempted just as its pages are full, and meanwhile the state at its seat is lost."""
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=2)
    nodes, scheduler = record_nodes(llm), engine_of(llm).scheduler
    schedule = scheduler.schedule

    def preempting():
        if not scheduler.preemptions and scheduler.running and len(scheduler.running[0].tokens) == 33:
            scheduler._preempt(scheduler.running[0], last=False)
            drafter_of(llm).open_seats(2)
        return schedule()

    scheduler.schedule = preempting
    llm.generate([list(PAGES[:31].encode())], greedy(6))
    assert scheduler.preemptions == 1
    assert sorted({len(tokens) for tokens, _, _ in nodes}) == [32, 34, 35]
    assert_papers_logits(Paper(target, tmp_path, LAYOUTS["original"][1]), nodes, len(nodes))


@pytest.mark.parametrize("ahead", [False, True])
def test_a_sliding_window_hides_older_tokens_and_older_nodes(target, tmp_path, unquantised, ahead):
    folder = save_eagle_drafter(tmp_path, layer_types=["sliding_attention"], sliding_window=20)
    llm = LLM(target, method="eagle3", draft=folder, draft_tokens=2)
    nodes = record_nodes(run_ahead(llm) if ahead else llm)
    llm.generate(PAGES, greedy(30))
    assert_papers_logits(Paper(target, folder, LAYOUTS["original"][1], window=20), nodes, 28)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text"])
def test_its_window_is_its_own_beside_a_target_that_gives_pages_back(tmp_path, unquantised, family):
    target = save_tiny_model(tmp_path / "target", family)
    ids = {"eagle_aux_hidden_state_layer_ids": [1, 1, 1]}
    folder = save_eagle_drafter(tmp_path, "angelslim", layer_types=["sliding_attention"], sliding_window=70, **ids)
    llm = run_ahead(LLM(target, method="eagle3", draft=folder, draft_tokens=2))
    nodes = record_nodes(llm)
    llm.generate([PAGES * 3, "q"], greedy(40, logit_bias=FEW))
    assert_papers_logits(Paper(target, folder, [1, 1, 1], window=70), nodes, 20)
    assert_idle(llm)


def test_it_runs_on_the_host_beside_a_target_that_pads_its_rows(target, tmp_path, monkeypatch, unquantised):
    pad_like_a_gpu(monkeypatch)
    llm = LLM(target, method="eagle3", draft=save_eagle_drafter(tmp_path), draft_tokens=2, draft_device="reference")
    nodes, model, slots = record_nodes(llm), drafter_of(llm).model, []
    absorb = model.absorb
    model.absorb = lambda rows: slots.extend(rows.slots) or absorb(rows)
    llm.generate(["q", PAGES], greedy(12, logit_bias=FEW))
    assert min(slots) == 0
    assert_papers_logits(Paper(target, tmp_path, LAYOUTS["original"][1]), nodes, 20)
    assert_idle(llm)


def test_a_users_class_can_build_on_the_model(target, tmp_path):
    class Wide(StateDrafter):
        draft_kind = "eagle3"

        def __init__(self, model):
            super().__init__(model, width=3)

    llm = LLM(target, method=Wide, draft=save_eagle_drafter(tmp_path), draft_tokens=3)
    params = greedy(20, logit_bias=FEW)
    [result] = llm.generate("q", params)
    assert outcome(result) == outcome(LLM(target, method="plain").generate("q", params)[0])
    assert result.stats.accepted
    assert_idle(llm)


@pytest.mark.slow_unless(method=["eagle3"])
@pytest.mark.parametrize("method", ["eagle3", "tree", "auto"])
@pytest.mark.parametrize("draft_tokens", [None, 3])
def test_a_reduced_vocabulary_keeps_the_text_of_every_kind_of_request(target, tmp_path, method, draft_tokens):
    settings = [
        greedy(40),
        greedy(40, temperature=3, seed=1, logit_bias=FEW, top_k=3, n=2),
        greedy(40, logit_bias=FEW, frequency_penalty=0.5),
        greedy(40, structured_outputs=StructuredOutputsParams(regex="([aiq]{3}, ){9}"), ignore_eos=False),
        greedy(9, structured_outputs=StructuredOutputsParams(regex="[bc]+"), ignore_eos=False),  # None can be drafted.
    ]
    prompts = [PAGES * 3] * len(settings)  # This is longer than the drafter's max_position_embeddings.
    llm = LLM(target, method=method, draft=save_eagle_drafter(tmp_path, "speculators"), draft_tokens=draft_tokens)
    results, plain = (each.generate(prompts, settings) for each in (llm, LLM(target, method="plain")))
    assert list(map(outcome, results)) == list(map(outcome, plain))
    assert draft_tokens is None or all(result.stats.accepted for result in results[1:5])
    assert_idle(llm)


@pytest.mark.parametrize("settings", [{}, {"draft_device": "reference"}], ids=str)
def test_it_borrows_the_embedding_and_the_head_of_a_gguf_target(target, tmp_path, unquantised, settings):
    folder = save_eagle_drafter(tmp_path, "deepspec", tensors={"embed_tokens.weight": None, "lm_head.weight": None})
    llm = LLM(convert(target, tmp_path / "t.gguf"), method="eagle3", draft=folder, draft_tokens=2, **settings)
    nodes = record_nodes(llm)
    llm.generate("the cat", greedy(6))
    assert_papers_logits(Paper(target, folder, LAYOUTS["deepspec"][1]), nodes, 5)


@pytest.mark.parametrize(
    ("layout", "changes", "cause"),
    [
        ("original", {"num_hidden_layers": 2}, "variant with num_hidden_layers = 2"),
        ("original", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state = False"),
        ("original", {"architectures": ["EagleLlamaForCausalLM"]}, "EagleLlamaForCausalLM"),
        ("original", {"rope_scaling": {"rope_type": "dynamic"}}, "RoPE type 'dynamic'"),
        ("original", {"use_qk_norm": True}, "use_qk_norm = True"),
        ("original", {"embedding_multiplier": 12}, "embedding_multiplier = 12"),
        ("original", {"vocab_size": 300}, "whose vocab_size is 300"),
        ("original", {"hidden_size": 128}, "whose hidden_size is 128"),
        ("original", {"tensors": {"d2t": DRAFT_VOCAB}}, "offsets, not ids"),
        ("original", {"tensors": {"d2t": None}}, "lacks the tensor d2t"),
        ("original", {"tensors": {"lm_head.weight": None}}, "lacks the tensor lm_head"),
        ("original", {"tensors": {"mask_hidden": np.zeros(3, np.float32)}}, "has the tensor mask_hidden"),
        ("original", {"states": 4}, r"fc.weight of shape \[64, 256\]"),
        ("narrow original", {"tensors": {"embed_tokens.weight": None}}, "lacks the tensor embed_tokens"),
        ("specforge 3.1", {"fc_norm": False}, "has the tensor fc_norm.0.weight"),
        ("speculators", {"speculators_model_type": "peagle"}, "speculators_model_type = 'peagle'"),
        ("speculators", {"transformer_layer_config": {"model_type": "gemma4"}}, "model_type = 'gemma4'"),
        ("speculators", {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}, "a list of layers from 1 up"),
        ("speculators", {"eagle_aux_hidden_state_layer_ids": [1, 2, 11]}, "num_hidden_layers is larger"),
        ("deepspec", {"architectures": ["Gemma4Eagle3Model"]}, "Gemma4Eagle3Model"),
        ("deepspec", {"num_target_layers": 12}, "num_hidden_layers is 12"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(target, tmp_path, layout, changes, cause):
    with pytest.raises(ForedraftError, match=cause) as caught:
        LLM(target, draft=save_eagle_drafter(tmp_path, layout, **changes))
    assert str(tmp_path) in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"metadata": {"block_count": 2}}, "block_count = 2"),
        ({"metadata": {"logit_scale": 0.5}}, "eagle3.logit_scale = 0.5"),
        ({"metadata": {"target_layers": None}}, "target_layers in the model's config is missing"),
        ({"tensors": {"d2t": np.zeros(32, np.int64)}}, "ids, not offsets"),
        ({"tensors": {"d2t": np.float32(DRAFT_VOCAB)}}, "not 32 integers"),
    ],
)
def test_a_gguf_file_that_cannot_be_run_is_refused(target, tmp_path, changes, cause):
    with pytest.raises(ForedraftError, match=cause):
        LLM(target, draft=save_eagle_gguf(tmp_path / "e.gguf", "original", **changes))


def test_it_is_told_apart_from_other_models(target, tmp_path):
    folder = save_eagle_drafter(tmp_path)
    with pytest.raises(ForedraftError, match="is a trained drafter, not a whole model"):
        LLM(folder)
    with pytest.raises(ForedraftError, match="is an EAGLE-3 drafter, which chain cannot use; use one of tree, eagle3"):
        LLM(target, method="chain", draft=folder)
    with pytest.raises(ForedraftError, match="is a whole model, which eagle3 cannot use"):
        LLM(target, method="eagle3", draft=target)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ForedraftError, match="only pickled weights"):
        LLM(target, draft=folder)
