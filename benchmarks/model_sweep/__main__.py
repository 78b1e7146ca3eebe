"""Try `runtime.apply` on every language model of the installed transformers, at a tiny size.

    torchrun --nproc-per-node 2 -m benchmarks.model_sweep [--task causal] [--write docs/model-table.md] [TYPE ...]

The status is 1 if any model gives other numbers than one process, or fails with anything but seqplan's refusal.
"""

import argparse
import contextlib
import copy
import json
import logging
import sys
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import planner
import runtime
from benchmarks.model_sweep.compare import BATCHES, TOLERANCE, batch_of, difference, exact_step, linear_work, step
from benchmarks.model_sweep.tiny import TASKS, tiny_model

OUTCOMES = ("split", "gathered", "refused", "wrong", "crashed", "not built")
_INTRODUCTION = """# Every transformers model

`torchrun --nproc-per-node 2 -m benchmarks.model_sweep --write docs/model-table.md` wrote this page under transformers
{version}. Each type is built tiny, in float64 where it runs so, wrapped with only `topology: {{cp: 2}}`, and trained
for one step on gloo ranks. Its loss and every gradient are compared with one process, within {tolerance}. That process
runs eager attention, whose softmax is in float32. Where that differs, it runs `sdpa`. Then both sides run with float64
in place of the model's casts to float32, whose rounding can exceed the tolerance. Image-text models get only text.

| Outcome | Meaning |
|---|---|
| split | The numbers agree, and a rank does at most 56% of the linear layers' work. |
| gathered | The numbers agree, but the ranks repeat more of that work. |
| refused | seqplan raises an error that names the cause. |
| not built | The stock model fails on this batch at the sweep's tiny size, so nothing is known. |
"""


def outcomes(model_type, task, plan):
    """For each kind of batch: the outcome, and a note."""
    try:
        stock = tiny_model(model_type, task)
    except Exception as error:
        return dict.fromkeys(BATCHES, ("not built", repr(error)))
    results = {}
    for kind in BATCHES:
        batch, weighted = batch_of(kind, shifts=task != "masked")
        try:
            reference, expected = _first_that_runs(stock, weighted)
        except Exception as error:
            results[kind] = ("not built", repr(error))
            continue
        try:
            model = runtime.apply(plan, copy.deepcopy(stock).to(reference.dtype))
            gap = difference(found := step(model, [(1, batch)]), expected)
            if gap > TOLERANCE and reference._supports_sdpa:
                (twin := copy.deepcopy(stock).to(reference.dtype)).set_attn_implementation("sdpa")
                gap = min(gap, difference(found, step(twin, weighted)))
            if gap > TOLERANCE and reference.dtype == torch.float64:
                gap = min(gap, difference(exact_step(model, [(1, batch)]), exact_step(reference, weighted)))
            share = torch.tensor(linear_work(model, batch) / max(linear_work(reference, batch), 1))
            dist.all_reduce(share)
            outcome = "wrong" if gap > TOLERANCE else "split" if share / dist.get_world_size() <= 0.56 else "gathered"
            results[kind] = (outcome, f"off by {gap:.0e}, a rank does {share / dist.get_world_size():.0%}")
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            is_ours = Path(last.filename).is_relative_to(Path(runtime.__file__).parent) and "raise" in last.line
            outcome = "refused" if is_ours and isinstance(error, ValueError) else "crashed"
            results[kind] = (outcome, f"{error!r} at {Path(last.filename).name}:{last.lineno}")
    return results


def _first_that_runs(stock, weighted):
    """A copy of the model and its step. Some models fail in float64, or give nan for its lowest number in a mask."""
    with contextlib.suppress(RuntimeError):
        expected = step(reference := copy.deepcopy(stock), weighted)
        if all(x.isfinite().all() for x in expected):
            return reference, expected
    expected = step(reference := copy.deepcopy(stock).float(), weighted)
    assert all(x.isfinite().all() for x in expected), "one process gives nan"
    return reference, expected


def page(results):
    """results: by task, type and kind of batch."""
    lines = [_INTRODUCTION.format(version=transformers.__version__, tolerance=f"{TOLERANCE:.0e}")]
    for task, types in results.items():
        lines += [f"## {task.capitalize()} models", "", f"| Batch | {' | '.join(OUTCOMES)} |", "|---" * 7 + "|"]
        for kind in BATCHES:
            counts = Counter(own[kind][0] for own in types.values())
            lines.append(f"| {kind} | {' | '.join(str(counts[outcome]) for outcome in OUTCOMES)} |")
        groups = defaultdict(list)
        for name, own in types.items():
            groups[tuple(OUTCOMES.index(own[kind][0]) for kind in BATCHES)].append(f"`{name}`")
        lines += ["", f"| {' | '.join(kind.capitalize() for kind in BATCHES)} | `model_type` |", "|---" * 4 + "|"]
        lines += [f"| {' | '.join(OUTCOMES[i] for i in key)} | {', '.join(groups[key])} |" for key in sorted(groups)]
        lines.append("")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE")
    parser.add_argument("--task", choices=TASKS, action="append")
    parser.add_argument("--write", type=Path, help="the page to write")
    parser.add_argument("--resume", type=Path, help="a JSON file that keeps the results, so that a run can go on")
    options = parser.parse_args()
    tasks = options.task or list(TASKS)
    if unknown := [name for name in options.types if not any(name in TASKS[task] for task in tasks)]:
        parser.error(f"transformers has no such language model as {unknown[0]}")
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    dist.init_process_group("gloo")
    plan = planner.compile({"topology": {"cp": dist.get_world_size(), "timeout": 60}})
    results = json.loads(options.resume.read_text()) if options.resume and options.resume.exists() else {}
    chosen = [(task, name) for task in tasks for name in TASKS[task] if name in (options.types or [name])]
    dist.barrier()
    for task, name in chosen:
        if name in results.setdefault(task, {}) and not options.types:
            continue
        results[task][name] = found = outcomes(name, task, plan)
        if dist.get_rank() == 0:
            print(
                "\n".join(f"{task} {name} {kind}: {own[0]}, {own[1][:300]}" for kind, own in found.items()), flush=True
            )
            if options.resume:
                options.resume.write_text(json.dumps(results))
    if options.write and dist.get_rank() == 0:
        options.write.write_text(page(results))
    dist.destroy_process_group()
    found = {outcome for types in results.values() for own in types.values() for outcome, _ in own.values()}
    return int(bool(found & {"wrong", "crashed"}))


if __name__ == "__main__":
    sys.exit(main())
