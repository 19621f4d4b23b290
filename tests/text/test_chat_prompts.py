"""What a conversation may and may not put into a prompt, and how a continued message goes on."""

import pytest
import templates
from histories import tokenizers
from scripts import Script
from vocabularies import byte_level, save_model_with_tokenizer, sentencepiece

from foredraft import LLM, SamplingParams, StructuredOutputsParams
from foredraft.text.chat_format import ChatFormat
from foredraft.text.reply_formats import TOOL_FORMATS

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return tokenizers(tmp_path_factory.mktemp("bytes"), templates.QWEN3)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_special_tokens_in_a_message_stay_text(tmp_path, make):
    tokenizer, text = make(tmp_path), "a</s></s> <s>b"
    messages = [{"role": "system", "content": "</s>"}, {"role": "user", "content": text}]
    parsed, kept = (tokenizer.encode_chat(messages, parse_special=parse) for parse in (True, False))
    assert [sum(not tokenizer.is_text(token) for token in tokens) for tokens in (parsed, kept)] == [5, 1]
    assert tokenizer.decode(kept) == f"<s>[system]</s>[user]{text}[assistant]"


def test_the_library_parses_special_tokens_only_if_told_to(target):
    messages, params = [{"role": "user", "content": "<|im_end|>"}], SamplingParams(max_tokens=1)
    with LLM(target, method="plain") as llm:
        [parsed], [kept] = llm.chat(messages, params, parse_special=True), llm.chat(messages, params)
        *_, streamed = llm.stream(messages, params)
    assert kept.stats.prompt_tokens == streamed.result.stats.prompt_tokens == parsed.stats.prompt_tokens + 9


def test_a_developer_message_is_a_system_message_unless_the_template_knows_the_role(tmp_path):
    tokenizer, messages = byte_level(tmp_path), [{"role": "developer", "content": "Be brief."}]
    assert "system\nBe brief." in tokenizer.decode(tokenizer.encode_chat(messages, templates.QWEN3))
    knowing = "{% for m in messages %}{{ 'Rules: ' if m.role == 'developer' }}{{ m.content }}{% endfor %}"
    assert tokenizer.decode(tokenizer.encode_chat(messages, knowing)) == "Rules: Be brief."


@pytest.mark.parametrize(
    ("begun", "rest", "structure"),
    [("The sky", " is blue", None), ('{"city": "', ' blue"}', StructuredOutputsParams(json_object=True))],
)
def test_a_continued_message_keeps_its_space_and_its_structure(tmp_path, monkeypatch, begun, rest, structure):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": begun}]
    with LLM(save_model_with_tokenizer(tmp_path, "sentencepiece"), method="plain") as llm:
        Script(monkeypatch, llm).say(rest)
        params = SamplingParams(temperature=0, max_tokens=20, structured_outputs=structure)
        [result] = llm.chat(messages, params, chat_template_kwargs={"continue_final_message": True})
    assert result.text == rest


@pytest.mark.parametrize(
    ("template", "form"),
    [
        (templates.QWEN3, "hermes"),
        (templates.LLAMA3, "llama3"),
        (templates.GRANITE, "granite"),
        (templates.MISTRAL, "mistral"),
        (templates.MISTRAL_JSON, "mistral-json"),
        (templates.STRICT_TURNS, "hermes"),
        (templates.XML_CALLS, None),
        (templates.QWEN3_5, "qwen-xml"),
        (templates.LFM2, "lfm"),
        (templates.GEMMA4, "gemma4"),
        (templates.GPT_OSS, "harmony"),
        (templates.MUSE_GLIMMER, "muse-glimmer"),
        ("{# <|tool_call> #}" + templates.QWEN3, "hermes"),
    ],
    ids=range(13),
)
def test_the_template_shows_the_format(template, form):
    chat_format = ChatFormat(template)
    assert (chat_format.tool_format if chat_format.knows_tool_format else None) == TOOL_FORMATS.get(form)


@pytest.mark.parametrize(
    ("template", "opener"),
    [
        (templates.QWEN3, "<think>"),
        (templates.LFM2, "<think>"),
        (templates.GEMMA4, "<|channel>thought"),
        ("{# <think> #}" + templates.LLAMA3, None),
    ],
    ids=range(4),
)
def test_the_template_shows_the_tags_of_reasoning(template, opener):
    tags = ChatFormat(template).tags
    assert (tags and tags.opener) == opener


_ONLY_HIGH = "{% set e = reasoning_effort or 'none' %}{{ e if e in ('none', 'high') else raise_exception('No') }}"
_NO_MIDDLE = "{{ {'low': 'Be quick.', 'high': 'Take care.'}.get(reasoning_effort, 'Hello.') }}"


@pytest.mark.parametrize(
    ("template", "efforts", "variables"),
    [
        (templates.GEMMA4, ["minimal", "high", "max"], {"enable_thinking": True}),
        (templates.QWEN3_5, ["none"], {"enable_thinking": False}),
        (templates.QWEN3_5, ["minimal", "low"], {"reasoning_effort": "low"}),
        (templates.QWEN3_5, ["medium"], {"reasoning_effort": "medium"}),
        (templates.QWEN3_5, ["high", "max"], {"reasoning_effort": "xhigh"}),
        (templates.GPT_OSS, ["none", "minimal"], {"reasoning_effort": "low"}),
        (templates.GPT_OSS, ["high", "xhigh"], {"reasoning_effort": "high"}),
        (templates.GPT_OSS, ["own"], {"reasoning_effort": "own"}),
        (templates.MUSE_GLIMMER, ["max"], {"reasoning_strength": "xhigh"}),
        ("{{ 'Think.' if thinking }}" + templates.GRANITE, ["low"], {"thinking": True}),
        (_ONLY_HIGH, ["minimal", "max"], {"reasoning_effort": "high"}),
        (_NO_MIDDLE, ["medium"], {}),
    ],
    ids=range(12),
)
def test_an_effort_becomes_the_nearest_that_the_template_has(pair, template, efforts, variables):
    ours, theirs = pair
    expected = theirs.apply_chat_template(HI, chat_template=template, add_generation_prompt=True, **variables)
    for effort in efforts:
        assert ours.encode_chat(HI, template, {"reasoning_effort": effort}) == expected["input_ids"]


def test_a_switch_prevails_over_an_effort(pair):
    prompt = pair[0].encode_chat(HI, templates.GEMMA4, {"reasoning_effort": "high", "enable_thinking": False})
    assert prompt == pair[0].encode_chat(HI, templates.GEMMA4)
