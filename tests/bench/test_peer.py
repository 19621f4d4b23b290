from contextlib import closing

import pytest
from serving import serving

from foredraft import LLM
from foredraft.bench.contender import Sampling
from foredraft.bench.peer import Peer
from foredraft.bench.settings import parse_peer
from foredraft.data.prompts import Prompt
from foredraft.errors import ForedraftError


def ask(address, *turns):
    with closing(Peer(parse_peer(f"mock={address}"))) as peer:
        sampling = Sampling(max_tokens=9, temperature=0.5, seed=3)
        return peer.attempt([Prompt(turns or ("a b",))], [0], sampling).replies[0]


def test_every_sampling_field_is_sent_and_only_later_turns_may_use_the_cache(serve):
    server = serve()
    ask(server.url, "a b", "c")
    first, second = server.bodies[-2:]
    neutral = {"top_p": 1, "top_k": -1, "min_p": 0, "repeat_penalty": 1, "repetition_penalty": 1, "presence_penalty": 0}
    assert first.items() >= {"model": "mock-model", "max_tokens": 9, "temperature": 0.5, "seed": 3, **neutral}.items()
    assert (first["cache_prompt"], second["cache_prompt"]) == (False, True)
    assert first["lookup_memory"] is second["lookup_memory"] is False
    assert [message["content"] for message in second["messages"]] == ["a b", "a b ", "c"]


def test_foredraft_reuses_a_conversations_own_turns_and_no_others(target):
    turns = "A question that is longer than a page of the cache", "And?"
    with serving(LLM(target, method="plain", threads=1)) as server:
        cached = [[reply.cached_tokens for reply in ask(f"{server.url}/v1", *turns)] for _ in range(2)]
    assert cached[0] == cached[1]
    assert cached[0][0] == 0 < cached[0][1]


def test_counts_come_from_the_server(serve):
    server = serve(cached_tokens=2, timings={"draft_n": 6, "draft_n_accepted": 2})
    [reply] = ask(server.url, "é b\u2028 c d e")
    assert reply.text == "é b\u2028 c d e "
    assert (len(reply.arrivals), reply.prompt_tokens, reply.cached_tokens) == (5, 5, 2)
    assert (reply.steps, reply.drafted, reply.accepted) == (2, 6, 2)
    assert [reply.sent, *reply.arrivals] == sorted([0, *reply.arrivals])
    assert ask(serve().url)[0].steps is None


def test_a_strict_server_gets_only_standard_fields(serve, caplog):
    assert ask(serve(strict=True).url)[0].text == "a b "
    assert "only OpenAI's own fields" in caplog.text


def test_one_of_several_models_can_be_named(serve):
    server = serve(models=("x", "y"))
    ask(f"{server.url},model=y")
    assert server.bodies[-1]["model"] == "y"


@pytest.mark.parametrize(
    ("settings", "suffix", "message"),
    [
        ({"models": ("x", "y")}, "", "choose one with ,model="),
        ({"key": "k"}, "", "401.*key_env"),
        ({}, ",key_env=FOREDRAFT_UNSET", "environment variable"),
        ({}, "/other", "404.*check URL"),
        ({"usage": False}, "", "include_usage"),
        ({"timings": "fast"}, "", "does not speak OpenAI's protocol"),
        ({"before_reply": lambda body: True}, "", "does not answer"),
        ({"most_words": 0}, "", "refuses the request: 1 tokens exceed the context"),
    ],
)
def test_a_bad_peer_is_one_line(serve, settings, suffix, message):
    with pytest.raises(ForedraftError, match=f"^mock.*{message}"):
        ask(serve(**settings).url + suffix)


def test_a_key_is_sent_but_never_shown_or_saved(serve, bench, monkeypatch):
    peer = f"{serve(key='sk-right').url},key_env=PEER_KEY"
    monkeypatch.setenv("PEER_KEY", "sk-wrong")
    assert "Incorrect API key: Bearer ***" in bench.error("--peer", peer)
    monkeypatch.setenv("PEER_KEY", "sk-right")
    bench("--peer", peer)
    assert "sk-right" not in bench.out + bench.err + "".join(path.read_text() for path in bench.folder.iterdir())
