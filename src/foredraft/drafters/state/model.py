"""What EAGLE-3, MTP heads and assistants have in common: a node's row reads the state predicted at its parent."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from foredraft.ops.arrays import Array
from foredraft.ops.protocol import Backend
from foredraft.ops.row_arrays import RowArrays


class Prediction(NamedTuple):
    logits: Array
    """[rows, width]"""
    vocabulary: Array | None
    """[width] or [rows, width]: the token of each logit, or -1 for one to ignore. None stands for all tokens."""
    states: Array
    """[rows, state_width]: what each row's children read."""


class StateModel(ABC):
    """A model that is ready to run. All its methods but `forget` are array code, for the work of a launch.

    By default it has a KV cache with the target's page ids, whose slot t is made from the target's hidden states at t
    and from token t + 1. The last slot of a page therefore depends on the first token of the next page, which is why
    such a kind asks for `Needs.lookahead`.
    """

    def __init__(self, backend: Backend, vocab_size: int, state_width: int) -> None:
        self.backend = backend
        self.vocab_size = vocab_size
        self.state_width = state_width

    @abstractmethod
    def absorb(self, rows: RowArrays) -> Array:
        """Take in `Verified.rows`, and return [outputs, state_width]: the state that each next root reads."""

    @abstractmethod
    def predict(self, rows: RowArrays) -> Prediction:
        """Run one pass over rows whose `input_embeds` are their states."""

    def own_rows(self, rows: RowArrays) -> RowArrays:
        """Turn `Growth.rows` into this model's, in which every token comes one position earlier.

        `absorb` has written the root's key and value to a slot that may lie in a shared page. The root's row reads them
        there, and nothing reads the slot that it writes.
        """
        positions = self.backend.arrays.maximum(rows.positions - 1, 0)  # Padding has a sequence of one token.
        return rows._replace(positions=positions, prefixes=rows.prefixes - 1, transient_tables=None)

    def forget(self) -> None:  # noqa: B027
        """Drop whatever it remembers of the text of earlier requests."""


def timed(make: Callable[[int], StateModel]) -> Callable[[int], Callable[[RowArrays], object]]:
    """`TimedPass.prepare`, given a function that makes the model with a scratch KV cache of so many pages."""

    def prepare(pages: int) -> Callable[[RowArrays], object]:
        model = make(pages)
        xp = model.backend.arrays
        return lambda rows: model.predict(
            rows._replace(input_embeds=xp.full((len(rows.tokens), model.state_width), 1.0))
        )

    return prepare
