"""The public class: what it takes, what it pairs up, and what it refuses."""

import json
import re
import shutil
import weakref

import numpy as np
import pytest
from engines import assert_idle, engine_of, greedy
from tiny import VOCAB_SIZE, save_tiny_model

import foredraft
from foredraft import LLM, ForedraftError, SamplingParams, TreeSettings
from foredraft.drafters.small import kind as small_model
from foredraft.models.source import ModelSource
from foredraft.runtime import footprint

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(target):
    return LLM(target, max_context=64)


def refusal(call, *args, **kwargs):
    with pytest.raises(ForedraftError) as error:
        call(*args, **kwargs)
    assert "\n" not in str(error.value)
    return str(error.value)


def test_every_public_name_imports():
    assert all(getattr(foredraft, name).__name__ == name for name in foredraft.__all__)
    assert not hasattr(foredraft, "Engine")


def test_the_forms_of_a_prompt_agree(llm):
    text = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    ids = llm._runtime.encode(text)
    results = [
        *llm.generate(text, greedy(8)),
        *llm.generate((text, ids, np.array(ids)), greedy(8)),
        *llm.chat(HELLO, greedy(8)),
        *llm.chat([HELLO, HELLO], [greedy(8)] * 2),
        *(list(llm.stream(prompt, greedy(8)))[-1].result for prompt in (text, ids, HELLO)),
    ]
    assert len(results) == 10
    assert len({tuple(result.token_ids) for result in results}) == 1
    assert all(result.exact for result in results)
    assert llm.generate([]) == []


def test_a_template_and_its_variables_can_be_given(llm):
    [result] = llm.chat(HELLO, greedy(5), chat_template="{{ word }}", chat_template_kwargs={"word": "abc"})
    assert result.token_ids == llm.generate("abc", greedy(5))[0].token_ids


def test_unset_settings_come_from_the_generation_config(target, tmp_path):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    llm = LLM(tmp_path)
    for top_k, distinct in [(None, 1), (0, 4)]:
        results = llm.generate("a", SamplingParams(n=4, max_tokens=20, seed=0, top_k=top_k))
        assert len({tuple(result.token_ids) for result in results}) == distinct


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(""), "empty"),
        (lambda llm: llm.generate(["a", []]), "empty"),
        (lambda llm: llm.generate(["a", "a" * 64]), "64 tokens.*at most 63"),
        (lambda llm: llm.stream([0] * 64), "64 tokens"),
        (lambda llm: llm.generate([1, 2]), "ambiguous"),
        (lambda llm: llm.generate([[VOCAB_SIZE]]), "0 to 258, not 259"),
        (lambda llm: llm.generate([[-1]]), "0 to 258"),
        (lambda llm: llm.generate([[1.5]]), "integer"),
        (lambda llm: llm.generate(None), "list"),
        (lambda llm: llm.generate(b"bytes"), "list"),
        (lambda llm: llm.generate(HELLO), "chat"),
        (lambda llm: llm.chat(["Hello"]), "list of messages"),
        (lambda llm: llm.chat("Hello"), "list"),
        (lambda llm: llm.stream("a", chat_template="x"), "conversation"),
        (lambda llm: llm.generate("a", {"max_tokens": 1}), "SamplingParams"),
        (lambda llm: llm.generate("a", [greedy(1)] * 2), "2 params for 1 prompts"),
        (lambda llm: llm.generate("a", greedy(1, logit_bias={VOCAB_SIZE: 1})), "logit_bias"),
        (lambda llm: llm.generate("a", greedy(1, stop_token_ids=[VOCAB_SIZE])), "stop_token_ids"),
    ],
)
def test_a_bad_call_is_refused_and_leaves_the_llm_usable(llm, call, cause):
    with pytest.raises(ForedraftError, match=cause):
        call(llm)
    assert_idle(llm)
    assert len(llm.generate("a", greedy(3))[0].token_ids) == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"method": "fast"}, "plain, lookup, chain, tree, minedraft, smc, dflash, d2sd, flexdraft, eagle3, auto"),
        ({"method": "chain"}, "; name a whole model with draft (--draft), or use the lookup"),
        ({"method": "plain", "draft": "x"}, "no draft model"),
        ({"method": "plain", "draft_tokens": 2}, "drafts nothing"),
        ({"method": "tree", "acceptance": "rejection"}, "sampled chain"),
        ({"acceptance": "lenient"}, "match or rejection"),
        ({"draft": "no-such-folder"}, "no folder"),
        ({"draft_tokens": 0}, "draft_tokens"),
        ({"quantize": "int3"}, "int8"),
        ({"device": "tpu"}, "auto, cpu, cuda, cuda:N, reference"),
        ({"draft_device": "tpu"}, "no draft_device"),
        ({"method": "lookup", "draft_threads": 1}, "drop draft_threads"),
        ({"threads": 2, "draft_threads": 2}, "leaves the target none"),
        ({"method": "plain", "overlap": True}, "no drafting to overlap"),
        ({"overlap": "yes"}, "True or False"),
        ({"threads": -1}, "threads"),
        ({"max_batch": float("nan")}, "max_batch"),
        ({"max_context": 513}, "at most 512"),
        ({"max_context": 100, "cache_tokens": 64}, "raise cache_tokens"),
        ({"cache_tokens": 2**28}, "lower cache_tokens"),
    ],
    ids=str,
)
def test_bad_settings_are_refused_before_the_weights(target, monkeypatch, settings, cause):
    monkeypatch.delattr(ModelSource, "weights")
    monkeypatch.setattr(footprint, "available_bytes", lambda: 10**10)
    assert cause in refusal(LLM, target, **settings)


