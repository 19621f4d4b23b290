"""The interface between the engine and a drafter: what a drafter is given, and the hooks that it may override."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from foredraft.cache.table import PageTable
from foredraft.drafters.draft import Draft
from foredraft.drafters.loading.timing import Measure
from foredraft.ops.arrays import Floats
from foredraft.sampling.sampler import Sampler


@dataclass(eq=False)
class Context:
    """One sequence, as a drafter sees it. A drafter may keep state for it in a `WeakKeyDictionary`.

    The tokens and the page table are copies, so a drafter that overruns its time cannot disturb the engine.
    """

    tokens: list[int]
    """The prompt and the committed output. The list only ever grows."""
    table: PageTable
    """The sequence's KV cache pages. During a call, the drafter may use every slot from the last token's onwards."""
    sampler: Sampler
    reuses_prefix: bool = True
    """False if the request must not profit from the text of earlier requests."""
    prompt: Sequence[int] = ()
    """The tokens that the sequence began with. They are a `ChatPrompt` if the conversation behind them is known."""
    remaining: int | None = None
    """The most tokens that the reply may still have, if that is known."""
    scope: bytes | None = b""
    """The caller. Its text may serve only requests of the same scope, and with None, no other request at all."""
    seat: int = 0
    """A number that no other running sequence has."""
    in_flight: int = 0
    """The most tokens that a step has added which the host has not read. It is 0 in `propose`."""

    @property
    def prefix_scope(self) -> bytes | None:
        """The scope for pages of a drafter's own, which is None if they must not be found again."""
        return self.scope if self.reuses_prefix else None

    @property
    def free_slots(self) -> int:
        """How many cache slots the drafter may write to, counting the last committed token's."""
        return self.table.capacity - len(self.tokens) + 1


class FinishedText(list[int]):
    """The prompt and the reply of a finished request, with the `scope` of its context."""

    def __init__(self, tokens: Sequence[int], scope: bytes) -> None:
        super().__init__(tokens)
        self.scope = scope


@dataclass(frozen=True)
class VerifiedTokens:
    """The target's hidden states for consecutive committed tokens of one sequence."""

    context: Context
    pages: Sequence[int]
    start: int
    """The position of the first of the tokens."""
    states: Floats
    """[tokens, aux_hidden_layers * hidden]: the residual stream after each layer that the drafter asked for."""
    next_tokens: Sequence[int] = ()
    """The token that follows each of the tokens. The last one is missing if the request has ended with none."""


class Budget(Protocol):
    """The prices of rows and of drafter passes in this step.

    A price is in tokens: those that the engine would generate, on average, in the time that the work takes.
    """

    def min_path_prob(self, drafts: Sequence[Draft]) -> float:
        """The `path_prob` that a token added to these drafts would need in order to be verified."""

    def worth(self, drafts: Sequence[Draft]) -> float:
        """The expected number of accepted tokens in these drafts, less the price of the rows that verify them."""

    def pass_price(self, rows: float) -> float:
        """The price of one pass of the draft model over this many rows."""

    def may_probe(self, rows: int) -> bool:
        """Whether an unprofitable pass may run, to learn if the drafter has become useful. True uses the allowance."""

    def charge(self, rows: int, seconds: float) -> None:
        """Report a pass of the draft model and how long it took."""


class Drafter:
    """The base class of all drafters. It drafts nothing, which is plain decoding.

    If a hook that runs during a step raises an exception, the engine logs it and goes on without the drafts.
    """

    draft_kind: str | None = None
    """The key in `KINDS` of the draft model whose runner the constructor takes, for a class given as `method=`."""
    scratch_slots = 0
    """How many cache slots it wants beyond a sequence's end, if that is more than twice a draft's `max_rows`."""
    takes_forced = True
    """Whether its drafts may hold the tokens that a grammar forces."""

    @property
    def reads_tokens(self) -> bool:
        """Whether `propose` does anything. If not, the engine may draft before the host has the latest tokens."""
        return True

    @property
    def accuracy(self) -> float:
        """The recent acceptance rate of its first draft token. The engine uses it to decide whether to overlap."""
        return 0.0

    def time_passes(self, measure: Measure) -> None:
        """Called once at start-up, for a drafter that needs the cost of passes other than its model's usual one."""

    def read_prompts(self, contexts: Sequence[Context], budget: Budget) -> None:
        """In this step, the target prefills each of these sequences up to `table.num_computed_tokens`."""

    def propose(self, drafts: dict[Context, Draft], budget: Budget) -> None:
        """Add draft tokens to each sequence's empty draft. The engine then chooses which of them to verify."""

    def observe(self, verified: Sequence[VerifiedTokens]) -> None:
        """Receive the target's hidden states after each pass, for every request in it, if the kind asked for any."""

    def learn(self, draft: Draft, tokens: Sequence[int]) -> None:
        """The step committed `tokens` after the draft's root. By default this updates the draft's acceptance rates."""
        draft.learn(tokens)

    def remember_text(self, tokens: FinishedText) -> None:
        """A request has finished with this prompt and reply, and later requests of its scope may profit from them."""

    def forget(self) -> None:
        """Drop whatever it remembers of the text of earlier requests. `reset_prefix_cache` calls this."""
