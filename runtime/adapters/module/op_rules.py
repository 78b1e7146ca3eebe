"""Rules for the operations that compute on each token alone."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from runtime.adapters.module.op_call import Call, NeedsWholeError, mapped, note_mixing, tensors_in
from runtime.adapters.module.placement import Place
from runtime.adapters.module.sharded_tensor import Shard, local, placed, split, whole, whole_shape
from runtime.base.rng import derive_seed, draw_seed, stream
from runtime.comm.mesh import parallel_dims_of


def ndim(x: Tensor) -> int:
    return len(whole_shape(x))


def leader(call: Call) -> Shard:
    """The shard whose place the result takes. One that the model kept from an earlier batch gives way."""
    if call.in_place:
        if not isinstance(call.args[0], Shard):
            raise NeedsWholeError
        return call.args[0]
    return max(call.shards, key=lambda x: x.place.run.number)


def aligned(x: Tensor, lead: Shard, operation: str) -> Tensor:
    """An operand that broadcasts against the shard as it would against the whole tensor."""
    shape, dim = whole_shape(x), lead.place.dim + ndim(x) - ndim(lead)
    place = lead.place.at(dim)
    if isinstance(x, Shard) and x.place == place:
        return x
    if isinstance(x, Shard):
        note_mixing(x, operation)
    if dim < 0 or shape[dim] == 1:
        return whole(x)
    if shape[dim] != place.size:
        raise NeedsWholeError
    return split(x, place)


def pointwise(call: Call) -> Any:
    lead = leader(call)
    if lead.place.run.watcher and any(isinstance(arg, int | float) for arg in call.args):
        call.refuse_in_watcher()
    dims = max(map(ndim, tensors_in((call.args, call.kwargs))))
    place = lead.place.at(lead.place.dim + dims - ndim(lead))
    return call.changed(lambda x: aligned(x, lead, call.name)).giving(place)


def where(call: Call) -> Any:
    if len(call.args) + len(call.kwargs) == 1:
        raise NeedsWholeError
    return pointwise(call)


def same_place(call: Call) -> Any:
    """Casts and copies. Any other tensor only lends its dtype or device."""
    x = call.get(0, "input")
    return call.giving(x.place) if isinstance(x, Shard) else call.raw()


def random(call: Call) -> Any:
    """Each rank draws from its own stream. The stream that the ranks share moves on by one number."""
    lead = leader(call)
    if "dropout" in call.name and not (call.get(1, "p", default=0.5) and call.get(2, "training", "train")):
        return pointwise(call)
    if call.kwargs.get("generator") is not None:
        raise NeedsWholeError
    seed = derive_seed(draw_seed(), parallel_dims_of(lead.place.run.batch.compiled).dp_cp.index)
    shared = torch.default_generator.get_state()
    with stream(seed, local(lead).device):
        result = pointwise(call)
    # A rank without tokens has used no number, and must not fall behind the others.
    torch.default_generator.set_state(shared)
    return result


def other_dims(x: Shard, dims: int | Iterable[int] | None) -> list[int]:
    """Dims, counted from 0, among which the tokens are not."""
    listed = [dims] if isinstance(dims, int) else list(dims or ())
    if not listed or not all(isinstance(dim, int) and -ndim(x) <= dim < ndim(x) for dim in listed):
        raise NeedsWholeError
    if x.place.dim in (found := [dim % ndim(x) for dim in listed]):
        raise NeedsWholeError
    return found


def along(position: int, default: int | None, call: Call) -> Any:
    """An operation along the dims that are its argument at `position`, which keeps the number of dims."""
    other_dims(call.first, call.get(position, "dim", "dims", "axis", default=default))
    return call.giving(call.first.place)


def reduction(position: int, call: Call) -> Any:
    """An operation that drops the dims at `position`, unless it is told to keep them."""
    if call.name in ("max", "min") and isinstance(call.get(1, "other"), Tensor):
        return pointwise(call)
    x, given = call.first, call.get(position, "dim", "axis", default=0 if call.name == "unbind" else None)
    dims = other_dims(x, None if isinstance(given, bool) else given)
    result = call.raw()
    kept = next(tensors_in(result)).ndim == ndim(x)
    place = x.place.at(x.place.dim - (0 if kept else sum(dim < x.place.dim for dim in dims)))
    return mapped(lambda part: placed(part, place), result)


def over_last_dims(call: Call) -> Any:
    """layer_norm and rms_norm."""
    other_dims(call.first, range(-len(call.get(1, "normalized_shape")), 0))
    return call.giving(call.first.place)


def over_last_dim(call: Call) -> Any:
    other_dims(call.first, -1)
    return call.giving(call.first.place)


def pad(call: Call) -> Any:
    x, amounts = call.first, call.get(1, "pad")
    start = 2 * (ndim(x) - 1 - x.place.dim)
    if any(amounts[start : start + 2]) or call.get(2, "mode", default="constant") != "constant":
        raise NeedsWholeError
    return call.giving(x.place)


def embedding(call: Call) -> Any:
    ids, table = call.first, call.get(1, "weight")
    if call.get(3, "max_norm") is not None or call.get(5, "scale_grad_by_freq"):
        raise NeedsWholeError
    check_indices(ids, 0, len(table), "the embedding table")
    return call.giving(ids.place)


def check_indices(indices: Shard, low: int, count: int, table: str, ignored: int | None = None) -> None:
    """A lookup past the end of a table would fail only on the rank that holds the token."""
    values = whole(indices)
    out_of_range = (values < low) | (values >= count)
    if len(found := values[out_of_range if ignored is None else out_of_range & (values != ignored)]):
        raise IndexError(f"{indices.place.run.where()} looks up {int(found[0])}, but {table} has {count} entries.")


def matmul(call: Call) -> Any:
    if len(call.args) != 2:
        raise NeedsWholeError
    a, b = call.args
    lead, dims = leader(call), max(ndim(a), ndim(b))
    if min(ndim(a), ndim(b)) < 2:
        raise NeedsWholeError
    from_end = lead.place.dim - ndim(lead)
    if from_end < -2:
        return pointwise(call)
    other = b if lead is a else a
    if isinstance(other, Shard) or from_end != (-2 if lead is a else -1):
        raise NeedsWholeError
    return call.giving(lead.place.at(dims + from_end))


def addmm(call: Call) -> Any:
    x, *others = call.shards
    if others or len(call.args) != 3 or x is not call.args[1] or x.place.dim != 0:
        raise NeedsWholeError
    return call.on(aligned(call.args[0], x, call.name), *call.args[1:], **call.kwargs).giving(x.place)


def einsum(call: Call) -> Any:
    equation, *operands = call.args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or "->" not in equation:
        raise NeedsWholeError
    left, right = equation.replace(" ", "").split("->")
    terms, lead = left.split(","), leader(call)

    def labels(term: str, dims: int) -> list[str | int]:
        """The dims of an ellipsis are numbered from its end."""
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - dims, 0), *after]

    named = [labels(term, ndim(x)) for term, x in zip(terms, operands, strict=True)]
    label = next(own for own, x in zip(named, operands, strict=True) if x is lead)[lead.place.dim]
    spread = max(sum(isinstance(each, int) for each in own) for own in named) if "..." in right else 0
    result = labels(right, len(right.replace("...", "")) + spread)
    places = [lead.place.at(own.index(label)) if label in own else None for own in named]
    for own, x, place in zip(named, operands, places, strict=True):
        fits = place is None or (own.count(label) == 1 and whole_shape(x)[place.dim] == place.size)
        if label not in result or not fits or (isinstance(x, Shard) and x.place != place):
            raise NeedsWholeError
    parts = [x if place is None else split(x, place) for x, place in zip(operands, places, strict=True)]
    return call.on(equation, *parts).giving(lead.place.at(result.index(label)))


def cross_entropy(call: Call) -> Any:
    """Only each token's loss is gathered, and never its logits."""
    x, targets, options = call.args[0], call.get(1, "target"), call.kwargs
    legacy = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
    if not isinstance(x, Shard) or legacy or targets.is_floating_point() or ndim(x) < 2 or x.place.dim == 1:
        raise NeedsWholeError
    shape, ignored, reduce = whole_shape(x), options["ignore_index"], options["reduction"]
    if whole_shape(targets) != (shape[0], *shape[2:]) or reduce not in ("none", "sum", "mean"):
        raise NeedsWholeError
    place: Place = x.place.at(max(x.place.dim - 1, 0))
    own = split(targets, place)
    check_indices(own, 0, shape[1], "the vocabulary", ignored)
    losses = placed(call.on(x, own, **options | {"reduction": "none"}).raw(), place)
    if reduce == "none":
        return losses
    each = whole(losses)
    total = each.sum(dtype=torch.promote_types(each.dtype, torch.float32))
    return (total if reduce == "sum" else total / (whole(targets) != ignored).sum()).to(each.dtype)


def conv1d(call: Call) -> Any:
    """A kernel of one token is a linear layer."""
    x, weight = call.first, call.get(1, "weight")
    plain = call.get(3, "stride", default=1) in (1, (1,)) and call.get(4, "padding", default=0) in (0, (0,))
    if weight.shape[2] != 1 or not plain or call.get(6, "groups", default=1) != 1 or x.place.dim != ndim(x) - 1:
        raise NeedsWholeError
    return placed(F.linear(local(x).mT, weight[..., 0], call.get(2, "bias")).mT, x.place)
