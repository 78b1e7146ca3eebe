"""The steps from each tower to its decoder, in words and as JSON."""

from typing import Any

from rich.text import Text

from planner.binding.feature_routing import assumed_routings, feeds_of, row_width, sent_bytes
from planner.compiled import Compiled
from planner.explain.formatting import counted, format_bytes, line, spans, table
from planner.ir.steps import Transfer
from planner.spec.schema import ITEM_BYTES

_WHAT = {"collect": "neighbours, to the rank that merges them", "deliver": "each row, to the rank of its placeholder"}
ASSUMED = "Each batch places its own placeholders. Here the documents are spread evenly over the text."


def handover_lines(compiled: Compiled, rank: int | None = None) -> list[Text]:
    lines = []
    for name, routing in assumed_routings(compiled).items():
        rows = handover_rows(compiled, name)
        if rank is not None:
            rows = [[step.name, text] for step in routing.steps for text in _messages(compiled, name, step, rank)]
        lines += [Text(), handover_title(compiled, name), *table(rows, "lllr"[: len(rows[0])], header=rank is None)]
    return lines + [line((f"  {ASSUMED}", "dim"))] * bool(lines)


def handover_title(compiled: Compiled, name: str) -> Text:
    feeds, count = feeds_of(compiled, name), len(assumed_routings(compiled)[name].src_rank)
    facts = f": {counted(count, 'row')} of {counted(feeds.merge, 'token')} each, once a batch"
    return line((f"Features of {name} into {feeds.sequence}", "bold"), facts)


def handover_rows(compiled: Compiled, name: str) -> list[list[str]]:
    rows = [["step", "what, on the busiest rank", "[rows, width]", "sends"]]
    for step in assumed_routings(compiled)[name].steps:
        shape = f"[{step.target.table().sizes().max()}, {row_width(compiled, name, step)}]"
        rows.append([step.name, _WHAT[step.kind], shape, format_bytes(sent_bytes(compiled, name, step).max())])
    return rows


def routing_json(compiled: Compiled, name: str) -> dict[str, Any]:
    """Nothing for a sequence that is no tower."""
    if (routing := assumed_routings(compiled).get(name)) is None:
        return {}
    steps = [
        {
            "name": step.name,
            "kind": step.kind,
            "rows": step.target.table().sizes().tolist(),
            "width": row_width(compiled, name, step),
            "sent_bytes": sent_bytes(compiled, name, step).tolist(),
        }
        for step in routing.steps
    ]
    return {"feeds": {"sequence": feeds_of(compiled, name).sequence, "steps": steps}}


def _messages(compiled: Compiled, name: str, step: Transfer, rank: int) -> list[str]:
    (sends, receives), size = step.messages(rank), row_width(compiled, name, step) * ITEM_BYTES[compiled.spec.dtype]
    noun = "tokens" if step.kind == "collect" else "rows for"
    return [
        f"{word} rank {peer}: {noun} {spans(table.tokens.ranges(index), 3)}, {format_bytes(rows * size)}"
        for word, table, peers in (("to", sends, sends.receiver), ("from", receives, receives.sender))
        for index, (peer, rows) in enumerate(zip(peers.tolist(), table.cells().tolist(), strict=True))
        if peer != rank
    ] or ["nothing"]
