"""What `planner fit` found, in words."""

from collections.abc import Iterator

import numpy as np
from rich.text import Text

from planner.explain.formatting import counted, format_bytes, format_seconds, line, table
from planner.explain.job import describe_job, job_details, left_out_lines, memory_lines
from planner.job.corpus import SampledJob
from planner.job.estimate import USABLE, Job
from planner.job.fit import Found, Keys, with_keys
from planner.job.limits import learned_positions
from planner.spec.schema import Spec

_OPTIM = {"adamw": "adamw_torch", "adamw_8bit": "adamw_torch_8bit", "adafactor": "adafactor", "sgd": "sgd"}


def fit_lines(model: str, found: list[Found], *, longest: bool) -> list[Text]:
    best = found[0].job
    spec, length = best.work.spec, _length(best)
    lines = [line((model, "bold"), f", predicted on {best.work.hardware.name}: {describe_job(best)}")]
    if longest:
        lines.append(line(("The longest context that fits", "bold"), f" is {length:,} tokens."))
    config = spec.config or {}
    if (limit := learned_positions(spec)) is not None:
        lines.append(line((f"The model has learned {limit:,} positions, which no document can exceed.", "dim")))
    elif (
        isinstance(trained := config.get("text_config", config).get("max_position_embeddings"), int)
        and trained < length
    ):
        lines.append(line((f"The model's max_position_embeddings is {trained:,}, so scale its positions.", "dim")))
    lines += [Text(), *table(plan_rows(found), "rrrrllrrrrl"), Text()]
    for number, each in enumerate(found, 1):
        lines.append(line(f"  {number}  {' '.join(reasons(each, found))}"))
    lines += [Text(), line(("The first", "bold")), *job_details(best)]
    lines += [*(line(f"  {text}") for text in how_to_run(found[0])), *left_out_lines(best)]
    for text in lines:
        text.rstrip()
    return lines


def plan_rows(found: list[Found]) -> list[list[str]]:
    rows = [["", "dp", "cp", "tp", "weights", "attention", "memory", "step", "tokens a second", "MFU", "saved by"]]
    for number, each in enumerate(found, 1):
        job, topology = each.job, each.job.work.spec.topology
        strategies = "/".join(dict.fromkeys(str(layer.strategy) for layer in job.work.spec.attention.values()))
        strategies = "local inputs" if job.work.spec.inputs == "local" else strategies
        weights = topology.weights + f", ep {topology.ep}" * topology.splits_experts
        cells = (number, topology.dp, topology.cp, topology.tp, weights, strategies if topology.cp > 1 else "")
        figures = (format_bytes(job.peak.total), format_seconds(job.seconds), f"{job.tokens_per_second:,.0f}")
        rows.append([*map(str, cells), *figures, f"{job.mfu:.0%}", ", ".join(_savings(job.work.spec)) or "nothing"])
    return rows


def trainer_arguments(job: Job) -> dict[str, int | bool | str]:
    """Those of transformers' `TrainingArguments` under which a run is the job that was priced."""
    spec = job.work.spec
    arguments: dict[str, int | bool | str] = {
        "per_device_train_batch_size": job.documents if isinstance(job, SampledJob) else spec.batch or 1,
        "gradient_accumulation_steps": spec.training.micro_batches,
        "gradient_checkpointing": spec.memory.checkpoint == "layers",
        "bf16": spec.dtype == "bfloat16",
    }
    if spec.dtype == "float16":
        arguments["fp16"] = True
    if spec.training.optimizer in _OPTIM:
        arguments["optim"] = _OPTIM[spec.training.optimizer]
    return arguments


def how_to_run(found: Found) -> list[str]:
    job, spec = found.job, found.job.work.spec
    loaded = "float32" if spec.training.master_weights else spec.dtype
    model = [f"load it with dtype={loaded}"]
    if spec.topology.splits_experts and spec.topology.weights == "sharded":
        model.append(f"distributed_config=DistributedConfig(fsdp_size={job.devices}, ep_size={spec.topology.ep})")
    if job.work.frozen_bits:
        model.append(f"in {job.work.frozen_bits} bits")
    if job.work.lora:
        model.append(f'with LoraConfig(r={job.work.lora}, target_modules="all-linear")')
    lines = [f"Model   {', '.join(model)}"]
    if loaded in ("bfloat16", "float16") and not job.work.lora:
        mixed = Job.of(found.bound, with_keys(spec, {("training", "master_weights"): True}), job.work.architecture)
        size = format_bytes(mixed.peak.total)
        lines.append(f"        A float32 model would need {size}. To plan for one: --set training.master_weights=true")
    if isinstance(job, SampledJob):
        lines.append("Batches packed without padding, as by DataCollatorWithFlattening")
    arguments = [f"{name}={value!r}" for name, value in trainer_arguments(job).items()]
    if spec.training.optimizer not in _OPTIM:
        arguments.append(f"and {spec.training.optimizer} as an optimizer of your own")
    return [*lines, f"Trainer {', '.join(arguments[:3])},", f"        {', '.join(arguments[3:])}"]


