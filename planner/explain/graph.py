"""The plan as a directed graph of steps, the same for all ranks. An edge is a tensor that one step hands on."""

from typing import TYPE_CHECKING, NamedTuple

from planner.binding.feature_routing import assumed_routings, feeds_of
from planner.binding.moves import moved_sequence
from planner.compiled import Compiled
from planner.schedule.actions import predecessors

if TYPE_CHECKING:
    import networkx as nx


class Node(NamedTuple):
    """attention: the layer type of this step. None for the splits, gathers and the loss, which run once a batch."""

    attention: str | None
    name: str
    kind: str


def plan_graph(compiled: Compiled) -> "nx.DiGraph[Node]":
    """The forward pass, from the split of each sequence to its gather and the loss. Nodes carry their `step`."""
    import networkx as nx  # It takes longer to import than a small plan takes to explain.

    graph: nx.DiGraph[Node] = nx.DiGraph()
    is_local = moved_sequence(compiled) is not None
    splits = {
        name: Node(None, f"{'move' if is_local else 'split'} {name}", "split") for name in compiled.spec.sequences
    }
    graph.add_nodes_from(splits.values())
    collects = {}
    for name, routing in assumed_routings(compiled).items():
        collects[name], deliver = path = [Node(None, step.name, step.kind) for step in routing.steps]
        graph.add_nodes_from((node, {"step": step}) for node, step in zip(path, routing.steps, strict=True))
        graph.add_edges_from([(collects[name], deliver), (deliver, splits[feeds_of(compiled, name).sequence])])
    for name in compiled.spec.attention:
        schedule, (queries, keys) = compiled.schedule(name), compiled.sequences_of(name)
        nodes = {step: Node(name, step.name, step.kind) for step in schedule.forward.steps}
        graph.add_nodes_from((node, {"step": step}) for step, node in nodes.items())
        graph.add_edges_from(
            (nodes[a], nodes[b]) for b, before in predecessors(schedule.forward).items() for a in before
        )
        sources = {schedule.outer.queries: splits[queries], schedule.outer.keys: splits[keys]}
        ends: tuple[Node, ...] = (Node(None, f"gather {queries}", "gather"), Node(None, "reduce loss", "reduce"))
        if queries in collects:
            ends = (collects[queries],)
        elif is_local:
            ends = (Node(None, f"move {queries} back", "gather"),)
        for step, node in nodes.items():
            inputs = (value for value in step.reads if value in schedule.forward.inputs)
            graph.add_edges_from((sources[value.shard_spec], node) for value in inputs)
            if schedule.result in step.writes:
                graph.add_edges_from((node, end) for end in ends)
    return graph
