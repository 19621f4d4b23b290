"""The row budget: how many draft tokens to verify in a step, and how much time to spend on drafting them."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from foredraft.drafters.draft import Draft
from foredraft.drafters.grow.payoff import Numbers
from foredraft.engine.costs import Load
from foredraft.engine.scheduler import FIXED_DRAFT_ROWS


class Mode(Enum):
    """What a step drafts with. `engine.modes` chooses it."""

    PLAIN = auto()
    """Nothing but the tokens that a grammar forces."""
    MODEL = auto()
    """Only a model on the back end, which needs nothing from the host."""
    LOOKUP = auto()
    """Also lookup, or any other drafter on the host, which must have read the latest tokens."""


class StepBudget:
    """The budget under a fixed `draft_tokens`: everything is free, so each draft grows to its limits and is verified.

    It implements `drafters.grow.payoff.Prices`, and adds the methods that only the engine calls.
    """

    is_priced = False
    pass_seconds = 0.0
    """The predicted duration of the target's pass, with the draft tokens that were selected."""
    expected_accepted = 0.0
    """How many of those tokens should be accepted."""
    has_probed = False

    def __init__(self, mode: Mode = Mode.LOOKUP) -> None:
        self.mode = mode

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        return self.least_path_prob(_path_probs(drafts))

    def worth(self, drafts: Sequence[Draft]) -> float:
        return self.worth_of(_path_probs(drafts))

    def least_path_prob(self, path_probs: Numbers) -> float:
        return 0.0

    def worth_of(self, path_probs: Numbers) -> float:
        return float(path_probs.sum())

    def pass_price(self, rows: float) -> float:
        return 0.0

    def pass_prices(self, rows: NDArray[np.integer | np.floating]) -> Numbers:
        return np.zeros(len(rows))

    def may_probe(self, rows: int) -> bool:
        return False

    def charge(self, rows: int, seconds: float | None = None) -> None:
        pass

    def most_rows(self, drafts: int) -> int:
        """The most tokens that each of so many drafts may have verified, which bounds the memory for logits."""
        return max(1, FIXED_DRAFT_ROWS // max(1, drafts))

    def is_resting(self) -> bool:
        """Whether the drafter should not even be called."""
        return self.mode is Mode.PLAIN

    def finish_drafting(self, seconds: float) -> None:
        """Report how long the drafter took in all, with whatever it did between the passes that it charged."""

    def reserve(self, rows: int) -> None:
        """Note that the target's pass will have this many more rows, whatever is selected."""

    def surcharge(self, seconds: Callable[[int], float]) -> None:
        """Note that a pass of the target over n rows will take `seconds(n)` longer than usual."""

    def select(self, path_probs: Numbers) -> int:
        """How many rows to give the draft tokens with these probabilities, the likeliest first."""
        return int(np.count_nonzero(path_probs))

    def finish(self, seconds: float) -> None:
        """Report how long the target's pass took, or NaN. Those with a prefill are left out as not typical."""


class Planner:
    """Gives each step its budget. This base class knows no costs, and its budgets price nothing."""

    def begin(self, load: Load, rows: int, mode: Mode = Mode.LOOKUP, *, hidden_seconds: float = 0.0) -> StepBudget:
        """The budget of a pass that has `rows` rows without drafts, with time priced at this load.

        The first `hidden_seconds` of its drafting overlap with an earlier pass of the target.
        """
        return StepBudget(mode)

    def best_rate(self, load: Load, accuracy: float, *, overlapped: bool) -> float:
        """The tokens a second to expect from verifying a chain for each sequence at once, at their best depth."""
        return 0.0

    def age(self, load: Load) -> None:
        """Count a step at this load."""


def _path_probs(drafts: Sequence[Draft]) -> Numbers:
    return np.array([node.path_prob for draft in drafts if draft.draft_nodes for node in draft.best()])
