"""The loss of all the targets on dp x cp ranks, as one device would compute it."""

from numbers import Real

import numpy as np
import torch
from torch import Tensor

from planner import Plan
from planner.backend import Compiled, compiled_of
from runtime.base.online_softmax import accum_dtype
from runtime.base.readback import first_and_copies, read_back, select_rows, to_device
from runtime.base.torch_internals import traced
from runtime.comm.collectives import summed
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.sharding import check_local_tokens, local_positions
from runtime.loss.linear_cross_entropy import Head, Projection, weighted_loss
from runtime.loss.vocab_parallel import VocabShard

Count = int | float | Tensor | None


def cross_entropy(
    plan: Plan,
    x: Tensor,
    targets: Tensor,
    *,
    weight: Tensor | None = None,
    num_items_in_batch: Count = None,
    vocab_parallel: bool = False,
) -> Tensor:
    """The cross-entropy over the targets of all ranks and replicas, reduced as the spec's `loss` says.

    Collective over dp x cp, and with `vocab_parallel` over tp too. On Megatron's groups, or on a mesh with a
    pipeline axis, those are the ranks of one stage.

    Args:
        x: This rank's logits [..., vocabulary], or its hidden states [..., dim] if `weight` is given.
        targets: This rank's class indices [...], shifted before they were sharded. On the host they cost no read
            of the device.
        weight: The output projection [vocabulary, dim]. The logits are then made a chunk at a time.
        num_items_in_batch: The divisor of the summed loss, where it is not the count in this batch.
        vocab_parallel: `x` holds only this tensor-parallel rank's part of the vocabulary, as Megatron's logits do.
            The parts lie in the order of the ranks, and `targets` count through all of them.

    Returns:
        A scalar, the same on every rank.

    Raises:
        ValueError: The shapes do not fit, or a target on any rank is no class.

    Example:
        loss = runtime.cross_entropy(plan, hidden, runtime.shard(plan, targets, 1), weight=head.weight)
    """
    compiled = compiled_of(plan)
    head, classes = read_head(x, targets, weight)
    check_count(compiled, num_items_in_batch)
    if not vocab_parallel:
        return global_loss(compiled, x, targets, head=head, classes=classes, count=num_items_in_batch)
    if weight is not None:
        raise ValueError("vocab_parallel takes this rank's logits. Pass those, and no weight.")
    shard = VocabShard.of(parallel_dims_of(compiled).tp, classes)
    return global_loss(compiled, x, targets, head=shard, classes=shard.classes, count=num_items_in_batch)


def read_head(x: Tensor, targets: Tensor, weight: Tensor | None) -> tuple[Head, int]:
    """What makes logits of `x`, and the number of classes."""
    if not isinstance(targets, Tensor) or targets.is_floating_point() or targets.dtype == torch.bool:
        raise ValueError("targets must be a tensor of class indices, one for each of this rank's tokens.")
    if not isinstance(x, Tensor) or not x.is_floating_point() or x.shape[:-1] != targets.shape:
        raise ValueError(
            f"x has shape {list(getattr(x, 'shape', ()))} and targets {list(targets.shape)}. x must be float, with "
            "one more dim than targets. Shift the labels first, then shard both with the same plan."
        )
    if weight is not None and (weight.ndim != 2 or weight.shape[1] != x.shape[-1]):
        raise ValueError(f"weight has shape {list(weight.shape)}. It must be [vocabulary, {x.shape[-1]}].")
    return (None, x.shape[-1]) if weight is None else (Projection(weight), len(weight))


def count_out_of_range(targets: Tensor, classes: int, ignore_index: int) -> Tensor:
    return ((targets != ignore_index) & ((targets < 0) | (targets >= classes))).sum()


def refuse_out_of_range(out_of_range: int, classes: int, ignore_index: int) -> None:
    if out_of_range:
        raise ValueError(
            f"{out_of_range} targets are neither a class from 0 to {classes - 1} nor loss.ignore_index "
            f"({ignore_index}). Fix the labels."
        )


def check_count(compiled: Compiled, count: Count) -> None:
    if count is None:
        return
    if compiled.spec.loss.reduction == "sum":
        raise ValueError("num_items_in_batch has no use under `loss.reduction: sum`. Leave it out, or use token_mean.")
    is_number = isinstance(count, Real) and not isinstance(count, bool) and count >= 0
    if not (count.numel() == 1 if isinstance(count, Tensor) else is_number):
        raise ValueError(f"num_items_in_batch is {count!r}. Pass the number of targets on all replicas.")


