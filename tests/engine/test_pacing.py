"""The size of a prompt's chunks, on a simulated clock that charges a GPU's or a CPU's costs."""

from types import SimpleNamespace

import pytest
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.engine import step
from foredraft.engine.pacing import LEAST_ROWS, STEP_SECONDS, PrefillPacer
from foredraft.ops.cpu.backend import CpuBackend

PROMPT = [index % 251 for index in range(4000)]


def gpu(row_seconds):
    """A pass pads its rows to a multiple of 64, beside 8 ms for reading the weights."""
    return lambda rows: 0.008 + row_seconds * (rows + -rows % 64)


def cpu(rows):
    return 0.05 + 0.008 * rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


def chunks(monkeypatch, llm, cost, prompt=PROMPT, *, compiling=0.0, beside=True):
    """The rows of each pass while a prompt is prefilled, and its result. A new size takes `compiling` seconds more."""
    target, clock, sizes = engine_of(llm).target, SimpleNamespace(now=0.0), []
    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    running = llm.stream("a", greedy(400))
    if beside:
        next(running)

    def forward(rows, run=target.forward):
        clock.now += cost(len(rows.tokens)) + compiling * (len(rows.tokens) not in sizes)
        sizes.append(len(rows.tokens))
        return run(rows)

    monkeypatch.setattr(target, "forward", forward)
    [result] = llm.generate([prompt], greedy(1, logprobs=2))
    running.close()
    return sizes, outcome(result)


def test_a_long_prompt_does_not_hold_up_a_running_reply_on_a_cpu(model, monkeypatch):
    sizes, _ = chunks(monkeypatch, LLM(model, method="plain"), cpu, PROMPT[:200])
    assert sizes == [1 + LEAST_ROWS] * 3 + [1 + 200 % LEAST_ROWS]


@pytest.mark.parametrize("settings", [{"method": "plain"}, {"method": "lookup", "draft_tokens": 3}], ids=str)
@pytest.mark.parametrize(("row_seconds", "rows"), [(40e-6, 1024), (250e-6, 320)])
def test_a_gpu_fills_the_time_of_a_step_with_the_same_text(model, monkeypatch, settings, row_seconds, rows):
    [expected] = LLM(model, method="plain").generate([PROMPT], greedy(1, logprobs=2))
    monkeypatch.setattr(CpuBackend, "prefill_rows", 1024)
    sizes, result = chunks(monkeypatch, LLM(model, **settings), cost := gpu(row_seconds))
    assert sizes[3] == pytest.approx(rows, abs=3)  # The draft's rows are known only from the step before.
    assert cost(max(sizes) - 3) <= STEP_SECONDS
    assert result == outcome(expected)


def test_passes_that_compile_kernels_do_not_spoil_the_estimate(model, monkeypatch):
    monkeypatch.setattr(CpuBackend, "prefill_rows", 1024)
    sizes, _ = chunks(monkeypatch, LLM(model, method="plain"), gpu(40e-6), compiling=5.0)
    assert sizes[:-1] == sorted(sizes[:-1])
    assert sizes[4:-1] == [1024] * 2


def test_a_prompt_that_is_alone_has_the_back_ends_largest_chunks(model, monkeypatch):
    sizes, _ = chunks(monkeypatch, LLM(model, method="plain"), cpu, PROMPT[:600], beside=False)
    assert sizes == [256, 256, 88]


def test_chunks_shrink_as_rows_grow_dearer_and_a_busy_batch_leaves_prompts_half_of_the_rows():
    pacer, sizes = PrefillPacer(1024), []
    for row_seconds in [40e-6] * 4 + [400e-6] * 4:
        sizes.append(rows := pacer.rows(8))
        pacer.observe(gpu(row_seconds)(8 + rows), decoding=8, draft_rows=0, prompt_rows=rows)
    assert (sizes[3], sizes[-1]) == (1024 - 8, 192 - 8)
    pacer.observe(1.0, decoding=200, draft_rows=100, prompt_rows=0)
    assert pacer.rows(200) == 300


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_the_largest_batch_with_a_gpus_chunks_has_the_text_of_a_small_one(tmp_path, monkeypatch, family):
    model = save_tiny_model(tmp_path, family, max_position_embeddings=4096)
    prompts = [PROMPT[:2500], *([token, 7, token] for token in range(255))]
    expected = LLM(model, method="plain").generate(prompts, greedy(8))
    monkeypatch.setattr(CpuBackend, "prefill_rows", 1024)
    monkeypatch.setattr(step, "time", SimpleNamespace(perf_counter=iter(range(10**6)).__next__))
    llm, batches = LLM(model, method="plain", max_batch=256), []
    forward = engine_of(llm).target.forward
    monkeypatch.setattr(
        engine_of(llm).target, "forward", lambda rows: batches.append(len(rows.tables)) or forward(rows)
    )
    assert list(map(outcome, llm.generate(prompts, greedy(8)))) == list(map(outcome, expected))
    assert max(batches) == 256
    assert_idle(llm)
