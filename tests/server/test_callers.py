"""What the server keeps of a request serves only the same caller."""

import json
from itertools import count

import httpx
import pytest
from engines import engine_of
from serving import NO_CERTIFICATES, serving
from tiny import save_renumbered_model, save_tiny_model

from foredraft import LLM
from foredraft.sampling.structured.vetter import Vetter

NUMBERS = count()
DEVICE = "0123456789abcdef" * 4


def secret():
    return f"{next(NUMBERS):03} is my number, and nobody else may learn it. " * 2


def cached(server, text, protocol="chat/completions", headers=None, address="127.0.0.1", **fields):
    content = {"input": text} if protocol == "responses" else {"messages": [{"role": "user", "content": text}]}
    body = {"prompt": text} if protocol == "completions" else content
    transport = httpx.HTTPTransport(local_address=address, verify=NO_CERTIFICATES)
    with httpx.Client(transport=transport, trust_env=False) as client:
        reply = client.post(f"{server.url}/v1/{protocol}", json=body | {"max_tokens": 2} | fields, headers=headers)
    usage = reply.json()["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("protocol", ["completions", "chat/completions", "responses", "messages"])
@pytest.mark.parametrize(
    "caller",
    [
        lambda n: {"headers": {"Authorization": f"Bearer key{n}"}},
        lambda n: {"headers": {"X-Api-Key": f"key{n}"}},
        lambda n: {"headers": {"X-Forwarded-For": f"192.0.2.{n}"}},
        lambda n: {"user": f"u{n}"},
        lambda n: {"safety_identifier": f"u{n}"},
        lambda n: {"cache_salt": f"salt{n}"},
    ],
    ids=["bearer", "key", "proxied", "user", "identifier", "salt"],
)
def test_a_prefix_serves_only_its_own_caller(server, protocol, caller):
    text = secret()
    first, other, nobody, again = (
        cached(server, text, protocol, **who) for who in (caller(2), caller(3), {}, caller(2))
    )
    assert max(first, other) == 0
    assert nobody <= 16 < 80 <= again


def test_addresses_are_told_apart(server):
    text = secret()
    try:
        assert cached(server, text, address="127.0.0.2") == cached(server, text, address="127.0.0.3") == 0
    except httpx.ConnectError:
        pytest.skip("This system has only one loopback address.")
    assert cached(server, text, address="127.0.0.2") >= 80


@pytest.mark.parametrize(
    ("first", "second", "shares"),
    [
        ("ann", "bob", False),
        ("app_session_1", "app_session_2", False),
        (*(f"user_{DEVICE}_account__session_{n}" for n in (1, 2)), True),
        (*(json.dumps({"device_id": DEVICE, "session_id": n}) for n in "12"), True),
        (*(json.dumps({"device_id": n, "session_id": "1"}) for n in "12"), False),
    ],
)
def test_anthropics_user_is_a_caller_across_its_sessions(server, first, second, shares):
    text = secret()
    cached(server, text, "messages", metadata={"user_id": first})
    assert (cached(server, text, "messages", metadata={"user_id": second}) >= 80) == shares


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_request_that_opts_out_leaves_nothing_behind(tmp_path, family):
    with serving(LLM(save_tiny_model(tmp_path, family), method="plain")) as server:
        text, pool = secret(), engine_of(server.llm).scheduler.pool
        assert cached(server, text, cache_prompt=False) == 0
        assert not pool._page_of
        assert not (pool.transient and pool.transient._checkpoints)
        assert cached(server, text) == cached(server, text, user="other") == 0
        assert cached(server, text) >= 80


def test_a_request_does_not_wait_for_another_callers_pages(target):
    with LLM(target, method="plain") as llm:
        make, engine = llm._runtime.make_requests, engine_of(llm)
        requests = [make([97] * 100, None, continues=True, scope=scope)[0] for scope in (b"a", b"b", None, None, b"a")]
        engine.scheduler.pacer.most_rows = 1024
        engine.scheduler.waiting.extend(requests)
        engine.step()
        assert engine.scheduler.running == requests[:4]


def test_a_drafter_with_a_cache_of_its_own_keeps_callers_apart(target, stranger, tmp_path):
    draft = save_renumbered_model(tmp_path / "model", stranger)
    with serving(LLM(target, method="chain", draft=draft, draft_tokens=2)) as server:
        text, pool, known = secret(), engine_of(server.llm).speculation.drafter.runner.pool, []
        for who in ({"cache_prompt": False}, {"user": "a"}, {"user": "a"}, {"user": "b"}):
            cached(server, text, "completions", max_tokens=4, temperature=0, **who)
            known.append(len(pool._page_of))
    assert known == [0, known[1], known[1], 2 * known[1]] != [0] * 4


def test_remembered_text_serves_only_its_own_caller(target):
    with serving(LLM(target, method="lookup", draft_tokens=4, lookup_memory=True)) as server:

        def steps(user):
            reply = server.complete(max_tokens=41, temperature=1, seed=3, user=user, extra={"ignore_eos": True})
            return 40 / reply.choices[0].speculation["tokens_per_step"]

        assert steps("a") == steps("b") > steps("a") == 8


def test_a_compiled_grammar_serves_only_its_own_caller(server, monkeypatch):
    vet, trials, counts = Vetter.vet, [], []
    monkeypatch.setattr(Vetter, "vet", lambda self, trial: trials.append(trial) or vet(self, trial))
    for who in ({"user": "a", "cache_prompt": False}, {"user": "a"}, {"user": "a"}, {"user": "b"}):
        server.complete(extra={"guided_choice": ["private"], **who})
        counts.append(len(trials))
    assert counts == [1, 2, 2, 3]
