"""Numbers that stand for bound plans, so that a plan can be an input of a compiled graph.

`torch.compile` would specialize a graph on a Python object, and compile it again for each batch. It treats a numpy
array as a tensor. The table below is only an index: it keeps nothing alive, and holds no setting.
"""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

from planner.ir.ranges import Ints, ints

_numbers = count()
_alive: WeakValueDictionary[int, Any] = WeakValueDictionary()


def new_handle(owner: object) -> Ints:
    number = next(_numbers)
    _alive[number] = owner
    return ints([number])


def owner_of(number: int) -> Any:
    if number not in _alive:
        raise RuntimeError("A compiled graph needs a bound plan that is gone. Keep the plan until backward has run.")
    return _alive[number]
