"""The Responses and Messages APIs, through OpenAI's and Anthropic's own clients, against a scripted model."""

import itertools
import json
from types import SimpleNamespace

import anthropic
import openai
import pydantic
import pytest
import templates
from scripts import Script, save_model_with_markers
from serving import ENDLESS, HELLO, NAME, serving

from foredraft import LLM
from foredraft.params import EFFORT_BUDGETS
from foredraft.server import settings

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OPENAI_TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("weather", "time")]
ANTHROPIC_TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ("weather", "time")]
THINKING = {"type": "enabled", "budget_tokens": 1024}


def call(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'


TURNS = [f"<think>\nFirst.\n</think>\n\nLet me see.\n{call('weather')}", call("time"), "Rain at noon."]


class City(pydantic.BaseModel):
    city: str


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_model_with_markers(tmp_path_factory.mktemp("markers"), templates.QWEN3)
    with serving(LLM(model, method="lookup", threads=1), api_key="secret") as server:
        yield server


@pytest.fixture
def script(served, monkeypatch):
    served.llm.reset_prefix_cache()
    return Script(monkeypatch, served.llm)


@pytest.fixture(scope="module")
def clients(served):
    """Both validate every reply against their own types."""
    options = {"api_key": "secret", "max_retries": 0, "_strict_response_validation": True}
    with (
        openai.OpenAI(base_url=f"{served.url}/v1", **options) as responses,
        anthropic.Anthropic(base_url=served.url, **options) as messages,
    ):
        yield SimpleNamespace(responses=responses.responses, messages=messages.messages)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_task_with_two_tools_through_the_responses_api(clients, script, streamed):
    def respond():
        fields = {"model": NAME, "instructions": "Be brief.", "input": history, "tools": OPENAI_TOOLS}
        if not streamed:
            return clients.responses.create(**fields)
        with clients.responses.stream(**fields) as stream:
            events = list(stream)
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response()

    script.say(*TURNS)
    history, replies = list(HELLO), []
    for result in ("Rain", "Noon", None):
        replies.append(reply := respond())
        history += [item.model_dump(exclude_none=True) for item in reply.output]
        history += (
            [{"type": "function_call_output", "call_id": reply.output[-1].call_id, "output": result}] if result else []
        )
    reasoning, message, called = replies[0].output
    assert (reasoning.content[0].text, message.content[0].text) == ("First.", "Let me see.")
    assert (called.name, called.arguments) == ("weather", '{"city": "Oslo"}')
    assert (replies[2].output_text, replies[2].status) == ("Rain at noon.", "completed")
    assert replies[0].usage.output_tokens_details.reasoning_tokens == len("First.")
    assert script.prompts[1].startswith(f"{script.prompts[0]}{TURNS[0]}<|im_end|><|im_start|>tool\nRain")
    for earlier, later in itertools.pairwise(replies):
        assert later.usage.input_tokens_details.cached_tokens > earlier.usage.total_tokens - 18


@pytest.mark.parametrize("streamed", [False, True])
def test_a_task_with_two_tools_through_the_messages_api(clients, script, streamed):
    def respond():
        fields = {"model": NAME, "system": "Be brief.", "messages": history, "tools": ANTHROPIC_TOOLS}
        counts.append(clients.messages.count_tokens(**fields, thinking=THINKING).input_tokens)
        if not streamed:
            return clients.messages.create(**fields, thinking=THINKING, max_tokens=2000)
        with clients.messages.stream(**fields, thinking=THINKING, max_tokens=2000) as stream:
            return stream.get_final_message()

    script.say(*TURNS)
    history, replies, counts = list(HELLO), [], []
    for result in ("Rain", "Noon", None):
        replies.append(reply := respond())
        history.append({"role": "assistant", "content": reply.content})
        if result:
            block = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": result}
            history.append({"role": "user", "content": [block]})
    thought, text, used = replies[0].content
    assert (thought.thinking, text.text, used.name, used.input) == (
        "First.",
        "Let me see.",
        "weather",
        {"city": "Oslo"},
    )
    assert [reply.stop_reason for reply in replies] == ["tool_use", "tool_use", "end_turn"]
    assert script.prompts[1].startswith(f"{script.prompts[0]}{TURNS[0]}<|im_end|><|im_start|>tool\nRain")
    assert [reply.usage.input_tokens + reply.usage.cache_read_input_tokens for reply in replies] == counts
    assert replies[2].usage.cache_read_input_tokens > counts[1]


def test_anthropics_tool_runner_is_told_that_it_must_send_the_whole_conversation(served, script):
    def weather(city: str) -> str:
        return f"Rain in {city}"

    script.say(call("weather"), "Take a coat.")
    with anthropic.Anthropic(base_url=served.url, api_key="secret") as client:
        tools = [anthropic.beta_tool(weather)]
        last = client.beta.messages.tool_runner(model=NAME, max_tokens=200, messages=HELLO, tools=tools).until_done()
    assert last.content[0].text == "Take a coat."
    assert all(text in script.prompts[-1] for text in ('"weather"', "Hello", "Rain in Oslo"))


def test_structured_output(clients, script):
    script.say('{"city": "Oslo"} and more')
    assert clients.responses.parse(model=NAME, input="Where?", text_format=City).output_parsed == City(city="Oslo")
    parsed = clients.messages.parse(model=NAME, messages=HELLO, max_tokens=99, output_format=City)
    assert parsed.parsed_output == City(city="Oslo")


def test_reasoning_follows_each_apis_default_and_its_switch(clients, script):
    clients.responses.create(model=NAME, input="Hi")
    clients.responses.create(model=NAME, input="Hi", reasoning={"effort": "none"})
    clients.messages.create(model=NAME, messages=HELLO, max_tokens=9)
    clients.messages.create(model=NAME, messages=HELLO, max_tokens=9, thinking={"type": "adaptive"})
    off = {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}
    clients.messages.create(model=NAME, messages=HELLO, max_tokens=9, **off)
    assert ["</think>" in prompt for prompt in script.prompts] == [False, True, True, False, True]


def reasoning_and_answer(served, protocol, fields):
    body = {"input": "Hi"} if protocol == "responses" else {"messages": HELLO}
    reply = served.http.post(f"/v1/{protocol}", json=body | fields, headers={"X-Api-Key": "secret"}).json()
    if protocol == "responses":
        return [item["content"][0]["text"] for item in reply["output"]]
    if protocol == "messages":
        return [block.get("thinking") or block["text"] for block in reply["content"]]
    return [reply["choices"][0]["message"][key] for key in ("reasoning", "content")]


@pytest.mark.parametrize(
    ("protocol", "fields", "budget"),
    [
        ("chat/completions", {"thinking_token_budget": 20}, 20),
        ("chat/completions", {"reasoning_budget": 20}, 20),
        ("chat/completions", {"reasoning": {"max_tokens": 20}}, 20),
        ("chat/completions", {"thinking": {"type": "enabled", "budget_tokens": 20}}, 20),
        ("chat/completions", {"reasoning_effort": "low"}, 30),
        ("chat/completions", {"reasoning_effort": "low", "thinking_token_budget": 40}, 40),
        ("chat/completions", {"reasoning_effort": "high", "thinking_token_budget": -1}, None),
        ("responses", {"reasoning": {"effort": "low"}}, 30),
        ("responses", {"thinking_token_budget": 20}, 20),
        ("responses", {"input": [{"type": "configuration_update", "reasoning": {"effort": "low"}}, *HELLO]}, 30),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 20}}, 20),
        ("messages", {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, 30),
        ("messages", {"output_config": {"effort": "low"}}, 30),
        ("messages", {"messages": [*HELLO, {"role": "system", "output_config": {"effort": "low"}}]}, 30),
    ],
)
def test_reasoning_ends_at_its_budget_under_every_protocol(served, script, monkeypatch, protocol, fields, budget):
    monkeypatch.setitem(EFFORT_BUDGETS, "low", 30)
    script.say(f"<think>{'x' * 50}</think>Yes.")
    reasoning, answer = reasoning_and_answer(served, protocol, fields | {"max_tokens": 70})
    assert reasoning == "x" * (budget or 50)
    assert answer


