"""Save and load a model with cut weights as if it were whole, so that its files need neither ranks nor seqplan."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from planner.backend import Compiled
from runtime.base.patching import Forward, Override, by_keyword, patched
from runtime.comm.dtensor import cut_like, is_split_by_expert, joined
from runtime.comm.mesh import parallel_dims_of


def save_and_load_whole(compiled: Compiled, model: nn.Module) -> None:
    model.register_load_state_dict_pre_hook(_cut_on_load)
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            save = _Saver(compiled, module).save
            vars(module)["save_pretrained"] = Override(getattr(module, "save_pretrained"), save)  # noqa: B009


def whole_state(
    model: nn.Module, *, keep: bool, wanted: Callable[[str, object], bool] = lambda name, value: True
) -> dict[str, Any]:
    """The state dict on the host, for the ranks that keep it. Every rank calls this. Tied weights stay one tensor."""
    state = {name: value for name, value in model.state_dict(keep_vars=True).items() if wanted(name, value)}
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
            with _as_one_process(self._model):
                original(*args, state_dict=state_dict, **kwargs)
            return
        first = parallel_dims_of(self._compiled).world.index == 0
        if kwargs.get("distributed_checkpoint"):
            original(*args, **kwargs)
        elif not self._compiled.spec.topology.splits_experts:
            state = whole_state(self._model, keep=first)
            self._on_first_rank(partial(original, *args, state_dict=state, **kwargs))
        else:
            self._save_by_layer(original, by_keyword(original, args, kwargs))

    def _save_by_layer(self, original: Forward, options: dict[str, Any]) -> None:
        """The first rank holds one layer at a time, and transformers writes each as if it were the whole model."""
        if given := next((name for name in ("push_to_hub", "variant") if options.get(name)), None):
            raise ValueError(f"A model with split experts is saved a layer at a time, without {given}. Leave it out.")
        keep, folder = parallel_dims_of(self._compiled).world.index == 0, Path(options.pop("save_directory"))
        if hasattr(self._model, "peft_config"):
            state = whole_state(self._model, keep=keep, wanted=lambda _, x: not is_split_by_expert(x))
            self._on_first_rank(partial(original, folder, state_dict=state, **options))
            return
        parts, draft = _by_layer(self._model), folder / ".draft"
        for number, names in enumerate(parts):
            state = whole_state(self._model, keep=keep, wanted=lambda name, _, names=names: name in names)  # type: ignore[misc]
            self._on_first_rank(partial(original, draft / str(number), state_dict=state, **options))
        self._on_first_rank(partial(_join_parts, draft, len(parts), folder))

    def _on_first_rank(self, write: Callable[[], object]) -> None:
        world, failure, model = parallel_dims_of(self._compiled).world, None, self._model
        try:
            if world.index == 0:
                # transformers writes only on the job's rank 0, which a part of a mesh may not hold.
                with patched(model, "should_save_on_this_rank", bool), _as_one_process(model):
                    write()
        except Exception as error:  # Raised again below, once the other ranks know.
            failure = error
        text = "" if failure is None else f"{type(failure).__name__}: {failure}"
        if told := world.all_gather_text(text)[0]:
            raise failure or RuntimeError(f"Rank {world.members[0]} could not save the model. {told}")


def _as_one_process(model: Any) -> AbstractContextManager[None]:
    """transformers would gather the weights of a model that it has cut."""
    is_cut = getattr(model.config, "distributed_config", None) is not None
    return patched(model.config, "distributed_config", None) if is_cut else nullcontext()


def _by_layer(model: nn.Module) -> list[set[str]]:
    """The names in the state dict of each layer that has experts, and last all the others."""
    state = model.state_dict(keep_vars=True)
    layers = dict.fromkeys(re.sub(r"(\.\d+\.).*", r"\1", name) for name, x in state.items() if is_split_by_expert(x))
    parts = [{name for name in state if name.startswith(layer)} for layer in layers]
    return [*parts, set(state).difference(*parts)]


def _join_parts(draft: Path, count: int, folder: Path) -> None:
    """Put the parts' files in the place of any earlier checkpoint's, with one index."""
    from safetensors import safe_open  # It comes with transformers.

    files = [file for part in range(count) for file in sorted((draft / str(part)).glob("*.safetensors"))]
    weight_map: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for earlier in (*folder.glob("model-?????-of-?????.safetensors"), *folder.glob("model.safetensors")):
        earlier.unlink()
    for number, file in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file, "pt") as opened:
            weight_map |= dict.fromkeys(opened.keys(), name)
        file.replace(folder / name)
    for file in list((draft / str(count - 1)).iterdir()):
        file.replace(folder / file.name)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    shutil.rmtree(draft)
