"""FlexDraft in training, against the paper's equations and against the engine."""

import json
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from engines import greedy
from flex import FlexPaper, assert_a_replay_has_the_papers_states, save_family_pair, save_flex_drafter
from packed import GivenStates, operations_of_a_step, packed, piece, sample_of, teacher_of
from safetensors.torch import load_file
from tiny import FAMILIES, save_tiny_model
from training import train, train_arguments

from foredraft import LLM
from foredraft.cli import run
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.methods import choose_method
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.ops import Pointwise
from foredraft.train.data.corpus import Corpus, Sample
from foredraft.train.export import write_checkpoint
from foredraft.train.recipes.flexdraft_replay import replaying_drafter
from foredraft.train.recipes.flexdraft_student import FlexStudent
from foredraft.train.recipes.labels import TEMPERATURE, Labels
from foredraft.train.replay import pages_needed, replay
from foredraft.train.trainer.soap import Soap

LAYERS = [0, 1, 2]


@pytest.fixture(scope="module")
def entries(flexed):
    return [entry for entry in Corpus(flexed / "work/data").entries if entry.reply_length > 30]


@pytest.fixture(scope="module")
def teacher(deep, entries):
    return teacher_of(deep, entries, LAYERS)


@pytest.fixture
def student(teacher, entries, flexed):
    source = open_drafter(flexed)
    return FlexStudent(source.config, teacher, entries, source.tensors(teacher.source.config))


def draft_states(student, batch, bonuses=None):
    bonuses = batch.tokens.gather(1, batch.anchors).flatten() if bonuses is None else bonuses
    return student.states(batch, bonuses[:, None].expand(-1, 4)).unflatten(0, (-1, 4)).detach()


def write(student, teacher, like, folder, bits=16):
    settings = {"target": teacher.identity, "draft_vocab": teacher.draft_vocab, "training": {}, "bits": bits}
    write_checkpoint(folder, open_drafter(like).files.json, student.tensors(), **settings)
    return folder


def family_student(folder, family, entries):
    """A random drafter in training, which is given transformers' states. Also returns its oracle and its teacher."""
    through_head = {"anchor_bias_mlp.2.weight": torch.eye(64, 24), "anchor_bias_mlp.2.bias": torch.ones(64)}
    model, draft = save_family_pair(folder, family, tensors=through_head, flex={"anchor_bias_through_head": True})
    paper, source, teacher = FlexPaper(model, draft), open_drafter(draft), teacher_of(model, entries, LAYERS)
    teacher.states = GivenStates(cache(lambda entry: paper.layer_states(entry.tokens()[:-1])))
    teacher.states.layers = list(range(source.config.target_layers))
    return FlexStudent(source.config, teacher, entries[:2], source.tensors(teacher.source.config)), paper, teacher


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_packed_branch_is_the_papers_at_its_anchor(entries, tmp_path, family):
    """Texts share lanes, and are longer than the windows."""
    student, paper, teacher = family_student(tmp_path, family, entries)
    lanes = [[piece(entries[0], 0, 21, 20), piece(entries[1], 1, 2)], [piece(entries[1], 0, 9, 4)]]
    anchored = [each.entry.tokens()[: anchor + 1] for lane in lanes for each in lane for anchor in each.anchors]
    expected = torch.stack([paper.logits(tokens.tolist(), 5) for tokens in anchored])
    assert (paper.target.lm_head(draft_states(student, packed(lanes, 5, teacher.states))) - expected).abs().max() < 1e-4


@pytest.mark.slow_unless(family=["qwen3_5_moe_text"])
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gemma4_text", "gemma4_moe", "gpt_oss", "lfm2", "ministral3"])
def test_a_step_in_any_kind_of_layer_never_waits_and_reaches_every_weight(entries, tmp_path, monkeypatch, family):
    """It runs in bf16, as on a GPU."""
    monkeypatch.setattr("packed.Pointwise", partial(Pointwise, torch.bfloat16))
    student, _, teacher = family_student(tmp_path, family, entries)
    few, many = ([[piece(entry, 8) for entry in entries[:side]]] * side for side in (2, 16))
    counts = [operations_of_a_step(student, teacher, lanes) for lanes in (few, many)]
    assert counts[0] == counts[1]
    assert (counts[1]["waits"], counts[1]["uploads"]) == (0, 8)
    student(packed(few, 5, teacher.states), 0)[0].backward()
    assert all(0 < weight.grad.abs().sum() < torch.inf for weight in student.weights)


