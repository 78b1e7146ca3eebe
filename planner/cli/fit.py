"""The `planner fit` command."""

import copy
import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from rich.text import Text

from planner.cli.terminal import show
from planner.cost.machine import Machine
from planner.errors import KeyPath, SpecError, printable
from planner.explain.fit import fit_lines, nothing_fits, trainer_arguments
from planner.explain.job import figures
from planner.ir.ranges import ints
from planner.job.architecture import UnknownSizeError, read_architecture
from planner.job.corpus import CorpusFitter
from planner.job.fit import MOST_DEVICES, Fitter, Found, with_keys
from planner.job.limits import learned_positions
from planner.spec import values
from planner.spec.files import write_whole
from planner.spec.hardware import presets
from planner.spec.lengths import shape_of
from planner.spec.lengths_file import read_document_lengths
from planner.spec.load import load, with_overrides
from planner.spec.resolve import resolve
from planner.spec.yaml_reader import Origin

# The tokens of a tower or an encoder whose length is not set: about one image.
_OTHER_TOKENS = 1024
_SHORT = 1024
_USUAL_RANK = 16
_DEFAULTS = {"tp": 1, "keep_attention": False, "offload": False, "mlp_tiles": 1, "head_rounds": 1, "micro_batches": 1}


def fit(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, or a folder with a config.json.")],
    devices: Annotated[int, typer.Option(min=1, max=MOST_DEVICES, help="How many there are.")],
    hardware: Annotated[str, typer.Option(help="A preset, or a file that `runtime calibrate` wrote.")] = "h100",
    length: Annotated[str | None, typer.Option(help="Tokens, like 256k. Default: the longest that fits.")] = None,
    dataset: Annotated[
        Path | None, typer.Option("--lengths", metavar="FILE", help="Plan for documents of the lengths in this file.")
    ] = None,
    batch: Annotated[
        int | None, typer.Option(min=1, max=1 << 16, help="Sequences in a step. Default: one for each replica.")
    ] = None,
    top: Annotated[int, typer.Option(min=1, max=10, help="The most plans to list.")] = 3,
    json_format: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write a plan's spec.")] = None,
    number: Annotated[
        int | None, typer.Option("--plan", min=1, max=10, help="Which of the plans --output writes. Default: 1.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of the plans.")] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Fix a key, like training.lora_rank=16. Repeatable."),
    ] = None,
) -> None:
    """Find the dp, cp, tp and memory settings that fit and are fastest. If none fits, the status is 1."""
    if output is not None and output.is_file():
        raise SpecError(printable(f"{output} exists. Remove it, or choose another name."))
    if number is not None and output is None:
        raise SpecError("--plan says which plan --output writes. Add --output FILE.")
    if html is not None and output is not None and html.resolve() == output.resolve():
        raise SpecError(printable(f"--html and --output both name {html}. Give each its own file."))
    number, top = number or 1, max(top, number or 1)
    # The spec may be read from another folder.
    is_preset = hardware.strip().lower().replace("_", "-") in presets()
    topology = {"cp": min(devices, values.MAX_RANKS), "hardware": hardware if is_preset else _absolute(hardware)}
    data = with_overrides({"model": _absolute(model), "topology": topology}, overrides or (), origin := Origin())
    fitter, lengths = _fitter(data, overrides or [], origin, batch)
    if fitter.spec.training.frozen_bits and not fitter.spec.training.lora_rank:
        # Quantised weights cannot be trained, so there are adapters.
        overrides = [*(overrides or ()), f"training.lora_rank={_USUAL_RANK}"]
        data = with_overrides(data, overrides[-1:], origin)
        fitter, lengths = _fitter(data, overrides, origin, batch)
    if dataset is not None:
        fitter = _for_dataset(fitter, dataset, has_size=length is not None or batch is not None)
        length = str(fitter.lengths.max())
    elif fitter.spec.inputs == "local":
        raise SpecError("`inputs: local` evens out batches of different sizes. Give their documents with --lengths.")
    tokens = _tokens(length, fitter)
    if not fitter.meshes(devices, tokens or values.MAX_TOKENS):
        raise SpecError(f"No dp x cp x tp of {devices:,} devices agrees with --set and --batch. Leave some out.")
    found = fitter.longest(devices, top) if tokens is None else fitter.best(devices, tokens, top)
    specs = [_spec_of(each, data, _as_read(fitter) | lengths) for each in found]
    if 0 < len(found) < number:
        raise SpecError(f"--plan is {number}, but the list ends with plan {len(found)}.")
    if html is not None and found:
        from planner.explain.html.job import fit_page  # Only this option pays for the import.

        write_whole(html, fit_page(model, found))
    if output is not None and found:
        write_whole(output, "# Written by `planner fit`.\n" + yaml.safe_dump(specs[number - 1], sort_keys=False))
    if json_format:
        plans = [
            {"spec": spec, "trainer_arguments": trainer_arguments(each.job), **figures(each.job)}
            for spec, each in zip(specs, found, strict=True)
        ]
        print(json.dumps({"plans": plans}))
    elif found:
        show(Text("\n").join(fit_lines(model, found, longest=tokens is None)))
    if not found:
        at = tokens or max(_SHORT, devices)
        leanest, more = fitter.leanest(devices, at), fitter.on_more_devices(devices, at)
        show(Text("\n").join(nothing_fits(model, leanest, more, any_length=tokens is None)), stderr=json_format)
        raise typer.Exit(1)


