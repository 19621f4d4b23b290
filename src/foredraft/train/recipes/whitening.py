"""A few directions of a model's states dwarf the others. Matrices learn faster once those are evened out."""

from collections.abc import Sequence

import torch

from foredraft.train.data.corpus import Entry
from foredraft.train.recipes.teacher import Teacher

_DAMPING = 0.1
_ROWS_FOR_EACH_DIMENSION = 16


def reply_states(teacher: Teacher, layers: Sequence[int], entries: Sequence[Entry]) -> torch.Tensor:
    """[layers, rows, hidden], with enough rows to go by."""
    states, wanted = [], _ROWS_FOR_EACH_DIMENSION * teacher.source.config.hidden_size
    for entry in entries:
        sample = entry.read()
        states.append(teacher.states_at(sample.states[sample.reply_start - 1 :], layers))
        if sum(map(len, states)) > wanted:
            break
    return torch.stack(torch.cat(states).chunk(len(layers), 1))


def whitening(rows: torch.Tensor) -> torch.Tensor:
    """The symmetric matrix that gives these rows a spread of about 1 in every direction."""
    rows = rows.float().cpu()
    values, eigenvectors = torch.linalg.eigh(rows.T @ rows / len(rows))
    middle = values.median().maximum(1e-6 * values[-1]).clamp_min(1e-20)
    scales = (values.clamp_min(0) / middle + _DAMPING).rsqrt() / middle.sqrt()
    return torch.as_tensor(eigenvectors * scales @ eigenvectors.T)


def inverse(whitenings: torch.Tensor) -> torch.Tensor:
    # Not `inv`: MKL's batched LU fails on large matrices once the number of threads has been set.
    return torch.as_tensor(torch.linalg.pinv(whitenings, rtol=0, hermitian=True))


def fold(matrix: torch.Tensor, whitenings: torch.Tensor) -> torch.Tensor:
    """From a matrix on several whitened inputs, side by side, to one on the inputs themselves."""
    return (torch.stack(matrix.chunk(len(whitenings), 1)) @ whitenings).transpose(0, 1).flatten(1)
