"""The `Distributions` of a GPU."""

from dataclasses import dataclass
from functools import cached_property

import torch

from foredraft.ops.cuda.kernels.rank import Ranks, rank
from foredraft.sampling.protocol import Ranked


@dataclass
class DeviceDistributions:
    logits: torch.Tensor
    """[rows, width], after every setting that changes single logits."""
    vocabulary: torch.Tensor | None
    """Each logit's token, if the columns are not the tokens. Only `top_k` may then be used."""
    floors: torch.Tensor | None
    """[rows]: the lowest logit that truncation keeps."""
    keys: torch.Tensor
    temperatures: torch.Tensor

    def top_k(self, rows: torch.Tensor | None, count: int, inverse_temperature: float) -> Ranked:
        """Without `rows`, it answers for all of them."""
        keys, temperatures = (each if rows is None else each[rows] for each in (self.keys, self.temperatures))
        ranks = self._rank(rows, keys, temperatures, torch.full_like(temperatures, inverse_temperature), count)
        return Ranked(ranks.tokens, ranks.probs)

    def draw(
        self, rows: torch.Tensor, keys: torch.Tensor | None = None, powers: torch.Tensor | None = None
    ) -> torch.Tensor:
        temperatures = self.temperatures[rows] if powers is None else self.temperatures[rows] / powers.float()
        keys = self.keys[rows] if keys is None else keys.expand(rows.shape)
        return self._rank(rows, keys, temperatures, temperatures, 1).tokens[..., 0]

    def draw_among(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        logprobs, ones = self.logprob(rows[:, None], tokens), torch.ones_like(rows, dtype=torch.float32)
        return rank(logprobs.contiguous(), self.keys[rows], ones, ones, 1, vocabulary=tokens.contiguous()).tokens[:, 0]

    def logprob(self, rows: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        (best, best_logprobs), logits = self._best, self.logits[rows, tokens].float()
        is_possible = (rows >= 0) & (tokens >= 0) & (logits >= (-3e38 if self.floors is None else self.floors[rows]))
        return torch.where(
            is_possible, (logits - best[rows]) / self.temperatures[rows] + best_logprobs[rows], -torch.inf
        )

    def log_power_sum(self, rows: torch.Tensor, powers: torch.Tensor) -> torch.Tensor:
        rows, powers = torch.where(powers == 1, -1, rows), powers.float()
        inverses = powers / self.temperatures[rows]
        probs = self._rank(rows, rows, torch.zeros_like(inverses), inverses, 1).probs[..., 0]
        return torch.where(probs > 0, powers * self._best[1][rows] - probs.log(), 0)

    @cached_property
    def _best(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's highest logit, and its log-probability."""
        ranks = self._rank(None, self.keys, torch.zeros_like(self.temperatures), 1 / self.temperatures, 1)
        return ranks.scores[:, 0], ranks.probs[:, 0].log()

    def _rank(
        self,
        rows: torch.Tensor | None,
        keys: torch.Tensor,
        temperatures: torch.Tensor,
        inverse_temperatures: torch.Tensor,
        count: int,
    ) -> Ranks:
        """`rank` for arguments of any one shape."""
        shape, rows = (*keys.shape, count), rows if rows is None else _flat(rows)
        draws = _flat(keys), _flat(temperatures), _flat(inverse_temperatures)
        ranks = rank(self.logits, *draws, count, rows=rows, floors=self.floors, vocabulary=self.vocabulary)
        return Ranks(*(each.view(shape) for each in ranks))


def _flat(values: torch.Tensor) -> torch.Tensor:
    return values.contiguous().view(-1)