def _for_dataset(fitter: Fitter, path: Path, *, has_size: bool) -> CorpusFitter:
    sequence = fitter.spec.sequences[fitter.architecture.decoder.sequence]
    if has_size or sequence.length or sequence.documents:
        raise SpecError(
            "--lengths gives the documents, so leave out --length, --batch and the sequence's lengths. "
            "--set batch=N gives each rank N documents."
        )
    return CorpusFitter(**vars(fitter), lengths=ints(read_document_lengths(path)))


def _absolute(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name


def _fitter(data: Any, overrides: list[str], origin: Origin, batch: int | None) -> tuple[Fitter, dict[KeyPath, Any]]:
    """With the lengths that it gives to the sequences besides the decoder's."""
    spec, _ = load(data, overrides)
    try:
        architecture = read_architecture(resolve(spec))
    except UnknownSizeError as error:
        raise SpecError(printable(f"This model cannot be priced: {error}")) from None
    if not (spec.topology.device_memory or Machine.of(spec).hardware.memory_gib):
        raise SpecError("The hardware file has no memory_gib. Add it, or --set topology.device_memory=80GiB.")
    fixed = {path for typed in origin.typed for path in _leaves(data, typed)}
    if batch is not None and ("training", "micro_batches") in fixed:
        raise SpecError("--batch decides training.micro_batches. Give only one of them.")
    lengths: dict[KeyPath, Any] = {
        ("sequences", name, "length"): _OTHER_TOKENS * (sequence.feeds.merge if sequence.feeds else 1)
        for name, sequence in spec.sequences.items()
        if name != architecture.decoder.sequence and not (sequence.length or sequence.documents)
    }
    return Fitter(with_keys(spec, lengths), origin, architecture, fixed, batch), lengths


def _leaves(data: Any, path: KeyPath) -> list[KeyPath]:
    """The keys that `--set memory={offload: true}` and its like have typed."""
    section = data
    for key in path:
        section = section.get(key) if isinstance(section, dict) else None
    return [leaf for key in section for leaf in _leaves(data, (*path, key))] if isinstance(section, dict) else [path]


def _tokens(length: str | None, fitter: Fitter) -> int | None:
    name = fitter.architecture.decoder.sequence
    shape = shape_of(fitter.spec.sequences[name], ("sequences", name))
    try:
        tokens = None if length is None else values.whole(1, values.MAX_TOKENS)(length)
    except ValueError as error:
        raise SpecError(printable(f"--length {error}")) from None
    if shape is not None and tokens not in (None, shape.length):
        raise SpecError(printable(f"--length is {tokens:,}, but sequences.{name} has {shape.length:,}. Give one."))
    longest = tokens if shape is None else max(size for row in shape.rows for size in row.documents)
    if (limit := learned_positions(fitter.spec)) and longest and longest > limit:
        raise SpecError(f"The model has learned {limit:,} positions, and so cannot read a document of {longest:,}.")
    return tokens if shape is None else shape.length


def _as_read(fitter: Fitter) -> dict[KeyPath, Any]:
    """The keys of `--set` as numbers and switches, where they were typed as text."""
    found: dict[KeyPath, Any] = {}
    spec = fitter.spec.model_dump(mode="json")
    for path in sorted(fitter.fixed):
        value: Any = spec
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int | list):
            found[path] = value
    return found


def _spec_of(found: Found, data: dict[str, Any], given: dict[KeyPath, Any]) -> dict[str, Any]:
    spec = copy.deepcopy(data)
    chosen = {path: value for path, value in found.keys.items() if _DEFAULTS.get(str(path[-1])) != value}
    for (*path, key), value in (chosen | given).items():
        section = spec
        for name in map(str, path):
            section[name] = section.get(name) or {}
            section = section[name]
        section[str(key)] = value
    return spec
