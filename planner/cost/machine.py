"""The hardware that a spec names, as prices in seconds. Arrays have one entry for each rank."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.binding.bound_plan import BoundPlan
from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, ints
from planner.spec.hardware import Hardware, Link
from planner.spec.resolve import Heads, hardware_of, nodes_of
from planner.spec.schema import ITEM_BYTES, Spec

Floats = NDArray[np.float64]

# A partial tile's mask is read as bool, written as float32, and read again by the kernel.
_MASK_BYTES = 9
# The shortest side of a tile that goes to cuDNN, unless the hardware has a `library_tile`. The tiles of a pack differ
# in each batch, so cuDNN gets only blocks of a few sizes from them.
LARGE_TILE, LARGE_BLOCK = 2048, 8192
# Without Triton, torch's ops gather a call's operands and merge its results.
_LAUNCHES_OF_A_TORCH_CALL = 10


def sum_by(rank: Ints, amounts: NDArray[np.generic], ranks: int) -> Floats:
    """It adds in the order given, so that every machine gets the same bits and so the same plan."""
    return np.bincount(rank, amounts.astype(np.float64), ranks).astype(np.float64)


def max_by(rank: Ints, amounts: Floats, floor: Floats) -> Floats:
    most = floor.copy()
    np.maximum.at(most, rank, amounts)
    return most


class Work(NamedTuple):
    """What some tiles ask of a kernel. All but `calls` and `masked` count each head and row.

    diagonal: the queries whose row a diagonal cuts, twice where both do. masked: the pairs under a general mask.
    queries, keys: those of all tiles. call_queries, call_keys: the most that one call has.
    large: the share of the pairs that a Triton program leaves to a library. large_tiles: the calls for those.
    """

    calls: Floats
    pairs: Floats
    diagonal: Floats
    masked: Floats
    queries: Floats
    keys: Floats
    call_queries: Floats
    call_keys: Floats
    large: Floats
    large_tiles: Floats

    @classmethod
    def of(
        cls,
        tiles: Bands,
        heads: Ints,
        kv_heads: Ints,
        *,
        rows: int,
        strip: int | None,
        library_tile: int | None,
        packed: bool,
    ) -> "Work":
        ranks, height = len(heads), tiles.q1 - tiles.q0
        copies = np.where(tiles.row == ALL_ROWS, float(rows), 1.0)
        lower = np.clip(tiles.k1 - 1 + tiles.min_offset - tiles.q0, 0, height)
        upper = np.clip(tiles.q1 - 1 - tiles.k0 - tiles.max_offset, 0, height)
        counts = (tiles.pairs(), height, tiles.k1 - tiles.k0)
        pairs, queries, keys = (copies * count.astype(np.float64) for count in counts)
        amounts = (pairs, copies * (lower + upper), pairs * tiles.partial, queries, keys)
        pairs, diagonal, masked, all_queries, all_keys = (sum_by(tiles.rank, each, ranks) for each in amounts)
        side = np.minimum(height, tiles.k1 - tiles.k0)
        is_large = (side >= (LARGE_BLOCK if packed else LARGE_TILE)) & (upper == 0) & (tiles.partial == 0)
        large_tiles = sum_by(tiles.rank, copies * is_large, ranks)
        if library_tile is not None:
            is_large = (np.minimum(side, tiles.max_offset - tiles.min_offset + 1) >= library_tile) & (
                tiles.partial == 0
            )
            large_tiles = np.minimum(sum_by(tiles.rank, is_large, ranks), 1)
        large = sum_by(tiles.rank, amounts[0] * is_large, ranks) / np.maximum(pairs, 1)
        if strip is None:
            calls, queries, keys = (pairs > 0).astype(np.float64), all_queries, all_keys
        else:
            calls = sum_by(tiles.rank, 1 + np.maximum(lower, upper) // strip, ranks)
            queries, keys = (max_by(tiles.rank, each, np.zeros(ranks)) for each in (queries, keys))
        sizes = (all_queries * heads, all_keys * kv_heads, queries * heads, keys * kv_heads)
        return cls(calls, pairs * heads, diagonal * heads, masked, *sizes, large, large_tiles)

    def moved_bytes(self, sizes: Heads, item: int, *, backward: bool, triton: bool = False) -> Floats:
        """Around each call its operands are read, and its results are written and added to wide sums.

        triton: only the results of large tiles are added in a pass of their own.
        """
        summed = item + (item + 2 * max(item, 4)) * (self.large if triton else 1)
        both = sizes.head_dim + sizes.value_dim
        if backward:
            query, key = sizes.head_dim * summed + (both + sizes.value_dim) * item, both * (item + summed)
        else:
            query, key = sizes.value_dim * summed + sizes.head_dim * item, both * item
        moved: Floats = self.queries * query + self.keys * key + self.masked * (1 if triton else _MASK_BYTES)
        return moved

    def launches(self, *, backward: bool, triton: bool) -> Floats:
        """Around a library's call, its result is merged, or its three gradients are added."""
        if triton:
            return ((self.pairs > 0) & (self.large < 1)) + self.large_tiles * (4 if backward else 2)
        return self.calls * _LAUNCHES_OF_A_TORCH_CALL


