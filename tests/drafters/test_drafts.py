import numpy as np
import pytest
from engines import engine_of, greedy
from hypothesis import given
from hypothesis import strategies as st
from tiny import VOCAB_SIZE

from foredraft import LLM, TreeSettings
from foredraft.drafters.acceptance import AcceptanceRate, RateCorrection
from foredraft.drafters.draft import Draft
from foredraft.drafters.lookup.ngrams import NgramIndex

BITS = st.lists(st.integers(0, 2), max_size=30)


@given(BITS, BITS, st.lists(st.integers(0, 2), max_size=3))
def test_lookup_agrees_with_a_plain_search(first, later, path):
    tokens = [0, *first]
    index = NgramIndex(tokens)
    index.find(())
    tokens += later
    text = tokens + path
    found = (
        tokens[end]
        for length in (8, 4, 3, 2, 1)
        for end in reversed(range(length, len(tokens)))
        if tokens[end - length : end] == text[-length:]
    )
    match = index.find(path)
    assert (match and match.token) == next(found, None)


def test_a_longer_match_is_a_stronger_one():
    def strength(length):
        return NgramIndex([*range(30), *range(20 - length, 20)]).find(()).strength

    assert [strength(length) for length in (1, 2, 3, 4, 5, 6, 9, 16, 20)] == [0, 1, 2, 3, 3, 4, 5, 6, 6]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2), st.sampled_from([0.0, 0.3, 0.9, 1.0]))))
def test_the_best_nodes_form_a_tree(additions):
    draft = Draft(99, 6)
    for parent, token, chance in additions:
        nodes = [draft.root, *draft.draft_nodes]
        draft.add(nodes[parent % len(nodes)], token, AcceptanceRate(chance, RateCorrection()))
    seen = [draft.root]
    for node in draft.best():
        assert node.parent in seen
        assert node.path_prob == pytest.approx(node.parent.path_prob * node.accept_prob)
        seen.append(node)
    assert all(node.path_prob <= seen[-1].path_prob for node in draft.draft_nodes if node not in seen)


def test_only_nodes_after_an_accepted_prefix_update_their_rates():
    draft, rates = Draft(9, 9), [AcceptanceRate(0.5, RateCorrection()) for _ in range(4)]
    right, wrong = draft.add(draft.root, 1, rates[0]), draft.add(draft.root, 2, rates[1])
    draft.add(right, 3, rates[2])
    draft.add(wrong, 4, rates[3])
    draft.learn([1, 4])
    assert rates[0].accept_prob > rates[3].accept_prob == 0.5 > rates[1].accept_prob == rates[2].accept_prob


def test_a_tree_takes_lookups_tokens_where_its_model_is_useless(target, stranger):
    params = greedy(150, frequency_penalty=-2, logit_bias=dict.fromkeys(b"abc", 100))
    chain, tree = (LLM(target, method=method, draft=stranger, draft_tokens=4) for method in ("chain", "tree"))
    never_right = np.float32([1e4 * (chr(token) in "abc") for token in range(VOCAB_SIZE)])
    for llm in (chain, tree):
        decoder = engine_of(llm).speculation.drafter._model.decoder
        decoder.run = lambda rows, run=decoder.run: run(rows) - never_right
    assert chain.generate("a", params)[0].stats.accepted == 0
    assert tree.generate("a", params)[0].stats.tokens_per_step > 3


def test_more_rows_keep_more_tokens(target):
    def stats(rows, width):
        llm = LLM(target, method=TreeSettings(rows=rows, width=width), draft=target, draft_tokens=1)
        decoder = engine_of(llm).speculation.drafter._model.decoder
        decoder.run = lambda rows, run=decoder.run: run(rows) / 4  # a drafter that is too unsure
        return llm.generate("a", greedy(300, temperature=1, seed=0))[0].stats

    narrow, wide = stats(1, 1), stats(8, 8)
    assert wide.tokens_per_step > narrow.tokens_per_step + 0.2
    assert 7 * wide.steps < wide.drafted <= 8 * wide.steps