def test_a_raw_prompts_reasoning_ends_at_its_budget(served, script):
    script.say("x" * 50)
    body = {"prompt": "Hi<think>", "thinking_token_budget": 5}
    reply = served.http.post("/v1/completions", json=body, headers={"X-Api-Key": "secret"}).json()
    assert reply["choices"][0]["text"].startswith("xxxxx</think>")


def test_limits_stops_and_a_prefilled_answer(clients, script):
    script.say(" is blue. END")
    cut = clients.responses.create(model=NAME, input="Hi", max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", " is")
    assert clients.messages.create(model=NAME, messages=HELLO, max_tokens=3).stop_reason == "max_tokens"
    prefilled = [*HELLO, {"role": "assistant", "content": "The sky"}]
    stopped = clients.messages.create(model=NAME, messages=prefilled, max_tokens=99, stop_sequences=["?", " END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        " is blue.",
        "stop_sequence",
        " END",
    )
    assert script.prompts[-1].endswith("assistant\nThe sky")


def test_a_named_tool_is_called(clients, script):
    script.say(call("time") + call("time"))
    named = clients.responses.create(
        model=NAME, input="Hi", tools=OPENAI_TOOLS, tool_choice={"type": "function", "name": "time"}
    )
    assert [item.name for item in named.output] == ["time"]
    choice = {"type": "any", "disable_parallel_tool_use": True}
    used = clients.messages.create(
        model=NAME, messages=HELLO, max_tokens=200, tools=ANTHROPIC_TOOLS, tool_choice=choice
    )
    assert [block.name for block in used.content] == ["time"]


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "web_search"),
        ({"tools": [{"type": "local_shell"}]}, "local_shell"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
    ],
)
def test_what_the_responses_api_does_not_serve_is_named(clients, fields, said):
    with pytest.raises(openai.BadRequestError, match=said):
        clients.responses.create(**{"model": NAME, "input": "Hi"} | fields)


