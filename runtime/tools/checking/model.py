"""`runtime.check`: one step of a model, wrapped and unwrapped."""

import copy
import statistics
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from planner import Plan
from planner.backend import Compiled, Loss, compiled_of
from runtime.adapters.apply import apply
from runtime.base.patching import is_wrapped
from runtime.comm.dtensor import is_dtensor, joined
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.tools.checking.activations import first_difference, recording, shares
from runtime.tools.checking.reference import IGNORED, BatchDocuments, StepResult, one_device
from runtime.tools.checking.report import Finding, Report, difference, tolerance, worst


def check(plan: Plan, model: nn.Module, batch: Mapping[str, Any]) -> Report:
    """Run `model(**batch)` and its backward under the plan and on one device, and compare the two.

    Call it before `apply`. It works on two copies of the model in evaluation mode, so the model is left as it was.
    Collective over all ranks, which use the first rank's weights and batch.

    Args:
        plan: The plan that you will train with.
        model: A model that is not wrapped.
        batch: The keyword arguments of one small batch.

    Returns:
        A report, which is true if all agreed. Print it to see each comparison.

    Raises:
        ValueError: The model is wrapped already, or `apply` refuses it.

    Example:
        >>> assert runtime.check(plan, model, {"input_ids": ids, "labels": ids})
    """
    compiled = compiled_of(plan)
    if not isinstance(model, nn.Module) or not isinstance(batch, Mapping):
        raise ValueError("check takes an nn.Module, and a dict of the keyword arguments of its forward.")
    if any(map(is_wrapped, model.modules())):
        raise ValueError("check wraps a copy of the model itself. Call it before runtime.apply.")
    for name, parameter in model.named_parameters():
        if is_dtensor(parameter) or parameter.is_meta:
            raise ValueError(
                f"check runs a copy of the model on one device, but {name} "
                f"{'has no values' if parameter.is_meta else 'is cut over ranks'}. Pass a model with whole weights."
            )
    return Report(list(check_model(compiled, model, batch)))


def check_model(compiled: Compiled, model: nn.Module, batch: Mapping[str, Any]) -> Iterator[Finding]:
    parallel_dims, parameter = parallel_dims_of(compiled), next(model.parameters(), torch.empty(0))
    batch = _first_ranks(parallel_dims.world, batch, parameter.device)
    wrapped = apply(_standalone(compiled), copy.deepcopy(model).eval())
    reference = copy.deepcopy(model).eval()
    reference.load_state_dict(tree_map_only(Tensor, joined, wrapped.state_dict()))
    shifts = any(
        cls.__name__.endswith(("ForCausalLM", "LMHeadModel")) for m in model.modules() for cls in type(m).__mro__
    )
    pieces = BatchDocuments.of(batch, shifts=shifts)
    if isinstance(labels := batch.get("labels"), Tensor) and not labels.is_floating_point():
        ignored = labels == compiled.spec.loss.ignore_index
        if shifts and pieces.real is not None:
            # One device's attention kernels differ in what a padded query gives, so none is to predict anything.
            ignored |= ~(pieces.real & pieces.real.roll(1, 1)).to(labels.device)
        batch["labels"] = labels.masked_fill(ignored, IGNORED)
    with torch.enable_grad():
        with recording(wrapped) as our_activations:
            ours = _backward(wrapped, StepResult.of(wrapped(**batch)), pieces.real)
        with recording(reference, pieces.real) as their_activations:
            theirs = _backward(reference, one_device(reference, batch, pieces, shifts=shifts), pieces.real)
    autocast = torch.is_autocast_enabled(parameter.device.type)
    # Two differently ordered runs of a whole model drift further apart than one layer's error.
    limit = max(tolerance(torch.get_autocast_dtype(parameter.device.type) if autocast else parameter.dtype), 1e-6)
    findings = list(_compared(parallel_dims.world, ours, theirs, _gradient_differences(wrapped, reference), limit))
    yield from findings
    if not all(finding.ok for finding in findings):
        name = first_difference(parallel_dims.cp, our_activations, their_activations, limit)
        where = f"{name} ({type(reference.get_submodule(name)).__name__})" if name else "none: the fault is after them"
        yield Finding("first module that differs", where, False)
    if parallel_dims.cp.size > 1:
        split = [share for share in shares(parallel_dims.cp, our_activations, their_activations) if share < 1]
        text = f"{len(split)} of {len(their_activations)} modules saw only a shard"
        yield Finding(
            "split", text + (f", of {statistics.median(split):.0%} of the tokens" if split else ""), bool(split)
        )


def _first_ranks(group: Group, batch: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    shared = [tree_map_only(Tensor, lambda x: x.detach().cpu(), {n: x for n, x in batch.items() if x is not None})]
    if group.handle is not None:
        dist.broadcast_object_list(shared, group.members[0], group.handle)
    moved: dict[str, Any] = tree_map_only(Tensor, lambda x: x.to(device), shared[0])
    return moved


def _standalone(compiled: Compiled) -> Plan:
    """With the loss that an unwrapped model computes, and with no need of the caller's wrapper."""
    user_spec = compiled.user_spec
    update: dict[str, Any] = {} if compiled.spec.loss == Loss() else {"loss": Loss()}
    if user_spec.topology.weights == "external":
        update["topology"] = user_spec.topology.model_copy(update={"weights": "replicated"})
    if not update:
        return Plan(compiled)
    other = compiled.with_spec(user_spec.model_copy(update=update))
    return Plan(other.bind_shapes(compiled.shapes, compiled.masks))


def _backward(model: nn.Module, result: StepResult, real: Tensor | None) -> StepResult:
    """From the loss, or else from a fixed random mix of the outputs. Padded positions are left out."""
    output = result.output
    if output is not None and real is not None and output.shape[:2] == real.shape:
        output = output[real.to(output.device)]
    objective = result.loss
    if objective is None and output is not None:
        mix = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        objective = (output * mix.to(output.device)).mean()
    if objective is None:
        raise ValueError(f"{type(model).__name__} returns no float tensor, so there is nothing to compare.")
    model.zero_grad()
    if objective.requires_grad:
        objective.backward()
    return StepResult(result.loss, output)


def _gradient_differences(wrapped: nn.Module, reference: nn.Module) -> dict[str, float]:
    theirs = {name: p.grad for name, p in reference.named_parameters()}
    # A gradient that is 0 in exact arithmetic holds only rounding errors.
    floor = 0.01 * max((float(grad.abs().max()) for grad in theirs.values() if grad is not None), default=0)
    differences = {}
    for name, parameter in wrapped.named_parameters():
        got, want = (torch.zeros(parameter.shape) if g is None else joined(g) for g in (parameter.grad, theirs[name]))
        if parameter.requires_grad:
            differences[name] = difference(got, want, floor=floor)
    return differences


def _compared(
    group: Group, ours: StepResult, theirs: StepResult, gradients: dict[str, float], limit: float
) -> Iterator[Finding]:
    for subject, got, want in (("loss", ours.loss, theirs.loss), ("outputs", ours.output, theirs.output)):
        if got is not None and want is not None:
            size = worst(group, {subject: difference(got, want)})[1]
            values = f" ({got.item():.6f} against {want.item():.6f})" if subject == "loss" else ""
            yield Finding(subject, f"differ{'s' * (subject == 'loss')} by {size:.1e}{values}", size <= limit)
    if gradients:
        name, size = worst(group, gradients)
        yield Finding("gradients", f"all {len(gradients)} differ by {size:.1e} at most, in {name}", size <= limit)
