"""Which tiles of a step a Triton program leaves to libraries, and the ops that call them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from planner.backend import Attend
from runtime.attn.lowering.base import Frame, Lowering, Op
from runtime.attn.lowering.triton_sums import Add, RunningSum
from runtime.kernels.base import Tile
from runtime.kernels.choice import Route, route_for
from runtime.kernels.device.varlen import PackedRanges
from runtime.kernels.device.windows import joined
from runtime.kernels.libraries.base import Library, LibraryCall, Room, ShapeBudget


def share_out(
    lowering: Lowering, step: Attend, tiles: list[Tile], routes: tuple[Route, ...]
) -> tuple[list[tuple[Library, LibraryCall]], list[Tile]]:
    """The calls of libraries, and the tiles that are left to our own kernels. Tokens count through all rows."""
    schedule, compiled = lowering.schedule, lowering.schedule.compiled
    if not any(route.libraries for route in routes) or len(schedule.head_runs()) > 1:
        return [], tiles
    # The tiles of a pack differ in each batch.
    shapes_repeat = lowering.kernels.in_trial or not compiled.is_packed(schedule.name)
    budget = compiled.plan_state.get(ShapeBudget) if shapes_repeat else None
    most_tokens = 2 * max(lowering.flat_tokens(step.queries), lowering.flat_tokens(step.keys))
    left, calls = [tile for tile in tiles if tile.partial], []
    offered: dict[tuple[Library, ...], list[Tile]] = defaultdict(list)
    for tile in joined([tile for tile in tiles if not tile.partial]):
        offered[route_for(routes, tile.side).libraries].append(tile)
    # What a library leaves goes to the next of its route, together with all else that is meant for that one.
    while waiting := [libraries for libraries in offered if libraries]:
        library = max(waiting, key=len)[0]
        own = [libraries for libraries in waiting if libraries[0] == library]
        smallest = min(route.smallest for route in routes if library in route.libraries)
        taken, rest = library.cut([t for each in own for t in offered.pop(each)], Room(smallest, most_tokens, budget))
        offered[min(own, key=len)[1:]] += rest
        overlaps = compiled.spec.topology.cp > 1
        calls += [(library, LibraryCall.of(*each, lowering.traits.device, overlaps=overlaps)) for each in taken]
    return calls, left + offered[()]


def forward_op(step: Attend, library: Library, call: LibraryCall, result: RunningSum) -> Op:
    merge = _adds(result, call.queries)

    def run(frame: Frame) -> None:
        q, k, v = map(frame.workspace.tensors.__getitem__, step.reads)
        out, lse = library.forward([*_packed(call.queries, q), *_packed(call.keys, k, v)], call, frame.scores)
        merge(frame, [out.contiguous(), (lse if call.queries.in_order else lse.T).contiguous()])

    return run


def backward_op(step: Attend, library: Library, call: LibraryCall, dq: RunningSum, dkv: RunningSum) -> Op:
    add_dq, add_dkv = _adds(dq, call.queries), _adds(dkv, call.keys)

    def run(frame: Frame) -> None:
        tensors = [frame.workspace.tensors[value] for value in step.reads]
        q, out, lse, dout = _packed(call.queries, *tensors[:4])
        lse = lse[..., 0].T.clone(memory_format=torch.contiguous_format)
        gradients = library.backward([dout, q, *_packed(call.keys, *tensors[4:]), out, lse], call, frame.scores)
        add_dq(frame, [gradients[0].contiguous()])
        add_dkv(frame, [gradient.contiguous() for gradient in gradients[1:]])

    return run


def _packed(ranges: PackedRanges, *tensors: Tensor) -> Sequence[Tensor]:
    return [ranges.read(tensor)[0] for tensor in tensors]


def _adds(total: RunningSum, ranges: PackedRanges) -> Add:
    tokens = ranges.tokens
    return (
        total.adds_tokens(slice(int(tokens[0]), int(tokens[-1]) + 1)) if ranges.in_order else total.adds_packed(tokens)
    )
