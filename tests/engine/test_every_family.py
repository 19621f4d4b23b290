"""Every method gives plain decoding's text on every model family. Registering an entry in either table tests it."""

from functools import cache, partial
from itertools import compress

import pytest
from blocks import save_block_drafter
from eagles import save_shallow_eagle
from engines import assert_idle, engine_of, greedy, outcome
from flex import save_flex_drafter
from own_drafters import add_mtp_head, save_assistant
from padding import pad_like_a_gpu
from tiny import FAMILIES, save_tiny_model
from vocabularies import save_model_with_tokenizer

from foredraft import LLM
from foredraft.drafters.loading.kinds import KINDS
from foredraft.methods import METHODS
from foredraft.models.source import ModelSource

load = partial(LLM, max_context=288)  # By default, a model with LongRoPE has only the context of its short factors.


def depth_of(target):
    return len(ModelSource(target).config.layers)


# How to make a random draft model of each kind for a target. A new kind needs an entry here.
DRAFT_MODELS = {
    "small_model": lambda folder, target: (
        save_tiny_model(folder, "qwen3_5_text") if "qwen3_5" in target.name else target
    ),
    "translating": lambda folder, target: save_model_with_tokenizer(folder, "smollm"),
    "dflash": lambda folder, target: save_block_drafter(folder, second=True, num_target_layers=depth_of(target)),
    "flexdraft": lambda folder, target: save_flex_drafter(folder, target, layers=1),
    "eagle3": lambda folder, target: save_shallow_eagle(folder, depth_of(target)),
    "mtp": lambda folder, target: target,
    "assistant": save_assistant,
}
OWN_FAMILY = {"mtp": "qwen3_5", "assistant": "gemma4"}


def is_tested(family, method, kind):
    """Llama gets every pair of a method and a kind. Other families get each method and each kind at least once."""
    if kind in OWN_FAMILY:
        return family.startswith(OWN_FAMILY[kind])
    mixed = {"tree": "small_model", "auto": "translating"}
    return family == "llama" or kind == mixed.get(method, next(iter(METHODS[method].kinds), None))


PAIRS = [(name, kind) for name, method in METHODS.items() for kind in [*filter(method.uses, KINDS)] or [None]]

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
        long_enough = {"original_max_position_embeddings": 256} if family == "phi3" else {}  # Its default context.
        target = save_tiny_model(tmp_path_factory.mktemp(family), family, **long_enough)
        if family.startswith(OWN_FAMILY["mtp"]):
            add_mtp_head(target)
        with load(target, method="plain", max_batch=1, threads=1) as llm:
            return target, list(map(outcome, llm.generate(*CASES)))

    return of


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize(
    ("family", "method", "kind"), [(family, *pair) for family in FAMILIES for pair in PAIRS if is_tested(family, *pair)]
)
def test_batched_and_preempted(plain, tmp_path, family, method, kind):
    assert_plain_text(*plain(family), tmp_path, method, kind)


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text"], method=["chain", "tree"])
@pytest.mark.parametrize(
    ("family", "method", "kind"),
    [
        *(("llama", *pair) for pair in PAIRS if is_tested("llama", *pair)),
        *((family, "chain", "small_model") for family in FAMILIES),
        *((family, "tree", kind) for family in FAMILIES for kind in OWN_FAMILY if is_tested(family, "tree", kind)),
    ],
)
def test_padded_and_a_step_ahead_as_on_a_gpu(plain, tmp_path, monkeypatch, family, method, kind):
    target, expected = plain(family)
    pad_like_a_gpu(monkeypatch)
    assert_plain_text(target, expected, tmp_path, method, kind)


def assert_plain_text(target, expected, tmp_path, method, kind):
    drafts = METHODS[method].takes("draft_tokens")
    draft = kind and DRAFT_MODELS[kind](tmp_path, target)
    with load(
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


@pytest.mark.slow_unless(family=["llama", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_weights_and_threads(plain, tmp_path, family, quantize):
    target, cases = plain(family)[0], [each[-3:] for each in CASES]
    with load(target, method="plain", quantize=quantize, max_batch=1, threads=1) as llm:
        expected = list(map(outcome, llm.generate(*cases)))
    draft = DRAFT_MODELS["small_model"](tmp_path, target)
    with load(target, method="tree", draft=draft, draft_tokens=4, quantize=quantize, threads=3) as llm:
        for _ in ("cold", "warm"):
            assert list(map(outcome, llm.generate(*cases))) == expected
