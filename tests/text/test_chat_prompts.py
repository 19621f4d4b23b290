"""What a conversation may and may not put into a prompt, and how a continued message goes on."""

import pytest
import templates
from scripts import Script
from vocabularies import byte_level, save_model_with_tokenizer, sentencepiece

from foredraft import LLM, SamplingParams, StructuredOutputsParams
from foredraft.text.chat_format import ChatFormat
from foredraft.text.reply_formats import TOOL_FORMATS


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
    knowing = "{{ messages[0].role if messages[0].role == 'developer' }}"
    assert tokenizer.decode(tokenizer.encode_chat(messages, knowing)) == "developer"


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
    ],
    ids=range(7),
)
def test_the_template_shows_the_format(template, form):
    chat_format = ChatFormat(template)
    assert (chat_format.tool_format if chat_format.knows_tool_format else None) == TOOL_FORMATS.get(form)
