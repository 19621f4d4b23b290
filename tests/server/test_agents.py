"""The shapes of the requests that Codex CLI 0.177, Claude Code 2.1 and opencode 1.19 send, with words of our own."""

import json
import secrets

import anthropic
import openai
import pytest
import templates
from scripts import Script, save_model_with_markers
from serving import HELLO, NAME, serving

from foredraft import LLM

RULES = "You work in a shell, and say little. " * 8
COMMAND = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}
PICTURE = "data:image/png;base64,AAAA"
LEFT_OUT = "[An image was left out here"
PATCH = 'Add "a"\n+b\\c'


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    model = save_model_with_markers(tmp_path_factory.mktemp("markers"), templates.QWEN3)
    with serving(LLM(model, method="lookup", threads=1)) as server:
        yield server


@pytest.fixture
def script(served, monkeypatch):
    served.llm.reset_prefix_cache()
    return Script(monkeypatch, served.llm)


def function(name):
    return {"type": "function", "name": name, "description": "Does it.", "strict": False, "parameters": COMMAND}


def said(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"}
CODEX_TOOLS = [
    function("run"),
    {"type": "namespace", "name": "team", "description": "Other agents.", "tools": [function("run"), function("ask")]},
    {"type": "custom", "name": "patch", "description": "Edits files.", "format": GRAMMAR},
    {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": COMMAND},
    {"type": "web_search", "external_web_access": False},
]
CODEX_START = [said("developer", RULES), said("developer", "No network.", "No skills."), said("user", "In /src.")]


@pytest.fixture
def codex(served):
    """Sends a conversation. OpenAI's client checks each event against its types."""

    def send(items, tools=CODEX_TOOLS, **fields):
        session = secrets.token_hex(8)
        events = client.responses.create(
            **{"model": NAME, "input": items, "tools": tools, "stream": True, "store": False} | fields,
            reasoning={"summary": "auto"},
            include=["reasoning.encrypted_content"],
            prompt_cache_key=session,
            extra_body={"client_metadata": {"session_id": session}},
        )
        *earlier, last = events
        done = [event.item for event in earlier if event.type == "response.output_item.done"]
        assert done == last.response.output  # Codex reads only the former.
        return [item.model_dump(exclude_none=True) for item in done], last.response.usage

    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", _strict_response_validation=True) as client:
        yield send


@pytest.mark.parametrize(
    ("reply", "item"),
    [
        (call("run", cmd="ls"), {"type": "function_call", "name": "run", "namespace": None}),
        (call("team__run", cmd="ls"), {"type": "function_call", "name": "run", "namespace": "team"}),
        (call("patch", input=PATCH), {"type": "custom_tool_call", "name": "patch", "input": PATCH}),
    ],
)
def test_codex_gets_each_call_in_its_tools_form_and_reuses_the_prefix(codex, script, reply, item):
    script.say(f"<think>\nLook.\n</think>\n\n{reply}", "Done.")
    history = [*CODEX_START, said("user", "Fix it.")]
    output, first = codex(history)
    assert {key: output[-1].get(key) for key in item} == item
    assert all(text in script.prompts[0] for text in ("Other agents.", "start: LINE+", "No skills."))
    assert "web_search" not in script.prompts[0]

    parts = [{"type": "input_text", "text": "It worked."}, {"type": "input_image", "image_url": PICTURE}]
    result = {"type": f"{item['type']}_output", "call_id": output[-1]["call_id"], "output": parts}
    [answer], second = codex([*history, *output, result])
    assert answer["content"][0]["text"] == "Done."
    assert f"It worked.\n{LEFT_OUT}" in script.prompts[1]
    assert second.input_tokens_details.cached_tokens > first.total_tokens - 18


def test_codex_brings_tools_in_its_input(codex, script):
    script.say(call("tool_search", cmd="shop"), call("shop__buy", cmd="tea"), call("run", cmd="ls"))
    usual = {"type": "namespace", "name": "functions", "description": "", "tools": [function("run")]}
    history = [{"type": "additional_tools", "role": "developer", "tools": [usual, CODEX_TOOLS[3]]}, *CODEX_START]
    [search], _ = codex(history, tools=[])
    assert (search["type"], search["execution"], search["arguments"]) == ("tool_search_call", "client", {"cmd": "shop"})

    shop = {
        "type": "namespace",
        "name": "shop",
        "description": "",
        "tools": [function("buy") | {"defer_loading": True}],
    }
    history += [search, {"type": "tool_search_output", "call_id": search["call_id"], "tools": [shop]}]
    calls = [codex(history, tools=[])[0][0] for _ in range(2)]
    assert [(each["namespace"], each["name"]) for each in calls] == [("shop", "buy"), ("functions", "run")]


def test_codex_can_name_a_custom_tool_but_not_one_whose_name_is_taken(codex, script):
    script.say(call("patch", input="a"))
    assert codex(CODEX_START, tool_choice={"type": "custom", "name": "patch"})[0][0]["input"] == "a"
    with pytest.raises(openai.BadRequestError, match="team__run"):
        codex(CODEX_START, tools=[*CODEX_TOOLS, function("team__run")])


def test_codex_has_the_server_compact_its_conversation(served, codex, script):
    script.say("<think>\nHm.\n</think>\n\nWe fixed a.py.", "Done.")
    [summary], _ = codex([*CODEX_START, {"type": "compaction_trigger"}])
    foreign = {"type": "compaction", "encrypted_content": "gAAAAB"}
    codex([*CODEX_START, foreign, {"type": "web_search_call", "id": "ws_1"}, summary])
    assert summary["type"] == "compaction"
    assert [text in script.prompts[1] for text in ("We fixed a.py.", "Hm.", "gAAAAB")] == [True, False, False]
    assert served.http.get("/v1/responses").status_code == 426


def test_a_message_between_codexs_agents_is_read(codex, script):
    content = [{"type": "input_text", "text": "A task:"}, {"type": "encrypted_content", "encrypted_content": "Count."}]
    codex([*CODEX_START, {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": content}])
    assert "A task:\nCount." in script.prompts[0]


CLAUDE_TOOLS = [
    {"name": "Shell", "description": "Runs it.", "input_schema": COMMAND},
    {"name": "mcp__shop__buy", "description": "Spends money.", "input_schema": COMMAND, "defer_loading": True},
    {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
]
CLAUDE_START = [
    {"role": "user", "content": [{"type": "text", "text": "A reminder."}, {"type": "text", "text": "Fix it."}]},
    {"role": "system", "content": "In /src.", "output_config": {"effort": "high"}},
]


@pytest.fixture
def claude(served):
    def send(messages, device="one", **fields):
        session = secrets.token_hex(8)
        billing = f"x-anthropic-billing-header: cc_version=2.1.{session[:3]}; cc_entrypoint=cli; cch={session[:5]};"
        user = {"device_id": device, "account_uuid": "", "session_id": session, "cc_entrypoint": "cli"}
        with client.beta.messages.stream(
            **{"model": NAME, "messages": messages, "tools": CLAUDE_TOOLS, "max_tokens": 32000} | fields,
            system=[
                {"type": "text", "text": billing},
                {"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}},
            ],
            metadata={"user_id": json.dumps(user, separators=(",", ":"))},
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        ) as stream:
            return stream.get_final_message()

    with anthropic.Anthropic(base_url=served.url, auth_token="none", _strict_response_validation=True) as client:
        yield send


def with_result(history, reply, *parts):
    result = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": parts, "is_error": False}
    return [*history, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


def test_claude_code_reuses_its_prefix_in_each_turn_and_session_but_not_anothers(claude, script):
    script.say(f"<think>\nLook.\n</think>\n\n{call('Shell', cmd='ls')}", "Done.")
    first = claude(CLAUDE_START)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    notes = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Some notes."}}
    second = claude(history := with_result(CLAUDE_START, first, notes, image))
    assert (first.content[-1].input, second.content[0].text) == ({"cmd": "ls"}, "Done.")
    assert f"Some notes.\n{LEFT_OUT}" in script.prompts[1]
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens + first.usage.output_tokens - 18
    assert claude(history, device="two").usage.cache_read_input_tokens == 0


def test_claude_codes_deferred_tool_is_offered_from_when_it_is_found_until_it_is_removed(claude, script):
    def changed(kind):
        block = {"type": f"tool_{kind}", "tool": {"type": "tool_reference", "name": "mcp__shop__buy"}}
        return [{"role": "system", "content": [block]}]

    script.say(call("Shell", cmd="search"), "Done.")
    found = with_result(CLAUDE_START, claude(CLAUDE_START), {"type": "tool_reference", "tool_name": "mcp__shop__buy"})
    for history in (found, found + changed("removal"), CLAUDE_START + changed("addition")):
        claude(history)
    claude(CLAUDE_START, tools=[*CLAUDE_TOOLS, {"type": "tool_search_tool_bm25_20251119", "name": "tool_search"}])
    assert ["Spends money." in prompt for prompt in script.prompts] == [False, True, False, True, True]


def test_a_hosted_tool_is_refused_only_if_it_is_demanded(claude, script):
    claude(CLAUDE_START)
    assert "web_search" not in script.prompts[0]
    with pytest.raises(anthropic.BadRequestError, match="web_search"):
        claude(CLAUDE_START, tool_choice={"type": "tool", "name": "web_search"})


def test_more_than_128_tools_are_served(claude, script):
    script.say(call("t139"))
    assert claude(HELLO, tools=[{"name": f"t{number}"} for number in range(140)]).content[0].name == "t139"


def test_opencode_reuses_its_prefix_and_may_show_an_image(served, script):
    def send(messages, **fields):
        chunks = list(served.chat(messages, stream=True, stream_options={"include_usage": True}, **fields))
        return chunks[-1].usage

    script.say(f"<think>\nLook.\n</think>\n\nWait.\n{call('run', cmd='ls')}", "Done.")
    fields = {"tools": [{"type": "function", "function": {"name": "run", "parameters": COMMAND}}], "max_tokens": 32000}
    history = [{"role": "system", "content": RULES}, *HELLO]
    first = send(history, **fields)
    called = {"id": "call_1", "type": "function", "function": {"name": "run", "arguments": '{"cmd":"ls"}'}}
    history += [
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Look.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "call_1", "content": "a.png"},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": PICTURE}}]},
    ]
    assert send(history, **fields).prompt_tokens_details.cached_tokens > first.total_tokens - 18
    send([*history, {"role": "user", "content": "Sum it up."}])
    assert [LEFT_OUT in prompt for prompt in script.prompts] == [False, True, True]
