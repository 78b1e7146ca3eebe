"""The mask that a spec describes, as bands."""

import numpy as np

from planner.errors import Problem, ProblemsError
from planner.ir.bands import ALL_ROWS, UNBOUNDED, Bands
from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, expand, ints
from planner.spec.schema import Attention


def mask_bands(name: str, layer: Attention, queries: Shape, keys: Shape) -> Bands:
    """Disjoint bands that hold exactly the visible pairs. Document i of the queries sees document i of the keys."""
    if layer.mask == "prefix_lm" and not queries.rows[0].prefixes:
        text = f"is missing, and attention.{name} has a prefix_lm mask. Give the length of the prefix."
        raise ProblemsError(Problem(("sequences", str(layer.sequence), "prefix"), text))
    rows = max(len(queries.rows), len(keys.rows))
    tables = []
    for index in range(rows):
        query_row, key_row = queries.rows[index % len(queries.rows)], keys.rows[index % len(keys.rows)]
        if len(query_row.documents) != len(key_row.documents):
            text = (
                f"pairs each document of {layer.sequence} with one of {layer.kv_sequence}, but row {index} has "
                f"{len(query_row.documents)} and {len(key_row.documents)}. Give both as many documents."
            )
            raise ProblemsError(Problem(("attention", name), text))
        bands = _row_bands(layer, query_row, key_row)
        tables.append(bands._replace(row=np.full(bands.size, index if rows > 1 else ALL_ROWS)))
    return Bands.concat(tables)


def _row_bands(layer: Attention, query_row: Row, key_row: Row) -> Bands:
    (q0, q1), (k0, k1) = _extents(query_row), _extents(key_row)
    diagonal = q0 - k0
    reach = UNBOUNDED if layer.window is None else layer.window - 1
    ahead = 0 if layer.mask in ("causal", "prefix_lm") else reach
    if layer.mask == "prefix_lm":
        end = np.minimum(q0 + ints(query_row.prefixes), q1)
        prefix = Bands.of((q0, end), (k0, end), min_offset=-reach, max_offset=reach)
        bands = Bands.concat([prefix, Bands.of((end, q1), (k0, k1), min_offset=0, max_offset=reach)])
    else:
        bands = Bands.of((q0, q1), (k0, k1), min_offset=diagonal - ahead, max_offset=diagonal + reach)
    if layer.mask == "causal" and query_row.blocks and layer.sequence == layer.kv_sequence:
        first, last = ints(query_row.blocks).T
        later = Bands.of((first, last), (first, last), max_offset=-1)
        bands = bands.joined(later.intersect(Bands.of((q0, q1), (k0, k1))))
    if layer.chunk is not None:
        chunks = _chunks(query_row, layer.chunk, q0, q1)
        bands = bands.intersect(Bands.of(chunks, chunks))
    if key_row.unseen:
        bands = bands.restrict_to_keys(
            RangeTable.whole(1, sum(key_row.documents)) - RangeTable.from_lists([key_row.unseen])
        )
    return bands.restrict_to_keys(_real(key_row)) if key_row.padding else bands


def _chunks(row: Row, size: int, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    if row.chunks:
        ends = np.cumsum(ints(row.chunks))
        return ends - row.chunks, ends
    document, index = expand(np.zeros_like(starts), -((starts - stops) // size))
    start = starts[document] + index * size
    return start, np.minimum(start + size, stops[document])


def _real(row: Row) -> RangeTable:
    return RangeTable.whole(1, sum(row.documents)) - RangeTable.from_lists([row.padding])


def _extents(row: Row) -> tuple[Ints, Ints]:
    """Each document from its first real token to its last. One that is all padding comes out empty."""
    stops = np.cumsum(ints(row.documents))
    starts = stops - row.documents
    if not row.padding:
        return starts, stops
    document, low, high = _real(row).cut(np.zeros_like(starts), starts, stops)
    first, last = stops.copy(), starts.copy()
    np.minimum.at(first, document, low)
    np.maximum.at(last, document, high)
    return first, np.maximum(first, last)
