"""SMC-SD on the device, against the CPU."""

import pytest
from engines import assert_idle, greedy

from foredraft import LLM, SamplingParams, SMCParams, StructuredOutputsParams

USUAL = {"temperature": 2.0, "seed": 1, "logit_bias": dict.fromkeys(b"abcd", 100), "max_tokens": 7, "logprobs": 1}
GUARDED, PAPERS = SMCParams(particles=3, guard=0.5), SMCParams(particles=2, guard=0, power=2, threshold=0.9)
GRAMMAR = {"structured_outputs": StructuredOutputsParams(regex="[ab]{2}c[cd]"), "logit_bias": None}


@pytest.mark.parametrize("fields", [{"presence_penalty": 0.5, "top_k": 3}, GRAMMAR], ids=["captured", "grammar"])
def test_both_forms_in_one_batch_give_the_cpus_particles(target, stranger, fields):
    params = [greedy(3), *(SamplingParams(**USUAL | fields, smc=smc) for smc in (GUARDED, PAPERS))]
    settings = {"method": "smc", "draft": stranger, "draft_tokens": 2, "cache_tokens": 1024}
    with (
        LLM(target, device="cuda", **settings) as gpu,
        LLM(target, device="cpu", draft_device="reference", **settings) as cpu,
    ):
        for ours, expected in zip(*(llm.generate(["hello"] * 3, params)[1:] for llm in (gpu, cpu)), strict=True):
            assert [each.token_ids for each in ours.smc.particles] == [
                each.token_ids for each in expected.smc.particles
            ]
            assert (ours.token_ids, ours.smc.replaced) == (expected.token_ids, expected.smc.replaced)
            assert ours.smc.log_normaliser == pytest.approx(expected.smc.log_normaliser, abs=0.05)
            logprobs = [each.logprob for each in expected.logprobs]
            assert [each.logprob for each in ours.logprobs] == pytest.approx(logprobs, abs=0.05)
        assert_idle(gpu)
