import numpy as np
import pytest

from foredraft.bench.contender import RefusedError, Reply, Sampling, arrival_delays, clock, play
from foredraft.data.prompts import Prompt

PROMPTS = [Prompt(("a",)), Prompt(("b",))]
SAMPLING = Sampling(max_tokens=1, temperature=0, seed=0)


def test_arrivals_are_a_seeded_poisson_process():
    delays = arrival_delays(20_000, 4, seed=1)
    gaps = np.diff(delays)
    assert (delays[0], len(delays)) == (0, 20_000)
    assert (gaps.mean(), gaps.std(), np.median(gaps)) == pytest.approx((1 / 4, 1 / 4, np.log(2) / 4), rel=0.04)
    assert delays[:5] == arrival_delays(5, 4, seed=1) != arrival_delays(5, 4, seed=2)
    assert arrival_delays(3, None, seed=1) == [0, 0, 0]


def test_a_conversation_is_not_sent_before_its_time():
    sent = {}

    def ask(messages, sampling, continues):
        sent[messages[0]["content"]] = now = clock()
        return Reply(sent=now, arrivals=[now], text="", prompt_tokens=1)

    start = clock()
    play(ask, PROMPTS, [0, 0.05], SAMPLING)
    assert sent["b"] - start >= 0.05


def test_a_failure_calls_off_those_yet_to_arrive():
    asked = []

    def refuse(messages, sampling, continues):
        asked.append(messages[0]["content"])
        raise RefusedError("too long")

    with pytest.raises(RefusedError):
        play(refuse, PROMPTS, [0, 30], SAMPLING)
    assert asked == ["a"]