def nothing_fits(model: str, leanest: Job, more: Job | None, *, any_length: bool) -> list[Text]:
    """more: the job on the fewest devices that would do, or else the leanest on the most."""
    where = "at any length" if any_length else f"at {_length(leanest):,} tokens"
    devices = f"{counted(leanest.devices, 'device')} ({leanest.work.hardware.name})"
    lines = [line((f"{model} does not fit", "bold"), f" on {devices} {where}.")]
    lines += [line(f"Too large: {_cause(leanest)}. The leanest job is predicted to need:"), *memory_lines(leanest)]
    if more is not None and more.fits:
        lines.append(line(f"{more.devices:,} devices would do."))
    elif more is not None:
        lines.append(line(f"No number of devices would do. Too large even on {more.devices:,}: {_cause(more)}."))
    if _state(leanest) > leanest.peak.total / 2 and not leanest.work.lora:
        lines.append(line("LoRA needs less: try --set training.lora_rank=16."))
    return lines


def _state(job: Job) -> float:
    return sum(job.peak.parts[name] for name in ("weights", "gradients", "optimizer"))


def _cause(job: Job) -> str:
    if job.peak.total <= USABLE * (job.device_bytes or 0):
        return f"the checkpoints, at {format_bytes(job.host_bytes)} of a node's host memory"
    sizes = {
        "the weights, gradients and optimizer state": _state(job),
        "the saved activations": job.peak.parts.get("activations", 0),
        "what one layer holds in backward": job.peak.parts.get("one layer", 0),
        "the loss": job.peak.parts.get("loss", 0),
        "the whole layers that FSDP2 gathers, and their gradients": job.peak.parts.get("buffers", 0),
    }
    name = max(sizes, key=sizes.__getitem__)
    return f"{name}, at {format_bytes(sizes[name])} on a rank"


def _length(job: Job) -> int:
    """Of a row, or for a dataset of its longest document."""
    spec = job.fullest.spec if isinstance(job, SampledJob) else job.work.spec
    sequence = spec.sequences[job.work.architecture.decoder.sequence]
    return sequence.length or int(np.max(sequence.documents or 0))


def _savings(spec: Spec) -> list[str]:
    memory = spec.memory
    used = {
        "checkpoint": memory.checkpoint == "layers",
        "keep_attention": spec.topology.keep_attention,
        "offload": memory.offload,
        f"mlp_tiles {memory.mlp_tiles}": memory.mlp_tiles > 1,
        f"head_rounds {memory.head_rounds}": memory.head_rounds > 1,
    }
    return [name for name, on in used.items() if on]


def reasons(found: Found, listed: list[Found]) -> Iterator[str]:
    """Where it loses time, and what it would need without its slowest memory option."""
    job, spec = found.job, found.job.work.spec
    best = max((each.job for each in listed), key=lambda each: each.tokens_per_second)
    if found is listed[0] and job is not best:
        yield "As fast as any, within the prediction's error, and with more headroom."
    elif job is best:
        part = max(job.parts, key=job.parts.__getitem__)
        yield f"The fastest, with {job.parts[part] / job.seconds:.0%} of its time in {part}."
    else:
        extra = {name: each / job.tokens - best.parts.get(name, 0) / best.tokens for name, each in job.parts.items()}
        slower = best.tokens_per_second / job.tokens_per_second - 1
        yield f"{slower:.1%} slower for each token, most of it in {max(extra, key=extra.__getitem__)}."
    plain: dict[str, Keys] = {
        "rounds of heads": {("memory", "head_rounds"): 1},
        "tiles": {("memory", "mlp_tiles"): 1},
        "offload": {("memory", "offload"): False},
        "checkpoints": {("memory", "checkpoint"): "none"},
        "split experts": {("topology", "ep"): None},
        "sharded weights": {("topology", "weights"): "replicated"},
    }
    for name, keys in plain.items():
        other = Job.of(found.bound, with_keys(spec, keys), job.work.architecture)
        if not other.fits:
            yield f"Without {name} it would need {format_bytes(other.peak.total)}."
            return
