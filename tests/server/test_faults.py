"""Limits, and clients and engines that misbehave."""

import json
import re
import signal
import socket
import threading

import httpx
import openai
import pytest
from engines import assert_idle, engine_of
from hostile import CHAINED_REFERENCES, CHAINED_RULES, OPTIONAL_LETTERS
from hypothesis import given
from hypothesis import strategies as st
from serving import ENDLESS, HELLO, PATIENCE, command, serving, wait_for

from foredraft import LLM
from foredraft.cli import run
from foredraft.engine import pacing
from foredraft.server import settings
from foredraft.server.json_body import measure


@pytest.fixture
def small(long_model):
    llm = LLM(long_model, method="lookup", max_batch=2, threads=1, cache_tokens=1 << 18)
    with serving(llm, max_queue=1, max_body_bytes=1 << 20) as served:
        yield served


def depth(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth, children), default=0)


AWKWARD = st.text('[]{}"\\é')


@given(st.recursive(AWKWARD, lambda inner: st.lists(inner) | st.dictionaries(AWKWARD, inner)))
def test_nesting_is_counted_outside_strings(value):
    assert measure(json.dumps(value, ensure_ascii=False).encode()).nesting == depth(value)


@pytest.mark.parametrize(
    ("content", "status", "said"),
    [
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "nested more than 64"),
        (b"[" * 500_000, 400, "nested more than 64"),
        (iter([b" " * 600_000] * 2), 413, "--max-body-bytes"),
        (b'{"prompt": "' + b"a" * 900_000 + b'"}', 400, "maximum context length is 131072 tokens"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b"", 400, "The body"),
        (b'{"prompt": "\xff"}', 400, "in UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16"), 400, "UTF-8"),
        (b'{"prompt": "\\ud800"}', 400, "nicode"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "finite"),
        (b'{"prompt": []}', 400, "empty"),
    ],
    ids=range(11),
)
def test_a_bad_body_is_refused(small, content, status, said):
    response = small.http.post("/v1/completions", content=content)
    assert response.status_code == status
    assert said in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"guided_json": CHAINED_REFERENCES}, "nested too deeply"),
        ({"guided_grammar": CHAINED_RULES}, "cannot be followed"),
        ({"guided_regex": OPTIONAL_LETTERS}, "cannot be followed"),
        ({"guided_choice": list(map(str, range(100_000)))}, "guided_choice may have 8192 items"),
        ({"stop": [1] * 100_000}, "stop may have 64 items"),
        ({"messages": [1] * 100_000}, "messages may have 8192 items"),
        ({"messages": [1] * 8000}, "messages.0: Input should be"),
        ({"messages": HELLO * 33_000}, "32768 may be objects or lists"),
        ({"stop_token_ids": [1] * 600_000}, "may have 524288 values"),
        (dict.fromkeys(map(str, range(300)), 1), "more than 256 fields"),
        ({"messages": [{"role": "user", "content": "a" * 400}], "prompt_logprobs": 20, "n": 32}, "prompt log-prob"),
    ],
    ids=range(11),
)
def test_a_request_that_would_harm_the_server_is_refused(server, fields, said):
    response = server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)
    assert (response.status_code, said in response.json()["error"]["message"]) == (400, True), response.text
    assert server.chat(extra={"guided_regex": "yes"}).choices[0].message.content == "yes"


@pytest.mark.parametrize("value", ["NaN", "1e999", '"\\ud800"'])
def test_a_tool_that_json_cannot_hold_is_refused(server, value):
    function = {"name": "f", "parameters": {"properties": {"x": {"const": "VALUE"}}}}
    bodies = {
        "/v1/chat/completions": {"messages": HELLO, "tools": [{"type": "function", "function": function}]},
        "/v1/responses": {"input": "a", "tools": [{"type": "function", "name": "f", "other": "VALUE"}]},
    }
    for path, body in bodies.items():
        content = json.dumps(body).replace('"VALUE"', value)
        assert "not valid" in server.http.post(path, content=content).json()["error"]["message"]


def test_large_bodies_share_a_limit_that_spares_small_ones(small, monkeypatch):
    monkeypatch.setattr("foredraft.server.middleware.MAX_OPEN_BODIES", 1)
    padded = {"prompt": "a", "max_tokens": 1, "padding": "x" * 600_000}
    with small.send(padded | ENDLESS):
        wait_for(lambda: small.metric("samples_running"))
        assert small.http.post("/v1/completions", json=padded).status_code == 429
        assert small.complete(max_tokens=1).choices
    small.wait_until_idle()
    assert small.http.post("/v1/completions", json=padded).status_code == 200


