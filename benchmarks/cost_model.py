"""How well the cost model predicts, and how well `auto` chooses.

    OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 -m benchmarks.cost_model
    python -m benchmarks.cost_model --published

The first calibrates this machine and then times cases that calibration has not seen. The second sets the model
against published figures, and runs nothing.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml

import planner
import runtime
from benchmarks.sizes import near
from planner.cost.prediction import Prediction, predict
from planner.plan import compiled_of
from planner.spec.hardware import presets, read_hardware
from runtime.comm.mesh import parallel_dims_of
from runtime.tools.calibrate import calibrate
from runtime.tools.calibrate.stopwatch import Stopwatch

# Documents, rows, and the layer. The names give the nominal sizes.
CASES: dict[str, tuple[list[int], int, dict[str, Any]]] = {
    "causal 2k, 8/2 x 64": ([near(2048)], 1, {"heads": 8, "kv_heads": 2, "head_dim": 64}),
    "causal 3k, 4/4 x 32": ([near(3072)], 1, {"heads": 4, "head_dim": 32}),
    "causal 2k, 9/3 x 64": ([near(2000)], 1, {"heads": 9, "kv_heads": 3, "head_dim": 64}),
    "causal 3k, 3/1 x 96": ([near(3001)], 1, {"heads": 3, "kv_heads": 1, "head_dim": 96}),
    "causal 1k, 16/16 x 128": ([near(1024)], 1, {"heads": 16, "head_dim": 128}),
    "causal 4 rows of 768": ([near(768)], 4, {"heads": 8, "kv_heads": 4, "head_dim": 64}),
    "full 1.5k, 8/8 x 64": ([near(1536)], 1, {"heads": 8, "head_dim": 64, "mask": "full"}),
    "window 256 in 6k": ([near(6144)], 1, {"heads": 8, "kv_heads": 2, "head_dim": 64, "window": near(256)}),
    "window 1k in 4k": ([near(4096)], 1, {"heads": 4, "kv_heads": 2, "head_dim": 80, "window": near(1024)}),
    "chunks of 768 in 4k": ([near(4096)], 1, {"heads": 8, "kv_heads": 2, "head_dim": 64, "chunk": near(768)}),
    "6 documents in 4k": ([1900, 310, 1020, 96, 640, 130], 1, {"heads": 8, "kv_heads": 2, "head_dim": 64}),
    "1 long, 20 short": ([2200, *[90] * 20], 1, {"heads": 6, "kv_heads": 2, "head_dim": 64}),
    "48 short documents": ([40, 200, 130, 75] * 12, 1, {"heads": 12, "kv_heads": 4, "head_dim": 64}),
    "5 images, full": ([1024, 256, 784, 256, 576], 1, {"heads": 8, "head_dim": 72, "mask": "full"}),
}
SURVEY_REPEATS = 3
FORCED = [
    *((strategy, "auto") for strategy in ("ulysses", "allgather", "direct")),
    *(("ring", layout) for layout in ("contiguous", "zigzag", "balanced")),
]
# Share of ideal speed in the README of github.com/zhuzilin/ring-flash-attention: forward, and both passes.
PUBLISHED = {
    ("H800", "contiguous"): (0.521, 0.539),
    ("H800", "zigzag"): (0.852, 0.902),
    ("A100", "contiguous"): (0.514, 0.525),
    ("A100", "zigzag"): (0.817, 0.898),
}


def make_plan(documents: list[int], layer: dict[str, Any], layout: str, topology: dict[str, Any], **more: Any) -> Any:
    sequences = {"text": {"documents": documents, "layout": layout}}
    return planner.compile({"topology": topology, "sequences": sequences, "attention": {"layer": layer}, **more})


def predicted(plan: planner.Plan) -> Prediction:
    return predict(compiled_of(plan), "layer")


def label(plan: planner.Plan) -> str:
    spec = compiled_of(plan).spec
    return f"{spec.sequences['text'].layout} {spec.attention['layer'].strategy}"


def step(plan: planner.Plan, rows: int) -> Any:
    sizes, tokens = compiled_of(plan).heads("layer"), len(runtime.positions(plan))
    heads = (sizes.heads, sizes.kv_heads, sizes.kv_heads, sizes.heads)
    *operands, dout = (torch.randn(rows, tokens, each, sizes.head_dim, requires_grad=True) for each in heads)
    return lambda: torch.autograd.grad(runtime.attention(plan, *operands, order="bshd"), operands, dout)


def measured(repeats: int) -> None:
    group = parallel_dims_of(compiled_of(planner.compile({"topology": {"cp": 2, "dp": 1}}))).cp
    say = print if group.index == 0 else lambda *_: None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "hardware.yaml")
        text = path.read_text() if calibrate(path, dtypes=["float32"], repeats=repeats) else ""
    text = group.all_gather_text(text)[0]
    say(text)
    watch, hardware = Stopwatch(group, torch.device("cpu"), repeats), yaml.safe_load(text)
    errors, ratios = [], []
    say(f"{'case':24}{'auto':22}{'predicted':>10}{'measured':>10}{'error':>7}  {'best forced':22}{'auto / best':>11}")
    for name, (documents, rows, layer) in CASES.items():
        plans = []
        for strategy, layout in [("auto", "auto"), *FORCED]:
            topology = {"cp": 2, "strategy": strategy, "hardware": hardware}
            plans.append(make_plan(documents, layer, layout, topology, dtype="float32", batch=rows))
        # Plans that came out the same are timed once.
        distinct = {label(plan): plan for plan in plans}
        steps = {each: step(plan, rows) for each, plan in distinct.items()}
        times = dict(zip(steps, watch(list(steps.values()), SURVEY_REPEATS), strict=True))
        error = {each: predicted(plan).seconds / times[each] - 1 for each, plan in distinct.items()}
        auto, best = label(plans[0]), min(map(label, plans[1:]), key=times.__getitem__)
        errors += map(abs, error.values())
        # The least of several noisy times is too low, so the two are timed afresh, turn about.
        again = [1.0, 1.0] if auto == best else watch([steps[auto], steps[best]])
        ratios.append(again[0] / again[1])
        stats = f"{predicted(plans[0]).seconds * 1e3:7.0f} ms{times[auto] * 1e3:7.0f} ms{error[auto]:+7.0%}"
        say(f"{name:24}{auto:22}{stats}  {best:22}{ratios[-1]:11.2f}")
    say(f"\nError over {len(errors)} plans: median {median(errors):.1%} (target 15%), largest {max(errors):.0%}")
    within = sum(ratio <= 1.05 for ratio in ratios)
    say(f"auto / best forced: median {median(ratios):.3f}, largest {max(ratios):.3f}, {within} of {len(ratios)} in 5%")


def published() -> None:
    h100, a100 = (read_hardware(presets()[name]).model_dump(exclude_none=True) for name in ("h100", "a100"))
    # An H800 is an H100 whose NVLink carries 400 GB/s and not 900.
    h800 = h100 | {"inside_node": h100["inside_node"] | {"gb_per_s": h100["inside_node"]["gb_per_s"] * 400 / 900}}
    layer, ranks, share = {"heads": 32, "kv_heads": 8, "head_dim": 128}, 8, 8192
    print("Share of ideal speed of a causal ring on 8 devices: predicted (published)")
    for (device, layout), stats in PUBLISHED.items():
        hardware = h800 if device == "H800" else a100
        topology = {"cp": ranks, "strategy": "ring", "kernel": "cuda-flash", "hardware": hardware}
        ring = predicted(make_plan([ranks * share], layer, layout, topology))
        # Their ideal is eight bare kernel calls on 8,192 tokens, with no executor and no merging around them.
        bare = hardware | {"step_us": 0, "launch_us": 0, "memory_gb_per_s": 1e9}
        alone = predicted(make_plan([share], layer, layout, {"cp": 1, "kernel": "cuda-flash", "hardware": bare}))
        forward, both = ranks * alone.forward.seconds / ring.forward.seconds, ranks * alone.seconds / ring.seconds
        print(f"{device} {layout:11} forward {forward:.1%} ({stats[0]:.1%}), both {both:.1%} ({stats[1]:.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--published", action="store_true")
    parser.add_argument("--repeats", type=int, default=31)
    arguments = parser.parse_args()
    if arguments.published:
        published()
    else:
        measured(arguments.repeats)