def pair_flops(sizes: Heads, *, backward: bool) -> int:
    """Two products forward and five backward."""
    return 2 * (3 * sizes.head_dim + 2 * sizes.value_dim if backward else sizes.head_dim + sizes.value_dim)


@dataclass(frozen=True, eq=False)
class Machine:
    """stated: the spec names the hardware. node: the node of each rank of the first CP group.

    kernel: `topology.kernel`.
    """

    hardware: Hardware
    stated: bool
    dtype: str
    node: Ints
    kernel: str

    @classmethod
    def of(cls, spec: Spec) -> "Machine":
        topology = spec.topology
        stated = topology.hardware is not None
        return cls(hardware_of(topology), stated, spec.dtype, ints(nodes_of(topology)), topology.kernel)

    @property
    def item(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def accum_item(self) -> int:
        return max(self.item, 4)

    @property
    def triton(self) -> bool:
        """Whether our Triton kernels run the program."""
        has_rate = self.hardware.kernel.nearest(self.dtype)[1].forward.ragged_tflops is not None
        return has_rate and self.item == 2 and self.kernel in ("auto", "cuda")

    def work(self, tiles: Bands, heads: Ints, kv_heads: Ints, *, rows: int, packed: bool) -> Work:
        strip, library_tile = self.hardware.strip, self.hardware.kernel.nearest(self.dtype)[1].library_tile
        return Work.of(tiles, heads, kv_heads, rows=rows, strip=strip, library_tile=library_tile, packed=packed)

    @property
    def host_runs_ahead(self) -> bool:
        """On an accelerator the host only queues work, so its time counts only where the device runs out of it."""
        return self.hardware.launch_us is not None

    def host_seconds(self, *, launches: Floats | float = 0, messages: Floats | float = 0) -> Floats:
        """The host's time for one step."""
        hardware = self.hardware
        microseconds = hardware.step_us + launches * (hardware.launch_us or 0) + messages * hardware.message_us
        return np.broadcast_to(microseconds * 1e-6, self.node.shape)

    @property
    def links(self) -> tuple[Link, Link]:
        """Inside a node, and between nodes."""
        return self.hardware.inside_node, self.hardware.between_nodes or self.hardware.inside_node

    def copy_seconds(self, moved_bytes: Floats) -> Floats:
        return moved_bytes / (self.hardware.memory_gb_per_s * 1e9)

    def kernel_seconds(self, work: Work, sizes: Heads, *, backward: bool) -> Floats:
        speeds = self.hardware.kernel.nearest(self.dtype)[1]
        speed = speeds.backward if backward else speeds.forward
        flops = (work.pairs + work.diagonal * speed.diagonal_keys) * pair_flops(sizes, backward=backward)
        tflops, calls = (speed.flash_tflops if self.kernel == "cuda-flash" else None) or speed.tflops, work.calls
        flop_seconds: Floats | float = 1e-12 / tflops
        if self.triton:
            flop_seconds = 1e-12 * (work.large / tflops + (1 - work.large) / (speed.ragged_tflops or tflops))
            calls = work.launches(backward=backward, triton=True)
        products = (flops + work.pairs * speed.softmax_flops) * flop_seconds
        copies = self.copy_seconds(work.moved_bytes(sizes, self.item, backward=backward, triton=self.triton))
        return products + copies + calls * speed.call_us * 1e-6

    def wire_seconds(self, sender: Ints, receiver: Ints, size: Floats, *, batched: bool) -> tuple[Floats, Floats]:
        """How long each rank's links take over some messages, and how much of that is lost to computing.

        batched: they go out as a batch of sends and receives, and not as one all-to-all.
        """
        ranks, crossing = len(self.node), self.node[sender] != self.node[receiver]
        busy, lost = np.zeros(ranks), np.zeros(ranks)
        for link, own in zip(self.links, (~crossing, crossing), strict=True):
            if not own.any():
                continue
            ends, sizes = (sender[own], receiver[own]), size[own]
            seconds = np.maximum(*(sum_by(end, sizes, ranks) for end in ends)) / (link.rate(batched) * 1e9)
            for end in ends if link.peer_gb_per_s else ():
                seconds = max_by(end, sizes / ((link.peer_gb_per_s or link.gb_per_s) * 1e9), seconds)
            turns = (seconds > 0).astype(np.float64)
            if batched and link.one_peer_at_a_time:
                turns = np.maximum(*(sum_by(end, sizes > 0, ranks) for end in ends))
            busy = np.maximum(busy, seconds + turns * link.latency_us * 1e-6)
            lost += seconds * (1 - link.overlap)
        return busy, lost


def machine_of(bound: BoundPlan) -> Machine:
    return Machine.of(bound.spec)
