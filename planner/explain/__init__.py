"""Show a plan: on one screen, for one rank, as JSON, or as a graph."""

from rich.text import Text

from planner.compiled import Compiled
from planner.errors import SpecError, printable
from planner.explain.overview import overview
from planner.explain.rank import rank_steps


def check_explainable(compiled: Compiled, rank: int | None = None) -> None:
    """Raise, naming every key that is missing, unless the plan has all its lengths and shapes."""
    if rank is not None and not 0 <= rank < (cp := compiled.spec.topology.cp):
        raise SpecError(f"There is no rank {rank} at cp {cp}. Use a rank from 0 to {cp - 1}.")
    if compiled.origin.doubt is not None:
        mend = "Or type the layers under `attention`, in place of the model. runtime.apply needs neither."
        raise SpecError(printable(f"No figure can be given for this model: {compiled.origin.doubt} {mend}"))
    if missing := compiled.gaps():
        raise SpecError("\n".join(missing))


def render(compiled: Compiled, *, rank: int | None = None) -> Text:
    check_explainable(compiled, rank)
    lines = overview(compiled) if rank is None else rank_steps(compiled, rank)
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines)


def as_text(compiled: Compiled, *, rank: int | None = None) -> str:
    return render(compiled, rank=rank).plain
