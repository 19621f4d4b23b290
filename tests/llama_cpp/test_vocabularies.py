"""Real vocabularies, against the tokens that llama.cpp's authors recorded from each original tokenizer."""

import unicodedata

import pytest

from foredraft.checkpoints.gguf.file import read_gguf
from foredraft.checkpoints.gguf.vocabulary import read_vocabulary
from foredraft.text.gguf_tokenizer import rebuild_tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


@pytest.mark.parametrize("name", ["qwen35", "gemma-4", "phi-3", "qwen2", "llama-bpe", "llama-spm", "refact", "gpt-2"])
def test_texts_get_the_original_tokens(llama_source, name):
    path = llama_source / f"models/ggml-vocab-{name}.gguf"
    backend = rebuild_tokenizer(read_vocabulary(read_gguf(path).metadata), name).backend
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    recorded = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    # The docstring of `gguf_tokenizer` names these two cases, in which we follow transformers.
    cases = {
        text: tokens
        for text, tokens in zip(texts, recorded, strict=True)
        if unicodedata.is_normalized("NFC", text) and not (name == "llama-spm" and text.startswith(" "))
    }
    assert len(cases) > 25
    assert {text: backend.encode(text, add_special_tokens=False).ids for text in cases} == cases
