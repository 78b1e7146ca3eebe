"""One rank's steps, forward and backward, in the order in which it runs them."""

from collections.abc import Iterator

import numpy as np
from rich.text import Text

from planner.compiled import Compiled
from planner.cost.counts import LayerStats
from planner.explain.feature_routing import handover_lines
from planner.explain.formatting import counted, format_bytes, format_number, line, spans, table
from planner.explain.mixers import mixer_lines
from planner.explain.moves import move_lines
from planner.explain.overview import attention_title, title
from planner.explain.steps import step_line
from planner.ir.bands import ALL_ROWS
from planner.ir.steps import Attend, Transfer
from planner.schedule.actions import actions
from planner.schedule.passes import Pass

_TILES_SHOWN = 6


def rank_steps(compiled: Compiled, rank: int) -> list[Text]:
    lines = [title(compiled), Text()]
    for name in compiled.spec.sequences:
        layout = compiled.layout(name)
        held = f"{counted(int(layout.sizes()[rank]), 'token')} of {name}: {spans(layout.ranges(rank), 8)}"
        lines.append(line((f"Rank {rank}", "bold"), f" holds {held}"))
    for name in compiled.spec.attention:
        stats = LayerStats.of(compiled, name)
        lines += [Text(), attention_title(compiled, name)]
        for label, plan in (("forward", stats.schedule.forward), ("backward", stats.schedule.backward)):
            sent = format_bytes(stats.sent_bytes(plan)[rank])
            lines += table([[label, "", f"sends {sent}"], *_rows(stats, plan, rank)], "lll")
    return [*lines, *mixer_lines(compiled, rank), *handover_lines(compiled, rank), *move_lines(compiled, rank)]


def _rows(stats: LayerStats, plan: Pass, rank: int) -> Iterator[list[str]]:
    for verb, step, _ in actions(plan):
        if isinstance(step, Transfer):
            details = list(_messages(stats, step, rank, sending=verb == "start")) or ["nothing"]
        elif isinstance(step, Attend):
            details = list(_tiles(stats, step, rank))
        else:
            details = [step_line(stats, step).what]
        yield [verb, step.name, details[0]]
        yield from (["", "", detail] for detail in details[1:])


def _messages(stats: LayerStats, step: Transfer, rank: int, *, sending: bool) -> Iterator[str]:
    messages = step.messages(rank)[0 if sending else 1]
    peers = messages.receiver if sending else messages.sender
    for index, size in enumerate(stats.message_bytes(step, messages).tolist()):
        if peers[index] != rank:
            whom = f"{'to' if sending else 'from'} rank {peers[index]}"
            what = f"tokens {spans(messages.tokens.ranges(index), 3)}, heads {spans([messages.heads[index]])}"
            yield f"{', '.join(step.tensors)} {whom}: {what}, {format_bytes(size)}"


def _tiles(stats: LayerStats, step: Attend, rank: int) -> Iterator[str]:
    tiles = step.tiles(rank)
    heads = spans([step.queries.heads[rank]])
    yield f"{counted(tiles.size, 'tile')}, heads {heads}, {format_number(stats.step_pairs(step)[rank])} pairs"
    for q0, q1, k0, k1, min_offset, max_offset, row, partial, _ in sorted(np.stack(tiles, axis=1).tolist())[
        :_TILES_SHOWN
    ]:
        cuts = [f"q - k >= {min_offset}"] * (min_offset > q0 - k1 + 1) + [f"q - k <= {max_offset}"] * (
            max_offset < q1 - 1 - k0
        )
        cuts += ["general mask"] * partial + [f"row {row}"] * (row != ALL_ROWS)
        yield f"  queries {q0}:{q1} x keys {k0}:{k1}" + "".join(f", {cut}" for cut in cuts)
    if tiles.size > _TILES_SHOWN:
        yield f"  and {tiles.size - _TILES_SHOWN:,} more"
