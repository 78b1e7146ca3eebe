"""Check each load and store under Triton's interpreter. On a GPU, an illegal access would end the process.

A pointer carries the number of its tensor in its top bits, so it cannot pass for a pointer into a neighbour.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from tests.support.quick_interpreter import without_repeated_work

_TAG = 52
# Where a tensor on the meta device is taken to lie. Loads from it give zeros, and stores to it are dropped.
_NOWHERE = 1 << 44


class Accesses:
    """furthest: the largest offset so far, in elements."""

    def __init__(self):
        self.tensors, self.furthest = [], 0

    def tagged(self, tensor):
        self.tensors.append((_NOWHERE if tensor.is_meta else tensor.data_ptr(), tensor.itemsize, _extent(tensor)))
        return np.array([(len(self.tensors) << _TAG) + self.tensors[-1][0]], dtype=np.uint64)

    def checked(self, pointers, mask):
        """The plain addresses, and which of them to touch."""
        tagged, mask = np.broadcast_arrays(pointers.astype(np.int64), mask)
        number = (int(tagged.flat[0]) + (1 << _TAG - 1)) >> _TAG
        (start, item, extent), addresses = self.tensors[number - 1], tagged - (number << _TAG)
        if mask.any():
            first, last = ((int(end) - start) // item for end in (addresses[mask].min(), addresses[mask].max()))
            assert 0 <= first <= last < extent, f"elements {first} to {last} of a tensor that has {extent}"
            self.furthest = max(self.furthest, last)
        return addresses.astype(np.uint64), mask & (start != _NOWHERE)


def _extent(tensor):
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() and 1 + sum((size - 1) * stride for size, stride in sizes)


@contextmanager
def bounds_checked():
    from triton.runtime import interpreter

    accesses, builder, convert = Accesses(), interpreter.interpreter_builder, interpreter._implicit_cvt

    def argument(value):
        converted = convert(value)
        if isinstance(value, torch.Tensor):
            converted.handle.data = accesses.tagged(value)
        return converted

    def begin_launch(executor, arguments, keywords):
        accesses.tensors.clear()
        return arguments, keywords

    def guarded(name, pointer, mask):
        original = getattr(builder, name)

        def access(*arguments, **keywords):
            arguments = list(arguments)
            pointers, wanted = arguments[pointer], arguments[mask]
            # A descriptor's mask is a bare array.
            addresses, touched = accesses.checked(pointers.data, np.asarray(wanted.data, bool))
            arguments[pointer] = interpreter.TensorHandle(addresses, pointers.dtype)
            arguments[mask] = interpreter.TensorHandle(touched, interpreter.tl.int1)
            return original(*arguments, **keywords)

        return patch.object(builder, name, access)

    def arithmetic(left, right, operation, original=builder.binary_op):
        result = original(left, right, operation)
        if operation in (np.add, np.multiply) and result.data.dtype == np.int32:
            assert (operation(left.data.astype(np.int64), right.data) == result.data).all(), "an int32 overflows"
        return result

    with ExitStack() as stack:
        for change in (
            without_repeated_work(),
            patch.object(interpreter, "_implicit_cvt", argument),
            patch.multiple(interpreter.GridExecutor, _init_args_hst=begin_launch, _restore_args_dev=lambda *_: None),
            patch.object(builder, "binary_op", arithmetic),
            guarded("create_masked_load", 0, 1),
            guarded("create_masked_store", 0, 2),
            guarded("create_atomic_rmw", 1, 3),
        ):
            stack.enter_context(change)
        yield accesses
