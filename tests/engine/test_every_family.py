"""Every method gives plain decoding's text on every model family. Registering an entry in either table tests it."""

from functools import cache
from itertools import compress

import pytest
from blocks import save_block_drafter
from eagles import save_shallow_eagle
from engines import assert_idle, engine_of, greedy, outcome
from flex import save_flex_drafter
from tiny import FAMILIES, save_tiny_model
from vocabularies import save_model_with_tokenizer

from foredraft import LLM
from foredraft.drafters.kinds import KINDS
from foredraft.methods import METHODS

# How to make a random draft model of each kind for a target. A new kind needs an entry here.
DRAFT_MODELS = {
    "small_model": lambda folder, target: target,
    "translating": lambda folder, target: save_model_with_tokenizer(folder, "smollm"),
    "dflash": lambda folder, target: save_block_drafter(folder, second=True),
    "flexdraft": lambda folder, target: save_flex_drafter(folder, target, layers=1),
    "eagle3": lambda folder, target: save_shallow_eagle(folder),
}
METHODS_AND_KINDS = [
    (name, kind) for name, method in METHODS.items() for kind in [*filter(method.uses, KINDS)] or [None]
]

# With so few likely tokens, even a random drafter has some of its drafts accepted.
FEW = dict.fromkeys(b"ab", 100)
PROMPTS = ["a", "the cat and the dog and the cat and the", "0123456789" * 7]
SETTINGS = [greedy(90, logprobs=2), greedy(90, logit_bias=FEW), greedy(30, temperature=2, seed=1, logit_bias=FEW)]
CASES = [prompt for prompt in PROMPTS for _ in SETTINGS], SETTINGS * len(PROMPTS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """For a family, a tiny model and the outcome of each case when it is decoded plainly and alone."""

    @cache
    def of(family):
        target = save_tiny_model(tmp_path_factory.mktemp(family), family)
        with LLM(target, method="plain", max_batch=1, threads=1) as llm:
            return target, list(map(outcome, llm.generate(*CASES)))

    return of


@pytest.mark.parametrize(("method", "kind"), METHODS_AND_KINDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_batched_and_preempted(plain, tmp_path, family, method, kind):
    (target, expected), drafts = plain(family), METHODS[method].takes("draft_tokens")
    draft = kind and DRAFT_MODELS[kind](tmp_path, target)
    with LLM(
        target, method=method, draft=draft, draft_tokens=3 if drafts else None, cache_tokens=288, threads=1
    ) as llm:
        results = llm.generate(*CASES)
        assert engine_of(llm).scheduler.preemptions > 0
        assert_idle(llm)
    # Only a sampled request under a method with particles may be approximate.
    exact = [not (METHODS[method].particles and params.temperature) for params in CASES[1]]
    assert [result.exact for result in results] == exact
    assert list(compress(map(outcome, results), exact)) == list(compress(expected, exact))
    accepted, drafted = (sum(getattr(result.stats, name) for result in results) for name in ("accepted", "drafted"))
    assert 0 < accepted < drafted if drafts else drafted == 0
