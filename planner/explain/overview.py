"""The one screen of `planner explain`."""

from itertools import zip_longest
from pathlib import Path

import numpy as np
from rich.text import Text

from planner.compiled import Compiled
from planner.cost.counts import LayerStats, imbalance
from planner.explain.ascii_art import mask_picture, ranks_a_symbol, token_bar
from planner.explain.feature_routing import handover_lines
from planner.explain.formatting import colour, counted, few, format_bytes, format_number, line, table
from planner.explain.job import job_lines
from planner.explain.mixers import mixer_lines
from planner.explain.moves import move_lines
from planner.explain.predictions import predictions
from planner.explain.steps import step_line
from planner.masks import BoundMask, Slices
from planner.spec.resolve import cp_of
from planner.spec.schema import Attention

_BAR_WIDTH = 64
_RANKS_SHOWN = 8
_STEPS_SHOWN = (5, 3)


def overview(compiled: Compiled) -> list[Text]:
    lines = [title(compiled), *(line(f"  {sentence}") for sentence in compiled.origin.notes)]
    for name in compiled.spec.sequences:
        lines += [Text(), *_sequence(compiled, name)]
    for name in compiled.spec.attention:
        stats = LayerStats.of(compiled, name)
        lines += [Text(), attention_title(compiled, name), *_steps(compiled, name, stats)]
        lines += [Text(), *_mask_and_balance(compiled, name, stats)]
    lines += [*mixer_lines(compiled), *handover_lines(compiled)]
    return [*lines, Text(), *predictions(compiled), *job_lines(compiled)]


def title(compiled: Compiled) -> Text:
    spec, source = compiled.spec, compiled.origin.name
    axes = {"cp": spec.topology.cp, "dp": spec.topology.dp, "tp": spec.topology.tp if spec.topology.tp > 1 else None}
    facts = [spec.model, " x ".join(f"{axis} {size}" for axis, size in axes.items() if size), spec.dtype]
    facts += [f"ep {spec.topology.ep}"] * spec.topology.splits_experts
    facts.append(f"batch {compiled.batch_rows()}")
    return line((Path(source).stem if source else "Plan", "bold"), ": ", ", ".join(filter(None, facts)))


def attention_title(compiled: Compiled, name: str) -> Text:
    layer, sizes = compiled.spec.attention[name], compiled.heads(name)
    cp = cp_of(compiled.spec, layer.sequence)
    degree, strategy = compiled.degree(name), str(layer.strategy)
    if 1 < degree < cp or strategy == "hybrid":
        strategy += f" (ulysses {degree} x {cp // degree})"
    heads = f"{sizes.heads} / {sizes.kv_heads} heads of {sizes.head_dim}"
    heads += f" ({sizes.value_dim} for values)" * (sizes.value_dim != sizes.head_dim)
    heads += f" from a latent of {sizes.latent_dim} + {sizes.rope_dim}" * bool(sizes.latent_dim)
    facts = [counted(layer.layers or 1, "layer"), _describe_mask(layer, compiled.masks.get(name)), heads]
    if len(compiled.spec.sequences) > 1:
        facts.insert(1, " on ".join(dict.fromkeys(compiled.sequences_of(name))))
    return line((f"Attention {name}", "bold"), f": {', '.join(facts)}, ", (strategy, "bold"))


def _describe_mask(layer: Attention, bound: BoundMask | None) -> str:
    mask = str(layer.mask)
    if bound is not None:
        given = "slices" if isinstance(bound, Slices) else "general"
        mask = given if mask == "general" else f"{mask} and {given}"
    elif mask == "general":
        mask = "general (none is bound, so counted as full)"
    if isinstance(layer.window, tuple):
        left, right = ("all" if side is None else f"{side:,}" for side in layer.reach)
        mask += f", window {left} left and {right} right"
    sizes = {"window": layer.window, "chunk": layer.chunk}
    return mask + "".join(f", {key} {size:,}" for key, size in sizes.items() if isinstance(size, int))


def _shown(amounts: list[int]) -> list[int | None]:
    """All ranks if they are few. Otherwise the first ones, the fullest and the last, with None for a gap."""
    if len(amounts) <= _RANKS_SHOWN:
        return list(range(len(amounts)))
    rows: list[int | None] = []
    for rank in sorted({0, 1, 2, 3, int(np.argmax(amounts)), len(amounts) - 1}):
        rows += [rank] if rank == 0 or rows[-1] == rank - 1 else [None, rank]
    return rows


