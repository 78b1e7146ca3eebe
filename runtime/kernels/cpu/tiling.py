"""From tiles to the calls of the fused CPU kernel."""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

from runtime.kernels.base import Tile

# The kernel's own causal mode skips only whole blocks of 512 keys, and a mask skips nothing. So the
# diagonal of a band is cut into strips of few queries, and what lies off it into plain rectangles.
STRIP = 64
_NARROWEST_RECTANGLE = 512
# Whole vectors of keys keep the kernel's inner loops off their slow tails.
VECTOR = 16
# The keys of a strip beside a rectangle: what is too narrow for another, two triangles and the rest of a vector.
WIDEST_STRIP = _NARROWEST_RECTANGLE + 2 * STRIP + VECTOR
# A window up to this wide goes in strips of its full width. A rectangle cut from its middle would run a little
# faster, but each query would then be in three calls, whose results have to be merged.
_WIDEST_WINDOW = 2048 - STRIP - VECTOR
# The largest piece for which a bias or a general mask is built, and the most keys that are copied side by side.
_DENSE_BLOCK = (256, 1024)
_MOST_JOINED_KEYS = 2048
# Backward sums in the dtype of its operands, so in half precision its error grows with the length of a call.
# A call there takes between this many queries and twice as many, and at most this many keys.
_HALF_BLOCK = (1024, 2048)
# The most queries and keys that are copied to float32 at a time, where the CPU has no instructions for their dtype.
WIDENED_BLOCK = (256, 1024)
# The results of a run stay in the cache until they are merged.
_LONGEST_RUN = 512

Piece = list[Tile]
"""One call: a tile, or plain rectangles that have the same queries."""


class CallGroup(NamedTuple):
    """Pieces whose queries follow one another, so that their results are merged and added as one."""

    pieces: list[Piece]

    @property
    def queries(self) -> tuple[slice, slice]:
        return self.pieces[0][0].rows, slice(self.pieces[0][0].q0, self.pieces[-1][0].q1)

    @property
    def heights(self) -> list[int]:
        return [piece[0].q1 - piece[0].q0 for piece in self.pieces]


def runs(tiles: list[Tile], *, dense: bool, half: bool, widens_below: float) -> list[CallGroup]:
    """dense: every tile has a bias or a general mask. half: the operands are narrower than float32.

    widens_below: a piece with fewer queries is copied.
    """
    pieces: list[Piece] = []
    narrow: list[Tile] = []
    for tile in tiles:
        masked = dense or bool(tile.partial)
        for part in (block for each in _cut(tile) for block in _blocks(each, masked, half, widens_below)):
            if not masked and part.is_rectangle and part.k1 - part.k0 < _NARROWEST_RECTANGLE:
                narrow.append(part)
            else:
                pieces.append([part if masked else _in_whole_vectors(part, tile)])
    # A run's queries are widened together, so they must fit in one block.
    longest = WIDENED_BLOCK[0] if widens_below else _LONGEST_RUN
    found: list[CallGroup] = []
    ending: dict[tuple[int, int], CallGroup] = {}
    for piece in sorted(pieces + _side_by_side(narrow)):
        run = ending.pop((piece[0].row, piece[0].q0), None)
        if run is None or piece[0].q1 - run.pieces[0][0].q0 > longest:
            found.append(run := CallGroup([]))
        run.pieces.append(piece)
        ending[piece[0].row, piece[0].q1] = run
    return found


def _blocks(part: Tile, masked: bool, half: bool, widens_below: float) -> list[Tile]:
    """What has to be built, copied or summed in half precision for a call stays small."""
    if masked:
        return part.blocks(*_DENSE_BLOCK)
    if (queries := part.q1 - part.q0) <= STRIP and not part.is_rectangle:
        return [part]
    if queries < widens_below:
        return part.blocks(*WIDENED_BLOCK)
    if half:
        count = max(1, queries // _HALF_BLOCK[0])
        return part.blocks(-(-queries // count), _HALF_BLOCK[1])
    return [part]


def _cut(tile: Tile) -> list[Tile]:
    """Rectangles, and strips along the diagonals."""
    if tile.is_rectangle:
        return [tile]
    has_two_diagonals = tile.min_offset > tile.q0 - tile.k1 + 1 and tile.max_offset < tile.q1 - 1 - tile.k0
    if has_two_diagonals and tile.max_offset - tile.min_offset < _WIDEST_WINDOW:
        return tile.blocks(STRIP, tile.k1 - tile.k0)
    first, last = max(tile.k0, tile.q1 - 1 - tile.max_offset), min(tile.k1, tile.q0 - tile.min_offset + 1)
    last -= (last - first) % VECTOR
    if last - first >= _NARROWEST_RECTANGLE:
        rectangles = [(tile.q0, tile.q1, *keys) for keys in ((tile.k0, first), (first, last), (last, tile.k1))]
    elif (queries := tile.q1 - tile.q0) > STRIP:
        middle = tile.q0 + -(-queries // (2 * STRIP)) * STRIP
        rectangles = [(*half, tile.k0, tile.k1) for half in ((tile.q0, middle), (middle, tile.q1))]
    else:
        return [tile]
    return [piece for rectangle in rectangles for part in tile.within(*rectangle) for piece in _cut(part)]


def _in_whole_vectors(part: Tile, tile: Tile) -> Tile:
    """Fill the last vector with keys of the tile that the band hides from all of the part's queries."""
    lacking = (part.k0 - part.k1) % VECTOR
    if tile.k0 + lacking <= part.k0 <= part.q0 - tile.max_offset:
        return part._replace(k0=part.k0 - lacking)
    if tile.k1 - lacking >= part.k1 >= part.q1 - tile.min_offset:
        return part._replace(k1=part.k1 + lacking)
    return part


def _side_by_side(rectangles: list[Tile]) -> list[Piece]:
    """Narrow rectangles that share queries, as in a block-sparse mask, go into one call.

    Their keys must be copied for that, which is worth it only where it halves the calls.
    """
    edges = sorted({(tile.row, q) for tile in rectangles for q in (tile.q0, tile.q1)})
    strips: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    for tile in rectangles:
        first, last = (bisect_left(edges, (tile.row, q)) for q in (tile.q0, tile.q1))
        for (row, q0), (_, q1) in pairwise(edges[first : last + 1]):
            own = strips[row, q0]
            if not own or sum(each.k1 - each.k0 for each in (*own[-1], tile)) > _MOST_JOINED_KEYS:
                own.append([])
            own[-1] += tile.within(q0, q1, tile.k0, tile.k1)
    pieces = [piece for own in strips.values() for piece in own]
    return pieces if 2 * len(pieces) <= len(rectangles) else [[tile] for tile in rectangles]
