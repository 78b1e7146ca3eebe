"""The tensors inside nested lists, tuples and dicts. Unlike torch's pytrees, this copies only what changes."""

import copy
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """The same lists, tuples and dicts, with each tensor changed. One in which nothing changes is returned itself."""
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, (list, tuple, dict)):
        return value
    before = list(value.values() if isinstance(value, dict) else value)
    items = [map_tensors(change, item) for item in before]
    if all(map(operator.is_, items, before)):
        return value
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in zip(value, items, strict=True):
            changed[key] = item
        return changed
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
