"""Thinking switches and tool round trips, under templates that behave as those of SmolLM3 and Granite 3 do."""

import json
from dataclasses import replace

import pytest
from engines import greedy
from serving import HELLO, serving
from tiny import EOS_TOKEN_ID, VOCAB_SIZE, save_tiny_model
from transformers import AutoTokenizer

from foredraft import LLM, SamplingParams
from foredraft.cli import run
from foredraft.params import EFFORT_BUDGETS
from foredraft.text.tokenizer import Tokenizer

# Both templates list the tools, and neither looks at a message's tool calls.
SMOLLM3 = """
{%- set plain = enable_thinking is false or '/no_think' in messages[0].content -%}
{%- set opening = '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n' if plain else '') -%}
{%- for tool in xml_tools or tools or [] %}{{ tool | string }}<tool_call>{"name": ...}</tool_call>{% endfor -%}
{%- for m in messages -%}
    {%- if m.role == 'assistant' -%}
        {{ opening }}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
    {%- elif m.role != 'system' -%}
        <|im_start|>user{{ '\n' ~ m.content }}<|im_end|>
    {%- endif -%}
{%- endfor -%}
{{ opening if add_generation_prompt }}"""
GRANITE = """
{%- if tools %}Call with <|tool_call|> and a list.{{ tools | tojson(indent=4) }}{% endif -%}
{%- for m in messages %}<|im_start|>{{ m.role }}{{ '\n' + m.content }}<|im_end|>{% endfor -%}
<|im_start|>assistant"""

THINK, END_THINK = VOCAB_SIZE, VOCAB_SIZE + 1
PARAMETERS = {"properties": {"city": {"const": "Oslo"}}, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
NO_THINKING = {"enable_thinking": False}


def save_model(folder, template):
    save_tiny_model(folder, vocab_size=VOCAB_SIZE + 5, max_position_embeddings=2048)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens(["<|tool_call|>"], special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def smollm3(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("smollm3"), SMOLLM3)


def test_the_server_switches_thinking_and_splits_it_from_the_answer(smollm3):
    """The biases and the penalty make the model write <think>, a, </think> and b, in that order."""
    fields = {"logit_bias": {THINK: 100, ord("a"): 80, END_THINK: 60, ord("b"): 40}, "temperature": 0, "max_tokens": 4}
    once = {"repetition_penalty": 100}
    hello = [{"role": "user", "content": "Hi"}]
    template = SMOLLM3.replace("assistant\n", "model\n")  # The penalty would also fall on an "a" in the prompt.
    with serving(LLM(smollm3, method="plain", threads=1), chat_template=template) as server:
        thought = server.chat(hello, once, **fields).choices[0].message
        assert (thought.reasoning_content, thought.content) == ("a", "b")
        for messages, switch in [
            (hello, {"chat_template_kwargs": NO_THINKING}),
            (hello, {"reasoning_effort": "none"}),
            ([{"role": "system", "content": "/no_think"}, *hello], {}),
        ]:
            plain = server.chat(messages, once | switch, **fields | {"max_tokens": 2}).choices[0].message
            assert (getattr(plain, "reasoning", None), plain.content) == (None, "ab")


def test_smollm3_does_not_reason_about_a_tools_result_unless_asked_to(smollm3):
    def prompt_end(**fields):
        messages = [*HELLO, {"role": "tool", "content": "Rain"}]
        tokens = server.http.post("/tokenize", json={"messages": messages, **fields}).json()
        return server.http.post("/detokenize", json=tokens).json()["prompt"].rpartition("assistant\n")[2]

    with serving(LLM(smollm3, method="plain", threads=1)) as server:
        ends = [prompt_end(), prompt_end(enable_thinking=False), prompt_end(enable_thinking=True)]
    assert ends == ["<think>\n\n</think>\n"] * 2 + [""]


def test_the_library_and_the_command_switch_thinking(smollm3, capsys):
    expected = len(Tokenizer(smollm3, "m").encode_chat(HELLO)) + len([THINK, *b"\n\n", END_THINK, *b"\n"])
    with LLM(smollm3, method="plain", threads=1) as llm:
        [result] = llm.chat(HELLO, SamplingParams(max_tokens=1), chat_template_kwargs=NO_THINKING)
    assert result.stats.prompt_tokens == expected
    options = ["--method", "plain", "--max-tokens", "1", "--json", "--chat-template-kwargs", json.dumps(NO_THINKING)]
    assert run(["generate", "Hello", "-m", str(smollm3), *options]) == 0
    assert json.loads(capsys.readouterr().out)["stats"]["prompt_tokens"] == expected


def test_an_effort_is_a_budget_unless_the_template_has_that_level(smollm3, capsys, monkeypatch):
    monkeypatch.setitem(EFFORT_BUDGETS, "low", 3)
    always, params = "{{ messages[0].content }}<think>", greedy(5, logit_bias={ord("a"): 100})
    with LLM(smollm3, method="plain", threads=1) as llm:

        def reply(template, effort, params=params):
            arguments = {"chat_template": template, "chat_template_kwargs": {"reasoning_effort": effort}}
            return llm.chat(HELLO, params, **arguments)[0].text

        assert [reply(always, each) for each in ("none", "low", "high")] == ["</think>aaaa", "aaa</think>a", "aaaaa"]
        assert reply(always, "low", replace(params, thinking_token_budget=1)) == "a</think>aaa"
        assert reply("{{ reasoning_effort }}" + always, "low") == "aaaaa"
    command = ["generate", "Hello", "-m", str(smollm3), "--method", "plain", "--max-tokens", "6", "--temperature", "0"]
    command += ["--logit-bias", f"{THINK}=100"]
    for option in (["--reasoning-effort", "low"], ["--thinking-token-budget", "3"]):
        assert run(command + option) == 0
        assert capsys.readouterr().out.startswith("<think>" * 4 + "</think>")


@pytest.mark.parametrize(
    ("template", "history"),
    [
        (
            SMOLLM3,
            f"</think>\n<tool_call>\n{CALL}\n</tool_call><|im_end|>"
            "<|im_start|>user\n<tool_response>\nRain\n</tool_response><|im_end|>",
        ),
        (GRANITE, f"assistant\n<|tool_call|>[{CALL}]<|im_end|><|im_start|>tool\nRain<|im_end|>"),
    ],
    ids=["smollm3", "granite"],
)
def test_a_call_and_its_result_reach_the_next_prompt(tmp_path, template, history):
    folder = save_model(tmp_path, template)
    fields = {"tools": TOOLS, "extra": {"chat_template_kwargs": NO_THINKING}, "logit_bias": {EOS_TOKEN_ID: 100}}
    with serving(LLM(folder, method="plain", threads=1)) as server:
        called = server.chat(tool_choice="required", parallel_tool_calls=False, **fields).choices[0].message
        [call] = called.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
        messages = [*HELLO, called.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
        answer = server.chat(messages, **fields)

    tokenizer = Tokenizer(folder, "m")
    prompt = tokenizer.encode_chat(messages, None, {"tools": TOOLS, **NO_THINKING})
    assert history in tokenizer.decode(prompt)
    assert "weather" in tokenizer.decode(prompt).partition("Hello")[0]
    assert answer.usage.prompt_tokens == len(prompt)


def test_granite_3_0_has_its_own_role_for_tool_results(smollm3):
    tokenizer = Tokenizer(smollm3, "m")
    template = "{% for m in messages if m['role'] == 'tool_response' %}{{ m.content }}{% endfor %}"
    assert tokenizer.encode_chat([*HELLO, {"role": "tool", "content": "Rain"}], template) == [*b"Rain"]
