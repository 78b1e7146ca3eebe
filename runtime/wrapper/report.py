"""What a wrapped model tells its user: how its modules ran, where the run departs from its spec, and its memory."""

import re
from collections import Counter
from collections.abc import Iterable

import torch
from torch import nn

from planner.backend import ITEM_BYTES, Compiled, Job, Keys, as_run, differences, next_setting, priced, printable
from runtime.comm.mesh import parallel_dims_of
from runtime.sharded_tensor.monitor import Monitor
from runtime.wrapper.module_modes import ModuleModes
from runtime.wrapper.steps import Step

_LISTED = 4


def report(model: nn.Module, modes: ModuleModes, monitor: Monitor, called: set[nn.Module]) -> str:
    """called: the modules that were given a shard."""

    def listed(modules: Iterable[nn.Module]) -> str:
        largest_first = sorted(modules, key=lambda module: -sum(each.numel() for each in module.parameters()))
        counts = Counter(_pattern(modes.labels[module]) for module in largest_first if module in called)
        return _shortened([f"{label} x {count}" if count > 1 else label for label, count in counts.items()])

    traffic: Counter[str] = Counter()
    for event, nbytes in monitor.traffic.items():
        traffic[f"{event.op} in {_pattern(event.module)}"] += nbytes
    gathered = _shortened([f"{where}: {_size(nbytes)}" for where, nbytes in traffic.most_common() if nbytes > 64])
    lines = [
        f"seqplan: {type(model).__name__} on {monitor.group.size} CP ranks, after its first step",
        f"  local regions, at stock speed: {listed(modes.regions)}",
        f"  modules that see shards: {listed(module for module in modes.on_shards if module is not model)}",
        f"  ops that gathered or moved tokens, with the size of their whole tensors: {gathered}",
    ]
    return "\n".join(map(printable, lines))


def _pattern(label: str) -> str:
    return re.sub(r"(?<![^.])\d+(?=[. ])", "*", label)


def _shortened(items: list[str]) -> str:
    more = f", and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more or "none"


def plan_as_run(step: Step, weights: torch.dtype, keys: Keys) -> Compiled | None:
    """The step's plan, with the keys that describe the real job. weights: the dtype of most of them."""
    if step.plan is None:
        return None
    dtype = step.autocast if step.autocast is not None and weights == torch.float32 else weights
    found: dict[tuple[str | int, ...], object] = {
        ("training", "master_weights"): dtype != weights,
        ("topology", "dp"): parallel_dims_of(step.plan).dp,
    }
    if (name := str(dtype).removeprefix("torch.")) in ITEM_BYTES:
        found["dtype",] = name
    if step.device.type not in ("cpu", "meta") and step.plan.spec.topology.device_memory is None:
        properties = torch.get_device_module(step.device).get_device_properties(step.device)
        found["topology", "device_memory"] = properties.total_memory
    return as_run(step.plan, {**found, **keys})


def disagreement(written: Compiled, real: Compiled) -> str | None:
    """What to log before the first step, if anything."""
    found, has_limit = differences(written.user_spec, real), real.spec.topology.device_memory is not None
    job = priced(real) if found or has_limit else None
    is_too_large = job is not None and has_limit and not job.fits
    if not (found or is_too_large):
        return None
    lines = [f"seqplan: this run differs from its spec: {'; '.join(found)}."] if found else ["seqplan:"]
    if job is not None:
        lines.append(_peak(job))
    if job is not None and is_too_large:
        lines.append(f"That will not fit in {_size(job.device_bytes or 0)}. {next_setting(job)}")
    return printable(" ".join(lines))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator: can't allocate" in str(error)


def add_memory_note(error: BaseException, real: Compiled) -> None:
    lines = [f"seqplan: the batch has {'; '.join(_lengths(real, name) for name in real.shapes)}."]
    if (job := priced(real)) is None:
        lines.append("Next, try memory.checkpoint: layers, or a larger topology.cp.")
    else:
        lines += [_peak(job), next_setting(job)]
    note = printable(" ".join(lines))
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        error.args = (f"{error}\n{note}",)


def _lengths(plan: Compiled, sequence: str) -> str:
    shape, rows = plan.shape(sequence), 1 if plan.spec.sequences[sequence].feeds else plan.batch_rows()
    longest = max(length for row in shape.rows for length in row.documents)
    held = rows * int(plan.layout(sequence).sizes().max())
    return f"{rows} x {shape.length:,} tokens of {sequence}, up to {longest:,} in a document and {held:,} on a rank"


def _peak(job: Job) -> str:
    listed = ", ".join(f"{name} {_size(size)}" for name, size in job.peak.parts.items() if size)
    return f"The predicted peak is {_size(job.peak.total)}, in {job.peak.name}: {listed}."


def _size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 3)
    size = nbytes / 1024**power
    return f"{size:.{3 if size < 999 else 4}g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
