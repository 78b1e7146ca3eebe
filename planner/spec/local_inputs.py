"""What `inputs: local` means for the other keys of a spec."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

from planner.errors import KeyPath, Problem, ProblemsError
from planner.ir.batch_shape import Row, Shape
from planner.spec import values
from planner.spec.lengths import shape_of, with_prefixes
from planner.spec.schema import Lengths, Sequence, Spec

_NO_EFFECT = "has no effect under `inputs: local`, which places the tokens and fetches the keys itself. Remove it."


def moves_tokens(spec: Spec) -> bool:
    return spec.inputs == "local" and spec.topology.cp > 1


def batch_of(spec: Spec, lengths: Lengths, at: KeyPath) -> Shape | None:
    """As `shape_of`. Under `inputs: local` the lengths are those of each rank, or `documents` lists them by rank."""
    if not moves_tokens(spec):
        return shape_of(lengths, at)
    cp, documents = spec.topology.cp, lengths.documents
    by_rank = documents is not None and isinstance(documents[0], tuple)
    if by_rank and not any(getattr(lengths, key) for key in Lengths.model_fields.keys() - {"documents", "prefix"}):
        rows = [Row(cast(tuple[int, ...], own)) for own in documents or ()]
        batches = [Shape((row,)) for row in with_prefixes(rows, lengths.prefix, at)]
    elif (shape := shape_of(lengths, at)) is None:
        return None
    elif shape.is_tree:
        raise ProblemsError(Problem((*at, "parents"), "join documents, which `inputs: local` cannot. Use shared."))
    elif by_rank:
        batches = [Shape((row,)) for row in shape.rows * ((shape.batch or 1) // len(shape.rows))]
    else:
        batches = [replace(shape, batch=spec.batch)] * cp
    if len(batches) != cp:
        text = f"list {len(batches)} batches, but under `inputs: local` each of the {cp} CP ranks brings one."
        raise ProblemsError(Problem((*at, "documents"), f"{text} Give a list for each."))
    if (joined := Shape.of_ranks(batches)).length > values.MAX_TOKENS:
        raise ProblemsError(
            Problem(at, f"has {joined.length:,} tokens on all ranks. The limit is {values.MAX_TOKENS:,}.")
        )
    return joined


def local_problems(spec: Spec) -> Iterator[Problem]:
    """The keys that contradict it."""
    for key in ("ulysses", "inner_ring", "memory_limit"):
        if getattr(spec.topology, key) is not None:
            yield Problem(("topology", key), _NO_EFFECT)
    strategies: dict[KeyPath, str | None] = {("topology", "strategy"): spec.topology.strategy}
    strategies |= {("attention", name, "strategy"): layer.strategy for name, layer in spec.attention.items()}
    yield from (Problem(at, _NO_EFFECT) for at, each in strategies.items() if each not in (None, "auto", "direct"))
    for name, sequence in spec.sequences.items():
        keys = {
            "layout": sequence.layout not in ("auto", "balanced"),
            "ulysses": sequence.ulysses not in (None, 1),
            "cp": sequence.cp,
            "equal_shards": sequence.equal_shards,
        }
        yield from (Problem(("sequences", name, key), _NO_EFFECT) for key, is_set in keys.items() if is_set)
        if sequence.share_prefixes:
            yield Problem(("sequences", name, "share_prefixes"), "needs `inputs: shared`. Remove one or the other.")


def between_the_moves(spec: Spec) -> Spec:
    """A resolved spec without its towers, which run at home, and with nothing left to choose."""
    sequences = {
        name: sequence.model_copy(update={"layout": "balanced", "ulysses": 1})
        for name, sequence in spec.sequences.items()
        if not sequence.feeds
    }
    attention = {
        name: layer.model_copy(update={"strategy": "direct"})
        for name, layer in spec.attention.items()
        if layer.sequence in sequences
    }
    tensors = {name: tensor for name, tensor in spec.tensors.items() if sequences.keys() & tensor.dims}
    return spec.model_copy(update={"sequences": sequences, "attention": attention, "tensors": tensors})


def at_home(spec: Spec) -> Spec:
    """The spec of what a rank does with its own batch: each rank is a replica."""
    topology, unbound = spec.topology, dict.fromkeys(Lengths.model_fields.keys() - {"prefix"})
    alone = {"cp": 1, "dp": topology.dp and topology.dp * topology.cp}
    sequences: dict[str, Sequence] = {name: each.model_copy(update=unbound) for name, each in spec.sequences.items()}
    return spec.model_copy(update={"topology": topology.model_copy(update=alone), "sequences": sequences})
