"""Which anchors a step gets, and how they are packed."""

import random
from dataclasses import dataclass
from itertools import islice

import pytest
import torch
from packed import GivenStates

from foredraft.train.data.batches import Batches
from foredraft.train.data.packing import load_ahead


@dataclass(frozen=True)
class Numbered:
    """An entry whose tokens say whose they are, and where."""

    number: int
    reply_start: int
    reply_length: int

    @property
    def length(self):
        return self.reply_start + self.reply_length

    def tokens(self):
        return 10_000 * self.number + torch.arange(self.length)


STATES = GivenStates(lambda entry: entry.tokens()[:, None].double())


def corpus(count, longest_prompt, longest_reply):
    draw = random.Random(0).randint
    return [Numbered(number, draw(1, longest_prompt), draw(2, longest_reply)) for number in range(1, count + 1)]


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize(
    ("entries", "blocks"),
    [(corpus(60, 90, 250), 200), (corpus(1, 9, 40), 384), (corpus(9, 9, 9), 1), (corpus(200, 900, 3), 96)],
    ids=["usual", "one reply", "one block", "short replies"],
)
def test_an_epoch_has_every_anchor_once_with_its_own_context_and_labels(entries, blocks, processes):
    batches, seen = Batches(entries, blocks, "seed"), []
    for process in range(processes):
        taken = len(range(process, len(batches), processes))
        for batch in islice(load_ahead(batches, len(batches) + process, processes, 4, STATES, 0), taken):
            assert batch.anchors.shape == (batches.lanes, batches.lane_anchors)
            assert batch.tokens.shape[1] <= 1.2 * max(8 * batches.lane_anchors, *(each.length for each in entries)) + 99
            labels = batch.states.flatten()[batch.label_rows][batch.labels].view(*batch.anchors.shape, 3)
            for lane, block in (batch.ends > 0).nonzero().tolist():
                start, anchor, end = (int(each[lane, block]) for each in (batch.starts, batch.anchors, batch.ends))
                seen.append(divmod(token := int(batch.tokens[lane, anchor]), 10_000))
                context = torch.arange(token - seen[-1][1], token)
                assert torch.equal(batch.states[lane, start:anchor, 0].long(), context)
                slots = min(4, entries[seen[-1][0] - 1].length - seen[-1][1])
                assert min(4, end - anchor) == slots
                assert labels[lane, block, : slots - 1].tolist() == list(range(token, token + slots - 1))
                assert batch.positions[lane, anchor] == seen[-1][1]
    everything = [(entry.number, place) for entry in entries for place in range(entry.reply_start, entry.length - 1)]
    assert sorted(seen) == everything
    assert sum(map(batches.anchors, range(len(batches)))) == batches.epoch_anchors == len(everything)


def test_batches_have_few_shapes_and_little_padding():
    batches = Batches(corpus(2000, 300, 256), 384, "seed")
    loaded = list(islice(load_ahead(batches, 0, 1, 6, STATES, 0), 200))
    assert len({batch.tokens.shape for batch in loaded}) < 24
    assert batches.epoch_anchors > 0.97 * 384 * len(batches)
    assert torch.cat([batch.tokens.flatten() > 0 for batch in loaded]).float().mean() > 0.9
    assert 0.6 < torch.tensor([(batch.positions < 0).any() for batch in loaded]).float().mean() < 1
    assert batches[0] != batches[len(batches)]
