"""Hand a model's results back whole, in whatever it returns them."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from runtime.adapters.module.sdpa import NoWeights
from runtime.adapters.module.sharded_tensor import whole


def whole_outputs(value: Any, found: list[Tensor]) -> Any:
    """found: gets each tensor of the result."""
    if isinstance(value, Tensor):
        found.append(whole(value))
        return found[-1]
    if isinstance(value, NoWeights):
        value.refuse()
    if isinstance(value, list | tuple):
        items = [whole_outputs(item, found) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        value = copy.copy(value)
        for key in value:
            value[key] = whole_outputs(value[key], found)
    elif isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
        names = [*vars(value)] if isinstance(value, SimpleNamespace) else [f.name for f in dataclasses.fields(value)]
        value = copy.copy(value)
        for name in names:
            object.__setattr__(value, name, whole_outputs(getattr(value, name), found))
    return value
