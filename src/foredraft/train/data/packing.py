"""Packs the lanes of a batch into tensors of fixed shape, in a thread that works while the device trains."""

import random
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from foredraft.train.data.batches import Batches, Lane
from foredraft.train.data.states import TargetStates

# In this share of the texts, the start of the prompt is moved up to so many positions back. That prepares the drafter
# for contexts longer than any in the corpus.
_FAR_SHARE, _FARTHEST = 0.3, 6000
_SIZES_PER_DOUBLING = 8


class Batch(NamedTuple):
    """Each lane holds its texts one after another, and then padding. A place is an index along a lane.

    A block sees the places from its start up to its anchor, which it leaves out. Its slots stand for the places from
    its anchor on, as far as its end. An anchor that is padding has all three at 0.
    """

    states: torch.Tensor
    """[lanes, length, layers * hidden]: the target's hidden states. That of a text's last token means nothing."""
    tokens: torch.Tensor
    positions: torch.Tensor
    """[lanes, length], as are the tokens: the positions for RoPE."""
    starts: torch.Tensor
    anchors: torch.Tensor
    ends: torch.Tensor
    """[lanes, anchors], as are the starts and the anchors."""
    label_rows: torch.Tensor
    """[labels]: the indices into lanes * length of the hidden states that predict some slot, each listed once."""
    labels: torch.Tensor
    """[lanes * anchors, block size - 1]: for each slot after the anchor, the index of its entry in `label_rows`."""

    def context(self, most: int | None = None) -> torch.Tensor:
        """Returns whether each block sees each place, as [lanes, anchors, length]. `most` keeps only the latest."""
        places = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        starts = self.starts if most is None else self.starts.maximum(self.anchors - most)
        return (starts[..., None] <= places) & (places < self.anchors[..., None])


def pack(
    lanes: Sequence[Lane],
    shape: tuple[int, int],
    block_size: int,
    states: TargetStates,
    far: random.Random | None = None,
) -> Callable[[], Batch]:
    """Does the host's work for a batch with room for `shape` lanes and anchors. The result queues the device's work.

    Without the generator `far`, every token keeps its own position.
    """
    lengths = [[min(piece.anchors[-1] + block_size, piece.entry.length) for piece in lane] for lane in lanes]
    length = _bucket(max(map(sum, lengths)))
    rows, tokens, positions = np.zeros((3, shape[0], length), np.int64)
    starts, anchors, ends = np.zeros((3, *shape), np.int64)
    texts, first_row = [], 0
    for index, lane in enumerate(lanes):
        start = first_block = 0
        for piece, size in zip(lane, lengths[index], strict=True):
            text = np.s_[index, start : start + size]
            blocks = np.s_[index, first_block : first_block + len(piece.anchors)]
            tokens[text], positions[text] = piece.entry.tokens()[:size], np.arange(size)
            if far and far.random() < _FAR_SHARE:
                positions[text][: far.randrange(piece.entry.reply_start)] -= int(_FARTHEST * far.random() ** 2)
            rows[text][:-1] = first_row + np.arange(size - 1)
            starts[blocks], anchors[blocks], ends[blocks] = start, start + np.array(piece.anchors), start + size
            texts.append((piece.entry, size - 1))
            start, first_block, first_row = start + size, first_block + len(piece.anchors), first_row + size - 1

    predicting = np.minimum(anchors[..., None] + np.arange(block_size - 1), np.maximum(ends - 2, 0)[..., None])
    label_rows, labels = np.unique(predicting + length * np.arange(shape[0])[:, None, None], return_inverse=True)
    label_rows = np.resize(label_rows, _bucket(len(label_rows)))
    arrays = rows, tokens, positions, starts, anchors, ends, label_rows, labels.reshape(-1, block_size - 1)
    read_states = states.prepare(texts)

    def upload() -> Batch:
        flat = read_states()
        rows, *others = (_upload(torch.from_numpy(array), flat.device) for array in arrays)
        return Batch(torch.nn.functional.embedding(rows, flat), *others)

    return upload


def load_ahead(
    batches: Batches, first: int, stride: int, block_size: int, states: TargetStates, seed: int
) -> Generator[Batch, None, None]:
    """Yields every `stride`-th batch from number `first` on. Each is packed while the one before it is in use."""

    def prepare(number: int) -> Callable[[], Batch]:
        shape = batches.lanes, batches.lane_anchors
        return pack(batches[number], shape, block_size, states, random.Random(f"{seed} {number}"))

    with ThreadPoolExecutor(1, "foredraft-batches") as thread:
        # A second team of OpenMP threads would make the first sleep between operations, which costs a CPU a tenth of
        # its speed. Setting the loader's number also sets the default for new threads, so that is then put back.
        threads = thread.submit(torch.get_num_threads).result()
        thread.submit(torch.set_num_threads, 1).result()
        torch.set_num_threads(threads)
        ahead = thread.submit(prepare, first)
        for number in count(first + stride, stride):
            ready, ahead = ahead, thread.submit(prepare, number)
            yield ready.result()()


def _bucket(size: int) -> int:
    """Rounds a size up to one of few, so that kernels and blocks of memory serve many steps."""
    return size + -size % max(_SIZES_PER_DOUBLING, (1 << size.bit_length() - 1) // _SIZES_PER_DOUBLING)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy from memory that is not pinned could make the host wait for the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