def test_the_loss_is_against_the_targets_capped_logits(entries, tmp_path):
    _, paper, teacher = family_student(tmp_path, "gemma3_text", entries)
    entry, states = entries[0], torch.randn(1, 64, generator=torch.Generator().manual_seed(0))
    loss = Labels(packed([[piece(entry, 1)]], 2, teacher.states), 2, teacher).loss(states, torch.tensor([[True]]))
    wanted = (paper.target(entry.tokens()[None, : entry.reply_start + 1]).logits[:, -1] / TEMPERATURE).softmax(1)
    assert torch.isclose(loss, torch.nn.functional.cross_entropy(paper.target.lm_head(states), wanted), rtol=1e-4)


def test_a_branch_sees_nothing_from_its_bonus_on_but_through_the_calibration(student, teacher, entries):
    batch = packed([[piece(entries[0], 0, 9, 4)]], 5, teacher.states)

    def changed(before, after):
        return (before != after).flatten(1).any(1).tolist()

    before = draft_states(student, batch, torch.tensor([1, 2, 3]))
    assert changed(before, draft_states(student, batch, torch.tensor([1, 7, 3]))) == [False, True, False]
    batch.states[0, batch.anchors[0, 1] :] += 1
    assert changed(before, draft_states(student, batch, torch.tensor([1, 2, 3]))) == [False, False, True]
    student.weights[-2].data.zero_()  # the calibration's last matrix
    assert not any(changed(*(draft_states(student, batch, torch.full((3,), bonus)) for bonus in (1, 2))))


@pytest.mark.parametrize(("bits", "error"), [(16, 0.01), (8, 0.05)])
def test_saving_and_loading_keep_the_drafts(student, teacher, entries, flexed, tmp_path, bits, error):
    source = open_drafter(write(student, teacher, flexed, tmp_path, bits))
    loaded = FlexStudent(source.config, teacher, entries, source.tensors(teacher.source.config))
    batch = packed([[piece(entries[0], 20)]], 5, teacher.states)
    assert (draft_states(loaded, batch) - draft_states(student, batch)).std() < error * draft_states(
        student, batch
    ).std()


def clearest(model, entries):
    """The entry furthest from a tie between two tokens, which the drafter's 8 bits could break either way."""
    prompts = [entry.tokens()[: entry.reply_start].tolist() for entry in entries]
    results = LLM(model, method="plain").generate(prompts, greedy(31, logprobs=2))
    margins = [min(max(each.top.values()) - min(each.top.values()) for each in result.logprobs) for result in results]
    return entries[margins.index(max(margins))]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["flexed", "chained"])
def test_overfitting_one_reply_makes_every_step_a_whole_block(deep, teacher, entries, tmp_path, request, form):
    flexed = request.getfixturevalue(form)
    torch.manual_seed(0)
    student, entry = FlexStudent(open_drafter(flexed).config, teacher, entries), clearest(deep, entries)
    optimiser, steps = Soap(student.named_parameters(), Pointwise()), 700
    batch = packed([[piece(entry, 0, 30, 5)]], 5, teacher.states)
    for step in range(1, steps):
        student(batch, 0)[0].backward()
        optimiser.step(step, 0.01 * (1 - step / steps))
    llm = LLM(deep, method="flexdraft", draft=write(student, teacher, flexed, tmp_path), draft_tokens=4)
    [result] = llm.generate([entry.tokens()[: entry.reply_start].tolist()], greedy(31))
    assert result.stats.tokens_per_step == 5


def test_a_step_never_waits_and_is_the_same_for_4_samples_and_256(student, teacher, entries):
    few, many = (
        operations_of_a_step(student, teacher, [[piece(entry, 8) for entry in entries[:side]]] * side)
        for side in (2, 16)
    )
    assert few == many
    assert (many["waits"], many["uploads"]) == (0, 8)


def test_a_replay_takes_the_engines_steps(deep, flexed, teacher, entries):
    method, backend = choose_method("flexdraft", draft_tokens=4, acceptance="match", overlap=False), CpuBackend(1)
    drafter = replaying_drafter(open_drafter(flexed), teacher.source, method, backend, pages_needed(99))
    samples = [sample_of(entry) for entry in entries[:16]]
    tapped = [Sample(s.number, s.tokens, s.reply_start, teacher.states_at(s.states, [0, 1])) for s in samples]
    played = sum(count.steps for count in replay(drafter, method, tapped, backend, pages_needed(99)).values())
    prompts = [sample.tokens[: sample.reply_start].tolist() for sample in samples]
    llm = LLM(deep, method="flexdraft", draft=flexed, draft_tokens=4)
    results = llm.generate(prompts, [greedy(entry.reply_length) for entry in entries[:16]])
    assert played == pytest.approx(sum(result.stats.steps for result in results), rel=0.02)
    assert played < 0.9 * sum(len(result.token_ids) for result in results)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gemma4_text", "gemma4_unified_text", "phi3"])