def test_a_request_with_many_endless_samples_leaves_room_for_another(small):
    with small.complete(stream=True, n=2, extra=ENDLESS) as stream:
        next(stream)
        wait_for(lambda: small.metric("samples_running") == 2)
        assert small.complete(max_tokens=1).choices


@pytest.mark.parametrize(
    ("headers", "options", "status"),
    [
        ({"Host": "evil.test:8000", "Origin": "http://evil.test:8000"}, {}, 403),
        ({"Host": "evil.test", "User-Agent": "Mozilla/5.0"}, {}, 403),
        ({"Host": "127.0.0.1.evil.test", "Origin": "null"}, {}, 403),
        ({"Host": "proxy.test"}, {}, 200),
        ({"Host": "localhost:8000", "Origin": "http://localhost:8000"}, {}, 200),
        ({"Host": "[::1]:8000", "User-Agent": "Mozilla/5.0"}, {}, 200),
        ({"Host": "proxy.test", "User-Agent": "Mozilla/5.0"}, {"allowed_origins": ["https://proxy.test"]}, 200),
        ({"Host": "evil.test", "Origin": "http://evil.test", "X-Api-Key": "k"}, {"api_key": "k"}, 200),
    ],
)
def test_without_a_key_a_browser_must_name_this_machine(target, headers, options, status):
    with serving(LLM(target, method="plain"), **options) as served:
        response = served.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}, headers=headers)
    assert (response.status_code, "--allow-origin" in response.text) == (status, status == 403)


def test_a_body_that_is_declared_too_large_or_never_comes(small, monkeypatch):
    monkeypatch.setattr(settings, "STALL_SECONDS", 0.2)
    with small.send({}, length=10**12) as large, small.send({}, length=100) as slow:
        assert (large.recv(12), slow.recv(12)) == (b"HTTP/1.1 413", b"HTTP/1.1 408")


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_refuses_and_clients_that_leave_free_everything(small, stream):
    connections = [small.send(ENDLESS | {"stream": stream}) for _ in range(3)]
    wait_for(lambda: (small.metric("samples_running"), small.metric("samples_waiting")) == (2, 1))
    with pytest.raises(openai.RateLimitError, match="queue is full") as raised:
        small.complete()
    assert raised.value.response.headers["retry-after"] == "1"
    for connection in connections:
        connection.close()
    small.wait_until_idle()
    assert small.metric("requests_total", outcome="dropped") == 3
    assert_idle(small.llm)
    assert len(small.complete(n=3).choices) == 3


@pytest.mark.slow
def test_a_client_that_does_not_read_holds_up_no_one_and_is_dropped(small, monkeypatch):
    monkeypatch.setattr(settings, "STALL_SECONDS", 1.0)
    with small.send(ENDLESS | {"stream": True, "logprobs": 20, "n": 1}):
        wait_for(lambda: small.metric("samples_running"))
        while not small.metric("requests_total", outcome="dropped"):
            assert small.complete(max_tokens=40, extra={"ignore_eos": True}).usage.completion_tokens == 40
        small.wait_until_idle()
        assert small.metric("requests_total", outcome="completed") > 0


def test_a_stream_goes_on_while_a_long_prompt_is_read(small, monkeypatch):
    monkeypatch.setattr(pacing, "STEP_SECONDS", 0)  # As on a machine that has no time to spare.
    with small.complete(stream=True, extra=ENDLESS | {"speculate": False}) as stream:
        next(stream)
        spans = small.llm._runtime.start_timeline()
        small.complete("ab" * 1600, max_tokens=1)
    reading = [span for span in spans if span.lane == "target" and span.name == "prompt"]
    assert len(reading) >= 3200 / 64
    assert all(len(span.requests) == 2 for span in reading)


def test_when_the_engine_dies_requests_fail_and_health_says_so(small, monkeypatch):
    with small.complete(stream=True, extra=ENDLESS) as stream, small.send(ENDLESS) as whole:
        wait_for(lambda: small.metric("samples_running") == 2)
        monkeypatch.setattr(engine_of(small.llm), "step", lambda: 1 / 0)
        with pytest.raises(openai.APIError, match="engine has died"):
            list(stream)
        assert whole.recv(12) == b"HTTP/1.1 503"
    with pytest.raises(openai.InternalServerError, match="engine has died"):
        small.complete()
    assert (small.http.get("/health").status_code, small.metric("engine_up")) == (503, 0)


