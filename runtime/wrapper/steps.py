"""A record of a wrapped model's recent steps, and the rank that they show to be slow."""

import logging
import statistics
from collections import deque
from dataclasses import dataclass, field

import torch

from planner.backend import Compiled, LayerStats, imbalance
from runtime.base.meter import Costs
from runtime.comm.transport import Group

logger = logging.getLogger("seqplan")

WINDOW = 10
"""A rank is steadily slow if it is so in each of this many steps."""
_SLOWER, _NOTICEABLE_US = 1.2, 5_000


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """None where autocast is off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


@dataclass(eq=False)
class Step:
    """One forward and its backward."""

    device: torch.device
    autocast: torch.dtype | None
    is_training: bool
    costs: Costs = field(default_factory=Costs)
    batch: Compiled | None = None
    """The plan, bound to the batch."""
    attention: dict[str, Compiled] = field(default_factory=dict)
    """For each layer type that ran, the plan that it ran by."""
    is_finished: bool = False

    @property
    def plan(self) -> Compiled | None:
        """The batch's, unless the spec did not describe the model's attention."""
        plans = list(self.attention.values())
        return self.batch if self.batch in plans or not plans else plans[0]

    @property
    def is_measured(self) -> bool:
        return self.is_finished and None not in (self.costs.attention.seconds(), self.costs.stalls.seconds())

    def balance(self) -> float:
        """Attention's work on the busiest rank over the mean, in the layer type with most work."""
        pairs = [LayerStats.of(plan, name).pairs for name, plan in self.attention.items()]
        return imbalance(max(pairs, key=sum, default=[]))

    def busy_microseconds(self) -> list[int]:
        """Without waits: of the host, and of the device in attention."""
        if not self.is_measured:
            return [0, 0]
        costs = self.costs
        in_attention = (costs.attention.seconds() or 0) - (costs.stalls.seconds() or 0)
        return [max(round(1e6 * each), 0) for each in (costs.host_seconds - costs.host_waiting, in_attention)]


class StepLog:
    def __init__(self) -> None:
        self.recent: deque[Step] = deque(maxlen=WINDOW + 1)
        self._window: deque[Step] = deque(maxlen=WINDOW)
        self._named: set[int] = set()

    def begin(self, step: Step, group: Group) -> None:
        """Collective over the ranks that share a batch."""
        self.recent.append(step)
        if not step.is_training:
            return
        if len(self._window) == WINDOW and group.size > 1:
            self._name_slow_ranks(group)
            self._window.clear()
        self._window.append(step)

    def last(self, *, training: bool = False) -> Step | None:
        """The latest that the device has got through."""
        steps = reversed(self.recent)
        return next((step for step in steps if step.is_measured and (step.is_training or not training)), None)

    def _name_slow_ranks(self, group: Group) -> None:
        rows = group.all_gather([x for step in self._window for x in step.busy_microseconds()], "compare the speeds")
        if group.index != 0:
            return
        for index, rank in enumerate(group.members):
            usual = [statistics.median(column) for column in zip(*rows[:index], *rows[index + 1 :], strict=True)]
            for kind in range(2):
                times = [pair for pair in zip(rows[index][kind::2], usual[kind::2], strict=True) if all(pair)]
                is_slow = all(own > max(_SLOWER * others, others + _NOTICEABLE_US) for own, others in times)
                if is_slow and len(times) >= WINDOW - 2 and rank not in self._named:
                    self._name(rank, statistics.median(own / others for own, others in times))

    def _name(self, rank: int, ratio: float) -> None:
        # The plan itself may have given it more work.
        if ratio > _SLOWER * statistics.median(step.balance() for step in self._window):
            self._named.add(rank)
            logger.warning(
                f"seqplan: rank {rank} is steadily slow. Over {WINDOW} steps it computed {ratio:.1f} times as long as "
                "the other ranks of its group, which wait for it. Look at its device's clocks, and at its host's load."
            )
