"""Between the length keys of a sequence and the shape that they describe."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, NoReturn, cast

from planner.errors import KeyPath, Problem, ProblemsError
from planner.ir.batch_shape import Row, Shape
from planner.spec import values
from planner.spec.schema import Lengths
from planner.spec.validate import validate


def read_lengths(value: Any, at: KeyPath) -> Lengths:
    """What `bind` takes for a sequence: a length, documents, or a mapping of the length keys."""
    if not isinstance(value, Mapping):
        value = {"length" if values.as_list(value) is None else "documents": value}
    elif "cu_seqlens" in value and "documents" not in value:
        others = {key: entry for key, entry in value.items() if key != "cu_seqlens"}
        value = others | {"documents": documents_between(value["cu_seqlens"], (*at, "cu_seqlens"))}
    lengths = validate(Lengths, value, at)
    if lengths.length is None and lengths.documents is None:
        _fail(at, "has no length. Give a length or a list of document lengths.")
    return lengths


def documents_between(cu_seqlens: Any, at: KeyPath) -> tuple[int, ...]:
    """Document lengths from cumulative ones. A repeated entry is an empty document, which is left out."""
    try:
        ends = values.counts(cu_seqlens, least=0)
    except ValueError as error:
        _fail(at, str(error))
    if ends[0] != 0 or ends[-1] == 0 or any(start > stop for start, stop in pairwise(ends)):
        _fail(at, "must begin with 0 and rise to the total length, like [0, 300, 1000].")
    return tuple(stop - start for start, stop in pairwise(ends) if stop > start)


def shape_of(lengths: Lengths, at: KeyPath) -> Shape | None:
    """None where the sequence is yet to be given a length."""
    documents = lengths.documents or (lengths.length,)
    if documents[0] is None:
        if lengths.padding is not None:
            _fail((*at, "padding"), "needs documents to pad. Add them, or give the padding to plan.bind.")
        return None
    for_each_row = isinstance(documents[0], tuple)
    listed = cast(tuple[tuple[int, ...], ...], documents if for_each_row else (documents,))
    totals = [sum(row) for row in listed]
    length = lengths.length or max(totals)
    if length > values.MAX_TOKENS:
        _fail((*at, "documents"), f"add up to {length:,} tokens. The limit is {values.MAX_TOKENS:,}.")
    for index, total in enumerate(totals):
        if total > length or (total < length and lengths.padding is None):
            where = f" in row {index}" if for_each_row else ""
            mend = "Make them agree" + (", or add `padding: left` or `padding: right`" if total < length else "")
            _fail((*at, "documents"), f"add up to {total:,}{where}, but the length is {length:,}. {mend}.")
    rows = with_prefixes([_padded(row, length, lengths.padding) for row in listed], lengths.prefix, at)
    return Shape.of_rows(rows) if for_each_row else Shape(tuple(rows))


def with_prefixes(rows: list[Row], prefix: int | tuple[int, ...] | None, at: KeyPath) -> list[Row]:
    if prefix is None:
        return rows
    count = sum(len(row.documents) for row in rows)
    if isinstance(prefix, tuple) and len(prefix) != count:
        _fail((*at, "prefix"), f"has {len(prefix)} entries for {count} documents. Give one for each, row by row.")
    each = iter(prefix if isinstance(prefix, tuple) else (prefix,) * count)
    return [replace(row, prefixes=tuple(islice(each, len(row.documents)))) for row in rows]


def _padded(documents: tuple[int, ...], length: int, side: str | None) -> Row:
    spare = length - sum(documents)
    if not spare:
        return Row(documents)
    if side == "left":
        return Row((documents[0] + spare, *documents[1:]), ((0, spare),))
    return Row((*documents[:-1], documents[-1] + spare), ((length - spare, length),))


def _fail(at: KeyPath, text: str) -> NoReturn:
    raise ProblemsError(Problem(at, text)) from None
