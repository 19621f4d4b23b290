"""Lookup's memory of earlier requests: what it finds, what it drops, and who may use it."""

import pytest
from engines import assert_idle, greedy, outcome
from hypothesis import given
from hypothesis import strategies as st
from tiny import save_renumbered_model

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft.drafters.base import Context, FinishedText
from foredraft.drafters.draft import Draft
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.lookup.ngrams import STRENGTHS, NgramMemory, last_tokens

PROMPT = list(range(20, 50))
# A sampled reply of a random model does not repeat itself, so only an earlier reply can predict it.
SAMPLED = SamplingParams(temperature=1, seed=3, max_tokens=60, ignore_eos=True)
TEXT = st.lists(st.integers(0, 2), min_size=1, max_size=40)


@pytest.fixture
def renumbered_stranger(stranger, tmp_path):
    return save_renumbered_model(tmp_path / "model", stranger)


def follower(memory, text):
    match = memory.find(last_tokens(text, ()))
    return match and match.token


@given(st.lists(TEXT, max_size=4), st.lists(st.integers(0, 2), min_size=16, max_size=16))
def test_the_memory_agrees_with_a_plain_search(texts, ending):
    memory = NgramMemory()
    for text in texts:
        memory.add(text)
    found = (
        text[end]
        for length in (16, 8, 4, 2)
        for text in reversed(texts)
        for end in reversed(range(length, len(text)))
        if text[end - length : end] == ending[-length:]
    )
    assert follower(memory, ending) == next(found, None)


@given(st.lists(TEXT, max_size=12), TEXT)
def test_a_full_memory_drafts_only_what_followed_the_ending_in_some_text(texts, ending):
    memory = NgramMemory(24)
    for text in texts:
        memory.add(text)
    triples = {tuple(text[start : start + 3]) for text in texts for start in range(len(text))}
    assert (token := follower(memory, ending)) is None or (*ending[-2:], token) in triples


def test_the_oldest_text_makes_room_for_the_newest():
    memory, texts = NgramMemory(1000), [list(range(start, start + 300)) for start in range(0, 3000, 300)]
    for text in texts:
        memory.add(text)
    assert [follower(memory, text[:100]) for text in texts] == [None] * 7 + [2200, 2500, 2800]
    memory.add(list(range(5000, 8000)))
    assert (follower(memory, range(6900, 6950)), follower(memory, range(7900, 7950))) == (None, 7950)


def test_poor_remembered_matches_give_way_and_leave_the_other_rates_alone():
    lookup, ending = LookupDrafter(), list(range(100, 120))
    lookup.remember_text(FinishedText([*ending, 7], b""))

    def first_node(tokens):
        draft = Draft(1, 1)
        lookup.extend(Context(tokens, None, None), draft, draft.root, 0)
        return draft, draft.draft_nodes[0]

    both, own = [118, 119, 8, *ending], [*range(20), 9, *range(20)]
    assert lookup.find(Context(both, None, None), ()) == (7, STRENGTHS - 1, True)
    before = first_node(own)[1].accept_prob
    for _ in range(60):
        lookup.learn(first_node(ending)[0], [0])
    assert first_node(ending)[1].accept_prob < 0.05
    assert first_node(both)[1].path == (8,)
    assert first_node(own)[1].accept_prob == before


@pytest.mark.parametrize(
    ("method", "model", "draft"),
    [
        ("lookup", "target", None),
        ("auto", "target", None),
        ("tree", "target", "stranger"),
        ("tree", "target", "renumbered_stranger"),
        ("tree", "target", "trained"),
        ("tree", "deep", "flexed"),
    ],
)
def test_a_repeated_request_is_drafted_from_its_earlier_reply_until_a_reset(request, method, model, draft):
    model, draft = request.getfixturevalue(model), draft and request.getfixturevalue(draft)
    [plain] = LLM(model, method="plain").generate([PROMPT], SAMPLED)
    with LLM(model, method=method, draft=draft, draft_tokens=4, lookup_memory=True) as llm:
        *_, first = results = llm.generate([PROMPT], SAMPLED)
        for _ in range(3):  # Beside a draft model, the memory has to earn its acceptance rates.
            results += llm.generate([PROMPT], SAMPLED)
        warm = results[-1]
        llm.reset_prefix_cache()
        [cold] = llm.generate([PROMPT], SAMPLED)
        assert_idle(llm)
    assert all(outcome(result) == outcome(plain) for result in (*results, cold))
    assert warm.stats.steps <= 14 < min(first.stats.steps, cold.stats.steps)


def test_the_prompts_of_earlier_requests_are_remembered_too(target):
    with LLM(target, method="lookup", draft_tokens=4, lookup_memory=True) as llm:
        [reply] = llm.generate([PROMPT], SAMPLED)
        llm.reset_prefix_cache()
        llm.generate([[1, *PROMPT, *reply.token_ids]], greedy(1))
        assert llm.generate([PROMPT], SAMPLED)[0].stats.steps == 12


def test_a_request_that_declines_reuse_neither_reads_nor_feeds_the_memory(target):
    with LLM(target, method="lookup", draft_tokens=4, lookup_memory=True) as llm:

        def steps(reuses):
            *_, last = llm._runtime.stream_tokens(PROMPT, SAMPLED, continues=True, reuses_prefix=reuses)
            return last.result.stats.steps

        private, first, private_again, second = map(steps, (False, True, False, True))
    assert private == first == private_again > second == 12


def test_the_memory_is_off_unless_asked_for(target):
    with LLM(target, method="lookup", draft_tokens=4) as llm:
        first, second = (llm.generate([PROMPT], SAMPLED)[0].stats.steps for _ in range(2))
    assert first == second > 12
    with pytest.raises(ForedraftError, match="lookup_memory must be True or False"):
        LLM(target, lookup_memory="no")
