"""Before a wrapped model runs, its ranks check in one small collective that they hold the same batch."""

import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from runtime.base.readback import read_back
from runtime.base.rng import derive_seed, peek_seed
from runtime.comm.connection import Failure
from runtime.comm.mesh import ParallelDims
from runtime.comm.transport import Group

_COMPARE = "compare the batch"
_OWN_BATCHES = "wait for a batch on every rank, whose data must not end early"


@dataclass
class Agreement:
    """facts: what must be equal on the ranks of a CP group, by the name that an error gives it.

    seed: set once the ranks agree. The group shares it, and other replicas have their own.
    """

    facts: dict[str, object] = field(default_factory=dict)
    seed: int = 0


@contextmanager
def agreement(parallel_dims: ParallelDims, *, with_replicas: bool, within_cp: bool = False) -> Iterator[Agreement]:
    """Read a batch inside. If any rank raises there, or the facts differ, every rank raises.

    The ranks talk from host to host, so the device's queue keeps running. Integer tensors among the facts that are
    on a device cost one read of it: give the host copies where they exist.

    with_replicas: a loss or a backward will follow, so the other replicas must hear of a failure too.
    within_cp: the facts may differ between tensor-parallel ranks, and other replicas may not come here at all.
    """
    own, everyone = (parallel_dims.cp, parallel_dims.dp_cp) if within_cp else (parallel_dims.cp_tp, parallel_dims.world)
    with_replicas |= parallel_dims.lockstep and not within_cp
    agreed = Agreement()
    failure: Exception | None = None
    digests: dict[str, int] = {}
    try:
        yield agreed
        exact = {name: x for name, x in agreed.facts.items() if isinstance(x, Tensor) and not x.is_floating_point()}
        digests = {name: _digest(fact) for name, fact in (agreed.facts | read_back(exact)).items()}
    except Exception as error:  # Raised again below, once the other ranks know.
        failure = error
    if parallel_dims.domain is not None:
        parallel_dims.domain.reopen(_COMPARE, with_replicas=with_replicas and not within_cp)
    while True:
        rows = own.all_gather([False, failure is not None, derive_seed(digests), with_replicas, peek_seed()], _COMPARE)
        in_backward, failed, overall, together, seeds = zip(*rows, strict=True)
        verdict = failure
        if not any(in_backward) and any(failed):
            verdict = _relayed(own, failure)
        elif not any(in_backward) and len(set(overall)) > 1:
            verdict = _difference(own, digests)
        if asks_replicas := any(together) and everyone is not own:
            step = _OWN_BATCHES if parallel_dims.is_local else _COMPARE
            in_backward, failed = zip(*everyone.all_gather([False, verdict is not None], step), strict=True)
        # Ranks that began the last batch's backward without this one now raise, and come here with their next batch.
        if not any(in_backward):
            break
    agreed.seed = derive_seed(seeds[0], own.members[0])
    if asks_replicas and any(failed):
        verdict = _relayed(everyone, verdict)
    if verdict is not None:
        raise verdict


def meet_for_backward(parallel_dims: ParallelDims, *, with_replicas: bool) -> None:
    """Raise if a rank has gone on to its next forward, as after an error in the caller's own loss. Collective.

    Its messages have the sizes of those of `agreement`, since they may meet them.
    """
    group, step = parallel_dims.cp_tp, "begin backward"
    rows = group.all_gather([True, False, 0, with_replicas, 0], step)
    if any(together for _, _, _, together, _ in rows) and parallel_dims.world is not group:
        group = parallel_dims.world
        rows = group.all_gather([True, False], step)
    if ahead := [rank for rank, row in zip(group.members, rows, strict=True) if not row[0]]:
        text = f"{_named(ahead).capitalize()} left out this backward, as after an error, and began another forward."
        raise Failure.unseen(text).error(step)


def _digest(fact: object) -> int:
    """Float tensors count by shape alone, as replicated kernels need not agree to the last bit."""
    if isinstance(fact, Tensor):
        exact = not fact.is_floating_point()
        content = zlib.crc32(fact.to("cpu", torch.int64).numpy().tobytes()) if exact else fact.dtype
        fact = (tuple(fact.shape), content, fact.requires_grad)
    return derive_seed(fact)


def _relayed(group: Group, failure: Exception | None) -> Exception:
    """The rank's own error, or else the first of another rank."""
    texts = group.all_gather_text("" if failure is None else f"{type(failure).__name__}: {failure}")
    culprits = [rank for rank, text in zip(group.members, texts, strict=True) if text]
    return failure or ValueError(f"{_named(culprits).capitalize()} refused the batch. {next(filter(None, texts))}")


def _difference(group: Group, digests: Mapping[str, int]) -> Exception:
    texts = group.all_gather_text("\n".join(f"{name}={digest}" for name, digest in digests.items()))
    tables = [dict(line.rpartition("=")[::2] for line in text.splitlines()) for text in texts]
    differing = [name for name in dict.fromkeys(n for t in tables for n in t) if len({t.get(name) for t in tables}) > 1]
    others = [rank for rank, table in zip(group.members, tables, strict=True) if table != tables[0]]
    return ValueError(
        f"The ranks of a CP group disagree on {', '.join(differing)}: {_named(others)} against rank "
        f"{group.members[0]}. They need the same plan and the same whole batch; only replicas take different batches."
    )


def _named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