def test_tree_settings_are_checked():
    assert "rows" in refusal(TreeSettings, rows=0)
    assert "width" in refusal(TreeSettings, width=17)


def test_a_model_larger_than_memory_is_refused_before_the_weights(target, tmp_path, monkeypatch):
    monkeypatch.delattr(ModelSource, "weights")
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**24, "num_hidden_layers": 512}))
    assert "GB of memory" in refusal(LLM, tmp_path)


def test_a_model_that_does_not_fit_is_given_the_setting_that_does(tmp_path, monkeypatch):
    model, advised = save_tiny_model(tmp_path, intermediate_size=8192), []
    for room in range(400_000, 9_000_000, 100_000):
        monkeypatch.setattr(footprint, "available_bytes", lambda room=room: footprint.WORKING_BYTES + room)
        try:
            LLM(model, method="plain").close()
            break
        except ForedraftError as error:
            setting = re.search(r"--quantize (\w+)|free some memory", str(error))[1]
        if setting not in advised:
            advised.append(setting)
            assert not setting or LLM(model, method="plain", quantize=setting).generate("a", greedy(1))
    assert advised == [None, "int4", "int8"]


def test_the_cache_and_the_context_are_sized_from_free_memory(target, monkeypatch, caplog):
    monkeypatch.setattr(footprint, "available_bytes", lambda: footprint.WORKING_BYTES + 700_000)
    llm = LLM(target, method="plain")
    [result] = llm.generate("a", greedy(None))
    assert 32 < 1 + len(result.token_ids) == engine_of(llm).scheduler.pool.size * 16 < 512
    [notice] = caplog.messages
    assert notice.startswith(f"Free memory limits the context to {1 + len(result.token_ids)} of the model's 512 tokens")


@pytest.mark.parametrize("family", ["llama", "gemma4_text"])
def test_drafts_keep_the_text_of_the_8_bit_cache(tmp_path, family):
    model, params = save_tiny_model(tmp_path, family), greedy(40, logprobs=1)
    fp16, int8, drafted = (
        LLM(model, **settings).generate("Once upon a time", params)[0]
        for settings in (
            {"method": "plain"},
            {"method": "plain", "kv_cache_dtype": "int8"},
            {"method": "tree", "draft": model, "draft_tokens": 4, "kv_cache_dtype": "int8"},
        )
    )
    assert drafted.stats.accepted > 10
    assert drafted.logprobs == int8.logprobs != fp16.logprobs


def test_a_sliding_window_does_not_bound_the_context(tmp_path):
    model = save_tiny_model(tmp_path, "mistral", sliding_window=8)
    assert len(LLM(model, max_context=90).generate("a" * 40, greedy(40))[0].token_ids) == 40


@pytest.mark.parametrize("acceptance", ["match", "rejection"])
@pytest.mark.parametrize("sizes", [(264, 400), (400, 264)], ids=str)
def test_vocabularies_that_differ_by_padding_pair_up(tmp_path, sizes, acceptance):
    model, draft = (save_tiny_model(tmp_path / str(size), vocab_size=size) for size in sizes)
    llm = LLM(model, method="chain", draft=draft, draft_tokens=3, acceptance=acceptance)
    prompts = [[1, sizes[0] - 1]]
    [sampled] = llm.generate(prompts, greedy(200, temperature=9, seed=0))
    assert sizes[0] - 20 < max(sampled.token_ids) < sizes[0]
    assert sampled.stats.accepted > 20
    plain = LLM(model, method="plain").generate(prompts, greedy(50))
    assert llm.generate(prompts, greedy(50))[0].token_ids == plain[0].token_ids


@pytest.fixture
def swapped(target, tmp_path):
    shutil.copytree(target, tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"a": 98, "b": 97}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    return tmp_path


def test_a_drafter_with_another_tokenizer_is_refused_by_a_method_that_needs_one_vocabulary(target, swapped):
    assert "token 97 is 'b' in the drafter and 'a' in the model" in refusal(LLM, target, draft=swapped, method="smc")


def test_a_drafter_without_its_head_is_refused_by_name(target, tmp_path):
    config_path = save_tiny_model(tmp_path, tie_word_embeddings=True) / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"tie_word_embeddings": False}))
    assert "lm_head.weight" in refusal(LLM, target, draft=tmp_path)


def test_a_known_partner_needs_no_flag(target, stranger, monkeypatch):
    monkeypatch.setattr(small_model, "find_partner", lambda *_: str(stranger))
    drafts = {method: LLM(target, method=method)._runtime.describe()["draft"] for method in ("auto", "chain", "lookup")}
    assert drafts == {"auto": str(stranger), "chain": str(stranger), "lookup": None}


@pytest.mark.parametrize("has_partner", [False, True])
def test_without_a_usable_partner_auto_drafts_by_lookup(target, swapped, monkeypatch, caplog, has_partner):
    monkeypatch.setattr(small_model, "find_partner", lambda *_: str(swapped) if has_partner else None)
    [result] = LLM(target, draft_tokens=4).generate("a", greedy(30, logit_bias={97: 100}))
    assert result.stats.tokens_per_step > 4
    assert ("lookup alone" in caplog.text) == has_partner


def test_closing_frees_the_model_at_once(target):
    with LLM(target, draft=target) as llm:
        stream = llm.stream("a", greedy(50))
        next(stream)
        model = weakref.ref(engine_of(llm).target)
    assert model() is None
    assert "closed" in refusal(llm.generate, "a")
    assert "closed" in refusal(list, stream)
