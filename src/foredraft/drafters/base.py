"""What a drafter is given, and what it must do."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from foredraft.cache.pages import PageTable
from foredraft.drafters.draft import Draft
from foredraft.ops.protocol import Floats
from foredraft.sampling.sampler import Sampler


@dataclass(eq=False)
class Context:
    """A sequence, as drafters see it. They may keep state for it under a weak reference.

    The tokens and the table are copies, so a drafter that overruns its time cannot disturb the engine.
    """

    tokens: list[int]
    """The prompt and the committed reply. It only ever grows."""
    table: PageTable
    """Slots from the newest token's up to the capacity are the drafter's to use during the call."""
    sampler: Sampler

    @property
    def free_slots(self) -> int:
        """For the drafter's own rows, from the newest token's slot on."""
        return self.table.capacity - len(self.tokens) + 1


@dataclass(frozen=True)
class VerifiedTokens:
    """Committed tokens of one sequence that the target has just read."""

    context: Context
    pages: Sequence[int]
    start: int
    states: Floats
    """[tokens, taps * hidden]: the target's, at the drafter's taps."""


class Budget(Protocol):
    """What rows and drafter passes cost in this step, in tokens that the time could otherwise have made."""

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        """The score that one more guess would have to beat to be verified."""

    def worth(self, drafts: Sequence[Draft]) -> float:
        """The tokens that the guesses should bring, less the price of the rows that they would get."""

    def pass_price(self, rows: float) -> float:
        """The price of one drafter pass."""

    def may_probe(self, rows: int) -> bool:
        """Whether to spend a pass that does not pay, to learn if the drafter has become useful. True spends it."""

    def charge(self, rows: int, seconds: float) -> None:
        """Report a drafter pass."""


class Drafter:
    """Guesses nothing, which is plain decoding. Other drafters override what they need."""

    draft_kind: str | None = None
    """The kind of draft model that the constructor takes, if any."""
    scratch_slots = 0
    """How many slots it would like beyond a sequence's end, if that is more than twice its draft's rows."""
    takes_forced = True
    """Whether its drafts may hold the tokens that a grammar forces."""

    @property
    def accuracy(self) -> float:
        """How often the first guess of a pass has lately been right."""
        return 0.0

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """In this step the target reads these prompts up to `table.filled`."""

    def observe(self, all_verified: Sequence[VerifiedTokens]) -> None:
        """Called after each pass of a target that has taps, for every request in it, drafted or not."""

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        """Add guesses to each sequence's empty draft. The engine then chooses which of them to verify."""

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """The step committed these tokens after the draft's root."""
        draft.learn(tokens)


Passage = VerifiedTokens  # Released name.