def global_loss(
    compiled: Compiled,
    x: Tensor,
    targets: Tensor,
    *,
    head: Head | VocabShard,
    classes: int,
    count: Count,
    sequence: str | None = None,
    same: Tensor | None = None,
) -> Tensor:
    """`cross_entropy` of checked arguments. All that depends on the targets alone is worked out on the host.

    same: shaped like the targets, a number that is equal where `x` is. Equal predictions are then made once.
    """
    parallel_dims = parallel_dims_of(compiled)
    options, group, context = compiled.spec.loss, parallel_dims.loss_group, parallel_dims.losses
    targets, count = read_back({"targets": targets.long(), "count": count}).values()
    counted, context.was_joined = (
        (targets != options.ignore_index) & (not context.is_filler),
        not parallel_dims.is_local,
    )
    if options.reduction == "sample_mean":
        weights, items = _document_weights(compiled, sequence, counted, accum_dtype(x.dtype))
    else:
        weights, items = counted.to(accum_dtype(x.dtype)), counted.sum()
    out_of_range = count_out_of_range(targets, classes, options.ignore_index)
    total, all_out_of_range = group.all_reduce(torch.stack([items, out_of_range])).tolist()
    if all_out_of_range and head is None and (tp := parallel_dims.tp.size) > 1:
        raise ValueError(
            f"{all_out_of_range} targets are not among the {classes} classes of x. If the vocabulary is cut over the "
            f"{tp} tensor-parallel ranks, pass vocab_parallel=True. Otherwise fix the labels."
        )
    refuse_out_of_range(all_out_of_range, classes, options.ignore_index)
    if same is not None:
        counted, copies = without_repeats(counted, same, targets)
        weights = torch.bincount(copies, weights.flatten(), len(copies)).to(weights.dtype).view_as(weights)
    targets, weights = (to_device(each[counted], x.device) for each in (targets, weights))
    x = select_rows(x, counted)
    if isinstance(head, VocabShard):
        local = head.weighted_loss(x, targets, weights)
    else:
        local = weighted_loss(x, head, targets, weights)
    with traced("reduce loss"):
        loss = summed(group, local)
    if options.reduction == "sum":
        return loss
    if isinstance(count, Tensor):
        count = count.item()
    if count is not None and count <= 0 < total:
        raise ValueError(
            f"num_items_in_batch is {count}, but the batch has {total} items. Count all replicas' targets."
        )
    return loss / ((total if count is None else count) or 1)


def without_repeats(counted: Tensor, same: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Which counted targets are the first with their input and class, and for each the flat index of that one."""
    keys = torch.where(counted, same * (1 << 32) + targets, -1).flatten()
    first, copies = first_and_copies(keys)
    copies = first[copies]
    return counted & (copies == torch.arange(len(keys), device="cpu")).view_as(counted), copies


def _document_weights(
    compiled: Compiled, sequence: str | None, counted: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """One over the targets in each token's document, and this rank's part of the documents that have any."""
    if sequence is None and len(compiled.spec.sequences) > 1:
        raise ValueError("`loss.reduction: sample_mean` needs a spec with one sequence, whose documents it counts.")
    sequence, group = compiled.sequence_name(sequence), parallel_dims_of(compiled).cp
    if counted.ndim not in (1, 2):
        raise ValueError(f"Under sample_mean, targets must be [batch, tokens], not {list(counted.shape)}.")
    rows, shape = torch.atleast_2d(counted), compiled.shape(sequence)
    check_local_tokens(compiled, sequence, "targets", rows.shape[1])
    if shape.batch not in (None, len(rows)):
        raise ValueError(
            f"The plan is bound to {shape.batch} rows, but targets has {len(rows)}. Bind it to this batch."
        )
    positions = local_positions(compiled, sequence, torch.device("cpu")).numpy()
    numbers = np.stack([np.cumsum(row.documents).searchsorted(positions, "right") for row in shape.rows])
    document = torch.from_numpy(numbers).expand_as(rows)
    sizes = document.new_zeros(len(rows), max(len(row.documents) for row in shape.rows))
    sizes = group.all_reduce(sizes.scatter_add_(1, document, rows.long()))
    weights = sizes.gather(1, document).clamp(min=1).to(dtype).reciprocal()
    return weights.view_as(counted), sizes.count_nonzero() * (group.index == 0)
