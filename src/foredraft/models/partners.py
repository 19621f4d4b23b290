"""Finds the small model that drafts for a large one, among the `draft_models` of its family.

A target is recognised by its architecture and vocabulary, so a fine-tune or a renamed folder finds its drafter too.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from foredraft.checkpoints.gguf.vocabulary import GgufVocabulary
from foredraft.models.families import FAMILIES
from foredraft.models.family import DraftModel
from foredraft.models.source import ModelSource

# A drafter runs several passes for each of the target's. Beyond this share of the target's size they cost too much.
_LARGEST_SHARE = 0.25


class SmallModel(NamedTuple):
    """What decides whether a small model is worth running, which is known before any of its files are fetched."""

    parameters: float
    layers: int
    translates: bool = False


Repays = Callable[[SmallModel], bool]


def is_worth_running(model: SmallModel, target: ModelSource, repays: Repays | None) -> bool:
    """Without `repays`, a pass is taken to cost in proportion to its parameters, as on a CPU."""
    return repays(model) if repays else model.parameters <= _LARGEST_SHARE * target.active_parameter_count


def find_partner(target: ModelSource, repays: Repays | None = None) -> str | None:
    """The hub name of a drafter worth running for this model. The caller still has to compare the tokenizers."""
    known = FAMILIES[target.config.architecture].draft_models
    partner = next((model for model in known if _fits(model, target)), None)
    if partner is None or not is_worth_running(SmallModel(partner.parameters, partner.layers), target, repays):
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
