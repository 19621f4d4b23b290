"""Tokenizer files and chat templates are read without transformers, so it serves as the reference."""

import hashlib
import json
from dataclasses import dataclass

import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from vocabularies import byte_level, sentencepiece

from foredraft import ForedraftError
from foredraft.models.source import ModelFiles
from foredraft.text.tokenizer import Tokenizer

TEXTS = ["a b ab", " a</s>a <new> b<pad>", "cafe\u0301 2024 I'VE <|endoftext|> 你好\n\n", "<extra> ab <tool>a"]
ROLES = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ image_token }}"
CHAT = [{"role": "user", "content": "Is <b> & é?"}, {"role": "assistant", "content": " It is ", "reasoning": "Hm"}]
EACH = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"


def update(path, fields):
    """A field that is None is removed."""
    merged = (json.loads(path.read_text()) if path.exists() else {}) | fields
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


def assert_same(ours, theirs):
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert (ours.size, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    assert [ours.decode(ours.encode(text)) for text in TEXTS] == [theirs.decode(theirs.encode(text)) for text in TEXTS]
    special = {index for index, token in theirs.added_tokens_decoder.items() if token.special}
    assert {index for index in range(ours.size) if not ours.is_text(index)} == special
    assert ours.encode_chat(CHAT, ROLES) == theirs.apply_chat_template(CHAT, chat_template=ROLES)["input_ids"]
    vocabulary = sorted(theirs.backend_tokenizer.get_vocab(with_added_tokens=False).items())
    assert ours.digest == hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"pad_token": "<pad>", "image_token": "<new>", "add_bos_token": False}},
        {"tokenizer_config.json": {"eos_token": {"__type": "AddedToken", "content": "<new>", "lstrip": True}}},
        {"tokenizer_config.json": {"additional_special_tokens": ["<extra>", "<tool>"]}},
        {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<extra>"}}},
        {"special_tokens_map.json": {"eos_token": {"content": "<new>", "rstrip": True}, "pad_token": "<pad>"}},
        {"added_tokens.json": {"<pad>": 260, "<new>": 259}, "tokenizer_config.json": {"pad_token": "<pad>"}},
        {
            "tokenizer_config.json": {
                "added_tokens_decoder": {
                    "260": {"content": "<new>", "special": False, "lstrip": True},
                    "259": {"content": "<extra>", "special": True},
                    "258": {"content": "<tool>", "special": True},
                }
            },
            "special_tokens_map.json": {"eos_token": "<pad>"},
        },
        {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "eos_token": None}},
        {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizerFast"}, "config.json": {"model_type": "qwen2"}},
    ],
)
def test_the_files_beside_tokenizer_json(tmp_path, files):
    byte_level(tmp_path, added=["<tool>"])
    for name, fields in files.items():
        update(tmp_path / name, fields)
    assert_same(Tokenizer(tmp_path, "m"), AutoTokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_an_old_sentencepiece_file(tmp_path, model_type, settings):
    """Such files add the space in their normalizer, and so after every special token as well."""
    sentencepiece(tmp_path)
    old = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    old.backend_tokenizer.pre_tokenizer = None
    old.backend_tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    old.save_pretrained(tmp_path)
    update(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", **settings})
    update(tmp_path / "config.json", {"model_type": model_type})
    assert_same(Tokenizer(tmp_path, "m"), AutoTokenizer.from_pretrained(tmp_path))


def test_a_folder_without_tokenizer_json(tmp_path):
    byte_level(tmp_path)
    AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    update(tmp_path / "tokenizer_config.json", {"tokenizer_class": "GPT2Tokenizer"})
    assert_same(Tokenizer(tmp_path, "m"), AutoTokenizer.from_pretrained(tmp_path))


def test_smollm2():
    folder = ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct").folder
    ours, theirs = Tokenizer(folder, "m"), PreTrainedTokenizerFast.from_pretrained(folder)
    assert_same(ours, theirs)
    assert ours.encode_chat(CHAT) == theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return byte_level(folder), AutoTokenizer.from_pretrained(folder)


@dataclass
class Place:
    city: str


def weather(city: str):
    """Says what the weather is.

    Args:
        city: Where.
    """


@pytest.mark.parametrize(
    ("template", "variables"),
    [
        (
            "{{ messages[0] | tojson }}{{ x | tojson(indent=2) }}{{ x | tojson(sort_keys=true) }}",
            {"x": {"b": 1, "a": 2}},
        ),
        ("{{ strftime_now('%Y') }} {{ tools is none }} {{ documents is none }} {{ other is defined }}", {}),
        (
            "{% for i in 'abc' %}{% if i == 'a' %}{% continue %}{% endif %}{{ i }}{% break %}{% endfor %}",
            {},
        ),
        ("  {% set a = 1 %}\n  {% generation %}\n {{ a }}{% set a = 2 %}\n  {% endgeneration %}\n{{ a }}\n", {}),
        ("{% set n = namespace(a=1) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}", {}),
        ("{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ bos_token }}{{ eos_token }}", {"eos_token": "mine"}),
        ("{{ messages[1].reasoning_content }}{{ messages[1].thinking }}", {}),
        ("{{ place }}{{ thing }}", {"place": Place("Oslo"), "thing": object()}),
        ("{{ tools | tojson }}", {"tools": [weather, {"type": "function"}]}),
        (EACH, {"continue_final_message": True}),
        (EACH.replace("m.content", "m.content | trim"), {"continue_final_message": True}),
        (EACH.replace("m.content", "m.reasoning_content"), {"continue_final_message": "reasoning"}),
    ],
)
def test_templates_render_alike(pair, template, variables):
    ours, theirs = pair
    expected = theirs.apply_chat_template(CHAT, chat_template=template, tokenize=False, **variables)
    assert ours.decode(ours.encode_chat(CHAT, template, variables)) == expected


@pytest.mark.parametrize(
    ("template", "variables", "message"),
    [
        ("{{ messages.append(1) }}", {}, "unsafe"),
        ("{{ messages.__class__.__name__ }}", {}, "unsafe"),
        ("{{ dict.clear(messages[0]) }}", {}, "no attribute 'clear'"),
        ("{{ namespace(_hidden=1) }}", {}, "cannot have the attribute _hidden"),
        ("{{ messages[0].content }}", {"continue_final_message": True}, "leaves out the final message"),
        (EACH, {"continue_final_message": "name"}, "has no name"),
        (EACH, {"continue_final_message": True, "add_generation_prompt": True}, "exclude each other"),
    ],
)
def test_templates_that_are_refused(pair, template, variables, message):
    with pytest.raises(ForedraftError, match=message):
        pair[0].encode_chat(CHAT, template, variables)


@pytest.mark.parametrize("in_files", [True, False])
def test_named_templates(tmp_path, in_files):
    templates = {"default": "usual", "tool_use": "with tools", "rag": "with documents"}
    byte_level(tmp_path, template=templates if in_files else None)
    listed = [{"name": name, "template": "stale" if in_files else source} for name, source in templates.items()]
    update(tmp_path / "tokenizer_config.json", {"chat_template": listed})
    ours, theirs = Tokenizer(tmp_path, "m"), AutoTokenizer.from_pretrained(tmp_path)
    for name, variables in [(None, {}), (None, {"tools": [{}]}), ("rag", {}), ("another", {})]:
        expected = theirs.apply_chat_template(CHAT, chat_template=name, **variables)["input_ids"]
        assert ours.encode_chat(CHAT, name, variables) == expected
