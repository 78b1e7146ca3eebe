"""`runtime.stats` and `runtime.last_plan`: figures from the step that really ran."""

import resource
import sys
from typing import Any

import torch
from torch import nn

from planner import Plan
from planner.backend import Compiled, LayerStats, priced
from runtime.comm.mesh import parallel_dims_of
from runtime.kernels import kernels_used
from runtime.wrapper.forward import Wrapper
from runtime.wrapper.steps import Step


def stats(model: nn.Module) -> dict[str, Any]:
    """Describe this rank's last step: a forward, with its backward if it had one. Not collective.

    The host never waits for the device. If that has not finished the last step yet, this describes the one before.

    Args:
        model: A wrapped model, or a module that holds one.

    Returns:
        A plain dict, which is empty before the first step. docs/troubleshooting.md lists its keys.

    Raises:
        ValueError: No plan has been applied to the model.

    Example:
        >>> runtime.stats(model)["waiting_seconds"]
    """
    wrapper = _wrapper_of(model)
    step = wrapper.state.steps.last()
    if step is None or (plan := wrapper.plan_as_run(step)) is None:
        return {}
    predicted = {}
    if step.is_training and (job := priced(plan)) is not None:
        predicted = {
            "hardware": job.work.hardware.name,
            "step_seconds": job.seconds,
            "attention_seconds": job.parts.get("attention", 0.0) / plan.spec.training.micro_batches,
            "bytes_sent": sum(_planned_bytes(plan, name) for name in step.attention if name in plan.spec.attention),
            "peak_memory_bytes": round(job.peak.total),
            "peak_memory_parts": {name: round(size) for name, size in job.peak.parts.items()},
        }
    return measured(step) | {
        "layout": {name: plan.spec.sequences[name].layout for name in plan.shapes},
        "strategy": {name: each.spec.attention[name].strategy for name, each in step.attention.items()},
        "kernels": {name: list(used) for name, used in kernels_used(Plan(plan)).items()},
        "predicted": predicted,
    }


def last_plan(model: nn.Module) -> Plan:
    """Give the plan of the last batch, with the real model's sizes, precision and training settings. Not collective.

    Args:
        model: A wrapped model, or a module that holds one.

    Returns:
        A plan to `explain`, also where the batch's step has failed.

    Raises:
        ValueError: No plan has been applied to the model, or it has run no batch.

    Example:
        >>> print(runtime.last_plan(model).explain())
    """
    wrapper = _wrapper_of(model)
    steps = [step for step in wrapper.state.steps.recent if step.plan is not None]
    if not steps or (plan := wrapper.plan_as_run(steps[-1])) is None:
        raise ValueError(f"This {type(model).__name__} has run no batch yet.")
    return Plan(plan)


def measured(step: Step) -> dict[str, float]:
    """The figures that need no prediction, which trainers log."""
    if (plan := step.plan) is None:
        return {}
    rank = parallel_dims_of(plan).cp.index
    rows = {name: 1 if plan.spec.sequences[name].feeds else plan.batch_rows() for name in plan.shapes}
    return {
        "tokens": sum(count * plan.shape(name).length for name, count in rows.items()),
        "local_tokens": sum(count * int(plan.layout(name).sizes()[rank]) for name, count in rows.items()),
        "balance": step.balance(),
        "bytes_sent": step.costs.bytes_sent,
        "attention_seconds": step.costs.attention.seconds() or 0.0,
        "waiting_seconds": step.costs.stalls.seconds() or 0.0,
        "peak_memory_bytes": _peak_memory(step.device),
    }


def _wrapper_of(model: nn.Module) -> Wrapper:
    if not isinstance(model, nn.Module) or not (wrappers := Wrapper.within(model)):
        raise ValueError(f"This {type(model).__name__} is no model that runtime.apply has wrapped.")
    return wrappers[0]


def _planned_bytes(plan: Compiled, name: str) -> int:
    """Of this rank, in one forward and one backward of all layers of a type."""
    layer, rank = LayerStats.of(plan, name), parallel_dims_of(plan).cp.index
    passes = (layer.schedule.forward, layer.schedule.backward)
    return (plan.spec.attention[name].layers or 1) * sum(layer.sent_bytes(each)[rank] for each in passes)


def _peak_memory(device: torch.device) -> int:
    if device.type in ("cpu", "meta"):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return int(torch.get_device_module(device).max_memory_allocated(device))
