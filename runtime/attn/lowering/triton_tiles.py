"""The launches of an attend step in a Triton program: the libraries' calls, and one launch for all other tiles."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from planner.backend import ALL_ROWS, Attend, ShardSpec, Value
from runtime.attn.lowering import library_calls
from runtime.attn.lowering.base import Frame, Lowering, Op
from runtime.attn.lowering.triton_sums import RunningSum
from runtime.base.upload import upload
from runtime.kernels import record_use
from runtime.kernels.base import Tile
from runtime.kernels.choice import route_for
from runtime.kernels.triton import backward, config, forward
from runtime.kernels.triton.spans import intervals_of, span_table

# The elements that one program of the statistics kernel reads of each tensor.
_PROGRAM_SIZE = 8192


class _Launch(NamedTuple):
    """One of our attention kernels, on the blocks of queries or of keys. arguments: those that never change."""

    programs: int
    blocks: config.Config
    arguments: dict[str, Any]

    def descriptors(self, *tensors: Tensor) -> tuple[TensorDescriptor | None, ...]:
        if not self.blocks.descriptors:
            return (None,) * len(tensors)
        shapes = ([self.blocks.step, 1, config.padded(tensor.shape[3])] for tensor in tensors)
        return tuple(map(TensorDescriptor.from_tensor, (tensor.flatten(0, 1) for tensor in tensors), shapes))


class StepTiles:
    """The tiles of a step in one pass, with tokens counted through all rows. own: those for our own kernels."""

    def __init__(self, lowering: Lowering, step: Attend, tiles: list[Tile]) -> None:
        schedule, traits, kernels = lowering.schedule, lowering.traits, lowering.kernels
        self._lowering, self._step = lowering, step
        self._queries, self._keys = schedule.size(step.queries), schedule.size(step.keys)
        self._routes = kernels.backward if step.backward else kernels.forward
        self._calls, self.own = library_calls.share_out(lowering, step, self._through_all_rows(tiles), self._routes)
        for name in [config.NAME] * bool(self.own) + [library.name for library, _ in self._calls]:
            record_use(schedule.compiled, schedule.name, name, kernels.why(name))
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
        has_masks = self.own and (traits.mask or traits.planned_mask)
        self._positions = [self._positions_of(side) if has_masks else None for side in (step.queries, step.keys)]

    def forward(self, result: RunningSum) -> list[Op]:
        ops = [library_calls.forward_op(self._step, *call, result) for call in self._calls]
        if not self.own:
            return ops
        launch, closes = self._launch(result, self._configs().forward, by_keys=False), int(not result.is_remote)

        def run(frame: Frame) -> None:
            q, k, v = map(frame.workspace.tensors.__getitem__, self._step.reads)
            arguments = launch.arguments | self._options(frame) | {"WRITERS": result.writers, "closes": closes}
            forward.forward_kernel[launch.programs,](
                (q, k, v), launch.descriptors(k, v), target=result.target(frame), **arguments
            )

        return [*ops, run]

    def backward(self, dq: RunningSum, dkv: RunningSum) -> list[Op]:
        ops = [library_calls.backward_op(self._step, *call, dq, dkv) for call in self._calls]
        if not self.own:
            return ops
        configs = self._configs()
        by_keys = self._launch(dkv, configs.dkv, by_keys=True)
        if configs.dq is None:
            return [*ops, self._five_products(by_keys, dq, dkv)]
        by_queries = self._launch(dq, configs.dq, by_keys=False)

        def run(frame: Frame) -> None:
            q, k, v, dout, _ = operands = self._backward_operands(frame)
            backward.dkv_kernel[by_keys.programs,](
                operands, by_keys.descriptors(q, dout), DQ=None, **by_keys.arguments, **self._sums(frame, dkv)
            )
            backward.dq_kernel[by_queries.programs,](
                operands, by_queries.descriptors(k, v), **by_queries.arguments, **self._sums(frame, dq)
            )

        return [*ops, run]

    def _five_products(self, launch: _Launch, dq: RunningSum, dkv: RunningSum) -> Op:
        """Atomic sums have no first or last writer, so dQ goes through a tensor of its own."""
        tokens = slice(min(tile.q0 for tile in self.own), max(tile.q1 for tile in self.own))
        add = dq.adds_tokens(tokens)

        def run(frame: Frame) -> None:
            q, _, _, dout, statistics = operands = self._backward_operands(frame)
            part = torch.zeros_like(q, dtype=statistics.dtype)
            backward.dkv_kernel[launch.programs,](
                operands, launch.descriptors(q, dout), DQ=part, **launch.arguments, **self._sums(frame, dkv)
            )
            add(frame, [part.flatten(0, 1)[tokens]])

        return run

    def statistics(self) -> Op:
        """The launch that prepares the lse and delta, once for all steps on the same queries."""
        step = self._step
        fixed = {name: self._fixed[name] for name in ("queries", "heads", "DV", "DV_PADDED")}
        block, value = _PROGRAM_SIZE // fixed["DV_PADDED"], statistics_value(step.queries)
        grid, shape = (-(-fixed["queries"] // block) * fixed["heads"],), (fixed["heads"], 2, fixed["queries"])

        def launch(frame: Frame) -> None:
            out, lse, dout = map(frame.workspace.tensors.__getitem__, step.reads[1:4])
            result = frame.workspace.tensors[value] = lse.new_empty(shape)
            backward.statistics_kernel[grid](out, dout, lse, result, BLOCK=block, **fixed)

        return launch

    def _configs(self) -> config.Configs:
        """Those for the side of tile that has the typical pair."""
        sides, pairs = np.array([(tile.side, tile.pairs) for tile in self.own]).T
        return route_for(self._routes, np.exp(np.average(np.log(sides), weights=pairs))).configs

    def _launch(self, total: RunningSum, blocks: config.Config, *, by_keys: bool) -> _Launch:
        intervals = intervals_of(self.own, by_keys=by_keys, all_partial=self._lowering.traits.mask)
        table, count = span_table(intervals, tokens=total.tokens, block=blocks.block, step=blocks.step)
        arguments = {"TABLE": upload(table, self._lowering.traits.device), "writer": total.add_writer(intervals.token)}
        arguments |= {
            "BLOCK": blocks.block,
            "STEP": blocks.step,
            "num_warps": blocks.warps,
            "num_stages": blocks.stages,
        }
        return _Launch(count * total.heads, blocks, self._fixed | arguments)

    def _backward_operands(self, frame: Frame) -> tuple[Tensor, ...]:
        q, _, _, dout, k, v = map(frame.workspace.tensors.__getitem__, self._step.reads)
        return q, k, v, dout, frame.workspace.tensors[statistics_value(self._step.queries)]

    def _sums(self, frame: Frame, total: RunningSum) -> dict[str, Any]:
        sums, outs = frame.scratch[total]
        return {"WRITERS": total.writers, "SUMS": sums, "OUTS": outs, **self._options(frame)}

    def _options(self, frame: Frame) -> dict[str, Any]:
        scores, heads = frame.scores, self._lowering.schedule.heads
        masks = tuple(_with_strides(mask, heads) for mask in (scores.mask, scores.planned_mask) if mask is not None)
        options = {"scale": scores.scale, "softcap": scores.softcap, "dropout": scores.dropout or None}
        return {"masks": (masks, *self._positions), "seed": frame.seed, **options}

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
                moved.append(Tile(*corners, tile.min_offset + q - k, tile.max_offset + q - k, row, *tile[7:]))
        return moved


def statistics_value(queries: ShardSpec) -> Value:
    return Value("statistics", queries)


def _with_strides(mask: Tensor, heads: slice) -> tuple[Tensor | int, ...]:
    mask = mask[:, heads] if mask.shape[1] > 1 else mask
    return mask, *(stride if size > 1 else 0 for stride, size in zip(mask.stride(), mask.shape, strict=True))
