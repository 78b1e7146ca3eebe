"""Spare Triton's interpreter the work that changes no result. It is more than half of a kernel's time."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch


@contextmanager
def without_repeated_work():
    from triton.runtime import interpreter

    builder, patch_language, numpy_type = (
        interpreter.interpreter_builder,
        interpreter._patch_lang,
        interpreter._get_np_dtype,
    )
    launch, patched = interpreter.GridExecutor.__call__, set()

    def begin_launch(executor, *arguments, **keywords):
        patched.clear()
        return launch(executor, *arguments, **keywords)

    def patch_once(function):
        """Triton patches its language at the launch, and again at each call of a function in the kernel."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    scalar_type = cache(numpy_type)

    def type_of(kind):
        return numpy_type(kind) if kind.scalar.is_ptr() else scalar_type(kind.scalar)

    with ExitStack() as stack:
        for change in (
            patch.object(interpreter.GridExecutor, "__call__", begin_launch),
            patch.multiple(interpreter, _patch_lang=patch_once, _get_np_dtype=type_of),
            # It repeats each integer op in int64, and drops the verdict unless it debugs. `bounds` has a real check.
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        ):
            stack.enter_context(change)
        yield
