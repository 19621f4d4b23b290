"""A draft model with another tokenizer, inside the engine."""

import re
from unittest import mock

import numpy as np
import pytest
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_tiny_model
from vocabularies import save_model_with_tokenizer

from foredraft import LLM, ForedraftError, SamplingParams, SMCParams, StructuredOutputsParams
from foredraft.drafters.loading.kinds import KINDS
from foredraft.drafters.small.translating import kind
from foredraft.ops.rows import Rows

PROMPTS = ["Hello the sky is blue:\n    x 1234567 👍🏽长城", "7", " the sky is" * 20]
SETTINGS = [
    greedy(40),
    greedy(40, temperature=0.9, seed=3, top_p=0.9, top_k=30, repetition_penalty=1.3),
    greedy(40, structured_outputs=StructuredOutputsParams(regex=r"(the sky|is blue|[0-9]{4}){4}"), ignore_eos=False),
]
CASES = [prompt for prompt in PROMPTS for _ in SETTINGS], SETTINGS * len(PROMPTS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    styles = ("llama3", "smollm", "sentencepiece")
    return {style: save_model_with_tokenizer(tmp_path_factory.mktemp(style), style) for style in styles}


def check_logits(llm):
    """Compare every result of the draft model with a plain pass over the same tokens, and list their lengths."""
    runner, lengths = engine_of(llm).speculation.drafter.runner, []
    plain, read = runner.decoder.some_layers(slice(None), 40), runner.read

    def checked(wanted, budget, busy):
        read(wanted, budget, busy)
        for branches, paths in wanted.items():
            for path in filter(branches.logits.__contains__, paths):
                rows = Rows()
                rows.add_sequence(range(40), [*branches.transcript.tokens, *path])
                rows.want_logits()
                assert np.array_equal(branches.logits[path], plain.run(rows)[0])
                lengths.append(len(rows.tokens))

    runner.read = checked
    return lengths


@pytest.mark.slow_unless(method=["tree"])
@pytest.mark.parametrize("method", ["chain", "tree", "minedraft"])
@pytest.mark.parametrize(("ours", "theirs"), [("llama3", "sentencepiece"), ("sentencepiece", "smollm")])
def test_the_text_is_plains_and_the_drafters_cache_stays_right(models, method, ours, theirs):
    expected = LLM(models[ours], method="plain", threads=1).generate(*CASES)
    llm = LLM(models[ours], method=method, draft=models[theirs], draft_tokens=3, cache_tokens=192, threads=1)
    lengths = check_logits(llm)
    results = llm.generate(*CASES)
    assert list(map(outcome, results)) == list(map(outcome, expected))
    assert engine_of(llm).scheduler.preemptions > 0
    assert len(lengths) > 200
    assert_idle(llm)
    runner = engine_of(llm).speculation.drafter.runner
    runner.pool.audit([transcript.table for transcript in runner._holders])


def test_a_context_longer_than_the_drafters_keeps_its_end(models, tmp_path):
    short = save_model_with_tokenizer(tmp_path, "smollm", max_position_embeddings=128)
    llm, prompt = LLM(models["llama3"], method="chain", draft=short, draft_tokens=2, threads=1), "2026 is" * 30
    lengths = check_logits(llm)
    [result] = llm.generate(prompt, greedy(200))
    assert outcome(result) == outcome(LLM(models["llama3"], method="plain").generate(prompt, greedy(200))[0])
    assert len(lengths) >= result.stats.steps - 1
    assert 32 < min(lengths) < max(lengths) <= 128


def test_on_a_cpu_a_long_text_is_read_through_a_window_that_the_next_turn_finds_cached(models, monkeypatch):
    monkeypatch.setattr("foredraft.drafters.small.window.CPU_WINDOW", 128)
    llm, rows = LLM(models["llama3"], method="chain", draft=models["smollm"], draft_tokens=1), []
    decoder = engine_of(llm).speculation.drafter.runner.decoder
    decoder.run = lambda each, run=decoder.run: (rows.append(len(each)), run(each))[1]

    def computed(text):
        rows.clear()
        llm.generate(text, greedy(3))
        return sum(rows)

    assert 64 < computed(" the sky is blue" * 60) < 128
    later = [computed(" the sky is blue" * 60 + " and" * words) for words in (1, 2, 3)]
    assert sorted(later)[1] < 40  # At most one of them starts a quarter of a window further on.


def test_the_drafter_reuses_a_prefix_until_it_is_reset(models):
    llm, rows = LLM(models["llama3"], method="chain", draft=models["smollm"], draft_tokens=1), []
    decoder = engine_of(llm).speculation.drafter.runner.decoder
    decoder.run = lambda each, run=decoder.run: (rows.append(len(each)), run(each))[1]

    def computed():
        rows.clear()
        llm.generate(" the sky is blue" * 40, greedy(3))
        return sum(rows)

    cold = computed()
    assert computed() < 40 < 160 <= cold
    llm.reset_prefix_cache()
    assert computed() == cold


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"method": "smc"}, "The smc method needs one vocabulary"),
        ({"method": "chain", "acceptance": "rejection"}, "Rejection sampling needs one vocabulary"),
    ],
)
def test_methods_that_need_one_vocabulary_refuse_by_name(models, settings, named):
    with pytest.raises(ForedraftError, match=named):
        LLM(models["llama3"], draft=models["smollm"], **settings)


