"""Save and load a model with cut weights as if it were whole, so that its files need neither ranks nor seqplan."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.base.patching import Forward, Override, patched
from runtime.comm.dtensor import cut_like, joined
from runtime.comm.mesh import parallel_dims_of


def save_and_load_whole(compiled: Compiled, model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_cut_on_load)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            save = _Saver(compiled, module).save
            vars(module)["save_pretrained"] = Override(getattr(module, "save_pretrained"), save)  # noqa: B009


def whole_state(model: nn.Module, *, keep: bool) -> dict[str, Any]:
    """The state dict on the host, for the ranks that keep it. Every rank calls this. Tied weights stay one tensor."""
    state = model.state_dict(keep_vars=True)
    wholes = {key: on_host(value, keep=keep) for key, value in {id(v): v for v in state.values()}.items()}
    return {name: wholes[id(value)] for name, value in state.items()} if keep else {}


def on_host(value: Any, *, keep: bool) -> Any:
    if not isinstance(value, Tensor):
        return value
    whole = joined(value)
    return whole.detach().to("cpu", copy=True) if keep else None


def _cut_on_load(model: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(state.get(name), Tensor):
            state[name] = cut_like(state[name], parameter)


class _Saver:
    def __init__(self, compiled: Compiled, model: nn.Module) -> None:
        self._compiled, self._model = compiled, model

    def save(
        self, original: Forward, /, *args: Any, state_dict: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        """Every rank calls this, and the first writes. With a whole `state_dict`, one rank may call alone."""
        if state_dict is not None:
            original(*args, state_dict=state_dict, **kwargs)
            return
        world = parallel_dims_of(self._compiled).world
        first = world.index == 0
        state, failure = whole_state(self._model, keep=first), None
        try:
            if first:
                # transformers writes only on the job's rank 0, which a part of a mesh may not hold.
                with patched(self._model, "should_save_on_this_rank", bool):
                    original(*args, state_dict=state, **kwargs)
        except Exception as error:  # Raised again below, once the other ranks know.
            failure = error
        text = "" if failure is None else f"{type(failure).__name__}: {failure}"
        if told := world.all_gather_text(text)[0]:
            raise failure or RuntimeError(f"Rank {world.members[0]} could not save the model. {told}")
