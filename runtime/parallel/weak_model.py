"""Find a model's parameters without keeping it alive, even after the module that held them together is gone."""

import weakref

from torch import Tensor, nn

from runtime.base.torch_internals import parameters_in


class WeakModel:
    """A weak reference to a model, which outlives a container such as `nn.ModuleList([encoder, head])`."""

    def __init__(self, model: nn.Module) -> None:
        self.get = weakref.ref(model)
        self._modules: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        self._parameters: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
        # The last answer, which stands for as long as the model has the parameters with these ids.
        self._ids: list[int] = []
        self._sorted: list[tuple[str, weakref.ref[Tensor]]] = []

    def adopt(self, module: nn.Module | None) -> None:
        """Count a module as a part of the model, as a copy of a part must be once the container is gone."""
        if module is not None and self.get() is None and module not in self._modules.values():
            self._modules[f"part{len(self._modules)}"] = module

    def parameters(self) -> dict[str, Tensor]:
        """By name and sorted, each only once."""
        found: dict[str, Tensor]
        if (model := self.get()) is not None:
            ids = [*map(id, parameters_in(model))]
            known = {name: x for name, reference in self._sorted if (x := reference()) is not None}
            if ids == self._ids and len(known) == len(self._sorted):
                return known
            self._ids = ids
            found = dict(model.named_parameters())
            self._modules = weakref.WeakValueDictionary(model.named_modules())
        else:
            found, seen = dict(self._parameters), set[nn.Module]()
            for prefix, outer in list(self._modules.items()):
                for name, module in outer.named_modules(seen, prefix):
                    found.update(module.named_parameters(name, recurse=False))
            found = dict({id(p): (name, p) for name, p in reversed(found.items())}.values())
        self._parameters = weakref.WeakValueDictionary(found)
        self._sorted = [(name, weakref.ref(found[name])) for name in sorted(found)]
        return dict(sorted(found.items()))
