"""Stands in for CUDA graphs under Triton's interpreter, and refuses what would fail or go stale on a GPU.

A capture traces the work without running any kernel. A replay runs the work again, which must give the same trace.
"""

import gc
from contextlib import contextmanager
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

aten = torch.ops.aten
READS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.cpu}
UPLOADS = {torch.tensor, torch.Tensor.new_tensor}
FACTORIES = {torch.arange, torch.empty, torch.eye, torch.full, torch.ones, torch.zeros}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
WAITS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CaptureError(AssertionError):
    pass


def capture(stream, work):
    """`Stream.capture`."""
    captured = Trace(runs=False).of(work, stream)
    if captured.kept() and (gc.collect(), captured.kept())[1]:
        raise CaptureError("The work keeps a tensor, whose memory other graphs would overwrite.")

    def replay():
        Trace(runs=True, expected=captured.calls).of(work, stream)

    return replay


class Functions(TorchFunctionMode):
    """Sees what leaves no trace among the operations when the device is the CPU."""

    def __torch_function__(self, function, types, arguments=(), settings=None):
        if function in READS:
            raise CaptureError(f"{function.__name__} reads a value on the host.")
        if function in UPLOADS or (function in FACTORIES and "device" not in (settings or {})):
            raise CaptureError(f"{function.__name__} makes a tensor on the host.")
        return function(*arguments, **settings or {})


class Trace(TorchDispatchMode):
    def __init__(self, *, runs, expected=None):
        super().__init__()
        self.calls, self._runs, self._expected = [], runs, expected
        self._made, self._numbers = {}, []

    def of(self, work, stream):
        with mock.patch.object(stream, "_is_capturing", new=True), self._kernels(), Functions(), self:
            work()
        self._note("the end", ())
        return self

    def kept(self):
        return any(not storage.expired() for storage in self._made.values())

    def __torch_dispatch__(self, operation, types, arguments=(), settings=None):
        settings = settings or {}
        self._check(operation, arguments, settings)
        self._note(operation, (arguments, settings))
        if operation.is_view or operation is aten._unsafe_view.default:
            return operation(*arguments, **settings)
        if operation._schema.is_mutable:
            return operation(*arguments, **settings) if self._runs else settings.get("out", arguments[0])
        results = operation(*arguments, **settings) if self._runs else unfilled(operation, arguments, settings)
        for storage in (each.untyped_storage() for each in tree_leaves(results) if isinstance(each, torch.Tensor)):
            self._made[storage.data_ptr()] = StorageWeakRef(storage)
        return results

    def _check(self, operation, arguments, settings):
        name = operation.overloadpacket
        if name is aten.lift_fresh:
            if arguments[0].ndim:
                raise CaptureError("The work uploads an array.")
            self._numbers.append(arguments[0])
        elif name is not aten.fill_ and any(each is number for number in self._numbers for each in arguments):
            raise CaptureError(f"{name} uploads a number.")
        if name in INDEXING:
            waits = any(index is not None and index.dtype == torch.bool for index in arguments[1])
        else:
            waits = name is aten.isin or (WAITS & set(operation.tags) and not settings.get("output_size"))
        if waits:
            raise CaptureError(f"{name} reads a value on the host.")

    def _note(self, name, arguments):
        self.calls.append(call := (str(name), [self._describe(each) for each in tree_leaves(arguments)]))
        if self._expected and call != (captured := self._expected[len(self.calls) - 1]):
            raise CaptureError(f"The replay has {call}, where the capture had {captured}.")

    def _describe(self, value):
        """A graph keeps each number, and the address of each tensor that was made before it."""
        if not isinstance(value, torch.Tensor):
            return repr(value)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            if any(value is number for number in self._numbers):
                return repr(value.item())
            is_older = value.numel() and value.untyped_storage().data_ptr() not in self._made
            return tuple(value.shape), value.dtype, value.data_ptr() if is_older else None

    @contextmanager
    def _kernels(self):
        launch = GridExecutor.__call__

        def traced(kernel, *arguments, **settings):
            self._note(kernel.fn.__name__, (kernel.grid, arguments, settings))
            if self._runs:
                with _disable_current_modes(), torch._C.DisableTorchFunction():
                    launch(kernel, *arguments, **settings)

        with mock.patch.object(GridExecutor, "__call__", traced):
            yield


def unfilled(operation, arguments, settings):
    """Tensors like those that the operation would give."""
    settings = settings | ({"device": torch.device("meta")} if "device" in settings else {})
    arguments, settings = tree_map_only(torch.Tensor, lambda each: like(each, "meta"), (arguments, settings))
    return tree_map_only(torch.Tensor, lambda each: like(each, "cpu"), operation(*arguments, **settings))


def like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
