from types import SimpleNamespace

import pytest

from foredraft.vllm_plugin import proposer_core
from foredraft.vllm_plugin.request_tracker import TrackedRequest


@pytest.mark.parametrize(("row_seconds", "expected"), [(0.0, {3}), (100.0, {0})])
def test_wrong_lookups_go_on_only_while_rows_are_free(monkeypatch, row_seconds, expected):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(proposer_core, "time", clock)
    core = proposer_core.LookupCore(3, adaptive=True)
    text, lengths = TrackedRequest(list(range(200))), []
    for token in reversed(range(100, 190)):  # each has been seen, with another token after it
        text.tokens.append(token)
        (draft,) = core.propose({text: [token]})
        lengths.append(len(draft))
        text.continued = True
        clock.now += 1 + row_seconds * (1 + len(draft))
    assert lengths[0] == 3
    assert set(lengths[-20:]) == expected


def test_a_text_in_prefill_gets_no_draft():
    reading, decoding = TrackedRequest([1, 2, 3, 1]), TrackedRequest([1, 2, 3, 1])
    assert proposer_core.LookupCore(2, adaptive=False).propose({reading: [], decoding: [1]}) == [[], [2, 3]]