def test_errors_of_the_messages_api(served, clients):
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="'image'") as raised:
        clients.messages.create(model=NAME, messages=image, max_tokens=1)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "invalid_request_error")
    with anthropic.Anthropic(base_url=served.url, api_key="wrong") as client:
        with pytest.raises(anthropic.AuthenticationError):
            client.messages.create(model=NAME, messages=HELLO, max_tokens=1)
        assert [model.id for model in client.with_options(api_key="secret").models.list()] == [NAME]


def test_a_stream_that_fails_ends_with_its_protocols_error(served, clients, monkeypatch):
    monkeypatch.setattr("foredraft.sampling.distribution.Distribution.draw", lambda *_: -1)
    with pytest.raises(openai.APIError, match="No token can come next"):
        list(clients.responses.create(model=NAME, input="Hi", stream=True))
    with pytest.raises(anthropic.APIError, match="No token can come next"):
        list(clients.messages.create(model=NAME, messages=HELLO, max_tokens=9, stream=True))


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("/v1/chat/completions", {"messages": HELLO}, ": keep-alive"),
        ("/v1/responses", {"input": "Hi"}, "event: response.in_progress"),
        ("/v1/messages", {"messages": HELLO}, "event: ping"),
        ("/v1/messages", {"messages": HELLO}, "event: message_delta"),
    ],
)
def test_a_stream_is_kept_alive_until_its_first_token(long_model, monkeypatch, path, body, sign):
    monkeypatch.setattr(settings, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr("foredraft.engine.scheduler.TURN_STEPS", 10**9)
    llm = LLM(long_model, method="plain", max_batch=1, threads=1, cache_tokens=1 << 17)
    with serving(llm) as server, server.complete(stream=True, extra=ENDLESS) as other:
        next(other)
        with server.http.stream("POST", path, json=body | {"stream": True, "max_tokens": 2}) as response:
            lines = response.iter_lines()
            assert all(sign in lines for _ in range(2))  # A response's opening has one such event too.
            other.close()
            assert any(json.loads(line[6:]) for line in lines if line.startswith("data: {"))
