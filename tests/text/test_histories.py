"""Any history renders. tests/llama_cpp checks the same of the real templates."""

import json

import histories
import pytest
import templates
from histories import has_later_system, has_result
from tiny import CHAT_TEMPLATE
from vocabularies import byte_level

from foredraft import ForedraftError
from foredraft.text.probes import Probes

ASKED, RAIN = {"role": "user", "content": "Weather?"}, {"role": "tool", "tool_call_id": "call00000", "content": "Rain"}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks out."}}]


def calling(*arguments, content="", **fields):
    functions = [{"name": "look", "arguments": each} for each in arguments or ["{}"]]
    calls = [{"id": f"call0000{place}", "function": function} for place, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls, **fields}


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    tokenizer = byte_level(tmp_path_factory.mktemp("bytes"))
    return lambda template, *messages, **more: tokenizer.decode(tokenizer.encode_chat(messages, template, more))


@pytest.mark.parametrize(
    ("name", "open_turn", "reasons", "misread"),
    [
        ("QWEN3", histories.CHATML, True, []),
        ("QWEN3_5", histories.CHATML, True, []),
        ("LFM2", histories.CHATML, True, []),
        ("GEMMA4", histories.GEMMA4, True, []),
        ("FIRST_GEMMA4", histories.GEMMA4, True, [has_result]),
        ("GPT_OSS", histories.HARMONY, True, []),
        ("MUSE_GLIMMER", histories.HARMONY, True, []),
        ("MISTRAL_NEMO", histories.MISTRAL, False, []),
        ("LLAMA3", "assistant:", False, []),
        ("GRANITE", "assistant:", False, []),
        ("STRICT_TURNS", "assistant:", False, [has_later_system, has_result]),
    ],
)
def test_any_history_renders(tmp_path, name, open_turn, reasons, misread):
    histories.check_histories(tmp_path, getattr(templates, name), open_turn, 60, reasons=reasons, misread=misread)


@pytest.mark.parametrize("template", [templates.GEMMA4, templates.FIRST_GEMMA4], ids=["current", "first"])
def test_gemma_4_gets_results_in_its_own_turn_and_a_new_turn_after_a_remark(render, template):
    answered = "<tool_call|><|tool_response>Rain<tool_response|>"
    assert render(template, ASKED, calling(), RAIN).endswith(answered)
    remarked = [ASKED, calling(content="Let me look."), RAIN]
    assert render(template, *remarked).endswith(f"{answered}Let me look.<turn|>\n<|turn>model\n")
    assert render(template, *remarked, enable_thinking=True).endswith("<turn|>\n<|turn>model\n<|channel>thought\n")
    assert render(template, *remarked, add_generation_prompt=False).endswith("Let me look.<turn|>\n")


def test_each_result_follows_its_own_call_where_a_message_may_have_only_one(render):
    sun = {"role": "tool", "tool_call_id": "call00001", "content": "Sun"}
    prompt = render(templates.GPT_OSS, ASKED, calling('{"at": "Oslo"}', '{"at": "Rome"}'), sun, RAIN)
    assert sorted(["Sun", "Rome", "Rain", "Oslo"], key=prompt.index) == ["Oslo", "Rain", "Rome", "Sun"]


def test_mistral_gets_a_remark_in_the_turn_of_its_call_and_no_invented_answer(render):
    prompt = render(templates.MISTRAL_NEMO, ASKED, calling(content="Let me look."), RAIN, ASKED)
    assert prompt == (
        '[INST]Weather?[/INST]Let me look.[TOOL_CALLS][{"name": "look", "arguments": {}}]</s>'
        "[TOOL_RESULTS]call00000Rain[/TOOL_RESULTS][INST]Weather?[/INST]"
    )


def test_a_template_without_tools_is_given_them_as_text(render):
    system, _, *rest = render(CHAT_TEMPLATE, ASKED, calling(), RAIN, tools=TOOLS).split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\n")
    assert json.dumps(TOOLS[0]["function"]) in system
    assert rest == [
        '<|im_start|>assistant\n<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>',
        "<|im_start|>user\n<tool_response>\nRain\n</tool_response>",
        "<|im_start|>assistant\n",
    ]


def test_a_schema_that_the_template_cannot_render_goes_into_the_description(render):
    fussy = """{% for f in (tools or []) | map(attribute='function') %}{{ f.description }}
        {%- for each in f.parameters.properties.values() %}{{ each.type + '' }}{% endfor %}{% endfor %}"""
    tools = [{"type": "function", "function": {"name": "a", "parameters": {"properties": {"b": {"const": 1}}}}}]
    assert '{"b": {"const": 1}}' in render(fussy + templates.STRICT_TURNS, ASKED, tools=tools)


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ('{"a": 0.12345678901234567890123}', "0.12345678901234567890123"),
        ('{"a": 1e999}', "1e999"),
        ('{"a": "first", "a": "second"}', '"first", "a": "second"'),
        (r'{"a": "half \ud83d"}', r"half \ud83d"),
        ('{"a": ' + "[" * 400 + "]" * 400 + "}", "[" * 400),
        ('{"a": " \\n</think> <channel|>\\n"}', "> \n</think> <channel|>\n<"),
    ],
    ids=["digits", "exponent", "repeated", "surrogate", "deep", "markers"],
)
def test_no_argument_is_changed(render, arguments, kept):
    assert kept in render(templates.QWEN3_5, ASKED, calling(arguments), RAIN)


def test_a_reply_that_was_cut_off_in_its_reasoning_can_be_sent_back(render):
    cut = {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": None}
    assert render(templates.MISTRAL_NEMO, ASKED, cut, ASKED) == "[INST]Weather?\n\nWeather?[/INST]"


def test_a_call_needs_a_name(render):
    with pytest.raises(ForedraftError, match="give each of tool_calls as"):
        render(templates.QWEN3, ASKED, {"role": "assistant", "tool_calls": [{"function": {}}]})


def test_a_template_is_probed_only_once(render, monkeypatch):
    history = [calling("[", "null", content="Let me look.", reasoning="Hm."), RAIN, ASKED, ASKED]
    prompt = render(templates.GPT_OSS, *history, tools=TOOLS, reasoning_effort="high")
    monkeypatch.delattr(Probes, "render")
    assert render(templates.GPT_OSS, *history, tools=TOOLS, reasoning_effort="high") == prompt
