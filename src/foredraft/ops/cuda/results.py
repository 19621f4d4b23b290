"""The results of a forward pass, which stay on the GPU. Tokens are sampled there, so logits rarely reach the host."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.ops.cuda.kernels import rank
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.logits import Draw, Floats, Ranking

_TRUNCATED_AT_ONCE = 32  # This many rows are sorted together. Sorting takes about 40 bytes for each logit.
_MASS_UNIT = 2**40  # Probabilities are scaled to integers, whose sum does not depend on the order of addition.


class CudaResults:
    """One result of a pass, [rows, width]. It is the `Source` behind an `OnDevice`."""

    def __init__(self, values: torch.Tensor, stream: Stream) -> None:
        self._values = values
        self._stream = stream

    def fetch(self, rows: slice) -> Floats:
        with self._stream.use():
            return self._values[rows].float().cpu().numpy()

    def gumbel_top_k(self, draws: Sequence[tuple[int, Draw]], width: int) -> list[Ranking]:
        count = max(draw.count for _, draw in draws)
        fields = [(draw.key, row, draw.temperature, draw.inverse_temperature, -np.inf) for row, draw in draws]
        truncated = [index for index, (_, draw) in enumerate(draws) if draw.truncates]
        with self._stream.use():
            packed = self._stream.upload(np.array(fields, rank.DRAW).view(np.int32).reshape(len(draws), -1))
            for start in range(0, len(truncated), _TRUNCATED_AT_ONCE):
                some = truncated[start : start + _TRUNCATED_AT_ONCE]
                indices, rows = self._stream.upload(np.array([some, [draws[each][0] for each in some]], np.int64))
                logits = self._values[:, :width].index_select(0, rows).float()
                thresholds = _thresholds(logits, [draws[each][1] for each in some], self._stream)
                packed.view(torch.float32)[:, -1].index_copy_(0, indices, thresholds)
            blocks = rank.rank_blocks(self._values, width, packed, count).cpu().numpy()
        return _merge(blocks, [draw for _, draw in draws], count)


def _thresholds(logits: torch.Tensor, draws: Sequence[Draw], stream: Stream) -> torch.Tensor:
    """For each row of `logits` [draws, vocabulary], the lowest logit that its min_p, top_k and top_p keep.

    The filters are applied in that order, as `sampling.filters.truncate` applies them on the host.
    """
    width = logits.shape[1]
    cuts = [(draw.temperature, draw.min_p, draw.top_k if 0 < draw.top_k < width else 0, draw.top_p) for draw in draws]
    temperature, min_p, top_k, top_p = stream.upload(np.array(cuts, np.float32).T.copy()).unbind()
    most = max(count or (width if mass < 1 else 1) for *_, count, mass in cuts)
    ordered = logits.topk(most).values

    def at(places: torch.Tensor) -> torch.Tensor:
        return ordered.gather(1, places.long().clamp(0, most - 1)[:, None])[:, 0]

    thresholds = ordered[:, 0] + temperature * min_p.log()
    thresholds = torch.where(top_k > 0, torch.maximum(thresholds, at(top_k - 1)), thresholds)
    if all(draw.top_p == 1 for draw in draws):
        return thresholds

    def masses(values: torch.Tensor) -> torch.Tensor:
        relative = ((values - ordered[:, :1]) / temperature[:, None]).exp().nan_to_num(0, 0)
        return (relative * (values >= thresholds[:, None]) * _MASS_UNIT).long()

    needed = top_p.double() * masses(logits).sum(1)
    last = (masses(ordered).cumsum(1) < needed[:, None]).sum(1)
    return torch.where(top_p < 1, torch.maximum(thresholds, at(last)), thresholds)


def _merge(blocks: Floats, draws: Sequence[Draw], count: int) -> list[Ranking]:
    """Combine the results of `rank_blocks` into each row's best tokens and their probabilities.

    The blocks are in order of token id and the sort is stable, so the lowest id wins a tie.
    """
    scores = blocks[:, :, 1 : 1 + count].reshape(len(draws), -1)
    tokens = blocks[:, :, 1 + count :].reshape(len(draws), -1)
    best = np.arange(len(draws))[:, None], (-scores).argsort(kind="stable")[:, :count]
    scores, ids = scores[best], tokens[best].astype(np.int64)
    inverse_temperatures = np.array([[draw.inverse_temperature] for draw in draws])
    with np.errstate(invalid="ignore"):  # A row in which every token is impossible gives NaN, and lists nothing.
        block_sums = blocks[:, :, 0] * np.exp((blocks[:, :, 1] - scores[:, :1]) * inverse_temperatures)
        probs = np.exp((scores - scores[:, :1]) * inverse_temperatures) / block_sums.sum(1, keepdims=True)
    lengths = [min(draw.count, found) for draw, found in zip(draws, (scores > -np.inf).sum(1).tolist(), strict=True)]
    rankings = zip(ids.tolist(), probs.tolist(), lengths, strict=True)
    return [(row_tokens[:length], row_probs[:length]) for row_tokens, row_probs, length in rankings]
