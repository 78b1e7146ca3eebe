"""A job as it really runs: its price, where its spec says otherwise, and what to change if it is too large."""

from functools import reduce

from planner.compiled import Compiled
from planner.job.architecture import UnknownSizeError
from planner.job.estimate import Job
from planner.job.fit import Keys, with_keys
from planner.job.limits import can_cut_weights, can_tile
from planner.spec.schema import Spec

_COMPARED = (
    "dtype",
    "training.master_weights",
    "training.lora_rank",
    "training.frozen_bits",
    "training.optimizer",
    "training.micro_batches",
    "memory.checkpoint",
)


def as_run(bound: Compiled, keys: Keys) -> Compiled:
    """The same batch on the same layouts, under keys that change no schedule."""
    spec = with_keys(bound.spec, {**keys, ("batch",): bound.batch_rows()})
    return Compiled(bound.source, spec, bound.choices, bound.shapes, bound.masks, bound.lengths, bound.layouts())


def priced(bound: Compiled) -> Job | None:
    """None where the model's sizes, or the lengths of its sequences, are not known."""
    if bound.spec.config is None or not bound.spec.attention or bound.gaps():
        return None
    try:
        return bound.derived(Job.of)
    except UnknownSizeError:
        return None


def differences(written: Spec, real: Compiled) -> list[str]:
    """A spec that names a model has been priced by its defaults too. In any other, only what it states counts."""
    found = []
    for name in _COMPARED:
        *sections, key = name.split(".")
        theirs, ours = (reduce(getattr, sections, spec) for spec in (written, real.spec))
        if getattr(theirs, key) != getattr(ours, key) and (written.config or key in theirs.model_fields_set):
            found.append(f"{name} is {_shown(getattr(ours, key))}, not {_shown(getattr(theirs, key))}")
    if (written.config or written.batch) and real.batch_rows() > (written.batch or 1):
        found.append(f"batch is {real.batch_rows()}, not {written.batch or 1}")
    for name, sequence in written.sequences.items():
        shape = real.shapes.get(name)
        length = 0 if shape is None else shape.length // (len(shape.homes) * (written.batch or 1) or 1)
        if sequence.length and length > sequence.length:
            found.append(f"sequences.{name}.length is {length:,}, not {sequence.length:,}")
    return found


def next_setting(job: Job) -> str:
    """The cheapest change that shrinks a large part of the peak."""
    spec, parts = job.work.spec, job.peak.parts
    is_state = parts["weights"] + parts["gradients"] + parts["optimizer"] > job.peak.total / 2
    is_one_layer, memory = parts.get("one layer", 0) > parts.get("activations", 0), spec.memory
    may_shard = spec.topology.weights == "replicated" and job.work.data_ranks > 1 and can_cut_weights(spec)
    advice = {
        "topology.weights: sharded": is_state and may_shard,
        "LoRA, or more ranks": is_state and not job.work.lora,
        "memory.checkpoint: layers": memory.checkpoint == "none",
        "one row in a batch, and more gradient accumulation": (spec.batch or 1) > 1,
        "topology.keep_attention: false": spec.topology.keep_attention,
        "memory.offload: true": not (memory.offload or is_one_layer),
        "memory.mlp_tiles: 16": memory.mlp_tiles < 16 and can_tile(job.work.architecture),
        "memory.head_rounds: 4": memory.head_rounds < 4,
        "a larger topology.cp": True,
    }
    return f"Next, try {next(text for text, helps in advice.items() if helps)}."


def _shown(value: object) -> str:
    return "unset" if value is None else str(value).lower()
