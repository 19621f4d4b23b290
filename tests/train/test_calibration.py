"""A block drafter's calibration: training and the engine against its equations, and its place in the checkpoint."""

import json
import shutil

import numpy as np
import pytest
import torch
from blocks import Paper, Recorder, apply_padding
from engines import greedy
from packed import teacher_of
from safetensors.torch import load_file
from torch.nn import functional
from training import train

from foredraft import LLM, D2SDSettings, ForedraftError
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.train.data.corpus import Corpus
from foredraft.train.recipes.dflash_student import BlockStudent


def corrections(folder, embedding, states, previous):
    """The recurrence written out, for the masks of one block and the token before each."""
    weights = {name: each.float() for name, each in load_file(folder / "calibration/model.safetensors").items()}
    memory, results = torch.zeros(len(weights["calibration.mix.bias"])), []
    for state, token in zip(states, previous, strict=False):
        inputs = torch.cat([embedding[token].float(), state, memory])
        memory = functional.silu(weights["calibration.mix.weight"] @ inputs + weights["calibration.mix.bias"])
        results.append(weights["calibration.correct.weight"] @ memory)
    return torch.stack(results)


def final_loss(folder):
    return json.loads((folder / "history.json").read_text())["loss"]


@pytest.mark.slow
def test_it_predicts_better_than_the_same_training_without_it(target, trained, calibrated, tmp_path):
    options = ["--init", trained, "--data", trained / "work/data", "--epochs", 4, "--learning-rate", 0.004]
    without = train(target, tmp_path / "out", *options, prompts=80)
    assert not (without / "calibration").exists()
    assert final_loss(calibrated) < final_loss(without)


def test_training_follows_the_equations_and_starts_again_at_each_blocks_first_mask(target, trained, calibrated):
    source, entries = open_drafter(calibrated), Corpus(trained / "work/data").entries
    teacher = teacher_of(target, entries, [0, 1])
    student = BlockStudent(source.config, teacher, entries, source.tensors())
    tokens, states = torch.arange(40, 52).view(2, 6), torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))
    is_mask = torch.tensor([[0, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1]]).bool()
    expected = [
        corrections(calibrated, teacher.embedding, states[0], tokens[0]),
        corrections(calibrated, teacher.embedding, states[1, 2:], tokens[1, 2:]),
    ]
    assert torch.cat(expected).abs().max() > 0.1
    actual = student.calibration(states, tokens, is_mask)[is_mask[:, 1:]]
    torch.testing.assert_close(actual, torch.cat(expected), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"padded": True}], ids=str)
def test_each_node_of_the_engines_tree_is_scored_after_its_own_path(target, calibrated, monkeypatch, settings):
    monkeypatch.setattr("foredraft.drafters.block.dflash.kind.draft_quantization", lambda backend: None)
    paper, settings = Paper(target, calibrated), apply_padding(monkeypatch, settings)
    llm = LLM(target, method=D2SDSettings(width=2, branches=2), draft=calibrated, draft_tokens=5, **settings)
    recorder = Recorder(llm)
    llm.generate("question 3", greedy(12))
    blocks = recorder.first[0] + recorder.second[0]
    first_step = [(block.tokens, block.shown, *node) for block in blocks for node in block.scores.items()]
    head, paper.target.lm_head = paper.target.lm_head, torch.nn.Identity()
    embedding = paper.target.model.embed_tokens.weight
    assert {len(path) for _, _, path, _ in first_step} == set(range(5))
    assert any(shown for _, shown, _, _ in first_step)
    for tokens, shown, path, logits in first_step:
        states = paper.logits(paper.aux_hidden_layers(tokens)[:-1], [tokens[-1], *shown])
        gains = corrections(calibrated, embedding, states, [tokens[-1], *path][len(shown) :])
        np.testing.assert_allclose(logits, head(states[len(gains) - 1] + gains[-1]), atol=0.02)


@pytest.mark.parametrize("method", ["dflash", "d2sd", "auto"])
def test_the_text_is_that_of_plain_decoding(target, calibrated, method):
    prompts = ["question 1", "question 22", "another"]
    expected = LLM(target, method="plain").generate(prompts, greedy(30))
    results = LLM(target, method=method, draft=calibrated).generate(prompts, greedy(30))
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]


@pytest.mark.slow
def test_a_second_drafter_without_one_starts_again_from_the_first(target, trained, tmp_path):
    options = ["--init", trained, "--calibration", "previous", "--data", trained / "work/data", "--epochs", 0.5]
    out = train(target, tmp_path / "out", *options, "--method", "d2sd", prompts=80)
    first, second = (load_file(each / "calibration/model.safetensors") for each in (out, out / "second"))
    name = "calibration.correct.weight"  # A new one is zero, and the second stage has too few steps to learn it.
    assert functional.cosine_similarity(first[name].flatten().float(), second[name].flatten().float(), 0) > 0.95


def test_it_is_refused_beside_a_cap_on_the_logits(target, calibrated, tmp_path):
    path = shutil.copytree(calibrated, tmp_path / "copy", ignore=shutil.ignore_patterns("work")) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"final_logit_softcapping": 30}))
    with pytest.raises(ForedraftError, match="scaled logits and calibration_size"):
        LLM(target, method="dflash", draft=path.parent)


def test_other_engines_find_only_the_published_tensors(trained, calibrated):
    assert [path.name for path in calibrated.glob("*.safetensors")] == ["model.safetensors"]
    assert load_file(calibrated / "model.safetensors").keys() == load_file(trained / "model.safetensors").keys()


@pytest.mark.slow
def test_a_new_drafter_has_one_and_a_copy_without_it_is_refused(target, tmp_path):
    out = train(target, tmp_path / "out", "--epochs", 0.2)
    (out / "calibration/model.safetensors").unlink()
    with pytest.raises(ForedraftError, match=r"calibration/model\.safetensors"):
        LLM(target, method="dflash", draft=out)
