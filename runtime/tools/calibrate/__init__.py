"""Measure the machine that the ranks run on, and write what the cost model needs as a hardware file."""

import os
import platform
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
import yaml

import planner
from planner.backend import (
    FORMAT,
    ITEM_BYTES,
    VERSION,
    Hardware,
    SpecError,
    compiled_of,
    printable,
    values,
    write_whole,
)
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.kernels.cpu.kernel import widens_below
from runtime.kernels.cpu.tiling import STRIP, WIDENED_BLOCK
from runtime.tools.calibrate.device import measure_capacity, measure_matmul
from runtime.tools.calibrate.kernel import measure_kernel, measure_launch, measure_memory
from runtime.tools.calibrate.links import measure_link, measure_message
from runtime.tools.calibrate.stopwatch import Stopwatch


def calibrate(path: Path, *, dtypes: Sequence[str], repeats: int) -> bool:
    """Every rank calls this. It returns True on the one that wrote the file."""
    try:
        dtypes = list(dict.fromkeys(map(values.choice(tuple(ITEM_BYTES)), dtypes)))
    except ValueError as error:
        raise SpecError(printable(f"--dtype {error}")) from None
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if world < 2:
        raise SpecError(
            "calibrate measures the links between ranks, so it needs two or more. "
            "Start it with: torchrun --nproc-per-node 2 -m runtime calibrate -o FILE"
        )
    group = parallel_dims_of(compiled_of(planner.compile({"topology": {"cp": world}}))).cp
    in_node = {row[0] for row in group.all_gather([int(os.environ.get("LOCAL_WORLD_SIZE", world))])}
    if len(in_node) > 1:
        raise SpecError("The nodes run different numbers of ranks. Give each the same --nproc-per-node.")
    _on_first_rank(group, path, lambda: _check_target(path))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device(accelerator.type, torch.accelerator.current_device_index()) if accelerator else None
    figures = _figures(Stopwatch(group, device or torch.device("cpu"), repeats), dtypes, in_node.pop())
    Hardware.model_validate(figures)
    how = f"{world} ranks, torch {torch.__version__}, {torch.get_num_threads()} CPU threads a rank"
    text = f"# Measured by `runtime calibrate`: {how}.\n" + yaml.safe_dump(figures, sort_keys=False)
    _on_first_rank(group, path, lambda: write_whole(path, text))
    return group.index == 0


def _figures(watch: Stopwatch, dtypes: Sequence[str], in_node: int) -> dict[str, Any]:
    rank, world, on_cpu = watch.group.index, watch.group.size, watch.device.type == "cpu"
    memory, strip = measure_memory(watch), STRIP if on_cpu else None
    kernels = {dtype: measure_kernel(watch, dtype, strip=strip, memory_gb_per_s=memory) for dtype in dtypes}
    first = rank - rank % in_node
    neighbours, nodes = list(range(first, first + in_node)), list(range(rank % in_node, world, in_node))
    near = neighbours if in_node > 1 else nodes
    message_us = measure_message(watch, near)
    name = platform.machine() if on_cpu else torch.get_device_module(watch.device).get_device_name(watch.device)
    figures = {
        "format": FORMAT,
        "version": VERSION,
        "name": f"{name} {'CPU ' * on_cpu}(calibrated)",
        "ranks_per_node": in_node,
        "kernel": {
            dtype: speeds | {"matmul_tflops": measure_matmul(watch, dtype)} for dtype, (speeds, _) in kernels.items()
        },
        "strip": strip,
        "widens": (on_cpu and widens_below(torch.bfloat16) == torch.inf) or None,
        "widened_queries": WIDENED_BLOCK[0] if on_cpu else None,
        "widened_keys": WIDENED_BLOCK[1] if on_cpu else None,
        "step_us": mean(step_us for _, step_us in kernels.values()),
        "message_us": message_us,
        "launch_us": None if on_cpu else measure_launch(watch),
        "memory_gb_per_s": memory,
        **measure_capacity(watch, in_node),
        "inside_node": measure_link(watch, near, message_us),
        "between_nodes": measure_link(watch, nodes, message_us) if 1 < in_node < world else None,
    }
    tidy: dict[str, Any] = _tidy(figures)
    return tidy


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(entry) for key, entry in value.items() if entry is not None}
    return float(f"{value:.3g}") if isinstance(value, float) else value


def _check_target(path: Path) -> None:
    """Before the measurements, so that they are not lost and nothing else is either."""
    if path.is_dir() or not path.resolve().parent.is_dir():
        raise OSError(0, "It is a folder" if path.is_dir() else "Its folder does not exist")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4096)
        if start.strip() and FORMAT.encode() not in start:
            raise OSError(0, "It exists and is not a hardware file. Remove it, or choose another name")
    if (path.is_file() or not path.exists()) and not os.access(path.resolve().parent, os.W_OK):
        raise OSError(0, "Its folder is read-only")


def _on_first_rank(group: Group, path: Path, action: Callable[[], None]) -> None:
    """If it fails, every rank raises."""
    failure = ""
    try:
        if group.index == 0:
            action()
    except OSError as error:
        failure = printable(f"{path}: cannot be written: {error.strerror}.")
    if failure := group.all_gather_text(failure)[0]:
        raise SpecError(failure)
