"""The table from ATen ops to their rules."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from runtime.base.torch_internals import Operator, OpSchema, op_schema

Rule = Callable[..., Any]
"""Takes the op and its arguments. It returns NotImplemented to have them gathered, and must decide that from whole
shapes and placements alone, so that all ranks agree."""

RuleT = TypeVar("RuleT", bound=Rule)

RULES: dict[str, Rule] = {}
"""By op name. An in-place op shares its twin's rule. `<view>` and `<pointwise>` stand for all ops with that tag."""

LINEAR_RULES: dict[str, Rule] = {}
"""For operands whose mean over the ranks has not been taken yet."""

# Reports and errors use the name that the model's code has.
_SPOKEN = {"mm": "matmul", "bmm": "matmul", "addmm": "linear", "_local_scalar_dense": "item", "constant_pad_nd": "pad"}


def rule(names: str, table: dict[str, Rule] = RULES) -> Callable[[RuleT], RuleT]:
    """Register a function as the rule of the ops with these names."""

    def register(function: RuleT) -> RuleT:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


class Entry(NamedTuple):
    schema: OpSchema
    rule: Rule | None
    linear_rule: Rule | None
    spoken: str


@cache
def lookup(op: Operator) -> Entry:
    schema = op_schema(op)
    pure = schema.name.removesuffix("_")
    found = RULES.get(schema.name) or RULES.get(pure)
    twin = getattr(getattr(torch.ops.aten, pure, None), schema.overload or "default", op)
    if found is None and op.is_view:
        found = RULES["<view>"]
    # torch gives `equal` that tag too, though it compares whole tensors.
    if found is None and torch.Tag.pointwise in (*op.tags, *twin.tags) and pure != "equal":
        found = RULES["<random>" if torch.Tag.nondeterministic_seeded in op.tags else "<pointwise>"]
    has_rule = schema.namespace == "aten" and schema.written in ((), schema.arguments[:1])
    has_rule &= torch.Tag.inplace_view not in op.tags
    linear = LINEAR_RULES.get(schema.name) if has_rule else None
    return Entry(schema, found if has_rule else None, linear, _SPOKEN.get(schema.name, schema.name.strip("_")))


def by_name(op: Operator, args: tuple[object, ...], kwargs: dict[str, object]) -> dict[str, Any]:
    """The arguments of a call. Those left at their defaults are absent."""
    return dict(zip(op_schema(op).arguments, args, strict=False)) | kwargs
