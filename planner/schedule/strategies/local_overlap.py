"""The tiles on a rank's own keys wait for no transfer, so they can run whenever there is one to hide."""

import numpy as np

from planner.ir.bands import Bands
from planner.ir.ranges import Ints, expand, total_by, totals_before
from planner.ir.steps import Tiles

# A tile is never cut into strips of fewer tokens, which would not fill a device.
_FEWEST_TOKENS = 512


def split_for_overlap(own: Bands, work: Bands, ranks: int, rounds: int, stages: int) -> list[Tiles | None]:
    """The own tiles for before the rounds, for each round, and for after them. None where no rank has any.

    The first part hides the first fetch, and the last part the last return. A rank sends only between steps, so
    one that ran all its own tiles at once would stall those that wait for its keys: the rest is spread evenly.

    stages: the first and the last part each have at most a rank's work over this number.
    """
    if not rounds:
        return [_tiles(own)]
    mine, stage = total_by(own.rank, own.pairs(), ranks), total_by(work.rank, work.pairs(), ranks) // stages
    pieces, done = _pieces(own, np.minimum(stage, -(-mine // 2)), ranks)
    edge, mine = np.minimum(stage, mine // 2)[pieces.rank], mine[pieces.rank]
    middle = 1 + (done - edge) // np.maximum(-((2 * edge - mine) // rounds), 1)
    when = np.where(done <= edge, 0, np.where(done >= mine - edge, rounds + 1, middle))
    used = set(when.tolist())
    return [_tiles(pieces.select(when == each)) if each in used else None for each in range(rounds + 2)]


def halves(own: Bands, ranks: int) -> tuple[Tiles, Tiles | None]:
    """The own tiles in two parts. The second has a quarter to a half of the work, and is None where no rank has one.

    Tiles are cut between keys. Both pieces of a causal tile then start on the diagonal, which is what cuDNN takes.
    """
    mine = total_by(own.rank, own.pairs(), ranks)
    by_keys, done = _pieces(own.flipped(), mine * 3 // 4, ranks)
    pieces = by_keys.flipped()
    late = done > mine[pieces.rank] * 5 // 8
    return _tiles(pieces.select(~late)), _tiles(pieces.select(late)) if late.any() else None


def _pieces(tiles: Bands, most: Ints, ranks: int) -> tuple[Bands, Ints]:
    """Tiles cut to about `most` pairs, and for each the pairs that its rank has done when it is half through it."""
    tiles = tiles.select(np.lexsort((tiles.k0, tiles.q0, tiles.row, tiles.rank)))
    height = tiles.q1 - tiles.q0
    count = np.minimum(-(-tiles.pairs() // np.maximum(most[tiles.rank], 1)), height // _FEWEST_TOKENS)
    if count.max(initial=0) > 1:
        which, index = expand(np.zeros_like(count), np.maximum(count, 1))
        tiles, height, count = tiles.select(which), height[which], np.maximum(count, 1)[which]
        q0, q1 = (tiles.q0 + height * each // count for each in (index, index + 1))
        tiles = tiles._replace(q0=q0, q1=q1).tight()
    pairs = tiles.pairs()
    return tiles, totals_before(tiles.rank, pairs, ranks) + pairs - pairs // 2


def _tiles(table: Bands) -> Tiles:
    return lambda rank: table if rank is None else table.select(table.rank == rank)
