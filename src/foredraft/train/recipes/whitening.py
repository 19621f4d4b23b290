"""Whitening of hidden states.

A few directions of a model's hidden states are far larger than the others. A matrix learns faster on whitened states,
and the whitening is folded into it on export, so inference never sees it.
"""

from collections.abc import Sequence

import torch

from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.teacher import Teacher

_DAMPING = 0.1
_ROWS_FOR_EACH_DIMENSION = 16


def reply_states(teacher: Teacher, layers: Sequence[int], entries: Sequence[Entry]) -> torch.Tensor:
    """Returns hidden states [layers, rows, hidden] from the first replies, enough to estimate their covariance."""
    states, wanted = [], _ROWS_FOR_EACH_DIMENSION * teacher.source.config.hidden_size
    for entry in entries:
        text = teacher.states.prepare([(entry, entry.length - 1)])()
        states.append(teacher.states_at(text[entry.reply_start - 1 :], layers))
        if sum(map(len, states)) > wanted:
            break
    return torch.stack(torch.cat(states).chunk(len(layers), 1))


def whitening(rows: torch.Tensor) -> torch.Tensor:
    """Returns the symmetric matrix [hidden, hidden] that scales `rows` to about unit variance in every direction.

    It is (C + 0.1 m I)^(-1/2), where C = rowsᵀ rows / len(rows) and m is the median eigenvalue of C.
    """
    rows = rows.float()
    values, eigenvectors = torch.linalg.eigh(rows.T @ rows / len(rows))
    middle = values.median().maximum(1e-6 * values[-1]).clamp_min(1e-20)
    scales = (values.clamp_min(0) / middle + _DAMPING).rsqrt() / middle.sqrt()
    return torch.as_tensor(eigenvectors * scales @ eigenvectors.T).cpu()


def inverse(whitenings: torch.Tensor) -> torch.Tensor:
    # `inv` is avoided because MKL's batched LU fails on large matrices once the number of threads has been set.
    return torch.as_tensor(torch.linalg.pinv(whitenings, rtol=0, hermitian=True))


def fold(matrix: torch.Tensor, whitenings: torch.Tensor) -> torch.Tensor:
    """Converts a `matrix` [outputs, n * hidden] on n whitened inputs into the same map on the raw inputs.

    `whitenings` is [n, hidden, hidden]. Passing their inverses converts the other way.
    """
    return (torch.stack(matrix.chunk(len(whitenings), 1)) @ whitenings).transpose(0, 1).flatten(1)
