"""Run TRL's fused heads on one rank's tokens. They are autograd functions over rows of hidden states."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from planner.backend import Compiled
from runtime.adapters.hf.calls import Mode
from runtime.adapters.hf.forward import MODE_KEYWORD, ModelForward
from runtime.base.patching import Forward, Override, is_wrapped, override_forward, overrides_in, patched
from runtime.base.readback import to_device
from runtime.comm.collectives import summed
from runtime.comm.mesh import parallel_dims_of
from runtime.comm.transport import Group
from runtime.sharded_tensor.boundary import from_local, to_local, to_whole
from runtime.sharded_tensor.tensor import is_sharded, split_dim

_IGNORED = -100
_Results = Sequence[Tensor | None]


def take_fused_forward(model: nn.Module) -> Forward | None:
    """Undo TRL's `add_fused_lm_head`, and return the forward that it had made.

    With that patch the model counts as one with unknown code, which keeps no KV cache when it generates.
    """
    fused: Any = vars(model).get("forward")
    if getattr(getattr(fused, "__code__", None), "co_name", None) != "_fused_forward":
        return None
    earlier = inspect.getclosurevars(fused).nonlocals["original_forward"]
    del vars(model)["forward"]
    if earlier != model.forward:
        model.forward = earlier
    return cast(Forward, fused)


def install_split_head(compiled: Compiled, model: nn.Module, fused: Forward | None) -> None:
    """fused: from `take_fused_forward`, or None where the patch has stayed. A model that was refused gets it back."""
    if not is_wrapped(model):
        vars(model).update({} if fused is None else {"forward": fused})
        return
    if fused is not None:
        # It is not listed among the model's overrides, so that it still serves TRL under `without_cp`.
        model.forward = Override(model.forward, partial(_to_fused_forward, model, fused))
    override_forward(model, partial(_with_split_head, compiled))


def _to_fused_forward(
    model: nn.Module, fused: Forward, original: Forward, /, *args: object, **kwargs: object
) -> object:
    if not kwargs.get("fused_lm_head"):
        return original(*args, **{name: x for name, x in kwargs.items() if name != "fused_lm_head"})
    owners = (getattr(override.run, "__self__", None) for override in overrides_in(model) if not override.off)
    if not any(isinstance(owner, ModelForward) and owner.module is model for owner in owners):
        return fused(*args, **kwargs)
    return original(*args, **kwargs, **{MODE_KEYWORD: Mode(patched_forward=fused)})


def _with_split_head(compiled: Compiled, original: Forward, /, *args: object, **kwargs: Any) -> object:
    labels = kwargs.get("shift_labels")
    if labels is None and kwargs.get("labels") is not None:
        labels = kwargs["labels"][:, 1:]
    if not kwargs.get("fused_lm_head") or labels is None:
        return original(*args, **kwargs)
    utils = sys.modules["trl.trainer.utils"]
    stock = getattr(utils._ChunkedLogProbFunction, "stock", utils._ChunkedLogProbFunction)
    counted = (labels != _IGNORED).flatten().cpu()
    head = SimpleNamespace(stock=stock, apply=partial(_log_probs, parallel_dims_of(compiled).cp, stock.apply, counted))
    # On a GPU TRL would pick the counted rows itself, which gathers them. `_log_probs` picks them on each rank.
    with patched(utils, "_ChunkedLogProbFunction", head), patched(utils, "_use_triton", lambda device: False):
        return original(*args, **kwargs)


def _log_probs(group: Group, function: Forward, counted: Tensor, hidden: Tensor, *others: Any) -> _Results:
    weight, bias, targets, *options, support_ids, score_ids = others

    def of_rows(own: Tensor, rows: Tensor) -> _Results:
        ids = [x if x is None else to_whole(x).index_select(0, rows) for x in (targets, support_ids, score_ids)]
        results: _Results = function(own, weight, bias, ids[0], *options, *ids[1:])
        return results

    if split_dim(hidden) != 0:
        whole = to_whole(hidden)
        return _shared_out(group, counted, whole.device, lambda rows: of_rows(whole.index_select(0, rows), rows))
    context, placement = hidden.context, hidden.placement  # type: ignore[attr-defined]
    (local,) = to_local(context, [hidden], [(0, placement)])
    held = torch.from_numpy(placement.indices)
    picked = counted[held].nonzero()[:, 0]
    rows, picked = to_device(held[picked], local.device), to_device(picked, local.device)
    results = of_rows(local.index_select(0, picked), rows)
    return [x if x is None else from_local(context, _placed(x, picked, len(local)), 0, placement) for x in results]


@contextmanager
def split_divergence(group: Group, module: ModuleType) -> Iterator[None]:
    """Inside, each rank works out the distillation loss of its share of the completions' tokens."""
    stock = module.ChunkedDivergenceFunction

    def apply(student: Tensor, weight: Tensor, bias: Tensor | None, teacher: Tensor, *others: object) -> _Results:
        assert not is_sharded(student), "TRL calls the backbone itself, and so gets whole tensors"
        # The teacher's head gets no gradient. If it is sharded, the backward of its gather fails without one.
        others = tuple(x.detach() if isinstance(x, Tensor) else x for x in others)

        def of_rows(rows: Tensor) -> Any:
            return stock.apply(student.index_select(0, rows), weight, bias, teacher.index_select(0, rows), *others)

        return _shared_out(group, torch.ones(len(student), dtype=torch.bool), student.device, of_rows)

    with patched(module, "ChunkedDivergenceFunction", SimpleNamespace(apply=apply)):
        yield


def _shared_out(group: Group, counted: Tensor, device: torch.device, of_rows: Callable[[Tensor], _Results]) -> _Results:
    """For hidden states that all ranks hold whole: each takes an equal part of the counted rows."""
    rows = to_device(counted.nonzero()[:, 0].tensor_split(group.size)[group.index], device)

    def joined(x: Tensor) -> Tensor:
        return summed(group, _placed(x if x.is_floating_point() else x.float(), rows, len(counted))).to(x.dtype)

    return [x if x is None else joined(x) for x in of_rows(rows)]


def _placed(x: Tensor, rows: Tensor, size: int) -> Tensor:
    return x.new_zeros(size, *x.shape[1:]).index_copy(0, rows, x)