def sequence_title(compiled: Compiled, name: str) -> Text:
    sequence, shape, layout = compiled.spec.sequences[name], compiled.shape(name), compiled.layout(name)
    documents = sorted({len(row.documents) for row in shape.rows})
    facts = [counted(shape.length, "token"), f"{documents[0]} to " * (len(documents) > 1)]
    facts[-1] += counted(documents[-1], "document")
    facts[-1] += " in a tree" * shape.is_tree
    facts += ["padded"] * any(row.padding for row in shape.rows)
    cp, degree = cp_of(compiled.spec, name), sequence.ulysses or 1
    how = ("local inputs" if shape.homes else sequence.layout) + f" over a ring of {cp // degree}" * (degree > 1)
    how += f" in each of {layout.rows // cp} teams of {counted(cp, 'rank')}" * (cp < layout.rows)
    return line((f"Sequence {name}", "bold"), f": {', '.join(facts)}, ", (how, "bold"))


def _sequence(compiled: Compiled, name: str) -> list[Text]:
    sequence, shape, layout = compiled.spec.sequences[name], compiled.shape(name), compiled.layout(name)
    sizes = layout.sizes().tolist()
    rows: list[list[str | Text]] = [
        ["..."]
        if rank is None
        else [f"rank {rank}", token_bar(layout, rank, shape.length, _BAR_WIDTH), f"{sizes[rank]:,}"]
        for rank in _shown(sizes)
    ]
    lines = [sequence_title(compiled, name)]
    lines += [*table(rows, "llr", header=False), *move_lines(compiled)]
    if sequence.modules:
        lines.append(line(f"  Split only inside {few(sequence.modules)}."))
    if sequence.gather:
        lines.append(
            line(f"  Gathered around {few(sequence.gather)}, which mix tokens: each document runs alone there.")
        )
    return lines


def _steps(compiled: Compiled, name: str, stats: LayerStats) -> list[Text]:
    steps, (head, tail) = stats.schedule.forward.steps, _STEPS_SHOWN
    sequence = compiled.sequences_of(name)[0]
    most, length = compiled.layout(sequence).sizes().max(), compiled.shape(sequence).length
    rows: list[list[str]] = [["step", "what, on the busiest rank", "[batch, heads, tokens, dim]", "sends or computes"]]
    is_local = bool(compiled.shape(sequence).homes)
    rows.append(["move" if is_local else "split", f"{most:,} of {counted(length, 'token')}, once a batch", "", ""])
    if len(steps) > head + tail + 1:
        rows += [list(step_line(stats, step)) for step in steps[:head]]
        rows.append([f"... {len(steps) - head - tail:,} more steps, up to '{steps[-tail - 1].name}'"])
        steps = steps[-tail:]
    rows += [list(step_line(stats, step)) for step in steps]
    last = ("move back", "the last layer's result") if is_local else ("gather, reduce", "outputs and loss")
    rows += [[last[0], f"{last[1]}, once a batch", "", ""]] * (not compiled.in_tower(name))
    return table(rows, "lllr")


def _mask_and_balance(compiled: Compiled, name: str, stats: LayerStats) -> list[Text]:
    queries, keys = (compiled.shape(sequence).length for sequence in compiled.sequences_of(name))
    size = 8 if stats.ranks <= 4 else 16
    picture = [line(("mask by owner", "dim")), *mask_picture(stats, queries, keys, size)]
    pairs, sent = stats.pairs, stats.sent_bytes(stats.schedule.forward)
    rows: list[list[str | Text]] = [["rank", "heads", "work", "pairs", "sends"]]
    together = ranks_a_symbol(stats.ranks)
    for rank in _shown(pairs):
        if rank is None:
            rows.append(["..."])
            continue
        bar = Text("█" * round(24 * pairs[rank] / max(*pairs, 1)), colour(rank // together))
        heads = "{}:{}".format(*stats.schedule.inner.queries.heads[rank])
        rows.append([str(rank), heads, bar, format_number(pairs[rank]), format_bytes(sent[rank])])
    lines = []
    for left, right in zip_longest(picture, table(rows, "rllrr"), fillvalue=None):
        cell = left or Text()
        cell.align("left", 2 * size)
        lines.append(line("  ", cell, "  ", right or ""))
    notes = [f"0 to 9 and then letters count the ranks{f' in steps of {together}' * (together > 1)}"]
    notes *= stats.ranks > 10
    notes += ["it shows head 0"] * (compiled.degree(name) > 1)
    notes += ["it shows row 0"] * bool((stats.schedule.mask.row > 0).any())
    lines += [line((f"  In the mask, {'; '.join(notes)}.", "dim"))] * bool(notes)
    backward = max(stats.sent_bytes(stats.schedule.backward))
    balance = line("  Work is ", (f"{imbalance(pairs):.2f}", "bold"), " max / mean. ")
    return [
        *lines,
        balance.append(
            f"A rank sends up to {format_bytes(max(sent))} a layer, and {format_bytes(backward)} in backward."
        ),
    ]
