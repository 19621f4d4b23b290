"""Reads draft vocabularies. A drafter whose head covers only some tokens has the token id of each of its outputs."""

import numpy as np
from numpy.typing import NDArray

from foredraft.checkpoints.files import SHORTLIST, read_json
from foredraft.checkpoints.safetensors import Checkpoint
from foredraft.errors import ForedraftError
from foredraft.models.source import ModelFiles

DraftVocab = NDArray[np.int64]
"""[outputs of the head]: the token id of each."""

D2T = "d2t"


def read_d2t(files: ModelFiles, checkpoint: Checkpoint, size: int) -> DraftVocab:
    """The tokens of a head that was trained with only `size` outputs.

    In safetensors, `d2t` holds what to add to each output's index to get its token. In GGUF it holds the tokens.
    """
    return checkpoint.read_integers(D2T, size) + (0 if files.gguf else np.arange(size))


def is_within(tokens: DraftVocab, vocab_size: int) -> bool:
    return bool(0 <= tokens.min() <= tokens.max() < vocab_size)


def read_shortlist(files: ModelFiles, vocab_size: int) -> DraftVocab | None:
    """The tokens that may be drafted, if the checkpoint lists them. Only their rows of the target's head are loaded."""
    if not (path := files.folder / SHORTLIST).is_file():
        return None
    tokens = read_json(path).get("tokens")
    if not isinstance(tokens, list) or not tokens or not all(type(t) is int and 0 <= t < vocab_size for t in tokens):
        raise ForedraftError(f"{path} does not list token ids; delete it to draft from the whole vocabulary.")
    return np.array(sorted(set(tokens)), np.int64)  # np.unique would import numpy.ma, which slows start-up.
