"""Small drawings in characters: the tokens of a rank, and the mask by owner."""

import numpy as np
from rich.text import Text

from planner.cost.counts import LayerStats
from planner.explain.formatting import colour
from planner.ir.bands import ALL_ROWS, Bands
from planner.ir.ranges import Ints, RangeTable, expand, split_points, total_by

_SYMBOLS = "0123456789abcdefghijklmnopqrstuv"
_STEPS_IN_A_BATCH = 8
# For terminals and files that cannot hold the block characters.
PLAIN_CHARACTERS = str.maketrans("█▒·", "#+.")


def _cells(length: int, count: int) -> RangeTable:
    """A sequence in at most `count` cells, one in each row."""
    points = split_points(length, min(count, length))
    return RangeTable.of(len(points) - 1, np.arange(len(points) - 1), points[:-1], points[1:])


def _crossed(cells: RangeTable, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
    """Each pair of a range and a cell that it reaches into."""
    return expand(cells.stop.searchsorted(start, "right"), cells.start.searchsorted(stop))


def token_bar(layout: RangeTable, rank: int, length: int, width: int) -> Text:
    """A cell is full where the rank holds nearly all its tokens, and shaded where it holds some."""
    cells = _cells(length, width)
    cell, start, stop = layout.cut(np.full(cells.rows, rank), cells.start, cells.stop)
    shares = total_by(cell, stop - start, cells.rows) / cells.sizes()
    bar = Text()
    for share in shares:
        bar.append(*(("·", "dim") if share == 0 else ("█" if share > 0.9 else "▒", colour(rank))))
    return bar


def ranks_a_symbol(ranks: int) -> int:
    return -(-ranks // len(_SYMBOLS))


def mask_picture(stats: LayerStats, queries: int, keys: int, size: int) -> list[Text]:
    """Each cell shows the rank that computes most of its pairs, for the first head and the first row."""
    rows, columns, together = _cells(queries, size), _cells(keys, 2 * size), ranks_a_symbol(stats.ranks)
    shown = []
    for step in stats.attends:
        tiles = stats.tiles(step)
        wanted = (step.queries.heads[:, 0][tiles.rank] == 0) & ((tiles.row == ALL_ROWS) | (tiles.row == 0))
        shown.append(tiles if wanted.all() else tiles.select(wanted))
    work = np.zeros((rows.rows, columns.rows, len(_SYMBOLS)))
    # A long ring has millions of tiles, which take less time and memory in batches.
    for first in range(0, len(shown), _STEPS_IN_A_BATCH):
        tiles = Bands.concat(shown[first : first + _STEPS_IN_A_BATCH])
        strip, row = _crossed(rows, tiles.q0, tiles.q1)
        piece, column = _crossed(columns, tiles.k0[strip], tiles.k1[strip])
        pieces, row = tiles.select(strip[piece]), row[piece]
        q0, q1 = np.maximum(pieces.q0, rows.start[row]), np.minimum(pieces.q1, rows.stop[row])
        k0, k1 = np.maximum(pieces.k0, columns.start[column]), np.minimum(pieces.k1, columns.stop[column])
        cell = np.ravel_multi_index((row, column, pieces.rank // together), work.shape)
        work += np.bincount(cell, pieces._replace(q0=q0, q1=q1, k0=k0, k1=k1).pairs(), work.size).reshape(work.shape)
    lines = []
    for cells in work:
        text = Text()
        for cell in cells:
            owner = int(cell.argmax())
            text.append(*((_SYMBOLS[owner], colour(owner)) if cell.any() else ("·", "dim")))
        lines.append(text)
    return lines
