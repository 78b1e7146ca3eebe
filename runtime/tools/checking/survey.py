"""`runtime check` without a spec: every kernel mode, every transfer, and then every strategy, on all ranks.

A trial that raises is a finding like any other, so that one fault does not hide the rest.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from planner.backend import Compiled, load
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.tools.checking.attention import check_attention
from runtime.tools.checking.kernel_modes import KERNEL_MODES, KernelMode, run_mode
from runtime.tools.checking.report import Finding, tolerance
from runtime.tools.checking.transfers import TRANSFERS, Transfer
from runtime.wrapper.memory.host_copies import Offloader

Trial = Callable[[], tuple[bool, str]]
"""Whether all was well on this rank, and what to say."""

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_LAYER = {"heads": 6, "kv_heads": 3, "head_dim": 128}
_SECONDS = 300


def survey_plan(ranks: int, layout: str = "auto", **topology: object) -> Compiled:
    """One CP group of all ranks. It waits less long than a training run, since a hang is one of the findings."""
    spec = {"topology": {"cp": ranks, "timeout": _SECONDS, **topology}, "sequences": {"text": {"layout": layout}}}
    return Compiled.of(*load(spec | {"attention": {"decoder": _LAYER}}))


def survey(ranks: int, device: torch.device, tokens: int) -> Iterator[Finding]:
    """Collective over all ranks, which all get the same findings, each as soon as it is known."""
    group = parallel_dims_of(survey_plan(ranks)).cp
    for name, mode in KERNEL_MODES.items():
        yield _on_all_ranks(group, f"kernel: {name}", partial(_try_mode, mode, device))
    yield _on_all_ranks(group, "transfer: offload and back", partial(_try_offload, device))
    if ranks == 1:
        yield Finding("transfers between ranks", "not tried: start two ranks or more with torchrun", True)
        return
    for name, transfer in TRANSFERS.items():
        yield _on_all_ranks(group, f"transfer: {name}", partial(_try_transfer, transfer, group, device))
    for name, compiled in _strategies(ranks).items():
        yield _on_all_ranks(group, f"strategy: {name}", partial(_try_strategy, compiled, device, tokens))


def _strategies(ranks: int) -> dict[str, Compiled]:
    layouts = {"ring": "zigzag", "ulysses": "contiguous", "allgather": "zigzag", "direct": "balanced"}
    plans = {strategy: survey_plan(ranks, layout, strategy=strategy) for strategy, layout in layouts.items()}
    if degree := next((degree for degree in range(2, ranks) if ranks % degree == 0), None):
        plans["hybrid"] = survey_plan(ranks, "zigzag", strategy="hybrid", ulysses=degree)
        plans["double ring"] = survey_plan(ranks, "zigzag", strategy="ring", inner_ring=degree)
    return plans


def _try_mode(mode: KernelMode, device: torch.device) -> tuple[bool, str]:
    """Each dtype with its largest difference. Where it is too large, the tensor is named."""
    ok, parts, kernels = True, [], {}
    for dtype in _DTYPES:
        name = str(dtype).removeprefix("torch.")
        try:
            differences, kernels[name] = run_mode(mode, device, dtype)
        except Exception as error:
            return False, f"in {name}, {_describe(error)}"
        label = max(differences, key=differences.__getitem__)
        passed = differences[label] <= tolerance(dtype)
        parts.append(f"{name} {differences[label]:.0e}{'' if passed else f' in {label}'}")
        ok &= passed
    return ok, f"{', '.join(parts)} ({', then '.join(dict.fromkeys(kernels.values()))})"


def _try_transfer(transfer: Transfer, group: Group, device: torch.device) -> tuple[bool, str]:
    ok = transfer(group, device)
    return ok, "exact" if ok else "other numbers arrived than were sent"


def _try_offload(device: torch.device) -> tuple[bool, str]:
    """`memory.offload` on a few layers, whose inputs must come back bit for bit."""
    start = torch.linspace(0, 1, 1 << 20, device=device, requires_grad=True)
    x, offloader = 2 * start, Offloader()
    for _ in range(3):
        with offloader.saving([x]):
            x = x.sin()
    got, wanted = (torch.autograd.grad(each.sum(), start)[0] for each in (x, (2 * start).sin().sin().sin()))
    ok = torch.equal(got, wanted)
    return ok, "exact" if ok else "other numbers came back from the host"


def _try_strategy(compiled: Compiled, device: torch.device, tokens: int) -> tuple[bool, str]:
    (finding,) = check_attention(compiled, device, torch.bfloat16, tokens)
    return finding.ok, f"bfloat16 {finding.text}"


def _on_all_ranks(group: Group, subject: str, trial: Trial) -> Finding:
    """The first rank's words, or those of the first rank that failed."""
    try:
        ok, text = trial()
    except Exception as error:
        ok, text = False, _describe(error)
    try:
        results = group.all_gather_text(f"{int(ok)}{text}", limit=600)
    except RuntimeError as error:
        raise RuntimeError(f"The ranks lost each other in '{subject}'. Rank {group.index} found: {text}") from error
    failed = [rank for rank, result in enumerate(results) if result[0] == "0"]
    if not failed:
        return Finding(subject, results[0][1:], True)
    where = "all ranks" if len(failed) == group.size else f"rank {', '.join(map(str, failed))}"
    return Finding(subject, f"on {where}: {results[failed[0]][1:]}", False)


def _describe(error: Exception) -> str:
    """On one line. CANN gives the cause some lines down."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
