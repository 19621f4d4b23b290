"""SMC-SD as a GPU takes it, with padded passes, against the same requests on the plain CPU back end."""

import itertools

import pytest
from engines import assert_idle, greedy, outcome
from padding import pad_like_a_gpu

from foredraft import LLM, SamplingParams, SMCParams, StructuredOutputsParams

PROMPTS = ["q", "a prompt that fills more than one page of the cache"]
FIELDS = [
    {"stop": ["abc", "ddc"], "logprobs": 2},
    {"top_k": 2, "frequency_penalty": 0.3, "stop_token_ids": [100], "min_tokens": 15},
    {"logit_bias": None, "structured_outputs": StructuredOutputsParams(regex=r"\[(x|y)(,[0-9]{1,3}){2,4}\]")},
]
SHAPES = [
    SMCParams(),
    SMCParams(particles=7, draft_tokens=3, guard=0.25),
    SMCParams(guard=0, particles=5, power=2, threshold=1),
    SMCParams(guard=0, particles=2, draft_tokens=5, threshold=0, max_lag=20),
]
USUAL = {"temperature": 2.0, "logit_bias": dict.fromkeys(b"abcd", 100), "max_tokens": 40}
CASES = [
    (prompt, SamplingParams(**USUAL | fields, seed=seed, smc=smc))
    for seed, (prompt, fields, smc) in enumerate(itertools.product(PROMPTS, FIELDS, SHAPES))
] + [(prompt, greedy(30)) for prompt in PROMPTS]


def whole(result):
    return outcome(result), result.smc, result.smc and (result.stats.drafted, result.stats.accepted_by_position)


@pytest.fixture(scope="module")
def alone(target, stranger):
    with LLM(target, method="smc", draft=stranger, threads=1) as llm:
        return [whole(*llm.generate(*case)) for case in CASES]


@pytest.mark.parametrize("settings", [{}, {"cache_tokens": 400}, {"overlap": True}], ids=str)
def test_a_padded_batch_of_any_shapes_gives_what_each_request_gives_alone(
    target, stranger, alone, monkeypatch, settings
):
    pad_like_a_gpu(monkeypatch)
    with LLM(target, method="smc", draft=stranger, **settings) as llm:
        assert list(map(whole, llm.generate(*map(list, zip(*CASES, strict=True))))) == alone
        assert_idle(llm)
