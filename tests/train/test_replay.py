"""How many held-out replies a drafter is measured on."""

from pathlib import Path

import pytest

from foredraft.train.data.corpus import Entry, Shard
from foredraft.train.replay import affordable


@pytest.mark.parametrize(("parameters", "expected"), [(10**7, 96), (5 * 10**7, 20), (10**9, 8)])
def test_a_larger_drafter_is_measured_on_fewer_replies(parameters, expected):
    replies = [Entry(Shard(Path("shard"), has_states=False), number, 50, 200, 0, 0) for number in range(96)]
    assert affordable(replies, parameters) == replies[:expected]
