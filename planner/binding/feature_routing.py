"""From a tower's layout to its decoder's, in two transfers.

tower tokens   0 0 0 1 | 1 1 1 1        who holds them; a feature is made of 4
collect        0 0 0 0 | 1 1 1 1        each feature's tokens join its first
features          0         1           the merger runs there
deliver           1         1           each row goes to the rank that holds its placeholder
"""

from dataclasses import dataclass

import numpy as np

from planner.binding.bound_plan import BoundPlan
from planner.binding.reshard import token_transfer
from planner.errors import Problem, SpecError
from planner.ir.ranges import Ints, RangeTable, expand, ints, total_by
from planner.ir.steps import Transfer
from planner.spec.schema import ITEM_BYTES, Feeds


@dataclass(frozen=True, eq=False)
class Features:
    """Feature i is made of `merge` tokens of the tower from `starts[i]`, which ascend.

    placeholder_idx: where its placeholder stands, as row x length + position.
    """

    starts: Ints
    merge: int
    placeholder_idx: Ints


@dataclass(frozen=True, eq=False)
class FeatureRouting:
    """src_rank: the rank that merges each feature. `deliver` knows a feature by its place."""

    src_rank: Ints
    collect: Transfer
    deliver: Transfer

    @classmethod
    def of(cls, bound: BoundPlan, sequence: str, features: Features) -> "FeatureRouting":
        target, starts, placeholder_idx = feeds_of(bound, sequence).sequence, features.starts, features.placeholder_idx
        tokens, ranks = bound.layout(sequence), bound.spec.topology.cp
        src_rank = _holders(tokens, starts)
        readers = _holders(bound.layout(target), placeholder_idx % bound.shape(target).length)
        merged = RangeTable.of(ranks, src_rank, starts, starts + features.merge)
        made, placed = (
            RangeTable.of(ranks, rank, placeholder_idx, placeholder_idx + 1) for rank in (src_rank, readers)
        )
        return cls(
            src_rank,
            token_transfer(f"collect {sequence}", "collect", tokens, merged),
            token_transfer(f"deliver {sequence}", "deliver", made, placed),
        )

    @property
    def steps(self) -> tuple[Transfer, Transfer]:
        return self.collect, self.deliver


def feeds_of(bound: BoundPlan, sequence: str) -> Feeds:
    feeds = bound.spec.sequences[sequence].feeds
    assert feeds is not None, f"{sequence} is no tower"
    return feeds


def assumed_routings(bound: BoundPlan) -> dict[str, FeatureRouting]:
    """Only a batch knows where its placeholders are. Without one, the documents are spread evenly over the text."""
    return bound.derived(_assume_routings)


def _assume_routings(bound: BoundPlan) -> dict[str, FeatureRouting]:
    towers = [name for name, sequence in bound.spec.sequences.items() if sequence.feeds]
    found: dict[str, Features] = {}
    for target in dict.fromkeys(feeds_of(bound, name).sequence for name in towers):
        found |= _spread(bound, [name for name in towers if feeds_of(bound, name).sequence == target], target)
    return {name: FeatureRouting.of(bound, name, found[name]) for name in towers}


def row_width(bound: BoundPlan, sequence: str, step: Transfer) -> int:
    """The numbers in one row of a step."""
    feeds = feeds_of(bound, sequence)
    return feeds.levels * (feeds.width if step.kind == "deliver" else bound.width(sequence))


def sent_bytes(bound: BoundPlan, sequence: str, step: Transfer) -> Ints:
    """What each rank sends. Backward sends the same the other way."""
    sends, item = step.messages()[0], ITEM_BYTES[bound.spec.dtype]
    rows = total_by(sends.sender, sends.cells() * (sends.sender != sends.receiver), bound.spec.topology.cp)
    return rows * row_width(bound, sequence, step) * item


def _spread(bound: BoundPlan, towers: list[str], target: str) -> dict[str, Features]:
    documents = [ints(bound.shape(name).rows[0].documents) for name in towers]
    counts = [own // feeds_of(bound, name).merge for name, own in zip(towers, documents, strict=True)]
    # The towers take turns, as the frames and the sound of a video do.
    order = np.argsort(np.concatenate([np.arange(len(own)) / len(own) for own in counts]), kind="stable")
    sizes, room = np.concatenate(counts)[order], bound.batch_rows() * bound.shape(target).length
    if (spare := room - int(sizes.sum())) < 0:
        text = f"has {room:,} tokens, too few for the placeholders of {sizes.sum():,} features. Lengthen it."
        raise SpecError(bound.origin.locate(Problem(("sequences", target), text)))
    firsts = np.empty_like(sizes)
    firsts[order] = sizes.cumsum() - sizes + spare * np.arange(1, len(sizes) + 1) // (len(sizes) + 1)
    found, parts = {}, np.split(firsts, np.cumsum([len(own) for own in counts])[:-1])
    for name, lengths, count, first in zip(towers, documents, counts, parts, strict=True):
        merge, (document, index) = feeds_of(bound, name).merge, expand(count * 0, count)
        found[name] = Features((lengths.cumsum() - lengths)[document] + index * merge, merge, first[document] + index)
    return found


def _holders(layout: RangeTable, positions: Ints) -> Ints:
    order = np.argsort(layout.start)
    return layout.row[order][layout.start[order].searchsorted(positions, "right") - 1]
