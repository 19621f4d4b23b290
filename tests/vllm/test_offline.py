"""MineDraft through vllm.LLM."""

import os
import re
import signal

import psutil
import pytest
from vllm_engines import (
    BACKLOG,
    COMMON,
    DRAFT,
    LENGTH,
    PATTERN,
    acceptance,
    before_each_step,
    check_sampling,
    conversation,
    counting,
    engine,
    greedy,
    minedraft,
    run_backlog,
    scheduler_of,
)


@pytest.fixture(scope="module")
def own_acceptance(plain):
    with engine(speculative_config={"method": "draft_model", "model": DRAFT, "num_speculative_tokens": LENGTH}) as llm:
        with counting(llm) as counts:
            run_backlog(llm)
        return acceptance(counts)


@pytest.fixture(scope="module")
def llm(own_acceptance):
    """Starts after the other engines have ended."""
    with engine(block_size=32, **minedraft(adaptive=False, deadline=5)) as llm:
        yield llm


def test_a_backlog_is_overlapped_and_keeps_its_text(llm, plain, own_acceptance):
    scheduler = scheduler_of(llm)
    steps, overlapped = scheduler.steps, scheduler.overlapped_steps
    with counting(llm) as counts:
        texts = run_backlog(llm)
    share = (scheduler.overlapped_steps - overlapped) / (scheduler.steps - steps)
    print(f"overlapped {share:.1%}; acceptance {acceptance(counts):.1%} against {own_acceptance:.1%}")
    assert texts == plain
    assert re.fullmatch(PATTERN, texts[2])
    assert share >= 0.8
    assert acceptance(counts) == pytest.approx(own_acceptance, rel=0.1)


def test_one_request_is_drafted_and_then_verified(llm, plain):
    scheduler = scheduler_of(llm)
    steps, overlapped = scheduler.steps, scheduler.overlapped_steps
    with counting(llm) as counts:
        assert run_backlog(llm, 1) == plain[:1]
    assert scheduler.overlapped_steps == overlapped
    assert counts["spec_decode_num_drafts"] > 0.7 * (scheduler.steps - steps)


def test_preemption_and_chunked_prefill_keep_the_text(llm, plain, monkeypatch):
    scheduler = scheduler_of(llm)
    llm.reset_prefix_cache()
    monkeypatch.setattr(scheduler, "max_num_scheduled_tokens", 24)
    pool = scheduler.kv_cache_manager.block_pool
    withheld = pool.get_new_blocks(pool.get_num_free_blocks() - 6)
    try:
        with counting(llm) as counts:
            assert run_backlog(llm, 5) == plain[:5]
    finally:
        pool.free_blocks(withheld)
    assert counts["num_preemptions"] > 0
    assert acceptance(counts) > 0.3


def test_aborts_leave_the_others_alone(llm, plain):
    core = llm.llm_engine
    for index, (question, settings) in enumerate(BACKLOG[:5]):
        prompt = llm.get_tokenizer().apply_chat_template(conversation(question), add_generation_prompt=True)
        core.add_request(f"r{index}", {"prompt_token_ids": prompt["input_ids"]}, greedy(**settings))
    texts, steps = {}, 0
    while core.has_unfinished_requests():
        texts |= {output.request_id: output.outputs[0].text for output in core.step() if output.finished}
        steps += 1
        if victim := {4: "r0", 7: "r1"}.get(steps):
            core.abort_request([victim])
    assert texts == {f"r{index}": plain[index] for index in (2, 3, 4)}


def test_a_reply_can_fill_the_context(llm):
    prompt = {"prompt_token_ids": (llm.get_tokenizer().encode("one two three four ") * 100)[:245]}
    outputs = llm.generate([prompt] * 2, greedy(max_tokens=None, ignore_eos=True), use_tqdm=False)
    first, second = (output.outputs[0].token_ids for output in outputs)
    assert first == second
    assert len(first) == COMMON["max_model_len"] - 245


def test_sampled_tokens_follow_the_targets_distribution(llm):
    check_sampling(llm, temperature=1.5, top_k=3)


def test_a_late_and_then_dead_drafter_costs_only_drafts(llm, plain, log):
    """This leaves the shared engine without a drafter, so it comes last."""
    pid = scheduler_of(llm).drafter.pid
    signals = {4: signal.SIGSTOP, 8: signal.SIGCONT, 20: signal.SIGKILL}
    with before_each_step(llm, lambda step: step in signals and os.kill(pid, signals[step])):
        assert run_backlog(llm, 5) == plain[:5]
    assert "missed its deadline" in log.text
    assert "The drafter failed (its process ended)" in log.text
    assert not psutil.pid_exists(pid)
