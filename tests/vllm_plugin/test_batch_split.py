from hypothesis import given
from hypothesis import strategies as st

from foredraft.vllm_plugin.batch_split import split

# For each step: how many requests arrive, and which leave.
EVENTS = st.lists(st.tuples(st.integers(0, 4), st.sets(st.integers(0, 30))), max_size=12)


@given(EVENTS)
def test_nobody_rests_twice_and_the_halves_even_out(events):
    decoding, resting, arrived = [], [], 0
    for arriving, leaving in [*events, (0, set()), (0, set())]:
        decoding = [request for request in decoding if request not in leaving] + [*range(arrived, arrived + arriving)]
        arrived += arriving
        rested = set(resting)
        verified, resting = split(decoding, rested)
        assert sorted(verified + resting) == decoding
        assert not rested & set(resting)
        assert verified or len(decoding) < 2
    assert abs(len(verified) - len(resting)) <= 1


def test_even_halves_only_swap():
    assert split("abcde", set("ad")) == (list("ad"), list("bce"))
    assert split("abcde", set("bce")) == (list("bce"), list("ad"))


def test_a_lone_half_is_split_again():
    assert split("abcd", set()) == (list("cd"), list("ab"))
