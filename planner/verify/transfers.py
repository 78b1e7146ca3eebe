"""Each send meets a receive of its size in the same step, and moves only what its sender holds."""

from typing import NoReturn

import numpy as np

from planner.errors import VerificationError
from planner.ir.ranges import Ints, RangeTable, distinct, total_by
from planner.ir.steps import Messages, ShardSpec, Transfer
from planner.schedule.passes import Pass
from planner.verify.tables import Tables


def check_transfers(plan: Pass, tables: Tables) -> None:
    for step in plan.steps:
        if isinstance(step, Transfer) and step not in tables.sound:
            tables.sound.add(step)
            sends, receives = tables.messages(step)
            _check_matched(step, sends, receives, tables.ranks)
            _check_held(step, sends, sends.sender, step.source, tables)
            _check_held(step, receives, receives.receiver, step.target, tables)
            if step.combine == "copy":
                if (rank := first_uncovered(receives, receives.receiver, step.target, tables)) is not None:
                    _fail(step, f"rank {rank} does not receive each token and head of {step.target.name} once")
            elif (rank := first_repeat(sends, sends.sender, tables.ranks)) is not None:
                _fail(step, f"rank {rank} sends a part of {step.source.name} twice, so it is counted twice")


def first_uncovered(messages: Messages, ranks: Ints, shard_spec: ShardSpec, tables: Tables) -> int | None:
    """A rank whose messages do not make up what it holds exactly once."""
    wanted = tables.held(shard_spec).sizes() * (shard_spec.heads[:, 1] - shard_spec.heads[:, 0])
    short = np.flatnonzero(total_by(ranks, messages.cells(), tables.ranks) != wanted)
    return int(short[0]) if len(short) else first_repeat(messages, ranks, tables.ranks)


def first_repeat(messages: Messages, ranks: Ints, count: int) -> int | None:
    """A rank with two messages that share a token and a head."""
    if np.bincount(ranks).max(initial=0) <= 1:
        return None
    tokens = messages.tokens
    first, last = messages.heads.take(tokens.row, axis=0).T
    # If two ranges of heads overlap, one holds the other's first head.
    for head in distinct(messages.heads[:, 0]):
        own = (first <= head) & (head < last)
        row, start, stop = ranks[tokens.row[own]], tokens.start[own], tokens.stop[own]
        repeats = np.flatnonzero(RangeTable.of(count, row, start, stop).sizes() != total_by(row, stop - start, count))
        if len(repeats):
            return int(repeats[0])
    return None


def _check_matched(step: Transfer, sends: Messages, receives: Messages, ranks: int) -> None:
    """All ranks start the steps in one order, and starting never blocks. So matched steps cannot deadlock."""
    sent, awaited = (table.sender * ranks + table.receiver for table in (sends, receives))
    if len(distinct(sent)) != len(sent) or len(distinct(awaited)) != len(awaited):
        _fail(step, "two ranks exchange more than one message, whose order is not agreed")
    if sends is receives:
        return
    for link in np.setdiff1d(awaited, sent)[:1]:
        _fail(step, f"deadlock: rank {link % ranks} waits for rank {link // ranks}, which sends it nothing")
    for link in np.setdiff1d(sent, awaited)[:1]:
        _fail(step, f"deadlock: rank {link // ranks} sends to rank {link % ranks}, which posts no receive")
    sends, receives = sends.select(np.argsort(sent)), receives.select(np.argsort(awaited))
    for index in np.flatnonzero(sends.cells() != receives.cells())[:1]:
        _fail(
            step,
            f"wrong size: rank {sends.sender[index]} sends {sends.cells()[index]} (token, head) pairs, "
            f"and rank {sends.receiver[index]} expects {receives.cells()[index]}",
        )
    if not (sends.tokens.same(receives.tokens) and np.array_equal(sends.heads, receives.heads)):
        _fail(step, "a receiver takes a message for other tokens or heads than were sent")


def _check_held(step: Transfer, messages: Messages, ranks: Ints, shard_spec: ShardSpec, tables: Tables) -> None:
    tokens, heads = messages.tokens, shard_spec.heads.take(ranks, axis=0)
    outside = (messages.heads[:, 0] < heads[:, 0]) | (messages.heads[:, 1] > heads[:, 1])
    outside[tokens.row[~tables.held(shard_spec).holds(ranks[tokens.row], tokens.start, tokens.stop)]] = True
    for rank in ranks[outside][:1]:
        _fail(step, f"a message of rank {rank} lies outside what it holds of {shard_spec.name}")


def _fail(step: Transfer, text: str) -> NoReturn:
    raise VerificationError(f"In step '{step.name}', {text}.")
