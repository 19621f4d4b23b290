"""Which small model drafts for which large one.

A family is recognised by its architecture and vocabulary, so a fine-tune or a renamed folder finds its partner too.
"""

from dataclasses import dataclass
from pathlib import Path

from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.models.source import ModelSource

# A drafter runs several passes for each of the target's. Beyond this share of the target's size they cost too much.
_LARGEST_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class _Partner:
    base: str
    instruct: str
    parameters: float
    architecture: str
    vocab_sizes: range
    """From the tokenizer's size to the most that it is padded to."""
    end_of_turn: int
    """The token at which the family's instruction-tuned models stop, and its base models do not."""
    hidden_size: int | None = None
    """Tells the family from others with a vocabulary of the same size."""
    token: str = ""
    """A token that the family has and its forerunner lacks."""
    word: str = ""
    """Part of the name, where nothing in the files tells families apart."""

    def fits(self, target: ModelSource) -> bool:
        config = target.config
        return (
            config.architecture == self.architecture
            and config.vocab_size in self.vocab_sizes
            and self.hidden_size in (None, config.hidden_size)
            and self.word in Path(target.name).name.lower()
            and (not self.token or _has_token(target.vocabulary, self.token))
        )


def _qwen2(base: str, *, token: str = "", word: str = "") -> _Partner:
    return _Partner(
        base=base,
        instruct=f"{base}-Instruct",
        parameters=494e6,
        architecture="qwen2",
        vocab_sizes=range(151_646, 152_065),
        end_of_turn=151_645,
        token=token,
        word=word,
    )


# The first that fits is taken.
_PARTNERS = (
    _Partner(
        base="HuggingFaceTB/SmolLM2-135M",
        instruct="HuggingFaceTB/SmolLM2-135M-Instruct",
        parameters=135e6,
        architecture="llama",
        vocab_sizes=range(49_152, 49_281),
        end_of_turn=2,
        hidden_size=2048,
    ),
    _Partner(
        base="meta-llama/Llama-3.2-1B",
        instruct="meta-llama/Llama-3.2-1B-Instruct",
        parameters=1236e6,
        architecture="llama",
        vocab_sizes=range(128_256, 128_513),
        end_of_turn=128_009,
    ),
    _qwen2("Qwen/Qwen2.5-Coder-0.5B", token="<tool_call>", word="coder"),
    _qwen2("Qwen/Qwen2.5-0.5B", token="<tool_call>"),
    _qwen2("Qwen/Qwen2-0.5B"),
    _Partner(
        base="Qwen/Qwen3-0.6B-Base",
        instruct="Qwen/Qwen3-0.6B",
        parameters=596e6,
        architecture="qwen3",
        vocab_sizes=range(151_669, 152_065),
        end_of_turn=151_645,
    ),
)


def find_partner(source: ModelSource) -> str | None:
    """The hub name of a drafter worth running for this model. The caller still has to compare the tokenizers."""
    partner = next((partner for partner in _PARTNERS if partner.fits(source)), None)
    if partner is None or partner.parameters > _LARGEST_SHARE * source.config.parameter_count:
        return None
    return partner.instruct if partner.end_of_turn in source.config.eos_token_ids else partner.base


def _has_token(vocabulary: Path | GgufVocabulary, token: str) -> bool:
    if isinstance(vocabulary, GgufVocabulary):
        return token in vocabulary.tokens
    paths = (vocabulary / "added_tokens.json", vocabulary / "tokenizer.json")
    return any(path.is_file() and f'"{token}"'.encode() in path.read_bytes() for path in paths)
