"""What defines a tokenizer, wherever it was read from, and the two pipelines that most language models use."""

from dataclasses import dataclass
from typing import Literal

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class TokenizerDefinition:
    backend: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    """The text of each special token by its role, such as "bos_token". Chat templates get these as variables."""
    chat_templates: dict[str, str]
    """The Jinja source of each chat template by its name. The usual one is called "default"."""
    chat_needs_start: bool = False
    """True if a conversation gets the start token even when its template does not write one, as in llama.cpp."""


@dataclass(frozen=True)
class PreTokenizer:
    """How a byte-level BPE tokenizer splits text into words before it applies its merges."""

    patterns: tuple[str, ...]
    """Regular expressions. Each one splits the pieces that the one before it left."""
    nfc: bool = False
    """True if the text is first put in Unicode's normal form C."""
    ignore_merges: bool = False
    """True if a word that is in the vocabulary is always one token, whatever the merges would make of it."""
    add_bos: bool = False
    """True if raw text gets a start token when a GGUF file does not say."""


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _cased_words(ending: str, digits: str) -> str:
    """A pattern that starts a new word at each capital letter."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{upper}{_LOWER}{lower}{ending}" for upper, lower in ("*+", "+*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


_LLAMA3 = PreTokenizer((_LLAMA3_WORDS,), ignore_merges=True, add_bos=True)
_QWEN2 = PreTokenizer((_LLAMA3_WORDS.replace("{1,3}", ""),), nfc=True)
_GPT_4O = PreTokenizer((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),), ignore_merges=True)
_SINGLE_DIGITS = PreTokenizer((r"\p{N}", _GPT2_WORDS))

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer((_GPT2_WORDS,)),
    "smollm": _SINGLE_DIGITS,
    "starcoder": _SINGLE_DIGITS,
    "refact": _SINGLE_DIGITS,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "smaug-bpe": PreTokenizer((_LLAMA3_WORDS,), ignore_merges=True),  # SmolLM3's files have this name.
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": PreTokenizer((_QWEN3_5_WORDS,), nfc=True),
    "lfm2": _LLAMA3,
    "dbrx": PreTokenizer((_LLAMA3_WORDS,)),  # Phi-4's files have this name.
    "minicpm5": PreTokenizer((r"\p{N}{1,3}", _LLAMA3_WORDS.replace("{1,3}", "+")), ignore_merges=True),
    "gpt-4o": _GPT_4O,
    "llama4": _GPT_4O,
    "tekken": PreTokenizer((_cased_words("", r"\p{N}"),), ignore_merges=True, add_bos=True),
}
"""The known pre-tokenizers, under the names that llama.cpp writes to `tokenizer.ggml.pre`."""


def use_byte_level(backend: tokenizers.Tokenizer, pre_tokenizer: PreTokenizer) -> None:
    """Give a BPE model the normalizer, pre-tokenizer and decoder of a byte-level tokenizer."""
    backend.normalizer = normalizers.NFC() if pre_tokenizer.nfc else None
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()


def use_phi3_spaces(backend: tokenizers.Tokenizer) -> None:
    """Phi-3's tokenizer.json puts a space before every piece of text between special tokens, even before a space."""
    backend.normalizer = normalizers.Sequence([normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)])
    backend.pre_tokenizer = None


def use_sentencepiece(backend: tokenizers.Tokenizer, prefix_space: Literal["never", "first", "always"]) -> None:
    """Give a BPE model SentencePiece's treatment of spaces and of bytes.

    `prefix_space` says where a space is added: nowhere, at the start of the text, or after every special token too.
    """
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, prefix_space, split=False)
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", int(prefix_space != "never"))])
