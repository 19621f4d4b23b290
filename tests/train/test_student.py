"""What training computes, against the paper's equations and against the engine."""

import numpy as np
import pytest
import torch
from blocks import Paper, save_block_drafter
from engines import greedy
from transformers import AutoModelForCausalLM

from foredraft import LLM, D2SDSettings
from foredraft.drafters.block.dflash.kind import make_drafter
from foredraft.drafters.block.dflash.weights import load_block_model
from foredraft.drafters.loading.draft_vocab import read_shortlist
from foredraft.drafters.loading.kinds import open_drafter
from foredraft.methods import choose_method
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.reference.ops import Pointwise
from foredraft.train.data.batches import AnchoredSample, Batches
from foredraft.train.data.corpus import Corpus
from foredraft.train.data.repetition import loop_start
from foredraft.train.export import write_checkpoint
from foredraft.train.recipes import dense
from foredraft.train.recipes import teacher as teaching
from foredraft.train.recipes.dflash_student import BlockStudent
from foredraft.train.replay import pages_needed, replay
from foredraft.train.trainer.soap import Soap


@pytest.fixture(scope="module")
def entries(trained):
    return [entry for entry in Corpus(trained / "work/data").entries if entry.reply_length > 20]


@pytest.fixture(scope="module")
def teacher(target, trained, entries):
    identity = open_drafter(trained).config.target
    return teaching.Teacher(ModelSource(target), identity, [0, 1], entries, torch.device("cpu"), Pointwise())


@pytest.fixture
def student(teacher, entries, tmp_path):
    source = open_drafter(save_block_drafter(tmp_path))
    return BlockStudent(source.config, teacher, entries, source.tensors())


def batch_of(entries):
    return [
        AnchoredSample(entry.read(), torch.tensor([entry.reply_start, entry.reply_start + 2, entry.length - 3]))
        for entry in entries[:2]
    ]


def test_the_corpus_holds_the_targets_replies_and_its_states(target, trained, entries):
    paper, llm = Paper(target, trained), LLM(target, method="plain")
    for entry in entries[:5]:
        sample, tokens = entry.read(), entry.tokens().tolist()
        [result] = llm.generate([tokens[: entry.reply_start]], greedy(entry.reply_length))
        assert tokens[entry.reply_start :] == result.token_ids
        assert torch.allclose(sample.states.float(), paper.aux_hidden_layers(tokens)[:-1], rtol=0.01, atol=0.02)


@pytest.mark.parametrize("shown", [[0] * 6, [3, 0, 1, 4, 2, 1]], ids=["dflash", "variable prefix"])
def test_the_packed_loss_is_that_of_each_block_alone(target, student, entries, tmp_path, shown):
    """The oracle gives a block only the states before its anchor, and has no term for a slot that is shown."""
    paper, model = Paper(target, tmp_path), AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    batch, total, weight = batch_of(entries), 0, 0
    blocks = [(item.sample, anchor) for item in batch for anchor in item.anchors.tolist()]
    for (sample, anchor), count in zip(blocks, shown, strict=True):
        tokens = sample.tokens.tolist()
        if (first := anchor + count) >= len(tokens) - 1:
            continue
        target_probs = (model(sample.tokens[None, :-1]).logits[0, first:] / teaching._TEMPERATURE).softmax(-1)
        log_probs = paper.logits(paper.aux_hidden_layers(tokens)[:anchor], tokens[anchor : first + 1]).log_softmax(-1)
        losses = [float(-(p * log_q).sum()) for p, log_q in zip(target_probs, log_probs, strict=False)]
        reached = np.cumprod([0.5 + 0.5 * np.exp(-loss) for loss in losses])
        total += sum(loss * reached[slot:].sum() for slot, loss in enumerate(losses))
        weight += sum(reached[slot:].sum() for slot in range(len(losses)))
    assert student.loss(batch, torch.tensor(shown))[0].item() == pytest.approx(total / weight, rel=2e-3)


def test_the_fused_attention_of_a_gpu_gives_the_same_loss_and_gradients(student, entries, monkeypatch):
    def descend(**options):
        loss, attention = student.loss(batch_of(entries), torch.tensor([3, 0, 1, 4, 2, 1]), **options)
        return [loss, *torch.autograd.grad(loss, [each for each in student.weights if each.requires_grad])], attention

    expected, _ = descend()
    monkeypatch.setattr(dense, "_FUSING_DEVICES", ("cpu",))
    actual, attention = descend()
    assert attention == []
    assert all(torch.allclose(*pair, atol=1e-4) for pair in zip(actual, expected, strict=True))
    assert len(descend(with_prior=True)[1]) == 2  # the attention prior needs each layer's weights


def test_a_block_sees_neither_later_states_nor_other_blocks(student, entries):
    batch, tokens = batch_of(entries), torch.arange(36).view(6, 6)

    def changed():
        return (states() != before).any(-1).any(-1).tolist()

    def states():
        return student.states(batch, tokens, torch.ones(6, 6).bool())[0].view(6, 6, -1)

    before = states()
    batch[0].sample.states[batch[0].anchors[1] :] += 1
    tokens[4] += 1
    assert changed() == [False, False, True, False, True, False]


