"""How well `inputs: local` places a step of Llama 3 8B on 64 H100s in 8 nodes. Times of steps are predicted.

    python -m benchmarks.local_inputs.counts

A step has 8,192 tokens a rank, in log-normal documents (mu 8, sigma 1.5) of up to 64k. They are dealt to the ranks in
turn, and the figures are means over ten draws.
"""

import time
from statistics import mean
from typing import Any, NamedTuple

import numpy as np

import planner
from benchmarks.placement import prepare_rank
from planner.compiled import Compiled
from planner.cost.counts import LayerStats, imbalance
from planner.cost.machine import pair_flops
from planner.ir.ranges import total_by
from planner.ir.steps import Transfer
from planner.job.estimate import Job
from planner.plan import compiled_of

RANKS, NODE, SHARE, LONGEST = 64, 8, 8192, 65536
SEEDS = range(10)
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
# The fastest that fits is taken.
MEMORIES = ({}, {"checkpoint": "layers"})


class Figures(NamedTuple):
    """work, tokens, busiest_sender: over the mean. keys, between_nodes: sent for each token, in a layer's forward."""

    work: float
    tokens: float
    keys: float
    between_nodes: float
    busiest_sender: float


def batches_of(seed: int) -> list[list[int]]:
    """A draw with fewer documents than ranks is made again."""
    generator, documents = np.random.default_rng(seed), []
    while len(documents) < RANKS:
        documents, left = [], RANKS * SHARE
        while left:
            documents.append(min(max(int(generator.lognormal(8, 1.5)), 1), LONGEST, left))
            left -= documents[-1]
    return [documents[rank::RANKS] for rank in range(RANKS)]


def figures(bound: Compiled) -> Figures:
    (name,), tokens = bound.spec.attention, bound.shape("text").length
    sent, crossing = np.zeros(RANKS, np.int64), 0
    for step in bound.schedule(name).forward.steps:
        if isinstance(step, Transfer):
            messages = step.messages()[0]
            keys = messages.tokens.sizes() * (messages.sender != messages.receiver)
            sent += total_by(messages.sender, keys, RANKS)
            crossing += keys[messages.sender // NODE != messages.receiver // NODE].sum()
    work, sizes = imbalance(LayerStats.of(bound, name).pairs), imbalance(bound.layout("text").sizes().tolist())
    return Figures(work, sizes, sent.sum() / tokens, crossing / tokens, imbalance(sent.tolist()))


def plan_of(inputs: str, cp: int, **keys: Any) -> planner.Plan:
    topology = {"cp": cp, "dp": RANKS // cp, "weights": "sharded", "hardware": "h100", **keys.pop("topology", {})}
    return planner.compile({"config": LLAMA, "inputs": inputs, "topology": topology, **keys})


def planning_seconds(batches: list[list[int]]) -> tuple[float, float]:
    """The placement, and then all of one rank's tiles and messages."""
    plan, start = plan_of("local", RANKS), time.perf_counter()
    bound, placed = compiled_of(plan.bind({"text": batches})), time.perf_counter()
    prepare_rank(bound, RANKS // 2)
    return placed - start, time.perf_counter() - start


def slowest_groups(inputs: str, cp: int, draws: list[list[list[int]]]) -> list[Job] | None:
    """The slowest CP group of each draw, or None if some group does not fit."""
    for memory in MEMORIES:
        plan, steps = plan_of(inputs, cp, memory=memory), []
        for batches in draws:
            groups = [batches[first : first + cp] for first in range(0, RANKS, cp)]
            groups = groups if inputs == "local" else [np.concatenate(group) for group in groups]
            steps.append([Job.of(compiled_of(plan.bind({"text": group}))) for group in groups])
            if not all(job.fits for job in steps[-1]):
                break
        else:
            return [max(step, key=lambda job: job.seconds) for step in steps]
    return None


def least_seconds(batches: list[list[int]]) -> float:
    """What no placement can beat: even shares of everything, nothing sent, and attention at the best kernel's rate."""
    bound = compiled_of(plan_of("shared", RANKS).bind({"text": np.concatenate(batches)}))
    (name,), job = bound.spec.attention, Job.of(bound)
    speeds = job.work.hardware.kernel.nearest(bound.spec.dtype)[1]
    pairs = sum(LayerStats.of(bound, name).pairs) * LLAMA["num_hidden_layers"] / RANKS
    forward = pair_flops(bound.heads(name), backward=False) / speeds.forward.tflops
    backward = pair_flops(bound.heads(name), backward=True) / speeds.backward.tflops
    token_wise = sum(job.parts[part] for part in ("linear layers", "norms and activations", "loss"))
    return token_wise * SHARE / job.work.shares["text"].tokens + pairs * (forward + backward) * 1e-12


def main() -> None:
    draws = [batches_of(seed) for seed in SEEDS]
    flat = plan_of("shared", RANKS, topology={"strategy": "direct"}, sequences={"text": {"layout": "balanced"}})
    plans = {
        "one shared pack": [flat.bind({"text": np.concatenate(batches)}) for batches in draws],
        "local": [plan_of("local", RANKS).bind({"text": batches}) for batches in draws],
    }
    print(f"| inputs | {' | '.join(Figures._fields).replace('_', ' ')} |\n{'|---' * 6}|")
    for name, own in plans.items():
        means = np.mean([figures(compiled_of(plan)) for plan in own], axis=0)
        print(f"| {name} | {' | '.join(f'{x:.2f}' for x in means)} |")
    placing, planning = np.mean([np.median([planning_seconds(x) for _ in range(5)], axis=0) for x in draws], axis=0)
    print(f"\nPlanning a step takes {planning * 1e3:.0f} ms, of which the placement takes {placing * 1e3:.0f}.\n")
    print("| inputs | cp | predicted step | attention | loss |\n|---|---|---|---|---|")
    for inputs, cp in [*(("shared", 2**power) for power in range(1, 7)), ("local", NODE), ("local", RANKS)]:
        cells = "does not fit | |"
        if jobs := slowest_groups(inputs, cp, draws):
            seconds = np.mean([(job.seconds, job.parts["attention"], job.parts["loss"]) for job in jobs], axis=0)
            cells = " | ".join(f"{each:.2f} s" for each in seconds)
        print(f"| {inputs} | {cp} | {cells} |", flush=True)
    print(f"\nWith even shares and no traffic, a step would take {mean(map(least_seconds, draws)):.2f} s.")


if __name__ == "__main__":
    main()
