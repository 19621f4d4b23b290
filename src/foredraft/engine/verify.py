"""The target's one pass of a step. Prompts, trees and particles each have a share of its rows, and of its logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from foredraft.drafters.grow.drafter import PassExtension
from foredraft.drafters.grow.sequences import Verified
from foredraft.engine.request import Request
from foredraft.models.decoder import Decoder
from foredraft.ops.arrays import Array
from foredraft.ops.launch import Handle
from foredraft.ops.row_arrays import RowArrays, join_rows, padded_states, replay_room


class States(NamedTuple):
    values: Array
    of_outputs: bool
    """Whether only the rows with logits have states. Otherwise every row has."""


class Layout(NamedTuple):
    """A share's rows, and what to do with their results."""

    rows: RowArrays
    free_slots: Array
    """For each sequence, the first slot that none of the rows takes."""
    accept: Callable[[Array, States | None], tuple[Any, Verified | None]]
    """Turns the logits into the outcome that the host reads, and picks out the states of the committed tokens."""
    whole_trees: bool = True
    """As in `RowArrays`."""


class Share(Protocol):
    """The input of the launch for one `Part`."""

    def lay_out(self, target: Decoder, drafted: Any) -> Layout:
        """`drafted` is the value of `Part.drafted`. This is array code."""


class Part(ABC):
    """Some requests of a step, which are decoded in the same way. It lasts until their tokens are committed."""

    requests: Sequence[Request]
    size: int
    """The number of its sequences, with any padding, which comes last."""
    drafted: Handle[Any] | None = None
    """The result of an earlier launch that the rows are made from."""
    gives_tokens = True
    """False if it only computes parts of prompts."""
    can_capture = False
    """Whether its share reads nothing on the host, and has one of few shapes."""

    @abstractmethod
    def share(self) -> Share: ...

    @abstractmethod
    def spans(self) -> list[tuple[int, int]]:
        """For each request, how many committed tokens the host knows the pass to reach, and the most that come before
        its first row."""

    @abstractmethod
    def commit(self, outcome: Any) -> None:
        """Give the requests their tokens. Any that has ended meanwhile must be left alone."""


class Launched(NamedTuple):
    outcomes: Handle[tuple[Any, ...]]
    """One for each part."""
    verified: Handle[Verified] | None


class TargetPass:
    def __init__(self, target: Decoder) -> None:
        self._target = target

    def launch(self, parts: Sequence[Part], extension: PassExtension | None = None) -> Launched:
        """Queue the pass with all that follows it on the device, and the copy of its outcomes to the host."""
        target, shares = self._target, tuple(part.share() for part in parts)
        outcomes, verified = target.backend.launch(
            self._run,
            shares,
            self._states(parts),
            extension and (extension, _speculating(parts)),
            *(part.drafted for part in parts),
            capture=all(part.can_capture for part in parts),
        )
        outcomes.prefetch()
        of_outputs = extension or target.gives_final_states
        gives_states = any(part.gives_tokens for part in parts) if of_outputs else target.gives_states
        return Launched(outcomes, verified if gives_states else None)

    def _states(self, parts: Sequence[Part]) -> tuple[Array, int] | None:
        """`RowArrays.states` and `most_replayed`, which are planned for the whole pass so that no two parts clash."""
        transient = self._target.cache.transient
        if not (transient and transient.size.states):
            return None
        spans = [span for part in parts for span in part.spans()]
        tables = [request.table.pages for part in parts for request in part.requests]
        plans = transient.plan_states(tables, [length for length, _ in spans])
        replayed = max(before - plan[0][0] for (_, before), plan in zip(spans, plans, strict=True))
        own = iter(plans)
        padded = [next(own) if index < len(part.requests) else [(0, 0)] for part in parts for index in range(part.size)]
        return padded_states(padded), replay_room(replayed)

    def _run(
        self,
        shares: Sequence[Share],
        states: tuple[Array, int] | None,
        extended: tuple[PassExtension, Array] | None,
        *drafted: Any,
    ) -> tuple[tuple[Any, ...], Verified | None]:
        target, xp = self._target, self._target.backend.arrays
        layouts = [share.lay_out(target, own) for share, own in zip(shares, drafted, strict=True)]
        whole_trees = all(layout.whole_trees for layout in layouts)
        rows = join_rows(xp, [layout.rows for layout in layouts])._replace(whole_trees=whole_trees)
        if states:
            rows = rows._replace(states=states[0], most_replayed=states[1])
        if extended:
            extension, speculating = extended
            first_slots = xp.where(speculating, xp.concat([layout.free_slots for layout in layouts]), -1)
            logits, *hidden = extension.forward(rows, first_slots)
        else:
            logits, *hidden = target.forward(rows)

        results, of_outputs, first_row, first_output = [], bool(extended) or target.gives_final_states, 0, 0
        for layout in layouts:
            own_rows = slice(first_row, first_row := first_row + len(layout.rows.tokens))
            outputs = slice(first_output, first_output := first_output + len(layout.rows.outputs))
            own_states = States(hidden[0][outputs if of_outputs else own_rows], of_outputs) if hidden else None
            results.append(layout.accept(logits[outputs], own_states))
        outcomes, verified = tuple(outcome for outcome, _ in results), [each for _, each in results if each]
        if len(verified) < 2:
            return outcomes, verified[0] if verified else None
        embeds = xp.concat([each.rows.input_embeds for each in verified])
        joined = join_rows(xp, [each.rows for each in verified])._replace(input_embeds=embeds)
        return outcomes, Verified(joined, xp.concat([each.seats for each in verified]))


def _speculating(parts: Sequence[Part]) -> Array:
    """For each sequence of the pass, whether its request takes drafts."""
    own = (
        [each.params.speculate for each in part.requests] + [False] * (part.size - len(part.requests)) for part in parts
    )
    return np.concatenate(list(own))
