"""MineDraft on a tiny model, which is quick enough for a vLLM whose kernels run in Triton's interpreter."""

import pytest
from tiny import VOCAB_SIZE
from vllm_engines import (
    acceptance,
    before_each_step,
    check_sampling,
    counting,
    engine,
    minedraft,
    run_backlog,
    scheduler_of,
)


@pytest.fixture(scope="module")
def llm(tiny, tiny_plain):
    """The model drafts for itself. It is wrong where 8 bits, a penalty or a grammar make it so."""
    with engine(tiny, max_logprobs=VOCAB_SIZE, **minedraft(draft=tiny, adaptive=False, deadline=5)) as llm:
        yield llm


@pytest.mark.parametrize("preempt", [False, True])
def test_the_drafts_are_verified_and_the_text_is_kept(llm, tiny_plain, preempt):
    scheduler = scheduler_of(llm)
    overlapped = scheduler.overlapped_steps

    def preempt_all(step):
        if preempt and step == 6:
            llm.reset_prefix_cache(reset_running_requests=True)

    with counting(llm) as counts, before_each_step(llm, preempt_all):
        texts = run_backlog(llm, 5)
    assert texts == tiny_plain
    assert 0.4 < acceptance(counts) < 1
    assert scheduler.overlapped_steps > overlapped
    assert bool(counts["num_preemptions"]) == preempt


def test_sampled_tokens_follow_the_targets_distribution(llm):
    check_sampling(llm, temperature=0.7, top_k=VOCAB_SIZE)  # the interpreter cannot run the kernel for a smaller top-k
