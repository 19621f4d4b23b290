"""Finds the small model that drafts for a large one, among the `draft_models` of its family.

A target is recognised by its architecture and vocabulary, so a fine-tune or a renamed folder finds its drafter too.
"""

from pathlib import Path

from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.models.families import FAMILIES
from foredraft.models.family import DraftModel
from foredraft.models.source import ModelSource

# A drafter runs several passes for each of the target's. Beyond this share of the target's size they cost too much.
LARGEST_SHARE = 0.25


def find_partner(target: ModelSource) -> str | None:
    """The hub name of a drafter worth running for this model. The caller still has to compare the tokenizers."""
    known = FAMILIES[target.config.architecture].draft_models
    partner = next((model for model in known if _fits(model, target)), None)
    if partner is None or partner.parameters > LARGEST_SHARE * target.active_parameter_count:
        return None
    return partner.instruct if partner.end_of_turn in target.config.eos_token_ids else partner.base


def _fits(model: DraftModel, target: ModelSource) -> bool:
    return (
        target.config.vocab_size in model.vocab_sizes
        and model.hidden_size in (None, target.config.hidden_size)
        and model.word in Path(target.name).name.lower()
        and (not model.token or _has_token(target.vocabulary, model.token))
    )


def _has_token(vocabulary: Path | GgufVocabulary, token: str) -> bool:
    if isinstance(vocabulary, GgufVocabulary):
        return token in vocabulary.tokens
    paths = (vocabulary / "added_tokens.json", vocabulary / "tokenizer.json")
    return any(path.is_file() and f'"{token}"'.encode() in path.read_bytes() for path in paths)
