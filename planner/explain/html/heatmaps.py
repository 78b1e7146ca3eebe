"""The pictures of who holds, computes and sends what. Their size does not grow with the tokens."""

import numpy as np

from planner.compiled import Compiled
from planner.cost.counts import LayerStats, imbalance
from planner.cost.machine import Floats, machine_of
from planner.cost.prediction import Prediction, predict
from planner.explain.formatting import format_bytes, format_number
from planner.explain.html import chart
from planner.explain.html.chart import Chart, figure, legend, rank_ticks, token_ticks
from planner.explain.html.markup import Markup, tag
from planner.ir.bands import ALL_ROWS
from planner.ir.ranges import Ints, expand, ints, split_points

_WIDE, _SQUARE = 1056, 288
_MOST_ROWS = 64
_TRAFFIC = "#1d4f91"


def token_layout(compiled: Compiled, sequence: str) -> Markup:
    layout, shape = compiled.layout(sequence), compiled.shape(sequence)
    ranks, points = layout.rows, split_points(shape.length, min(_WIDE, shape.length))
    before = layout.count_before(np.repeat(np.arange(ranks), len(points)), np.tile(points, ranks))
    shares = np.diff(before.reshape(ranks, -1)) / np.diff(points)
    area, firsts = Chart(_WIDE, min(14 * ranks, 4 * _MOST_ROWS)), split_points(ranks, min(ranks, _MOST_ROWS))[:-1]
    marks = [area.image(chart.tinted(np.add.reduceat(shares, firsts), chart.rank_colours(ranks)[firsts, None]))]
    ends = np.cumsum(shape.segments())[:-1] / shape.length * _WIDE
    note = f"A rank holds {layout.sizes().min():,} to {layout.sizes().max():,} tokens."
    note += f" A row joins up to {-(-ranks // _MOST_ROWS)} ranks." * (ranks > _MOST_ROWS)
    if 0 < len(ends) <= 64:
        marks.append(tag("path", d="".join(f"M{x:.1f} 0v{area.height}" for x in ends), class_="boundary"))
        note += " Lines end the documents."
    axes = ("position", token_ticks(shape.length)), ("rank", rank_ticks(ranks))
    return figure("Token layout.", note, area.svg("token layout", marks, *axes))


def owners(compiled: Compiled, name: str, size: int) -> Ints:
    """Who computes the pair in the middle of each cell, for the first head and row. -1 where it is hidden."""
    stats, lengths = LayerStats.of(compiled, name), [compiled.shape(s).length for s in compiled.sequences_of(name)]
    queries, keys = ((2 * np.arange(min(size, n)) + 1) * n // (2 * min(size, n)) for n in lengths)
    found = np.full((len(queries), len(keys)), -1)
    for step in stats.attends:
        tiles = stats.tiles(step)
        tiles = tiles.select((step.queries.heads[tiles.rank, 0] == 0) & np.isin(tiles.row, (ALL_ROWS, 0)))
        which, row = expand(queries.searchsorted(tiles.q0), queries.searchsorted(tiles.q1))
        first = np.maximum(tiles.k0[which], queries[row] - tiles.max_offset[which])
        last = np.minimum(tiles.k1[which], queries[row] - tiles.min_offset[which] + 1)
        run, column = expand(keys.searchsorted(first), keys.searchsorted(last))
        found[row[run], column] = tiles.rank[which[run]]
    if dense := compiled.dense_mask(name):
        visible = np.broadcast_to(dense.visible[0, 0], lengths)
        found[~visible[np.ix_(queries, keys)]] = -1
    return ints(found)


def mask_by_owner(compiled: Compiled, name: str) -> Markup:
    ranks, area = compiled.spec.topology.cp, Chart(_SQUARE, _SQUARE)
    pixels = np.vstack([chart.rank_colours(ranks), chart.BLANK])[owners(compiled, name, 2 * _SQUARE)]
    queries, keys = (token_ticks(compiled.shape(sequence).length) for sequence in compiled.sequences_of(name))
    shown = ["head 0"] * (compiled.degree(name) > 1) + ["row 0"] * bool((compiled.schedule(name).mask.row > 0).any())
    picture = area.svg("mask by owner", [area.image(pixels)], ("key", keys), ("query", queries))
    note = f"For {' and '.join(shown)}." if shown else "Who computes each pair."
    return figure("Mask by owner.", note, picture, chart.rank_legend(ranks))


def traffic_matrix(found: Prediction) -> Floats:
    """[sender, receiver] bytes in one layer, forward and backward."""
    matrix = np.zeros((found.costs.ranks, found.costs.ranks))
    for step in (*found.forward.flights, *found.backward.flights):
        traffic = found.costs.traffic(step)
        matrix[traffic.sender, traffic.receiver] += traffic.size
    return matrix


def traffic(compiled: Compiled, name: str) -> Markup:
    matrix, node, area = traffic_matrix(predict(compiled, name)), machine_of(compiled).node, Chart(_SQUARE, _SQUARE)
    ranks, most = len(matrix), max(matrix.max(), 1)
    # Where ranks outnumber pixels, a pixel shows its busiest pair.
    edges = split_points(ranks, min(ranks, _SQUARE))[:-1]
    shown = np.maximum.reduceat(np.maximum.reduceat(matrix, edges), edges, axis=1)
    marks = [area.image(chart.tinted(np.sqrt(shown / most), chart.rgb(_TRAFFIC)))]
    for sender, receiver in np.argwhere(matrix).tolist() if ranks <= 32 else ():
        hint, side = tag("title", f"{sender} to {receiver}: {format_bytes(matrix[sender, receiver])}"), _SQUARE / ranks
        marks.append(tag("rect", hint, x=receiver * side, y=sender * side, width=side, height=side, class_="hint"))
    crossing = matrix[node[:, None] != node].sum() / max(matrix.sum(), 1)
    note = "Bytes in a layer" + (f", {crossing:.0%} between nodes." if node[-1] else ", both passes.")
    picture = area.svg("traffic matrix", marks, ("receiver", rank_ticks(ranks, 8)), ("sender", rank_ticks(ranks, 8)))
    scale = [(f"linear-gradient(90deg,#c9d4e3,{_TRAFFIC});width:90px", f"up to {format_bytes(matrix.max())} a pair")]
    return figure("Traffic.", note, picture, legend(scale))


def balance(compiled: Compiled, name: str) -> Markup:
    found, pairs = predict(compiled, name), LayerStats.of(compiled, name).pairs
    ranks, area, pictures = len(pairs), Chart(_SQUARE, 68), []
    for label, amounts, words in (
        ("pairs", np.array(pairs, dtype=np.float64), format_number),
        ("sends", found.sent, format_bytes),
        ("predicted memory", found.memory, format_bytes),
    ):
        width, heights = _SQUARE / ranks, amounts / max(amounts.max(), 1) * area.height
        bar = width - (2 if ranks <= 32 else 0)
        bars = (f"M{r * width:.2f} {area.height}v{-h:.1f}h{bar:.2f}v{h:.1f}z" for r, h in enumerate(heights))
        across = (f"{label}, up to {words(amounts.max())}", rank_ticks(ranks, 8))
        pictures.append(area.svg(f"{label} by rank", [tag("path", d="".join(bars), class_="bars")], across, ("", ())))
    return figure("Each rank.", f"Work is {imbalance(pairs):.2f} max / mean.", *pictures)
