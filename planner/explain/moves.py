"""Under `inputs: local`, what the moves change, in words and as JSON."""

from typing import Any

import numpy as np
from rich.text import Text

from planner.binding.moves import move_steps, moved_sequence, moved_tokens
from planner.compiled import Compiled
from planner.cost.counts import imbalance
from planner.cost.machine import machine_of
from planner.explain.formatting import line, spans
from planner.ir.ranges import expand


def move_sentences(compiled: Compiled) -> list[str]:
    if (sequence := moved_sequence(compiled)) is None:
        return []
    shape, layout = compiled.shape(sequence), compiled.layout(sequence)
    brought = f"The ranks bring {min(shape.homes):,} to {max(shape.homes):,} tokens, shown here end to end."
    if not (moved := int(moved_tokens(compiled, sequence)[0].sum())):
        return [brought, "No move would pay, so each token stays at home."]
    ends = np.cumsum(shape.rows[0].documents)
    which, document = expand(ends.searchsorted(layout.start, "right"), ends.searchsorted(layout.stop) + 1)
    split, spread = (
        int((np.bincount(np.unique([document, place], axis=1)[0]) > 1).sum())
        for place in (layout.row[which], machine_of(compiled).node[layout.row[which]])
    )
    before, after = imbalance(list(shape.homes)), imbalance(layout.sizes().tolist())
    return [
        brought,
        f"{moved:,} move before the layers, and back after. Tokens go from {before:.2f} to {after:.2f} max / mean.",
        f"Documents on several ranks: {split:,}. On several nodes: {spread:,}.",
        "The embedding, any towers, the head and the loss run at home.",
    ]


def move_lines(compiled: Compiled, rank: int | None = None) -> list[Text]:
    if (sequence := moved_sequence(compiled)) is None or rank is None:
        return [line(f"  {text}") for text in move_sentences(compiled)]
    sends, receives = move_steps(compiled, sequence)[0].messages(rank)
    texts = [
        f"  {word} rank {peer}: tokens {spans(table.tokens.ranges(index), 3)}"
        for word, table, peers in (("to", sends, sends.receiver), ("from", receives, receives.sender))
        for index, peer in enumerate(peers.tolist())
        if peer != rank
    ]
    return [
        Text(),
        line(("Moves", "bold"), ", once a batch, and back after the layers"),
        *map(line, texts or ["  none"]),
    ]


def moves_json(compiled: Compiled, sequence: str) -> dict[str, Any]:
    if not (homes := compiled.shape(sequence).homes):
        return {}
    sent, received = moved_tokens(compiled, sequence)
    return {"moves": {"brought": list(homes), "sent": sent.tolist(), "received": received.tolist()}}
