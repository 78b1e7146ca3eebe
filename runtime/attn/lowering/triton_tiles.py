"""The launches of an attend step in a Triton program: a library call for each large tile, and one for all the rest."""

import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from planner.backend import ALL_ROWS, Attend, ShardSpec, Value
from runtime.attn.lowering.base import Frame, Lowering, Op
from runtime.attn.lowering.triton_sums import Add, RunningSum
from runtime.base.upload import upload
from runtime.kernels import record_use
from runtime.kernels.base import Tile
from runtime.kernels.device.large_tiles import LargeTileKernel, ShapeBudget
from runtime.kernels.device.windows import Window, joined
from runtime.kernels.triton import backward, config, forward
from runtime.kernels.triton.spans import intervals_of, span_table

# The elements that one program of the statistics kernel reads of each tensor.
_PROGRAM_SIZE = 8192


class _Side(NamedTuple):
    """The blocks of queries, or of keys, in one launch."""

    table: Tensor
    programs: int
    writer: int


class StepTiles:
    """A step's tiles, with tokens counted through all rows. Forward and backward share them."""

    def __init__(self, lowering: Lowering, step: Attend, tiles: list[Tile]) -> None:
        schedule, traits, library = lowering.schedule, lowering.traits, lowering.kernels.large_tiles
        self._lowering, self._library = lowering, library
        self._queries, self._keys = schedule.size(step.queries), schedule.size(step.keys)
        large: list[Tile] = []
        ragged = tiles
        if library is not None and len(schedule.head_runs()) == 1:
            large, ragged = _sorted_by_size(library, ragged, _shape_budget(lowering))
        self._large, self.ragged = self._through_all_rows(large), self._through_all_rows(ragged)
        for name, taken in ((config.NAME, ragged), (library and library.name, large)):
            if name and taken:
                why = "it is the fused kernel for cuda" if taken is ragged else "it is the fastest on large tiles"
                record_use(schedule.compiled, schedule.name, name, why)
        group = schedule.sizes.heads // schedule.sizes.kv_heads
        self._fixed: dict[str, Any] = {
            "subsequence": zlib.crc32(step.name.encode()) >> 1,
            "queries": lowering.flat_tokens(step.queries),
            "keys": lowering.flat_tokens(step.keys),
            "row_length": self._queries[0],
            "heads": self._queries[1],
            "kv_heads": self._keys[1],
            "group": group,
            "skipped": schedule.heads.start % group,
            "D": traits.head_dim,
            "DV": traits.value_dim,
            "D_PADDED": config.padded(traits.head_dim),
            "DV_PADDED": config.padded(traits.value_dim),
        }
        has_masks = ragged and (traits.mask or traits.planned_mask)
        self._positions = [self._positions_of(side) if has_masks else None for side in (step.queries, step.keys)]

    def forward(self, step: Attend, result: RunningSum) -> list[Op]:
        ops: list[Op] = [
            partial(self._library_forward, step, tile, Window.of(tile), result.adds_tokens(tile.queries[1]))
            for tile in self._large
        ]
        if not self.ragged:
            return ops
        blocks = config.configs(self._lowering.traits)[0]
        side = self._side(result, blocks, by_keys=False)
        fixed = self._fixed | _launch_options(blocks) | {"writer": side.writer, "closes": int(not result.is_remote)}

        def launch(frame: Frame) -> None:
            q, k, v = map(frame.workspace.tensors.__getitem__, step.reads)
            forward.forward_kernel[side.programs,](
                q, k, v, side.table, result.target(frame), result.writers, **self._options(frame), **fixed
            )

        return [*ops, launch]

    def backward(self, step: Attend, dq: RunningSum, dkv: RunningSum) -> list[Op]:
        ops: list[Op] = []
        for tile in self._large:
            adds = dq.adds_tokens(tile.queries[1]), dkv.adds_tokens(tile.keys[1])
            ops.append(partial(self._library_backward, step, tile, Window.of(tile), adds))
        if not self.ragged:
            return ops
        blocks, statistics = config.configs(self._lowering.traits)[1], statistics_value(step.queries)
        by_queries, by_keys = self._side(dq, blocks, by_keys=False), self._side(dkv, blocks, by_keys=True)
        fixed = self._fixed | _launch_options(blocks)

        def launch(frame: Frame) -> None:
            q, _, _, dout, k, v = map(frame.workspace.tensors.__getitem__, step.reads)
            backward.backward_kernel[by_keys.programs + by_queries.programs,](
                (q, k, v, dout, frame.workspace.tensors[statistics]),
                *(by_queries.table, dq.writers, by_queries.writer, *frame.scratch[dq]),
                *(by_keys.table, dkv.writers, by_keys.writer, *frame.scratch[dkv]),
                by_keys.programs,
                **self._options(frame),
                **fixed,
            )

        return [*ops, launch]

    def statistics(self, step: Attend) -> Op:
        """The launch that prepares the lse and delta, once for all steps on the same queries."""
        fixed = {name: self._fixed[name] for name in ("queries", "heads", "DV", "DV_PADDED")}
        block, value = _PROGRAM_SIZE // fixed["DV_PADDED"], statistics_value(step.queries)
        grid, shape = (-(-fixed["queries"] // block) * fixed["heads"],), (fixed["heads"], 2, fixed["queries"])

        def launch(frame: Frame) -> None:
            out, lse, dout = map(frame.workspace.tensors.__getitem__, step.reads[1:4])
            result = frame.workspace.tensors[value] = lse.new_empty(shape)
            backward.statistics_kernel[grid](out, dout, lse, result, BLOCK=block, **fixed)

        return launch

    def _side(self, total: RunningSum, blocks: config.Config, *, by_keys: bool) -> _Side:
        intervals = intervals_of(self.ragged, by_keys=by_keys, all_partial=self._lowering.traits.mask)
        table, count = span_table(intervals, tokens=total.tokens, block=blocks.block, step=blocks.step)
        on_device = upload(table, self._lowering.traits.device)
        return _Side(on_device, count * total.heads, total.add_writer(intervals.token))

    def _options(self, frame: Frame) -> dict[str, Any]:
        scores, heads = frame.scores, self._lowering.schedule.heads
        masks = tuple(_with_strides(mask, heads) for mask in (scores.mask, scores.planned_mask) if mask is not None)
        options = {"scale": scores.scale, "softcap": scores.softcap, "dropout": scores.dropout or None}
        return {"masks": (masks, *self._positions), "seed": frame.seed, **options}

    def _library_forward(self, step: Attend, tile: Tile, window: Window, merge: Add, frame: Frame) -> None:
        assert self._library is not None
        q, k, v = map(frame.workspace.tensors.__getitem__, step.reads)
        operands = _tokens(q, tile.q0, tile.q1), _tokens(k, tile.k0, tile.k1), _tokens(v, tile.k0, tile.k1)
        merge(frame, [result.contiguous() for result in self._library.forward(*operands, window, frame.scores)])

    def _library_backward(self, step: Attend, tile: Tile, window: Window, adds: tuple[Add, Add], frame: Frame) -> None:
        assert self._library is not None
        tensors = [frame.workspace.tensors[value] for value in step.reads]
        q, out, lse, dout = (_tokens(tensor, tile.q0, tile.q1) for tensor in tensors[:4])
        k, v = (_tokens(tensor, tile.k0, tile.k1) for tensor in tensors[4:])
        lse = lse[..., 0].mT.clone(memory_format=torch.contiguous_format)
        gradients = self._library.backward((q, k, v, out, lse, dout), window, frame.scores)
        dq, dk, dv = (gradient.contiguous() for gradient in gradients)
        adds[0](frame, [dq])
        adds[1](frame, [dk, dv])

    def _positions_of(self, shard_spec: ShardSpec) -> Tensor:
        lowering = self._lowering
        return upload(np.tile(lowering.schedule.positions(shard_spec), lowering.batch), lowering.traits.device)

    def _through_all_rows(self, tiles: list[Tile]) -> list[Tile]:
        if self._lowering.batch == 1:
            return tiles
        moved = []
        for tile in tiles:
            for row in range(self._lowering.batch) if tile.row == ALL_ROWS else [tile.row]:
                q, k = row * self._queries[0], row * self._keys[0]
                corners = (tile.q0 + q, tile.q1 + q, tile.k0 + k, tile.k1 + k)
                moved.append(Tile(*corners, tile.min_offset + q - k, tile.max_offset + q - k, *tile[6:]))
        return moved


def statistics_value(queries: ShardSpec) -> Value:
    return Value("statistics", queries)


def _launch_options(blocks: config.Config) -> dict[str, int]:
    return {"BLOCK": blocks.block, "STEP": blocks.step, "num_warps": blocks.warps, "num_stages": blocks.stages}


def _shape_budget(lowering: Lowering) -> ShapeBudget | None:
    """The tiles of a pack differ in each batch."""
    compiled, name = lowering.schedule.compiled, lowering.schedule.name
    return None if compiled.is_packed(name) else compiled.plan_state.get(ShapeBudget)


def _sorted_by_size(
    library: LargeTileKernel, tiles: list[Tile], budget: ShapeBudget | None
) -> tuple[list[Tile], list[Tile]]:
    large, ragged = [], [tile for tile in tiles if tile.partial]
    for tile in joined([tile for tile in tiles if not tile.partial]):
        taken, left = library.cut(tile, budget)
        large += taken
        ragged += left
    return large, ragged


def _tokens(tensor: Tensor, start: int, stop: int) -> Tensor:
    """[1, tokens, heads, dim] of a contiguous tensor, with strides that do not depend on that tensor's length."""
    _, _, heads, width = tensor.shape
    tokens, token = stop - start, heads * width
    first = tensor.storage_offset() + start * token
    return tensor.as_strided((1, tokens, heads, width), (tokens * token, token, width, 1), first)


def _with_strides(mask: Tensor, heads: slice) -> tuple[Tensor | int, ...]:
    mask = mask[:, heads] if mask.shape[1] > 1 else mask
    return mask, *(stride if size > 1 else 0 for stride, size in zip(mask.stride(), mask.shape, strict=True))
