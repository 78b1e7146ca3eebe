"""What a shard needs of the forward that made it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from runtime.sharded_tensor.monitor import Monitor
from runtime.sharded_tensor.placement import Placement


class ShardContext:
    """Enough to run ops on shards. A wrapped model's `CPContext` adds the plan, attention and random streams.

    lengths: of the batch's sequences. slices: for (a slice's placement, the size it was cut from, its start), the
    placement that it was cut from, so that its gradient returns there and needs no move later.
    """

    def __init__(self, monitor: Monitor, lengths: tuple[int, ...] = ()) -> None:
        self.group, self.monitor, self.lengths = monitor.group, monitor, lengths
        self.slices: dict[tuple[Placement, int, int], Placement] = {}
        self.joins: dict[tuple[Placement, ...], Placement] = {}

    def rank_stream(self) -> AbstractContextManager[None]:
        """Inside, each rank draws its own random numbers."""
        return nullcontext()

    def is_averaged(self, leaf: Tensor) -> bool:
        """Whether something averages this leaf's `.grad` over the ranks after backward."""
        return False

    def is_weight_shape(self, shape: Sequence[int]) -> bool:
        """Whether a plain gradient of this shape may be one that a region has left, which differs by rank."""
        return False

    def attention_function(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
    ) -> object:
        """The result of one of torch's attention functions, or NotImplemented to run it op by op."""
        return NotImplemented

    def entering_backward(self, *, communicates: bool) -> None:
        """Called as backward reaches an output, or code that ran on local tensors."""
