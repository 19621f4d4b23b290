"""What clients are told when a conversation outgrows the context, and what `truncation` drops."""

import itertools
import json
import re

import pytest
from scripts import Script
from serving import HELLO

CONTEXT = 512


@pytest.fixture
def script(server, monkeypatch):
    return Script(monkeypatch, server.llm)


def body_of(path, text):
    key = {"/v1/completions": "prompt", "/v1/responses": "input"}.get(path)
    return {key: text} if key else {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize("length", [CONTEXT, 100_000])
def test_a_prompt_that_is_too_long_gets_the_words_that_agents_look_for(server, path, length):
    response = server.http.post(path, json=body_of(path, "a" * length))
    error = response.json()["error"]
    tokens, most = map(int, re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", error["message"]).groups())
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert most == CONTEXT - 1 < tokens < length + 30
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]


def test_a_streamed_response_reports_it_where_codex_looks(server):
    lines = server.http.post("/v1/responses", json={"input": "a" * CONTEXT, "stream": True}).text.splitlines()
    *_, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


def test_a_message_says_whether_the_context_or_its_own_limit_ended_it(server, script):
    script.say("b" * 99)
    body = body_of("/v1/messages", "a" * (CONTEXT - 30))
    reasons = [server.http.post("/v1/messages", json=body | {"max_tokens": n}).json()["stop_reason"] for n in (5, 99)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


def respond(server, items):
    return server.http.post("/v1/responses", json={"instructions": "RULES", "input": items, "truncation": "auto"})


def test_truncation_drops_whole_turns_from_the_start_and_seldom_moves_its_cut(server, script):
    history, firsts = [], []
    for turn in range(24):
        history.append({"role": "user", "content": f"Q{turn}"})
        assert respond(server, history).json()["usage"]["input_tokens"] <= CONTEXT * 3 // 4
        kept = re.findall(r"RULES|[QA]\d+", script.prompts[-1])
        assert kept == ["RULES", *(item["content"] for item in history[2 * int(kept[1][1:]) :])]
        firsts.append(kept[1])
        history.append({"role": "assistant", "content": f"A{turn}"})
    assert firsts[:10] == ["Q0"] * 10
    assert 1 < sum(first != second for first, second in itertools.pairwise(firsts)) < 6


def test_truncation_keeps_the_task_of_a_long_turn_and_each_call_with_its_result(server, script):
    history = [{"role": "user", "content": "TASK"}]
    for step in range(12):
        history.append({"type": "function_call", "call_id": f"c{step}", "name": f"C{step}", "arguments": "{}"})
        history.append({"type": "function_call_output", "call_id": f"c{step}", "output": f"R{step}"})
    respond(server, history)
    kept = re.findall(r"RULES|TASK|[CR]\d+", script.prompts[0])
    first = int(kept[2][1:])
    assert kept == ["RULES", "TASK", *(f"{kind}{step}" for step in range(first, 12) for kind in "CR")]
    assert first > 0


def test_truncation_never_cuts_into_the_last_message(server, script):
    earlier = [*HELLO, {"role": "assistant", "content": "Hi"}]
    statuses = [respond(server, [*earlier, {"role": "user", "content": "a" * n}]).status_code for n in (460, CONTEXT)]
    assert statuses == [200, 400]
    assert ("a" * 460 in script.prompts[0], "Hello" in script.prompts[0]) == (True, False)
