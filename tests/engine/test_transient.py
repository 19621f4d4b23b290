"""The memory and the prefix reuse of sliding windows, convolutions and recurrent states."""

import random

import pytest
from engines import assert_idle, engine_of, greedy, outcome
from tiny import save_tiny_model

from foredraft import LLM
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


def test_the_memory_of_a_windowed_layer_is_flat(tmp_path):
    window, sizes = 320, []
    model = save_tiny_model(tmp_path, "gemma3_text", sliding_window=window, max_position_embeddings=8192)
    for windows in (2, 10, 20):
        with LLM(model, method="lookup", draft_tokens=3) as llm:
            llm.generate(text(windows * window), greedy(200))
            sizes.append(engine_of(llm).target.cache.transient_bytes)
    page_bytes = PAGE_SIZE * 2 * 2 * 32 * 2  # two KV heads, whose keys and values have 32 halves each
    assert window <= sizes[0] / page_bytes * PAGE_SIZE < 2 * window + CpuBackend.prefill_rows
    assert max(sizes) <= sizes[0] + 3 * page_bytes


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
