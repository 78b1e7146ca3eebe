"""Find what averages a model's gradients where seqplan does not. The private calls into FSDP2 and DDP are all here."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from runtime.base.patching import Forward, patched
from runtime.comm.connection import FailureDomain
from runtime.comm.dtensor import is_split_by_expert
from runtime.comm.transport import Group

_RESUME = "_seqplan_resume"


def is_fully_sharded(module: object) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


class ShardedParameter(NamedTuple):
    """whole: what stands in for the shard while its unit runs. is_reduced: backward reduces it, as it is not paused."""

    shard: Tensor
    whole: Tensor | None
    is_reduced: Callable[[], bool]


def sharded_parameters(model: nn.Module) -> list[ShardedParameter]:
    units: list[Any] = list(filter(is_fully_sharded, model.modules()))
    groups = dict.fromkeys(group for unit in units for group in _groups_of(unit._get_fsdp_state()))
    return [parameter for group in groups for parameter in _parameters_of(group)]


def _groups_of(state: Any) -> list[Any]:
    """Older releases have one group for each unit, or None."""
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _parameters_of(group: Any) -> list[ShardedParameter]:
    is_reduced = partial(_reduces, group)
    return [
        ShardedParameter(p.sharded_param, getattr(p, "_unsharded_param", None), is_reduced) for p in group.fsdp_params
    ]


def _reduces(group: Any) -> bool:
    return bool(group.reduce_grads and group.all_reduce_grads)


def unaveraged(model: nn.Module, data: Group, weights: str) -> str | None:
    """Why some gradient would not be averaged over dp x cp. Ask during the model's forward."""
    covered: set[int] = set()
    for label, members, parameters in _wrappers(model):
        if missing := sorted(set(data.members) - set(members)):
            return (
                f"{label} averages over ranks {sorted(members)}, and leaves out {missing}, which compute other parts "
                'of the same gradients. Give it all dp x cp ranks, such as runtime.mesh(plan)["dp", "cp"].'
            )
        covered.update(map(id, parameters))
    name = next((name for name, p in model.named_parameters() if p.requires_grad and id(p) not in covered), None)
    if name is None or data.size == 1:
        return None
    if weights == "sharded":
        return f"{name} was added after the weights were sharded. Add adapters first, and then call runtime.apply."
    return (
        f"topology.weights is external, but no wrapper averages the gradient of {name}. Use fully_shard, call the "
        "model through DistributedDataParallel, or set topology.weights to replicated."
    )


def _wrappers(model: nn.Module) -> Iterator[tuple[str, list[int], list[Any]]]:
    module: Any
    for name, module in model.named_modules():
        if not is_fully_sharded(module):
            continue
        reduce_unused_parameters(module)
        for group in _groups_of(module._get_fsdp_state()):
            forms: list[Any] = [form for each in _parameters_of(group) for form in (each.shard, each.whole)]
            # The gradients of split experts come from the tokens of their whole mesh.
            mesh = forms[0].device_mesh if forms and is_split_by_expert(forms[0]) else group.mesh_info.mesh
            yield f"fully_shard on {name or 'the model'}", mesh.mesh.flatten().tolist(), forms
    if (ddp := active_ddp()) is not None:
        yield "DistributedDataParallel", dist.get_process_group_ranks(ddp.process_group), ddp._module_parameters


def active_ddp() -> Any:
    """The DistributedDataParallel whose forward is running, or None."""
    return DistributedDataParallel._get_active_ddp_module()


def reduce_unused_parameters(module: Any) -> None:
    """Otherwise a parameter that only some ranks use shifts the others in the buffer, and all come out wrong."""
    if hasattr(module, "set_reduce_scatter_unused_params"):
        module.set_reduce_scatter_unused_params(True, recurse=False)
        return
    for group in _groups_of(module._get_fsdp_state()):
        if "post_backward" not in vars(group):
            group.post_backward = partial(_with_zeros_for_unused, group)


def _with_zeros_for_unused(group: Any, *args: object) -> None:
    """What `set_reduce_scatter_unused_params` does, for releases that lack it."""
    for parameter in group.fsdp_params if group.reduce_grads else ():
        whole = getattr(parameter, "_unsharded_param", None)
        is_unused = whole is not None and whole.grad is None and parameter.unsharded_accumulated_grad is None
        if is_unused and whole is not None and whole.requires_grad:
            whole.grad = torch.zeros_like(whole)
    with _averaging_by_sums(group) if group.device.type == "cpu" else nullcontext():
        type(group).post_backward(group, *args)


def _averaging_by_sums(group: Any) -> AbstractContextManager[None]:
    """Asked to average in a reduce-scatter, the gloo of those releases sums, without a word."""
    if hasattr(group, "force_sum_reduction_for_comms"):
        return patched(group, "force_sum_reduction_for_comms", True)
    collectives, ranks = (
        import_module("torch.distributed.fsdp._fully_shard._fsdp_collectives"),
        group.mesh_info.mesh.size(),
    )
    return patched(collectives, "_get_gradient_divide_factors", lambda *_: (1.0, float(ranks)))