def test_a_replay_fills_every_kind_of_cache(tmp_path, family):
    backend = CpuBackend(1)
    backend.quantizes = False  # In 8 bits, Gemma's unscaled attention strays by as much as a wrong key might.
    assert_a_replay_has_the_papers_states(tmp_path, family, backend)


@pytest.mark.parametrize(("attention", "tuned"), [(7, 4), (2, 6)])
def test_the_default_layers_reach_one_with_attention(tmp_path, attention, tuned):
    model = save_tiny_model(tmp_path / "model", "lfm2", num_hidden_layers=8, full_attn_idxs=[attention])
    out = train(model, tmp_path / "out", "--method", "flexdraft", "--epochs", 1, "--max-tokens", 8, prompts=8)
    assert open_drafter(out).config.layers == tuned


def test_no_tuned_layer_may_share_the_first_layers_keys(tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model", "gemma4_text")
    assert run(train_arguments(model, tmp_path / "out", "--method", "flexdraft", "--layers", 2)) != 0
    assert "--layers must be below 2" in " ".join(capsys.readouterr().err.split())


def test_init_adapts_a_drafter_to_a_fine_tune(flexed, tmp_path):
    tuned = save_tiny_model(tmp_path / "model", seed=1, num_hidden_layers=3)
    out = train(tuned, tmp_path / "out", "--method", "flexdraft", "--init", flexed, "--epochs", 1)
    assert open_drafter(out).config.rank == 128
    assert LLM(tuned, method="flexdraft", draft=out).generate("q", greedy(9))[0].finish_reason == "length"


def test_fewer_layers_and_no_calibration_from_the_same_data(deep, flexed, tmp_path):
    options = ["--method", "flexdraft", "--layers", "1", "--mlp-size", "0", "--epochs", "1", "--bits", "8"]
    out = train(deep, tmp_path / "out", *options, "--data", flexed / "work/data", prompts=80)
    assert json.loads((out / "config.json").read_text())["flexdraft_config"]["target_layer_ids"] == [2]
    assert not any("anchor" in name for name in open_drafter(out).tensors(ModelSource(deep).config))
    assert LLM(deep, method="flexdraft", draft=out, draft_tokens=5).generate("q", greedy(9))[0].stats.drafted


def test_what_cannot_be_trained_is_refused(deep, flexed, trained, tmp_path, capsys):
    for options, words in (
        (["--layers", 3], "--layers must be below the model's 3"),
        (["--init", trained], "takes a FlexDraft drafter"),
        (["--calibration", "both"], "previous or bonus"),
        (["--init", "bundled"], "none is bundled"),
        (["--init", save_flex_drafter(tmp_path / "theirs", deep)], "training cannot keep"),
        (["--init", flexed, "--block-size", 9], "drop --block-size"),
    ):
        assert run(train_arguments(deep, tmp_path / "out", "--method", "flexdraft", *options)) != 0
        assert words in " ".join(capsys.readouterr().err.split())


def test_new_projectors_start_as_the_targets_even_where_those_are_fused(entries, tmp_path):
    model = save_tiny_model(tmp_path / "model", "phi3", num_hidden_layers=3)
    config = replace(open_drafter(save_flex_drafter(tmp_path, model)).config, through_head=True)
    ours = FlexStudent(config, teacher_of(model, entries, LAYERS), entries).tensors()
    fused = torch.cat([ours[f"layers.1.self_attn.{part}_proj.weight"] for part in "qkv"])
    assert torch.allclose(fused, load_file(model / "model.safetensors")["model.layers.2.self_attn.qkv_proj.weight"])


def test_a_layer_that_shares_keys_starts_with_the_projectors_that_made_them(entries, tmp_path):
    trained, _, teacher = family_student(tmp_path, "gemma4_text", entries)
    ours = FlexStudent(trained.config, teacher, entries[:2]).tensors()
    theirs = load_file(tmp_path / "target/model.safetensors")
    for part, layer in {"q_proj": 4, "o_proj": 4, "k_proj": 2, "v_proj": 2, "k_norm": 2}.items():
        name = f"self_attn.{part}.weight"
        assert torch.allclose(ours[f"layers.1.{name}"], theirs[f"model.layers.{layer}.{name}"])
