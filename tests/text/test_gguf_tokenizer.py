"""Tokenizers that are rebuilt from GGUF metadata, against the originals."""

import pytest
import tokenizers
from gguf import TokenType
from gguf_files import tokenizer_metadata, write
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast, Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.tokenization_utils_base import generate_merges
from vocabularies import TEMPLATE

from foredraft.checkpoints.gguf.file import read_gguf
from foredraft.checkpoints.gguf.vocabulary import read_vocabulary
from foredraft.text.tokenizer import Tokenizer

TEXTS = [
    "In 2024 we paid 1234567.89, or 33 a day.",
    "I'VE seen it; they'll say it's McDonald's/Joe's.\n\n\n  (indented)\ttab   \r\n",
    " cafe\N{COMBINING ACUTE ACCENT} café 我想在apple工作 🦙🦙",
    "<s>a turn</s> <think>and on",
]
MESSAGES = [{"role": "user", "content": TEXTS[0]}]


def rebuilt(tmp_path, metadata):
    path = write(tmp_path / "vocabulary.gguf", {"general.architecture": "llama"} | metadata, {})
    return Tokenizer(read_vocabulary(read_gguf(path).metadata), "rebuilt")


def assert_same(ours, theirs):
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.encode_chat(MESSAGES) == theirs.encode_chat(MESSAGES)
    assert (ours.size, ours.digest, ours.eos_token_id) == (theirs.size, theirs.digest, theirs.eos_token_id)
    for token in range(theirs.size + 2):
        for opening in (False, True):
            assert ours.token_bytes(token, opening=opening) == theirs.token_bytes(token, opening=opening)
    ours.check_drafter(theirs)
    theirs.check_drafter(ours)


def original_steps(name):
    """The normaliser and the pre-tokenizer, from transformers where it has them."""
    words, whole = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=regex) for regex in (True, False))
    qwen = Qwen2Tokenizer().backend_tokenizer
    llama3 = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    return {
        "gpt-2": (None, words),
        "smollm": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])),
        "refact": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), words])),
        "smaug-bpe": (None, pre_tokenizers.Sequence([llama3, whole])),
        "qwen2": (qwen.normalizer, qwen.pre_tokenizer),
        "llama-bpe": (None, pre_tokenizers.Sequence([llama3, whole])),
    }[name]


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "refact", "qwen2", "llama-bpe", "smaug-bpe"])
def test_byte_level(tmp_path, name):
    """The merges are learnt without splitting, so they run across any cut that is missed."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [text[start : start + size] for text in TEXTS[:3] for start in range(len(text)) for size in (2, 4)]
    backend.train_from_iterator(pieces, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    backend.normalizer, backend.pre_tokenizer = original_steps(name)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<think>"])
    backend.model.ignore_merges = name in ("llama-bpe", "smaug-bpe")
    if name == "llama-bpe":
        start = ("<s>", backend.token_to_id("<s>"))
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[start])
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(tmp_path)
    metadata = tokenizer_metadata(tmp_path, len(wrapped) + 9) | {"tokenizer.ggml.pre": name}
    assert_same(rebuilt(tmp_path, metadata), Tokenizer(tmp_path, "original"))


@pytest.mark.parametrize("add_space", [True, False])
def test_sentencepiece(tmp_path, add_space):
    pieces = ["▁", *"aeinpsdtI", "ai", "id", "pa", "▁p", "aid", "▁pa", "▁paid", "▁I", "▁In", "en", "ee", "▁s", "▁▁"]
    scores = {piece: -float(rank * 7 % len(pieces)) for rank, piece in enumerate(pieces)}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256, *[TokenType.NORMAL] * len(pieces)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    merges = generate_merges(vocabulary, scores)
    original = LlamaTokenizer(vocabulary, merges, add_bos_token=True, add_prefix_space=add_space)
    original.chat_template = TEMPLATE
    original.save_pretrained(tmp_path)
    fields = {"model": "llama", "tokens": tokens, "token_type": list(map(int, types)), "add_space_prefix": add_space}
    fields |= {"scores": [scores.get(token, 0.0) for token in tokens], "bos_token_id": 1, "eos_token_id": 2}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"tokenizer.chat_template": TEMPLATE}
    assert_same(rebuilt(tmp_path, metadata), Tokenizer(tmp_path, "original"))


def test_phi_3_drops_white_space_after_its_special_tokens_and_adds_a_space(tmp_path):
    added = ["<|endoftext|>", "<|assistant|>", "<|placeholder1|>", "<|end|>"]
    tokens = ["▁", "\n", "a", "▁a", *added]
    fields = {"model": "llama", "tokens": tokens, "token_type": [1] * 4 + [3] * 4, "scores": [0.0] * 8}
    tokenizer = rebuilt(tmp_path, {f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    pieces = [tokens[index] for index in tokenizer.encode("<|assistant|>\na<|end|>\n<|endoftext|>\n")]
    assert pieces == ["<|assistant|>", "▁a", "<|end|>", "<|endoftext|>", "▁", "\n"]


def test_the_file_decides_on_the_start_token_and_may_have_a_template_for_tools(tmp_path, target):
    metadata = tokenizer_metadata(target) | {
        "tokenizer.ggml.bos_token_id": 256,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    tokenizer = rebuilt(tmp_path, metadata)
    assert tokenizer.encode("a") == [256, ord("a")]
    assert (
        tokenizer.encode_chat(MESSAGES) == tokenizer.encode_chat(MESSAGES, "{{ bos_token }}plain") == [256, *b"plain"]
    )
    assert tokenizer.encode_chat(MESSAGES, template_kwargs={"tools": [{"type": "function"}]}) == [256, *b"tools"]


def test_the_templates_end_of_turn_ends_a_reply_whichever_end_the_file_declares(target):
    metadata = tokenizer_metadata(target) | {"tokenizer.ggml.eos_token_id": 256}
    assert read_vocabulary(metadata).end_tokens == [256, 258]
    assert read_vocabulary(metadata | {"tokenizer.chat_template": "plain"}).end_tokens == [256]