@pytest.mark.parametrize("hangs", [True, False], ids=["hangs", "spins"])
def test_a_stuck_engine_fails_health_until_it_moves_again(small, monkeypatch, hangs):
    monkeypatch.setattr(settings, "STUCK_SECONDS", 0.2)
    engine, released = engine_of(small.llm), threading.Event()
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda: released.wait(None if hangs else 0.01) and step())
    with small.send({"prompt": "a", "max_tokens": 1}) as waiting:
        wait_for(lambda: "no progress" in small.http.get("/health").text)
        assert (small.http.get("/health").status_code, small.metric("engine_up")) == (503, 0)
        released.set()
        assert waiting.recv(12) == b"HTTP/1.1 200"
    wait_for(lambda: small.http.get("/health").is_success)


@pytest.mark.slow
def test_sigterm_ends_a_server_whose_engine_is_stuck(target, tmp_path):
    (drafter := tmp_path / "stuck.py").write_text(
        "import time\nfrom foredraft.drafters.base import Drafter\nfrom foredraft.engine import driver\n"
        "driver.PATIENCE_SECONDS = 0.1\n"
        "class Stuck(Drafter):\n    def propose(self, drafts, budget):\n        time.sleep(999)\n"
    )
    with command(target, "--method", f"{drafter}:Stuck", "--draft-tokens", 2, "--drain-seconds", 0) as served:
        with served.complete(stream=True, extra=ENDLESS) as stream:
            next(stream)
            served.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert_clean_exit(served.process)


def test_a_request_that_fails_in_mid_reply_fails_alone(small):
    with small.complete(stream=True, extra=ENDLESS) as broken, small.complete(stream=True, extra=ENDLESS) as other:
        next(other)
        engine_of(small.llm).scheduler.running[0].sampler._gumbel_top_k = lambda *_: ([], [])
        with pytest.raises(openai.APIError, match="No token can come next"):
            list(broken)
        assert small.complete().choices
        assert small.metric("samples_running") == 1


def test_the_key_and_cross_origin_calls(target, server):
    preflight = {"Origin": "http://app.test", "Access-Control-Request-Method": "POST"}
    assert "access-control-allow-origin" not in server.http.options("/v1/completions", headers=preflight).headers
    as_form = server.http.post("/v1/completions", content='{"prompt": "a"}', headers={"Origin": "http://app.test"})
    assert as_form.status_code == 415
    with serving(LLM(target, method="plain"), api_key="secret", allowed_origins=["http://app.test"]) as served:
        with pytest.raises(openai.AuthenticationError):
            served.complete()
        assert served.client.with_options(api_key="secret").models.list().data
        statuses = [served.http.get(path).status_code for path in ("/health", "/", "/metrics", "/v1/models")]
        assert statuses == [200, 200, 401, 401]
        assert served.http.get("/v1/models", headers={b"Authorization": b"Bearer \xe9"}).status_code == 401
        allowed = served.http.options("/v1/completions", headers=preflight)
        assert allowed.headers["access-control-allow-origin"] == "http://app.test"
        assert served.http.options("/v1/completions", headers=preflight | {"Origin": "http://x.test"}).is_client_error


def refuses_connections(url):
    try:
        socket.create_connection((httpx.URL(url).host, httpx.URL(url).port)).close()
    except ConnectionError:
        return True


def assert_clean_exit(process):
    """After its address, the server has printed only its settings and the lines of its requests."""
    assert process.wait(PATIENCE) == 0
    assert re.fullmatch(r"\[temperature .*\]\n([-\d :]+ POST /v1/.*\n)+", process.stderr.read())


@pytest.mark.slow
def test_sigterm_lets_open_requests_finish(long_model):
    with command(long_model, "--method", "plain", "--threads", 1) as served:
        assert httpx.URL(served.url).host == "127.0.0.1"
        with served.complete(stream=True, extra=ENDLESS | {"max_tokens": 3000}) as stream:
            first = next(stream)
            served.process.send_signal(signal.SIGTERM)
            wait_for(lambda: refuses_connections(served.url))
            assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == "z" * 3000
        assert_clean_exit(served.process)


@pytest.mark.slow
def test_a_request_that_outlasts_the_drain_is_told(long_model):
    with command(long_model, "--method", "plain", "--threads", 1, "--drain-seconds", 1) as served:
        with served.complete(stream=True, extra=ENDLESS) as stream:
            served.process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert_clean_exit(served.process)


def test_bad_options_are_refused_before_the_model_loads(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, said in [
            (["--port", str(taken.getsockname()[1])], "change --host or --port"),
            (["--api-key", ""], "--api-key must be"),
            (
                ["--tool-format", "xml"],
                "one of harmony, muse-glimmer, gemma4, qwen-xml, lfm, mistral, mistral-json, granite, llama3, hermes",
            ),
            (["--replicas", "0"], "--replicas must be"),
        ]:
            assert run(["serve", "-m", "no/such-model", *options]) == 1
            assert said in capsys.readouterr().err
