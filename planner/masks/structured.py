"""The mask that a spec describes, as bands."""

from collections import Counter
from dataclasses import replace

import numpy as np

from planner.errors import Problem, ProblemsError
from planner.ir.bands import ALL_ROWS, UNBOUNDED, Bands
from planner.ir.batch_shape import Row, Shape
from planner.ir.ranges import Ints, RangeTable, expand, ints
from planner.ir.trees import ROOT, Tree
from planner.spec.schema import Attention

# A band takes about a kilobyte by the time that its tiles are priced.
MAX_CHUNKS = 1 << 21


def mask_bands(name: str, layer: Attention, queries: Shape, keys: Shape) -> Bands:
    """Disjoint bands that hold exactly the visible pairs. Document i of the queries sees document i of the keys."""
    if layer.mask == "prefix_lm" and not queries.rows[0].prefixes:
        text = f"is missing, and attention.{name} has a prefix_lm mask. Give the length of the prefix."
        raise ProblemsError(Problem(("sequences", str(layer.sequence), "prefix"), text))
    if (queries.is_tree or keys.is_tree) and (layer.mask == "prefix_lm" or layer.sequence != layer.kv_sequence):
        kind = "has a prefix_lm mask" if layer.mask == "prefix_lm" else "is cross-attention"
        raise ProblemsError(Problem(("attention", name), f"{kind}, which is not defined on a tree. Remove `parents`."))
    rows = max(len(queries.rows), len(keys.rows))
    if layer.chunk is not None and (chunks := rows * (queries.length // layer.chunk)) > MAX_CHUNKS:
        text = (
            f"is {layer.chunk}, which cuts the batch into {chunks:,} chunks. The limit is {MAX_CHUNKS:,}. Use fewer "
            "documents, chunks or tokens."
        )
        raise ProblemsError(Problem(("attention", name, "chunk"), text))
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
    if (
        layer.mask == "causal"
        and query_row.parents
        and key_row.parents == query_row.parents
        and not (query_row.blocks or query_row.chunks)
    ):
        query_row, key_row = _with_chains_joined(query_row), _with_chains_joined(key_row)
    tree = tree_of(query_row)
    (q0, q1), (k0, k1) = (tree.start, tree.stop), _extents(key_row)
    diagonal, (behind, ahead) = q0 - k0, (UNBOUNDED if side is None else side for side in layer.reach)
    if layer.mask == "prefix_lm":
        end = np.minimum(q0 + ints(query_row.prefixes), q1)
        prefix = Bands.of((q0, end), (k0, end), min_offset=-ahead, max_offset=behind)
        bands = Bands.concat([prefix, Bands.of((end, q1), (k0, k1), min_offset=0, max_offset=behind)])
    else:
        nearest = diagonal if layer.mask == "causal" else diagonal - ahead
        bands = Bands.of((q0, q1), (k0, k1), min_offset=nearest, max_offset=diagonal + behind)
    if layer.mask == "causal" and query_row.blocks and layer.sequence == layer.kv_sequence:
        first, last = ints(query_row.blocks).T
        later = Bands.of((first, last), (first, last), max_offset=-1)
        bands = bands.joined(later.intersect(Bands.of((q0, q1), (k0, k1))))
    if layer.chunk is not None:
        chunks = _chunks(query_row, layer.chunk, tree)
        bands = bands.intersect(Bands.of(chunks, chunks))
    if query_row.parents:
        bands = bands.joined(_on_ancestors(tree, behind, layer.chunk))
    if key_row.unseen:
        bands = bands.restrict_to_keys(
            RangeTable.whole(1, sum(key_row.documents)) - RangeTable.from_lists([key_row.unseen])
        )
    return bands.restrict_to_keys(_real(key_row)) if key_row.padding else bands


def _with_chains_joined(row: Row) -> Row:
    """Under a causal mask, a document and the only child that follows it are one document, and need far fewer bands."""
    tree, children = tree_of(row), Counter(row.parents)
    documents: list[int] = []
    parents: list[int] = []
    joined_to = {ROOT: ROOT}
    for index, (length, parent) in enumerate(zip(row.documents, row.parents, strict=True)):
        if index and parent == index - 1 and children[parent] == 1 and tree.start[index] == tree.stop[parent]:
            documents[-1] += length
        else:
            documents.append(length)
            parents.append(joined_to[parent])
        joined_to[index] = len(documents) - 1
    return replace(row, documents=tuple(documents), parents=tuple(parents), prefixes=())


def _on_ancestors(tree: Tree, reach: int, chunk: int | None) -> Bands:
    """What documents see of their ancestors. Windows and chunks count along the path."""
    if reach == UNBOUNDED and chunk is None:
        below = tree.descendants()
        return Bands.of((below.start, below.stop), (tree.start[below.row], tree.stop[below.row]))
    document, ancestor = tree.ancestors(min(reach, chunk or reach))
    # A token's place in the row is its place on its path, plus this.
    shift = tree.start - tree.depth
    q0, q1, k0, k1 = tree.start[document], tree.stop[document], tree.start[ancestor], tree.stop[ancestor]
    if chunk is not None:
        first = tree.depth[document] // chunk * chunk
        q1, k0 = np.minimum(q1, shift[document] + first + chunk), np.maximum(k0, shift[ancestor] + first)
    return Bands.of((q0, q1), (k0, k1), max_offset=shift[document] - shift[ancestor] + reach)


def _chunks(row: Row, size: int, tree: Tree) -> tuple[Ints, Ints]:
    if row.chunks:
        ends = np.cumsum(ints(row.chunks))
        return ends - row.chunks, ends
    starts = tree.start - tree.depth % size
    document, index = expand(np.zeros_like(starts), -((starts - tree.stop) // size))
    start = starts[document] + index * size
    return np.maximum(start, tree.start[document]), np.minimum(start + size, tree.stop[document])


def tree_of(row: Row) -> Tree:
    return Tree.of(*_extents(row), row.parents)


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
