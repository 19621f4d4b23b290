from types import SimpleNamespace

import pytest

from foredraft.vllm_plugin import guessers
from foredraft.vllm_plugin.texts import Text


@pytest.mark.parametrize(("row_seconds", "expected"), [(0.0, {3}), (100.0, {0})])
def test_wrong_lookups_go_on_only_while_rows_are_free(monkeypatch, row_seconds, expected):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(guessers, "time", clock)
    guesser = guessers.LookupGuesser(3, adaptive=True)
    text, lengths = Text(list(range(200))), []
    for token in reversed(range(100, 190)):  # each has been seen, with another token after it
        text.tokens.append(token)
        (draft,) = guesser.propose({text: [token]})
        lengths.append(len(draft))
        text.continued = True
        clock.now += 1 + row_seconds * (1 + len(draft))
    assert lengths[0] == 3
    assert set(lengths[-20:]) == expected


def test_a_text_in_prefill_gets_no_draft():
    reading, decoding = Text([1, 2, 3, 1]), Text([1, 2, 3, 1])
    assert guessers.LookupGuesser(2, adaptive=False).propose({reading: [], decoding: [1]}) == [[], [2, 3]]
