"""The `planner` command. A bad spec or argument ends it with status 2, a failed verification with status 1."""

import json
import os
import sys
from math import prod
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from planner import __version__
from planner.cli.fit import fit
from planner.cli.init_template import starter_spec
from planner.cli.megatron.command import import_flags
from planner.cli.terminal import show
from planner.compiled import Compiled
from planner.errors import SpecError, VerificationError, printable
from planner.explain import check_explainable, render
from planner.explain.export import as_dot, as_json
from planner.ir.ranges import ints
from planner.job.corpus import batch_keys
from planner.job.fit import with_keys
from planner.spec import values
from planner.spec.files import write_whole
from planner.spec.hf_config import read_config
from planner.spec.lengths_file import read_document_lengths
from planner.spec.load import load
from planner.spec.resolve import DEFAULT_SEQUENCE
from planner.spec.saved import dump_plan
from planner.spec.schema import Sequence, Spec
from planner.verify import verify

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SpecName = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, a saved plan, or a shipped spec's name.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, like topology.cp=4. Repeatable.")
]
Output = Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not to the terminal.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"seqplan {__version__}")
        raise typer.Exit


@app.callback()
def commands(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compile and explain context-parallel plans."""


@app.command()
def explain(
    spec: SpecName,
    rank: Annotated[int | None, typer.Option(help="List this rank's steps, forward and backward.")] = None,
    json_format: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write a page of pictures.")] = None,
    dot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the graph for Graphviz.")] = None,
    dataset: Annotated[
        Path | None, typer.Option("--lengths", metavar="FILE", help="Take the batch from this file of lengths.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Verify a plan and show it: who holds which tokens, the steps, the mask, the balance and the predicted cost."""
    typed, origin = load(spec, overrides or ())
    compiled = Compiled.of(typed if dataset is None else _with_first_batch(typed, dataset), origin)
    check_explainable(compiled, rank)
    verify(compiled)
    if html is not None and dot is not None and html.resolve() == dot.resolve():
        raise SpecError(printable(f"--html and --dot both name {html}. Give each its own file."))
    if html is not None:
        from planner.explain.html import as_html  # Only this option pays for the import.

        _write(html, as_html(compiled), compiled)
    if dot is not None:
        _write(dot, as_dot(compiled), compiled)
    if json_format:
        print(json.dumps(as_json(compiled, rank=rank)))
    else:
        show(render(compiled, rank=rank))


def _with_first_batch(spec: Spec, path: Path) -> Spec:
    """Each CP rank takes the file's next `batch` documents."""
    lengths, size = read_document_lengths(path), (spec.topology.cp, spec.batch or 1)
    if len(lengths) < prod(size):
        raise SpecError(printable(f"{path} has {len(lengths):,} lengths, but cp x batch is {prod(size):,}. Add more."))
    spec = spec.model_copy(update={"sequences": spec.sequences or {DEFAULT_SEQUENCE: Sequence()}})
    decoder = [name for name, sequence in spec.sequences.items() if not sequence.feeds][-1]
    return with_keys(spec, batch_keys(spec, decoder, ints(lengths[: prod(size)]).reshape(size)))


@app.command("compile")
def compile_plan(spec: SpecName, output: Output = None, overrides: Overrides = None) -> None:
    """Verify a plan and save it, with each `auto` pinned."""
    compiled = Compiled.of(*load(spec, overrides or ()))
    if not compiled.gaps():
        verify(compiled)
    _write(output, dump_plan(compiled.pinned_spec()), compiled)


@app.command()
def validate(spec: SpecName, overrides: Overrides = None) -> None:
    """Check a spec, and verify its plan if it gives lengths and shapes."""
    compiled = Compiled.of(*load(spec, overrides or ()))
    if compiled.gaps():
        print(printable(f"{spec} is valid. It leaves lengths or shapes open, so there is no plan to verify yet."))
    else:
        verify(compiled)
        print(printable(f"{spec} is valid, and its plan is verified."))


@app.command()
def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, or a folder with a config.json.")],
    cp: Annotated[int, typer.Option(min=1, max=values.MAX_RANKS, help="The ranks that share a sequence.")] = 2,
    length: Annotated[str | None, typer.Option(help="Tokens, like 128k. Default: the model's limit.")] = None,
    output: Output = None,
) -> None:
    """Write a first spec for a model."""
    try:
        tokens = None if length is None else values.whole(1, values.MAX_TOKENS)(length)
    except ValueError as error:
        raise SpecError(printable(f"--length {error}")) from None
    if output is not None and output.is_file():
        raise SpecError(printable(f"{output} exists. Remove it, or choose another name."))
    # The spec may be read from another folder.
    name = os.path.abspath(model) if os.path.exists(model) else model
    _write(output, starter_spec(name, read_config(model, Path()), cp=cp, length=tokens))


app.command()(fit)
app.command("import", context_settings={"ignore_unknown_options": True})(import_flags)


@app.command()
def schema(output: Output = None) -> None:
    """Print the JSON Schema of a spec, for editors."""
    _write(output, json.dumps(Spec.model_json_schema(), indent=2) + "\n")


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="planner")
    except SpecError as error:
        _stop(str(error), 2)
    except MemoryError:
        _stop("There is too little memory to plan this spec. Use fewer rows, documents, chunks or ranks.", 2)
    except OSError as error:
        _stop(printable(f"{error.filename or 'The output'}: cannot be written: {error.strerror}."), 2)
    except VerificationError as error:
        _stop(printable(f"The plan failed verification, which is a fault in seqplan. {error}"), 1)


def _stop(message: str, status: int) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)


def _write(path: Path | None, text: str, compiled: Compiled | None = None) -> None:
    if path is None:
        sys.stdout.write(text)
        return
    source = compiled.origin.name if compiled else None
    if source is not None and path.exists() and path.samefile(source):
        raise SpecError(printable(f"{path} is the spec itself, which would be lost. Write to another file."))
    write_whole(path, text)