def test_a_request_for_smc_is_refused(models):
    with pytest.raises(ForedraftError, match="SMC-SD needs a small model with the target's tokenizer"):
        LLM(models["llama3"], draft=models["smollm"]).generate("7", SamplingParams(temperature=1, smc=SMCParams()))


def test_auto_falls_back_to_one_small_model_and_then_to_lookup(models, tmp_path, monkeypatch, caplog):
    assert LLM(models["llama3"])._runtime.describe()["draft"] is None  # too small to be worth it
    monkeypatch.setattr(kind, "_FALLBACK_SIZE", kind._FALLBACK_SIZE._replace(parameters=1))
    monkeypatch.setattr(kind, "FALLBACK", str(save_tiny_model(tmp_path / "small")))
    llm = LLM(models["llama3"])
    llm.generate(PROMPTS, greedy(5))
    assert llm._runtime.describe()["draft"] == kind.FALLBACK
    [notice] = caplog.messages
    assert notice.startswith(f"Drafting with {kind.FALLBACK}")

    caplog.clear()
    monkeypatch.setattr(kind, "FALLBACK", str(tmp_path / "absent"))
    assert LLM(models["llama3"])._runtime.describe()["draft"] is None
    [notice] = caplog.messages
    assert re.match("Drafting by lookup alone.*absent", notice)


@pytest.mark.slow
@mock.patch.dict(KINDS)  # This restores the table's order too, which monkeypatch would not.
def test_a_real_model_drafts_through_translation():
    """The two models share a tokenizer, so translating must cost almost none of the accepted tokens."""
    messages = [{"role": "user", "content": "Write a Python class for a bank account that starts at 1200."}]
    params = greedy(50, ignore_eos=False)  # It drafts nothing beyond the end of a turn.
    settings = {"method": "tree", "draft": kind.FALLBACK, "draft_tokens": 4, "quantize": "int8"}
    [direct] = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", **settings).chat(messages, params)
    del KINDS["small_model"]
    llm = LLM("HuggingFaceTB/SmolLM2-360M-Instruct", **settings)
    assert isinstance(engine_of(llm).speculation.drafter, kind.TranslatingDrafter)
    [translated] = llm.chat(messages, params)
    assert outcome(translated) == outcome(direct)
    assert translated.stats.tokens_per_step > 0.9 * direct.stats.tokens_per_step > 2
