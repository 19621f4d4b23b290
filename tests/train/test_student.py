"""What training computes, against the paper's equations and against the engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from blocks import Paper, save_block_drafter
from engines import greedy
from packed import operations_of_a_step, packed, piece, sample_of, teacher_of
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
from foredraft.train.data.corpus import Corpus
from foredraft.train.export import write_checkpoint
from foredraft.train.recipes import attention, labels, sampled_softmax
from foredraft.train.recipes.attention_prior import _assigned_keys
from foredraft.train.recipes.dflash_student import BlockStudent
from foredraft.train.replay import pages_needed, replay


@pytest.fixture(scope="module")
def entries(trained):
    return [entry for entry in Corpus(trained / "work/data").entries if entry.reply_length > 20]


@pytest.fixture(scope="module")
def teacher(target, entries):
    return teacher_of(target, entries, [0, 1])


@pytest.fixture
def student(teacher, entries, tmp_path):
    source = open_drafter(save_block_drafter(tmp_path))
    return BlockStudent(source.config, teacher, entries, source.tensors())


def lanes_of(entries):
    """Two texts share the first lane. The last block of each text reaches beyond its end."""
    one, two, three = (piece(entry, first, entry.reply_length - 2, 1) for first, entry in enumerate(entries[:3]))
    return [[_ends(one), _ends(two)], [_ends(three)]]


def _ends(whole):
    return replace(whole, anchors=whole.anchors[:: len(whole.anchors) - 1])


def test_the_corpus_holds_the_targets_replies_and_its_states(target, trained, entries):
    paper, llm = Paper(target, trained), LLM(target, method="plain")
    for entry in entries[:5]:
        sample, tokens = sample_of(entry), entry.tokens().tolist()
        [result] = llm.generate([tokens[: entry.reply_start]], greedy(entry.reply_length))
        assert tokens[entry.reply_start :] == result.token_ids
        assert torch.allclose(sample.states.float(), paper.aux_hidden_layers(tokens)[:-1], rtol=0.01, atol=0.02)


@pytest.mark.parametrize("shown", [[0] * 6, [3, 0, 1, 4, 2, 1]], ids=["dflash", "variable prefix"])
def test_the_packed_loss_is_that_of_each_block_alone(target, student, teacher, entries, tmp_path, shown):
    """The oracle gives a block only the states before its anchor, and has no term for a slot that is shown."""
    paper, model = Paper(target, tmp_path), AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    lanes, total, weight = lanes_of(entries), 0, 0
    blocks = [(sample_of(each.entry), anchor) for lane in lanes for each in lane for anchor in each.anchors]
    for (sample, anchor), count in zip(blocks, shown, strict=True):
        tokens = sample.tokens.tolist()
        if (first := anchor + count) >= len(tokens) - 1:
            continue
        target_probs = (model(sample.tokens[None, :-1]).logits[0, first:] / labels.TEMPERATURE).softmax(-1)
        log_probs = paper.logits(paper.aux_hidden_layers(tokens)[:anchor], tokens[anchor : first + 1]).log_softmax(-1)
        losses = [float(-(p * log_q).sum()) for p, log_q in zip(target_probs, log_probs, strict=False)]
        reached = np.cumprod([0.5 + 0.5 * np.exp(-loss) for loss in losses])
        total += sum(loss * reached[slot:].sum() for slot, loss in enumerate(losses))
        weight += sum(reached[slot:].sum() for slot in range(len(losses)))
    student.prefix_base = 0.7 * any(shown)
    loss, _ = student.loss(packed(lanes, 6, teacher.states), torch.tensor([*shown, 0, 0]))
    assert loss.item() == pytest.approx(total / weight, rel=2e-3)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("group", "head_dim"), [(1, 8), (3, 5)])
def test_packed_attention_and_its_gradients_are_those_of_each_block_alone(monkeypatch, fused, group, head_dim):
    monkeypatch.setattr(attention, "_FASTER_UNFUSED", () if fused else ("cpu",))
    torch.manual_seed(0)
    shapes = [(4, 3, group), (9,), (9,), (4, 3), (4, 3)]
    inputs = queries, *others = [torch.randn(2, 2, *shape, head_dim, requires_grad=True) for shape in shapes]
    seen, expected = torch.rand(2, 4, 3, 9) < 0.5, torch.zeros_like(queries)
    for lane, anchor, slot in np.ndindex(2, 4, 3):
        keys, values = (
            torch.cat([context[lane, :, seen[lane, anchor, slot]], own[lane, :, anchor]], 1)
            for context, own in zip(others[:2], others[2:], strict=True)
        )
        expected[lane, :, anchor, slot] = (queries[lane, :, anchor, slot] @ keys.mT).softmax(-1) @ values
    actual, direction = attention.attend(attention.Heads(*inputs, seen), Pointwise()), torch.randn_like(queries)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, inputs, direction)] for each in (actual, expected)))


def test_a_block_sees_neither_later_states_nor_other_blocks_nor_other_texts(student, teacher, entries):
    batch, tokens = packed(lanes_of(entries), 6, teacher.states), torch.arange(48).view(8, 6)
    student.prefix_base = 0.7

    def changed(change):
        before = student.states(batch, tokens)[0]
        change += 1
        return (student.states(batch, tokens)[0] != before).flatten(1).any(1).nonzero()[:, 0].tolist()

    assert changed(batch.states[0, batch.anchors[0, 0] : batch.ends[0, 0]]) == [1]
    assert changed(batch.states[0, batch.anchors[0, 3] :]) == []
    assert changed(batch.states[0, batch.starts[0, 2]]) == [2, 3]
    assert changed(tokens[4]) == [4]


def test_projecting_the_masks_once_changes_no_gradient(student, teacher, entries):
    def gradients(prefix_base):
        student.prefix_base = prefix_base
        loss, _ = student.loss(packed(lanes_of(entries), 6, teacher.states), torch.zeros(8))
        return torch.autograd.grad(loss, [each for each in student.weights if each.requires_grad])

    torch.testing.assert_close(gradients(0.0), gradients(0.7))


def test_the_prior_assigns_each_head_its_keys(teacher, entries):
    batch = packed([[piece(entries[0], 1), piece(entries[1], 6, 7)]], 6, teacher.states)
    start, anchor, length = int(batch.starts[0, 1]), int(batch.anchors[0, 1]), batch.tokens.shape[1]
    batch.tokens[0] = torch.arange(length)
    for place in (2, start + 3, anchor + 2):  # The first is in another text.
        batch.tokens[0, place - 1 : place + 1] = torch.tensor([200, 201])
    keys = {
        letter: [row.nonzero()[:, 0].tolist() for row in mask[0, 1, :3]]
        for letter, mask in _assigned_keys(batch, torch.arange(2), 6).items()
    }
    assert keys == {
        "a": [[length]] * 3,
        "l": [[anchor - 1]] * 3,
        "1": [[anchor - 1], [length], [length + 1]],
        "2": [[anchor - 2], [anchor - 1], [length]],
        "c": [[], [], [start + 3]],
        ".": [[]] * 3,
    }


def test_the_chunked_loss_and_its_gradient_are_cross_entropys(teacher):
    torch.manual_seed(0)
    drafts, targets, rows = torch.randn(21, 64, requires_grad=True), torch.randn(9, 64), torch.randint(9, (21,))
    softmax = sampled_softmax.SampledSoftmax(teacher.head, teacher.by_frequency, rows, Pointwise())
    actual, weights = softmax.cross_entropy(drafts, targets, rows), torch.rand(21)
    probabilities = (targets[rows] @ teacher.head.T).softmax(1)
    expected = torch.nn.functional.cross_entropy(drafts @ teacher.head.T, probabilities, reduction="none")
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, drafts, weights)] for each in (actual, expected)))


def test_a_sampled_softmax_estimates_the_whole_one(teacher, monkeypatch):
    def loss():
        softmax = sampled_softmax.SampledSoftmax(teacher.head, teacher.by_frequency, torch.tensor([1]), Pointwise())
        return softmax.cross_entropy(*arguments).mean()

    torch.manual_seed(0)
    arguments = torch.randn(64, 64) / 3, torch.zeros(64, 64), torch.arange(64)
    whole = loss()
    monkeypatch.setattr(sampled_softmax, "COMMON", 20)
    monkeypatch.setattr(sampled_softmax, "_FEWEST_OTHERS", 50)
    estimates = torch.stack([loss() for _ in range(20)])
    assert estimates.std() > 0
    assert estimates.mean().item() == pytest.approx(whole.item(), abs=0.05)


@pytest.mark.parametrize("prefix_base", [0.0, 0.7], ids=["dflash", "variable prefix"])
def test_a_step_never_waits_and_is_the_same_for_4_samples_and_256(teacher, entries, calibrated, prefix_base):
    student = BlockStudent(open_drafter(calibrated).config, teacher, entries, None, prefix_base)
    few, many = (
        operations_of_a_step(student, teacher, [[piece(entry, 8) for entry in entries[:side]]] * side)
        for side in (2, 16)
    )
    assert few == many
    assert (many["waits"], many["uploads"]) == (0, 8)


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
        count = replay(make_drafter(chosen, 259, models), chosen, [sample_of(entry)], backend, pages_needed(99))[
            entry.number
        ]
        llm = LLM(target, method=method, draft=trained, draft_tokens=5)
        [result] = llm.generate([entry.tokens()[: entry.reply_start].tolist()], greedy(entry.reply_length))
        assert count.tokens == len(result.token_ids) - 1
        played, run = played + count.steps, run + result.stats.steps
    assert played == pytest.approx(run, rel=0.02)  # the stored states are rounded, and the engine's last blocks shrink
    assert played < 0.9 * sum(entry.reply_length for entry in entries[:8])
