"""The whole job in words and as JSON: its memory against the device's, and its step by part."""

from itertools import accumulate, pairwise
from typing import Any

from rich.text import Text

from planner.compiled import Compiled
from planner.explain.formatting import colour, counted, format_bytes, format_number, format_seconds, line
from planner.job.architecture import UnknownSizeError
from planner.job.blocks import Experts, Recurrent
from planner.job.estimate import USABLE, Job

_BAR_WIDTH = 64
_SYMBOLS = {
    "weights": "W",
    "gradients": "G",
    "optimizer": "O",
    "activations": "A",
    "one layer": "L",
    "loss": "X",
    "buffers": "B",
}


def job_of(compiled: Compiled) -> Job | str | None:
    """The job, or why it cannot be priced. None where the spec names no model."""
    spec = compiled.spec
    if spec.config is None:
        return spec.model and "this plan was saved without the model's sizes. Add --set model=NAME."
    try:
        return compiled.derived(Job.of)
    except UnknownSizeError as error:
        return str(error)


def job_json(compiled: Compiled) -> dict[str, Any]:
    job = job_of(compiled)
    return {"job": figures(job)} if isinstance(job, Job) else {}


def figures(job: Job) -> dict[str, Any]:
    return {
        "memory_bytes": round(job.peak.total),
        "step_seconds": job.seconds,
        "fits": job.fits,
        "device_bytes": job.device_bytes and round(job.device_bytes),
        "host_bytes": round(job.host_bytes),
        "peak_in": job.peak.name,
        "memory_parts": {name: round(size) for name, size in job.peak.parts.items()},
        "step_parts": job.parts,
        "tokens_per_second": job.tokens_per_second,
        "mfu": job.mfu,
        "parameters": round(job.work.architecture.parameters),
        "left_out": left_out(job),
    } | ({"experts": expert_transfers(job)} if job.work.ep > 1 else {})


def job_lines(compiled: Compiled) -> list[Text]:
    job = job_of(compiled)
    if job is None:
        return []
    if isinstance(job, str):
        return [Text(), line(("The whole job is not priced", "bold"), f": {job}")]
    lines = [Text(), line(("The whole job", "bold"), f", predicted: {describe_job(job)}"), *job_details(job)]
    if job.fits is False:
        lines.append(line("  `planner fit` finds the settings that fit, or the devices that would do."))
    return [*lines, *left_out_lines(job)]


def describe_job(job: Job) -> str:
    training = job.work.spec.training
    facts = [f"{format_number(job.work.architecture.parameters).replace('G', 'B')} parameters"]
    facts.append(f"{training.optimizer} on " + (f"LoRA of rank {job.work.lora}" if job.work.lora else "all of them"))
    return ", ".join([*facts, _precision(job), counted(job.devices, "device")])


def _precision(job: Job) -> str:
    dtype = job.work.spec.dtype
    if job.work.frozen_bits:
        return f"{job.work.frozen_bits}-bit weights and {dtype} compute"
    return f"float32 master weights and {dtype} compute" if job.work.spec.training.master_weights else f"all in {dtype}"


def job_details(job: Job) -> list[Text]:
    return [*memory_lines(job), *_step_lines(job), *(line(f"  Experts {text}") for text in expert_sentences(job))]


