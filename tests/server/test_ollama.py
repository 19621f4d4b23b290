"""Ollama's protocol, through its own client, against a scripted model."""

import json

import ollama
import pytest
import templates
from scripts import Script, save_model_with_markers
from serving import HELLO, NAME, serving

from foredraft import LLM, SamplingParams
from foredraft.server.settings import parse_keep_alive


def weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: Where.
    """
    return "Rain"


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_model_with_markers(tmp_path_factory.mktemp("markers"), templates.QWEN3)
    with serving(LLM(model, method="lookup", threads=1, max_context=2048)) as server:
        yield server


@pytest.fixture
def script(served, monkeypatch):
    return Script(monkeypatch, served.llm)


@pytest.fixture(scope="module")
def client(served):
    with ollama.Client(served.url, trust_env=False) as client:
        yield client


def gathered(parts):
    messages = [part.message for part in parts]
    texts = {name: "".join(each[name] or "" for each in messages if name in each) for name in ("content", "thinking")}
    return ollama.Message(role="assistant", tool_calls=[c for m in messages for c in m.tool_calls or ()], **texts)


@pytest.mark.parametrize("stream", [False, True])
def test_a_task_with_thinking_and_two_calls(client, script, stream):
    def ask(messages):
        reply = client.chat(NAME, messages, tools=[weather], think=True, stream=stream)
        parts = list(reply) if stream else [reply]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert parts[-1].done_reason == "stop"
        return gathered(parts)

    script.say(f"<think>\nHm.\n</think>\n\nLet me see.\n{call('Oslo')}\n{call('Rome')}", "Rain, then sun.")
    first = ask(HELLO)
    assert (first.thinking, first.content) == ("Hm.", "Let me see.")
    assert [each.function.arguments for each in first.tool_calls] == [{"city": "Oslo"}, {"city": "Rome"}]
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("Rain", "Sun")]
    assert ask([*HELLO, first, *results]).content == "Rain, then sun."
    in_order = ["Tell the weather.", "Hm.", "Oslo", "Rome", "Rain", "Sun"]
    assert sorted(in_order, key=script.prompts[1].index) == in_order


def test_a_call_that_was_cut_off_is_left_out(client, script):
    script.say(call("Oslo"))
    reply = client.chat(NAME, HELLO, tools=[weather], options={"num_predict": 44})
    assert (reply.done_reason, reply.message.tool_calls) == ("length", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("raw", [False, True])
def test_options_give_the_text_of_the_library(served, client, raw, stream):
    shared = {"seed": 3, "temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.5}
    shared |= {"logit_bias": dict.fromkeys(b"abcdefg", 20)}
    params = SamplingParams(max_tokens=24, repetition_penalty=1.3, **shared)
    [expected] = served.llm.generate("Hello", params) if raw else served.llm.chat(HELLO, params)
    options = shared | {"num_predict": 24, "repeat_penalty": 1.3, "num_ctx": 2048, "num_gpu": 0, "mirostat": 0}
    reply = client.generate(f"{NAME}:latest", "Hello", raw=raw, options=options, stream=stream)
    parts = list(reply) if stream else [reply]
    last = parts[-1]
    assert "".join(part.response for part in parts) == expected.text
    assert (last.eval_count, last.prompt_eval_count, last.done_reason) == (24, expected.stats.prompt_tokens, "length")
    assert last.total_duration > last.eval_duration + last.prompt_eval_duration > 0


def test_generate_takes_a_system_message_and_separates_thinking(client, script):
    script.say("<think>\nHm.\n</think>\n\nYes.")
    reply = client.generate(NAME, "Well?", system="Be brief.", think=True)
    assert (reply.thinking, reply.response) == ("Hm.", "Yes.")
    assert script.prompts[0].startswith("<|im_start|>system\nBe brief.")
    client.generate(NAME, "Well?", think=False)
    assert "</think>" in script.prompts[1]


def test_a_format_is_enforced(client, script):
    script.say('{"city": 7}')
    assert json.loads(client.chat(NAME, HELLO, format="json", think=False).message.content) == {"city": 7}
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    assert json.loads(client.generate(NAME, "Hi", format=schema, think=False).response) == {"city": "Oslo"}


def test_a_stream_is_the_default(served, script):
    script.say("Hi")
    response = served.http.post("/api/chat", json={"model": NAME, "messages": HELLO})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert "".join(json.loads(line)["message"]["content"] for line in response.iter_lines()) == "Hi"


def test_the_oldest_turns_make_way(client, script):
    turns = [{"role": role, "content": f"{n} " + "x" * 300} for n in range(9) for role in ("assistant", "user")]
    assert client.chat(NAME, turns).done
    assert "\n8 x" in script.prompts[0]
    assert "\n0 x" not in script.prompts[0]


def test_the_model_is_listed_and_shown(served, client):
    [listed], [running], shown = client.list().models, client.ps().models, client.show(NAME)
    assert (listed.model, listed.details.family, running.context_length) == (NAME, "llama", 2048)
    assert (shown.capabilities, shown.template) == (["completion", "tools", "thinking"], templates.QWEN3)
    assert shown.modelinfo["llama.context_length"] == 2048
    assert client.chat(NAME).done_reason == client.generate(NAME).done_reason == "load"
    assert served.http.head("/").status_code == served.http.get("/api/version").status_code == 200


@pytest.mark.parametrize(
    ("ask", "status", "words"),
    [
        (lambda c: c.chat("other", HELLO), 404, "There is no model 'other'"),
        (lambda c: c.show("other"), 404, "There is no model"),
        (lambda c: list(c.chat(NAME, HELLO, stream=True, options={"top_p": 7})), 400, "top_p"),
        (lambda c: c.chat(NAME, HELLO, options={"mirostat": 2}), 400, "mirostat would change the output"),
        (lambda c: c.chat(NAME, HELLO, keep_alive="soon"), 400, "keep_alive is no duration"),
        (lambda c: c.generate(NAME, "What is this?", images=[b"PNG"]), 400, "'image'"),
        (lambda c: c.generate(NAME, "Go on", context=[1, 2]), 400, "send the whole conversation to /api/chat"),
        (lambda c: c.embed(NAME, "a"), 501, "Embeddings are not served"),
        (lambda c: c.pull("other"), 501, "foredraft pull"),
    ],
    ids=range(9),
)
def test_a_refusal_is_one_string(client, ask, status, words):
    with pytest.raises(ollama.ResponseError) as caught:
        ask(client)
    assert caught.value.status_code == status
    assert words in caught.value.error
    assert isinstance(caught.value.error, str)


def test_durations():
    given = [None, 0, "0", 1.5, "90s", "1h30m", "250ms", -1, "-1m"]
    assert list(map(parse_keep_alive, given)) == [None, 0, 0, 1.5, 90, 5400, 0.25, float("inf"), float("inf")]
