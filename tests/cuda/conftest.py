"""`make test-triton` runs this suite in Triton's interpreter, and `make test-gpu` runs it on a GPU."""

import os
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle, interpreter_builder

from foredraft.engine import drafting
from foredraft.ops.cuda.stream import Stream
from foredraft.runtime.devices import DeviceConfig, choose_hardware

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """The interpreter patches its language anew in every call from one kernel function to another. Once is enough."""
    patched, call = set(), InterpretedFunction.__call__

    def call_quickly(self, *arguments, **settings):
        function = self.rewrite() if self in patched else partial(call, self)
        patched.add(self)
        return function(*arguments, **settings)

    with mock.patch.object(InterpretedFunction, "__call__", call_quickly):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_unread_overflow_checks():
    """The interpreter repeats all integer arithmetic in 64 bits, for an assertion that it never makes."""
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    with mock.patch.object(interpreter_builder, "options", options):
        yield


@pytest.fixture(scope="session", autouse=True)
def dot_as_on_a_gpu():
    """A GPU sums every row of a tile in the same order. The interpreter calls BLAS, which on some CPUs does not."""

    def create_dot(self, left, right, total, *precision):
        product = np.einsum("...ik,...kj->...ij", *(each.data.astype(total.data.dtype) for each in (left, right)))
        return TensorHandle(product + total.data, total.dtype.scalar)

    with mock.patch.object(InterpreterBuilder, "create_dot", create_dot):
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
        return choose_hardware(device_config, quantized=False, check_room=lambda _: None).target

    return make


@pytest.fixture(autouse=True)
def captures(monkeypatch):
    """Lists each capture. Under the interpreter a graph is imitated, and its next replay overwrites its results."""
    made, real = [], Stream.capture

    def imitate(self, work):
        results = work()

        def replay():
            for result, value in zip(results, work(), strict=True):
                result.copy_(value)
            return results

        return replay

    def capture(self, work):
        made.append(self.device)  # Keeping the work would keep a closed model's memory.
        return (imitate if INTERPRETED else real)(self, work)

    monkeypatch.setattr(Stream, "capture", capture)
    return made
