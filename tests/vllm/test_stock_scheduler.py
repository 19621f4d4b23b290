"""The lookup and small-model drafters under vLLM's own scheduler, as proposers or as workers."""

import os
from functools import cache
from itertools import dropwhile
from types import SimpleNamespace

import psutil
import pytest
from vllm_engines import (
    COMMON,
    DRAFT,
    LENGTH,
    TARGET,
    before_each_step,
    counting,
    engine,
    plugin,
    recording,
    run_backlog,
    scheduler_of,
)

from foredraft.cache.table import pages_for
from foredraft.models.decoder import Decoder
from foredraft.models.source import ModelSource
from foredraft.models.weights import load_weights
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import Rows

INTERPRETED = pytest.mark.skipif("TRITON_INTERPRET" in os.environ, reason="too slow in Triton's interpreter")


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=INTERPRETED)])
def case(request):
    if request.param == "real":
        return SimpleNamespace(target=TARGET, draft=DRAFT, plain=request.getfixturevalue("plain")[:8])
    tiny = request.getfixturevalue("tiny")
    return SimpleNamespace(target=tiny, draft=tiny, plain=request.getfixturevalue("tiny_plain"))


@pytest.fixture(scope="module", params=["Lookup", "SmallModel"])
def drafter(request):
    return request.param


@pytest.fixture(scope="module")
def llm(case, drafter):
    with engine(case.target, **plugin(drafter, draft=case.draft, adaptive=False, deadline=5)) as llm:
        yield llm
    assert not [child for child in psutil.Process().children() if "drafter_main" in " ".join(child.cmdline())]


def search(tokens, known, position):
    """What last followed the run of tokens before `position`, among the first `known` tokens."""
    for length in (8, 4, 3, 2, 1):
        for end in reversed(range(length, known)):
            if tokens[end - length : end] == tokens[position - length : position]:
                return tokens[end]
    return None


def top_1_of(draft):
    """The small model's top-1 prediction at each token, from one pass over the whole text."""
    source, backend, pages = ModelSource(draft), CpuBackend(1), pages_for(COMMON["max_model_len"])
    decoder = Decoder(
        source.config, load_weights(source.config, source.weights(), backend, quantize="int8"), backend, pages
    )

    @cache
    def top_1(tokens):
        rows = Rows()
        rows.add_sequence(list(range(pages)), tokens)
        rows.outputs += range(len(tokens))
        return decoder.run(rows).argmax(axis=1).tolist()

    return lambda tokens, known, position: top_1(tokens)[position - 1]


def replay(tokens, start, propose):
    """How many tokens a step from `start` gains, of a text that is already known."""
    position, end = start, min(start + LENGTH, len(tokens) - 1)
    while position < end and propose(tokens, start, position) == tokens[position]:
        position += 1
    return position - start + 1


def test_the_text_is_kept_and_each_step_gains_what_a_replay_does(llm, case, drafter):
    with counting(llm) as counts, recording(llm) as runs:
        assert run_backlog(llm, len(case.plain)) == case.plain
    assert counts["spec_decode_num_accepted_tokens"] > 10
    propose = search if drafter == "Lookup" else top_1_of(case.draft)
    for tokens, steps in runs:
        if drafter == "SmallModel":  # it drafts once it has prefilled the prompt
            steps = list(dropwhile(lambda step: not step.draft, steps))
        assert [step.gained for step in steps] == [replay(tokens, step.start, propose) for step in steps]


def test_preemption_and_chunked_prefill_keep_the_text(llm, case, monkeypatch):
    llm.reset_prefix_cache()
    monkeypatch.setattr(scheduler_of(llm), "max_num_scheduled_tokens", 24)

    def preempt_all(step):
        if step == 6:
            llm.reset_prefix_cache(reset_running_requests=True)

    with counting(llm) as counts, before_each_step(llm, preempt_all):
        assert run_backlog(llm, 2) == case.plain[:2]
    assert counts["num_preemptions"] > 0
    assert counts["spec_decode_num_accepted_tokens"] > 0
