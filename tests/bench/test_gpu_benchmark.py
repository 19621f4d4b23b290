"""Runs every case of `make bench-gpu` on the CPU, and checks that a run survives whatever one case meets."""

import importlib
import math
import operator
import os
import shutil
import time
from functools import partial
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest
from bench import mock_llama_bench
from gpu_benchmark import ROOT, Rehearsal

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.methods import METHODS


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports a module of the package, which is not installed."""
    monkeypatch.syspath_prepend(ROOT)
    return lambda name: importlib.import_module(f"benchmarks.{name}")


@pytest.fixture
def rehearse(tmp_path):
    return Rehearsal(tmp_path / "out", "cpu")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    page = shutil.copy(ROOT / "docs/gpu.md", folder)
    return Rehearsal(folder / "out", "cpu")("--llama", mock_llama_bench.install(folder / "llama"), "--write", page)


@pytest.mark.slow
def test_every_case_finishes_and_leaves_no_model_behind(whole, benchmarks):
    cases = benchmarks("gpu.cases").all_cases(benchmarks("gpu.sizes").FULL, "cuda", "BF16")
    assert [*whole.figures(), "tiles"] == list(cases)
    assert METHODS.keys() <= cases.keys()
    assert not any(outcome["problem"] for outcome in whole.outcomes())
    assert os.listdir(whole.folder) == ["outcomes.jsonl"]


@pytest.mark.slow
def test_the_report_replaces_only_the_marked_part_of_the_page(whole):
    before, _, rest = (ROOT / "docs/gpu.md").read_text().partition("<!-- bench-gpu -->\n")
    after = rest[rest.index("<!-- /bench-gpu -->") :]
    assert (whole.folder.parent / "gpu.md").read_text() == f"{before}<!-- bench-gpu -->\n{whole.report}{after}"
    assert "llama.cpp 7 (imitation)" in whole.report


@pytest.mark.slow
def test_every_required_ratio_has_a_verdict(whole):
    # Two figures for each of seven files and for the long context, one for serving, and two trees.
    assert whole.report.count("x, met |") + whole.report.count("x, **missed** |") == 2 * 8 + 1 + 2


@pytest.mark.slow
def test_a_ratio_above_one_means_that_we_are_faster(whole):
    ours = whole.figures()["gemma-4-e2b-bf16"]["decode"]
    assert whole.row("Gemma 4 E2B in BF16: decode")[1:3] == ["50", f"{ours / mock_llama_bench.DECODE:.2f}x"]
    ours, row = whole.figures()["serving"]["seconds"], "Qwen3-8B in BF16, 4 requests of 32 in and 8 out: seconds"
    assert whole.row(row)[1:3] == ["2.50", f"{mock_llama_bench.SECONDS / ours:.2f}x"]
    assert whole.row("Qwen3-8B in BF16 at 300 tokens, `row_invariant=False`: prefill")[1] == "4,000"


@pytest.mark.slow
def test_the_drafters_accuracy_shows_in_the_tokens_a_step(whole):
    tokens = {name: figures.get("tokens 8") for name, figures in whole.figures().items()}
    chain_of_four = sum(0.8**depth for depth in range(5))
    assert [tokens["chain"], tokens["minedraft"]] == pytest.approx([chain_of_four] * 2, rel=0.1)
    assert tokens["plain"] == 1
    assert tokens["lookup"] > 1
    assert all(tokens[name] < 1.2 for name in ("dflash", "d2sd", "flexdraft", "eagle3"))


@pytest.mark.slow
def test_real_weights_give_the_same_text(whole):
    counts = [count for name, count in whole.figures()["same-text"].items() if name.endswith(("alone", "batched"))]
    assert counts == [2] * 10


@pytest.mark.slow
def test_a_failure_is_a_line_of_the_report_and_only_that_case_runs_again(whole, tmp_path):
    rehearse = Rehearsal(shutil.copytree(whole.folder, tmp_path / "out"), "cpu")
    broken = mock_llama_bench.install(tmp_path / "broken", refuses="gemma")
    rehearse("gemma-4-e2b-bf16", "plain", "--llama", broken, status=1)
    assert "- `gemma-4-e2b-bf16` failed. llama-bench ended with status 1" in rehearse.report
    assert str(tmp_path) not in rehearse.report
    assert [bool(cell) for cell in rehearse.row("Gemma 4 E2B in BF16: decode")[:3]] == [True, False, False]

    rehearse("--llama", mock_llama_bench.install(tmp_path / "mended"))
    later = [(each["case"], bool(each["problem"])) for each in rehearse.outcomes()[len(whole.outcomes()) :]]
    assert later == [("gemma-4-e2b-bf16", True), ("plain", False), ("gemma-4-e2b-bf16", False)]
    assert "failed" not in rehearse.report


@pytest.mark.slow
def test_without_the_peer_its_columns_and_the_figures_taken_beside_it_are_left_out(whole, tmp_path):
    rehearse = Rehearsal(shutil.copytree(whole.folder, tmp_path / "out"), "cpu")("qwen3-8b-bf16")
    assert len(rehearse.row("Qwen3-8B in BF16: decode")) == 1
    assert "llama.cpp" not in rehearse.report
    assert "These cases have not run: `qwen3-8b-q4_k_m`, `long`" in rehearse.report


def test_cases_beyond_the_time_budget_are_skipped(rehearse):
    assert "The time ran out before long, chain." in rehearse("chain", "long", "--minutes", "0", status=1).notices


def test_a_peer_without_cuda_is_refused(benchmarks, tmp_path):
    folder = mock_llama_bench.install(tmp_path / "llama", devices="BLAS: MKL (0 MiB, 0 MiB free)")
    with pytest.raises(ForedraftError, match="finds no CUDA device"):
        benchmarks("gpu.llama_cpp").LlamaCpp(folder, "cuda").version()


def test_the_worker_is_replaced_after_a_crash_or_a_hang(benchmarks):
    # Each task makes an iterator, of the worker's process id or of a call that never returns.
    its_id = partial(map, operator.call, [os.getpid])
    crash, hang = partial(map, os._exit, [3]), partial(map, time.sleep, [600])
    with benchmarks("gpu.worker").Worker() as worker:
        [first] = worker.run(its_id, 60)
        assert list(worker.run(its_id, 60)) == [first]
        with pytest.raises(ForedraftError, match="stopped after 0 seconds"):
            list(worker.run(hang, 0.1))
        assert not psutil.pid_exists(first)
        with pytest.raises(ForedraftError, match="ended with status 3"):
            list(worker.run(crash, 60))
        [last] = worker.run(its_id, 60)
    assert not psutil.pid_exists(last)


def test_a_small_disk_holds_only_the_files_that_are_needed(benchmarks, tmp_path, monkeypatch):
    models = benchmarks("gpu.files").ModelFolder(tmp_path, benchmarks("gpu.sizes").TINY)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_000_000))
    models.provide(["qwen3-8b-Q4_K_M.gguf"], later=["qwen3-8b-BF16.gguf"])
    assert os.listdir(tmp_path) == ["qwen3-8b-Q4_K_M.gguf"]
    with pytest.raises(ForedraftError, match="GB of disk"):
        models.provide(["qwen3-8b-BF16.gguf"], later=[])
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("format", ["BF16", "Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-4b", "gemma-4-e2b"])
def test_random_models_give_finite_logits(benchmarks, tmp_path, name, format):
    file = benchmarks("random_gguf").RandomGguf(benchmarks("gpu.sizes").TINY.models[name], format)
    file.write(tmp_path / "model.gguf")
    with LLM(tmp_path / "model.gguf", method="plain", device="cpu") as llm:
        [result] = llm.generate([list(range(300, 340))], SamplingParams(max_tokens=4, logprobs=5, ignore_eos=True))
    assert all(math.isfinite(logprob) for each in result.logprobs for logprob in each.top.values())


def test_tokens_choose_varied_experts(benchmarks, tmp_path):
    model = benchmarks("gpu.sizes").TINY.models["qwen3-30b-a3b"]
    benchmarks("random_gguf").RandomGguf(model, "Q4_K_M").write(tmp_path / "model.gguf")
    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    weights = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}
    scores = weights["token_embd.weight"] @ weights["blk.0.ffn_gate_inp.weight"].T
    shares = np.bincount(scores.argmax(axis=1), minlength=16) / len(scores)
    assert shares == pytest.approx(1 / 16, rel=0.6)
