"""The replies that training generates, and the hidden states that it reads or computes again."""

import json
import shutil

import pytest
import torch
from tiny import FAMILIES, save_context_free_model, save_tiny_model
from training import random_entries, train
from transformers import AutoModelForCausalLM

from foredraft import LLM
from foredraft.models.source import ModelSource
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.runtime.footprint import Planned
from foredraft.train.data import build_corpus, corpus
from foredraft.train.data.corpus import Corpus
from foredraft.train.data.examples import EncodedExample
from foredraft.train.data.generate import generate_replies
from foredraft.train.data.recompute import RecomputedStates
from foredraft.train.data.repetition import LoopFinder
from foredraft.train.data.states import PartlyStoredStates, StoredStates

CPU = torch.device("cpu")


def recomputed(model, layers, longest=99):
    return RecomputedStates(Planned(ModelSource(model), CpuBackend(1), None, 512), layers, longest, CPU)


def training_record(out):
    return json.loads((out / "config.json").read_text())["foredraft"]["training"]


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("family", FAMILIES)
def test_recomputed_states_are_those_of_transformers(tmp_path, family):
    """The texts take several passes, which use the same pages, and most are longer than the windows."""
    model = save_tiny_model(tmp_path / "model", family)
    entries = random_entries(tmp_path, [100, 18, 2, 90, 70, 301, 34])
    texts = [(entry, entry.length - 1) for entry in entries] + [(entries[0], 37)]
    reference, outputs = AutoModelForCausalLM.from_pretrained(model), []
    for layer in (layers := reference.model.layers)[0], layers[-1]:
        layer.register_forward_hook(lambda module, inputs, output: outputs.append(output[0].flatten(0, -2)))
    with torch.no_grad():
        for entry, _ in texts:  # With the padding, LongRoPE has the long factors that the engine uses throughout.
            reference(torch.nn.functional.pad(entry.tokens(), (0, 301 - entry.length))[None])
    pairs = zip(outputs[0::2], outputs[1::2], texts, strict=True)
    expected = torch.cat([torch.cat([first, last], 1)[:length] for first, last, (_, length) in pairs])

    actual = recomputed(model, [0, len(layers) - 1], longest=300).prepare(texts)()
    assert (actual.dtype, actual.shape) == (torch.bfloat16, expected.shape)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.quantile(0.99) < 0.01  # Rounding the KV cache can change a token's experts.


def test_recomputed_states_are_those_that_generation_stored(target, trained):
    texts = [(entry, entry.length - 1) for entry in Corpus(trained / "work/data").entries[:12]]
    assert torch.equal(recomputed(target, [0, 1]).prepare(texts)(), StoredStates([0, 1], CPU).prepare(texts)())


def test_only_the_missing_states_are_computed(target, tmp_path):
    stored, bare = (random_entries(tmp_path / str(width), [9, 6], width) for width in (64, 0))
    others = recomputed(target, [1])
    source = PartlyStoredStates(StoredStates([1], CPU), others)
    first, second, third, fourth = source.prepare([(bare[1], 5), (stored[0], 3), (bare[0], 8), (stored[1], 5)])().split(
        [5, 3, 8, 5]
    )
    assert (torch.cat([second, fourth]) == -1).all()
    assert torch.equal(torch.cat([first, third]), others.prepare([(bare[1], 5), (bare[0], 8)])())
    assert (source.prepare([(stored[1], 2)])() == -1).all()


def test_a_token_takes_little_more_than_four_bytes_and_a_shard_is_read_once(tmp_path, monkeypatch):
    entries, opened, safe_open = random_entries(tmp_path, [250] * 400), [], corpus.safe_open
    assert Corpus(tmp_path).nbytes < 4.2 * 100_000
    monkeypatch.setattr(corpus, "safe_open", lambda path, **options: opened.append(path) or safe_open(path, **options))
    assert sum(len(entry.tokens()) for entry in entries) == 100_000
    assert len(opened) == 1


def test_speculation_changes_no_reply_and_no_cut(tmp_path):
    target = save_context_free_model(tmp_path, [0.8, 0.2])
    examples = [EncodedExample(number, [number, 7], 120) for number in range(24)]
    examples.append(EncodedExample(24, [1, 2], 5, reply=[3, 4, 5]))
    replies, passes = [], []
    for settings in ({"method": "plain"}, {"method": "chain", "draft": target, "draft_tokens": 6}):
        runtime = LLM(target, max_batch=8, **settings)._runtime
        samples = generate_replies(runtime.engine, runtime.tokenizer, examples, temperature=1)
        replies.append({sample.number: (sample.tokens.tolist(), sample.looped) for sample in samples})
        passes.append(runtime.engine.passes)
    assert replies[0] == replies[1]
    assert replies[0][24] == ([1, 2, 3, 4, 5], False)
    assert len({len(tokens) for tokens, looped in replies[0].values() if looped}) > 3
    assert passes[1] < passes[0] / 2


@pytest.mark.parametrize("step", [1, 16, 200])
def test_loops(step):
    def loop_start(reply):
        finder = LoopFinder()
        return next(filter(None, (finder.loop_start(reply[:end]) for end in range(step, 400, step))), None)

    fresh = list(range(100))
    assert loop_start(fresh) is None
    assert loop_start(fresh + fresh[20:40]) is None  # a quotation
    assert loop_start(fresh + [7, 8, 200] * 9) == 103
    assert loop_start(fresh + fresh[40:]) == 100


@pytest.mark.slow
def test_generation_goes_on_without_states_when_the_disk_is_full(target, trained, tmp_path, capsys):
    options = ["--method", "d2sd", "--calibration", "none", "--epochs", 0.5]
    full = train(target, tmp_path / "full", *options, "--disk", 0.0006, prompts=80)
    data = Corpus(full / "work/data")
    assert data.nbytes < 620_000
    assert (len(data.entries), {entry.shard.has_states for entry in data.entries}) == (80, {True, False})
    assert "replies lack the hidden states" in capsys.readouterr().err
    roomy = train(target, tmp_path / "roomy", *options, "--data", trained / "work/data", prompts=80)
    assert (full / "model.safetensors").read_bytes() == (roomy / "model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_run_that_needs_other_layers_shares_the_replies(deep, flexed, tmp_path, monkeypatch):
    data = tmp_path / "data"
    train(deep, tmp_path / "one", "--method", "flexdraft", "--layers", 1, "--epochs", 0.1, "--data", data)
    assert json.loads((data / "corpus.json").read_text())["settings"]["layers"] == [1, 2]
    monkeypatch.setattr(build_corpus, "generate_replies", None)
    options = ["--method", "flexdraft", "--init", flexed, "--epochs", 0.1, "--data", data]
    assert training_record(train(deep, tmp_path / "two", *options))["tokens_per_step"] > 1.1


@pytest.mark.slow
def test_unfinished_data_in_the_first_format_is_completed_and_then_closed_to_older_releases(target, tmp_path):
    out = train(target, tmp_path / "first", "--time", "0.001s", "--data", data := tmp_path / "data", prompts=100)
    shutil.rmtree(out)
    manifest = json.loads((data / "corpus.json").read_text())
    assert manifest.pop("samples") < 100
    (data / "corpus.json").write_text(json.dumps(manifest | {"format": 1}))
    train(target, out, "--epochs", 0.1, "--data", data, prompts=100)
    assert [entry.number for entry in Corpus(data).entries if entry.shard.has_states] == list(range(100))
    assert json.loads((data / "corpus.json").read_text())["format"] == 2
