"""Packed batches with chosen anchors, and a training step on a device that holds no values."""

import copy
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft.drafters.loading.identity import identify
from foredraft.models.source import ModelSource
from foredraft.ops.reference.ops import Pointwise
from foredraft.text.tokenizer import Tokenizer
from foredraft.train.data.batches import Piece
from foredraft.train.data.corpus import Sample
from foredraft.train.data.packing import pack
from foredraft.train.data.states import StoredStates
from foredraft.train.recipes.teacher import Teacher
from foredraft.train.trainer.loop import train_step
from foredraft.train.trainer.soap import Soap

CPU, META = torch.device("cpu"), torch.device("meta")


def teacher_of(model, entries, layers):
    source = ModelSource(model)
    identity = identify(source, Tokenizer(source.vocabulary, source.name).digest)
    return Teacher(source, identity, StoredStates(layers, CPU), entries, CPU, Pointwise())


def sample_of(entry):
    return Sample(entry.number, entry.tokens(), entry.reply_start, entry.states(entry.length - 1))


class GivenStates:
    """Takes the states of an entry from a function."""

    def __init__(self, states_of):
        self._states_of = states_of

    def prepare(self, texts):
        states = torch.cat([self._states_of(entry)[:length] for entry, length in texts])
        return lambda: states


def piece(entry, *offsets):
    """The anchors are a range that counts from the start of the reply."""
    offsets = range(*offsets)
    return Piece(entry, range(entry.reply_start + offsets.start, entry.reply_start + offsets.stop, offsets.step))


def prepared(lanes, size, states):
    """The lanes have just the room for the fullest of them."""
    return pack(lanes, (len(lanes), max(sum(len(each.anchors) for each in lane) for lane in lanes)), size, states)


def packed(lanes, size, states):
    return prepared(lanes, size, states)()


class Operations(TorchDispatchMode):
    """Counts PyTorch's operations by name. Those that make a GPU's host wait are also counted as `waits`."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        result = operation(*args, **kwargs)
        if name == "_to_copy" and args[0].device != result.device:
            name = "uploads" if kwargs.get("non_blocking") else "waits"
        elif name in ("_linalg_eigh", "_linalg_check_errors"):
            name = "waits"
        if not operation.is_view:
            self.counts[name] += 1
        return result


def operations_of_a_step(student, teacher, lanes):
    """Runs the step on the meta device, where reading a value, or a shape that depends on one, is an error.

    It is a step that has the attention prior, and that refreshes the optimiser's bases.
    """
    states = GivenStates(lambda entry: torch.empty(entry.length, width, device=META))
    width = len(teacher.states.layers) * teacher.source.config.hidden_size
    kept = {id(each): each for each in (teacher.source, teacher.states, teacher.pointwise)} | {id(teacher.device): META}
    with mock.patch.object(torch.Tensor, "__deepcopy__", lambda tensor, memo: tensor.to(META)):
        student = copy.deepcopy(student, kept).to(META)
    optimiser = Soap(student.named_parameters(), teacher.pointwise)
    upload = prepared(lanes, student.config.block_size, states)
    for _ in range(2):  # The first step uploads the constants.
        torch.manual_seed(0)
        with Operations() as operations:
            train_step(student, optimiser, upload(), 0.0, 48, 0.01)
    return operations.counts