def compute_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Gather the weights in `dtype`, and reduce their gradients in float32. The shards keep their own dtype.

    FSDP2 reads its policy at the first forward. After that one this changes nothing.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy

    states = [unit._get_fsdp_state() for unit in cast(Any, model).modules() if is_fully_sharded(unit)]
    for index, state in enumerate(states if all(state._is_root is None for state in states) else ()):
        # The root's arguments may be labels and counts, which must not be rounded.
        state._mp_policy = policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=index > 0)
        for group in _groups_of(state):
            for holder in (group, *group.fsdp_params):
                holder.mp_policy = policy


class _NamedCollective:
    """One of FSDP2's collectives, whose failure names the step and the rank that caused it."""

    def __init__(self, domain: FailureDomain, step: str, stock: Any) -> None:
        self._domain, self._step, self._stock, self.allocate = domain, step, stock, stock.allocate

    def __call__(self, **arguments: Any) -> Any:
        return self._domain.attempt(self._step, arguments["group"], partial(self._stock, **arguments))


def name_failures(unit: Any, domain: FailureDomain) -> None:
    """Otherwise a rank whose peer has failed raises gloo's own error, which a loop that skips bad batches misses."""
    for group in _groups_of(unit._get_fsdp_state()):
        if not hasattr(group, "_all_gather_comm"):
            return
        group._all_gather_comm = _NamedCollective(domain, "gather weights", group._all_gather_comm)
        group._reduce_scatter_comm = _NamedCollective(domain, "average gradients", group._reduce_scatter_comm)


def reset_after_failure(model: nn.Module, reopen: Callable[[], None], *, drop_gradients: bool) -> None:
    """Leave the step that FSDP2 was in. Before the next forward, `reopen` the groups and hand FSDP2 the new ones."""
    units: list[Any] = list(filter(is_fully_sharded, model.modules()))
    if not units or not hasattr(units[0], "reset_iter_state"):
        return
    for unit in units:
        if unit._get_fsdp_state()._is_root:
            unit.reset_iter_state()
    groups = [group for unit in units for group in _groups_of(unit._get_fsdp_state())]
    for parameter in (parameter for group in groups for parameter in group.fsdp_params if drop_gradients):
        # These are out of the reach of `zero_grad`.
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None

    def resume(*_: object) -> None:
        reopen()
        hook.remove()
        del vars(model)[_RESUME]
        for info in {id(x): x for g in groups for x in (g.mesh_info, g.post_forward_mesh_info) if x}.values():
            info.shard_process_group = info.mesh.get_group(info.shard_mesh_dim)
            if info.replicate_mesh_dim is not None:
                info.replicate_process_group = info.mesh.get_group(info.replicate_mesh_dim)

    if _RESUME not in vars(model):
        vars(model)[_RESUME], hook = resume, model.register_forward_pre_hook(resume, prepend=True)


def sharded_linear(head: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a head that is an FSDP2 unit. Each call of it is collective, so a loss makes none."""
    hooks = (*head._forward_pre_hooks.values(), *head._forward_hooks.values())
    foreign = any(
        not getattr(hook, "__module__", "").startswith(("torch.distributed.", "runtime.parallel.")) for hook in hooks
    )
    if foreign or not is_fully_sharded(head) or type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        raise ValueError(
            f"The output projection ({type(head).__name__}) is sharded on its own, but is more than an nn.Linear, "
            "so ranks would call it unequally often. Leave it to the fully_shard of the whole model."
        )
    dtype = head._get_fsdp_state()._mp_policy.param_dtype or head.weight.dtype
    return head.weight.to(dtype), None if head.bias is None else head.bias.to(dtype)


def _without_views(output: Any) -> Any:
    """FSDP2 gathers for backward in a hook on the outputs, which a view loses when it is changed in place."""

    def is_view(x: object) -> bool:
        return isinstance(x, Tensor) and x.requires_grad and x._is_view()

    return tree_map_only(is_view, Tensor.clone, output) if any(map(is_view, tree_leaves(output))) else output


def within_root(root: Any, module: nn.Module, meet: Forward, original: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A forward with the root's weights gathered, whichever module the caller enters by, and freed even if it fails.

    meet: called before they are gathered.
    """
    if _RESUME in vars(root):
        vars(root)[_RESUME]()
    state = root._get_fsdp_state()
    opens, output = state._training_state.name == "IDLE", None
    if opens:
        meet()
        args, kwargs = state._pre_forward(root, args, kwargs)
    try:
        output = original(*args, **kwargs)
        if opens or module is root:
            output = _without_views(output)
    except Exception:
        if opens or module is root:
            state._post_forward(root, args, None)
        raise
    return state._post_forward(root, args, output) if opens else output
