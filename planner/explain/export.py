"""A plan as JSON, and as a Graphviz graph."""

from typing import Any

import numpy as np

from planner.compiled import Compiled
from planner.cost.counts import LayerStats
from planner.cost.machine import machine_of
from planner.errors import printable
from planner.explain.choices import choice_json
from planner.explain.feature_routing import routing_json
from planner.explain.job import job_json
from planner.explain.mixers import mixers_json
from planner.explain.moves import moves_json
from planner.explain.predictions import prediction_json, step_seconds
from planner.explain.steps import step_line
from planner.ir.bands import Bands
from planner.ir.steps import Attend, Messages, Step, Transfer
from planner.spec.resolve import cp_of

_FILLS = {"attend": "#d8ecd3", "merge": "#d8ecd3", "expand": "#d8ecd3", "split": "#eeeeee", "gather": "#eeeeee"}
_TRANSFER_FILL = "#d6e6f7"


def as_json(compiled: Compiled, *, rank: int | None = None) -> dict[str, Any]:
    """With a rank, each step also lists that rank's messages or tiles."""
    sequences = {
        name: {
            "layout": sequence.layout,
            "cp": cp_of(compiled.spec, name),
            "ulysses": sequence.ulysses,
            "length": compiled.shape(name).length,
            "ranges": [compiled.layout(name).ranges(each) for each in range(compiled.spec.topology.cp)],
            **choice_json(compiled, name),
            **routing_json(compiled, name),
            **moves_json(compiled, name),
        }
        for name, sequence in compiled.spec.sequences.items()
    }
    attention = {}
    for name, layer in compiled.spec.attention.items():
        stats = LayerStats.of(compiled, name)
        forward, backward = stats.schedule.forward, stats.schedule.backward
        attention[name] = {
            "strategy": layer.strategy,
            "pairs": stats.pairs,
            "sent_bytes": stats.sent_bytes(forward),
            "backward_sent_bytes": stats.sent_bytes(backward),
            "forward": [_step(stats, step, rank) for step in forward.steps],
            "backward": [_step(stats, step, rank) for step in backward.steps],
            "predicted": prediction_json(compiled, name),
        }
    predicted = {"hardware": machine_of(compiled).hardware.name, "step_seconds": step_seconds(compiled)}
    layers = {"attention": attention, **mixers_json(compiled)}
    return {"sequences": sequences, **layers, "predicted": predicted, **job_json(compiled)}


def _step(stats: LayerStats, step: Step, rank: int | None) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": step.name, "kind": step.kind}
    if isinstance(step, Transfer):
        entry |= {"tensors": step.tensors, "most_sent_bytes": int(stats.step_bytes(step).max())}
        if rank is not None:
            sends, receives = step.messages(rank)
            entry |= {"sends": _messages(stats, step, sends), "receives": _messages(stats, step, receives)}
    elif isinstance(step, Attend):
        entry["most_pairs"] = max(stats.step_pairs(step))
        if rank is not None:
            tiles = np.stack(step.tiles(rank), axis=1).tolist()
            entry["tiles"] = [dict(zip(Bands._fields, tile, strict=True)) for tile in tiles]
    return entry


def _messages(stats: LayerStats, step: Transfer, messages: Messages) -> list[dict[str, Any]]:
    columns = (messages.sender, messages.receiver, messages.heads, stats.message_bytes(step, messages))
    return [
        {"from": sender, "to": receiver, "tokens": messages.tokens.ranges(index), "heads": heads, "bytes": size}
        for index, (sender, receiver, heads, size) in enumerate(zip(*(c.tolist() for c in columns), strict=True))
    ]


def as_dot(compiled: Compiled) -> str:
    """The forward graph. Nodes have numbers for names, so that a spec's text stands only in quoted labels."""
    from planner.explain.graph import plan_graph  # networkx takes longer to import than most plans take to explain.

    graph = plan_graph(compiled)
    numbers = {node: index for index, node in enumerate(graph)}
    lines = ["digraph plan {", '  node [shape=box, style="filled,rounded", fontname="Helvetica"];']
    for index, name in enumerate([None, *compiled.spec.attention]):
        if name is not None:
            lines += [f"  subgraph cluster_{index} {{", f"    label={_quoted(f'attention {name}')};"]
        for node in graph:
            if node.attention == name:
                words = [node.name]
                if name is not None:
                    words = list(filter(None, step_line(LayerStats.of(compiled, name), graph.nodes[node]["step"])))
                fill = _FILLS.get(node.kind, _TRANSFER_FILL)
                lines.append(f'    n{numbers[node]} [label={_quoted(*words)}, fillcolor="{fill}"];')
        lines += ["  }"] * (name is not None)
    lines += [f"  n{numbers[before]} -> n{numbers[after]};" for before, after in graph.edges]
    return "\n".join([*lines, "}", ""])


def _quoted(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(text).translate(escapes) for text in lines) + '"'
