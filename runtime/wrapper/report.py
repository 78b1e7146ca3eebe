"""The few lines that a wrapped model logs after its first step."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

from torch import nn

from planner.backend import printable
from runtime.sharded_tensor.monitor import Monitor
from runtime.wrapper.module_modes import ModuleModes

logger = logging.getLogger("seqplan")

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


def _size(nbytes: int) -> str:
    power = min((nbytes.bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**power:.3g} {('B', 'KiB', 'MiB', 'GiB')[power]}"
