import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tiny import FAMILIES, save_tiny_model
from transformers import AutoTokenizer
from vocabularies import byte_level

from foredraft import ForedraftError
from foredraft.text.tokenizer import Tokenizer

BOS = 256
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return byte_level(tmp_path_factory.mktemp("bytes"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_agrees_with_transformers(tmp_path, family):
    folder = save_tiny_model(tmp_path, family)
    ours, theirs = Tokenizer(folder, family), AutoTokenizer.from_pretrained(folder)
    text = "cafe\u0301 12 你好"  # Qwen's tokenizer class composes the accent.
    messages = [{"role": "user", "content": text}]
    assert ours.encode(text) == theirs.encode(text)
    assert ours.encode_chat(messages) == theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert (ours.size, ours.eos_token_id) == (len(theirs), theirs.eos_token_id)


def test_there_is_one_start_token(tokenizer):
    assert tokenizer.encode("hi") == tokenizer.encode("<s>hi") == [BOS, *b"hi"]
    assert tokenizer.encode_chat(HI) == [BOS, *b"[user]hi[assistant]"]


def test_a_saved_truncation_does_not_cut_prompts(tmp_path):
    byte_level(tmp_path)
    edit(tmp_path / "tokenizer.json", truncation={"max_length": 4, "strategy": "LongestFirst", "stride": 0})
    assert len(Tokenizer(tmp_path, "m").encode("x" * 50)) == 51


def test_text_parts_are_joined(tokenizer):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert tokenizer.encode_chat(messages) == [BOS, *b"[user]a\nb[assistant]"]
    assert isinstance(messages[0]["content"], list)


def test_a_template_and_its_variables_can_be_given(tokenizer):
    assert tokenizer.encode_chat(HI, "{{ messages[0].content }}{{ mark }}", {"mark": "!"}) == [*b"hi!"]
    assert tokenizer.encode_chat(HI, None, {"add_generation_prompt": False}) == [BOS, *b"[user]hi"]


def test_threads_share_a_tokenizer(tokenizer):
    def encode(number):
        return tokenizer.encode(str(number)), tokenizer.encode_chat([{"role": "user", "content": str(number)}])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(encode, range(300))) == [encode(number) for number in range(300)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["hi"], "list of messages"),
        ([HI[0]], "list of messages"),
        ([[]], "empty"),
        ([[{"role": "user", "content": ""}]], "empty"),
        ([[*HI, "hi"]], "message 2 as a dict"),
        ([[{"role": "usr", "content": "hi"}]], "role of message 1.*'usr'"),
        ([[{"role": "user"}]], "content of message 1 must be a string"),
        ([[{"role": "user", "content": [{"type": "image_url"}]}]], "only text"),
        ([[{"role": "user", "content": "a\ud83d"}]], "character 2 is the lone surrogate"),
        ([HI, "{{ raise_exception('No users.\nEver.') }}"], r"template failed \(No users\).*--raw"),
        ([HI, "{% if %}"], "template failed"),
        ([HI, 3], "chat_template must be a string"),
        ([HI, None, ["x"]], "must be a dict"),
        ([HI, None, {"tokenize": True}], "cannot set tokenize"),
    ],
)
def test_bad_conversations(tokenizer, arguments, message):
    with pytest.raises(ForedraftError, match=message):
        tokenizer.encode_chat(*arguments)


@pytest.mark.parametrize(("text", "message"), [("", "empty"), ("\udcff", "lone surrogate")])
def test_bad_prompts(tokenizer, text, message):
    with pytest.raises(ForedraftError, match=message):
        tokenizer.encode(text)


def test_a_model_without_a_template_names_the_remedies(tmp_path):
    with pytest.raises(ForedraftError, match=r"no chat template.*--raw.*chat_template"):
        byte_level(tmp_path, template=None).encode_chat(HI)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("content", [None, "", '{"version": "1.0", "added_tok', "{}"])
def test_a_missing_or_damaged_file(tmp_path, family, content):
    byte_level(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    file = tmp_path / "tokenizer.json"
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(ForedraftError, match=r"\A[^\n]*my-model[^\n]*tokenizer.json\Z"):
        Tokenizer(tmp_path, "my-model")


def test_a_checkpoints_code_is_not_run(tmp_path):
    byte_level(tmp_path)
    (tmp_path / "custom.py").write_text("raise SystemExit('ran')")
    edit(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Own"]}, tokenizer_class="Own")
    with pytest.raises(ForedraftError, match="custom code"):
        Tokenizer(tmp_path, "m")


def test_extra_added_tokens_pair_up_either_way(tokenizer, tmp_path):
    longer = byte_level(tmp_path, added=["<think>", "</think>"])
    assert longer.size == tokenizer.size + 2
    tokenizer.check_drafter(longer)
    longer.check_drafter(tokenizer)


def test_a_renamed_added_token_pairs_up(tmp_path):
    target = byte_level(tmp_path / "big", added=["<|reserved_special_token_2|>"])
    drafter = byte_level(tmp_path / "small", added=["<|finetune_right_pad_id|>"])
    assert target.size == drafter.size
    target.check_drafter(drafter)


def test_a_swapped_entry_is_named(tmp_path):
    target = byte_level(tmp_path / "big", words=[b"cat", b"dog"])
    drafter = byte_level(tmp_path / "small", words=[b"cat", b"fox"])
    with pytest.raises(ForedraftError, match="small cannot draft for big: token 257 is 'fox' in the drafter and 'dog'"):
        target.check_drafter(drafter)


def test_a_drafters_tokenizer_is_loaded_only_if_its_files_differ(tmp_path):
    target = byte_level(tmp_path / "big", words=[b"cat"])
    byte_level(tmp_path / "same", words=[b"cat"], template="another")
    byte_level(tmp_path / "other", words=[b"dog"])
    (tmp_path / "same" / "chat_template.jinja").write_bytes(b"\xff")  # Loading would fail on this.
    target.check_drafter_files(tmp_path / "same", "same")
    with pytest.raises(ForedraftError, match="other cannot draft for big"):
        target.check_drafter_files(tmp_path / "other", "other")
