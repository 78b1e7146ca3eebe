"""The `runtime` command, which torchrun starts on every rank. A bad argument ends it with status 2."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TextIO

import typer

from planner import __version__
from planner.backend import Compiled, load, printable
from runtime.comm.mesh import parallel_dims_of
from runtime.tools.calibrate import calibrate as measure
from runtime.tools.checking.command import check_spec, pick_device
from runtime.tools.checking.environment import describe_environment
from runtime.tools.checking.rates import rate_lines
from runtime.tools.checking.report import Report
from runtime.tools.checking.survey import survey, survey_plan

_SUBJECT_WIDTH = 35

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"seqplan {__version__}")
        raise typer.Exit


@app.callback()
def commands(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Commands that run on real ranks: torchrun --nproc-per-node N -m runtime COMMAND."""


@app.command()
def check(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A spec file, a saved plan, or a shipped spec's name.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, max=1 << 14, help="The length of the small batch.")] = 300,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or npu. Default: the accelerator, if any.")] = None,
    model: Annotated[bool, typer.Option(help="Load and check the model, if the spec names one.")] = True,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key, like topology.cp=4.")
    ] = None,
) -> None:
    """Try every kernel mode, transfer and strategy. With SPEC, try its attention and its model instead.

    Each is compared with one device, and the kernels' rates are measured. A mismatch ends the command with status 1.
    """
    if spec is None and (overrides or not model):
        raise ValueError(f"{'--set' if overrides else '--no-model'} needs a SPEC. Name one, or leave the option out.")
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    compiled = survey_plan(ranks) if spec is None else Compiled.of(*load(spec, overrides or ()))
    parallel_dims, findings = parallel_dims_of(compiled), []
    place = pick_device(device)

    def say(text: str, file: TextIO = sys.stdout) -> None:
        if parallel_dims.rank == 0:
            print(text, file=file, flush=True)

    def say_the_rates(file: TextIO) -> None:
        """The other ranks wait, and then read the first one's verdicts."""
        for line in rate_lines(compiled, place) if parallel_dims.rank == 0 else ():
            say(line, file)
        parallel_dims.world.all_gather([0])

    if spec is None:
        say(describe_environment(place) + "\n")
        say_the_rates(sys.stdout)
        say("")
        # Line by line, so that a crash in a vendor's library leaves all that came before it.
        for finding in survey(ranks, place, tokens):
            findings.append(finding)
            say(finding.line(_SUBJECT_WIDTH))
        say(f"\n{sum(finding.ok for finding in findings)} of {len(findings)} lines are ok.")
    else:
        say(describe_environment(place), sys.stderr)
        say_the_rates(sys.stderr)
        findings += check_spec(compiled, device=device, tokens=tokens, with_model=model)
        say(str(Report(findings)))
    # torchrun ends all ranks once one has failed, so none leaves before the report is out.
    parallel_dims.dp_cp.all_gather([0])
    raise typer.Exit(0 if Report(findings).ok else 1)


@app.command()
def calibrate(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Rank 0 writes the figures here.")],
    dtype: Annotated[
        list[str] | None, typer.Option(help="A dtype to measure. Repeatable. Default: bfloat16 and float32.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timings of each case. The median counts.")] = 7,
) -> None:
    """Measure this machine's kernel and links, and write a file for topology.hardware."""
    if measure(output, dtypes=dtype or ("bfloat16", "float32"), repeats=repeats):
        print(printable(f"Wrote {output}. Name it in a spec as topology.hardware."))


@app.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False},
    options_metavar="[--cp N] [--set KEY=VALUE]...",
)
def run(
    context: typer.Context,
    words: Annotated[list[str], typer.Argument(metavar="[SPEC] (SCRIPT | -m MODULE) [ARGUMENT]...")],
) -> None:
    """Run an unedited program, and apply the plan to the trainer or accelerator that it makes.

    --cp N will do in place of SPEC, and --set overrides a key of it.
    """
    from runtime.tools.launch.program import Program

    context.obj.append(Program.read(words).run)


def main() -> None:
    """A program runs after the command has ended, so that its errors and its exit status stay its own."""
    programs: list[Callable[[], None]] = []
    try:
        app(prog_name="torchrun ... -m runtime", obj=programs)
    except SystemExit:
        if not programs:
            raise
    except ValueError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    programs[0]()
