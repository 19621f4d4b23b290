"""The memory and the prefix reuse of sliding windows, convolutions and recurrent states."""

import random
from itertools import pairwise

import pytest
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_tiny_model

from foredraft import LLM
from foredraft.cache.pages import PagePool
from foredraft.cache.transient import TransientPages, TransientSize
from foredraft.ops.cache_spec import LayerCache
from foredraft.ops.cpu.backend import CpuBackend
from foredraft.ops.rows import PAGE_SIZE

HYBRIDS = ["qwen3_5_text", "gemma4_text", "lfm2"]
FEW = dict.fromkeys(b"ab", 100)
# Like Qwen3.5's, it opens the reasoning of the new reply and drops that of the earlier ones.
DROPS_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


def text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefg ", k=length))


def test_the_memory_of_a_windowed_layer_is_flat_but_for_its_checkpoints(tmp_path):
    window, sizes = 320, []
    model = save_tiny_model(tmp_path, "gemma3_text", sliding_window=window, max_position_embeddings=8192)
    for windows in (2, 10, 20):
        with LLM(model, method="lookup", draft_tokens=3) as llm:
            llm.generate(text(windows * window), greedy(200))
            sizes.append(engine_of(llm).target.cache.transient_bytes)
    page_bytes = CpuBackend(1).page_bytes((LayerCache(kv_heads=2, head_dim=32),))
    assert window <= sizes[0] / page_bytes * PAGE_SIZE < 2 * window + CpuBackend.prefill_rows
    for size, checkpoints in zip(sizes[1:], (4, 9), strict=True):
        assert size <= sizes[0] + (3 + checkpoints * window // PAGE_SIZE) * page_bytes


@pytest.mark.parametrize("drops_reasoning", [False, True])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_turn_reads_only_the_last_reply_and_the_new_message(tmp_path, family, drops_reasoning):
    model = save_tiny_model(tmp_path, family, max_position_embeddings=4096)
    if drops_reasoning:
        (model / "chat_template.jinja").write_text(DROPS_REASONING)
    llm, messages, params = LLM(model, method="lookup", draft_tokens=3), [], greedy(150, logit_bias=FEW)
    for turn in range(5):
        messages.append({"role": "user", "content": text(100, turn)})
        [result] = llm.chat(messages, params)
        reply = f"{result.text[:90]}</think>{result.text[90:]}" if drops_reasoning else result.text
        messages.append({"role": "assistant", "content": reply})
    markers, last_reply = (42, 60) if drops_reasoning else (21, 1)  # A reply that is kept whole is not read again.
    assert result.stats.prompt_tokens - result.stats.cached_tokens < last_reply + 100 + markers + PAGE_SIZE
    assert outcome(result) == outcome(LLM(model, method="plain").chat(messages[:-1], params)[0])
    assert_idle(llm)


@pytest.mark.parametrize("family", HYBRIDS)
def test_new_chats_share_a_system_prompt(tmp_path, family):
    llm = LLM(save_tiny_model(tmp_path, family, max_position_embeddings=4096), method="plain")
    for chat in range(2):
        messages = [{"role": "system", "content": text(700)}, {"role": "user", "content": text(400, chat + 1)}]
        [result] = llm.chat(messages, greedy(5))
    assert result.stats.cached_tokens > 700 - PAGE_SIZE


@pytest.mark.slow_unless(family=["qwen3_5_text"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_long_prompt_is_reused_up_to_wherever_the_next_parts_from_it(tmp_path, family):
    model = save_tiny_model(tmp_path, family, max_position_embeddings=16_384)
    llm, prompts = LLM(model, method="plain"), [text(12_000) + text(600, seed) for seed in (1, 2, 3)]
    results = [llm.generate(prompt, greedy(5, logprobs=1))[0] for prompt in prompts]
    assert [result.stats.cached_tokens for result in results] == [0, 11_264, 12_000]
    llm.reset_prefix_cache()
    assert outcome(results[1]) == outcome(llm.generate(prompts[1], greedy(5, logprobs=1))[0])


@pytest.mark.slow_unless(family=["gemma4_text"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_many_chats_take_turns(tmp_path, family):
    llm, chats = LLM(save_tiny_model(tmp_path, family), method="plain"), [[] for _ in range(40)]
    for turn in range(3):
        for number, messages in enumerate(chats):
            messages.append({"role": "user", "content": text(60, f"{number} {turn}")})
            [result] = llm.chat(messages, greedy(20, logit_bias=FEW))
            messages.append({"role": "assistant", "content": result.text})
            assert result.stats.prompt_tokens - result.stats.cached_tokens < 60 + 22 + PAGE_SIZE


def recurrent_pool(states):
    return PagePool(10_000, transient=TransientPages(TransientSize(1000, states, 256), reach=4))


def run_through(pool, prompt, reply):
    """Does the bookkeeping of one request, and returns how many tokens it reused."""
    table, tokens = pool.open(prompt), prompt + reply
    reused = table.num_computed_tokens
    assert pool.grow(table, len(prompt))
    pool.transient.want_checkpoints(table, [len(prompt) - 16])
    for end in [*range(reused + 256, len(prompt), 256), *range(len(prompt), len(tokens), 8)]:
        assert pool.grow(table, end)
        pool.transient.lend(set(table.pages[table.num_computed_tokens // PAGE_SIZE : -(-end // PAGE_SIZE)]))
        pool.transient.plan_states([table.pages], [end])
        table.num_computed_tokens = end
        pool.publish(table, tokens[: max(end + 1, len(prompt))])
    pool.close(table)
    return reused


@pytest.mark.parametrize("keeps_replies", [False, True])
def test_reuse_falls_gradually_as_more_chats_take_turns(keeps_replies):
    shares = []
    for count in (10, 30, 40, 60):
        pool, chats, reused, reusable = recurrent_pool(states=34), [[] for _ in range(count)], 0, 0
        for _ in range(6):
            for number, prompt in enumerate(chats):
                reusable += max(0, len(prompt) - 100 * (not keeps_replies))
                prompt += [number] * 300
                reused += run_through(pool, prompt, [-1] * 100)
                prompt += [-1 if keeps_replies else -2] * 100
        shares.append(reused / reusable)
    assert min(shares[:2]) > 0.85
    assert all(0.4 * fewer < more < fewer for fewer, more in pairwise(shares))


def test_the_checkpoints_of_a_long_prompt_thin_out_evenly_when_memory_is_short():
    def reused(shared):
        pool = recurrent_pool(states=10)
        run_through(pool, [0] * 30_000, [0] * 9)
        return run_through(pool, [0] * shared + [1] * 99, [0] * 9)

    assert all(shared - reused(shared) < 8000 for shared in range(8000, 30_000, 3000))


@pytest.mark.slow_unless(cache_tokens=[800])
@pytest.mark.parametrize("cache_tokens", [800, 20_000])
@pytest.mark.parametrize("family", HYBRIDS)
def test_requests_that_branch_from_one_another_at_random(tmp_path, family, cache_tokens):
    """There are more branches than checkpoints, and few sequences may run, so that all memory is used again."""
    model, chance = save_tiny_model(tmp_path, family, max_position_embeddings=1024), random.Random(0)
    llm = LLM(model, method="lookup", draft_tokens=4, cache_tokens=cache_tokens, max_batch=3)
    plain = LLM(model, method="plain", max_batch=1)
    texts, params, reused = [list(text(300).encode())], greedy(25, logit_bias=FEW, logprobs=1), 0
    for _ in range(12):
        stems = [each[: chance.randint(1, len(each) + 60)][:600] for each in chance.choices(texts, k=4)]
        prompts = [stem + [chance.randrange(256)] * chance.randrange(40) for stem in stems]
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            plain.reset_prefix_cache()
            assert outcome(result) == outcome(plain.generate([prompt], params)[0])
            texts.append([*prompt, *result.token_ids])
            reused += result.stats.cached_tokens > 0
    assert reused > 3
    assert_idle(llm)
