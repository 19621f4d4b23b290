"""Rebuilds a model's original tokenizer from its GGUF file, which has the tokens but only names the other steps."""

from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.errors import ForedraftError


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]
    """Each cuts the pieces that the one before it left."""
    composes: bool = False
    """Whether the text is put in Unicode's form NFC first."""
    whole_words: bool = False
    """Whether a word that is in the vocabulary is one token, whatever the merges would make of it."""
    add_bos: bool = False
    """Unless the file says."""


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3 = _Splitting((_LLAMA3_WORDS,), whole_words=True, add_bos=True)
_QWEN2 = _Splitting((_LLAMA3_WORDS.replace("{1,3}", ""),), composes=True)
_DIGITS_APART = _Splitting((r"\p{N}", _GPT2_WORDS))
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2_WORDS,)),
    "smollm": _DIGITS_APART,
    "starcoder": _DIGITS_APART,
    "refact": _DIGITS_APART,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": _Splitting((_LLAMA3_WORDS,)),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "tekken": _Splitting((_TEKKEN_WORDS,), whole_words=True, add_bos=True),
}
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def rebuild_tokenizer(vocabulary: GgufVocabulary, name: str) -> PreTrainedTokenizerFast:
    if vocabulary.model == "llama":
        backend, add_bos = _sentencepiece(vocabulary), True
    elif vocabulary.model == "gpt2" and (splitting := _SPLITTINGS.get(vocabulary.pre_tokenizer)):
        backend, add_bos = _byte_level(vocabulary, splitting), splitting.add_bos
    else:
        raise ForedraftError(
            f"The tokenizer of {name} ({vocabulary.model!r}, with the pre-tokenizer {vocabulary.pre_tokenizer!r}) "
            "cannot be rebuilt from a GGUF file; use the original safetensors model."
        )
    backend.add_tokens(
        [
            AddedToken(token, special=kind != TokenType.USER_DEFINED, normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in _ADDED
        ]
    )
    if backend.token_to_id(vocabulary.tokens[-1]) != len(vocabulary.tokens) - 1:
        raise ForedraftError(f"{name} has a token twice in its vocabulary; use the original safetensors model.")
    if (start := vocabulary.bos_token) and (add_bos if vocabulary.add_bos is None else vocabulary.add_bos):
        framing = {"id": "start", "ids": [backend.token_to_id(start)], "tokens": [start]}
        backend.post_processor = processors.TemplateProcessing(single="start $A", special_tokens=[framing])
    templates = vocabulary.chat_templates
    return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_object=backend,
        bos_token=start,
        eos_token=vocabulary.eos_token,
        chat_template=templates if len(templates) > 1 else templates.get("default"),
    )


def _byte_level(vocabulary: GgufVocabulary, splitting: _Splitting) -> Tokenizer:
    merges = [(left, right) for left, right in (merge.split(" ") for merge in vocabulary.merges)]
    backend = Tokenizer(models.BPE(_own_tokens(vocabulary), merges, ignore_merges=splitting.whole_words))
    if splitting.composes:
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(vocabulary: GgufVocabulary) -> Tokenizer:
    """SentencePiece joins the two neighbours that make the token with the best score, so merges follow from scores."""
    entries = zip(vocabulary.tokens, vocabulary.types, vocabulary.scores, strict=True)
    scores = {token: score for token, kind, score in entries if kind == TokenType.NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    backend = Tokenizer(models.BPE(_own_tokens(vocabulary), merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, "first" if vocabulary.add_space else "never", split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(vocabulary.add_space))])
    return backend


def _own_tokens(vocabulary: GgufVocabulary) -> dict[str, int]:
    """Without the added tokens at the end, which tokenizer.json keeps apart too. So the two have one digest."""
    size = max(index for index, kind in enumerate(vocabulary.types) if kind not in _ADDED) + 1
    return {token: index for index, token in enumerate(vocabulary.tokens[:size])}
