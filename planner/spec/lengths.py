"""Between the length keys of a sequence and the shape that they describe."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any, NoReturn, cast

from planner.errors import KeyPath, Problem, ProblemsError
from planner.ir.batch_shape import Row, Shape
from planner.ir.trees import ROOT
from planner.spec import values
from planner.spec.schema import Lengths
from planner.spec.validate import validate

Rows = tuple[tuple[int, ...], ...]

_PADDED = "cu_seqlens_padded"


def read_lengths(value: Any, at: KeyPath) -> Lengths:
    """What `bind` takes for a sequence: a length, documents, or a mapping of the length keys."""
    if not isinstance(value, Mapping):
        value = {"length" if values.as_list(value) is None else "documents": value}
    elif "cu_seqlens_padded" in value and "cu_seqlens" in value and not {"documents", "padded_documents"} & set(value):
        others = {key: entry for key, entry in value.items() if key not in ("cu_seqlens", "cu_seqlens_padded")}
        value = others | _padded_between(value["cu_seqlens"], value["cu_seqlens_padded"], at)
    elif "cu_seqlens" in value and "documents" not in value:
        others = {key: entry for key, entry in value.items() if key != "cu_seqlens"}
        value = others | {"documents": documents_between(value["cu_seqlens"], (*at, "cu_seqlens"))}
    lengths = validate(Lengths, value, at)
    if lengths.length is None and lengths.documents is None:
        _fail(at, "has no length. Give a length or a list of document lengths.")
    return lengths


def documents_between(cu_seqlens: Any, at: KeyPath) -> tuple[int, ...]:
    """Document lengths from cumulative ones. A repeated entry is an empty document, which is left out."""
    return tuple(size for size in _sizes_between(cu_seqlens, at) if size)


def _padded_between(cu_seqlens: Any, cu_seqlens_padded: Any, at: KeyPath) -> dict[str, list[int]]:
    """Megatron's two lists. The room of an empty document is padding of the one before it."""
    real, rooms = _sizes_between(cu_seqlens, (*at, "cu_seqlens")), _sizes_between(cu_seqlens_padded, (*at, _PADDED))
    if len(real) != len(rooms):
        _fail((*at, _PADDED), f"has {len(rooms) + 1} entries, and cu_seqlens {len(real) + 1}. Give both as many.")
    documents: list[int] = []
    padded: list[int] = []
    for size, room in zip(real, rooms, strict=True):
        if size:
            documents.append(size)
            padded.append(room)
        elif padded:
            padded[-1] += room
        elif room:
            _fail((*at, _PADDED), "has padding before the first document. Use `documents` and `padding: left`.")
    return {"documents": documents, "padded_documents": padded}


def _sizes_between(cu_seqlens: Any, at: KeyPath) -> list[int]:
    try:
        ends = values.counts(cu_seqlens, least=0)
    except ValueError as error:
        _fail(at, str(error))
    if ends[0] != 0 or ends[-1] == 0 or any(start > stop for start, stop in pairwise(ends)):
        _fail(at, "must begin with 0 and rise to the total length, like [0, 300, 1000].")
    return [stop - start for start, stop in pairwise(ends)]


def shape_of(lengths: Lengths, at: KeyPath) -> Shape | None:
    """None where the sequence is yet to be given a length."""
    documents = lengths.documents or (lengths.length,)
    if documents[0] is None:
        for key in ("padding", "parents", "padded_documents"):
            if getattr(lengths, key) is not None:
                need = "needs documents to pad" if key == "padding" else "needs documents"
                _fail((*at, key), f"{need}. Add them, or give the {key} to plan.bind.")
        return None
    for_each_row = isinstance(documents[0], tuple)
    real = _by_row(documents)
    listed = _like_documents(lengths.padded_documents, real, (*at, "padded_documents")) or real
    totals = [sum(row) for row in listed]
    length = lengths.length or max(totals)
    if length > values.MAX_TOKENS:
        _fail((*at, "documents"), f"add up to {length:,} tokens. The limit is {values.MAX_TOKENS:,}.")
    for index, total in enumerate(totals):
        if total > length or (total < length and lengths.padding is None):
            where = f" in row {index}" if for_each_row else ""
            mend = "Make them agree" + (", or add `padding: left` or `padding: right`" if total < length else "")
            _fail((*at, "documents"), f"add up to {total:,}{where}, but the length is {length:,}. {mend}.")
    rows = [_padded(*sizes, length, lengths.padding, at) for sizes in zip(real, listed, strict=True)]
    if parents := _like_documents(lengths.parents, real, (*at, "parents")):
        rows = [_with_parents(row, own, (*at, "parents")) for row, own in zip(rows, parents, strict=True)]
    rows = with_prefixes(rows, lengths.prefix, at)
    return Shape.of_rows(rows) if for_each_row else Shape(tuple(rows))


def with_prefixes(rows: list[Row], prefix: int | tuple[int, ...] | None, at: KeyPath) -> list[Row]:
    if prefix is None:
        return rows
    count = sum(len(row.documents) for row in rows)
    if isinstance(prefix, tuple) and len(prefix) != count:
        _fail((*at, "prefix"), f"has {len(prefix)} entries for {count} documents. Give one for each, row by row.")
    each = iter(prefix if isinstance(prefix, tuple) else (prefix,) * count)
    return [replace(row, prefixes=tuple(islice(each, len(row.documents)))) for row in rows]


def _by_row(documents: Any) -> Rows:
    return cast(Rows, documents if isinstance(documents[0], tuple) else (documents,))


def _like_documents(entries: values.Documents | None, documents: Rows, at: KeyPath) -> Rows | None:
    if entries is None:
        return None
    found, wanted = (" + ".join(str(len(row)) for row in rows) for rows in (_by_row(entries), documents))
    if found != wanted:
        _fail(at, f"has {values.shown(found)} entries for {values.shown(wanted)} documents. Give one for each.")
    return _by_row(entries)


def _with_parents(row: Row, parents: tuple[int, ...], at: KeyPath) -> Row:
    for index, parent in enumerate(parents):
        if parent >= index:
            _fail(at, f"gives document {index} the parent {parent}. Use an earlier one, counted from 0, or -1.")
    return replace(row, parents=parents) if max(parents) != ROOT else row


def _padded(real: tuple[int, ...], rooms: tuple[int, ...], length: int, side: str | None, at: KeyPath) -> Row:
    """rooms: the documents with the padding after each. The rest of the length is padding on one side."""
    spare, documents, padding = length - sum(rooms), list(rooms), []
    if side == "left" and spare:
        documents[0] += spare
        padding.append((0, spare))
    if real is not rooms:
        for index, (size, room, end) in enumerate(zip(real, rooms, accumulate(documents), strict=True)):
            if size > room:
                _fail((*at, "padded_documents"), f"gives document {index} {room:,} tokens, but it has {size:,}.")
            padding += [(end - room + size, end)] * (size < room)
    if side != "left" and spare:
        documents[-1] += spare
        padding.append((length - spare, length))
    return Row(tuple(documents), tuple(padding))


def _fail(at: KeyPath, text: str) -> NoReturn:
    raise ProblemsError(Problem(at, text)) from None
