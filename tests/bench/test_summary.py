"""The statistics, against values worked by hand."""

from dataclasses import astuple, replace

import pytest

from foredraft.bench.contender import Attempt, Memory, Reply
from foredraft.bench.store import Case, Run
from foredraft.bench.summary import summarise

RUN = Run(
    format=1,
    machine={},
    settings={"prompts": [{"turns": ["a"], "category": "code"}, {"turns": ["b"], "category": "chat"}], "rate": None},
    contenders={"slow": {}, "fast": {}},
    skipped=[None, None],
)


def reply(*arrivals, sent=0, text="same", prompt_tokens=10, **counts):
    return Reply(sent=sent, arrivals=list(arrivals), text=text, prompt_tokens=prompt_tokens, **counts)


def case(prompt, slow, fast, memory=None):
    attempts = {"fast": Attempt([[fast]], memory), "slow": Attempt([[slow]])}
    return Case(concurrency=1, repeat=0, prompts=[prompt], attempts=attempts)


def summary_of(*conversations, run=RUN):
    attempt = Attempt(list(conversations))
    size = len(conversations)
    only = Case(concurrency=size, repeat=0, prompts=[0] * size, attempts={"slow": attempt, "fast": attempt})
    return summarise(run, [only], "slow")


def row_of(*conversations):
    return summary_of(*conversations).rows[0]


@pytest.fixture
def summary():
    first = {"steps": 1, "drafted": 2, "accepted": 1, "drafted_by_position": [1, 1], "accepted_by_position": [1, 0]}
    second = {"steps": 3, "drafted": 3, "accepted": 1, "drafted_by_position": [3], "accepted_by_position": [1]}
    cases = [
        # Decode: 2 tokens in 2 s, against 2 in 0.5 s. Prompt: 10 tokens in 1 s, against 10 in 2 s.
        case(0, reply(1, 2, 3), reply(2, 2.5, 2.5, **first), Memory(peak=9, weights=5, cache=2)),
        # Decode: 4 tokens in 2 s, against 4 in 1 s. Prompt: 10 tokens in 1 s, against 4 uncached in 1 s.
        case(
            1,
            reply(1, 1.5, 2, 2.5, 3),
            reply(1, 1.2, 1.2, 1.6, 2, text="other", cached_tokens=6, **second),
            Memory(peak=7, weights=5, cache=1),
        ),
    ]
    return summarise(RUN, cases, "slow")


def test_speeds_are_pooled_and_ratios_are_paired(summary):
    slow, fast = summary.rows
    assert astuple(slow.decode.tokens_per_second) == pytest.approx((6 / 4, 0.5**0.5))  # cases at 1 and 2
    assert astuple(fast.decode.tokens_per_second) == pytest.approx((6 / 1.5, 0))
    assert astuple(fast.decode.ratio) == pytest.approx((4 / 1.5, 2**0.5))  # cases at 4x and 2x
    assert astuple(slow.decode.ratio) == (1, 0)
    assert astuple(fast.prompt.tokens_per_second) == pytest.approx((14 / 3, 0.5**0.5))  # cases at 5 and 4
    assert fast.throughput.tokens_per_second.value == pytest.approx(8 / 4.5)


def test_draft_figures_texts_and_memory(summary):
    slow, fast = summary.rows
    assert (fast.tokens_per_step, fast.acceptance, fast.acceptance_by_position) == (6 / 4, 2 / 5, [2 / 4, 0])
    assert (slow.tokens_per_step, slow.acceptance, slow.memory) == (None, None, None)
    assert (fast.same_text, fast.replies, fast.tokens) == (1, 2, 8)
    assert fast.memory == Memory(peak=9, weights=5, cache=2)


def test_categories(summary):
    ratios = {row.category: astuple(row.decode.ratio) for row in summary.categories if row.contender == "fast"}
    assert ratios == {"chat": (2, None), "code": (4, None)}


def test_a_later_turns_prompt_is_not_decode_time():
    row = row_of([reply(1, 2, 3), reply(7, 7.5, 8, sent=3, prompt_tokens=30, cached_tokens=13)])
    assert row.decode.tokens_per_second.value == pytest.approx(4 / 3)
    assert row.prompt.tokens_per_second.value == pytest.approx(27 / 5)


def test_under_concurrency_decode_leaves_out_the_time_spent_on_others_prompts():
    # The second prompt holds everything up until 10 s. After that each request makes 2 tokens a second.
    row = row_of([reply(1, 10, 10.5, 11)], [reply(10, 10.5, 11)])
    assert row.decode.tokens_per_second.value == pytest.approx(4)
    assert row.prompt.tokens_per_second.value == pytest.approx(20 / 10)
    assert row.throughput.tokens_per_second.value == pytest.approx(7 / 11)


def test_a_step_across_the_edge_is_shared():
    # Of the 4 tokens made between 1 s and 5 s, one falls after the other request's first token.
    assert row_of([reply(1, 5, 5, 5, 5)], [reply(4)]).decode.tokens_per_second.value == pytest.approx(1)


def test_a_server_that_queues_gains_nothing():
    assert row_of([reply(1, 2, 3)], [reply(4, 5, 6)]).decode.tokens_per_second.value == pytest.approx(1)


def test_latencies_count_from_each_requests_own_start():
    row = row_of([reply(1, 2, 3)], [reply(4, 4, 4, 13, sent=2)], [reply(9, sent=4)])
    assert astuple(row.first_token) == pytest.approx((2, 2 + 0.98 * 3, 3))  # of 1, 2 and 5
    assert astuple(row.per_token) == pytest.approx((2, 1 + 0.99 * 2, 2))  # of 1 and 3
    assert astuple(row.end_to_end) == pytest.approx((5, 5 + 0.98 * 6, 3))  # of 3, 11 and 5


def test_idle_time_counts_only_against_throughput():
    row = row_of([reply(1, 2, 3)], [reply(18, 19, 20, sent=17)])
    speeds = [speed.tokens_per_second.value for speed in (row.decode, row.prompt, row.throughput)]
    assert speeds == pytest.approx([4 / 4, 20 / 2, 6 / 20])


def test_a_backlog_hides_decode_and_prompt_speeds():
    run = replace(RUN, contenders={"slow": {"max_batch": 1}, "fast": {"max_batch": 2}})
    summary = summary_of([reply(1, 2, 3)], [reply(4, 5, 6)], run=run)
    slow, fast = summary.rows
    assert (slow.backlog, slow.decode, slow.prompt, slow.throughput.tokens_per_second.value) == (True, None, None, 1)
    assert (fast.backlog, fast.decode.ratio, fast.throughput.ratio.value) == (False, None, 1)
    assert "queued" in summary.notes[-1]
    assert not summary_of([reply(1, 2, 3)], [reply(4, 5, 6, sent=3)], run=run).rows[0].backlog


def test_a_reply_of_one_token_has_no_decode_speed():
    row = row_of([reply(1, steps=0)])
    assert (row.decode, row.per_token) == (None, None)
    cases = [case(0, reply(1), reply(1, 1.1)), case(1, reply(1, 2), reply(1, 1.5))]
    assert astuple(summarise(RUN, cases, "slow").rows[1].decode.ratio) == (2, None)
