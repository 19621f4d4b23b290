"""Reads the tokenizer in a model's folder as transformers would, but without importing it.

transformers imports PyTorch, which takes longer than all the rest of start-up. It is used only to convert the older
files of a folder that has no tokenizer.json.
"""

from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders

from foredraft.checkpoints.files import CONFIG, read_json
from foredraft.errors import ForedraftError, needing_extra
from foredraft.text.chat_template import check_size
from foredraft.text.definition import PRE_TOKENIZERS, TokenizerDefinition, use_byte_level, use_sentencepiece

_DEFINITION = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_SPECIAL_TOKENS = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_DEFAULT_TOKENS = {
    "GPT2Tokenizer": {},
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "Qwen3_5Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
}
_BYTE_LEVEL_CLASSES = {"Qwen2Tokenizer": "qwen2", "Qwen3_5Tokenizer": "qwen35"}
_WITHOUT_OWN_CLASS = ("mistral", "mistral3", "ministral3", "granite", "granitemoe", "phi3")


def read_tokenizer(folder: Path, name: str) -> TokenizerDefinition:
    """Read the tokenizer files in `folder`. `name` is the model's, for error messages."""
    settings = _read_settings(folder)
    if not (folder / _DEFINITION).is_file():
        return _convert_with_transformers(folder, settings)
    tokenizer_class = _tokenizer_class(folder, settings)
    if "auto_map" in settings and tokenizer_class not in (*_DEFAULT_TOKENS, "PreTrainedTokenizer", "TokenizersBackend"):
        raise ForedraftError(
            f"The tokenizer of {name} needs custom code, which is never run; if its {_DEFINITION} is complete, remove "
            f"auto_map from its {_SETTINGS}."
        )
    backend = tokenizers.Tokenizer.from_file(str(folder / _DEFINITION))

    # These classes of transformers replace the steps in tokenizer.json, which older files have wrong. So does
    # GPT-2's, but it is not followed: many models only borrow its name, and would lose steps of their own, such as
    # SmolLM2's splitting of digits. A reply would then encode to other tokens than the model wrote.
    if tokenizer_class in _BYTE_LEVEL_CLASSES:
        use_byte_level(backend, PRE_TOKENIZERS[_BYTE_LEVEL_CLASSES[tokenizer_class]])
    elif tokenizer_class == "LlamaTokenizer" and not isinstance(backend.decoder, decoders.ByteLevel):
        no_space = settings.get("add_prefix_space") is False
        use_sentencepiece(backend, "never" if no_space else "always" if settings.get("legacy") else "first")

    special_tokens = _add_tokens(backend, folder, _DEFAULT_TOKENS.get(tokenizer_class, {}) | settings)
    return TokenizerDefinition(backend, special_tokens, _read_chat_templates(folder, settings))


def folder_chat_templates(folder: Path) -> dict[str, str]:
    return _read_chat_templates(folder, _read_settings(folder))


def have_same_tokenizer(first: Path, second: Path) -> bool:
    """Return True if the files show, without the vocabulary being parsed, that two folders give tokens the same ids."""

    def contents(folder: Path) -> list[object]:
        settings, added = _read_settings(folder), _read_optional(folder / _ADDED_TOKENS)
        tokens = {key: value for key, value in settings.items() if "token" in key}
        return [(folder / _DEFINITION).read_bytes(), tokens, added]

    try:
        return contents(first) == contents(second)
    except OSError:
        return False


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _read_settings(folder: Path) -> dict[str, Any]:
    """special_tokens_map.json counts only beside a tokenizer_config.json that is too old to list the added tokens."""
    settings = _read_optional(folder / _SETTINGS)
    return settings if "added_tokens_decoder" in settings else settings | _read_optional(folder / _SPECIAL_TOKENS)


def _tokenizer_class(folder: Path, settings: dict[str, Any]) -> str:
    """Name the class that `AutoTokenizer` would choose. For some model types it overrules the files."""
    config = _read_optional(folder / CONFIG)
    named = str(settings.get("tokenizer_class") or config.get("tokenizer_class") or "").removesuffix("Fast")
    model_type = config.get("model_type")
    if named == "GPT2Tokenizer" or "auto_map" in settings:
        return named
    if model_type == "qwen2" or (model_type in ("qwen3", "qwen3_moe") and not named):
        return "Qwen2Tokenizer"
    if model_type in ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text") or (model_type == "qwen3_5_text" and not named):
        return "Qwen3_5Tokenizer"
    return "TokenizersBackend" if model_type in _WITHOUT_OWN_CLASS else named


def _add_tokens(backend: tokenizers.Tokenizer, folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Add the tokens that only the files beside tokenizer.json list, and return the special tokens by their roles."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    roles = {role: settings.get(role) for role in _ROLES}
    roles |= {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str)}
    if isinstance(extra, dict):
        roles, extra = roles | extra, []
    named = {role: _token(entry, special=True) for role, entry in roles.items() if entry}
    special = [*named.values(), *(_token(entry, special=True) for entry in extra)]

    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    if "added_tokens_decoder" in settings:
        listed = {int(index): _token(entry) for index, entry in settings["added_tokens_decoder"].items()}
    else:
        names = {token.content for token in special}
        added = _read_optional(folder / _ADDED_TOKENS).items()
        listed = {index: _token(text, special=text in names) for text, index in added if text not in present}
    present.update(token.content for token in listed.values())
    backend.add_tokens([listed[index] for index in sorted(listed)])
    backend.add_tokens([token for token in special if token.content not in present])
    return {role: token.content for role, token in named.items()}


def _token(entry: str | dict[str, Any], **options: bool) -> AddedToken:
    """The files give a token either as its text or as an object with its text and its options."""
    if isinstance(entry, str):
        return AddedToken(entry, **options)
    return AddedToken(entry["content"], **{key: entry[key] for key in _TOKEN_OPTIONS if key in entry} | options)


def _read_chat_templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """Templates in files of their own take the place of all those in tokenizer_config.json."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        check_size(
            sum(path.stat().st_size for path in files.values()) // 4, f"the chat template in {folder}"
        )  # A character has up to 4 bytes.
        return {name: path.read_text(encoding="utf-8") for name, path in files.items()}
    stored = settings.get("chat_template") or {}
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else dict(stored)


def _convert_with_transformers(folder: Path, settings: dict[str, Any]) -> TokenizerDefinition:
    """Convert a SentencePiece model, or vocab.json with merges.txt."""
    with needing_extra("transformers", f"{folder} has no {_DEFINITION}, and converting its older files"):
        from transformers import AutoTokenizer, PreTrainedConfig

    # Left to load the model's own config class, transformers imports 60 MB of modelling code that is never used.
    fields = _read_optional(folder / CONFIG)
    config = PreTrainedConfig(**{key: fields[key] for key in ("model_type", "tokenizer_class") if key in fields})
    loaded: Any = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)
    return TokenizerDefinition(
        loaded.backend_tokenizer, dict(loaded.special_tokens_map), _read_chat_templates(folder, settings)
    )
