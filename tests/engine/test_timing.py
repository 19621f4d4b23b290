"""Timing a model's passes at start-up, on a simulated clock."""

import math
from types import SimpleNamespace

import pytest
from engines import engine_of
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.drafters.loading.timing import MOST_TIMED_ROWS, TimedPass, decoder_pass
from foredraft.engine import costs
from foredraft.ops.launch import Handle
from foredraft.ops.rows import PAGE_SIZE


@pytest.mark.parametrize("page_bytes", [0, 2_400_000, 13_000_000])
def test_a_gpus_curve_knows_the_context_though_its_first_passes_are_slow(monkeypatch, page_bytes):
    clock, seen, scratch = SimpleNamespace(now=0.0), [], []

    def run(rows):
        seen.append(size := (len(rows.tokens), rows.slots[0]))
        clock.now += 0.006 + 40e-6 * size[0] + size[1] * (1e-7 + 2e-9 * size[0])
        clock.now += {1: 3.0, 2: 0.05, 3: 0.01}.get(seen.count(size), 0)  # It compiles, captures, and fills caches.

    def launch(work, rows):
        started, [result] = clock.now, work(rows)
        return (Handle(result, clock.now - started if seen.count(seen[-1]) > 2 else math.nan),)

    monkeypatch.setattr(costs, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    timed = TimedPass(
        name="decoder",
        shape=(),
        weight_bytes=1,
        backend=SimpleNamespace(accelerated=True, launch=launch),
        prepare=lambda pages: scratch.append(pages) or run,
        page_bytes=page_bytes,
    )
    assert costs.time_attention(timed) == pytest.approx((1e-7, 2e-9))
    assert scratch[0] * page_bytes < 600e6
    seen.clear()
    assert costs.time_pass(timed)[256] == pytest.approx(0.006 + 256 * 40e-6)


def test_a_long_context_takes_no_scratch_memory_in_recurrent_layers(tmp_path, monkeypatch):
    decoder, stores = engine_of(LLM(save_tiny_model(tmp_path, "qwen3_5_text"), method="plain")).target, []
    make = decoder.backend.kv_store
    monkeypatch.setattr(decoder.backend, "kv_store", lambda spec, *sizes: stores.append(sizes) or make(spec, *sizes))
    costs.time_attention(decoder_pass(decoder))
    assert stores == [(4096 // PAGE_SIZE + 1, MOST_TIMED_ROWS // PAGE_SIZE, 1)]
