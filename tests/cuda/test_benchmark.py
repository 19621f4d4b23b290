"""The parts of `make bench-gpu` that only the CUDA back end reaches. tests/bench runs every other case on the CPU."""

import os

from bench import mock_llama_bench
from gpu_benchmark import Rehearsal


def test_the_benchmark_times_a_model_and_sweeps_the_tiles(tmp_path):
    peer = mock_llama_bench.install(tmp_path / "llama")
    rehearsal = Rehearsal(tmp_path / "out", "cuda")("qwen3-30b-a3b-q4_k_m", "tiles", "--llama", peer)
    model = rehearsal.figures()["qwen3-30b-a3b-q4_k_m"]
    assert rehearsal.row("Qwen3-30B-A3B in Q4_K_M: decode")[2] == f"{model['decode'] / mock_llama_bench.DECODE:.2f}x"
    assert rehearsal.row("tiny, Q4_K")[-1] == "yes"  # Every tile gave the same bits.
    if os.environ.get("TRITON_INTERPRET") != "1":
        assert 0 < model["allocated"] <= model["peak"]
