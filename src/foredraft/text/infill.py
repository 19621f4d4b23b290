"""Prompts that ask a code model to fill in the middle (Bavarian et al., arXiv 2207.14255)."""

from typing import NamedTuple

from foredraft.errors import ForedraftError
from foredraft.text.tokenizer import Tokenizer

# Each family's prompt, as its marker tokens around the two texts.
_PREFIX, _SUFFIX = "prefix", "suffix"
_LAYOUTS = (
    ("<|fim_prefix|>", _PREFIX, "<|fim_suffix|>", _SUFFIX, "<|fim_middle|>"),  # Qwen, Granite 4 and CodeGemma
    ("<fim_prefix>", _PREFIX, "<fim_suffix>", _SUFFIX, "<fim_middle>"),  # StarCoder and Granite 3
    ("<｜fim▁begin｜>", _PREFIX, "<｜fim▁hole｜>", _SUFFIX, "<｜fim▁end｜>"),  # DeepSeek  # noqa: RUF001
    ("▁<PRE>", _PREFIX, "▁<SUF>", _SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", _SUFFIX, "[PREFIX]", _PREFIX),  # Codestral
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<fim_pad>", "<file_sep>", "▁<EOT>")


class Infill(NamedTuple):
    prompt: list[int]
    end_tokens: list[int]
    """The tokens with which the model ends the middle, beside its usual ones."""


def encode_infill(tokenizer: Tokenizer, prefix: str, suffix: str, limit: int) -> Infill:
    texts = {_PREFIX: prefix, _SUFFIX: suffix}
    for layout in _LAYOUTS:
        markers = {
            part: token for part in layout if part not in texts and (token := tokenizer.token_id(part)) is not None
        }
        if len(markers) + len(texts) == len(layout):
            prompt = tokenizer.start_tokens()
            for part in layout:
                prompt += tokenizer.encode_fragment(texts[part], limit) if part in texts else [markers[part]]
            ends = (token for token in map(tokenizer.token_id, _ENDS) if token is not None)
            return Infill(prompt, [*ends, *markers.values()])
    raise ForedraftError(f"{tokenizer.name} has no fill-in-the-middle tokens; leave suffix out, or use a code model.")
