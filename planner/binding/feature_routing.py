"""From a tower's layout to its decoder's, in two transfers.

tower tokens   0 0 0 1 | 1 1 1 1        who holds them; a feature is made of 4
collect        0 0 0 0 | 1 1 1 1        each feature's tokens join its first
features          0         1           the merger runs there
deliver           1         1           each row goes to the rank that holds its placeholder
"""

from dataclasses import dataclass

import numpy as np

from planner.binding.bound_plan import Compiled
from planner.cost.counts import batch_rows
from planner.errors import Problem, SpecError
from planner.ir.ranges import Ints, RangeTable, distinct, expand, ints, overlapping, total_by
from planner.ir.steps import Holding, Links, Transfer
from planner.spec.schema import ITEM_BYTES, Feeds


@dataclass(frozen=True, eq=False)
class Features:
    """Feature i is made of `merge` tokens of the tower from `starts[i]`, which ascend.

    places: where its placeholder stands, as row x length + position.
    """

    starts: Ints
    merge: int
    places: Ints


@dataclass(frozen=True, eq=False)
class Handover:
    """makers: the rank that merges each feature. `deliver` knows a feature by its place."""

    makers: Ints
    collect: Transfer
    deliver: Transfer

    @classmethod
    def of(cls, compiled: Compiled, sequence: str, features: Features) -> "Handover":
        target, starts, places = feeds_of(compiled, sequence).sequence, features.starts, features.places
        tokens, ranks = compiled.layout(sequence), compiled.spec.topology.cp
        makers = _holders(tokens, starts)
        readers = _holders(compiled.layout(target), places % compiled.shape(target).length)
        merged = RangeTable.of(ranks, makers, starts, starts + features.merge)
        made, placed = (RangeTable.of(ranks, rank, places, places + 1) for rank in (makers, readers))
        return cls(
            makers,
            _transfer(f"collect {sequence}", "collect", tokens, merged),
            _transfer(f"deliver {sequence}", "deliver", made, placed),
        )

    @property
    def steps(self) -> tuple[Transfer, Transfer]:
        return self.collect, self.deliver


def feeds_of(compiled: Compiled, sequence: str) -> Feeds:
    feeds = compiled.spec.sequences[sequence].feeds
    assert feeds is not None, f"{sequence} is no tower"
    return feeds


def assumed_handovers(compiled: Compiled) -> dict[str, Handover]:
    """Only a batch knows where its placeholders are. Without one, the documents are spread evenly over the text."""

    def make() -> dict[str, Handover]:
        towers = [name for name, sequence in compiled.spec.sequences.items() if sequence.feeds]
        found: dict[str, Features] = {}
        for target in dict.fromkeys(feeds_of(compiled, name).sequence for name in towers):
            found |= _spread(compiled, [name for name in towers if feeds_of(compiled, name).sequence == target], target)
        return {name: Handover.of(compiled, name, found[name]) for name in towers}

    return compiled.memo("handovers", make)


def row_width(compiled: Compiled, sequence: str, step: Transfer) -> int:
    """The numbers in one row of a step."""
    feeds = feeds_of(compiled, sequence)
    return feeds.levels * (feeds.width if step.kind == "deliver" else compiled.width(sequence))


def sent_bytes(compiled: Compiled, sequence: str, step: Transfer) -> Ints:
    """What each rank sends. Backward sends the same the other way."""
    sends, item = step.messages()[0], ITEM_BYTES[compiled.spec.dtype]
    rows = total_by(sends.sender, sends.cells() * (sends.sender != sends.receiver), compiled.spec.topology.cp)
    return rows * row_width(compiled, sequence, step) * item


def _spread(compiled: Compiled, towers: list[str], target: str) -> dict[str, Features]:
    documents = [ints(compiled.shape(name).rows[0].documents) for name in towers]
    counts = [own // feeds_of(compiled, name).merge for name, own in zip(towers, documents, strict=True)]
    # The towers take turns, as the frames and the sound of a video do.
    order = np.argsort(np.concatenate([np.arange(len(own)) / len(own) for own in counts]), kind="stable")
    sizes, room = np.concatenate(counts)[order], batch_rows(compiled) * compiled.shape(target).length
    if (spare := room - int(sizes.sum())) < 0:
        text = f"has {room:,} tokens, too few for the placeholders of {sizes.sum():,} features. Lengthen it."
        raise SpecError(compiled.root.origin.locate(Problem(("sequences", target), text)))
    firsts = np.empty_like(sizes)
    firsts[order] = sizes.cumsum() - sizes + spare * np.arange(1, len(sizes) + 1) // (len(sizes) + 1)
    found, parts = {}, np.split(firsts, np.cumsum([len(own) for own in counts])[:-1])
    for name, lengths, count, first in zip(towers, documents, counts, parts, strict=True):
        merge, (document, index) = feeds_of(compiled, name).merge, expand(count * 0, count)
        found[name] = Features((lengths.cumsum() - lengths)[document] + index * merge, merge, first[document] + index)
    return found


def _holders(layout: RangeTable, positions: Ints) -> Ints:
    order = np.argsort(layout.start)
    return layout.row[order][layout.start[order].searchsorted(positions, "right") - 1]


def _transfer(name: str, kind: str, source: RangeTable, target: RangeTable) -> Transfer:
    heads = np.tile([0, 1], (source.rows, 1))
    ends = Holding(f"before {name}", source.take, heads), Holding(f"after {name}", target.take, heads)
    return Transfer(name, kind, ("x",), *ends, _where_they_meet(source, target))


def _where_they_meet(source: RangeTable, target: RangeTable) -> Links:
    ours, theirs = overlapping(source.start, source.stop, target.start, target.stop)
    sender, receiver = np.divmod(distinct(source.row[ours] * source.rows + target.row[theirs]), source.rows)

    def links(rank: int | None) -> tuple[Ints, Ints]:
        own = slice(None) if rank is None else (sender == rank) | (receiver == rank)
        return sender[own], receiver[own]

    return links
