"""What a GGUF file says about its tokenizer."""

from dataclasses import dataclass
from typing import Any

from foredraft.checkpoints.fields import Json, malformed, under
from foredraft.checkpoints.keys import Keys

_UNUSED = 5  # gguf.TokenType.UNUSED. Importing that library would slow the start of models in other formats.
# A file has room for few end tokens. These are the ones that generation_config.json lists beside them.
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
# A template that holds the first token of one of these groups ends the model's turns with any of them.
_ENDS_OF_TURN = (
    ("<|eot_id|>", "<|eom_id|>"),
    ("<|im_end|>",),
    ("<end_of_turn>", "<eos>"),
    ("<turn|>", "<|tool_response>", "<eos>"),
    ("<|return|>", "<|call|>"),
    ("<|end|>",),
    ("<|eot|>",),
)
_KEYS = Keys(
    used=("model", "pre", "tokens", "token_type", "scores", "merges", "suppress_tokens", "add_space_prefix"),
    # Of the named tokens, only the start and the ends matter. A prompt stays open, whatever add_eos_token says.
    inert=("*_token_id", "*_token_ids", "add_*_token", "token_type_count"),
)
_PREFIX = "tokenizer.ggml."


@dataclass(frozen=True, kw_only=True)
class GgufVocabulary:
    model: str
    """Byte-level BPE is called gpt2, SentencePiece llama, and Gemma 4's BPE over characters gemma4."""
    pre_tokenizer: str
    """llama.cpp's name for the way that byte-level BPE splits a text into words."""
    tokens: list[str]
    """Without those that only pad the output head."""
    types: list[int]
    scores: list[float]
    merges: list[str]
    bos_token: str | None
    eos_token: str | None
    end_tokens: list[int]
    add_bos: bool | None
    add_space: bool
    chat_templates: dict[str, str]
    """By name. The usual one is "default"."""


def read_vocabulary(metadata: Json) -> GgufVocabulary:
    own = under(metadata, "tokenizer.ggml")
    _KEYS.check(own, prefix=_PREFIX)
    tokens, types = _items(own, "tokens", str), _items(own, "token_type", int)
    if not tokens or len(types) != len(tokens):
        raise malformed("tokenizer.ggml.tokens", len(tokens) or None, f"as long as token_type ({len(types)})")
    size = len(tokens)
    while size and (types[size - 1] == _UNUSED or tokens[size - 1] == f"[PAD{size - 1}]"):
        size -= 1
    tokens, types = tokens[:size], types[:size]

    ids = {role: own.get(f"{role}_token_id") for role in ("bos", "eos", "eot", "eom")}
    named = {role: tokens[index] for role, index in ids.items() if type(index) is int and 0 <= index < size}
    templates = {
        key.removeprefix("tokenizer.chat_template").lstrip(".") or "default": template
        for key, template in metadata.items()
        if key.startswith("tokenizer.chat_template") and isinstance(template, str)
    }
    ends = {token for role, token in named.items() if role != "bos"}.union(_ENDS_OF_TEXT)
    ends.update(tokens[index] for index in _items(own, "eos_token_ids", int) if 0 <= index < size)
    ends.update(*(group for group in _ENDS_OF_TURN if group[0] in templates.get("default", "")))
    if "<|return|>" in ends:  # For gpt-oss, this other token ends only one of a reply's messages.
        ends.discard("<|end|>")
    if "<|eot|>" in ends:  # So does this one for Muse Glimmer.
        ends.discard("<|eom|>")
    return GgufVocabulary(
        model=str(own.get("model")),
        pre_tokenizer=str(own.get("pre", "default")),
        tokens=tokens,
        types=types,
        scores=_items(own, "scores", float)[:size],
        merges=_items(own, "merges", str),
        bos_token=named.get("bos"),
        eos_token=named.get("eos"),
        end_tokens=[index for index, token in enumerate(tokens) if token in ends],
        add_bos=own.get("add_bos_token"),
        add_space=bool(own.get("add_space_prefix", True)),
        chat_templates=templates,
    )


def _items(own: Json, name: str, kind: type) -> list[Any]:
    """The items of an array all have one type, so the first speaks for them."""
    items = own.get(name) or []
    if not isinstance(items, list) or (items and type(items[0]) is not kind):
        raise malformed(_PREFIX + name, "of another type", f"an array of {kind.__name__}")
    return items