def test_a_sampled_softmax_estimates_the_whole_one(teacher, monkeypatch):
    torch.manual_seed(0)
    arguments = torch.randn(64, 64) / 3, torch.randn(64, 64) * 1e-9, torch.arange(64), torch.tensor([1])
    whole = teacher.losses(*arguments).mean()
    monkeypatch.setattr(teaching, "_COMMON", 20)
    monkeypatch.setattr(teaching, "_SAMPLED", 50)
    monkeypatch.setattr(teaching, "_ROUNDED_TO", 1)
    estimates = torch.stack([teacher.losses(*arguments).mean() for _ in range(20)])
    assert estimates.std() > 0
    assert estimates.mean().item() == pytest.approx(whole.item(), abs=0.05)


@pytest.mark.parametrize(("bits", "error"), [(16, 1e-4), (8, 0.02)])
def test_export_and_load(student, teacher, tmp_path, bits, error):
    source = open_drafter(tmp_path)
    extras = {"training": {}, "draft_vocab": [5, 3]}
    write_checkpoint(
        tmp_path / "out", source.files.json, student.tensors(), target=teacher.identity, bits=bits, **extras
    )
    written = open_drafter(tmp_path / "out")
    for name, tensor in source.tensors().items():
        assert abs(written.tensors()[name].astype(float) - tensor).max() <= error * abs(tensor.astype(float)).max(), (
            name
        )
    assert read_shortlist(written.files, 9).tolist() == [3, 5]
    assert "auto_map" not in written.files.json


def test_only_the_second_drafter_is_marked_as_one(trained):
    first, second = (open_drafter(each).files.json["dflash_config"] for each in (trained, trained / "second"))
    assert (first.get("training_mode"), second["training_mode"]) == (None, "vp_drafter")


@pytest.mark.parametrize("method", ["dflash", D2SDSettings(rows=9)], ids=str)
def test_a_replay_takes_the_engines_steps(target, trained, entries, method):
    chosen, backend = choose_method(method, draft_tokens=5, acceptance="match", overlap=False), CpuBackend(1)
    sources = [open_drafter(trained), open_drafter(trained).second()][: 1 + bool(chosen.branches)]
    models = [
        load_block_model(s, ModelSource(target), None, backend, pages_needed(99), quantize="int8") for s in sources
    ]
    played = run = 0
    for entry in entries[:8]:
        count = replay(make_drafter(chosen, 259, models), chosen, [entry.read()], backend, pages_needed(99))[
            entry.number
        ]
        llm = LLM(target, method=method, draft=trained, draft_tokens=5)
        [result] = llm.generate([entry.tokens()[: entry.reply_start].tolist()], greedy(entry.reply_length))
        assert count.tokens == len(result.token_ids) - 1
        played, run = played + count.steps, run + result.stats.steps
    assert played == pytest.approx(run, rel=0.02)  # the stored states are rounded, and the engine's last blocks shrink
    assert played < 0.9 * sum(entry.reply_length for entry in entries[:8])


def test_an_epoch_has_every_anchor_once_however_many_processes_share_it(entries):
    batches, cursor, seen = Batches(entries, "seed"), 0, []
    while len(seen) < batches.epoch_anchors:
        parts = [batches.take(cursor, 50, 3, process) for process in range(3)]
        taken = [(v.sample.number, anchor) for batch, _, _ in parts for v in batch for anchor in v.anchors.tolist()]
        [(cursor, total)] = {part[1:] for part in parts}
        assert total == len(taken)
        seen += taken
    everything = [(entry.number, place) for entry in entries for place in range(entry.reply_start, entry.length - 1)]
    assert sorted(seen[: batches.epoch_anchors]) == everything


@pytest.mark.parametrize("shape", [(24, 16), (16, 24)])
def test_soap_solves_an_ill_conditioned_problem_that_adam_does_not(shape):
    def error(make_step):
        torch.manual_seed(0)
        skew = torch.linalg.qr(torch.randn(16, 16))[0] * torch.logspace(0, -2, 16)
        weight, goal = torch.nn.Parameter(torch.zeros(shape)), torch.randn(shape) / 4
        step = make_step(weight)
        for number in range(1, 201):
            miss = weight - goal
            ((miss if shape[0] > shape[1] else miss.T) @ skew).square().sum().backward()
            step(number, 0.02 * (1 - number / 201))
        return (weight - goal).norm().item()

    def adam(weight):
        optimiser = torch.optim.Adam([weight])
        return lambda _, rate: (optimiser.param_groups[0].update(lr=rate), optimiser.step(), optimiser.zero_grad())

    assert error(lambda weight: Soap([("w", weight)], torch.float32).step) < error(adam) / 3


def test_loops():
    fresh = list(range(100))
    assert loop_start(fresh) is None
    assert loop_start(fresh + fresh[20:40]) is None  # a quotation
    assert loop_start(fresh + [7, 8, 200] * 9) == 103
    assert loop_start(fresh + fresh[40:]) == 100
