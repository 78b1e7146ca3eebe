"""What one forward knows about its shards: which module is running, what was communicated, and who is in step."""

import time
import zlib
from collections import Counter
from typing import NamedTuple

from torch import Tensor

from runtime.base import process_groups
from runtime.base.torch_internals import in_backward
from runtime.comm.transport import Group

_LONE_READ_SECONDS = 10


class Event(NamedTuple):
    """An op that looked across tokens. `module` is a name and class, such as `blocks.0 (Block)`."""

    op: str
    module: str
    sequence: str

    def __str__(self) -> str:
        return f"{self.op} in {self.module}"


class Monitor:
    """One for each forward of a wrapped model. Its shards keep it alive, so backward has it too.

    modules: those that are running and see shards, outermost first. op: the running op, and
    sequence: that of its tokens. origin: the module that made its operand.
    guarded: the model holds code that might read a shard on one rank alone, so the ranks check in with each other.
    traffic: the bytes of the whole tensors that each op has communicated.
    mean_losses: each mean cross-entropy of the running forward, and the weight of its targets.
    watches_integers: ops on ids and positions count as mixing too.
    watches_positions: so does an op that combines a shard with a whole tensor that has a value per token.
    mixed: for each sequence, the first op of the forward since its last attention that combined tokens.
    gathered: likewise, the first that communicated.
    """

    def __init__(self, group: Group, *, guarded: bool = False, sequence: str = "text") -> None:
        self.group, self.guarded, self.sequence = group, guarded and group.size > 1, sequence
        self.modules: list[str] = []
        self.origin = "the model"
        self.op, self.finished, self.watches_integers = "", False, False
        self.mean_losses: list[tuple[Tensor, Tensor]] = []
        self._lent: list[tuple[str, Tensor, Tensor]] = []
        self.traffic: Counter[Event] = Counter()
        self.watches_positions = False
        self.mixed: dict[str, Event] = {}
        self.gathered: dict[str, Event] = {}

    def where(self) -> str:
        return self.modules[-1] if self.modules else "backward" if self.finished and in_backward() else "the model"

    def event(self, op: str | None = None) -> Event:
        return Event(op or self.op, self.where(), self.sequence)

    def mixes(self, op: str | None = None, *, communicates: bool = False) -> None:
        if self.finished:
            return
        self.mixed.setdefault(self.sequence, self.event(op))
        if communicates:
            self.gathered.setdefault(self.sequence, self.event(op))

    def communicates(self, nbytes: int, *, mixes: bool, op: str | None = None) -> None:
        """Call this before a collective that the model's own code has caused."""
        op = op or self.op
        self.traffic[self.event(op)] += nbytes
        if mixes:
            self.mixes(op, communicates=True)
        if self.finished and not in_backward():
            self._meet(op)
        else:
            self.check_in(op)

    def check_in(self, what: str) -> None:
        """Make sure that all ranks are at the same point, before a collective that would hang if they were not."""
        if not self.guarded:
            return
        place = f"{what} in {self.where()}"
        if len({row[0] for row in self.group.all_gather([zlib.crc32(what.encode())])}) > 1:
            places = self.group.all_gather_text(place)
            ranks = {text: rank for rank, text in reversed([*zip(self.group.members, places, strict=True)])}
            listed = "; ".join(f"rank {rank} is at {text}" for text, rank in ranks.items())
            raise ValueError(f"The ranks of a CP group run different code: {listed}. {self._read_advice()}")

    def lend(self, copy: Tensor) -> None:
        """For a gathered copy that numpy gets. `torch.from_numpy` would write to it even if it is read-only."""
        if not self.finished:
            self._lent.append((self.where(), copy, copy.clone()))

    def check_lent(self) -> None:
        lent, self._lent = self._lent, []
        for where, copy, before in lent:
            if not ((copy == before) | before.isnan()).all():
                raise ValueError(f"{where} writes to a shard through numpy, which has only a copy. Use torch's ops.")

    def local_advice(self) -> str:
        return f"If the module treats each token alone, name it in sequences.{self.sequence}.local."

    def _read_advice(self) -> str:
        return f"Reading a shard's values is collective, so every rank must do it. {self.local_advice()}"

    def _meet(self, op: str) -> None:
        """Outside forward and backward the others may be anywhere, so they are awaited in the store, for a while."""
        if self.group.size == 1:
            return
        store, key, size = process_groups.store(), f"seqplan/reads/{self.group.members}", self.group.size
        arrived = store.add(key, 1)
        goal, deadline = -(-arrived // size) * size, time.monotonic() + _LONE_READ_SECONDS
        while arrived < goal:
            if time.monotonic() > deadline:
                store.add(key, -1)
                raise ValueError(
                    f"Rank {self.group.members[self.group.index]} reads a shard that was kept from {self.origin} "
                    f"({op}), and the other ranks did not within {_LONE_READ_SECONDS} s. {self._read_advice()}"
                )
            time.sleep(0.001)
            arrived = store.add(key, 0)
