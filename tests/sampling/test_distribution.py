"""Whole replies, drawn through the engine, against their probabilities enumerated with transformers."""

import itertools
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopPLogitsWarper

from foredraft import LLM, SamplingParams

PROMPT, TOKENS, LENGTH = [97, 98, 97], [97, 98, 99, 100], 4
TEMPERATURE, TOP_P, DRAWS = 3.0, 0.9, 3072


@pytest.fixture(scope="module")
@torch.no_grad()
def probabilities(target):
    replies = list(itertools.product(range(len(TOKENS)), repeat=LENGTH))
    texts = torch.tensor([PROMPT + [TOKENS[i] for i in reply] for reply in replies])
    logits = AutoModelForCausalLM.from_pretrained(target)(texts).logits[:, len(PROMPT) - 1 : -1, TOKENS].flatten(0, 1)
    filtered = TopPLogitsWarper(TOP_P)(None, TemperatureLogitsWarper(TEMPERATURE)(None, logits)).softmax(-1)
    each = filtered.gather(1, torch.tensor(replies).view(-1, 1)).view(-1, LENGTH).prod(1)
    return dict(zip(map(tuple, texts[:, len(PROMPT) :].tolist()), each.tolist(), strict=True))


def surprise(counts, probabilities):
    """Pearson's chi-square in standard deviations, with the rare replies pooled."""
    cells = Counter()
    for reply, probability in probabilities.items():
        cell = reply if probability * DRAWS >= 10 else "rare"
        cells[cell, "seen"] += counts[reply]
        cells[cell, "due"] += probability * DRAWS
    names = {cell for cell, _ in cells if cells[cell, "due"]}
    assert len(names) > 20
    chi_square = sum((cells[name, "seen"] - cells[name, "due"]) ** 2 / cells[name, "due"] for name in names)
    return (chi_square - len(names) + 1) / (2 * len(names) - 2) ** 0.5


def draw(llm):
    bias = {token: 100 if token in TOKENS else -100 for token in range(259)}
    each = [
        SamplingParams(n=128, seed=seed, max_tokens=LENGTH, temperature=TEMPERATURE, top_p=TOP_P, logit_bias=bias)
        for seed in range(DRAWS // 128)
    ]
    results = llm.generate([PROMPT] * len(each), each)
    return Counter(tuple(result.token_ids) for result in results), [result.stats for result in results]


@pytest.mark.parametrize(
    ("method", "acceptance"),
    [("chain", "match"), ("chain", "rejection"), ("tree", "match"), ("minedraft", "rejection")],
    ids=str,
)
def test_replies_follow_the_target(target, stranger, probabilities, method, acceptance):
    counts, stats = draw(LLM(target, method=method, draft=stranger, draft_tokens=2, acceptance=acceptance, threads=1))
    assert 0.1 < sum(s.accepted for s in stats) / sum(s.drafted for s in stats) < 0.9
    assert all(probabilities[reply] > 0 for reply in counts)
    assert surprise(counts, probabilities) < 3.5


def test_the_test_can_tell_another_model(stranger, probabilities):
    counts, _ = draw(LLM(stranger, method="plain", threads=1))
    assert surprise(counts, probabilities) > 20