def expert_transfers(job: Job) -> dict[str, Any] | None:
    """Of one layer. all_to_all_bytes: what the busiest rank gets from the others in each."""
    work, experts = job.work, job.work.architecture.experts
    if work.ep == 1 or experts is None:
        return None
    size = work.setting(work.architecture.decoder).size(experts.active * experts.routed_width) * experts.skew(work.ep)
    layers = sum(run.count for run in work.runs if any(isinstance(block, Experts) for block in run.layer))
    counts = {"ep": work.ep, "layers": layers, "experts_on_a_rank": experts.count // work.ep}
    return counts | {"skew": experts.skew(work.ep), "all_to_all_bytes": round(size * (1 - 1 / work.ep))}


def expert_sentences(job: Job) -> list[str]:
    if (found := expert_transfers(job)) is None:
        return []
    return [
        f"{found['experts_on_a_rank']} on each of {found['ep']} ranks, in {counted(found['layers'], 'layer')}: "
        f"dispatch and combine are all-to-alls of {format_bytes(found['all_to_all_bytes'])} on the busiest, "
        f"at {found['skew']:.2f} of the mean"
    ]


def memory_lines(job: Job) -> list[Text]:
    shown = {name: size for name, size in job.peak.parts.items() if size >= 0.002 * job.peak.total}
    legend = [f"{_SYMBOLS[name]} {name} {format_bytes(size)}" for name, size in shown.items()]
    lines = [line("  Memory  ", _bar(job), " ", verdict(job)), *_wrapped(" " * 10, legend)]
    if job.host_bytes:
        room = f" of its {format_bytes(job.host_capacity)}" if job.host_capacity else ""
        too_large = "" if job.fits_host else ", which does not fit"
        lines.append(
            line(f"  Host    {format_bytes(job.host_bytes)} of checkpoints on a node{room}", (too_large, "red"))
        )
    return lines


def _step_lines(job: Job) -> list[Text]:
    speed = f"{format_seconds(job.seconds)} for {job.tokens:,.0f} tokens: {job.tokens_per_second:,.0f} tokens a second"
    parts = sorted(job.parts.items(), key=lambda part: -part[1])
    shares = [f"{name} {format_seconds(seconds)}" for name, seconds in parts if seconds >= 0.002 * job.seconds]
    return [line(f"  Step    {speed}, MFU {job.mfu:.0%}"), *_wrapped(" " * 10, shares)]


def left_out(job: Job) -> list[str]:
    work, architecture = job.work, job.work.architecture
    items = ["loading the model and the data", "dropout", "what torch.compile or fused kernels save"]
    items += ["routing that is more uneven than assumed"] * (work.ep > 1)
    items += ["the recurrence's own time, and its memory without fused kernels"] * architecture.has(Recurrent)
    for stack in architecture.stacks[:-1]:
        ran = stack.sequence in work.shares
        items.append(f"the {stack.sequence} " + ("embedding and projector" if ran else "tower's activations and time"))
    config = work.spec.config or {}
    items += ["the indexer, as attention is priced as dense"] * ("index_topk" in config)
    items += ["the time to dequantise"] * bool(work.frozen_bits)
    items += ["multi-token prediction"] * bool(config.get("num_nextn_predict_layers"))
    items += ["a float32 residual stream"] * (work.spec.training.master_weights and work.shards == 1)
    items += ["other wrappers than fully_shard"] * (work.spec.topology.weights == "external")
    return items + ["replicas, as topology.dp is not given"] * (work.spec.topology.dp is None)


def left_out_lines(job: Job) -> list[Text]:
    lines = _wrapped("  Left out: ", left_out(job), "; ")
    for each in lines:
        each.stylize("dim")
    return lines


def verdict(job: Job) -> Text:
    size = format_bytes(job.peak.total)
    if job.device_bytes is None:
        return line(f"{size}. Set topology.device_memory to see if it fits.")
    if job.peak.total <= USABLE * job.device_bytes:
        return line(f"{size} of {format_bytes(job.device_bytes)}", *[(": it fits", "green")] * job.fits_host)
    limit = f"{USABLE:.0%} of " * (job.peak.total <= job.device_bytes)
    return line((f"{size} does not fit in {limit}{format_bytes(job.device_bytes)}", "bold red"))


def _bar(job: Job) -> Text:
    """The parts side by side, and `|` where the device's memory ends."""
    scale = _BAR_WIDTH / max(job.peak.total, job.device_bytes or 0)
    ends = [round(end * scale) for end in accumulate(job.peak.parts.values(), initial=0.0)]
    spans = zip(job.peak.parts, pairwise(ends), strict=True)
    bar = Text.assemble(*((_SYMBOLS[name] * (stop - start), _colour(name)) for name, (start, stop) in spans))
    bar.append("." * (_BAR_WIDTH - len(bar)), "dim")
    if job.device_bytes is None:
        return bar
    end = round(job.device_bytes * scale)
    return Text.assemble(bar[:end], "|", bar[end:])


def _colour(part: str) -> str:
    return colour(list(_SYMBOLS).index(part))


def _wrapped(start: str, items: list[str], separator: str = ", ") -> list[Text]:
    lines = [start + items[0]]
    for item in items[1:]:
        if len(lines[-1]) + len(item) > 115:
            lines[-1] += separator.strip()
            lines.append(" " * len(start) + item)
        else:
            lines[-1] += separator + item
    return [line(each) for each in lines]
