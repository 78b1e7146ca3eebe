"""Tiles as the windows that device kernels take, grouped so that few calls serve them all."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from runtime.kernels.base import Tile

# With more windows than this, cutting the tiles always gives fewer groups.
_MOST_WINDOWS = 8


class Window(NamedTuple):
    """Query i sees key j where  i + d - left <= j <= i + d + right,  with d = keys - queries. None is no limit.

    left=1, right=0, for 3 queries and 4 keys:     j 0 1 2 3
                                                 i 0 # # . .
                                                   1 . # # .
                                                   2 . . # #

    Every tight tile is such a window, with no negative limit and no query that sees nothing.
    """

    left: int | None
    right: int | None

    @classmethod
    def of(cls, tile: Tile) -> "Window":
        corner = tile.q1 - tile.k1
        left, right = tile.max_offset - corner, corner - tile.min_offset
        return cls(left if left < tile.k1 - tile.k0 - 1 else None, right if right < tile.q1 - tile.q0 - 1 else None)

    def shows(self, own: "Window", tile: Tile) -> bool:
        """Whether this window gives a tile the same pairs as its own does."""
        left = self.left == own.left or (own.left is None and (self.left or 0) >= tile.k1 - tile.k0 - 1)
        return left and (self.right == own.right or (own.right is None and (self.right or 0) >= tile.q1 - tile.q0 - 1))


FULL = Window(None, None)
CAUSAL = Window(None, 0)

Takes = Callable[[Window, Tile], bool]
"""Whether a kernel can run a tile under a window that fits it."""


def joined(tiles: list[Tile]) -> list[Tile]:
    """Join the tiles that share tokens and make one band together. Their global positions are lost.

    The two ranges of a zigzag shard lie side by side in the rank's tensors, so their three tiles are one triangle.
    """
    done: list[Tile] = []
    for tile in sorted(tiles, key=lambda tile: (tile.row, tile.q0, tile.k0)):
        while done and (union := _union(done[-1], tile)):
            tile = union
            done.pop()
        done.append(tile)
    return done


def sorted_out(tiles: list[Tile], takes: Takes) -> tuple[list[Tile], list[Tile]]:
    """What a kernel takes as windows, and what it leaves. A tile is cut if the kernel may take some of it."""
    taken: list[Tile] = []
    left: list[Tile] = []
    for tile in tiles:
        if takes(Window.of(tile), tile):
            taken.append(tile)
            continue
        # The square on the diagonal starts at the last key that the first query sees.
        edge = tile.q0 - tile.min_offset
        halves = tile.within(tile.q0, tile.q1, tile.k0, edge) + tile.within(tile.q0, tile.q1, edge, tile.k1)
        for piece in (piece for half in halves for piece in _plain_pieces(half)):
            (taken if takes(Window.of(piece), piece) else left).append(piece)
    return taken, left


def grouped(tiles: list[Tile], takes: Takes) -> dict[Window, list[Tile]]:
    """Tiles that a kernel takes, by the window that serves them. They are cut where that saves calls."""
    whole = _by_window(tiles, takes) if len(set(map(Window.of, tiles))) <= _MOST_WINDOWS else None
    if whole is not None and len(whole) <= 1:
        return whole
    cut = _by_window([piece for tile in tiles for piece in _plain_pieces(tile)], takes)
    return cut if whole is None or len(cut) < len(whole) else whole


def _by_window(tiles: list[Tile], takes: Takes) -> dict[Window, list[Tile]]:
    groups: dict[Window, list[Tile]] = defaultdict(list)
    # The tiles that leave no choice of window come first.
    for own, tile in sorted(((Window.of(tile), tile) for tile in tiles), key=lambda pair: pair[0].count(None)):
        groups[next((window for window in groups if window.shows(own, tile) and takes(window, tile)), own)].append(tile)
    return dict(groups)


def _plain_pieces(tile: Tile) -> list[Tile]:
    """A causal band, an upper triangle and a rectangle. Their windows do not depend on where the tile was cut."""
    pieces, rest = [], [tile]
    if Window.of(tile).right is not None:
        pieces = tile.within(tile.q0, tile.k1 + tile.min_offset, tile.k0, tile.k1)
        rest = tile.within(tile.k1 + tile.min_offset, tile.q1, tile.k0, tile.k1)
    for part in rest:
        edge = part.k0 if part.is_rectangle else part.q1 - part.max_offset
        pieces += part.within(part.q0, part.q1, part.k0, edge) + part.within(part.q0, part.q1, edge, part.k1)
    return pieces


def _union(a: Tile, b: Tile) -> Tile | None:
    if a.row != b.row or not ((a.q0 < b.q1 and b.q0 < a.q1) or (a.k0 < b.k1 and b.k0 < a.k1)):
        return None
    rectangle = (min(a.q0, b.q0), max(a.q1, b.q1), min(a.k0, b.k0), max(a.k1, b.k1))
    hull = Tile(*rectangle, min(a.min_offset, b.min_offset), max(a.max_offset, b.max_offset), *a[6:])
    # The hull holds both tiles, and they share no pair.
    return hull if hull.pairs == a.pairs + b.pairs else None
