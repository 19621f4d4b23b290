"""`make test-triton` runs this suite in Triton's interpreter, and `make test-gpu` runs it on a GPU."""

import os
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import strict_capture
import torch
from quick_interpreter import quick_interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

from foredraft.engine import drafting
from foredraft.ops.cuda.stream import Stream
from foredraft.runtime.devices import DeviceConfig, choose_hardware

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(scope="session", autouse=True)
def no_repeated_work():
    with quick_interpreter() if INTERPRETED else nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def dot_as_on_a_gpu():
    """The tensor cores add 16 inputs at a time to the total, in any tile. The interpreter calls BLAS, which may not."""

    def create_dot(self, left, right, total, *precision):
        (rows, inputs), sums = left.data.shape, total.data
        runs = left.data.astype(float).reshape(rows, -1, 16).swapaxes(0, 1)
        for part in runs @ right.data.astype(float).reshape(inputs // 16, 16, -1):
            sums = (sums + part).astype(sums.dtype)
        return TensorHandle(sums, total.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", create_dot):
        yield


@pytest.fixture(scope="session", autouse=True)
def strict_memory():
    """An access outside a kernel's arguments fails, as it may on a GPU. New tensors hold NaN or the largest integer."""
    spans, launch = [], GridExecutor.__call__

    def note_spans(self, *arguments, **settings):
        storages = (each.untyped_storage() for each in arguments if isinstance(each, torch.Tensor))
        spans[:] = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in storages]
        return launch(self, *arguments, **settings)

    def checked(access, mask_at):
        def call(self, pointers, *others):
            if (used := pointers.data[np.broadcast_to(others[mask_at].data != 0, pointers.data.shape)]).size:
                low, high = int(used.min()), int(used.max())
                assert any(start <= low and high < end for start, end in spans), "out of bounds"
            return access(self, pointers, *others)

        return call

    load, store = checked(InterpreterBuilder.create_masked_load, 0), checked(InterpreterBuilder.create_masked_store, 1)
    torch.use_deterministic_algorithms(INTERPRETED)
    with (
        mock.patch.object(GridExecutor, "__call__", note_spans),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        yield


@pytest.fixture(autouse=True)
def time_to_interpret(monkeypatch):
    """On a slow CPU, interpreting a drafter's passes takes longer than the engine waits for a real one."""
    if INTERPRETED:
        monkeypatch.setattr(drafting, "DEADLINE_SECONDS", 300)


@pytest.fixture(scope="session")
def cuda():
    def make(**settings):
        device_config = replace(DeviceConfig(device="cuda"), **settings)
        return choose_hardware(device_config, check_room=lambda _: None).target

    return make


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """Lists each capture."""
    made, real = [], strict_capture.capture if INTERPRETED else Stream.capture

    def capture(self, work):
        made.append(self.device)  # Keeping the work would keep a closed model's memory.
        return real(self, work)

    monkeypatch.setattr(Stream, "capture", capture)
    return made
