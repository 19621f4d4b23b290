import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper
from vocabularies import byte_level

from foredraft import SamplingParams, StructuredOutputsParams
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.noise import gumbel_noise
from foredraft.sampling import grammar as grammar_module
from foredraft.sampling.sampler import Sampler
from foredraft.sampling.structured.compiler import Grammars
from foredraft.sampling.structured.spec import GrammarSpec

BACKEND = CpuBackend(1)
LOGITS = np.random.default_rng(0).normal(0, 2, 300).astype(np.float32)


def sampler(prompt=(0,), grammar=None, **fields):
    return Sampler(SamplingParams(**fields), prompt, seed=1, index=0, stop_tokens=(), grammar=grammar, backend=BACKEND)


@given(
    st.sampled_from([0.3, 0.7, 1.0, 2.0]),
    st.sampled_from([0.0, 0.01, 0.3, 1.0]),
    st.sampled_from([1, 5, 50, 10**30]),
    st.sampled_from([1e-9, 0.5, 0.9, 0.99, 1.0]),
    st.sampled_from([0.7, 1.0, 1.3]),
)
def test_filters_agree_with_transformers(temperature, min_p, top_k, top_p, penalty):
    prompt = np.argsort(LOGITS)[::-37].tolist()
    expected = RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([prompt]), torch.tensor(LOGITS)[None])
    expected /= temperature
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        expected = warper(None, expected)
    ours = sampler(prompt, temperature=temperature, min_p=min_p, top_k=top_k, top_p=top_p, repetition_penalty=penalty)
    assert ours.probabilities(LOGITS) == pytest.approx(expected.softmax(-1)[0].numpy(), abs=1e-5)


@pytest.mark.parametrize("top_k", [1, 20, 512, 513])
@pytest.mark.parametrize("best_places", [slice(None, None, 2048), slice(-30, None), slice(0)], ids=str)
def test_filters_agree_with_transformers_on_a_large_vocabulary(top_k, best_places):
    """The best tokens lie in one of the sets that bound top-k, or in none of them, or anywhere."""
    logits = np.random.default_rng(0).normal(0, 2, 151_936).astype(np.float32)
    logits[best_places] += 12
    expected = TopPLogitsWarper(0.8)(None, TopKLogitsWarper(top_k)(None, torch.tensor(logits)[None] / 0.7))
    ours = sampler(temperature=0.7, top_k=top_k, top_p=0.8)
    assert np.abs(ours.probabilities(logits) - expected.softmax(-1)[0].numpy()).max() < 1e-5
    noise = gumbel_noise(ours._key("token", 1), np.arange(len(logits)))
    assert ours.distribution(logits).draw() == np.argmax(expected[0].numpy() + noise)


def test_frequency_and_presence_count_the_reply_and_the_drafts_but_not_the_prompt():
    ours, logits = sampler([3], temperature=1, frequency_penalty=0.5, presence_penalty=0.25), np.zeros(4, np.float32)
    ours.advance(0)
    ours.advance(0)
    logprobs = np.log(ours.probabilities(logits, [0, 1]))
    assert logprobs - logprobs[2] == pytest.approx([-1.75, -0.75, 0, 0], abs=1e-6)
    assert not logits.any()


def test_a_guess_with_the_targets_logits_is_the_draw():
    ours, path = sampler(temperature=1.5, top_p=0.9), []
    for _ in range(20):
        path.append(ours.guess(LOGITS, path, 1)[0][0])
    assert len(set(path)) > 10
    for token in path:
        assert ours.distribution(LOGITS).draw() == token
        ours.advance(token)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-300, 1e-6, 1e300])
def test_extreme_temperatures(temperature):
    assert (
        sampler(temperature=temperature, top_k=1, top_p=0.5, min_p=1e-300).distribution(LOGITS).draw()
        == LOGITS.argmax()
    )


def test_a_costly_grammar_binds_a_draw_after_draft_tokens_but_not_a_guess(tmp_path, monkeypatch):
    monkeypatch.setattr(grammar_module, "COSTLY_SECONDS", -1)
    spec = GrammarSpec(structure=vars(StructuredOutputsParams(regex="ab")))
    ours = sampler(temperature=0, grammar=Grammars(byte_level(tmp_path), 300, {256}).start(spec))
    assert ours.distribution(LOGITS, b"a").draw() == ord("b")
    assert ours.guess(LOGITS, b"a", 1)[0] == [LOGITS.argmax()]
