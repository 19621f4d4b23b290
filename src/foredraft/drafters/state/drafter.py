"""Drafts with a model that predicts from hidden states. Those stay on the back end, from the target's pass onwards."""

from foredraft.drafters.grow.drafter import StepwiseDrafter
from foredraft.drafters.grow.growth import Growth
from foredraft.drafters.grow.payoff import INVERSE_TEMPERATURE
from foredraft.drafters.grow.sequences import Verified
from foredraft.drafters.lookup.drafter import LookupDrafter
from foredraft.drafters.state.model import StateModel
from foredraft.ops.arrays import Array
from foredraft.ops.tree import Candidates, Frontier


class StateDrafter(StepwiseDrafter):
    """A node's children are the model's likeliest tokens after it, under the request's own sampling noise.

    The model never lags: it takes in every pass of the target, and a request gets no draft before its first pass.
    """

    def __init__(self, model: StateModel, *, width: int = 1, lookup: LookupDrafter | None = None) -> None:
        super().__init__(model.backend, model.vocab_size, width=width, lookup=lookup)
        self.model = model

    def open_seats(self, count: int) -> None:
        self._root_states = self.backend.arrays.full((count, self.model.state_width), 0.0)

    def absorb(self, verified: Verified) -> tuple[()]:
        self._root_states[verified.seats] = self.model.absorb(verified.rows._replace(transient_tables=None))
        return ()

    def fill(self, growth: Growth, inputs: None) -> None:
        predicted: list[Array] = []  # each level's states

        def predict(frontier: Frontier) -> Candidates:
            if predicted:
                states = growth.xp.concat(predicted)[frontier.parent_outputs]
            else:
                states = self._root_states[growth.sequences.seats[frontier.requests]]
            rows = self.model.own_rows(growth.rows(frontier))._replace(input_embeds=states)
            growth.charge(len(states))
            logits, vocabulary, states = self.model.predict(rows)
            predicted.append(states)
            return Candidates(*growth.top_k(logits, frontier, self.width, INVERSE_TEMPERATURE, vocabulary))

        growth.grow(predict)

    def forget(self) -> None:
        super().forget()
        self.model.forget()
