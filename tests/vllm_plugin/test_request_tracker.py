import numpy as np

from foredraft.vllm_plugin.request_tracker import RequestTracker


def identify(texts, *rows):
    """Each row is its old tokens and its new ones."""
    return texts.identify([np.array(old + new, np.int32) for old, new in rows], [new for _, new in rows])


def test_a_text_is_followed_from_row_to_row():
    texts = RequestTracker()
    a, b, prefilling = identify(texts, ([1], [2]), ([3], [4]), ([5, 6], []))
    moved = identify(texts, ([5, 6], [7]), ([3, 4], [8, 9]), ([1, 7], [2]))
    assert moved[:2] == [prefilling, b]
    assert moved[2] is not a
    assert [(text.tokens, text.continued) for text in moved] == [
        ([5, 6, 7], True),
        ([3, 4, 8, 9], True),
        ([1, 7, 2], False),
    ]


def test_equal_texts_stay_apart():
    texts = RequestTracker()
    twins = identify(texts, ([1], [2]), ([1], [2]))
    assert identify(texts, ([1, 2], [3]), ([1, 2], [4])) == twins
    assert [text.tokens for text in twins] == [[1, 2, 3], [1, 2, 4]]
