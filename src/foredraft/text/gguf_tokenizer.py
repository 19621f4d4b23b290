"""Rebuilds a model's original tokenizer from its GGUF file, which has the tokens but only names the other steps.

Where llama.cpp and transformers differ, the tokens are transformers'. Qwen's text is put in NFC, and SentencePiece adds
no space after a special token or before a leading space, except for Phi-3.
"""

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, models, processors

from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.errors import ForedraftError
from foredraft.text.definition import (
    PRE_TOKENIZERS,
    PreTokenizer,
    TokenizerDefinition,
    use_byte_level,
    use_phi3_spaces,
    use_sentencepiece,
)

_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
# GGUF cannot say that Phi-3's added tokens swallow the white space after them, but for these three.
_PHI3_TOKENS, _PHI3_PLAIN = {"<|assistant|>", "<|placeholder1|>"}, ("<unk>", "<s>", "<|endoftext|>")


def rebuild_tokenizer(vocabulary: GgufVocabulary, name: str) -> TokenizerDefinition:
    """Build the tokenizer that a GGUF file describes. `name` is the model's, for error messages."""
    if vocabulary.model == "llama":
        backend, add_bos = _sentencepiece(vocabulary), True
    elif vocabulary.model == "gemma4":
        backend, add_bos = _with_spaces(vocabulary, _listed_merges(vocabulary)), True
    elif vocabulary.model == "gpt2" and (pre_tokenizer := PRE_TOKENIZERS.get(vocabulary.pre_tokenizer)):
        backend, add_bos = _byte_level(vocabulary, pre_tokenizer), pre_tokenizer.add_bos
    else:
        raise ForedraftError(
            f"The tokenizer of {name} ({vocabulary.model!r}, with the pre-tokenizer {vocabulary.pre_tokenizer!r}) "
            "cannot be rebuilt from a GGUF file; use the original safetensors model."
        )
    roles = {"bos_token": vocabulary.bos_token, "eos_token": vocabulary.eos_token}
    special_tokens = {role: token for role, token in roles.items() if token}
    if is_phi3 := vocabulary.model == "llama" and _PHI3_TOKENS.issubset(vocabulary.tokens):
        use_phi3_spaces(backend)
    backend.add_tokens(
        [
            AddedToken(
                token,
                special=kind != TokenType.USER_DEFINED or token in roles.values(),
                normalized=False,
                rstrip=is_phi3 and token not in _PHI3_PLAIN,
            )
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in _ADDED or token in roles.values()
        ]
    )
    if backend.token_to_id(vocabulary.tokens[-1]) != len(vocabulary.tokens) - 1:
        raise ForedraftError(f"{name} has a token twice in its vocabulary; use the original safetensors model.")
    if (start := vocabulary.bos_token) and (add_bos if vocabulary.add_bos is None else vocabulary.add_bos):
        bos = {"id": "start", "ids": [backend.token_to_id(start)], "tokens": [start]}
        backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[bos])
    return TokenizerDefinition(backend, special_tokens, vocabulary.chat_templates, chat_needs_start=True)


def _listed_merges(vocabulary: GgufVocabulary) -> list[tuple[str, str]]:
    return [(left, right) for left, right in (merge.split(" ") for merge in vocabulary.merges)]


def _byte_level(vocabulary: GgufVocabulary, pre_tokenizer: PreTokenizer) -> tokenizers.Tokenizer:
    model = models.BPE(
        _base_vocabulary(vocabulary), _listed_merges(vocabulary), ignore_merges=pre_tokenizer.ignore_merges
    )
    use_byte_level(backend := tokenizers.Tokenizer(model), pre_tokenizer)
    return backend


def _sentencepiece(vocabulary: GgufVocabulary) -> tokenizers.Tokenizer:
    """SentencePiece joins the two neighbours that make the token with the best score, so merges follow from scores."""
    entries = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    scores = {token: score for token, kind, score in entries if kind == TokenType.NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    return _with_spaces(vocabulary, merges)


def _with_spaces(vocabulary: GgufVocabulary, merges: list[tuple[str, str]]) -> tokenizers.Tokenizer:
    """BPE over whole characters, with SentencePiece's sign for a space."""
    backend = tokenizers.Tokenizer(models.BPE(_base_vocabulary(vocabulary), merges, byte_fallback=True))
    use_sentencepiece(backend, "first" if vocabulary.add_space else "never")
    return backend


def _base_vocabulary(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Leave out the added tokens at the end. tokenizer.json keeps them apart too, so both forms have one digest."""
    size = max(index for index, kind in enumerate(vocabulary.types) if kind not in _ADDED) + 1
    return {token: index for index, token in enumerate(vocabulary.tokens[:size])}
