"""Spares Triton's interpreter work that it would repeat for every operation. No result changes.

On tiles as small as the tests', it spends most of its time on deriving the same few types again.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder, interpreter_semantic


@contextmanager
def quick_interpreter():
    replacements = [
        (InterpretedFunction, "__call__", patching_once),
        (interpreter_builder, "options", without_overflow_checks),
        (interpreter, "_get_np_dtype", remembering_numpy_types),
        (core.block_type, "__init__", remembering_block_types),
        (core.tensor, "__init__", remembering_shapes),
        (interpreter_semantic, "binary_op_type_checking_impl", remembering_promotions),
    ]
    with ExitStack() as stack:
        for owner, name, improve in replacements:
            stack.enter_context(mock.patch.object(owner, name, improve(getattr(owner, name))))
        yield


def patching_once(call):
    """The interpreter patches its language anew in every call from one kernel function to another."""
    patched = set()

    def quick(self, *arguments, **settings):
        function = self.rewrite() if self in patched else partial(call, self)
        patched.add(self)
        return function(*arguments, **settings)

    return quick


def without_overflow_checks(options):
    """The interpreter repeats all integer arithmetic in 64 bits, for an assertion that it never makes."""
    return replace(options, sanitize_overflow=False)


def remembering_numpy_types(look_up):
    known = {}

    def quick(kind):
        if kind.name not in known:
            known[kind.name] = look_up(kind)
        return known[kind.name]

    return quick


def remembering_block_types(construct):
    known = {}

    def quick(self, element_ty, shape):
        key = element_ty.name, *[getattr(size, "value", size) for size in shape]
        if key not in known:
            construct(self, element_ty, shape)
            known[key] = self.__dict__
        self.__dict__ = known[key]

    return quick


def remembering_shapes(construct):
    """All that a tensor holds, apart from its values, follows from its type."""
    known = {}

    def quick(self, handle, kind):
        if kind.name not in known:
            construct(self, handle, kind)
            known[kind.name] = self.shape, self.numel, self.dtype
        self.handle, self.type = handle, kind
        self.shape, self.numel, self.dtype = known[kind.name]

    return quick


def remembering_promotions(promote):
    """Triton casts and broadcasts the operands of each operator. Where it only broadcast these types, NumPy does."""
    known = {}

    def quick(left, right, *flags, **named):
        key = describe(left), describe(right), flags
        if named or (plan := known.get(key)) is False:
            return promote(left, right, *flags, **named)
        if plan:
            return plan[0](left), plan[1](right)
        results = promote(left, right, *flags)
        plan = list(map(conversion, (left, right), results))
        known[key] = all(plan) and plan
        return results

    return quick


def describe(operand):
    return operand.type.name if isinstance(operand, core.tensor) else (type(operand), operand)


def conversion(operand, result):
    """Returns a function that does to any operand of the same description what Triton did, or None for a cast."""
    kind, shape = result.type, result.handle.data.shape

    def broadcast(handle, dtype):
        array = np.empty(shape, dtype)
        array[...] = handle.data
        return core.tensor(interpreter.TensorHandle(array, handle.dtype.scalar), kind)

    if not isinstance(operand, core.tensor):
        constant = interpreter.TensorHandle(result.handle.data.flat[:1], result.handle.dtype)
        return lambda _: broadcast(constant, constant.data.dtype)
    if operand.dtype != result.dtype:
        return None
    if operand.type == kind:
        return lambda same: same
    if operand.type.is_block():
        return lambda block: broadcast(block.handle, block.handle.data.dtype)
    return lambda scalar: broadcast(scalar.handle, interpreter._get_np_dtype(scalar.handle.dtype))
