"""A pass's results, left on the GPU. Tokens are drawn there, so that as a rule only their ids cross to the host."""

from collections.abc import Sequence

import numpy as np
import torch

from foredraft.ops.cuda.kernels.rank import rank_blocks
from foredraft.ops.cuda.stream import Stream
from foredraft.ops.logits import Draw, Floats, Ranking

_TRUNCATED_AT_ONCE = 32  # rows, since sorting one takes about 40 bytes a logit
_MASS_UNIT = 2**40  # masses are added as integers, whose sum has no order


class CudaResults:
    def __init__(self, values: torch.Tensor, stream: Stream) -> None:
        self._values = values
        self._stream = stream

    def fetch(self, rows: slice) -> Floats:
        with self._stream.use():
            return self._values[rows].float().cpu().numpy()

    def gumbel_top_k(self, draws: Sequence[tuple[int, Draw]], width: int) -> list[Ranking]:
        count = max(draw.count for _, draw in draws)
        integers = np.array([(row, draw.key) for row, draw in draws], np.uint64).view(np.int64)
        numbers = np.array([(draw.temperature, draw.inverse_temperature, -np.inf) for _, draw in draws], np.float32)
        cut = [place for place, (_, draw) in enumerate(draws) if draw.truncates]
        with self._stream.use():
            (rows, keys), settings = self._stream.upload(integers.T.copy()), self._stream.upload(numbers)
            for start in range(0, len(cut), _TRUNCATED_AT_ONCE):
                some = cut[start : start + _TRUNCATED_AT_ONCE]
                places = self._stream.upload(np.array(some, np.int64))
                logits = self._values[:, :width].index_select(0, rows[places]).float()
                settings[:, 2].index_copy_(0, places, _floors(logits, [draws[each][1] for each in some], self._stream))
            blocks = rank_blocks(self._values, width, rows, keys, settings, count).cpu().numpy()
        return _merge(blocks, [draw for _, draw in draws], count)


def _floors(logits: torch.Tensor, draws: Sequence[Draw], stream: Stream) -> torch.Tensor:
    """Each row's lowest logit that `filters.truncate` would keep."""
    width = logits.shape[1]
    cuts = [(draw.temperature, draw.min_p, draw.top_k if 0 < draw.top_k < width else 0, draw.top_p) for draw in draws]
    temperature, min_p, top_k, top_p = stream.upload(np.array(cuts, np.float32).T.copy()).unbind()
    most = max(count or (width if share < 1 else 1) for *_, count, share in cuts)
    ordered = logits.topk(most).values

    def at(places: torch.Tensor) -> torch.Tensor:
        return ordered.gather(1, places.long().clamp(0, most - 1)[:, None])[:, 0]

    floors = ordered[:, 0] + temperature * min_p.log()
    floors = torch.where(top_k > 0, torch.maximum(floors, at(top_k - 1)), floors)
    if all(draw.top_p == 1 for draw in draws):
        return floors

    def masses(values: torch.Tensor) -> torch.Tensor:
        relative = ((values - ordered[:, :1]) / temperature[:, None]).exp().nan_to_num(0, 0)
        return (relative * (values >= floors[:, None]) * _MASS_UNIT).long()

    needed = top_p.double() * masses(logits).sum(1)
    last = (masses(ordered).cumsum(1) < needed[:, None]).sum(1)
    return torch.where(top_p < 1, torch.maximum(floors, at(last)), floors)


def _merge(blocks: Floats, draws: Sequence[Draw], count: int) -> list[Ranking]:
    """From each block's best tokens to each row's. Blocks are in the order of their ids, which settles ties."""
    scores, tokens = (part.reshape(len(draws), -1) for part in np.split(blocks[:, :, 1:], 2, -1))
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    scores, tokens = np.take_along_axis(scores, order, 1), np.take_along_axis(tokens, order, 1).astype(int)
    sharpness = np.array([[draw.inverse_temperature] for draw in draws])
    with np.errstate(invalid="ignore"):  # in a row with no token to list
        totals = (blocks[:, :, 0] * np.exp((blocks[:, :, 1] - scores[:, :1]) * sharpness)).sum(1, keepdims=True)
        shares = np.exp((scores - scores[:, :1]) * sharpness) / totals
    listed = [min(draw.count, found) for draw, found in zip(draws, (scores > -np.inf).sum(1).tolist(), strict=True)]
    return [(own[:end].tolist(), its[:end].tolist()) for own, its, end in zip(tokens, shares, listed, strict=True)]
