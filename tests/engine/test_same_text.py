"""A request's tokens depend on the model, the prompt, the settings and the seed, and on nothing else."""

import random
from dataclasses import replace

import pytest
from blocks import save_block_drafter
from engines import assert_idle, engine_of, greedy, outcome, scripted

from foredraft import LLM, D2SDSettings, SamplingParams, TreeSettings

PROMPTS = ["a", "the cat and the dog and the cat and the", "0123456789" * 31, "0123456789" * 9 + "x", "ab" * 8]
SETTINGS = [
    greedy(60),
    greedy(50, logprobs=3, frequency_penalty=-1.0),
    greedy(50, temperature=0.7, seed=1, n=2),
    greedy(40, temperature=1.5, seed=2, top_p=0.9, top_k=40, min_p=0.01, logprobs=0),
    SamplingParams(temperature=1, seed=3, max_tokens=70, min_tokens=9, stop=["e"], repetition_penalty=0.8),
]
CASES = [(prompt, params) for prompt in PROMPTS for params in SETTINGS]
PREEMPTED = {"cache_tokens": 400, "threads": 1}


@pytest.fixture(scope="module")
def expected(target):
    """Each case alone, from a cold cache, on one thread."""
    with LLM(target, method="plain", threads=1, max_batch=1) as llm:
        outcomes = []
        for prompt, params in CASES:
            llm.reset_prefix_cache()
            outcomes.append([outcome(result) for result in llm.generate(prompt, params)])
    return outcomes


def methods(target, trained=None, untrained=None):
    return {
        "plain": {"method": "plain"},
        "lookup": {"method": "lookup"},
        "fixed lookup": {"method": "lookup", "draft_tokens": 5},
        "chain": {"method": "chain", "draft": target},
        "fixed chain": {"method": "chain", "draft": target, "draft_tokens": 4},
        "tree": {"method": "tree", "draft": target, "draft_tokens": 4},
        "wide tree": {"method": TreeSettings(rows=40, width=6), "draft": target, "draft_tokens": 7},
        "auto": {"draft": target},
        "minedraft": {"method": "minedraft", "draft": target, "overlap": True},
        "fixed minedraft": {"method": "minedraft", "draft": target, "draft_tokens": 4},
        "overlapped tree": {"method": "tree", "draft": target, "draft_tokens": 3, "overlap": True},
        "dflash": {"method": "dflash", "draft": trained},
        "fixed dflash": {"method": "dflash", "draft": trained, "draft_tokens": 1},
        "d2sd": {"method": "d2sd", "draft": trained},
        "fixed d2sd": {"method": "d2sd", "draft": trained, "draft_tokens": 5},
        "overlapped d2sd": {"method": D2SDSettings(width=2), "draft": trained, "draft_tokens": 3, "overlap": True},
        "random d2sd": {"method": D2SDSettings(width=4), "draft": untrained, "draft_tokens": 2},
        "auto with blocks": {"draft": trained},
        "overlapped lookup": {"method": "lookup", "draft_tokens": 3, "overlap": True},
    }


@pytest.mark.slow_unless(engine=[PREEMPTED], method=["auto", "tree", "fixed lookup", "fixed minedraft", "fixed d2sd"])
@pytest.mark.parametrize("method", methods(None))
@pytest.mark.parametrize(
    "engine",
    [{"max_batch": 1, "threads": 2}, {"max_batch": 32, "threads": 3}, PREEMPTED],
    ids=["alone", "batched", "preempted"],
)
def test_every_method_in_every_engine(target, trained, tmp_path, expected, method, engine):
    settings = methods(target, trained, save_block_drafter(tmp_path, second=True))[method]
    with LLM(target, **settings, **engine) as llm:
        for cache in ("cold", "warm"):
            results = llm.generate(*map(list, zip(*CASES, strict=True)))
            assert [outcome(result) for result in results] == [each for case in expected for each in case], cache
        if "draft_tokens" in settings:
            assert sum(result.stats.accepted for result in results) > 20
        assert (engine_of(llm).scheduler.preemptions > 0) == ("cache_tokens" in engine)
        assert_idle(llm)


@pytest.mark.slow_unless(seed=[0])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("overlap", [False, True])
def test_random_arrivals_and_aborts(target, expected, seed, overlap):
    chance = random.Random(seed)
    with LLM(
        target, method="tree", draft=target, draft_tokens=3, overlap=overlap, cache_tokens=512, max_batch=6
    ) as llm:
        scheduler = engine_of(llm).scheduler
        waiting, streams, finished = chance.sample(range(len(CASES)), len(CASES)), {}, 0
        while waiting or streams:
            if waiting and (not streams or chance.random() < 0.2):
                case = waiting.pop()
                streams[case] = llm.stream(*CASES[case])
            case = chance.choice(list(streams))
            if chance.random() < 0.01:
                streams.pop(case).close()
            elif (piece := next(streams[case], None)) is None:
                del streams[case]
            elif piece.result:
                assert outcome(piece.result) == expected[case][piece.index]
                finished += 1
            scheduler.pool.audit(request.table for request in scheduler.running)
        assert finished > 10
        assert_idle(llm)


@pytest.mark.parametrize("depth", range(1, 9))
def test_long_greedy_text_at_any_depth(target, depth):
    prompt = list(b"once")
    [plain] = LLM(target, method="plain").generate([prompt], greedy(200))
    for wrong in [(), (0,), (depth - 1,)]:
        [result] = scripted(target, prompt + plain.token_ids, depth, wrong).generate([prompt], greedy(200))
        assert outcome(result) == outcome(plain)


def test_the_seed_decides_the_sample(target):
    llm, params = LLM(target, draft=target, draft_tokens=3), greedy(30, temperature=2)
    seeds = [42, 42, 43, -42, 2**200, None, None]
    texts = [r.token_ids for r in llm.generate(["a"] * len(seeds), [replace(params, seed=seed) for seed in seeds])]
    assert texts[0] == texts[1]
    assert len(set(map(tuple, texts))) == len(seeds) - 1
    first, second = llm.generate("a", replace(params, seed=42, n=2))
    assert (first.index, second.index) == (0, 1)
    assert first.token_ids == texts[0] != second.token_ids


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"quantize": "int4"}, {"device": "reference"}], ids=str)
def test_other_precisions_and_back_ends_keep_their_own_plain_text(target, settings):
    [plain] = LLM(target, method="plain", **settings).generate(PROMPTS[1], SETTINGS[0])
    [tree] = LLM(target, method="tree", draft=target, draft_tokens=3, **settings).generate(PROMPTS[1], SETTINGS[0])
    assert tree.token_ids == plain.token_ids
    assert tree.stats.tokens_per_step > 2
